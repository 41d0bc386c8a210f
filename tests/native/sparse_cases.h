// The sparse kernels on seeded inputs, stored as S. The inputs are first rounded to Rounded.
#pragma once

#include <cmath>
#include <utility>

#include "batch_norm/batch_norm.h"
#include "cases.h"
#include "core/cuda/runtime.h"
#include "sparse_conv/sparse_conv.h"
#include "sparse_tensor/groups.h"
#include "sparse_tensor/points.h"
#include "sparse_tensor/sparse_tensor.h"

namespace paddle_ext::testing {

template <class S, class Rounded = S, class Machine = Host>
class SparseCases {
  using Kind = sparse_conv::Kind;

 public:
  explicit SparseCases(Cases<Machine>& cases) : c(cases) {}

  // `variant` is 0, 1 or 2.
  void all(int variant) {
    const int64_t widths[] = {1, 33, 75}, groups[] = {3, 6, 3};
    batch_norm(1 + 1500 * variant, widths[variant], variant != 1);
    for (int64_t points : {0, 1, 900}) sparse(points, widths[variant], widths[2 - variant], 1, Kind(variant));
    sparse(9000, 6, variant ? 6 : 9, groups[variant], Kind(variant));
  }

  // Every CUDA tiling, on a cloud so tight that even few points have neighbours. `fused` says whether the
  // GPU's products are FMAs, which must give the CPU's bits.
  void tilings(int64_t points, bool fused) {
    exact_ = fused;
    const int64_t channels[][3] = {{16, 16, 1}, {32, 32, 1}, {64, 64, 1}, {128, 128, 1},
                                   {5, 41, 1},  {18, 48, 2}, {6, 9, 3}};
    int kind = 0;
    for (const auto& [in, out, groups] : channels)
      sparse(points, in, out, groups, Kind(kind++ % 3), std::fmin(2.2, 0.12 * std::cbrt(points)));
    for (int variant = 0; variant < 3; ++variant) sparse(variant / 2, 8, 8, 1, Kind(variant), 1);
  }

  void batch_norms() {
    batch_norm(1, 3, true);
    batch_norm(301, 33, false);
    batch_norm(517, 24, true);
    batch_norm(7, 2056, true);
  }

  // Grouping in every order, and densifying in both layouts.
  void tensors(int64_t rows, int64_t channels) {
    using namespace sparse_tensor;
    const std::vector<int64_t> shape{3, 7, 331};
    std::vector<int32_t> indices(3 * rows);
    for (int64_t i = 0; i < 3 * rows; ++i) indices[i] = c.random.below(shape[i / rows] + 1) * (i % 3 > 0);
    const Sites given{c.put(indices), false, rows};
    for (Order order : {Order::kFirst, Order::kSorted, Order::kUnion}) {
      const Groups found = group(given, shape, order);
      c.record_numbers("sparse_tensor groups", c.get(found.group_of, rows));
      const std::vector<int64_t> offsets = c.get(found.offsets, found.sites.count + 1);
      c.record_numbers("sparse_tensor groups", offsets);
      c.record_numbers("sparse_tensor groups", c.get(found.members, offsets.back()));

      const int64_t size = found.sites.count * channels, cells = 3 * 7 * 331;
      Densify<S> densify{found.sites,   Extents(shape),
                         channels,      order == Order::kFirst ? 1 : cells / 3,
                         draw<S>(size), blank<S>(cells * channels),
                         false};
      c.launch(densify);
      densify.values = blank<S>(size);
      densify.backward = true;
      c.launch(densify);
      c.record("sparse_tensor dense", densify.dense, cells * channels, kExact);
      c.record("sparse_tensor dense", densify.values, size, kExact);
    }
    const GroupBySample samples{given, 3, blank<int64_t>(rows), blank<int64_t>(4)};
    c.launch(samples);
    c.record_numbers("sparse_tensor groups", c.get(samples.members, rows));
    c.record_numbers("sparse_tensor groups", c.get(samples.offsets, 4));
    selections(given, shape, channels);
    const Random before = c.random;  // The later cases' digests do not depend on this one's draws.
    points(group(given, shape, Order::kFirst).sites, shape, 2 * rows, channels);
    c.random = before;
  }

