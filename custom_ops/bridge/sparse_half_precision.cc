// Paddle cannot make a bfloat16 sparse tensor, read its values, or on the CPU differentiate those of a
// float16 one. The kernels that do so only pass tensors on, so float32's are entered for the half types too.
#include "paddle/phi/core/kernel_factory.h"

extern "C" void paddle_ext_admit_sparse_half_precision() {
  using phi::DataType;
  for (const char* name : {"sparse_coo_tensor", "indices_coo", "values_coo", "values_coo_grad"}) {
    phi::KernelKeyMap& kernels = phi::KernelFactory::Instance().kernels()[name];
    for (const auto& [key, original] : phi::KernelKeyMap(kernels)) {
      if (key.dtype() != DataType::FLOAT32) continue;
      for (DataType half : {DataType::FLOAT16, DataType::BFLOAT16}) {
        phi::Kernel kernel = original;
        const auto retype = [=](auto& tensors) {
          for (phi::TensorArgDef& tensor : tensors) {
            if (tensor.dtype == DataType::FLOAT32) tensor.SetDataType(half);
          }
        };
        retype(kernel.mutable_args_def()->input_defs());
        retype(kernel.mutable_args_def()->output_defs());
        kernels.emplace(phi::KernelKey(key.backend(), key.layout(), half),
                        kernel);  // If Paddle has one, it stays.
      }
    }
  }
}
