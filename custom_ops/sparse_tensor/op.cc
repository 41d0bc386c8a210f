#include "bridge/op.h"

#include <algorithm>

#include "bridge/sites.h"
#include "core/cpu/grid.h"
#include "paddle/phi/core/sparse_coo_tensor.h"
#include "sparse_tensor/groups.h"
#include "sparse_tensor/sparse_tensor.h"

namespace paddle_ext::sparse_tensor {
namespace {

constexpr char kGroup[] = "sparse_coo_tensor", kVoxelize[] = "voxelize", kRelu[] = "relu",
               kJoin[] = "add or concat", kPool[] = "global pool", kDense[] = "to_dense";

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
  const Device device(indices);
  const Sites given = sites_of(device, indices, shape.size());
  Tensors outputs;
  const auto reserve = [&](int64_t groups, int64_t members) {
    return Groups{output_sites(device, outputs, indices, groups),
                  device.output<int64_t>(outputs, {given.count}), device.output<int64_t>(outputs, {members}),
                  device.output<int64_t>(outputs, {groups + 1})};
  };
  const Order order = choose<Order>("order", attributes.order, {"first", "sorted", "union"});
  run(device, GroupBySite{given, shape, order, attributes.drop_outside, reserve});
  return outputs;
}

struct SamplesAttributes {
  int64_t batch;

