#include "bridge/op.h"

#include <algorithm>

#include "batch_norm/batch_norm.h"

namespace paddle_ext::batch_norm {
namespace {

constexpr char kName[] = "batch_norm";

template <class T>
Matrix<T> matrix(const Tensor& x) {
  const Shape shape = shape_like(x, "x's values", {kAny, kAny});
  return {kCpu.data<T>(x, "x"), shape[0], shape[1]};
}

// Statistics are [2, channels] in double: the means, then the variances.
template <class T>
Problem<T> problem(const Matrix<T>& m, const double* statistics, int64_t epsilon, const MaybeTensor& weight) {
  return {m, statistics, statistics + m.channels, real(epsilon),
          kCpu.data<T>(weight, "weight", {m.channels})};
}

Tensors moments(const Tensor& x) {
  Tensors outputs;
  dispatch_floats(x, "x", [&](auto type) {
    const auto m = matrix<decltype(type)>(x);
    double* statistics = kCpu.output<double>(outputs, {2, m.channels});
    std::fill_n(statistics, 2 * m.channels, 0.0);
    if (x.numel() > 0) run(Moments<decltype(type)>{m, statistics, statistics + m.channels});
  });
  return outputs;
}

// Also returns the running statistics' next values. Python stores them: an op cannot, in every mode.
Tensors forward(const Tensor& x, const MaybeTensor& weight, const MaybeTensor& bias, const Tensor& mean,
                const Tensor& variance, int64_t epsilon, int64_t momentum, bool batch_statistics, int) {
  Tensors outputs;
  dispatch_floats(x, "x", [&](auto type) {
    using T = decltype(type);
    const Matrix<T> m = matrix<T>(x);
    T* out = kCpu.output<T>(outputs, x.shape());
    double* statistics = kCpu.output<double>(outputs, {2, m.channels});
    const bool measures = batch_statistics && x.numel() > 0;
    if (measures) run(Moments<T>{m, statistics, statistics + m.channels});
    for (const Tensor* running : {&mean, &variance}) {
      const char* name = running == &mean ? "_mean" : "_variance";
      double* used = statistics + (running == &mean ? 0 : m.channels);
      dispatch_floats(*running, name, [&](auto running_type) {
        const auto* old = kCpu.data<decltype(running_type)>(*running, name, {m.channels});
        auto* next = kCpu.output<decltype(running_type)>(outputs, {m.channels});
        for (int64_t c = 0; c < m.channels; ++c) {
          next[c] = measures ? real(momentum) * old[c] + (1 - real(momentum)) * used[c] : used[c] = old[c];
        }
      });
    }
    run(Forward<T>{problem(m, statistics, epsilon, weight), kCpu.data<T>(bias, "bias", {m.channels}), out});
  });
  return outputs;
}

Tensors backward(const Tensor& x, const MaybeTensor& weight, const MaybeTensor&, const Tensor& statistics,
                 const Tensor& out_grad, int64_t epsilon, int64_t, bool batch_statistics, int needs_grad) {
  Tensors grads;
  dispatch_floats(x, "x", [&](auto type) {
    using T = decltype(type);
    const Matrix<T> m = matrix<T>(x);
    run(Backward<T>{problem(m, kCpu.data<double>(statistics, "statistics", {2, m.channels}), epsilon, weight),
                    batch_statistics, kCpu.data<T>(out_grad, "the output's gradient", x.shape()),
                    kCpu.output<T>(grads, x.shape(), needs(needs_grad, 0)),
                    kCpu.output<T>(grads, {m.channels}, needs(needs_grad, 1)),
                    kCpu.output<T>(grads, {m.channels}, needs(needs_grad, 2))});
  });
  return grads;
}

Shapes shapes(const Shapes& inputs, const VectorShapes&, const Attributes&) {
  return {inputs[0], {2, size_at(inputs[0], 1)}, inputs[3], inputs[4]};
}

DTypes dtypes(const DTypes& inputs, const VectorDTypes&, const Attributes&) {
  return {inputs[0], DType::FLOAT64, inputs[3], inputs[4]};
}

const Registration registrations[] = {
    {{kName,
      {"X", Optional("Weight"), Optional("Bias"), "Mean", "Variance"},
      {"Out", "Statistics", "NextMean", "NextVariance"},
      {"epsilon: int64_t", "momentum: int64_t", "batch_statistics: bool", "needs_grad: int"},
      guarded<kName, forward>,
      shapes,
      dtypes},
     {{"X", Optional("Weight"), Optional("Bias"), "Statistics", Grad("Out")},
      {Grad("X"), Grad(Optional("Weight")), Grad(Optional("Bias"))},
      guarded<kName, backward>}},
    Registration({"batch_norm_moments", {"X"}, {"Statistics"}, {}, guarded<kName, moments>})};

}  // namespace
}  // namespace paddle_ext::batch_norm
