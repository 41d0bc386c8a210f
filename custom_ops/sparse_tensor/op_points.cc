// The ops of point-voxel networks.
#include "bridge/op.h"
#include "bridge/sites.h"
#include "core/cpu/grid.h"
#include "sparse_tensor/groups.h"
#include "sparse_tensor/points.h"

namespace paddle_ext::sparse_tensor {
namespace {

constexpr char kFindRows[] = "find_rows", kInterpolate[] = "interpolate", kPoolPoints[] = "pool_points";

struct SearchAttributes {
  Shape shape;  // The grid's, without channels.

  template <class Visit>
  void each(Visit visit) {
    visit("shape", shape);
  }

  Extents checked_grid(size_t least_axes, size_t most_axes) const {
    require(shape.size() >= least_axes && shape.size() <= most_axes, "shape must have ", least_axes, " to ",
            most_axes, " sparse axes, got ", shape);
    Grid{shape};  // Throws if it is too large.
    return Extents(shape);
  }
};

Tensors find_rows(const SearchAttributes& attributes, const Tensor& indices, const Tensor& cells) {
  const Device device(indices);
  const Extents grid = attributes.checked_grid(1, Extents::kMostAxes);
  const int64_t points = shape_like(cells, "cells", {kAny, grid.axes})[0];
  Sites flat{nullptr, cells.dtype() == DType::INT64, points * grid.axes};
  dispatch<int32_t, int64_t>(cells, "cells",
                             [&](auto type) { flat.data = device.data<decltype(type)>(cells, "cells"); });
  Tensors outputs;
  run(device, FindRows{sites_of(device, indices, grid.axes), grid, flat, points,
                       device.output<int64_t>(outputs, {points})});
  return outputs;
}

Tensors corners(const SearchAttributes& attributes, const Tensor& indices, const Tensor& positions) {
  const Device device(indices);
  const Extents grid = attributes.checked_grid(2, 1 + FindCorners<float>::kMostRank);
  const Shape shape{shape_like(positions, "positions", {kAny, grid.axes})[0], 1 << (grid.axes - 1)};
  Tensors outputs;
  dispatch<float, double>(positions, "positions", [&](auto type) {
    using T = decltype(type);
    run(device,
        FindCorners<T>{sites_of(device, indices, grid.axes), grid, device.data<T>(positions, "positions"),
                       shape[0], device.output<int64_t>(outputs, shape), device.output<T>(outputs, shape)});
  });
  return outputs;
}

// `indices` only says how many sites there are, which a graph does not know beforehand.
Tensors group_points(const NoAttributes&, const Tensor& rows, const Tensor& indices) {
  const Device device(indices);
  const int64_t points = shape_like(rows, "rows", {kAny})[0],
                count = shape_like(indices, "indices", {kAny, kAny})[1];
  require(greater(points, count) < kMaxItems, "there must be fewer than ", kMaxItems,
          " points and sites, got ", points, " and ", count);
  Sites listed{nullptr, rows.dtype() == DType::INT64, points};
  dispatch<int32_t, int64_t>(rows, "rows",
                             [&](auto type) { listed.data = device.data<decltype(type)>(rows, "rows"); });
  Tensors outputs;
  run(device, GroupBySample{listed, count, device.output<int64_t>(outputs, {points}),
                            device.output<int64_t>(outputs, {count + 1}), /*of_points=*/true});
  if (count == 0) outputs[0] = device.empty({0}, DType::INT64);  // There is no last group to pad.
  return outputs;
}

struct PoolAttributes {
  bool mean;

  template <class Visit>
  void each(Visit visit) {
    visit("mean", mean);
  }
};

// The caller sets the two pointers to values.
template <class S>
Pool<S> plan(const Device& device, const PoolAttributes& attributes, const Tensor& features,
             const Tensor& members, const Tensor& offsets) {
  const Shape shape = shape_like(features, "features", {kAny, kAny});
  require(offsets.numel() > 0, "offsets must not be empty");
  return {device.data<int64_t>(members, "members"),
          device.data<int64_t>(offsets, "offsets"),
          members.numel(),
          offsets.numel() - 1,
          shape[0],
          shape[1],
          attributes.mean,
          nullptr,
          nullptr,
          false};
}

Tensors pool(const PoolAttributes& attributes, const Tensor& features, const Tensor& members,
             const Tensor& offsets) {
  const Device device(features);
  Tensors outputs;
  dispatch_all_floats(features, "features", [&](auto type) {
    using S = decltype(type);
    Pool<S> args = plan<S>(device, attributes, features, members, offsets);
    args.features = device.data<S>(features, "features");
    args.pooled = device.output<S>(outputs, {args.groups, args.width});
    run(device, args);
  });
  return outputs;
}

Tensors pool_backward(const PoolAttributes& attributes, const Tensor& features, const Tensor& members,
                      const Tensor& offsets, const Tensor& out_grad) {
  const Device device(features);
  Tensors grads;
  dispatch_all_floats(features, "features", [&](auto type) {
    using S = decltype(type);
    Pool<S> args = plan<S>(device, attributes, features, members, offsets);
    args.pooled = device.data<S>(out_grad, "the output's gradient", {args.groups, args.width});
    args.features = device.output<S>(grads, features.shape());
    args.backward = true;
    run(device, args);
  });
  return grads;
}

Shapes rows_shapes(const Shapes& inputs) { return {Shape{size_at(inputs[1], 0)}}; }
Shapes corners_shapes(const SearchAttributes& attributes, const Shapes& inputs) {
  const Shape shape{size_at(inputs[1], 0), int64_t{1} << lesser(attributes.shape.size(), 8) >> 1};
  return {shape, shape};
}
DTypes corners_dtypes(const DTypes& inputs) { return {DType::INT64, inputs[1]}; }
Shapes groups_shapes(const Shapes&) { return {Shape{-1}, Shape{-1}}; }
Shapes pool_shapes(const Shapes& inputs) { return {{-1, size_at(inputs[0], 1)}}; }

const Registration find_rows_op({"sparse_find_rows",
                                 {"Indices", "Cells"},
                                 {"Rows"},
                                 binding<kFindRows, find_rows>(),
                                 infer<rows_shapes>,
                                 infer<fixed_dtypes<DType::INT64>>});

const Registration corners_op({"sparse_corners",
                               {"Indices", "Positions"},
                               {"Rows", "Weights"},
                               binding<kInterpolate, corners>(),
                               infer<corners_shapes, SearchAttributes>,
                               infer<corners_dtypes>});

const Registration group_points_op({"sparse_group_points",
                                    {"Rows", "Indices"},
                                    {"Members", "Offsets"},
                                    binding<kPoolPoints, group_points>(),
                                    infer<groups_shapes>,
                                    infer<fixed_dtypes<DType::INT64, DType::INT64>>});

const Registration pool_op({"sparse_pool_points",
                            {"Features", "Members", "Offsets"},
                            {"Out"},
                            binding<kPoolPoints, pool>(),
                            infer<pool_shapes>,
                            infer<first_dtype>},
                           {{"Features", "Members", "Offsets", Grad("Out")},
                            {Grad("Features")},
                            binding<kPoolPoints, pool_backward>()});

}  // namespace
}  // namespace paddle_ext::sparse_tensor
