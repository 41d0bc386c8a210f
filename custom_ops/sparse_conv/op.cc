#include "bridge/op.h"

#include <algorithm>

#include "bridge/sites.h"
#include "sparse_conv/binding.h"

namespace paddle_ext::sparse_conv {
namespace {

constexpr char kName[] = "sparse_conv";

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

struct OutputSitesAttributes : MapAttributes {
  bool transposed;

  template <class Visit>
  void each(Visit visit) {
    MapAttributes::each(visit);
    visit("transposed", transposed);
  }
};

struct CompleteAttributes {
  Shape kernel;
  bool lists, reversed;

  template <class Visit>
  void each(Visit visit) {
    visit("kernel_size", kernel);
    visit("lists", lists);
    visit("reversed", reversed);
  }
};

struct WindowsAttributes {
  int64_t taps;

  template <class Visit>
  void each(Visit visit) {
    visit("taps", taps);
  }
};

Tensors output_sites(const OutputSitesAttributes& geometry, const Tensor& indices) {
  geometry.check();
  const Device device(indices);
  const Sites sites = sites_of(device, indices, 4);
  const Shape& grid = geometry.transposed ? geometry.fine : geometry.coarse;
  require(sites.is_int64 || *std::max_element(grid.begin(), grid.end()) - 1 <= kMaxItems, "the output grid ",
          grid, " needs int64 indices");
  Tensors outputs;
  run(device, OutputSites{geometry, sites, geometry.transposed,
                          [&](int64_t count) { return output_sites(device, outputs, indices, count); }});
  return outputs;
}

Tensors map_on_cpu(const Geometry& geometry, const Tensor& fine_sites, const Tensor& coarse_sites) {
  const bool same_type = fine_sites.dtype() == coarse_sites.dtype();
  const Tensor sources = same_type ? kCpu.fetch(fine_sites) : kCpu.indices(fine_sites, "indices");
  const Tensor targets = same_type ? kCpu.fetch(coarse_sites) : kCpu.indices(coarse_sites, "indices");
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

Tensors neighbour_map(const MapAttributes& geometry, const Tensor& fine_sites, const Tensor& coarse_sites) {
  geometry.check();
  // Paddle may leave an empty tensor on the CPU, wherever the rest are.
  const Device device(fine_sites.numel() > 0 ? fine_sites : coarse_sites);
  if (device.is_cpu()) return map_on_cpu(geometry, fine_sites, coarse_sites);
  const Sites fine = sites_of(device, fine_sites, 4), coarse = sites_of(device, coarse_sites, 4);
  Tensors outputs;
  device.output<int32_t>(outputs, {1, 2});
  device.output<int64_t>(outputs, {1});
  int32_t* memory = device.output<int32_t>(outputs, {Neighbours::words(coarse.count, geometry.taps())});
  run_on_gpu(device,
             FindNeighbours{geometry, fine, coarse, {memory, fine.count, coarse.count, geometry.taps()}});
  return outputs;
}

// The first two tensors of a GPU's map, with what is asked for in place of their placeholders.
Tensors complete(const CompleteAttributes& wanted, const Tensor& fine_sites, const Tensor& pairs,
                 const Tensor& starts, const Tensor& order) {
  const Device device(starts);
  Tensors outputs{pairs, starts};
  if (device.is_cpu()) return outputs;
  const GpuMap before = MapInputs{fine_sites, pairs, starts, order}.on_gpu(device, wanted.kernel);
  if (wanted.lists)
    outputs[0] = device.empty({PairLists::slots(before.targets, before.taps), 2}, DType::INT32);
  if (wanted.reversed)
    outputs[1] = device.empty({MapInputs::reversed_size(before.sources, before.taps)}, DType::INT64);
  GpuMap map = MapInputs{fine_sites, outputs[0], outputs[1], order}.on_gpu(device, wanted.kernel);
  if (!wanted.lists) map.lists.starts = nullptr;
  if (!wanted.reversed) map.reversed.rows = nullptr;
  run_on_gpu(device, Complete{map});
  return outputs;
}

Tensors windows(const WindowsAttributes& attributes, const Tensor& fine_sites, const Tensor& pairs,
                const Tensor& starts, const Tensor& order) {
  const MapInputs inputs{fine_sites, pairs, starts, order};
  const Device device(starts);
  const Shape kernel{1, 1, attributes.taps};
  Tensors outputs;
  if (device.is_cpu()) {
    const Map map = inputs.on_cpu(kernel);
    int64_t* rows = kCpu.output<int64_t>(outputs, {map.size()});
    list_windows(map, rows, kCpu.output<int64_t>(outputs, {map.targets + 1}));
  } else {
    const GpuMap map = inputs.on_gpu(device, kernel);
    run_on_gpu(device, ListWindows{map, device.output<int64_t>(outputs, {map.targets * map.taps}),
                                   device.output<int64_t>(outputs, {map.targets + 1})});
  }
  return outputs;
}

Tensors forward(const Attributes& attributes, const Tensor& x, const Tensor& weight, const MaybeTensor& bias,
                const Tensor& fine_sites, const Tensor& pairs, const Tensor& starts, const Tensor& order) {
  Tensors outputs;
  const auto body = [&](auto type, const Device& device, const auto& p, const auto& run_kernel) {
    using S = decltype(type);
    run_kernel(Forward<S, decltype(p.map)>{p, device.data<S>(bias, "bias", {p.out_channels}),
                                           device.output<S>(outputs, {p.out_rows(), p.out_channels})});
  };
  with_problem(attributes, x, weight, {fine_sites, pairs, starts, order}, body);
  return outputs;
}

Tensors backward(const Attributes& attributes, const Tensor& x, const Tensor& weight, const MaybeTensor& bias,
                 const Tensor& fine_sites, const Tensor& pairs, const Tensor& starts, const Tensor& order,
                 const Tensor& out_grad) {
  Tensors grads;
  const auto body = [&](auto type, const Device& device, const auto& p, const auto& run_kernel) {
    using S = decltype(type);
    run_kernel(Backward<S, decltype(p.map)>{
        p, device.data<S>(out_grad, "the output's gradient", {p.out_rows(), p.out_channels}),
        device.output<S>(grads, x.shape(), attributes.needs_grad[kX]),
        device.output<S>(grads, weight.shape(), attributes.needs_grad[kWeight]),
        device.output<S>(grads, {p.out_channels}, attributes.needs_grad[kBias])});
  };
  with_problem(attributes, x, weight, {fine_sites, pairs, starts, order}, body);
  return sent_back(grads, {x, weight, bias});
}

Shapes output_sites_shapes(const Shapes&) { return {{4, -1}}; }
Shapes map_shapes(const Shapes&) { return {{-1, 2}, {-1}, {-1}}; }
Shapes windows_shapes(const Shapes&) { return {Shape{-1}, Shape{-1}}; }
Shapes shapes(const Shapes& inputs) { return {{-1, size_at(inputs[kWeight], 4)}}; }

const Registration output_sites_op({"sparse_conv_reach",
                                    {"Sites"},
                                    {"Reached"},
                                    binding<kName, output_sites>(),
                                    infer<output_sites_shapes>,
                                    infer<first_dtype>});

const Registration map_op({"sparse_conv_map",
                           {"FineSites", "CoarseSites"},
                           {"Pairs", "Starts", "Order"},
                           binding<kName, neighbour_map>(),
                           infer<map_shapes>,
                           infer<fixed_dtypes<DType::INT32, DType::INT64, DType::INT32>>});

const Registration complete_op({"sparse_conv_complete_map",
                                {"FineSites", "Pairs", "Starts", "Order"},
                                {"NewPairs", "NewStarts"},
                                binding<kName, complete>()});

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
