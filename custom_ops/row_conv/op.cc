#include "bridge/op.h"

#include <algorithm>

#include "row_conv/binding.h"

namespace paddle_ext::row_conv {
namespace {

enum Input { kX, kWeight, kLengths, kBias };

struct Attributes {
  std::string act;
  int64_t past;
  int64_t held;  // The last frames of each sequence that go unanswered.
  NeedsGrad needs_grad;

  template <class Visit>
  void each(Visit visit) {
    visit("act", act);
    visit("past", past);
    visit("held", held);
    visit("needs_grad", needs_grad);
  }
};

// Version 0.1.0's, with no past and no bias. A streaming call holds the frames whose lookahead is incomplete.
struct ReleasedAttributes {
  std::string act;
  bool streaming;
  NeedsGrad needs_grad;

  template <class Visit>
  void each(Visit visit) {
    visit("act", act);
    visit("streaming", streaming);
    visit("needs_grad", needs_grad);
  }

  Attributes general(const Shape& weight) const {
    return {act, 0, streaming ? size_at(weight, 0) - 1 : 0, needs_grad};
  }
};

// How x divides into sequences.
struct Layout {
  Layout(const Device& device, const Tensor& x, const Tensor& weight, const MaybeTensor& lengths,
         const Attributes& attributes)
      : out_shape(x.shape()) {
    const Shape shape = x.shape();
    const bool padded = shape.size() == 3, streaming = attributes.held != 0;
    require(padded || (shape.size() == 2 && !streaming), "x must be [batch, time, channels]",
            streaming ? "" : " or [frames, channels]", ", got shape ", shape);
    channels = shape.back();
    taps = shape_like(weight, "weight", {kAny, channels})[0];
    require(taps > 0, "weight must have at least one row, got shape ", weight.shape());
    require(within(attributes.past, taps) && within(attributes.held, taps),
            "the past and the held frames must be fewer than the ", taps, " taps, got ", attributes.past,
            " and ", attributes.held);
    const int time_axis = padded ? 1 : 0;
    frames = {0, shape[time_axis], attributes.held, !padded, nullptr, true};
    out_shape[time_axis] = frames.answered();
    if (!lengths) {
      frames.count = x.numel() == 0 ? 0 : padded ? shape[0] : 1;
      if (device.is_cpu()) sequences = list_sequences(frames);
      return;
    }
    frames.count = shape_like(*lengths, "lengths", {padded ? shape[0] : kAny})[0];
    // Lengths that are on the host cost no wait to check there.
    frames.checked = device.is_cpu() || lengths->is_cpu() || x.numel() == 0;
    if (frames.checked) {
      wide_lengths = kCpu.indices(*lengths, "lengths");
      frames.lengths = kCpu.data<int64_t>(wide_lengths, "lengths");
      sequences = list_sequences(frames);
    }
    if (!device.is_cpu()) {
      wide_lengths = device.indices(*lengths, "lengths");
      frames.lengths = device.data<int64_t>(wide_lengths, "lengths");
    }
    if (x.numel() == 0) {
      sequences.clear();
      frames.count = 0;
    }
  }

  template <class S>
  Problem<S> problem(const Device& device, const Tensor& x, const Tensor& weight, const MaybeTensor& bias,
                     const Attributes& attributes) const {
    return {frames,
            sequences.data(),
            int64_t(sequences.size()),
            channels,
            taps,
            activation_named(attributes.act),
            device.data<S>(x, "x"),
            device.data<S>(weight, "weight"),
            device.data<S>(bias, "bias", {channels}),
            attributes.past};
  }

  Shape out_shape;
  int64_t channels, taps;
  Frames frames;
  Tensor wide_lengths;
  std::vector<Sequence> sequences;
};

Tensors forward(const Attributes& attributes, const Tensor& x, const Tensor& weight,
                const MaybeTensor& lengths, const MaybeTensor& bias) {
  const Device device(weight);
  const Layout layout(device, x, weight, lengths, attributes);
  require_if_given(attributes.needs_grad[kBias], bias, "bias", {layout.channels});
  require_if_given(attributes.needs_grad[kLengths], lengths, "lengths",
                   {x.shape().size() == 3 || x.numel() == 0 ? x.shape()[0] : kAny});
  Tensors outputs;
  dispatch_all_floats(x, "x", [&](auto type) {
    using S = decltype(type);
    const Forward<S> args{layout.problem<S>(device, x, weight, bias, attributes),
                          device.output<S>(outputs, layout.out_shape)};
    if (args.out) run(device, args);
  });
  return outputs;
}

Tensors backward(const Attributes& attributes, const Tensor& x, const Tensor& weight,
                 const MaybeTensor& lengths, const MaybeTensor& bias, const Tensor& out_grad) {
  const Device device(weight);
  const Layout layout(device, x, weight, lengths, attributes);
  Tensors grads;
  dispatch_all_floats(x, "x", [&](auto type) {
    using S = decltype(type);
    run(device, Backward<S>{layout.problem<S>(device, x, weight, bias, attributes),
                            device.data<S>(out_grad, "the output's gradient", layout.out_shape),
                            device.output<S>(grads, x.shape(), attributes.needs_grad[kX]),
                            device.output<S>(grads, weight.shape(), attributes.needs_grad[kWeight]),
                            device.output<S>(grads, {layout.channels}, attributes.needs_grad[kBias])});
  });
  return sent_back(grads, {x, weight, bias});
}

Tensors released_forward(const ReleasedAttributes& attributes, const Tensor& x, const Tensor& weight,
                         const MaybeTensor& lengths) {
  return forward(attributes.general(weight.shape()), x, weight, lengths, {});
}

Tensors released_backward(const ReleasedAttributes& attributes, const Tensor& x, const Tensor& weight,
                          const MaybeTensor& lengths, const Tensor& out_grad) {
  const Tensors grads = backward(attributes.general(weight.shape()), x, weight, lengths, {}, out_grad);
  return {grads[0], grads[1]};
}

Shapes shapes(const Attributes& attributes, const Shapes& inputs) {
  Shape out = inputs[kX];
  if (attributes.held != 0 && out.size() == 3) out[1] = -1;
  return {out};
}

Shapes released_shapes(const ReleasedAttributes& attributes, const Shapes& inputs) {
  return shapes(attributes.general(inputs[kWeight]), inputs);
}

const Registration general_op({"row_conv_general",
                               {"X", "Weight", Optional("Lengths"), Optional("Bias")},
                               {"Out"},
                               binding<kName, forward>(),
                               infer<shapes, Attributes>,
                               infer<first_dtype>},
                              {{"X", "Weight", Optional("Lengths"), Optional("Bias"), Grad("Out")},
                               {Grad("X"), Grad("Weight"), Grad(Optional("Bias"))},
                               binding<kName, backward>()});

const Registration released_op({kName,
                                {"X", "Weight", Optional("Lengths")},
                                {"Out"},
                                binding<kName, released_forward>(),
                                infer<released_shapes, ReleasedAttributes>,
                                infer<first_dtype>},
                               {{"X", "Weight", Optional("Lengths"), Grad("Out")},
                                {Grad("X"), Grad("Weight")},
                                binding<kName, released_backward>()});

}  // namespace
}  // namespace paddle_ext::row_conv
