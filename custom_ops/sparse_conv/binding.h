// From a convolution's inputs to its Problem.
//
// A map is three tensors, whose layout is that of the device that made them:
//
//            CPU (neighbour_map.h)   GPU (gpu_map.h)
//   Pairs    pairs                   the pair lists, or a placeholder
//   Starts   starts                  the reversed neighbours, or a placeholder
//   Order    order                   the neighbours
#pragma once

#include <algorithm>

#include "bridge/op.h"
#include "sparse_conv/sparse_conv.h"

namespace paddle_ext::sparse_conv {

enum Input { kX, kWeight, kBias };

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

inline int64_t site_count(const Tensor& indices) { return shape_like(indices, "indices", {4, kAny})[1]; }

// The inputs that hold a map. An op that reads one runs on the device of `starts`, which is never empty.
struct MapInputs {
  const Tensor &fine_sites, &pairs, &starts, &order;

  static int64_t checked_taps(const Shape& kernel) {
    const auto fits = [](int64_t size) { return size > 0 && size <= kMaxTaps; };
    require(kernel.size() == 3 && std::all_of(kernel.begin(), kernel.end(), fits) &&
                fits(kernel[0] * kernel[1] * kernel[2]),
            "the kernel must have 1 to ", kMaxTaps, " taps, got the size ", kernel);
    return kernel[0] * kernel[1] * kernel[2];
  }

  Map on_cpu(const Shape& kernel) const {
    Map map{reinterpret_cast<const Pair*>(kCpu.data<int32_t>(pairs, "pairs", {kAny, 2})),
            nullptr,
            kCpu.data<int32_t>(order, "order", {kAny}),
            site_count(fine_sites),
            order.numel(),
            checked_taps(kernel)};
    map.starts = kCpu.data<int64_t>(starts, "starts", {map.lists() + 1});
    map.check(pairs.shape()[0]);
    return map;
  }

  // The kernels check each row that they read from it.
  GpuMap on_gpu(const Device& device, const Shape& kernel) const {
    const int64_t taps = checked_taps(kernel), sources = site_count(fine_sites);
    const int64_t targets = order.numel() / Neighbours::words(1, taps);
    require(greater(sources, targets) <= kMaxItems, "there may be at most ", kMaxItems, " sites");
    int32_t* forward = device.data<int32_t>(order, "order", {Neighbours::words(targets, taps)});
    void* reversed =
        starts.numel() > 1 ? device.data<int64_t>(starts, "starts", {reversed_size(sources, taps)}) : nullptr;
    void* lists = pairs.numel() > 2
                      ? device.data<int32_t>(pairs, "pairs", {PairLists::slots(targets, taps), 2})
                      : nullptr;
    return {{forward, sources, targets, taps},
            kernel,
            {static_cast<int32_t*>(reversed), targets, sources, taps},
            {lists, taps}};
  }

  static int64_t reversed_size(int64_t sources, int64_t taps) {
    return Neighbours::words(sources, taps) / 2 + 1;
  }
};

// Calls body(S{}, device, problem, run), where run(args) runs a kernel on the map's device.
template <class Body>
void with_problem(const Attributes& attributes, const Tensor& x, const Tensor& weight,
                  const MapInputs& inputs, const Body& body) {
  const Shape filter = shape_like(weight, "weight", Shape(5, kAny)),
              kernel(filter.begin(), filter.begin() + 3);
  const int64_t groups = attributes.groups, out_channels = filter[4];
  require(weight.numel() > 0 && groups > 0 && out_channels % groups == 0, "weight of shape ", filter,
          " does not fit groups = ", groups);
  const Kind kind = choose<Kind>("kind", attributes.kind, {"regular", "submanifold", "transposed"});
  const Device device(inputs.starts);
  dispatch_all_floats(x, "x", [&](auto type) {
    using S = decltype(type);
    const auto problem = [&](auto map) {
      require(kind != Kind::kSubmanifold || map.sources == map.targets,
              "a submanifold map must keep its sites");
      Problem<S, decltype(map)> p{
          map, kind, filter[3] * groups, out_channels, groups, nullptr, device.data<S>(weight, "weight")};
      p.x = device.data<S>(x, "x's values", {p.in_rows(), p.in_channels});
      return p;
    };
    if (device.is_cpu()) {
      body(type, device, problem(inputs.on_cpu(kernel)), [](const auto& args) { run(args); });
    } else {
      body(type, device, problem(inputs.on_gpu(device, kernel)),
           [&](const auto& args) { run_on_gpu(device, args); });
    }
  });
}

}  // namespace paddle_ext::sparse_conv
