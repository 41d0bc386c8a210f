#include "bridge/op.h"

#include <algorithm>

#include "kl_div/kl_div.h"

namespace paddle_ext::kl_div {
namespace {

constexpr char kName[] = "kl_div", kLogitsName[] = "kl_div_with_logits",
               kMixtureName[] = "js_div_with_logits";
constexpr int64_t kSummaryFields = sizeof(RowSummary<float>) / sizeof(float),
                  kMixtureFields = sizeof(MixtureSums<float>) / sizeof(float);

enum Input { kInput, kLabel, kMask };

struct Attributes {
  std::string reduction;
  bool log_target;
  NeedsGrad needs_grad;

  template <class Visit>
  void each(Visit visit) {
    visit("reduction", reduction);
    visit("log_target", log_target);
    visit("needs_grad", needs_grad);
  }
};

struct LogitsAttributes {
  std::string reduction;
  double temperature;
  NeedsGrad needs_grad;

  template <class Visit>
  void each(Visit visit) {
    visit("reduction", reduction);
    visit("temperature", temperature);
    visit("needs_grad", needs_grad);
  }
};

struct MixtureAttributes : LogitsAttributes {
  double beta;

  template <class Visit>
  void each(Visit visit) {
    LogitsAttributes::each(visit);
    visit("beta", beta);
  }
};

enum class Reduction { kNone, kSum, kMean, kBatchMean };

Reduction parse(const std::string& reduction) {
  return choose<Reduction>("reduction", reduction, {"none", "sum", "mean", "batchmean"});
}

// Calls body(X{}, Y{}). The label has the input's type, or a half type beside a float32 input.
template <class Body>
void dispatch_pair(const Tensor& input, const Tensor& label, const Body& body) {
  require(input.shape() == label.shape(), "input and label must have the same shape, got ", input.shape(),
          " and ", label.shape());
  dispatch_all_floats(input, "input", [&](auto x) {
    if constexpr (std::is_same_v<decltype(x), float>) {
      dispatch<float, Float16, BFloat16>(label, "label", [&](auto y) { body(x, y); });
    } else {
      body(x, x);
    }
  });
}

// The shape of the losses, and how they are reduced.
struct LossLayout {
  Shape each;
  bool reduced;
  double divisor;

  template <class X>
  Loss<X> allocate(const Device& device, Tensors& outputs) const {
    if (reduced) return {nullptr, device.output<Wide<X>>(outputs, {}), divisor};
    return {device.output<X>(outputs, each), nullptr, divisor};
  }

  template <class X>
  Loss<const X> gradient(const Device& device, const Tensor& grad) const {
    if (reduced) return {nullptr, device.data<Wide<X>>(grad, "the loss's gradient", {}), divisor};
    return {device.data<X>(grad, "the loss's gradient", each), nullptr, divisor};
  }
};

LossLayout layout(const Tensor& input, const std::string& name) {
  const Reduction reduction = parse(name);
  const Shape shape = input.shape();
  int64_t divisor = 1;
  if (reduction == Reduction::kMean) divisor = input.numel();
  if (reduction == Reduction::kBatchMean && !shape.empty()) divisor = shape[0];
  return {shape, reduction != Reduction::kNone, double(divisor)};
}

template <class X, class Y>
Problem<X, Y> problem(const Device& device, const Tensor& input, const Tensor& label, bool log_target) {
  return {device.data<X>(input, "input"), device.data<Y>(label, "label"), input.numel(), log_target};
}

Tensors forward(const Attributes& attributes, const Tensor& input, const Tensor& label) {
  const Device device(input);
  Tensors outputs;
  dispatch_pair(input, label, [&](auto x, auto y) {
    using X = decltype(x);
    using Y = decltype(y);
    run(device, Forward<X, Y>{problem<X, Y>(device, input, label, attributes.log_target),
                              layout(input, attributes.reduction).allocate<X>(device, outputs)});
  });
  return outputs;
}

Tensors backward(const Attributes& attributes, const Tensor& input, const Tensor& label,
                 const Tensor& loss_grad) {
  const Device device(input);
  Tensors grads;
  dispatch_pair(input, label, [&](auto x, auto y) {
    using X = decltype(x);
    using Y = decltype(y);
    run(device, Backward<X, Y>{problem<X, Y>(device, input, label, attributes.log_target),
                               layout(input, attributes.reduction).gradient<X>(device, loss_grad),
                               device.output<X>(grads, input.shape(), attributes.needs_grad[kInput]),
                               device.output<Y>(grads, input.shape(), attributes.needs_grad[kLabel])});
  });
  return sent_back(grads, {input, label});
}

struct Rows {
  Rows(const Device& device, const Tensor& input, const MaybeTensor& kept, const std::string& name,
       bool checks)
      : loss{input.shape(), parse(name) != Reduction::kNone, 1} {
    require(!loss.each.empty(), "input must have an axis of classes, got shape []");
    classes = loss.each.back();
    loss.each.pop_back();
    for (int64_t size : loss.each) count = checked_product(count, size);
    if (kept) mask = flags_of(device, *kept, checks);
    if (parse(name) != Reduction::kMean) return;
    if (mask && !device.is_cpu()) {
      loss.divisor = kKeptRows;
    } else {
      loss.divisor = greater(1, mask ? std::count(mask, mask + count, true) : count);
    }
  }

