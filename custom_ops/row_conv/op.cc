#include "bridge/op.h"

#include <algorithm>

#include "row_conv/row_conv.h"

namespace paddle_ext::row_conv {
namespace {

constexpr char kName[] = "row_conv";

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
    const int64_t time = shape[padded], held = streaming ? taps - 1 : 0, answered = greater(0, time - held);
    out_shape[padded] = answered;

    const Tensor given = lengths ? kCpu.indices(*lengths, "lengths") : Tensor();
    const int64_t* values =
        lengths ? kCpu.data<int64_t>(given, "lengths", {padded ? shape[0] : kAny}) : nullptr;
    const int64_t count = lengths ? given.numel() : x.numel() == 0 ? 0 : padded ? shape[0] : 1;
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

Tensors forward(const Tensor& x, const Tensor& weight, const MaybeTensor& lengths, const std::string& act,
                bool streaming, int) {
  const Device device(x);
  const Layout layout(x, weight, lengths, streaming);
  Tensors outputs;
  dispatch_floats_and_halves(x, "x", [&](auto type) {
    using S = decltype(type);
    const Forward<S> args{layout.problem<S>(device, x, weight, act),
                          device.output<S>(outputs, layout.out_shape)};
    if (args.out) run(device, args);
  });
  return outputs;
}

Tensors backward(const Tensor& x, const Tensor& weight, const MaybeTensor& lengths, const Tensor& out_grad,
                 const std::string& act, bool streaming, int needs_grad) {
  const Device device(x);
  const Layout layout(x, weight, lengths, streaming);
  Tensors grads;
  dispatch_floats_and_halves(x, "x", [&](auto type) {
    using S = decltype(type);
    run(device, Backward<S>{layout.problem<S>(device, x, weight, act),
                            device.data<S>(out_grad, "the output's gradient", layout.out_shape),
                            device.output<S>(grads, x.shape(), needs(needs_grad, 0)),
                            device.output<S>(grads, weight.shape(), needs(needs_grad, 1))});
  });
  return grads;
}

// The last `most` frames of the state followed by the chunk. Stock concat would do, but in the predictor it
// crashes on an empty tensor, which a stream's first state is.
class Recent {
 public:
  Recent(const MaybeTensor& state, const Tensor& chunk, int64_t most)
      : shape(shape_like(chunk, "chunk", {kAny, kAny, kAny})) {
    frames_[0] = present(state) ? shape_like(*state, "state", {shape[0], kAny, shape[2]})[1] : 0;
    frames_[1] = shape[1];
    shape[1] = std::clamp<int64_t>(most, 0, frames_[0] + frames_[1]);
  }

  // Calls copy(offset in the part, offset in the result, elements) for the state (part 0) or the chunk (part
  // 1).
  template <class Copy>
  void for_each_run(int part, const Copy& copy) const {
    const int64_t after = part == 0 ? frames_[1] : 0,
                  kept = std::clamp<int64_t>(shape[1] - after, 0, frames_[part]);
    for (int64_t b = 0; b < shape[0] && kept * shape[2] > 0; ++b) {
      copy(((b + 1) * frames_[part] - kept) * shape[2], ((b + 1) * shape[1] - after - kept) * shape[2],
           kept * shape[2]);
    }
  }

  Shape shape;

 private:
  int64_t frames_[2];
};

Tensors recent_frames(const MaybeTensor& state, const Tensor& chunk, int64_t most) {
  const Recent recent(state, chunk, most);
  Tensors outputs;
  dispatch_floats_and_halves(chunk, "chunk", [&](auto type) {
    using S = decltype(type);
    const S* parts[] = {kCpu.data<S>(state, "state", {kAny, kAny, kAny}), kCpu.data<S>(chunk, "chunk")};
    S* out = kCpu.output<S>(outputs, recent.shape);
    for (int part : {0, 1}) {
      recent.for_each_run(part, [&](int64_t from, int64_t to, int64_t size) {
        std::copy_n(parts[part] + from, size, out + to);
      });
    }
  });
  return outputs;
}

Tensors recent_frames_backward(const MaybeTensor& state, const Tensor& chunk, const Tensor& out_grad,
                               int64_t most) {
  const Recent recent(state, chunk, most);
  Tensors grads;
  dispatch_floats_and_halves(chunk, "chunk", [&](auto type) {
    using S = decltype(type);
    const S* upstream = kCpu.data<S>(out_grad, "the output's gradient", recent.shape);
    for (int part : {0, 1}) {
      S* grad = kCpu.output<S>(grads, part == 1 ? chunk.shape() : state ? state->shape() : Shape{0});
      std::fill_n(grad, grads.back().numel(), S{});
      recent.for_each_run(part, [&](int64_t to, int64_t from, int64_t size) {
        std::copy_n(upstream + from, size, grad + to);
      });
    }
  });
  return grads;
}

Shapes recent_shapes(const Shapes& inputs, const VectorShapes&, const Attributes&) {
  return {{size_at(inputs[1], 0), -1, size_at(inputs[1], 2)}};
}

DTypes recent_dtypes(const DTypes& inputs, const VectorDTypes&, const Attributes&) { return {inputs[1]}; }

Shapes shapes(const Shapes& inputs, const VectorShapes&, const Attributes& attributes) {
  Shape out = inputs[0];
  if (attribute<bool>(attributes, 1) && out.size() == 3) out[1] = -1;
  return {out};
}

const Registration registrations[] = {{{kName,
                                        {"X", "Weight", Optional("Lengths")},
                                        {"Out"},
                                        {"act: std::string", "streaming: bool", "needs_grad: int"},
                                        guarded<kName, forward>,
                                        shapes,
                                        first_dtype},
                                       {{"X", "Weight", Optional("Lengths"), Grad("Out")},
                                        {Grad("X"), Grad("Weight")},
                                        guarded<kName, backward>}},
                                      {{"row_conv_recent_frames",
                                        {Optional("State"), "Chunk"},
                                        {"Out"},
                                        {"most: int64_t"},
                                        guarded<kName, recent_frames>,
                                        recent_shapes,
                                        recent_dtypes},
                                       {{Optional("State"), "Chunk", Grad("Out")},
                                        {Grad(Optional("State")), Grad("Chunk")},
                                        guarded<kName, recent_frames_backward>}}};

}  // namespace
}  // namespace paddle_ext::row_conv
