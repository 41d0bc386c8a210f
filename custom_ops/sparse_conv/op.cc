#include "bridge/op.h"

#include <algorithm>

#include "sparse_conv/sparse_conv.h"

namespace paddle_ext::sparse_conv {
namespace {

constexpr char kName[] = "sparse_conv";

enum Input { kX, kWeight, kBias };

struct MapAttributes : Geometry {
  template <class Visit>
  void each(Visit visit) {
    visit("fine_grid", fine);
    visit("coarse_grid", coarse);
    visit("kernel_size", kernel);
    visit("stride", stride);
    visit("padding", padding);
    visit("dilation", dilation);
  }
};

struct ReachAttributes : MapAttributes {
  bool transposed;

  template <class Visit>
  void each(Visit visit) {
    MapAttributes::each(visit);
    visit("transposed", transposed);
  }
};

struct WindowsAttributes {
  int64_t taps;

  template <class Visit>
  void each(Visit visit) {
    visit("taps", taps);
  }
};

struct Attributes {
  std::string kind;
  int64_t groups;
  NeedsGrad needs_grad;

  template <class Visit>
  void each(Visit visit) {
    visit("kind", kind);
    visit("groups", groups);
    visit("needs_grad", needs_grad);
  }
};

int64_t site_count(const Tensor& indices) { return shape_like(indices, "indices", {4, kAny})[1]; }

Tensors reach(const ReachAttributes& geometry, const Tensor& indices) {
  geometry.check();
  const Grid grid(geometry.transposed ? geometry.fine : geometry.coarse);
  Tensors outputs;
  dispatch<int32_t, int64_t>(indices, "indices", [&](auto type) {
    using Index = decltype(type);
    require(*std::max_element(grid.sizes.begin(), grid.sizes.end()) - 1 <= std::numeric_limits<Index>::max(),
            "the output grid ", grid.sizes, " needs int64 indices");
    const Reached reached(geometry, kCpu.data<Index>(indices, "indices"), site_count(indices),
                          geometry.transposed);
    grid.coordinates(reached.keys.data(), reached.count, kCpu.output<Index>(outputs, {4, reached.count}));
  });
  return outputs;
}

Tensors neighbour_map(const MapAttributes& geometry, const Tensor& fine_sites, const Tensor& coarse_sites) {
  geometry.check();
  const bool same_type = fine_sites.dtype() == coarse_sites.dtype();
  const Tensor sources = same_type ? fine_sites : kCpu.indices(fine_sites, "indices");
  const Tensor targets = same_type ? coarse_sites : kCpu.indices(coarse_sites, "indices");
  Tensors outputs;
  dispatch<int32_t, int64_t>(sources, "indices", [&](auto type) {
    using Index = decltype(type);
    Tiles tiles(geometry, kCpu.data<Index>(sources, "indices"), site_count(sources),
                kCpu.data<Index>(targets, "indices"), site_count(targets));
    int32_t* pairs = kCpu.output<int32_t>(outputs, {tiles.size(), 2});
    int64_t* starts = kCpu.output<int64_t>(outputs, {tiles.starts.size()});
    tiles.write(reinterpret_cast<Pair*>(pairs), starts, kCpu.output<int32_t>(outputs, {site_count(targets)}));
  });
  return outputs;
}

Map checked_map(const Tensor& fine_sites, const Tensor& pairs, const Tensor& starts, const Tensor& order,
                int64_t taps) {
  require(taps > 0 && taps <= kMaxTaps, "the kernel must have 1 to ", kMaxTaps, " taps, got ", taps);
  Map map{reinterpret_cast<const Pair*>(kCpu.data<int32_t>(pairs, "pairs", {kAny, 2})),
          nullptr,
          kCpu.data<int32_t>(order, "order", {kAny}),
          site_count(fine_sites),
          order.numel(),
          taps};
  map.starts = kCpu.data<int64_t>(starts, "starts", {map.lists() + 1});
  map.check(pairs.shape()[0]);
  return map;
}

Tensors windows(const WindowsAttributes& attributes, const Tensor& fine_sites, const Tensor& pairs,
                const Tensor& starts, const Tensor& order) {
  const Map map = checked_map(fine_sites, pairs, starts, order, attributes.taps);
  Tensors outputs;
  int64_t* rows = kCpu.output<int64_t>(outputs, {map.size()});
  list_windows(map, rows, kCpu.output<int64_t>(outputs, {map.targets + 1}));
  return outputs;
}

template <class S>
Problem<S> problem(const Attributes& attributes, const Tensor& x, const Tensor& weight,
                   const Tensor& fine_sites, const Tensor& pairs, const Tensor& starts, const Tensor& order) {
  const Shape filter = shape_like(weight, "weight", Shape(5, kAny));
  const int64_t groups = attributes.groups;
  const int64_t out_channels = filter[4];
  require(weight.numel() > 0 && groups > 0 && out_channels % groups == 0, "weight of shape ", filter,
          " does not fit groups = ", groups);
  const int64_t in_channels = filter[3] * groups;
  const Kind kind = choose<Kind>("kind", attributes.kind, {"regular", "submanifold", "transposed"});
  const Map map = checked_map(fine_sites, pairs, starts, order, filter[0] * filter[1] * filter[2]);
  require(kind != Kind::kSubmanifold || map.sources == map.targets, "a submanifold map must keep its sites");
  const int64_t rows = kind == Kind::kTransposed ? map.targets : map.sources;
  return {map,
          kind,
          in_channels,
          out_channels,
          groups,
          kCpu.data<S>(x, "x's values", {rows, in_channels}),
          kCpu.data<S>(weight, "weight")};
}

Tensors forward(const Attributes& attributes, const Tensor& x, const Tensor& weight, const MaybeTensor& bias,
                const Tensor& fine_sites, const Tensor& pairs, const Tensor& starts, const Tensor& order) {
  Tensors outputs;
  dispatch_floats(x, "x", [&](auto type) {
    using S = decltype(type);
    const Problem<S> p = problem<S>(attributes, x, weight, fine_sites, pairs, starts, order);
    run(Forward<S>{p, kCpu.data<S>(bias, "bias", {p.out_channels}),
                   kCpu.output<S>(outputs, {p.out_rows(), p.out_channels})});
  });
  return outputs;
}

Tensors backward(const Attributes& attributes, const Tensor& x, const Tensor& weight,
                 const MaybeTensor& /*bias*/, const Tensor& fine_sites, const Tensor& pairs,
                 const Tensor& starts, const Tensor& order, const Tensor& out_grad) {
  Tensors grads;
  dispatch_floats(x, "x", [&](auto type) {
    using S = decltype(type);
    const Problem<S> p = problem<S>(attributes, x, weight, fine_sites, pairs, starts, order);
    run(Backward<S>{p, kCpu.data<S>(out_grad, "the output's gradient", {p.out_rows(), p.out_channels}),
                    kCpu.output<S>(grads, x.shape(), attributes.needs_grad[kX]),
                    kCpu.output<S>(grads, weight.shape(), attributes.needs_grad[kWeight]),
                    kCpu.output<S>(grads, {p.out_channels}, attributes.needs_grad[kBias])});
  });
  return grads;
}

Shapes reach_shapes(const Shapes&) { return {{4, -1}}; }
Shapes map_shapes(const Shapes&) { return {{-1, 2}, {-1}, {-1}}; }
Shapes windows_shapes(const Shapes&) { return {Shape{-1}, Shape{-1}}; }
Shapes shapes(const Shapes& inputs) { return {{-1, size_at(inputs[kWeight], 4)}}; }

const Registration reach_op({"sparse_conv_reach",
                             {"Sites"},
                             {"Reached"},
                             binding<kName, reach>(),
                             infer<reach_shapes>,
                             infer<first_dtype>});

const Registration map_op({"sparse_conv_map",
                           {"FineSites", "CoarseSites"},
                           {"Pairs", "Starts", "Order"},
                           binding<kName, neighbour_map>(),
                           infer<map_shapes>,
                           infer<fixed_dtypes<DType::INT32, DType::INT64, DType::INT32>>});

const Registration windows_op({"sparse_conv_windows",
                               {"FineSites", "Pairs", "Starts", "Order"},
                               {"Rows", "Offsets"},
                               binding<kName, windows>(),
                               infer<windows_shapes>,
                               infer<fixed_dtypes<DType::INT64, DType::INT64>>});

const Registration sparse_conv_op({kName,
                                   {"X", "Weight", Optional("Bias"), "FineSites", "Pairs", "Starts", "Order"},
                                   {"Out"},
                                   binding<kName, forward>(),
                                   infer<shapes>,
                                   infer<first_dtype>},
                                  {{"X", "Weight", Optional("Bias"), "FineSites", "Pairs", "Starts", "Order",
                                    Grad("Out")},
                                   {Grad("X"), Grad("Weight"), Grad(Optional("Bias"))},
                                   binding<kName, backward>()});

}  // namespace
}  // namespace paddle_ext::sparse_conv
