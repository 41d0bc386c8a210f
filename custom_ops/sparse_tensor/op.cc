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

Tensors group(const Tensor& indices, const Shape& shape, const std::string& order_name, bool drop_outside) {
  require(!shape.empty(), "shape must have a sparse axis, got []");
  const Grid grid(shape);
  const int64_t rank = shape.size(), rows = shape_like(indices, "indices", {rank, kAny})[1];
  Tensors outputs;
  dispatch<int32_t, int64_t>(indices, "indices", [&](auto type) {
    using Index = decltype(type);
    const Index* given = kCpu.data<Index>(indices, "indices");
    Buffer<int64_t> keys = grid.keys(given, rows, drop_outside);
    const Order order = choose<Order>("order", order_name, {"first", "sorted", "union"});
    const int64_t* middle = keys.data() + rows / 2;
    const bool keeps_order = order == Order::kFirst || (order == Order::kUnion && rows % 2 == 0 &&
                                                        std::equal(middle, middle + rows / 2, keys.data()));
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

Tensors cells(const Tensor& points, int64_t sample, const Shape& voxel_size, const Shape& point_range) {
  const Shape shape = shape_like(points, "points", {kAny, kAny});
  require(voxel_size.size() == 3 && point_range.size() == 6,
          "voxel_size and point_range must be 3 and 6 numbers");
  require(shape[1] >= 3, "points must have columns x, y and z, got shape ", shape);
  Tensors outputs;
  dispatch_floats(points, "points", [&](auto type) {
    using T = decltype(type);
    Cells<T> args{kCpu.data<T>(points, "points"),
                  shape[0],
                  shape[1],
                  sample,
                  {},
                  {},
                  {},
                  kCpu.output<int64_t>(outputs, {4, shape[0]})};
    for (int axis = 0; axis < 3; ++axis) {
      args.size[axis] = real(voxel_size[axis]);
      args.low[axis] = real(point_range[axis]), args.high[axis] = real(point_range[axis + 3]);
    }
    run(args);
  });
  return outputs;
}

Tensors rectify(const Tensor& gate, const Tensor& values) {
  Tensors outputs;
  dispatch_floats(gate, "x", [&](auto type) {
    using T = decltype(type);
    run(Rectify<T>{kCpu.data<T>(gate, "x"), kCpu.data<T>(values, "the output's gradient", gate.shape()),
                   gate.numel(), kCpu.output<T>(outputs, gate.shape())});
  });
  return outputs;
}

Tensors relu(const Tensor& x) { return rectify(x, x); }

// An op cannot output a sparse tensor, so Python puts one in place of this op's output. The op is there for
// its gradient, which is the values of the sparse gradient that arrives.
Tensors pack(const Tensor& values) { return {values}; }

Tensors pack_backward(const Tensor& out_grad) {
  if (!out_grad.is_sparse_coo_tensor()) fail(Error::kType, "the gradient must be a SparseCooTensor");
  return {Tensor(std::make_shared<phi::DenseTensor>(
      static_cast<const phi::SparseCooTensor*>(out_grad.impl().get())->values()))};
}

// With every pointer to values still null.
template <class T>
Join<T> plan(const Tensor& x, const Tensor& y, const MaybeTensor& members, const MaybeTensor& offsets,
             bool concat) {
  const Shape first = shape_like(x, "x's values", {kAny, kAny});
  const Shape second = shape_like(y, "y's values", {offsets ? kAny : first[0], concat ? kAny : first[1]});
  const int64_t column = concat ? first[1] : 0, total = first[0] + second[0];
  Join<T> join{{{nullptr, first[0], first[1], 0}, {nullptr, second[0], second[1], column}},
               nullptr,
               nullptr,
               nullptr,
               first[0],
               column + second[1],
               false};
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

Tensors join(const Tensor& x, const Tensor& y, const MaybeTensor& members, const MaybeTensor& offsets,
             bool concat, int) {
  Tensors outputs;
  dispatch_floats(x, "x", [&](auto type) {
    using T = decltype(type);
    Join<T> args = plan<T>(x, y, members, offsets, concat);
    args.parts[0].values = kCpu.data<T>(x, "x"), args.parts[1].values = kCpu.data<T>(y, "y");
    if ((args.joined = kCpu.output<T>(outputs, {args.rows, args.width}))) run(args);
  });
  return outputs;
}

Tensors join_backward(const Tensor& x, const Tensor& y, const MaybeTensor& members,
                      const MaybeTensor& offsets, const Tensor& out_grad, bool concat, int needs_grad) {
  Tensors grads;
  dispatch_floats(x, "x", [&](auto type) {
    using T = decltype(type);
    Join<T> args = plan<T>(x, y, members, offsets, concat);
    args.parts[0].values = kCpu.output<T>(grads, x.shape(), needs(needs_grad, 0));
    args.parts[1].values = kCpu.output<T>(grads, y.shape(), needs(needs_grad, 1));
    args.backward = true;
    if ((args.joined = kCpu.data<T>(out_grad, "the output's gradient", {args.rows, args.width}))) run(args);
  });
  return grads;
}

const Registration registrations[] = {
    Registration({"sparse_group",
                  {"Indices"},
                  {"Sites", "GroupOf", "Members", "Offsets"},
                  {"shape: std::vector<int64_t>", "order: std::string", "drop_outside: bool"},
                  guarded<kGroup, group>,
                  [](const Shapes& inputs, const VectorShapes&, const Attributes&) {
                    return Shapes{{size_at(inputs[0], 0), -1}, {size_at(inputs[0], 1)}, {-1}, {-1}};
                  },
                  [](const DTypes& inputs, const VectorDTypes&, const Attributes&) {
                    return DTypes{inputs[0], DType::INT64, DType::INT64, DType::INT64};
                  }}),
    Registration(
        {"sparse_cells",
         {"Points"},
         {"Cells"},
         {"sample: int64_t", "voxel_size: std::vector<int64_t>", "point_range: std::vector<int64_t>"},
         guarded<kVoxelize, cells>,
         [](const Shapes& inputs, const VectorShapes&, const Attributes&) {
           return Shapes{{4, size_at(inputs[0], 0)}};
         },
         fixed_dtypes<DType::INT64>}),
    {{"sparse_pack", {"Values"}, {"Out"}, {}, guarded<kGroup, pack>},
     {{Grad("Out")}, {Grad("Values")}, guarded<kGroup, pack_backward>}},
    {{"sparse_relu",
      {"X"},
      {"Out"},
      {},
      guarded<kRelu, relu>,
      [](const Shapes& inputs, const VectorShapes&, const Attributes&) { return inputs; },
      first_dtype},
     {{"X", Grad("Out")}, {Grad("X")}, guarded<kRelu, rectify>}},
    {{"sparse_join",
      {"X", "Y", Optional("Members"), Optional("Offsets")},
      {"Out"},
      {"concat: bool", "needs_grad: int"},
      guarded<kJoin, join>,
      [](const Shapes& inputs, const VectorShapes&, const Attributes& attributes) {
        return Shapes{
            {-1, size_at(inputs[0], 1) + (attribute<bool>(attributes, 0) ? size_at(inputs[1], 1) : 0)}};
      },
      first_dtype},
     {{"X", "Y", Optional("Members"), Optional("Offsets"), Grad("Out")},
      {Grad("X"), Grad("Y")},
      guarded<kJoin, join_backward>}}};

}  // namespace
}  // namespace paddle_ext::sparse_tensor
