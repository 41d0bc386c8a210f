#include "bridge/op.h"
#include "row_conv/row_conv.h"

namespace paddle_ext::row_conv {
namespace {

constexpr char kName[] = "row_conv";

// How x divides into sequences. A streaming call leaves the frames whose lookahead is incomplete unanswered.
struct Layout {
  Layout(const Tensor& x, const Tensor& weight, const MaybeTensor& lengths, bool streaming) : out_shape(x.shape()) {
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
    const int64_t* values = lengths ? kCpu.data<int64_t>(given, "lengths", {padded ? shape[0] : kAny}) : nullptr;
    const int64_t count = lengths ? given.numel() : x.numel() == 0 ? 0 : padded ? shape[0] : 1;
    int64_t total = 0;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t length = lengths ? values[i] : time;
      require(within(length, time + 1), "lengths[", i, "] = ", length, " is outside [0, ", time, "]");
      const Span packed{total, length, length};
      if (x.numel() > 0) {
        sequences.push_back(padded ? Sequence{{i * time, length, time}, {i * answered, greater(0, length - held), answered}}
                                   : Sequence{packed, packed});
      }
      total += length;
    }
    require(padded || !lengths || total == time, "lengths must sum to the ", time, " rows of x, got ", total);
  }

  template <class S>
  Problem<S> problem(const Device& device, const Tensor& x, const Tensor& weight, const std::string& act) const {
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
    const Forward<S> args{layout.problem<S>(device, x, weight, act), device.output<S>(outputs, layout.out_shape)};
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

Shapes shapes(const Shapes& inputs, const VectorShapes&, const Attributes& attributes) {
  Shape out = inputs[0];
  if (attribute<bool>(attributes, 1) && out.size() == 3) out[1] = -1;
  return {out};
}

const Registration registration(
    {kName, {"X", "Weight", Optional("Lengths")}, {"Out"}, {"act: std::string", "streaming: bool", "needs_grad: int"},
     guarded<kName, forward>, shapes, first_dtype},
    {{"X", "Weight", Optional("Lengths"), Grad("Out")}, {Grad("X"), Grad("Weight")}, guarded<kName, backward>});

}  // namespace
}  // namespace paddle_ext::row_conv
