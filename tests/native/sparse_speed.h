// The sparse cases of cuda_speed.cc. Convolutions are 3 x 3 x 3, and have no bias.
#pragma once

#include <fstream>
#include <optional>

#include "batch_norm/batch_norm.h"
#include "sparse_conv/sparse_conv.h"
#include "sparse_tensor/sparse_tensor.h"
#include "timing.h"

namespace paddle_ext::testing {

struct Cloud {
  std::vector<int64_t> grid;
  Sites sites;
};

// A batch of copies of the file's sweep.
inline Cloud read_cloud(Arrays& a, const char* path, int64_t sweeps) {
  std::ifstream file(path, std::ios::binary);
  std::vector<int32_t> numbers;
  for (int32_t number; file.read(reinterpret_cast<char*>(&number), sizeof number);) numbers.push_back(number);
  const int64_t own = numbers.size() / 3 - 1, count = sweeps * own;
  std::vector<int32_t> indices(4 * count);
  for (int64_t row = 0; row < count; ++row) {
    indices[row] = row / own;
    for (int axis = 0; axis < 3; ++axis)
      indices[(1 + axis) * count + row] = numbers.at(3 * (row % own + 1) + axis);
  }
  return {{sweeps, numbers.at(0), numbers.at(1), numbers.at(2)}, {a.put(indices), false, count}};
}

// A layer's output sites and its map. A stride of 1 means submanifold.
struct Mapped {
  Mapped(Arrays& a, const Cloud& fine, int64_t stride, bool for_gradients)
      : coarse(fine), kind(stride == 1 ? sparse_conv::Kind::kSubmanifold : sparse_conv::Kind::kRegular) {
    using namespace sparse_conv;
    for (int axis = 1; axis < 4; ++axis) coarse.grid[axis] = ceil_div(fine.grid[axis], stride);
    const Geometry g{fine.grid, coarse.grid, map.kernel, {stride, stride, stride}, {1, 1, 1}, {1, 1, 1}};
    const auto reserve = [&](int64_t count) {
      return coarse.sites = {a.blank<int32_t>(4 * count), false, count};
    };
    if (stride > 1) run_on_cuda(OutputSites{g, fine.sites, false, reserve}, stream);
    const int64_t sources = fine.sites.count, targets = coarse.sites.count;
    static_cast<Neighbours&>(map) = {a.blank<int32_t>(Neighbours::words(targets, 27)), sources, targets, 27};
    run_on_cuda(FindNeighbours{g, fine.sites, coarse.sites, map}, stream);
    if (!for_gradients) return;
    map.lists = {a.blank<int64_t>(PairLists::slots(targets, 27)), 27};
    if (stride > 1) map.reversed = {a.blank<int32_t>(Neighbours::words(sources, 27)), targets, sources, 27};
    run_on_cuda(Complete{map}, stream);
  }

  template <class S>
  sparse_conv::Problem<S, sparse_conv::GpuMap> problem(int64_t in, int64_t out, const S* x,
                                                       const S* weight) const {
    return {map, kind, in, out, 1, x, weight};
  }

