// The ops that carry a stream from one chunk to the next.
#include <algorithm>

#include "row_conv/binding.h"

namespace paddle_ext::row_conv {
namespace {

namespace push {

enum Input { kChunk, kHistory, kWeight, kBias, kLengths };

struct Attributes {
  std::string act;
  NeedsGrad needs_grad;

  template <class Visit>
  void each(Visit visit) {
    visit("act", act);
    visit("needs_grad", needs_grad);
  }
};

struct Layout {
  Layout(const Device& device, const Tensor& chunk, const Tensor& weight, const MaybeTensor& lengths)
      : chunk_shape(shape_like(chunk, "chunk", {kAny, kAny, kAny})),
        history_shape{chunk_shape[0], shape_like(weight, "weight", {kAny, chunk_shape[2]})[0] - 1,
                      chunk_shape[2]} {
    require(history_shape[1] >= 0, "weight must have at least one row, got shape ", weight.shape());
    if (!present(lengths)) return;
    shape_like(*lengths, "lengths", {chunk_shape[0]});
    // Lengths that are on the host cost no wait to check there.
    checked = device.is_cpu() || lengths->is_cpu() || chunk.numel() == 0;
    if (checked) {
      const Tensor on_host = kCpu.indices(*lengths, "lengths");
      list_sequences(
          {chunk_shape[0], chunk_shape[1], 0, false, kCpu.data<int64_t>(on_host, "lengths"), true});
    }
    wide_lengths = device.indices(*lengths, "lengths");
  }

  template <class S>
  Streams<S> streams(const Device& device, S* history, S* chunk) const {
    const int64_t* lengths = wide_lengths.defined() ? device.data<int64_t>(wide_lengths, "lengths") : nullptr;
    return {chunk_shape[0], history_shape[1], chunk_shape[1], chunk_shape[2], lengths, history, chunk};
  }

  bool is_empty() const {
    return chunk_shape[0] == 0 || chunk_shape[2] == 0 || chunk_shape[1] + history_shape[1] == 0;
  }

  Shape chunk_shape, history_shape;
  Tensor wide_lengths;
  bool checked = true;
};

// A history without elements stands for zeros.
Tensors forward(const Attributes& attributes, const Tensor& chunk, const MaybeTensor& history,
                const Tensor& weight, const MaybeTensor& bias, const MaybeTensor& lengths) {
  const Device device(weight);
  const Layout layout(device, chunk, weight, lengths);
  const int64_t channels = layout.chunk_shape[2];
  require_if_given(attributes.needs_grad[kHistory], history, "history", layout.history_shape);
  require_if_given(attributes.needs_grad[kBias], bias, "bias", {channels});
  require_if_given(attributes.needs_grad[kLengths], lengths, "lengths", {layout.chunk_shape[0]});
  Tensors outputs;
  dispatch_all_floats(chunk, "chunk", [&](auto type) {
    using S = decltype(type);
    const Push<S> args{layout.streams(device, device.data<S>(history, "history", layout.history_shape),
                                      device.data<S>(chunk, "chunk")),
                       layout.checked,
                       activation_named(attributes.act),
                       device.data<S>(weight, "weight"),
                       device.data<S>(bias, "bias", {channels}),
                       device.output<S>(outputs, layout.chunk_shape),
                       device.output<S>(outputs, layout.history_shape)};
    if (!layout.is_empty()) run(device, args);
  });
  return outputs;
}

// That of a convolution of the history and the chunk, joined.
Tensors backward(const Attributes& attributes, const Tensor& chunk, const MaybeTensor& history,
                 const Tensor& weight, const MaybeTensor& bias, const MaybeTensor& lengths,
                 const Tensor& out_grad, const Tensor& next_grad) {
  const Device device(weight);
  const Layout layout(device, chunk, weight, lengths);
  Tensors grads, scratch;
  dispatch_all_floats(chunk, "chunk", [&](auto type) {
    using S = decltype(type);
    const Streams<S> given = layout.streams(device, device.data<S>(history, "history", layout.history_shape),
                                            device.data<S>(chunk, "chunk"));
    const Shape joined{layout.is_empty() ? 0 : given.count, given.held + given.time, given.channels};
    const Join<S> join{given, device.output<S>(scratch, joined),
                       device.output<int64_t>(scratch, {joined[0]})};
    if (join.joined) run(device, join);
    const Frames frames{joined[0], joined[1], given.held, false, join.lengths, true};
    const std::vector<Sequence> sequences =
        device.is_cpu() ? list_sequences(frames) : std::vector<Sequence>();

    // Paddle passes no gradient for an output that nothing used.
    S* upstream = out_grad.defined() ? device.data<S>(out_grad, "the output's gradient", layout.chunk_shape)
                                     : device.output<S>(scratch, layout.chunk_shape);
    if (!out_grad.defined()) device.zero(upstream, chunk.numel() * sizeof(S));
    S* chunk_grad = device.output<S>(grads, layout.chunk_shape, attributes.needs_grad[kChunk]);
    S* history_grad = device.output<S>(grads, layout.history_shape, attributes.needs_grad[kHistory]);
    const Backward<S> args{{frames, sequences.data(), int64_t(sequences.size()), given.channels,
                            given.held + 1, activation_named(attributes.act), join.joined,
                            device.data<S>(weight, "weight"), device.data<S>(bias, "bias", {given.channels})},
                           upstream,
                           device.output<S>(scratch, joined, chunk_grad || history_grad),
                           device.output<S>(grads, weight.shape(), attributes.needs_grad[kWeight]),
                           device.output<S>(grads, {given.channels}, attributes.needs_grad[kBias])};
    run(device, args);
    if (!args.x_grad) return;
    run(device, Split<S>{layout.streams(device, history_grad, chunk_grad), args.x_grad,
                         device.data<S>(MaybeTensor(next_grad), "the next history's gradient",
                                        layout.history_shape)});
  });
  return sent_back(grads, {chunk, history, weight, bias});
}

Shapes shapes(const Shapes& inputs) {
  const int64_t taps = size_at(inputs[kWeight], 0);
  return {inputs[kChunk],
          {size_at(inputs[kChunk], 0), taps > 0 ? taps - 1 : -1, size_at(inputs[kWeight], 1)}};
}

DTypes dtypes(const DTypes& inputs) { return {inputs[kChunk], inputs[kChunk]}; }

const Registration op({"row_conv_push",
                       {"Chunk", Optional("History"), "Weight", Optional("Bias"), Optional("Lengths")},
                       {"Out", "NextHistory"},
                       binding<kName, forward>(),
                       infer<shapes>,
                       infer<dtypes>},
                      {{"Chunk", Optional("History"), "Weight", Optional("Bias"), Optional("Lengths"),
                        Grad("Out"), Grad("NextHistory")},
                       {Grad("Chunk"), Grad(Optional("History")), Grad("Weight"), Grad(Optional("Bias"))},
                       binding<kName, backward>()});

}  // namespace push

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
  dispatch_all_floats(chunk, "chunk", [&](auto type) {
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
  dispatch_all_floats(chunk, "chunk", [&](auto type) {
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
