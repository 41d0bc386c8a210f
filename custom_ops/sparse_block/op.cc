// A convolution, BatchNorm by its running statistics and perhaps ReLU, in one pass and with the bits that
// they give apart. It has no kernels of its own. The gradient, which is rarely wanted, convolves again.
#include "bridge/op.h"

#include "batch_norm/batch_norm.h"
#include "sparse_conv/binding.h"
#include "sparse_tensor/sparse_tensor.h"

namespace paddle_ext::sparse_block {
namespace {

using sparse_conv::kBias;
using sparse_conv::kWeight;
using sparse_conv::kX;

constexpr char kName[] = "sparse_block";
constexpr int kScale = 3, kShift = 4;

struct Attributes : sparse_conv::Attributes {
  double epsilon;
  bool relu;

  template <class Visit>
  void each(Visit visit) {
    sparse_conv::Attributes::each(visit);
    visit("epsilon", epsilon);
    visit("relu", relu);
  }
};

Tensors forward(const Attributes& attributes, const Tensor& x, const Tensor& weight, const MaybeTensor& bias,
                const MaybeTensor& scale, const MaybeTensor& shift, const Tensor& mean,
                const Tensor& variance, const Tensor& fine_sites, const Tensor& pairs, const Tensor& starts,
                const Tensor& order) {
  Tensors outputs, scratch;
  const auto body = [&](auto type, const Device& device, const auto& p, const auto& run_kernel) {
    using S = decltype(type);
    using T = Wide<S>;
    const int64_t channels = p.out_channels;
    S* out = device.output<S>(outputs, {p.out_rows(), channels});
    double* statistics = device.output<double>(outputs, {2, channels});
    const auto running = [&](const Tensor& statistic, const char* name) {
      return batch_norm::Running{device.data<T>(statistic, name, {channels}), nullptr, sizeof(T) == 8};
    };
    const batch_norm::ForwardLines<T> norm{{{{nullptr, 0, channels},
                                             statistics,
                                             statistics + channels,
                                             attributes.epsilon,
                                             device.data<T>(scale, "BatchNorm's weight", {channels})},
                                            device.data<T>(shift, "BatchNorm's bias", {channels}),
                                            nullptr,
                                            running(mean, "_mean"),
                                            running(variance, "_variance")},
                                           device.output<T>(scratch, {3, channels})};
    run(device, norm);
    run_kernel(sparse_conv::Forward<S, decltype(p.map)>{
        p, device.data<S>(bias, "bias", {channels}), out, {norm.lines, attributes.relu}});
  };
  sparse_conv::with_problem(attributes, x, weight, {fine_sites, pairs, starts, order}, body);
  return outputs;
}

Tensors backward(const Attributes& attributes, const Tensor& x, const Tensor& weight, const MaybeTensor& bias,
                 const MaybeTensor& scale, const MaybeTensor& shift, const Tensor& fine_sites,
                 const Tensor& pairs, const Tensor& starts, const Tensor& order, const Tensor& out,
                 const Tensor& statistics, const Tensor& out_grad) {
  Tensors grads, scratch;
  const auto body = [&](auto type, const Device& device, const auto& p, const auto& run_kernel) {
    using S = decltype(type);
    using T = Wide<S>;
    const int64_t channels = p.out_channels;
    const Shape shape{p.out_rows(), channels};
    const auto blank = [&] { return device.output<S>(scratch, shape); };
    const S* upstream = device.data<S>(out_grad, "the output's gradient", shape);
    if (attributes.relu) {
      const sparse_tensor::Rectify<S> gate{device.data<S>(out, "the output", shape), upstream, out.numel(),
                                           blank()};
      run(device, gate);
      upstream = gate.out;
    }
    S *convolved = blank(), *convolved_grad = blank();
    const sparse_conv::Backward<S, decltype(p.map)> convolution{
        p, convolved_grad, device.output<S>(grads, x.shape(), attributes.needs_grad[kX]),
        device.output<S>(grads, weight.shape(), attributes.needs_grad[kWeight]),
        device.output<S>(grads, {channels}, attributes.needs_grad[kBias])};
    double* moments = device.data<double>(statistics, "statistics", {2, channels});
    run_kernel(
        sparse_conv::Forward<S, decltype(p.map)>{p, device.data<S>(bias, "bias", {channels}), convolved});
    run(device, batch_norm::Backward<S>{{{convolved, p.out_rows(), channels},
                                         moments,
                                         moments + channels,
                                         attributes.epsilon,
                                         device.data<T>(scale, "BatchNorm's weight", {channels})},
                                        false,
                                        upstream,
                                        convolved_grad,
                                        device.output<T>(grads, {channels}, attributes.needs_grad[kScale]),
                                        device.output<T>(grads, {channels}, attributes.needs_grad[kShift])});
    run_kernel(convolution);
  };
  sparse_conv::with_problem(attributes, x, weight, {fine_sites, pairs, starts, order}, body);
  return sent_back(grads, {x, weight, bias, scale, shift});
}

Shapes shapes(const Shapes& inputs) {
  return {{-1, size_at(inputs[kWeight], 4)}, {2, size_at(inputs[kWeight], 4)}};
}
DTypes dtypes(const DTypes& inputs) { return {inputs[kX], DType::FLOAT64}; }

const Registration op({kName,
                       {"X", "Weight", Optional("Bias"), Optional("Scale"), Optional("Shift"), "Mean",
                        "Variance", "FineSites", "Pairs", "Starts", "Order"},
                       {"Out", "Statistics"},
                       binding<kName, forward>(),
                       infer<shapes>,
                       infer<dtypes>},
                      {{"X", "Weight", Optional("Bias"), Optional("Scale"), Optional("Shift"), "FineSites",
                        "Pairs", "Starts", "Order", "Out", "Statistics", Grad("Out")},
                       {Grad("X"), Grad("Weight"), Grad(Optional("Bias")), Grad(Optional("Scale")),
                        Grad(Optional("Shift"))},
                       binding<kName, backward>()});

}  // namespace
}  // namespace paddle_ext::sparse_block
