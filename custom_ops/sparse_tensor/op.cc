#include "bridge/op.h"

#include "bridge/sites.h"
#include "core/cpu/grid.h"
#include "sparse_tensor/groups.h"
#include "sparse_tensor/sparse_tensor.h"

namespace paddle_ext::sparse_tensor {
namespace {

constexpr char kGroup[] = "sparse_coo_tensor", kRelu[] = "relu", kPrune[] = "prune", kPool[] = "global pool",
               kDense[] = "to_dense";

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
  const Order order = choose<Order>("order", attributes.order, {"first", "sorted", "union", "intersection"});
  run(device, GroupBySite{given, shape, order, attributes.drop_outside, reserve});
  return outputs;
}

struct GridAttributes {
  Shape shape;

  template <class Visit>
  void each(Visit visit) {
    visit("shape", shape);
  }
};

// On the CPU: two copies of the sites if they are inside the grid and strictly ascending, or else [-1] twice.
Tensors ascending(const GridAttributes& attributes, const Tensor& indices) {
  const Shape& grid = attributes.shape;
  require(!grid.empty(), "shape must have a sparse axis, got []");
  const Grid checked(grid);
  const Shape shape = shape_like(indices, "indices", {int64_t(grid.size()), kAny});
  Tensors outputs;
  bool found = false;
  dispatch<int32_t, int64_t>(indices, "indices", [&](auto type) {
    using Index = decltype(type);
    run(CopyAscending<Index>{kCpu.data<Index>(indices, "indices"), shape[1], Extents(grid),
                             kCpu.output<Index>(outputs, shape), found});
    if (!found) {
      outputs.clear();
      *kCpu.output<Index>(outputs, {1}) = -1;
    }
    const Tensor first = outputs[0];
    std::copy_n(kCpu.data<Index>(first, "indices"), first.numel(),
                kCpu.output<Index>(outputs, first.shape()));
  });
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

Tensors rectify(const NoAttributes&, const Tensor& gate, const Tensor& values) {
  const Device device(gate);
  Tensors outputs;
  dispatch_all_floats(gate, "x", [&](auto type) {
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

// The kept values, their sites, and the row that each had.
Tensors prune(const NoAttributes&, const Tensor& values, const Tensor& indices, const Tensor& keep) {
  const Device device(values);
  const Shape shape = shape_like(values, "x's values", {kAny, kAny});
  const int64_t axes = shape_like(indices, "indices", {kAny, shape[0]})[0];
  Tensors outputs, kept;
  Selection selection;
  dispatch_all_floats(values, "x", [&](auto type) {
    using S = decltype(type);
    const auto reserve = [&](int64_t count) {
      return selection = {output_sites(device, kept, indices, count), device.output<int64_t>(kept, {count})};
    };
    run(device,
        Select{sites_of(device, indices, axes), axes, device.data<bool>(keep, "keep", {shape[0]}), reserve});
    const int64_t count = selection.sites.count;
    run(device, Gather<S>{{selection.rows, count, nullptr, count, 1},
                          device.data<S>(values, "x"),
                          shape[0],
                          shape[1],
                          device.output<S>(outputs, {count, shape[1]}),
                          false});
  });
  return {outputs[0], kept[0], kept[1]};
}

Tensors prune_backward(const NoAttributes&, const Tensor& values, const Tensor& rows,
                       const Tensor& out_grad) {
  const Device device(values);
  const Shape shape = shape_like(values, "x's values", {kAny, kAny});
  const int64_t count = rows.numel();
  Tensors grads;
  dispatch_all_floats(values, "x", [&](auto type) {
    using S = decltype(type);
    run(device, Gather<S>{{device.data<int64_t>(rows, "rows"), count, nullptr, count, 1},
                          device.output<S>(grads, shape),
                          shape[0],
                          shape[1],
                          device.data<S>(out_grad, "the output's gradient", {count, shape[1]}),
                          true});
  });
  return grads;
}

struct DenseAttributes {
  Shape shape;  // The grid's, without channels.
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

// The caller sets the two pointers to values.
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
  dispatch_all_floats(values, "x", [&](auto type) {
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
  dispatch_all_floats(values, "x", [&](auto type) {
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
Shapes prune_shapes(const Shapes& inputs) {
  return {{-1, size_at(inputs[0], 1)}, {size_at(inputs[1], 0), -1}, {-1}};
}
DTypes prune_dtypes(const DTypes& inputs) { return {inputs[0], inputs[1], DType::INT64}; }
Shapes relu_shapes(const Shapes& inputs) { return inputs; }

const Registration group_op({"sparse_group",
                             {"Indices"},
                             {"Sites", "GroupOf", "Members", "Offsets"},
                             binding<kGroup, group>(),
                             infer<group_shapes>,
                             infer<group_dtypes>});

const Registration ascending_op(
    {"sparse_ascending", {"Indices"}, {"Sites", "Copy"}, binding<kGroup, ascending>()});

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

const Registration prune_op({"sparse_prune",
                             {"Values", "Indices", "Keep"},
                             {"Out", "Sites", "Rows"},
                             binding<kPrune, prune>(),
                             infer<prune_shapes>,
                             infer<prune_dtypes>},
                            {{"Values", "Rows", Grad("Out")},
                             {Grad("Values")},
                             binding<kPrune, prune_backward>()});

const Registration pack_op({"sparse_pack", {"Values"}, {"Out"}, binding<kGroup, pack>()},
                           {{Grad("Out")}, {Grad("Values")}, binding<kGroup, pack>()});

const Registration relu_op(
    {"sparse_relu", {"X"}, {"Out"}, binding<kRelu, relu>(), infer<relu_shapes>, infer<first_dtype>},
    {{"X", Grad("Out")}, {Grad("X")}, binding<kRelu, rectify>()});

}  // namespace
}  // namespace paddle_ext::sparse_tensor