  Cloud coarse;
  sparse_conv::Kind kind;
  sparse_conv::GpuMap map{{nullptr, 0, 0, 0}, {3, 3, 3}, {nullptr, 0, 0, 0}, {nullptr, 0}};
};

template <class S>
void time_convolution(const char* path, int64_t sweeps, int64_t in, int64_t out, int64_t stride) {
  using namespace sparse_conv;
  Arrays a;
  const std::string name = name_of("sparse_conv", kType<S>, sweeps, in, out, stride);
  const Cloud cloud = read_cloud(a, path, shrink > 1 ? 1 : sweeps);
  const Mapped mapped(a, cloud, stride, true);
  const int64_t x_size = cloud.sites.count * in, out_size = mapped.map.targets * out;
  const auto p = mapped.problem(in, out, a.draw<S>(x_size), a.draw<S>(27 * in * out));
  const GpuForward<S> forward{p, nullptr, a.blank<S>(out_size)};
  time(name + "forward", 0, forward);
  time(name + "gradients", 0,
       GpuBackward<S>{p, a.draw<S>(out_size), a.blank<S>(x_size), a.blank<S>(27 * in * out), nullptr});
  time_work(name + "map+forward", 0, [&] {
    Arrays scratch(/*recycled=*/true);
    run_on_cuda(GpuForward<S>{Mapped(scratch, cloud, stride, false).problem(in, out, p.x, p.weight), nullptr,
                              forward.out},
                stream);
  });
  if (sizeof(S) != 4) return;
  cuda::float32_by_fma = true;
  time(name + "fma", 0, forward);
  cuda::float32_by_fma = false;
  for (const bool for_gradients : {false, true}) {
    if (in != 32) continue;  // A map does not depend on the channels.
    time_work(name + (for_gradients ? "training_map" : "map"), 0, [&] {
      Arrays scratch(/*recycled=*/true);
      Mapped(scratch, cloud, stride, for_gradients);
    });
  }
}

template <class S>
void time_batch_norm(int64_t full_rows, int64_t channels) {
  using namespace batch_norm;
  Arrays a;
  const std::string name = name_of("batch_norm", kType<S>, full_rows, channels);
  const int64_t rows = scaled(full_rows), size = rows * channels;
  const Moments<S> moments{
      {a.draw<S>(size), rows, channels}, a.blank<double>(channels), a.blank<double>(channels)};
  const Problem<S> p{moments.matrix, moments.mean, moments.variance, 1e-5, a.draw<float>(channels)};
  time(name + "forward", 3 * size * sizeof(S), moments,
       Forward<S>{p, a.draw<float>(channels), a.blank<S>(size)});
  time(name + "backward", 5 * size * sizeof(S),
       Backward<S>{p, true, a.draw<S>(size), a.blank<S>(size), a.blank<float>(channels),
                   a.blank<float>(channels)});
}

// SECOND's backbone, with its maps: eleven convolutions, each with BatchNorm and ReLU.
template <class S>
void time_backbone(const char* path, bool trains) {
  Arrays a;
  const Cloud input = read_cloud(a, path, 1);
  const S *features = a.draw<S>(input.sites.count * 4), *weight = a.draw<S>(27 * 64 * 64, -0.05, 0.05);
  const float* ones = a.draw<float>(64, 1, 1);
  const int64_t layers[][2] = {{16, 1}, {16, 1}, {32, 2}, {32, 1}, {32, 1}, {64, 2},
                               {64, 1}, {64, 1}, {64, 2}, {64, 1}, {64, 1}};
  time_work(name_of("sparse_backbone", kType<S>) + (trains ? "train" : "infer"), 0, [&] {
    Arrays step(/*recycled=*/true);
    std::vector<std::function<const S*(const S*)>> backward;
    std::optional<Mapped> mapped;
    const S* x = features;
    int64_t in = 4;
    for (const auto& layer : layers) {
      const int64_t out = layer[0], stride = layer[1];
      if (!mapped || stride > 1 || mapped->kind == sparse_conv::Kind::kRegular)
        mapped = Mapped(step, mapped ? mapped->coarse : input, stride, trains);
      const auto p = mapped->problem(in, out, x, weight);
      const int64_t size = p.out_rows() * out;
      S *convolved = step.blank<S>(size), *normalised = step.blank<S>(size), *rectified = step.blank<S>(size);
      const batch_norm::Problem<S> norm{
          {convolved, p.out_rows(), out}, step.blank<double>(out), step.blank<double>(out), 1e-5, ones};
      const batch_norm::Running running{ones, step.blank<float>(out), false};
      run_on_cuda(sparse_conv::GpuForward<S>{p, nullptr, convolved}, stream);
      if (trains) run_on_cuda(batch_norm::Moments<S>{norm.matrix, norm.mean, norm.variance}, stream);
      run_on_cuda(batch_norm::Forward<S>{norm, ones, normalised, running, running, 0.9, trains}, stream);
      run_on_cuda(sparse_tensor::Rectify<S>{normalised, normalised, size, rectified}, stream);
      backward.push_back([=, &step](const S* grad) {
        S *gated = step.blank<S>(size), *scaled_grad = step.blank<S>(size),
          *x_grad = step.blank<S>(p.in_rows() * in);
        run_on_cuda(sparse_tensor::Rectify<S>{normalised, grad, size, gated}, stream);
        run_on_cuda(batch_norm::Backward<S>{norm, true, gated, scaled_grad, step.blank<float>(out),
                                            step.blank<float>(out)},
                    stream);
        run_on_cuda(
            sparse_conv::GpuBackward<S>{p, scaled_grad, x_grad, step.blank<S>(27 * in * out), nullptr},
            stream);
        return x_grad;
      });
      x = rectified;
      in = out;
    }
    for (size_t i = trains ? backward.size() : 0; i-- > 0;) x = backward[i](x);
  });
}

template <class S>
void time_sparse_as(const char* path) {
  for (int64_t channels : {16, 32, 64, 128}) time_convolution<S>(path, 1, channels, channels, 1);
  time_convolution<S>(path, 1, 32, 64, 2);
  for (int64_t channels : {64, 128}) time_convolution<S>(path, 8, channels, channels, 1);
  for (int64_t rows : {100000, 1000000}) time_batch_norm<S>(rows, 64);
  for (bool trains : {false, true}) time_backbone<S>(path, trains);
}

inline void time_sparse(const char* path) {
  time_sparse_as<Float16>(path);
  time_sparse_as<float>(path);
}

}  // namespace paddle_ext::testing
