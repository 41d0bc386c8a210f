// What the losses' bindings share.
#pragma once

#include <algorithm>

#include "bridge/op.h"
#include "kl_div/kl_div.h"

namespace paddle_ext::kl_div {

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

enum class Reduction { kNone, kSum, kMean, kBatchMean };

inline Reduction parse(const std::string& reduction) {
  return choose<Reduction>("reduction", reduction, {"none", "sum", "mean", "batchmean"});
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

  LossLayout loss;
  int64_t count = 1, classes;
  const bool* mask = nullptr;
  Tensors converted;
};

template <int64_t kSummaryFields>
Shapes logits_shapes(const LogitsAttributes& attributes, const Shapes& inputs) {
  Shape loss = attributes.reduction == "none" ? inputs[0] : Shape{};
  if (!loss.empty()) loss.pop_back();
  return {loss, {-1, kSummaryFields}};
}

inline DTypes logits_dtypes(const LogitsAttributes& attributes, const DTypes& inputs) {
  const DType wide = inputs[0] == DType::FLOAT64 ? DType::FLOAT64 : DType::FLOAT32;
  return {attributes.reduction == "none" ? inputs[0] : wide, wide};
}

}  // namespace paddle_ext::kl_div
