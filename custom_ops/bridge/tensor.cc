#include "bridge/tensor.h"

#include <algorithm>

#include "bridge/dense.h"
#include "bridge/gpu.h"
#include "paddle/phi/api/include/api.h"
#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/core/kernel_factory.h"
#include "paddle/phi/core/sparse_coo_tensor.h"

namespace paddle_ext {
namespace {

// Paddle's from_blob would keep the deleter in a table of its own, which is wrong on 2.6 and locked on 3.3.
class RecycledBlock : public phi::Allocation {
 public:
  explicit RecycledBlock(size_t bytes) : phi::Allocation(allocate(bytes), bytes, phi::CPUPlace()) {}
  ~RecycledBlock() override { release(ptr(), size()); }
};

}  // namespace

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

void require_if_given(bool given, const MaybeTensor& tensor, const char* name, const Shape& shape) {
  const bool may_be_empty = std::find(shape.begin(), shape.end(), 0) != shape.end();
  require(!given || present(tensor) || may_be_empty, name, " must have shape ", shape,
          ", got an empty tensor");
}

Tensor in_plain_layout(const Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  if (tensor.is_sparse_coo_tensor())  // Python put a sparse tensor in place of an output, and this is its
                                      // gradient.
    return Tensor(make_dense(static_cast<const phi::SparseCooTensor*>(tensor.impl().get())->values()));
  if (!tensor.is_dense_tensor() || tensor.layout() != phi::DataLayout::ONEDNN || tensor.numel() == 0)
    return tensor;
  // The kernel that the predictor itself puts before a stock op. Only builds with oneDNN have it.
  const phi::Kernel& reorder = phi::KernelFactory::Instance().SelectKernel(
      "onednn_to_paddle_layout", {phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, tensor.dtype()});
  require(reorder.IsValid(),
          "an input is in oneDNN's layout, which this Paddle cannot convert: disable oneDNN");
  const auto plain = make_dense();
  using Reorder = void (*)(const phi::DeviceContext&, const phi::DenseTensor&, int, phi::DenseTensor*);
  reorder.GetVariadicKernelFn<Reorder>()(*phi::DeviceContextPool::Instance().Get(phi::CPUPlace()),
                                         *static_cast<const phi::DenseTensor*>(tensor.impl().get()),
                                         int(phi::DataLayout::ANY), plain.get());
  return Tensor(plain);
}

Tensors sent_back(Tensors grads, const std::vector<MaybeTensor>& inputs) {
  for (size_t i = 0; i < grads.size(); ++i) {
    if (present(inputs[i]) && grads[i].shape() == inputs[i]->shape() &&
        grads[i].place() != inputs[i]->place()) {
      grads[i] = grads[i].copy_to(inputs[i]->place(), /*blocking=*/true);
    }
  }
  return grads;
}

Device::Device([[maybe_unused]] const Tensor& tensor) : copies_(std::make_shared<Tensors>()) {
#ifdef PADDLE_EXT_CUDA
  if (!is_on_gpu(tensor) && !tensor.is_gpu_pinned()) return;
  place_ = is_on_gpu(tensor) ? tensor.place() : phi::GPUPlace(cuda::current_device());
  selected_ = std::make_shared<cuda::OnDevice>(place_.GetDeviceId());
  stream_ = {stream_of(tensor), [place = place_](size_t bytes) {
               const auto block = std::make_shared<Tensor>(
                   paddle::experimental::empty({int64_t(bytes)}, DType::UINT8, place));
               return std::shared_ptr<void>(block, block->data());
             }};
#endif
}

bool Device::holds(const Tensor& tensor) const {
  return is_cpu() ? tensor.is_cpu() : tensor.place() == place_;
}

Tensor Device::fetch(const Tensor& tensor) const {
  if (tensor.numel() == 0 || holds(tensor)) return tensor;
#ifdef PADDLE_EXT_CUDA
  if (!is_cpu()) cuda::refuse_capture(stream_, "copies an input from another device");
  if (!is_cpu() && !is_on_gpu(tensor)) {
    // Paddle's copy would wait. Ours need not, as long as it is from pageable memory.
    const size_t bytes = tensor.numel() * phi::SizeOf(tensor.dtype());
    const char* from = static_cast<const char*>(tensor.data());
    const auto pageable = tensor.is_cpu() ? Buffer<char>() : Buffer<char>::copy_of(from, bytes);
    Tensor copy = empty(tensor.shape(), tensor.dtype());
    cuda::copy(copy.data(), tensor.is_cpu() ? from : pageable.data(), bytes, stream_);
    return copy;
  }
  if (!is_cpu()) {
    const cuda::OnDevice kept(place_.GetDeviceId());  // Paddle's copy may leave the other card current.
    return tensor.copy_to(place_, /*blocking=*/true);
  }
#endif
  return tensor.copy_to(place_, /*blocking=*/true);
}

void Device::require_here(const Tensor& tensor, const char* name) const {
  if (tensor.numel() > 0 && !holds(tensor))
    fail(Error::kValue, name, " must be on ", place_.DebugString(), ", got ", tensor.place().DebugString());
}

void* Device::address(const Tensor& tensor, const char* name, DType dtype) const {
  if (!tensor.is_dense_tensor()) fail(Error::kType, name, " must be a dense tensor");
  if (tensor.dtype() != dtype) fail_dtype(name, tensor.dtype(), {dtype});
  if (tensor.numel() == 0) return nullptr;
  require(tensor.initialized(), name, " holds no data");
  require(static_cast<const phi::DenseTensor*>(tensor.impl().get())->meta().is_contiguous(), name,
          " must be contiguous");
  if (holds(tensor)) return const_cast<void*>(tensor.data());
  if (!copies_) require_here(tensor, name);
  return copies_->emplace_back(fetch(tensor)).data();
}

void Device::zero(void* to, size_t bytes) const {
#ifdef PADDLE_EXT_CUDA
  if (!is_cpu()) return cuda::fill(to, 0, bytes, stream_);
#endif
  if (bytes > 0) memset(to, 0, bytes);
}

void Device::copy_rows(Pitched to, Pitched from, size_t bytes, size_t rows) const {
#ifdef PADDLE_EXT_CUDA
  if (!is_cpu()) return cuda::copy_rows(to.first, to.pitch, from.first, from.pitch, bytes, rows, stream_);
#endif
  for (size_t row = 0; row < rows; ++row)
    memcpy(static_cast<char*>(to.first) + row * to.pitch, static_cast<char*>(from.first) + row * from.pitch,
           bytes);
}

Tensor Device::empty(const Shape& shape, DType dtype) const {
  size_t bytes = phi::SizeOf(dtype);
  for (int64_t size : shape) bytes = checked_product(bytes, size);
  if (!is_cpu() || (bytes == 0 && kPlaceholderSize > 0))
    return paddle::experimental::empty(shape, dtype, place_);
  const phi::DenseTensorMeta meta(dtype, common::make_ddim(shape));
  return Tensor(make_dense(std::make_shared<RecycledBlock>(bytes), meta));
}

Tensor Device::indices(const Tensor& tensor, const char* name) const {
  dispatch<int32_t, int64_t>(tensor, name, [](auto) {});
  if (tensor.numel() == 0) return empty(tensor.shape(), DType::INT64);
  if (tensor.dtype() == DType::INT64) return fetch(tensor);
  const Tensor narrow = fetch(tensor);
  const int32_t* from = data<int32_t>(narrow, name);
  Tensor wide = empty(tensor.shape(), DType::INT64);
  if (is_cpu()) std::copy_n(from, tensor.numel(), data<int64_t>(wide, name));
#ifdef PADDLE_EXT_CUDA
  if (!is_cpu()) cuda::widen_indices(from, data<int64_t>(wide, name), tensor.numel(), stream_);
#endif
  return wide;
}

}  // namespace paddle_ext