 private:
  // Finds cells and corners, and pools the points that were found.
  void points(const Sites& sites, const std::vector<int64_t>& shape, int64_t count, int64_t width) {
    using namespace sparse_tensor;
    std::vector<int64_t> cells(3 * count);
    std::vector<Wide<S>> positions(3 * count);
    for (int64_t i = 0; i < 3 * count; ++i) {
      cells[i] = c.random.below(shape[i % 3] + 1) * (c.random.below(2) > 0);
      positions[i] = cells[i] + (i % 3 ? c.random.below(64) / 64.0 : 0);
    }
    const FindRows found{
        sites, Extents(shape), {c.put(cells), true, 3 * count}, count, blank<int64_t>(count)};
    c.launch(found);
    c.record_numbers("sparse_tensor points", c.get(found.rows, count));
    const FindCorners<Wide<S>> corners{
        sites, Extents(shape), c.put(positions), count, blank<int64_t>(4 * count), blank<Wide<S>>(4 * count)};
    c.launch(corners);
    c.record_numbers("sparse_tensor points", c.get(corners.rows, 4 * count));
    c.record("sparse_tensor points", corners.weights, 4 * count, kExact);

    const GroupBySample groups{
        {found.rows, true, count}, sites.count, blank<int64_t>(count), blank<int64_t>(sites.count + 1), true};
    c.launch(groups);
    Pool<S> pool{groups.members,
                 groups.offsets,
                 count,
                 sites.count,
                 count,
                 width,
                 true,
                 draw<S>(count * width),
                 blank<S>(sites.count * width),
                 false};
    c.launch(pool);
    pool.features = blank<S>(count * width);
    pool.backward = true;
    c.launch(pool);
    c.record("sparse_tensor points", pool.pooled, sites.count * width, kExact);
    c.record("sparse_tensor points", pool.features, count * width, kExact);
  }

  // Pruning, padded voxels, and the product on the sites that two halves of the rows share.
  void selections(const Sites& given, const std::vector<int64_t>& shape, int64_t width) {
    using namespace sparse_tensor;
    const int64_t rows = given.count;
    std::vector<uint8_t> mask(rows);
    for (uint8_t& kept : mask) kept = c.random.below(3) > 0;
    Selection kept;
    c.launch(Select{given, 3, reinterpret_cast<const bool*>(c.put(mask)), [&](int64_t count) {
                      return kept = {blank_sites(given, 3, count), blank<int64_t>(count)};
                    }});
    c.record_numbers("sparse_tensor selections", c.get(kept.rows, kept.sites.count));

    const Groups voxels = group(given, shape, Order::kIntersection);
    const int64_t count = voxels.sites.count, members = c.get(voxels.offsets, count + 1).back();
    for (const Slots& slots : {Slots{kept.rows, kept.sites.count, nullptr, kept.sites.count, 1},
                               Slots{voxels.members, members, voxels.offsets, count / 2, 3}}) {
      const int64_t size = slots.groups * slots.each * width;
      Gather<S> gather{slots, draw<S>(rows * width), rows, width, blank<S>(size), false};
      c.launch(gather);
      gather.rows = blank<S>(rows * width);
      gather.backward = true;
      c.launch(gather);
      c.record("sparse_tensor selections", gather.gathered, size, kExact);
      c.record("sparse_tensor selections", gather.rows, rows * width, kExact);
    }

    const int64_t size = rows * width;
    Multiply<S> product{{draw<S>(size), draw<S>(size)}, {rows, rows}, nullptr, rows, width, blank<S>(size)};
    c.launch(product);
    c.record("sparse_tensor product", product.out, size, kExact);
    product.out_grad = std::exchange(product.out, nullptr);
    for (S*& grad : product.grads) grad = blank<S>(size);
    c.launch(product);
    for (S* grad : product.grads) c.record("sparse_tensor product", grad, size, kExact);
  }

  template <class T>
  T* draw(int64_t size, double low = -2, double high = 2) {
    std::vector<T> items;
    for (Rounded item : c.random.template values<Rounded>(size, low, high))
      items.push_back(narrow<T>(widen(item)));
    return c.put(items);
  }

  template <class T>
  T* blank(int64_t size) {
    return c.template blank<T>(size);
  }

  Sites blank_sites(const Sites& like, int64_t axes, int64_t count) {
    return {like.is_int64 ? (void*)blank<int64_t>(axes * count) : blank<int32_t>(axes * count), like.is_int64,
            count};
  }

  sparse_tensor::Groups group(const Sites& given, const std::vector<int64_t>& shape,
                              sparse_tensor::Order order) {
    sparse_tensor::Groups found;
    const auto reserve = [&](int64_t groups, int64_t members) {
      return found = {blank_sites(given, shape.size(), groups), blank<int64_t>(given.count),
                      blank<int64_t>(members), blank<int64_t>(groups + 1)};
    };
    c.launch(sparse_tensor::GroupBySite{given, shape, order, true, reserve});
    return found;
  }

