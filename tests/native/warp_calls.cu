// Holds the warp-wide calls to plain loops, on a GPU and on the emulator alike.
#include "cases.h"
#include "core/cuda/kernel.cuh"
#include "stream.h"

namespace paddle_ext::testing {
namespace {

using cuda::kThreads;
using cuda::kWarp;

constexpr int kRows = 16, kColumns = 8, kWords = 8;

// Each warp writes its own copy of c = a @ b. b is given column after column.
template <class S>
PADDLE_EXT_KERNEL multiply(const uint32_t* a, const uint32_t* b, float* copies) {
  const int g = threadIdx.x % kWarp / 4, q = threadIdx.x % 4;
  const uint32_t *upper = a + g * kWords, *lower = a + (g + 8) * kWords, *column = b + g * kWords;
  float sums[4] = {};
  cuda::mma<S>(sums, {upper[q], lower[q], upper[q + 4], lower[q + 4]}, {column[q], column[q + 4]});
  float* c = copies + threadIdx.x / kWarp * kRows * kColumns;
  for (int i = 0; i < 4; ++i) c[(g + i / 2 * 8) * kColumns + 2 * q + i % 2] = sums[i];
}

// Small integers, whose products and sums are exact in every type.
template <class S>
bool multiplies() {
  constexpr int kDepth = kWords * 4 / sizeof(S);
  Random random;
  std::vector<S> a(kRows * kDepth), b(kColumns * kDepth);
  for (S& item : a) item = narrow<S>(random.below(17) - 8);
  for (S& item : b) item = narrow<S>(random.below(17) - 8);
  const cuda::Array<S> left(a, kStream), right(b, kStream);
  const cuda::Array<float> copies(kThreads / kWarp * kRows * kColumns, kStream);
  cuda::launch(multiply<S>, 1, kStream, reinterpret_cast<uint32_t*>(left.data),
               reinterpret_cast<uint32_t*>(right.data), copies.data);
  const std::vector<float> found = cuda::download(copies.data, kThreads / kWarp * kRows * kColumns, kStream);
  for (size_t i = 0; i < found.size(); ++i) {
    const int row = i / kColumns % kRows, column = i % kColumns;
    float sum = 0;
    for (int k = 0; k < kDepth; ++k) sum += widen(a[row * kDepth + k]) * widen(b[column * kDepth + k]);
    if (found[i] != sum) return false;
  }
  return true;
}

PADDLE_EXT_KERNEL sum_indices(double* sums) {
  const double by_team = cuda::reduce_team<8>(double(threadIdx.x));
  sums[threadIdx.x] = cuda::reduce_block(by_team) - cuda::reduce_block(1.0) + by_team;
}

}  // namespace

bool mma_multiplies() { return multiplies<Float16>() && multiplies<BFloat16>() && multiplies<float>(); }

bool reductions_sum() {
  const cuda::Array<double> sums(kThreads, kStream);
  cuda::launch(sum_indices, 1, kStream, sums.data);
  const std::vector<double> found = cuda::download(sums.data, kThreads, kStream);
  for (int thread = 0; thread < kThreads; ++thread) {
    const int team = thread / 8 * 64 + 28, block = 8 * kThreads * (kThreads - 1) / 2;
    if (found[thread] != block - kThreads + team) return false;
  }
  return true;
}

}  // namespace paddle_ext::testing
