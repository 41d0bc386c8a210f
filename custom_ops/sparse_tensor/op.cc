#include "bridge/op.h"

#include <algorithm>

#include "paddle/phi/core/sparse_coo_tensor.h"
#include "sparse_tensor/sparse_tensor.h"

namespace paddle_ext::sparse_tensor {
namespace {

constexpr char kGroup[] = "sparse_coo_tensor", kVoxelize[] = "voxelize", kRelu[] = "relu",
               kJoin[] = "add or concat";

// A union is sorted, unless it is of two identical lists, which a graph cannot know before it runs.
enum class Order { kFirst, kSorted, kUnion };

struct GroupAttributes {
  Shape shape;
  std::string order;
  bool drop_outside;

  template <class Visit>
  void each(Visit visit) {
    visit("shape", shape);
    visit("order", order);
    visit("drop_outside", drop_outside);
  }
};

Tensors group(const GroupAttributes& attributes, const Tensor& indices) {
  const Shape& shape = attributes.shape;
  require(!shape.empty(), "shape must have a sparse axis, got []");
  const Grid grid(shape);
  const int64_t rank = shape.size(), rows = shape_like(indices, "indices", {rank, kAny})[1];
  Tensors outputs;
  dispatch<int32_t, int64_t>(indices, "indices", [&](auto type) {
    using Index = decltype(type);
    const Index* given = kCpu.data<Index>(indices, "indices");
    Buffer<int64_t> keys = grid.keys(given, rows, attributes.drop_outside);
    const Order order = choose<Order>("order", attributes.order, {"first", "sorted", "union"});
    const int64_t* middle = keys.data() + rows / 2;
    const bool identical_halves =
        order == Order::kUnion && rows % 2 == 0 && std::equal(middle, middle + rows / 2, keys.data());
    const bool keeps_order = order == Order::kFirst || identical_halves;
    const Groups groups(std::move(keys), grid.cells, !keeps_order);
    Index* sites = kCpu.output<Index>(outputs, {rank, groups.count});
    int64_t* group_of = kCpu.output<int64_t>(outputs, {rows});
    int64_t* members = kCpu.output<int64_t>(outputs, {groups.grouped_rows});
    int64_t* offsets = kCpu.output<int64_t>(outputs, {groups.count + 1});
    groups.write(group_of, members, offsets);
    parallel_blocks(groups.count, kTaskElements / 2, [&](int64_t begin, int64_t end) {
      for (int64_t axis = 0; axis < rank; ++axis) {
        const Index* from = given + axis * rows;
        Index* to = sites + axis * groups.count;
        if (groups.rows_in_order()) {
          std::copy(from + begin, from + end, to + begin);
        } else {
          std::transform(offsets + begin, offsets + end, to + begin,
                         [=](int64_t first) { return from[members[first]]; });
        }
      }
    });
  });
  return outputs;
}

struct CellsAttributes {
  int64_t sample;
  std::vector<double> voxel_size, point_range;

  template <class Visit>
  void each(Visit visit) {
    visit("sample", sample);
    visit("voxel_size", voxel_size);
    visit("point_range", point_range);
  }
};

Tensors cells(const CellsAttributes& attributes, const Tensor& points) {
  const std::vector<double>& size = attributes.voxel_size;
  const std::vector<double>& range = attributes.point_range;
  const Shape shape = shape_like(points, "points", {kAny, kAny});
  require(size.size() == 3 && range.size() == 6, "voxel_size and point_range must be 3 and 6 numbers");
  require(shape[1] >= 3, "points must have columns x, y and z, got shape ", shape);
  Tensors outputs;
  dispatch_floats(points, "points", [&](auto type) {
    using S = decltype(type);
    run(Cells<S>{kCpu.data<S>(points, "points"),
                 shape[0],
                 shape[1],
                 attributes.sample,
                 {size[0], size[1], size[2]},
                 {range[0], range[1], range[2]},
                 {range[3], range[4], range[5]},
                 kCpu.output<int64_t>(outputs, {4, shape[0]})});
  });
  return outputs;
}

Tensors rectify(const NoAttributes&, const Tensor& gate, const Tensor& values) {
  Tensors outputs;
  dispatch_floats(gate, "x", [&](auto type) {
    using S = decltype(type);
    run(Rectify<S>{kCpu.data<S>(gate, "x"), kCpu.data<S>(values, "the output's gradient", gate.shape()),
                   gate.numel(), kCpu.output<S>(outputs, gate.shape())});
  });
  return outputs;
}

Tensors relu(const NoAttributes& none, const Tensor& x) { return rectify(none, x, x); }

// An op cannot output a sparse tensor, so Python puts one in place of this op's output. The op is there for
// its gradient, which is the values of the sparse gradient that arrives.
Tensors pack(const NoAttributes&, const Tensor& values) { return {values}; }

Tensors pack_backward(const NoAttributes&, const Tensor& out_grad) {
  if (!out_grad.is_sparse_coo_tensor()) fail(Error::kType, "the gradient must be a SparseCooTensor");
  return {Tensor(std::make_shared<phi::DenseTensor>(
      static_cast<const phi::SparseCooTensor*>(out_grad.impl().get())->values()))};
}

enum JoinInput { kX, kY };

struct JoinAttributes {
  bool concat;
  NeedsGrad needs_grad;