  void batch_norm(int64_t rows, int64_t channels, bool batch_statistics) {
    using namespace batch_norm;
    const int64_t size = rows * channels;
    const Moments<S> moments{
        {draw<S>(size), rows, channels}, blank<double>(channels), blank<double>(channels)};
    const Problem<S> p{moments.matrix, moments.mean, moments.variance, 1e-5, draw<Wide<S>>(channels)};
    const Forward<S> forward{p, draw<Wide<S>>(channels), blank<S>(size)};
    const Backward<S> backward{p,
                               batch_statistics,
                               draw<S>(size),
                               blank<S>(size),
                               blank<Wide<S>>(channels),
                               blank<Wide<S>>(channels)};
    c.launch(moments);
    c.launch(forward);
    c.launch(backward);
    c.record("batch_norm out", forward.out, size);
    c.record("batch_norm x_grad", backward.x_grad, size);
    c.record("batch_norm weight_grad", backward.weight_grad, channels);
  }

  auto neighbour_map(const sparse_conv::Geometry& g, const Sites& fine, const Sites& coarse) {
    using namespace sparse_conv;
    if constexpr (std::is_same_v<Machine, Host>) {
      Tiles tiles(g, static_cast<int64_t*>(fine.data), fine.count, static_cast<int64_t*>(coarse.data),
                  coarse.count);
      Pair* pairs = c.put(std::vector<Pair>(tiles.size()));
      int64_t* starts = blank<int64_t>(tiles.starts.size());
      int32_t* order = blank<int32_t>(coarse.count);
      tiles.write(pairs, starts, order);
      const Map map{pairs, starts, order, fine.count, coarse.count, g.taps()};
      map.check(tiles.size());
      list_windows(map, blank<int64_t>(map.size()), blank<int64_t>(coarse.count + 1));
      return map;
    } else {
      const Neighbours found(blank<int32_t>(Neighbours::words(coarse.count, g.taps())), fine.count,
                             coarse.count, g.taps());
      c.launch(FindNeighbours{g, fine, coarse, found});
      return GpuMap{found, g.kernel, {nullptr, 0, 0, 0}, {nullptr, 0}};
    }
  }

  // Voxelises random points that lie within `reach` of the grid's centre, and convolves on their sites.
  void sparse(int64_t points, int64_t in, int64_t out, int64_t groups, Kind kind, double reach = 2.2) {
    using namespace sparse_conv;
    using namespace sparse_tensor;
    const bool same = kind == Kind::kSubmanifold;
    const Geometry g{{1, 10, 20, 40}, {1, 10, same ? 20 : 10, same ? 40 : 14},
                     {3, 3, 3},       {1, same ? 1 : 2, same ? 1 : 3},
                     {1, 1, 1},       {1, 1, 1}};
    const auto axis = [](double size) { return VoxelAxis::of<S>(size, -2, 2); };
    const Cells<S> cells{draw<S>(points * 3, -reach, reach), points, 3, 0, {axis(0.1), axis(0.2), axis(0.4)},
                         blank<int64_t>(4 * points)};
    c.launch(cells);
    const Sites fine = group({cells.cells, true, points}, g.fine, Order::kFirst).sites;
    Sites coarse;
    c.launch(
        OutputSites{g, fine, false, [&](int64_t count) { return coarse = blank_sites(fine, 4, count); }});
    const auto map = neighbour_map(g, fine, same ? fine : coarse);
    using M = std::remove_const_t<decltype(map)>;

    const int64_t rows = kind == Kind::kTransposed ? map.targets : map.sources,
                  weights = 27 * in / groups * out;
    const Problem<S, M> p{map, kind, in, out, groups, draw<S>(rows * in), draw<S>(weights)};
    const int64_t size = p.out_rows() * out;
    const Forward<S, M> forward{p, draw<S>(out), blank<S>(size)};
    const Backward<S, M> backward{p, draw<S>(size), blank<S>(rows * in), blank<S>(weights), blank<S>(out)};
    S* const rectified = blank<S>(size);
    Join<S> join{{{forward.out, p.out_rows(), out, 0}, {rectified, p.out_rows(), out, out}},
                 nullptr,
                 nullptr,
                 blank<S>(2 * size),
                 p.out_rows(),
                 2 * out,
                 false};
    c.launch(forward);
    c.launch(backward);
    c.launch(Rectify<S>{forward.out, forward.out, size, rectified});
    c.launch(join);
    join.backward = true;
    c.launch(join);
    c.record("sparse_conv out", join.joined, 2 * size, exact_);
    c.record("sparse_conv x_grad", backward.x_grad, rows * in, exact_);
    c.record("sparse_conv weight_grad", backward.weight_grad, weights);
    c.record("sparse_conv bias_grad", backward.bias_grad, out);

    const std::vector<Wide<S>> lines(3 * out, 0.75);
    const Forward<S, M> block{p, forward.bias, blank<S>(size), {c.put(lines), true}};
    c.launch(block);
    c.record("sparse_block out", block.out, size, exact_);
  }

  Cases<Machine>& c;
  bool exact_ = false;
};

}  // namespace paddle_ext::testing
