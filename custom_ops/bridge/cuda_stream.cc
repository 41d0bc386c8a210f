// The one file that sees Paddle's CUDA declarations. Its other headers would then need cuBLAS and cuDNN too.
#ifdef PADDLE_EXT_CUDA
#define PADDLE_WITH_CUDA
#include "paddle/phi/api/include/tensor.h"

namespace paddle_ext {

void* cuda_stream(const paddle::Tensor& tensor) { return tensor.stream(); }

}  // namespace paddle_ext
#endif
