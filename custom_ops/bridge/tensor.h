// Between Paddle's tensors and the kernels' typed pointers: checks, dtype dispatch and output buffers.
// These checks guard memory, and so repeat some of Python's, which an exported model bypasses.
#pragma once

#include "core/error.h"
#include "core/memory.h"
#include "paddle/phi/api/include/tensor.h"
#include "paddle/utils/optional.h"

namespace paddle_ext {

using paddle::Tensor;
using Tensors = std::vector<Tensor>;
using MaybeTensor = paddle::optional<Tensor>;
using Shape = std::vector<int64_t>;
using DType = phi::DataType;

template <class T>
constexpr DType kDType = std::is_same_v<T, float>      ? DType::FLOAT32
                         : std::is_same_v<T, double>   ? DType::FLOAT64
                         : std::is_same_v<T, Float16>  ? DType::FLOAT16
                         : std::is_same_v<T, BFloat16> ? DType::BFLOAT16
                         : std::is_same_v<T, int32_t>  ? DType::INT32
                         : std::is_same_v<T, int64_t>  ? DType::INT64
                         : std::is_same_v<T, uint8_t>  ? DType::UINT8
                         : std::is_same_v<T, bool>     ? DType::BOOL
                                                       : DType::UNDEFINED;

[[noreturn]] void fail_dtype(const char* name, DType dtype, std::initializer_list<DType> allowed);

// Calls body(T{}) for the one of Types that the tensor holds.
template <class... Types, class Body>
void dispatch(const Tensor& tensor, const char* name, const Body& body) {
  if (!((tensor.dtype() == kDType<Types> && (body(Types{}), true)) || ...)) {
    fail_dtype(name, tensor.dtype(), {kDType<Types>...});
  }
}
template <class Body>
void dispatch_floats(const Tensor& tensor, const char* name, const Body& body) {
  dispatch<float, double>(tensor, name, body);
}
template <class Body>
void dispatch_floats_and_halves(const Tensor& tensor, const char* name, const Body& body) {
  dispatch<float, double, Float16, BFloat16>(tensor, name, body);
}

// The tensor's shape, after checking it against a pattern in which kAny matches every size.
constexpr int64_t kAny = -1;
Shape shape_like(const Tensor& tensor, const char* name, const Shape& pattern);

// Captured graphs pass an empty tensor for an absent input that would have a gradient.
inline bool present(const MaybeTensor& tensor) { return tensor && tensor->defined() && tensor->numel() > 0; }

void* cuda_stream(const Tensor& tensor);

// Where an op runs. It checks that the inputs are there, and allocates the outputs there.
class Device {
 public:
  Device() = default;  // The CPU.
  // That of `tensor` if this build has CUDA kernels, else the CPU.
  explicit Device(const Tensor& tensor);

  bool is_cpu() const { return place_.GetType() == phi::AllocationType::CPU; }
  void* stream() const { return stream_; }

  template <class T>
  T* data(const Tensor& tensor, const char* name) const {
    return static_cast<T*>(address(tensor, name, kDType<std::remove_const_t<T>>));
  }
  template <class T>
  T* data(const Tensor& tensor, const char* name, const Shape& pattern) const {
    shape_like(tensor, name, pattern);
    return data<T>(tensor, name);
  }
  // Null for an absent input.
  template <class T>
  T* data(const MaybeTensor& tensor, const char* name, const Shape& pattern) const {
    return present(tensor) ? data<T>(*tensor, name, pattern) : nullptr;
  }

  // Appends an uninitialised output. If it is not wanted, appends a placeholder and returns null.
  template <class T>
  T* output(Tensors& outputs, const Shape& shape, bool wanted = true) const {
    outputs.push_back(empty(wanted ? shape : Shape{kPlaceholderSize}, kDType<T>));
    return wanted ? data<T>(outputs.back(), "output") : nullptr;
  }

  Tensor empty(const Shape& shape, DType dtype) const;
  // int32 or int64 indices as int64 on this device.
  Tensor indices(const Tensor& tensor, const char* name) const;

 private:
  // Older Paddles refuse an output without elements.
  static constexpr int64_t kPlaceholderSize = PADDLE_EXT_PADDLE_VERSION < 302 ? 1 : 0;

  void* address(const Tensor& tensor, const char* name, DType dtype) const;

  phi::Place place_{phi::AllocationType::CPU};
  void* stream_ = nullptr;
};

static const Device kCpu;

}  // namespace paddle_ext
