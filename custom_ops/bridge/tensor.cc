#include "bridge/tensor.h"

#include <algorithm>

#include "paddle/phi/api/include/api.h"
#include "paddle/phi/api/include/tensor_utils.h"
#include "paddle/phi/core/dense_tensor.h"

namespace paddle_ext {

void fail_dtype(const char* name, DType dtype, std::initializer_list<DType> allowed) {
  std::string choices;
  for (DType choice : allowed) choices += (choices.empty() ? "" : " or ") + phi::DataTypeToString(choice);
  fail(Error::kType, name, " must be ", choices, ", got ", phi::DataTypeToString(dtype));
}

Shape shape_like(const Tensor& tensor, const char* name, const Shape& pattern) {
  Shape shape = tensor.shape();
  const auto matches = [](int64_t size, int64_t wanted) { return wanted == kAny || size == wanted; };
  require(std::equal(shape.begin(), shape.end(), pattern.begin(), pattern.end(), matches), name,
          " must have shape ", pattern, " (-1: any size), got ", shape);
  return shape;
}

Device::Device([[maybe_unused]] const Tensor& tensor) {
#ifdef PADDLE_EXT_CUDA
  if (tensor.is_gpu()) place_ = tensor.place(), stream_ = cuda_stream(tensor);
#endif
}

void* Device::address(const Tensor& tensor, const char* name, DType dtype) const {
  if (!tensor.is_dense_tensor()) fail(Error::kType, name, " must be a dense tensor");
  if (tensor.dtype() != dtype) fail_dtype(name, tensor.dtype(), {dtype});
  if (tensor.numel() == 0) return nullptr;
  require(tensor.initialized(), name, " holds no data");
  require(static_cast<const phi::DenseTensor*>(tensor.impl().get())->meta().is_contiguous(), name,
          " must be contiguous");
  if (tensor.place().GetType() != place_.GetType() || (!is_cpu() && tensor.place() != place_)) {
    fail(Error::kValue, name, " must be on ", place_.DebugString(), ", got ", tensor.place().DebugString());
  }
  return const_cast<void*>(tensor.data());
}

Tensor Device::empty(const Shape& shape, DType dtype) const {
  size_t bytes = phi::SizeOf(dtype);
  for (int64_t size : shape) bytes = checked_product(bytes, size);
  if (!is_cpu() || bytes < kSmallestRecycled) return paddle::experimental::empty(shape, dtype, place_);
  return paddle::from_blob(allocate(bytes), shape, dtype, phi::DataLayout::NCHW, place_,
                           [bytes](void* block) { release(block, bytes); });
}

Tensor Device::indices(const Tensor& tensor, const char* name) const {
  dispatch<int32_t, int64_t>(tensor, name, [](auto) {});
  if (tensor.numel() == 0) return empty(tensor.shape(), DType::INT64);
  if (!is_cpu() || !tensor.is_cpu()) return tensor.cast(DType::INT64).copy_to(place_, true);
  if (tensor.dtype() == DType::INT64) return tensor;
  Tensor wide = empty(tensor.shape(), DType::INT64);
  std::copy_n(data<int32_t>(tensor, name), tensor.numel(), data<int64_t>(wide, name));
  return wide;
}

}  // namespace paddle_ext
