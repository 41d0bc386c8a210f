#include "bridge/op.h"

#include <algorithm>

#include "sparse_conv/sparse_conv.h"

namespace paddle_ext::sparse_conv {
namespace {

constexpr char kName[] = "sparse_conv";

#define GEOMETRY_ATTRIBUTES                                                                               \
  const Shape &fine, const Shape &coarse, const Shape &kernel, const Shape &stride, const Shape &padding, \
      const Shape &dilation
Names geometry_attributes(Names own = {}) {
  Names all;
  for (const char* name : {"fine_grid", "coarse_grid", "kernel_size", "stride", "padding", "dilation"}) {
    all.push_back(std::string(name) + ": std::vector<int64_t>");
  }
  all.insert(all.end(), own.begin(), own.end());
  return all;
}

int64_t site_count(const Tensor& indices) { return shape_like(indices, "indices", {4, kAny})[1]; }

Tensors reach(const Tensor& indices, GEOMETRY_ATTRIBUTES, bool transposed) {
  const Geometry geometry{fine, coarse, kernel, stride, padding, dilation};
  geometry.check();
  const Grid grid(transposed ? fine : coarse);
  Tensors outputs;
  dispatch<int32_t, int64_t>(indices, "indices", [&](auto type) {
    using Index = decltype(type);
    require(*std::max_element(grid.sizes.begin(), grid.sizes.end()) - 1 <= std::numeric_limits<Index>::max(),
            "the output grid ", grid.sizes, " needs int64 indices");
    const Reached reached(geometry, kCpu.data<Index>(indices, "indices"), site_count(indices), transposed);
    grid.coordinates(reached.keys.data(), reached.count, kCpu.output<Index>(outputs, {4, reached.count}));
  });
  return outputs;
}

Tensors neighbour_map(const Tensor& fine_sites, const Tensor& coarse_sites, GEOMETRY_ATTRIBUTES) {
  const Geometry geometry{fine, coarse, kernel, stride, padding, dilation};
  geometry.check();
  const bool same_type = fine_sites.dtype() == coarse_sites.dtype();
  const Tensor sources = same_type ? fine_sites : kCpu.indices(fine_sites, "indices");
  const Tensor targets = same_type ? coarse_sites : kCpu.indices(coarse_sites, "indices");
  Tensors outputs;
  dispatch<int32_t, int64_t>(sources, "indices", [&](auto type) {
    using Index = decltype(type);
    const Tiles tiles(geometry, kCpu.data<Index>(sources, "indices"), site_count(sources),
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

Tensors windows(const Tensor& fine_sites, const Tensor& pairs, const Tensor& starts, const Tensor& order,
                int64_t taps) {
  const Map map = checked_map(fine_sites, pairs, starts, order, taps);
  Tensors outputs;
  int64_t* rows = kCpu.output<int64_t>(outputs, {map.size()});
  list_windows(map, rows, kCpu.output<int64_t>(outputs, {map.targets + 1}));
  return outputs;
}

#define CONV_INPUTS                                                                                          \
  const Tensor &x, const Tensor &weight, [[maybe_unused]] const MaybeTensor &bias, const Tensor &fine_sites, \
      const Tensor &pairs, const Tensor &starts, const Tensor &order
Names conv_inputs(Names own = {}) {
  own.insert(own.begin(), {"X", "Weight", Optional("Bias"), "FineSites", "Pairs", "Starts", "Order"});
  return own;
}

template <class T>
Problem<T> problem(CONV_INPUTS, const std::string& kind_name, int64_t groups) {
  const Shape filter = shape_like(weight, "weight", Shape(5, kAny));
  require(weight.numel() > 0 && groups > 0 && filter[4] % groups == 0, "weight of shape ", filter,
          " does not fit groups = ", groups);
  const Kind kind = choose<Kind>("kind", kind_name, {"regular", "submanifold", "transposed"});
  const Map map = checked_map(fine_sites, pairs, starts, order, filter[0] * filter[1] * filter[2]);
  require(kind != Kind::kSubmanifold || map.sources == map.targets, "a submanifold map must keep its sites");
  const Shape shape{kind == Kind::kTransposed ? map.targets : map.sources, filter[3] * groups};
  return {map,
          kind,
          shape[1],
          filter[4],
          groups,
          kCpu.data<T>(x, "x's values", shape),
          kCpu.data<T>(weight, "weight")};
}

Tensors forward(CONV_INPUTS, const std::string& kind, int64_t groups, int) {
  Tensors outputs;
  dispatch_floats(x, "x", [&](auto type) {
    using T = decltype(type);
    const Problem<T> p = problem<T>(x, weight, bias, fine_sites, pairs, starts, order, kind, groups);
    run(Forward<T>{p, kCpu.data<T>(bias, "bias", {p.out_channels}),
                   kCpu.output<T>(outputs, {p.out_rows(), p.out_channels})});
  });
  return outputs;
}

Tensors backward(CONV_INPUTS, const Tensor& out_grad, const std::string& kind, int64_t groups,
                 int needs_grad) {
  Tensors grads;
  dispatch_floats(x, "x", [&](auto type) {
    using T = decltype(type);
    const Problem<T> p = problem<T>(x, weight, bias, fine_sites, pairs, starts, order, kind, groups);
    run(Backward<T>{p, kCpu.data<T>(out_grad, "the output's gradient", {p.out_rows(), p.out_channels}),
                    kCpu.output<T>(grads, x.shape(), needs(needs_grad, 0)),
                    kCpu.output<T>(grads, weight.shape(), needs(needs_grad, 1)),
                    kCpu.output<T>(grads, {p.out_channels}, needs(needs_grad, 2))});
  });
  return grads;
}

const Registration registrations[] = {
    Registration({"sparse_conv_reach",
                  {"Sites"},
                  {"Reached"},
                  geometry_attributes({"transposed: bool"}),
                  guarded<kName, reach>,
                  [](const Shapes&, const VectorShapes&, const Attributes&) { return Shapes{{4, -1}}; },
                  first_dtype}),
    Registration(
        {"sparse_conv_map",
         {"FineSites", "CoarseSites"},
         {"Pairs", "Starts", "Order"},
         geometry_attributes(),
         guarded<kName, neighbour_map>,
         [](const Shapes&, const VectorShapes&, const Attributes&) { return Shapes{{-1, 2}, {-1}, {-1}}; },
         fixed_dtypes<DType::INT32, DType::INT64, DType::INT32>}),
    Registration(
        {"sparse_conv_windows",
         {"FineSites", "Pairs", "Starts", "Order"},
         {"Rows", "Offsets"},
         {"taps: int64_t"},
         guarded<kName, windows>,
         [](const Shapes&, const VectorShapes&, const Attributes&) { return Shapes{Shape{-1}, Shape{-1}}; },
         fixed_dtypes<DType::INT64, DType::INT64>}),
    {{kName,
      conv_inputs(),
      {"Out"},
      {"kind: std::string", "groups: int64_t", "needs_grad: int"},
      guarded<kName, forward>,
      [](const Shapes& inputs, const VectorShapes&, const Attributes&) {
        return Shapes{{-1, size_at(inputs[1], 4)}};
      },
      first_dtype},
     {conv_inputs({Grad("Out")}),
      {Grad("X"), Grad("Weight"), Grad(Optional("Bias"))},
      guarded<kName, backward>}}};

}  // namespace
}  // namespace paddle_ext::sparse_conv
