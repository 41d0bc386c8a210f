#include "bridge/op.h"

#include <algorithm>

#include "row_conv/row_conv.h"

namespace paddle_ext::row_conv {
namespace {

constexpr char kName[] = "row_conv";

enum Input { kX, kWeight, kLengths };

struct Attributes {
  std::string act;
  bool streaming;
  NeedsGrad needs_grad;

  template <class Visit>
  void each(Visit visit) {
    visit("act", act);
    visit("streaming", streaming);
    visit("needs_grad", needs_grad);
  }
};

// How x divides into sequences. A streaming call leaves the frames whose lookahead is incomplete unanswered.
struct Layout {
  Layout(const Device& device, const Tensor& x, const Tensor& weight, const MaybeTensor& lengths,
         bool streaming)
      : out_shape(x.shape()) {
    const Shape shape = x.shape();
    const bool padded = shape.size() == 3;
    require(padded || (shape.size() == 2 && !streaming), "x must be [batch, time, channels]",
            streaming ? "" : " or [frames, channels]", ", got shape ", shape);
    channels = shape.back();
    taps = shape_like(weight, "weight", {kAny, channels})[0];
    require(taps > 0, "weight must have at least one row, got shape ", weight.shape());
    const int time_axis = padded ? 1 : 0;
    frames = {0, shape[time_axis], streaming ? taps - 1 : 0, !padded, nullptr, true};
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
  Problem<S> problem(const Device& device, const Tensor& x, const Tensor& weight,
                     const std::string& act) const {
    return {frames,
            sequences.data(),
            int64_t(sequences.size()),
            channels,
            taps,
            choose<Activation>("act", act, {"none", "relu", "tanh", "sigmoid", "silu"}),
            device.data<S>(x, "x"),
            device.data<S>(weight, "weight")};
  }

  Shape out_shape;
  int64_t channels, taps;
  Frames frames;
  Tensor wide_lengths;
  std::vector<Sequence> sequences;
};

Tensors forward(const Attributes& attributes, const Tensor& x, const Tensor& weight,
                const MaybeTensor& lengths) {
  const Device device(weight);
  const Layout layout(device, x, weight, lengths, attributes.streaming);
  require_if_given(attributes.needs_grad[kLengths], lengths, "lengths",
                   {x.shape().size() == 3 || x.numel() == 0 ? x.shape()[0] : kAny});
  Tensors outputs;
  dispatch_floats_and_halves(x, "x", [&](auto type) {
    using S = decltype(type);
    const Forward<S> args{layout.problem<S>(device, x, weight, attributes.act),
                          device.output<S>(outputs, layout.out_shape)};
    if (args.out) run(device, args);
  });
  return outputs;
}

Tensors backward(const Attributes& attributes, const Tensor& x, const Tensor& weight,
                 const MaybeTensor& lengths, const Tensor& out_grad) {
  const Device device(weight);
  const Layout layout(device, x, weight, lengths, attributes.streaming);
  Tensors grads;
  dispatch_floats_and_halves(x, "x", [&](auto type) {
    using S = decltype(type);
    run(device, Backward<S>{layout.problem<S>(device, x, weight, attributes.act),
                            device.data<S>(out_grad, "the output's gradient", layout.out_shape),
                            device.output<S>(grads, x.shape(), attributes.needs_grad[kX]),
                            device.output<S>(grads, weight.shape(), attributes.needs_grad[kWeight])});
  });
  return sent_back(grads, {x, weight});
}

Shapes shapes(const Attributes& attributes, const Shapes& inputs) {
  Shape out = inputs[kX];
  if (attributes.streaming && out.size() == 3) out[1] = -1;
  return {out};
}

const Registration row_conv_op({kName,
                                {"X", "Weight", Optional("Lengths")},
                                {"Out"},
                                binding<kName, forward>(),
                                infer<shapes, Attributes>,
                                infer<first_dtype>},
                               {{"X", "Weight", Optional("Lengths"), Grad("Out")},
                                {Grad("X"), Grad("Weight")},
                                binding<kName, backward>()});

// The last `most` frames of the state followed by the chunk. Stock concat would do, but in the predictor it
// crashes on an empty tensor, which a stream's first state is.
namespace recent_frames {

enum Input { kState, kChunk };

struct Attributes {
  int64_t most;

