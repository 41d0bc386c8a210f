#include "kl_div/binding.h"
#include "kl_div/top_k.h"

namespace paddle_ext::kl_div {
namespace {

constexpr char kName[] = "kl_div_with_top_k";
constexpr int64_t kSummaryFields = sizeof(TopKSummary<float>) / sizeof(float);

enum Input { kInput, kIds, kLogProbs, kMask };

// `ids` are int64.
template <class X>
TopKProblem<X> problem(const Device& device, const Rows& rows, const Tensor& input, const Tensor& ids,
                       const Tensor& log_probs, double temperature) {
  Shape slots = rows.loss.each;
  slots.push_back(kAny);
  slots = shape_like(ids, "ids", slots);
  return {device.data<X>(input, "input"),
          device.data<int64_t>(ids, "ids"),
          device.data<Wide<X>>(log_probs, "log_probs", slots),
          rows.mask,
          rows.count,
          rows.classes,
          slots.back(),
          temperature};
}

Tensors forward(const LogitsAttributes& attributes, const Tensor& input, const Tensor& ids,
                const Tensor& log_probs, const MaybeTensor& mask) {
  const Device device(input);
  Tensors outputs;
  dispatch_all_floats(input, "input", [&](auto x) {
    using X = decltype(x);
    const Rows rows(device, input, mask, attributes.reduction, /*checks=*/true);
    require_if_given(attributes.needs_grad[kMask], mask, "mask", rows.loss.each);
    const Tensor wide_ids = device.indices(ids, "ids");
    const Loss<X> loss = rows.loss.allocate<X>(device, outputs);
    Wide<X>* summaries = device.output<Wide<X>>(outputs, {rows.count, kSummaryFields});
    run(device, TopKForward<X>{problem<X>(device, rows, input, wide_ids, log_probs, attributes.temperature),
                               loss, reinterpret_cast<TopKSummary<Wide<X>>*>(summaries)});
  });
  return outputs;
}

Tensors backward(const LogitsAttributes& attributes, const Tensor& input, const Tensor& ids,
                 const Tensor& log_probs, const MaybeTensor& mask, const Tensor& summaries,
                 const Tensor& loss_grad) {
  const Device device(input);
  Tensors grads;
  dispatch_all_floats(input, "input", [&](auto x) {
    using X = decltype(x);
    const Rows rows(device, input, mask, attributes.reduction, /*checks=*/false);
    const Tensor wide_ids = device.indices(ids, "ids");
    const Wide<X>* saved = device.data<Wide<X>>(summaries, "summaries", {rows.count, kSummaryFields});
    run(device,
        TopKBackward<X>{problem<X>(device, rows, input, wide_ids, log_probs, attributes.temperature),
                        reinterpret_cast<const TopKSummary<Wide<X>>*>(saved),
                        rows.loss.gradient<X>(device, loss_grad), device.output<X>(grads, input.shape())});
  });
  return sent_back(grads, {input});
}

const Names kGradInputs{"Input", "Ids", "LogProbs", Optional("Mask"), "Summaries", Grad("Loss")};

const Registration top_k_op({kName,
                             {"Input", "Ids", "LogProbs", Optional("Mask")},
                             {"Loss", "Summaries"},
                             binding<kName, forward>(),
                             infer<logits_shapes<kSummaryFields>, LogitsAttributes>,
                             infer<logits_dtypes, LogitsAttributes>},
                            {kGradInputs, {Grad("Input")}, binding<kName, backward>()});

// For linear_distillation_loss, which works outside autograd.
const Registration slopes_op(
    {"kl_div_with_top_k_slopes", kGradInputs, {"Slopes"}, binding<kName, backward>()});

}  // namespace
}  // namespace paddle_ext::kl_div
