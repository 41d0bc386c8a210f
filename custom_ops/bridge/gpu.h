// What the bindings know of Paddle's GPUs. The tests' emulated device supplies its own definitions.
#pragma once

#include "paddle/phi/api/include/tensor.h"

namespace paddle_ext {

// Paddle's name for the devices that this build has CUDA kernels for, or "".
const char* gpu_type();
bool is_on_gpu(const paddle::Tensor& tensor);
// The tensor's device must be the current one.
void* stream_of(const paddle::Tensor& tensor);

}  // namespace paddle_ext