  template <class Visit>
  void each(Visit visit) {
    visit("most", most);
  }
};

class Layout {
 public:
  Layout(const MaybeTensor& state, const Tensor& chunk, int64_t most)
      : shape(shape_like(chunk, "chunk", {kAny, kAny, kAny})) {
    frames_[kState] = present(state) ? shape_like(*state, "state", {shape[0], kAny, shape[2]})[1] : 0;
    frames_[kChunk] = shape[1];
    shape[1] = std::clamp<int64_t>(most, 0, frames_[kState] + frames_[kChunk]);
  }

  // Copies an input's kept frames to the result, or the other way if `back`.
  template <class S>
  void copy(const Device& device, Input input, S* own, S* result, bool back) const {
    const int64_t streams = shape[0], frames = shape[1], channels = shape[2];
    const int64_t after = input == kState ? frames_[kChunk] : 0;
    const int64_t kept = std::clamp<int64_t>(frames - after, 0, frames_[input]);
    if (streams == 0 || kept == 0 || channels == 0) return;
    Pitched from{own + (frames_[input] - kept) * channels, frames_[input] * channels * sizeof(S)};
    Pitched to{result + (frames - after - kept) * channels, frames * channels * sizeof(S)};
    if (back) std::swap(from, to);
    device.copy_rows(to, from, kept * channels * sizeof(S), streams);
  }

  Shape shape;

 private:
  int64_t frames_[2];
};

Tensors forward(const Attributes& attributes, const MaybeTensor& state, const Tensor& chunk) {
  const Device device(chunk);
  const Layout layout(state, chunk, attributes.most);
  Tensors outputs;
  dispatch_floats_and_halves(chunk, "chunk", [&](auto type) {
    using S = decltype(type);
    S* inputs[] = {device.data<S>(state, "state", {kAny, kAny, kAny}), device.data<S>(chunk, "chunk")};
    S* out = device.output<S>(outputs, layout.shape);
    for (Input input : {kState, kChunk}) layout.copy(device, input, inputs[input], out, /*back=*/false);
  });
  return outputs;
}

Tensors backward(const Attributes& attributes, const MaybeTensor& state, const Tensor& chunk,
                 const Tensor& out_grad) {
  const Layout layout(state, chunk, attributes.most);
  const Device device(chunk);
  const Shape shapes[] = {state ? state->shape() : Shape{0}, chunk.shape()};
  Tensors grads;
  dispatch_floats_and_halves(chunk, "chunk", [&](auto type) {
    using S = decltype(type);
    S* upstream = device.data<S>(out_grad, "the output's gradient", layout.shape);
    for (Input input : {kState, kChunk}) {
      S* grad = device.output<S>(grads, shapes[input]);
      device.zero(grad, grads.back().numel() * sizeof(S));
      layout.copy(device, input, grad, upstream, /*back=*/true);
    }
  });
  return sent_back(grads, {state, chunk});
}

Shapes shapes(const Shapes& inputs) { return {{size_at(inputs[kChunk], 0), -1, size_at(inputs[kChunk], 2)}}; }

DTypes dtypes(const DTypes& inputs) { return {inputs[kChunk]}; }

const Registration op({"row_conv_recent_frames",
                       {Optional("State"), "Chunk"},
                       {"Out"},
                       binding<kName, forward>(),
                       infer<shapes>,
                       infer<dtypes>},
                      {{Optional("State"), "Chunk", Grad("Out")},
                       {Grad(Optional("State")), Grad("Chunk")},
                       binding<kName, backward>()});

}  // namespace recent_frames

}  // namespace
}  // namespace paddle_ext::row_conv
