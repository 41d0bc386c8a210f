#include "bridge/op.h"

#include <algorithm>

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
Matrix<S> matrix(const Tensor& x) {
  const Shape shape = shape_like(x, "x's values", {kAny, kAny});
  return {kCpu.data<S>(x, "x"), shape[0], shape[1]};
}

// Statistics are [2, channels] in double: the means, then the variances.
template <class S>
Problem<S> problem(const Matrix<S>& m, const double* statistics, double epsilon, const MaybeTensor& weight) {
  return {m, statistics, statistics + m.channels, epsilon,
          kCpu.data<Wide<S>>(weight, "weight", {m.channels})};
}

Tensors moments(const NoAttributes&, const Tensor& x) {
  Tensors outputs;
  dispatch_floats(x, "x", [&](auto type) {
    using S = decltype(type);
    const Matrix<S> m = matrix<S>(x);
    double* statistics = kCpu.output<double>(outputs, {2, m.channels});
    std::fill_n(statistics, 2 * m.channels, 0.0);
    if (x.numel() > 0) run(Moments<S>{m, statistics, statistics + m.channels});
  });
  return outputs;
}

// Appends a running statistic's next value. If the batch was not measured, also copies it into `used`.
void advance(const Tensor& running, const char* name, int64_t channels, double momentum, bool measured,
             double* used, Tensors& outputs) {
  dispatch_floats(running, name, [&](auto type) {
    using T = decltype(type);
    const T* old = kCpu.data<T>(running, name, {channels});
    T* next = kCpu.output<T>(outputs, {channels});
    for (int64_t c = 0; c < channels; ++c) {
      if (measured) {
        next[c] = momentum * old[c] + (1 - momentum) * used[c];
      } else {
        next[c] = old[c];
        used[c] = old[c];
      }
    }
  });
}

// Also returns the running statistics' next values. Python stores them: an op cannot, in every mode.
Tensors forward(const Attributes& attributes, const Tensor& x, const MaybeTensor& weight,
                const MaybeTensor& bias, const Tensor& mean, const Tensor& variance) {
  Tensors outputs;
  dispatch_floats(x, "x", [&](auto type) {
    using S = decltype(type);
    const Matrix<S> m = matrix<S>(x);
    S* out = kCpu.output<S>(outputs, x.shape());
    double* statistics = kCpu.output<double>(outputs, {2, m.channels});
    const bool measures = attributes.batch_statistics && x.numel() > 0;
    if (measures) run(Moments<S>{m, statistics, statistics + m.channels});
    advance(mean, "_mean", m.channels, attributes.momentum, measures, statistics, outputs);
    advance(variance, "_variance", m.channels, attributes.momentum, measures, statistics + m.channels,
            outputs);
    run(Forward<S>{problem(m, statistics, attributes.epsilon, weight),
                   kCpu.data<Wide<S>>(bias, "bias", {m.channels}), out});
  });
  return outputs;
}

Tensors backward(const Attributes& attributes, const Tensor& x, const MaybeTensor& weight,
                 const MaybeTensor& /*bias*/, const Tensor& statistics, const Tensor& out_grad) {
  Tensors grads;
  dispatch_floats(x, "x", [&](auto type) {
    using S = decltype(type);
    const Matrix<S> m = matrix<S>(x);
    run(Backward<S>{
        problem(m, kCpu.data<double>(statistics, "statistics", {2, m.channels}), attributes.epsilon, weight),
        attributes.batch_statistics, kCpu.data<S>(out_grad, "the output's gradient", x.shape()),
        kCpu.output<S>(grads, x.shape(), attributes.needs_grad[kX]),
        kCpu.output<Wide<S>>(grads, {m.channels}, attributes.needs_grad[kWeight]),
        kCpu.output<Wide<S>>(grads, {m.channels}, attributes.needs_grad[kBias])});
  });
  return grads;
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
