// The sparse kernels on seeded inputs, stored as S. The inputs are first rounded to Rounded.
#pragma once

#include "batch_norm/batch_norm.h"
#include "cases.h"
#include "sparse_conv/sparse_conv.h"
#include "sparse_tensor/sparse_tensor.h"

namespace paddle_ext::testing {

template <class S, class Rounded = S>
class SparseCases {
 public:
  explicit SparseCases(Cases<Host>& cases) : c(cases) {}

  // `variant` is 0, 1 or 2.
  void all(int variant) {
    const int64_t widths[] = {1, 33, 75}, groups[] = {3, 6, 3};
    const auto kind = sparse_conv::Kind(variant);
    batch_norm(1 + 1500 * variant, widths[variant], variant != 1);
    for (int64_t points : {0, 1, 900}) sparse(points, widths[variant], widths[2 - variant], 1, kind);
    sparse(9000, 6, variant ? 6 : 9, groups[variant], kind);
  }

 private:
  template <class T>
  T* draw(int64_t size, double low = -2, double high = 2) {
    std::vector<T> items;
    for (Rounded item : c.random.values<Rounded>(size, low, high)) items.push_back(narrow<T>(widen(item)));
    return c.put(items);
  }

  void batch_norm(int64_t rows, int64_t channels, bool batch_statistics) {
    using namespace batch_norm;
    const int64_t size = rows * channels;
    const Moments<S> moments{
        {draw<S>(size), rows, channels}, c.blank<double>(channels), c.blank<double>(channels)};
    const Problem<S> p{moments.matrix, moments.mean, moments.variance, 1e-5, draw<Wide<S>>(channels)};
    const Forward<S> forward{p, draw<Wide<S>>(channels), c.blank<S>(size)};
    const Backward<S> backward{p,
                               batch_statistics,
                               draw<S>(size),
                               c.blank<S>(size),
                               c.blank<Wide<S>>(channels),
                               c.blank<Wide<S>>(channels)};
    run(moments);
    run(forward);
    run(backward);
    c.record("batch_norm out", forward.out, size);
    c.record("batch_norm x_grad", backward.x_grad, size);
    c.record("batch_norm weight_grad", backward.weight_grad, channels);
  }

  // Voxelises random points, and convolves on their sites.
  void sparse(int64_t points, int64_t in, int64_t out, int64_t groups, sparse_conv::Kind kind) {
    using namespace sparse_conv;
    using namespace sparse_tensor;
    const bool same = kind == Kind::kSubmanifold;
    const Geometry g{{1, 10, 20, 40}, {1, 10, same ? 20 : 10, same ? 40 : 14},
                     {3, 3, 3},       {1, same ? 1 : 2, same ? 1 : 3},
                     {1, 1, 1},       {1, 1, 1}};
    const Cells<S> cells{
        draw<S>(points * 3, -2.2, 2.2),         points, 3, 0, {0.1, 0.2, 0.4}, {-2, -2, -2}, {2, 2, 2},
        c.put(std::vector<int64_t>(4 * points))};
    run(cells);
    const Grid grid(g.fine);
    const Groups found(grid.keys(cells.cells, points, true), grid.cells, false);
    std::vector<int64_t> group_of(points), members(found.grouped_rows), offsets(found.count + 1);
    found.write(group_of.data(), members.data(), offsets.data());
    std::vector<int32_t> fine(4 * found.count);
    for (size_t i = 0; i < fine.size(); ++i)
      fine[i] = cells.cells[i / found.count * points + members[offsets[i % found.count]]];

    const Reached reached(g, fine.data(), found.count, false);
    std::vector<int32_t> coarse(4 * reached.count);
    Grid(g.coarse).coordinates(reached.keys.data(), reached.count, coarse.data());
    if (same) coarse = fine;
    Tiles tiles(g, fine.data(), found.count, coarse.data(), coarse.size() / 4);
    std::vector<Pair> pairs(tiles.size());
    std::vector<int64_t> starts(tiles.starts.size()), window_rows(tiles.size()),
        window_offsets(coarse.size() / 4 + 1);
    std::vector<int32_t> order(coarse.size() / 4);
    tiles.write(pairs.data(), starts.data(), order.data());
    const Map map{pairs.data(), starts.data(), order.data(), found.count, int64_t(order.size()), 27};
    map.check(pairs.size());
    list_windows(map, window_rows.data(), window_offsets.data());

    const int64_t rows = kind == Kind::kTransposed ? map.targets : map.sources,
                  weights = 27 * in / groups * out;
    const Problem<S> p{map, kind, in, out, groups, draw<S>(rows * in), draw<S>(weights)};
    const int64_t size = p.out_rows() * out;
    const Forward<S> forward{p, draw<S>(out), c.blank<S>(size)};
    const Backward<S> backward{p, draw<S>(size), c.blank<S>(rows * in), c.blank<S>(weights), c.blank<S>(out)};
    S* const rectified = c.blank<S>(size);
    Join<S> join{{{forward.out, p.out_rows(), out, 0}, {rectified, p.out_rows(), out, out}},
                 nullptr,
                 nullptr,
                 c.blank<S>(2 * size),
                 p.out_rows(),
                 2 * out,
                 false};
    run(forward);
    run(backward);
    run(Rectify<S>{forward.out, forward.out, size, rectified});
    run(join);
    join.backward = true;
    run(join);
    c.record("sparse_conv out", join.joined, 2 * size);
    c.record("sparse_conv x_grad", backward.x_grad, rows * in);
    c.record("sparse_conv weight_grad", backward.weight_grad, weights);
    c.record("sparse_conv bias_grad", backward.bias_grad, out);
  }

  Cases<Host>& c;
};

}  // namespace paddle_ext::testing
