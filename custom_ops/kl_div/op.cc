#include "kl_div/binding.h"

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

struct MixtureAttributes : LogitsAttributes {
  double beta;

  template <class Visit>
  void each(Visit visit) {
    LogitsAttributes::each(visit);
    visit("beta", beta);
  }
};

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

template <class X, class Y>
LogitsProblem<X, Y> problem(const Device& device, const Rows& rows, const Tensor& input, const Tensor& label,
                            const MixtureAttributes& attributes) {
  return {device.data<X>(input, "input"),
          device.data<Y>(label, "label"),
          rows.mask,
          rows.count,
          rows.classes,
          attributes.temperature,
          attributes.beta};
}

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
    run(device, LogitsForward<X, Y>{problem<X, Y>(device, rows, input, label, attributes), loss,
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
    run(device, LogitsBackward<X, Y>{problem<X, Y>(device, rows, input, label, attributes),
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

Shapes mixture_shapes(const MixtureAttributes& attributes, const Shapes& inputs) {
  Shapes outputs = logits_shapes<kSummaryFields>(attributes, inputs);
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
                              infer<logits_shapes<kSummaryFields>, LogitsAttributes>,
                              infer<logits_dtypes, LogitsAttributes>},
                             {{"Input", "Label", Optional("Mask"), "Summaries", Grad("Loss")},
                              {Grad("Input"), Grad("Label")},
                              binding<kLogitsName, logits_backward>()});

const Names kMixtureGradInputs{"Input", "Label", Optional("Mask"), "Summaries", "Mixtures", Grad("Loss")};

const Registration mixture_op({kMixtureName,
                               {"Input", "Label", Optional("Mask")},
                               {"Loss", "Summaries", "Mixtures"},
                               binding<kMixtureName, mixture_forward>(),
                               infer<mixture_shapes, MixtureAttributes>,
                               infer<mixture_dtypes, MixtureAttributes>},
                              {kMixtureGradInputs,
                               {Grad("Input"), Grad("Label")},
                               binding<kMixtureName, mixture_backward>()});

// For linear_distillation_loss, which works outside autograd.
const Registration slopes_op({"js_div_with_logits_slopes",
                              kMixtureGradInputs,
                              {"Slopes", "LabelSlopes"},
                              binding<kMixtureName, mixture_backward>()});

}  // namespace
}  // namespace paddle_ext::kl_div