  template <class Visit>
  void each(Visit visit) {
    visit("batch", batch);
  }
};

Tensors samples(const SamplesAttributes& attributes, const Tensor& indices) {
  const Device device(indices);
  const int64_t axes = shape_like(indices, "indices", {kAny, kAny})[0], batch = attributes.batch;
  require(axes > 0 && within(batch, kMaxItems), "x must have a batch axis of less than ", kMaxItems, ", got ",
          batch);
  const Sites sites = sites_of(device, indices, axes);
  Tensors outputs;
  run(device, GroupBySample{sites, batch, device.output<int64_t>(outputs, {sites.count}),
                            device.output<int64_t>(outputs, {batch + 1})});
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
  const Device device(points);
  Tensors outputs;
  dispatch_floats_and_halves(points, "points", [&](auto type) {
    using S = decltype(type);
    const auto axis = [&](int i) { return VoxelAxis::of<S>(size[i], range[i], range[3 + i]); };
    run(device, Cells<S>{device.data<S>(points, "points"),
                         shape[0],
                         shape[1],
                         attributes.sample,
                         {axis(0), axis(1), axis(2)},
                         device.output<int64_t>(outputs, {4, shape[0]})});
  });
  return outputs;
}

Tensors rectify(const NoAttributes&, const Tensor& gate, const Tensor& values) {
  const Device device(gate);
  Tensors outputs;
  dispatch_floats_and_halves(gate, "x", [&](auto type) {
    using S = decltype(type);
    run(device,
        Rectify<S>{device.data<S>(gate, "x"), device.data<S>(values, "the output's gradient", gate.shape()),
                   gate.numel(), device.output<S>(outputs, gate.shape())});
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
Join<S> plan(const Device& device, const Tensor& x, const Tensor& y, const MaybeTensor& members,
             const MaybeTensor& offsets, bool concat) {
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
  join.members = device.data<int64_t>(members, "members", {total});
  join.offsets = device.data<int64_t>(offsets, "offsets", {kAny});
  join.rows = offsets->numel() - 1;
  if (!device.is_cpu()) return join;  // There the kernel checks each entry that it reads.
  require(std::all_of(join.members, join.members + total, [&](int64_t row) { return within(row, total); }) &&
              std::is_sorted(join.offsets, join.offsets + join.rows + 1) && join.offsets[0] == 0 &&
              join.offsets[join.rows] == total,
          "members and offsets do not describe the rows of x and y");
  return join;
}

Tensors join(const JoinAttributes& attributes, const Tensor& x, const Tensor& y, const MaybeTensor& members,
             const MaybeTensor& offsets) {
  const Device device(x.numel() > 0 ? x : y);
  Tensors outputs;
  dispatch_floats_and_halves(x, "x", [&](auto type) {
    using S = decltype(type);
    Join<S> args = plan<S>(device, x, y, members, offsets, attributes.concat);
    args.parts[kX].values = device.data<S>(x, "x");
    args.parts[kY].values = device.data<S>(y, "y");
    args.joined = device.output<S>(outputs, {args.rows, args.width});
    if (args.joined) run(device, args);
  });
  return outputs;
}

Tensors join_backward(const JoinAttributes& attributes, const Tensor& x, const Tensor& y,
                      const MaybeTensor& members, const MaybeTensor& offsets, const Tensor& out_grad) {
  const Device device(x.numel() > 0 ? x : y);
  Tensors grads;
  dispatch_floats_and_halves(x, "x", [&](auto type) {
    using S = decltype(type);
    Join<S> args = plan<S>(device, x, y, members, offsets, attributes.concat);
    args.parts[kX].values = device.output<S>(grads, x.shape(), attributes.needs_grad[kX]);
    args.parts[kY].values = device.output<S>(grads, y.shape(), attributes.needs_grad[kY]);
    args.joined = device.data<S>(out_grad, "the output's gradient", {args.rows, args.width});
    args.backward = true;
    if (args.joined) run(device, args);
  });
  return sent_back(grads, {x, y});
}

struct DenseAttributes {
  Shape shape;  // Of the grid.
  bool channels_first;

  template <class Visit>
  void each(Visit visit) {
    visit("shape", shape);
    visit("channels_first", channels_first);
  }

  Shape with_channels(int64_t channels) const {
    Shape dense = shape;
    dense.insert(channels_first && !shape.empty() ? dense.begin() + 1 : dense.end(), channels);
    return dense;
  }
};

// With both pointers to values still null.
template <class S>
Densify<S> plan(const Device& device, const DenseAttributes& attributes, const Tensor& values,
                const Tensor& indices) {
  const Shape& shape = attributes.shape;
  require(!shape.empty() && shape.size() < Extents::kMostAxes, "shape must have 1 to 8 sparse axes, got ",
          shape);
  const Grid checked(shape);
  const Sites sites = sites_of(device, indices, shape.size());
  const int64_t channels = shape_like(values, "x's values", {sites.count, kAny})[1];
  return {sites,   Extents(shape), channels, attributes.channels_first ? checked.strides[0] : 1,
          nullptr, nullptr,        false};
}

Tensors to_dense(const DenseAttributes& attributes, const Tensor& values, const Tensor& indices) {
  const Device device(values);
  Tensors outputs;
  dispatch_floats_and_halves(values, "x", [&](auto type) {
    using S = decltype(type);
    Densify<S> args = plan<S>(device, attributes, values, indices);
    args.values = device.data<S>(values, "x");
    args.dense = device.output<S>(outputs, attributes.with_channels(args.channels));
    if (args.dense) run(device, args);
  });
  return outputs;
}

Tensors to_dense_backward(const DenseAttributes& attributes, const Tensor& values, const Tensor& indices,
                          const Tensor& out_grad) {
  const Device device(values);
  Tensors grads;
  dispatch_floats_and_halves(values, "x", [&](auto type) {
    using S = decltype(type);
    Densify<S> args = plan<S>(device, attributes, values, indices);
    args.dense = device.data<S>(out_grad, "the output's gradient", attributes.with_channels(args.channels));
    args.values = device.output<S>(grads, values.shape());
    args.backward = true;
    if (args.values) run(device, args);
  });
  return grads;
}

Shapes group_shapes(const Shapes& inputs) {
  return {{size_at(inputs[0], 0), -1}, {size_at(inputs[0], 1)}, {-1}, {-1}};
}
DTypes group_dtypes(const DTypes& inputs) { return {inputs[0], DType::INT64, DType::INT64, DType::INT64}; }
Shapes samples_shapes(const SamplesAttributes& attributes, const Shapes& inputs) {
  return {Shape{size_at(inputs[0], 1)}, Shape{attributes.batch + 1}};
}
Shapes dense_shapes(const DenseAttributes& attributes, const Shapes& inputs) {
  return {attributes.with_channels(size_at(inputs[0], 1))};
}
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

const Registration samples_op({"sparse_samples",
                               {"Indices"},
                               {"Members", "Offsets"},
                               binding<kPool, samples>(),
                               infer<samples_shapes, SamplesAttributes>,
                               infer<fixed_dtypes<DType::INT64, DType::INT64>>});

const Registration dense_op({"sparse_to_dense",
                             {"Values", "Indices"},
                             {"Out"},
                             binding<kDense, to_dense>(),
                             infer<dense_shapes, DenseAttributes>,
                             infer<first_dtype>},
                            {{"Values", "Indices", Grad("Out")},
                             {Grad("Values")},
                             binding<kDense, to_dense_backward>()});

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
