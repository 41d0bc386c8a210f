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
  Layout(const Tensor& x, const Tensor& weight, const MaybeTensor& lengths, bool streaming)
      : out_shape(x.shape()) {
    const Shape shape = x.shape();
    const bool padded = shape.size() == 3;
    require(padded || (shape.size() == 2 && !streaming), "x must be [batch, time, channels]",
            streaming ? "" : " or [frames, channels]", ", got shape ", shape);
    channels = shape.back();
    taps = shape_like(weight, "weight", {kAny, channels})[0];
    require(taps > 0, "weight must have at least one row, got shape ", weight.shape());
    const int time_axis = padded ? 1 : 0;
    const int64_t time = shape[time_axis];
    const int64_t held = streaming ? taps - 1 : 0;
    const int64_t answered = greater(0, time - held);
    out_shape[time_axis] = answered;

    const Tensor given = lengths ? kCpu.indices(*lengths, "lengths") : Tensor();
    const int64_t* values =
        lengths ? kCpu.data<int64_t>(given, "lengths", {padded ? shape[0] : kAny}) : nullptr;
    int64_t count = 0;
    if (lengths) {
      count = given.numel();
    } else if (x.numel() > 0) {
      count = padded ? shape[0] : 1;
    }
    int64_t total = 0;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t length = lengths ? values[i] : time;
      require(within(length, time + 1), "lengths[", i, "] = ", length, " is outside [0, ", time, "]");
      const Span packed{total, length, length};
      if (x.numel() > 0) {
        sequences.push_back(
            padded ? Sequence{{i * time, length, time}, {i * answered, greater(0, length - held), answered}}
                   : Sequence{packed, packed});
      }
      total += length;
    }
    require(padded || !lengths || total == time, "lengths must sum to the ", time, " rows of x, got ", total);
  }

  template <class S>
  Problem<S> problem(const Device& device, const Tensor& x, const Tensor& weight,
                     const std::string& act) const {
    return {sequences.data(),
            int64_t(sequences.size()),
            channels,
            taps,
            choose<Activation>("act", act, {"none", "relu", "tanh", "sigmoid", "silu"}),
            device.data<S>(x, "x"),
            device.data<S>(weight, "weight")};
  }

  Shape out_shape;
  int64_t channels, taps;
  std::vector<Sequence> sequences;
};

Tensors forward(const Attributes& attributes, const Tensor& x, const Tensor& weight,
                const MaybeTensor& lengths) {
  const Device device(weight);
  const Layout layout(x, weight, lengths, attributes.streaming);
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
  const Layout layout(x, weight, lengths, attributes.streaming);
  Tensors grads;
  dispatch_floats_and_halves(x, "x", [&](auto type) {
    using S = decltype(type);
    run(device, Backward<S>{layout.problem<S>(device, x, weight, attributes.act),
                            device.data<S>(out_grad, "the output's gradient", layout.out_shape),
                            device.output<S>(grads, x.shape(), attributes.needs_grad[kX]),
                            device.output<S>(grads, weight.shape(), attributes.needs_grad[kWeight])});
  });
  return grads;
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

  // Calls copy(offset in the input, offset in the result, elements) for each stream.
  template <class Copy>
  void for_each_run(Input input, const Copy& copy) const {
    const int64_t streams = shape[0], frames = shape[1], channels = shape[2];
    const int64_t after = input == kState ? frames_[kChunk] : 0;
    const int64_t kept = std::clamp<int64_t>(frames - after, 0, frames_[input]);
    for (int64_t b = 0; b < streams && kept * channels > 0; ++b) {
      copy(((b + 1) * frames_[input] - kept) * channels, ((b + 1) * frames - after - kept) * channels,
           kept * channels);
    }
  }

  Shape shape;

 private:
  int64_t frames_[2];
};

Tensors forward(const Attributes& attributes, const MaybeTensor& state, const Tensor& chunk) {
  const Layout layout(state, chunk, attributes.most);
  Tensors outputs;
  dispatch_floats_and_halves(chunk, "chunk", [&](auto type) {
    using S = decltype(type);
    const S* inputs[] = {kCpu.data<S>(state, "state", {kAny, kAny, kAny}), kCpu.data<S>(chunk, "chunk")};
    S* out = kCpu.output<S>(outputs, layout.shape);
    for (Input input : {kState, kChunk}) {
      layout.for_each_run(input, [&](int64_t from, int64_t to, int64_t size) {
        std::copy_n(inputs[input] + from, size, out + to);
      });
    }
  });
  return outputs;
}

Tensors backward(const Attributes& attributes, const MaybeTensor& state, const Tensor& chunk,
                 const Tensor& out_grad) {
  const Layout layout(state, chunk, attributes.most);
  const Shape shapes[] = {state ? state->shape() : Shape{0}, chunk.shape()};
  Tensors grads;
  dispatch_floats_and_halves(chunk, "chunk", [&](auto type) {
    using S = decltype(type);
    const S* upstream = kCpu.data<S>(out_grad, "the output's gradient", layout.shape);
    for (Input input : {kState, kChunk}) {
      S* grad = kCpu.output<S>(grads, shapes[input]);
      std::fill_n(grad, grads.back().numel(), S{});
      layout.for_each_run(input, [&](int64_t to, int64_t from, int64_t size) {
        std::copy_n(upstream + from, size, grad + to);
      });
    }
  });
  return grads;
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
