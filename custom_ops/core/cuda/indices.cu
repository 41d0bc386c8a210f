#include "core/cuda/kernel.cuh"

namespace paddle_ext::cuda {
namespace {

PADDLE_EXT_KERNEL widen_each(const int32_t* from, int64_t* to, int64_t count) {
  if (item() < count) to[item()] = from[item()];
}

}  // namespace

void widen_indices(const int32_t* from, int64_t* to, int64_t count, const Stream& stream) {
  launch_items(widen_each, count, stream, from, to, count);
}

}  // namespace paddle_ext::cuda
