// Ops on the values of two tensors. Members and Offsets group the rows of both by site, as sparse_group gives
// them. Without those, the tensors have the same sites in the same order.
#include <algorithm>

#include "bridge/op.h"
#include "sparse_tensor/sparse_tensor.h"

namespace paddle_ext::sparse_tensor {
namespace {

constexpr char kJoin[] = "add or concat", kSubtract[] = "subtract", kMultiply[] = "multiply";

enum Input { kX, kY };

struct Attributes {
  bool concat;
  NeedsGrad needs_grad;

  template <class Visit>
  void each(Visit visit) {
    visit("concat", concat);
    visit("needs_grad", needs_grad);
  }
};

// The caller sets the pointers to values.
template <class S>
Join<S> plan(const Device& device, const Tensor& x, const Tensor& y, const MaybeTensor& members,
             const MaybeTensor& offsets, bool concat, int sign) {
  const Shape first = shape_like(x, "x's values", {kAny, kAny});
  const Shape second = shape_like(y, "y's values", {offsets ? kAny : first[0], concat ? kAny : first[1]});
  const int64_t column = concat ? first[1] : 0, total = first[0] + second[0];
  Join<S> join{};
  join.parts[kX] = {nullptr, first[0], first[1], 0, 1};
  join.parts[kY] = {nullptr, second[0], second[1], column, Wide<S>(sign)};
  join.rows = first[0];
  join.width = column + second[1];
  if (!offsets || total == 0) return join;
  require(present(members) && present(offsets), "members and offsets go together");
  join.members = device.data<int64_t>(members, "members", {total});
  join.offsets = device.data<int64_t>(offsets, "offsets", {kAny});
  join.rows = offsets->numel() - 1;
  if (!device.is_cpu()) return join;  // A CUDA kernel checks each entry that it reads.
  require(std::all_of(join.members, join.members + total, [&](int64_t row) { return within(row, total); }) &&
              std::is_sorted(join.offsets, join.offsets + join.rows + 1) && join.offsets[0] == 0 &&
              join.offsets[join.rows] == total,
          "members and offsets do not describe the rows of x and y");
  return join;
}

template <int kSign>
Tensors join(const Attributes& attributes, const Tensor& x, const Tensor& y, const MaybeTensor& members,
             const MaybeTensor& offsets) {
  const Device device(x.numel() > 0 ? x : y);
  Tensors outputs;
  dispatch_all_floats(x, "x", [&](auto type) {
    using S = decltype(type);
    Join<S> args = plan<S>(device, x, y, members, offsets, attributes.concat, kSign);
    args.parts[kX].values = device.data<S>(x, "x");
    args.parts[kY].values = device.data<S>(y, "y");
    args.joined = device.output<S>(outputs, {args.rows, args.width});
    if (args.joined) run(device, args);
  });
  return outputs;
}

template <int kSign>
Tensors join_backward(const Attributes& attributes, const Tensor& x, const Tensor& y,
                      const MaybeTensor& members, const MaybeTensor& offsets, const Tensor& out_grad) {
  const Device device(x.numel() > 0 ? x : y);
  Tensors grads;
  dispatch_all_floats(x, "x", [&](auto type) {
    using S = decltype(type);
    Join<S> args = plan<S>(device, x, y, members, offsets, attributes.concat, kSign);
    args.parts[kX].values = device.output<S>(grads, x.shape(), attributes.needs_grad[kX]);
    args.parts[kY].values = device.output<S>(grads, y.shape(), attributes.needs_grad[kY]);
    args.joined = device.data<S>(out_grad, "the output's gradient", {args.rows, args.width});
    args.backward = true;
    if (args.joined) run(device, args);
  });
  return sent_back(grads, {x, y});
}

// The caller sets the pointers to outputs.
template <class S>
Multiply<S> plan_product(const Device& device, const Tensor& x, const Tensor& y, const MaybeTensor& members,
                         const MaybeTensor& offsets) {
  const Shape first = shape_like(x, "x's values", {kAny, kAny});
  const Shape second = shape_like(y, "y's values", {offsets ? kAny : first[0], first[1]});
  const int64_t rows = offsets ? greater(0, offsets->numel() - 1) : first[0];
  require(!offsets || rows == 0 || present(members), "members and offsets go together");
  return {{device.data<S>(x, "x"), device.data<S>(y, "y")},
          {first[0], second[0]},
          offsets ? device.data<int64_t>(members, "members", {2 * rows}) : nullptr,
          rows,
          first[1]};
}

Tensors multiply(const Attributes&, const Tensor& x, const Tensor& y, const MaybeTensor& members,
                 const MaybeTensor& offsets) {
  const Device device(x.numel() > 0 ? x : y);
  Tensors outputs;
  dispatch_all_floats(x, "x", [&](auto type) {
    using S = decltype(type);
    Multiply<S> args = plan_product<S>(device, x, y, members, offsets);
    args.out = device.output<S>(outputs, {args.rows, args.width});
    run(device, args);
  });
  return outputs;
}

Tensors multiply_backward(const Attributes& attributes, const Tensor& x, const Tensor& y,
                          const MaybeTensor& members, const MaybeTensor& offsets, const Tensor& out_grad) {
  const Device device(x.numel() > 0 ? x : y);
  Tensors grads;
  dispatch_all_floats(x, "x", [&](auto type) {
    using S = decltype(type);
    Multiply<S> args = plan_product<S>(device, x, y, members, offsets);
    args.out_grad = device.data<S>(out_grad, "the output's gradient", {args.rows, args.width});
    for (Input input : {kX, kY}) {
      args.grads[input] =
          device.output<S>(grads, {args.counts[input], args.width}, attributes.needs_grad[input]);
      if (offsets && args.grads[input]) device.zero(args.grads[input], grads.back().numel() * sizeof(S));
    }
    run(device, args);
  });
  return sent_back(grads, {x, y});
}

Shapes shapes(const Attributes& attributes, const Shapes& inputs) {
  return {{-1, size_at(inputs[kX], 1) + (attributes.concat ? size_at(inputs[kY], 1) : 0)}};
}

template <const char* kName, auto kForward, auto kBackward>
Registration register_join(const char* op) {
  return {{op,
           {"X", "Y", Optional("Members"), Optional("Offsets")},
           {"Out"},
           binding<kName, kForward>(),
           infer<shapes, Attributes>,
           infer<first_dtype>},
          {{"X", "Y", Optional("Members"), Optional("Offsets"), Grad("Out")},
           {Grad("X"), Grad("Y")},
           binding<kName, kBackward>()}};
}

const Registration join_op = register_join<kJoin, join<1>, join_backward<1>>("sparse_join");
const Registration subtract_op = register_join<kSubtract, join<-1>, join_backward<-1>>("sparse_subtract");
const Registration multiply_op = register_join<kMultiply, multiply, multiply_backward>("sparse_multiply");

}  // namespace
}  // namespace paddle_ext::sparse_tensor