  template <class Visit>
  void each(Visit visit) {
    visit("concat", concat);
    visit("needs_grad", needs_grad);
  }
};

// With every pointer to values still null.
template <class S>
Join<S> plan(const Tensor& x, const Tensor& y, const MaybeTensor& members, const MaybeTensor& offsets,
             bool concat) {
  const Shape first = shape_like(x, "x's values", {kAny, kAny});
  const Shape second = shape_like(y, "y's values", {offsets ? kAny : first[0], concat ? kAny : first[1]});
  const int64_t column = concat ? first[1] : 0, total = first[0] + second[0];
  Join<S> join{};
  join.parts[kX] = {nullptr, first[0], first[1], 0};
  join.parts[kY] = {nullptr, second[0], second[1], column};
  join.rows = first[0];
  join.width = column + second[1];
  if (!offsets || total == 0) return join;
  require(present(members) && present(offsets), "members and offsets go together");
  join.members = kCpu.data<int64_t>(members, "members", {total});
  join.offsets = kCpu.data<int64_t>(offsets, "offsets", {kAny});
  join.rows = offsets->numel() - 1;
  require(std::all_of(join.members, join.members + total, [&](int64_t row) { return within(row, total); }) &&
              std::is_sorted(join.offsets, join.offsets + join.rows + 1) && join.offsets[0] == 0 &&
              join.offsets[join.rows] == total,
          "members and offsets do not describe the rows of x and y");
  return join;
}

Tensors join(const JoinAttributes& attributes, const Tensor& x, const Tensor& y, const MaybeTensor& members,
             const MaybeTensor& offsets) {
  Tensors outputs;
  dispatch_floats(x, "x", [&](auto type) {
    using S = decltype(type);
    Join<S> args = plan<S>(x, y, members, offsets, attributes.concat);
    args.parts[kX].values = kCpu.data<S>(x, "x");
    args.parts[kY].values = kCpu.data<S>(y, "y");
    args.joined = kCpu.output<S>(outputs, {args.rows, args.width});
    if (args.joined) run(args);
  });
  return outputs;
}

Tensors join_backward(const JoinAttributes& attributes, const Tensor& x, const Tensor& y,
                      const MaybeTensor& members, const MaybeTensor& offsets, const Tensor& out_grad) {
  Tensors grads;
  dispatch_floats(x, "x", [&](auto type) {
    using S = decltype(type);
    Join<S> args = plan<S>(x, y, members, offsets, attributes.concat);
    args.parts[kX].values = kCpu.output<S>(grads, x.shape(), attributes.needs_grad[kX]);
    args.parts[kY].values = kCpu.output<S>(grads, y.shape(), attributes.needs_grad[kY]);
    args.joined = kCpu.data<S>(out_grad, "the output's gradient", {args.rows, args.width});
    args.backward = true;
    if (args.joined) run(args);
  });
  return grads;
}

Shapes group_shapes(const Shapes& inputs) {
  return {{size_at(inputs[0], 0), -1}, {size_at(inputs[0], 1)}, {-1}, {-1}};
}
DTypes group_dtypes(const DTypes& inputs) { return {inputs[0], DType::INT64, DType::INT64, DType::INT64}; }
Shapes cells_shapes(const Shapes& inputs) { return {{4, size_at(inputs[0], 0)}}; }
Shapes relu_shapes(const Shapes& inputs) { return inputs; }
Shapes join_shapes(const JoinAttributes& attributes, const Shapes& inputs) {
  return {{-1, size_at(inputs[kX], 1) + (attributes.concat ? size_at(inputs[kY], 1) : 0)}};
}

const Registration group_op({"sparse_group",
                             {"Indices"},
                             {"Sites", "GroupOf", "Members", "Offsets"},
                             binding<kGroup, group>(),
                             infer<group_shapes>,
                             infer<group_dtypes>});

const Registration cells_op({"sparse_cells",
                             {"Points"},
                             {"Cells"},
                             binding<kVoxelize, cells>(),
                             infer<cells_shapes>,
                             infer<fixed_dtypes<DType::INT64>>});

const Registration pack_op({"sparse_pack", {"Values"}, {"Out"}, binding<kGroup, pack>()},
                           {{Grad("Out")}, {Grad("Values")}, binding<kGroup, pack_backward>()});

const Registration relu_op(
    {"sparse_relu", {"X"}, {"Out"}, binding<kRelu, relu>(), infer<relu_shapes>, infer<first_dtype>},
    {{"X", Grad("Out")}, {Grad("X")}, binding<kRelu, rectify>()});

const Registration join_op({"sparse_join",
                            {"X", "Y", Optional("Members"), Optional("Offsets")},
                            {"Out"},
                            binding<kJoin, join>(),
                            infer<join_shapes, JoinAttributes>,
                            infer<first_dtype>},
                           {{"X", "Y", Optional("Members"), Optional("Offsets"), Grad("Out")},
                            {Grad("X"), Grad("Y")},
                            binding<kJoin, join_backward>()});

}  // namespace
}  // namespace paddle_ext::sparse_tensor
