// The one file that sees Paddle's CUDA declarations. Its other headers would then need cuBLAS and cuDNN too.
#ifdef PADDLE_EXT_CUDA
#define PADDLE_WITH_CUDA
#endif
#include "bridge/gpu.h"

namespace paddle_ext {

#ifdef PADDLE_EXT_CUDA
const char* gpu_type() { return "gpu"; }
bool is_on_gpu(const paddle::Tensor& tensor) { return tensor.is_gpu(); }
void* stream_of(const paddle::Tensor& tensor) { return tensor.stream(); }
#else
const char* gpu_type() { return ""; }
bool is_on_gpu(const paddle::Tensor&) { return false; }
void* stream_of(const paddle::Tensor&) { return nullptr; }
#endif

}  // namespace paddle_ext
