// From points to cells, and from points grouped by cell to padded voxels.
#include "bridge/op.h"
#include "bridge/sites.h"
#include "sparse_tensor/sparse_tensor.h"

namespace paddle_ext::sparse_tensor {
namespace {

constexpr char kVoxelize[] = "voxelize", kHardVoxelize[] = "hard_voxelize";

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

template <bool kHard>
Tensors cells(const CellsAttributes& attributes, const Tensor& points) {
  const std::vector<double>& size = attributes.voxel_size;
  const std::vector<double>& range = attributes.point_range;
  const Shape shape = shape_like(points, "points", {kAny, kAny});
  require(size.size() == 3 && range.size() == 6, "voxel_size and point_range must be 3 and 6 numbers");
  require(shape[1] >= 3, "points must have columns x, y and z, got shape ", shape);
  const Device device(points);
  Tensors outputs;
  dispatch_all_floats(points, "points", [&](auto type) {
    using S = decltype(type);
    const auto axis = [&](int i) { return VoxelAxis::of<S>(size[i], range[i], range[3 + i]); };
    run(device, Cells<S>{device.data<S>(points, "points"),
                         shape[0],
                         shape[1],
                         attributes.sample,
                         {axis(0), axis(1), axis(2)},
                         device.output<int64_t>(outputs, {4, shape[0]}),
                         kHard});
  });
  return outputs;
}

struct VoxelsAttributes {
  int64_t max_points, max_voxels;

  template <class Visit>
  void each(Visit visit) {
    visit("max_points", max_points);
    visit("max_voxels", max_voxels);
  }
};

Slots slots_of(const Device& device, const VoxelsAttributes& most, const Tensor& members,
               const Tensor& offsets) {
  require(within(most.max_points, kMaxItems + 1) && most.max_voxels >= 0,
          "max_points and max_voxels must be counts, got ", most.max_points, " and ", most.max_voxels);
  require(offsets.numel() > 0, "offsets must not be empty");
  return {device.data<int64_t>(members, "members"), members.numel(), device.data<int64_t>(offsets, "offsets"),
          lesser(offsets.numel() - 1, most.max_voxels), most.max_points};
}

Tensors fill_voxels(const VoxelsAttributes& attributes, const Tensor& points, const Tensor& sites,
                    const Tensor& members, const Tensor& offsets) {
  const Device device(points);
  const Shape shape = shape_like(points, "points", {kAny, kAny});
  const Slots slots = slots_of(device, attributes, members, offsets);
  shape_like(sites, "sites", {4, offsets.numel() - 1});
  Tensors outputs;
  dispatch_all_floats(points, "points", [&](auto type) {
    using S = decltype(type);
    run(device, Gather<S>{slots, device.data<S>(points, "points"), shape[0], shape[1],
                          device.output<S>(outputs, {slots.groups, slots.each, shape[1]}), false});
  });
  run(device,
      ListVoxels{slots, sites_of(device, sites, 4), device.output<int32_t>(outputs, {slots.groups, 3}),
                 device.output<int32_t>(outputs, {slots.groups})});
  return outputs;
}

Tensors fill_voxels_backward(const VoxelsAttributes& attributes, const Tensor& points, const Tensor& members,
                             const Tensor& offsets, const Tensor& out_grad) {
  const Device device(points);
  const Shape shape = shape_like(points, "points", {kAny, kAny});
  const Slots slots = slots_of(device, attributes, members, offsets);
  Tensors grads;
  dispatch_all_floats(points, "points", [&](auto type) {
    using S = decltype(type);
    run(device,
        Gather<S>{slots, device.output<S>(grads, shape), shape[0], shape[1],
                  device.data<S>(out_grad, "the voxels' gradient", {slots.groups, slots.each, shape[1]}),
                  true});
  });
  return grads;
}

Shapes cells_shapes(const Shapes& inputs) { return {{4, size_at(inputs[0], 0)}}; }
Shapes voxels_shapes(const VoxelsAttributes& attributes, const Shapes& inputs) {
  return {{-1, attributes.max_points, size_at(inputs[0], 1)}, {-1, 3}, {-1}};
}
DTypes voxels_dtypes(const DTypes& inputs) { return {inputs[0], DType::INT32, DType::INT32}; }

const Registration cells_op({"sparse_cells",
                             {"Points"},
                             {"Cells"},
                             binding<kVoxelize, cells<false>>(),
                             infer<cells_shapes>,
                             infer<fixed_dtypes<DType::INT64>>});

const Registration hard_cells_op({"sparse_hard_cells",
                                  {"Points"},
                                  {"Cells"},
                                  binding<kHardVoxelize, cells<true>>(),
                                  infer<cells_shapes>,
                                  infer<fixed_dtypes<DType::INT64>>});

const Registration voxels_op({"sparse_fill_voxels",
                              {"Points", "Sites", "Members", "Offsets"},
                              {"Voxels", "Cells", "Counts"},
                              binding<kHardVoxelize, fill_voxels>(),
                              infer<voxels_shapes, VoxelsAttributes>,
                              infer<voxels_dtypes>},
                             {{"Points", "Members", "Offsets", Grad("Voxels")},
                              {Grad("Points")},
                              binding<kHardVoxelize, fill_voxels_backward>()});

}  // namespace
}  // namespace paddle_ext::sparse_tensor
