// Between Paddle's tensors and the kernels' typed pointers: checks, dtype dispatch and output buffers.
// These checks guard memory, and so repeat some of Python's, which an exported model bypasses.
#pragma once

#include "core/cpu/memory.h"
#include "core/cuda/runtime.h"
#include "core/error.h"
#include "paddle/phi/api/include/tensor.h"
#include "paddle/utils/optional.h"

namespace paddle_ext {

using paddle::Tensor;
using Tensors = std::vector<Tensor>;
using MaybeTensor = paddle::optional<Tensor>;
using Shape = std::vector<int64_t>;
using DType = phi::DataType;

template <class T>
constexpr DType dtype_of() {
  if (std::is_same_v<T, float>) return DType::FLOAT32;
  if (std::is_same_v<T, double>) return DType::FLOAT64;
  if (std::is_same_v<T, Float16>) return DType::FLOAT16;
  if (std::is_same_v<T, BFloat16>) return DType::BFLOAT16;
  if (std::is_same_v<T, int32_t>) return DType::INT32;
  if (std::is_same_v<T, int64_t>) return DType::INT64;
  if (std::is_same_v<T, uint8_t>) return DType::UINT8;
  if (std::is_same_v<T, bool>) return DType::BOOL;
  return DType::UNDEFINED;
}

[[noreturn]] void fail_dtype(const char* name, DType dtype, std::initializer_list<DType> allowed);

// Calls body(T{}) for the one of Types that the tensor holds.
template <class... Types, class Body>
void dispatch(const Tensor& tensor, const char* name, const Body& body) {
  const auto runs_as = [&](auto type) {
    if (tensor.dtype() != dtype_of<decltype(type)>()) return false;
    body(type);
    return true;
  };
  if (!(runs_as(Types{}) || ...)) fail_dtype(name, tensor.dtype(), {dtype_of<Types>()...});
}
template <class Body>
void dispatch_all_floats(const Tensor& tensor, const char* name, const Body& body) {
  dispatch<float, double, Float16, BFloat16>(tensor, name, body);
}

// The tensor's shape, after checking it against a pattern in which kAny matches every size.
constexpr int64_t kAny = -1;
Shape shape_like(const Tensor& tensor, const char* name, const Shape& pattern);

// Captured graphs pass an empty tensor for an absent input that would have a gradient.
inline bool present(const MaybeTensor& tensor) { return tensor && tensor->defined() && tensor->numel() > 0; }

// Paddle hands over an empty optional input as an absent one, so a graph notes which it was `given`.
void require_if_given(bool given, const MaybeTensor& tensor, const char* name, const Shape& shape);

// Makes autograd refuse a gradient that depends on what the tensor held before.
inline void declare_write(Tensor tensor) { tensor.bump_inplace_version(); }

// The tensor as a dense one in row-major order. The predictor can hand over one in a layout of oneDNN's own.
Tensor in_plain_layout(const Tensor& tensor);

// Each gradient, on the device of the input that it belongs to.
Tensors sent_back(Tensors grads, const std::vector<MaybeTensor>& inputs);

// Memory in which one row begins every `pitch` bytes.
struct Pitched {
  void* first;
  size_t pitch;
};

// Where an op runs. It gives the inputs' addresses there, and allocates the outputs there.
class Device {
 public:
  Device() = default;  // The CPU. It refuses an input that is elsewhere.
  // That of `tensor` if this build has CUDA kernels, else the CPU. It is the current device while this lives,
  // and reads an input that is elsewhere from a copy.
  explicit Device(const Tensor& tensor);

  bool is_cpu() const { return place_.GetType() == phi::AllocationType::CPU; }
  const cuda::Stream& stream() const { return stream_; }

  template <class T>
  T* data(const Tensor& tensor, const char* name) const {
    return static_cast<T*>(address(tensor, name, dtype_of<std::remove_const_t<T>>()));
  }
  template <class T>
  T* data(const Tensor& tensor, const char* name, const Shape& pattern) const {
    shape_like(tensor, name, pattern);
    return data<T>(tensor, name);
  }
  // For an input that the op writes to, which therefore cannot be a copy.
  template <class T>
  T* own_data(const Tensor& tensor, const char* name, const Shape& pattern) const {
    require_here(tensor, name);
    return data<T>(tensor, name, pattern);
  }
  void require_here(const Tensor& tensor, const char* name) const;
  // Null for an absent input.
  template <class T>
  T* data(const MaybeTensor& tensor, const char* name, const Shape& pattern) const {
    return present(tensor) ? data<T>(*tensor, name, pattern) : nullptr;
  }

  // Appends an uninitialised output. If it is not wanted, appends a placeholder and returns null.
  template <class T>
  T* output(Tensors& outputs, const Shape& shape, bool wanted = true) const {
    outputs.push_back(empty(wanted ? shape : Shape{kPlaceholderSize}, dtype_of<T>()));
    return wanted ? data<T>(outputs.back(), "output") : nullptr;
  }

  void zero(void* to, size_t bytes) const;
  void copy_rows(Pitched to, Pitched from, size_t bytes, size_t rows) const;

  Tensor empty(const Shape& shape, DType dtype) const;
  // The tensor, or a copy of it on this device.
  Tensor fetch(const Tensor& tensor) const;
  // int32 or int64 indices as int64 on this device.
  Tensor indices(const Tensor& tensor, const char* name) const;

 private:
  // Older Paddles refuse an output without elements.
  static constexpr int64_t kPlaceholderSize = PADDLE_EXT_PADDLE_VERSION < 302 ? 1 : 0;

  bool holds(const Tensor& tensor) const;
  void* address(const Tensor& tensor, const char* name, DType dtype) const;

  phi::Place place_{phi::AllocationType::CPU};
  cuda::Stream stream_{};
  std::shared_ptr<void> selected_;
  std::shared_ptr<Tensors> copies_;
};

static const Device kCpu;

}  // namespace paddle_ext