  // On the CPU, Python checks and converts a mask of numbers. On a GPU that would have to wait.
  const bool* flags_of(const Device& device, const Tensor& kept, [[maybe_unused]] bool checks) {
    shape_like(kept, "mask", loss.each);
    if (device.is_cpu() || kept.dtype() == DType::BOOL) return device.data<bool>(kept, "mask");
    bool* flags = device.output<bool>(converted, loss.each);
#ifdef PADDLE_EXT_CUDA
    dispatch<uint8_t, int32_t, int64_t, float, double, Float16, BFloat16>(kept, "mask", [&](auto type) {
      run_on_cuda(MaskFlags<decltype(type)>{device.data<decltype(type)>(kept, "mask"), count, flags, checks},
                  device.stream());
    });
#endif
    return flags;
  }

  template <class X, class Y>
  LogitsProblem<X, Y> problem(const Device& device, const Tensor& input, const Tensor& label,
                              const MixtureAttributes& attributes) const {
    return {device.data<X>(input, "input"),
            device.data<Y>(label, "label"),
            mask,
            count,
            classes,
            attributes.temperature,
            attributes.beta};
  }

  LossLayout loss;
  int64_t count = 1, classes;
  const bool* mask = nullptr;
  Tensors converted;
};

// A beta of 0 leaves the third output empty.
Tensors mixture_forward(const MixtureAttributes& attributes, const Tensor& input, const Tensor& label,
                        const MaybeTensor& mask) {
  const Device device(input);
  Tensors outputs;
  dispatch_pair(input, label, [&](auto x, auto y) {
    using X = decltype(x);
    using Y = decltype(y);
    const Rows rows(device, input, mask, attributes.reduction, /*checks=*/true);
    require_if_given(attributes.needs_grad[kMask], mask, "mask", rows.loss.each);
    const Loss<X> loss = rows.loss.allocate<X>(device, outputs);
    Wide<X>* summaries = device.output<Wide<X>>(outputs, {rows.count, kSummaryFields});
    Wide<X>* mixtures = device.output<Wide<X>>(outputs, {rows.count, kMixtureFields}, attributes.beta != 0);
    run(device, LogitsForward<X, Y>{rows.problem<X, Y>(device, input, label, attributes), loss,
                                    reinterpret_cast<RowSummary<Wide<X>>*>(summaries),
                                    reinterpret_cast<MixtureSums<Wide<X>>*>(mixtures)});
  });
  return outputs;
}

Tensors mixture_backward(const MixtureAttributes& attributes, const Tensor& input, const Tensor& label,
                         const MaybeTensor& mask, const Tensor& summaries, const Tensor& mixtures,
                         const Tensor& loss_grad) {
  const Device device(input);
  Tensors grads;
  dispatch_pair(input, label, [&](auto x, auto y) {
    using X = decltype(x);
    using Y = decltype(y);
    const Rows rows(device, input, mask, attributes.reduction, /*checks=*/false);
    const Wide<X>* saved = device.data<Wide<X>>(summaries, "summaries", {rows.count, kSummaryFields});
    const Wide<X>* mixed = attributes.beta != 0
                               ? device.data<Wide<X>>(mixtures, "mixtures", {rows.count, kMixtureFields})
                               : nullptr;
    run(device, LogitsBackward<X, Y>{rows.problem<X, Y>(device, input, label, attributes),
                                     reinterpret_cast<const RowSummary<Wide<X>>*>(saved),
                                     rows.loss.gradient<X>(device, loss_grad),
                                     device.output<X>(grads, input.shape(), attributes.needs_grad[kInput]),
                                     device.output<Y>(grads, input.shape(), attributes.needs_grad[kLabel]),
                                     reinterpret_cast<const MixtureSums<Wide<X>>*>(mixed)});
  });
  return sent_back(grads, {input, label});
}

Tensors logits_forward(const LogitsAttributes& attributes, const Tensor& input, const Tensor& label,
                       const MaybeTensor& mask) {
  const Tensors outputs = mixture_forward({attributes, 0}, input, label, mask);
  return {outputs[0], outputs[1]};
}

Tensors logits_backward(const LogitsAttributes& attributes, const Tensor& input, const Tensor& label,
                        const MaybeTensor& mask, const Tensor& summaries, const Tensor& loss_grad) {
  return mixture_backward({attributes, 0}, input, label, mask, summaries, {}, loss_grad);
}

Shapes logits_shapes(const LogitsAttributes& attributes, const Shapes& inputs) {
  Shape loss = attributes.reduction == "none" ? inputs[kInput] : Shape{};
  if (!loss.empty()) loss.pop_back();
  return {loss, {-1, kSummaryFields}};
}

DTypes logits_dtypes(const LogitsAttributes& attributes, const DTypes& inputs) {
  const DType wide = inputs[kInput] == DType::FLOAT64 ? DType::FLOAT64 : DType::FLOAT32;
  return {attributes.reduction == "none" ? inputs[kInput] : wide, wide};
}

Shapes mixture_shapes(const MixtureAttributes& attributes, const Shapes& inputs) {
  Shapes outputs = logits_shapes(attributes, inputs);
  outputs.push_back({-1, kMixtureFields});
  return outputs;
}

DTypes mixture_dtypes(const MixtureAttributes& attributes, const DTypes& inputs) {
  DTypes outputs = logits_dtypes(attributes, inputs);
  outputs.push_back(outputs[1]);
  return outputs;
}

// Captured graphs never hold kl_div: it replaces a stock function, and must not tie a model to this library.
const Registration kl_div_op({kName, {"Input", "Label"}, {"Loss"}, binding<kName, forward>()},
                             {{"Input", "Label", Grad("Loss")},
                              {Grad("Input"), Grad("Label")},
                              binding<kName, backward>()});

const Registration logits_op({kLogitsName,
                              {"Input", "Label", Optional("Mask")},
                              {"Loss", "Summaries"},
                              binding<kLogitsName, logits_forward>(),
                              infer<logits_shapes, LogitsAttributes>,
                              infer<logits_dtypes, LogitsAttributes>},
                             {{"Input", "Label", Optional("Mask"), "Summaries", Grad("Loss")},
                              {Grad("Input"), Grad("Label")},
                              binding<kLogitsName, logits_backward>()});

const Registration mixture_op({kMixtureName,
                               {"Input", "Label", Optional("Mask")},
                               {"Loss", "Summaries", "Mixtures"},
                               binding<kMixtureName, mixture_forward>(),
                               infer<mixture_shapes, MixtureAttributes>,
                               infer<mixture_dtypes, MixtureAttributes>},
                              {{"Input", "Label", Optional("Mask"), "Summaries", "Mixtures", Grad("Loss")},
                               {Grad("Input"), Grad("Label")},
                               binding<kMixtureName, mixture_backward>()});

}  // namespace
}  // namespace paddle_ext::kl_div
