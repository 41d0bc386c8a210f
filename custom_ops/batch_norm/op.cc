#include "bridge/op.h"

#include "batch_norm/batch_norm.h"

namespace paddle_ext::batch_norm {
namespace {

constexpr char kName[] = "batch_norm";

enum Input { kX, kWeight, kBias, kMean, kVariance };

struct Attributes {
  double epsilon, momentum;
  bool batch_statistics;
  NeedsGrad needs_grad;

  template <class Visit>
  void each(Visit visit) {
    visit("epsilon", epsilon);
    visit("momentum", momentum);
    visit("batch_statistics", batch_statistics);
    visit("needs_grad", needs_grad);
  }
};

template <class S>
Matrix<S> matrix(const Device& device, const Tensor& x) {
  const Shape shape = shape_like(x, "x's values", {kAny, kAny});
  return {device.data<S>(x, "x"), shape[0], shape[1]};
}

// Statistics are [2, channels] in double: the means, then the variances.
template <class S>
Problem<S> problem(const Device& device, const Matrix<S>& m, double* statistics, double epsilon,
                   const MaybeTensor& weight) {
  return {m, statistics, statistics + m.channels, epsilon,
          device.data<Wide<S>>(weight, "weight", {m.channels})};
}

Tensors moments(const NoAttributes&, const Tensor& x) {
  const Device device(x);
  Tensors outputs;
  dispatch_all_floats(x, "x", [&](auto type) {
    using S = decltype(type);
    const Matrix<S> m = matrix<S>(device, x);
    double* statistics = device.output<double>(outputs, {2, m.channels});
    if (x.numel() == 0) return device.zero(statistics, 2 * m.channels * sizeof(double));
    run(device, Moments<S>{m, statistics, statistics + m.channels});
  });
  return outputs;
}

// Appends the output for its next value.
Running running(const Device& device, const Tensor& statistic, const char* name, int64_t channels,
                Tensors& outputs) {
  Running found;
  dispatch<float, double>(statistic, name, [&](auto type) {
    using T = decltype(type);
    found = {device.data<T>(statistic, name, {channels}), device.output<T>(outputs, {channels}),
             sizeof(T) == 8};
  });
  return found;
}

// Also returns the running statistics' next values. Python stores them: an op cannot, in every mode.
Tensors forward(const Attributes& attributes, const Tensor& x, const MaybeTensor& weight,
                const MaybeTensor& bias, const Tensor& mean, const Tensor& variance) {
  const Device device(mean);
  Tensors outputs;
  dispatch_all_floats(x, "x", [&](auto type) {
    using S = decltype(type);
    const Matrix<S> m = matrix<S>(device, x);
    S* out = device.output<S>(outputs, x.shape());
    double* statistics = device.output<double>(outputs, {2, m.channels});
    const Forward<S> args{problem(device, m, statistics, attributes.epsilon, weight),
                          device.data<Wide<S>>(bias, "bias", {m.channels}),
                          out,
                          running(device, mean, "_mean", m.channels, outputs),
                          running(device, variance, "_variance", m.channels, outputs),
                          attributes.momentum,
                          attributes.batch_statistics && x.numel() > 0};
    if (args.measured) run(device, Moments<S>{m, statistics, statistics + m.channels});
    run(device, args);
  });
  return outputs;
}

Tensors backward(const Attributes& attributes, const Tensor& x, const MaybeTensor& weight,
                 const MaybeTensor& bias, const Tensor& statistics, const Tensor& out_grad) {
  const Device device(statistics);
  Tensors grads;
  dispatch_all_floats(x, "x", [&](auto type) {
    using S = decltype(type);
    const Matrix<S> m = matrix<S>(device, x);
    run(device,
        Backward<S>{problem(device, m, device.data<double>(statistics, "statistics", {2, m.channels}),
                            attributes.epsilon, weight),
                    attributes.batch_statistics, device.data<S>(out_grad, "the output's gradient", x.shape()),
                    device.output<S>(grads, x.shape(), attributes.needs_grad[kX]),
                    device.output<Wide<S>>(grads, {m.channels}, attributes.needs_grad[kWeight]),
                    device.output<Wide<S>>(grads, {m.channels}, attributes.needs_grad[kBias])});
  });
  return sent_back(grads, {x, weight, bias});
}

Shapes shapes(const Shapes& inputs) {
  return {inputs[kX], {2, size_at(inputs[kX], 1)}, inputs[kMean], inputs[kVariance]};
}

DTypes dtypes(const DTypes& inputs) { return {inputs[kX], DType::FLOAT64, inputs[kMean], inputs[kVariance]}; }

const Registration batch_norm_op({kName,
                                  {"X", Optional("Weight"), Optional("Bias"), "Mean", "Variance"},
                                  {"Out", "Statistics", "NextMean", "NextVariance"},
                                  binding<kName, forward>(),
                                  infer<shapes>,
                                  infer<dtypes>},
                                 {{"X", Optional("Weight"), Optional("Bias"), "Statistics", Grad("Out")},
                                  {Grad("X"), Grad(Optional("Weight")), Grad(Optional("Bias"))},
                                  binding<kName, backward>()});

const Registration moments_op({"batch_norm_moments", {"X"}, {"Statistics"}, binding<kName, moments>()});

}  // namespace
}  // namespace paddle_ext::batch_norm
