// Only eager calls on the CPU use these.
#include "bridge/op.h"
#include "kl_div/product.h"

namespace paddle_ext::kl_div {
namespace {

constexpr char kName[] = "linear_distillation_loss";

struct Attributes {
  bool transpose_a, transpose_b;
  double softcap;

  template <class Visit>
  void each(Visit visit) {
    visit("transpose_a", transpose_a);
    visit("transpose_b", transpose_b);
    visit("softcap", softcap);
  }
};

template <class S>
Matrix<S> matrix(const Tensor& tensor, const char* name, bool transposed, int64_t rows = kAny) {
  const Shape shape = shape_like(tensor, name, transposed ? Shape{kAny, rows} : Shape{rows, kAny});
  require(tensor.numel() > 0, name, " must not be empty, got shape ", shape);
  return {kCpu.data<S>(tensor, name), shape[transposed], shape[!transposed], transposed};
}

// With a `total`, the product is added to that in place, and the output is a placeholder.
Tensors multiply(const Attributes& attributes, const Tensor& a, const Tensor& b, const MaybeTensor& bias,
                 const MaybeTensor& total) {
  Tensors outputs;
  dispatch_all_floats(b, "b", [&](auto stored) {
    using S = decltype(stored);
    using T = Wide<S>;
    const Matrix<T> left = matrix<T>(a, "a", attributes.transpose_a);
    const Matrix<S> right = matrix<S>(b, "b", attributes.transpose_b, left.columns);
    const Shape shape{left.rows, right.columns};
    T* const fresh = kCpu.output<T>(outputs, shape, !total);
    run(Product<S>{left, right, kCpu.data<T>(bias, "bias", {right.columns}), attributes.softcap, !fresh,
                   fresh ? fresh : kCpu.own_data<T>(*total, "total", shape)});
  });
  return outputs;
}

const Registration product_op(
    {"head_product", {"A", "B", Optional("Bias"), Optional("Total")}, {"Out"}, binding<kName, multiply>()});

}  // namespace
}  // namespace paddle_ext::kl_div
