// Runs every CPU kernel on ragged sizes and prints a digest of each result. Usage: digests ISA THREADS
#include <algorithm>
#include <cstdio>
#include <map>

#include "batch_norm/batch_norm.h"
#include "cases.h"
#include "sparse_conv/sparse_conv.h"
#include "sparse_tensor/sparse_tensor.h"

namespace paddle_ext::testing {
namespace {

template <class T>
class CpuOnly {
 public:
  explicit CpuOnly(Cases<Host>& cases) : c(cases) {}

  void tables(int64_t dim, int variant) {
    using namespace embedding_bag;
    constexpr int64_t kRows = 900;
    const Upstream<T> upstream = c.embedding_bag<T>(kRows, dim, 1500, 50, variant, true);
    const RowsOutput<T> rows{c.put(std::vector<int64_t>(kRows)), c.blank<T>(kRows * dim)};
    run(RowsBackward<T>{
        upstream,
        [](void* given, const int64_t*, RowsOutput<T>* out) { *out = *static_cast<RowsOutput<T>*>(given); },
        const_cast<RowsOutput<T>*>(&rows)});
    T* state = c.draw<T>(kRows * (variant == 1 ? dim : 1), 0, 1);
    run(FusedUpdate<T>{upstream, Optimizer(variant), 0.1, &state});
    run(Renorm<T>{upstream.problem, 1.5, 1 + variant * variant / 2.0});
    c.record("embedding_bag rows", rows.values, kRows * dim);
    c.record("embedding_bag updated", upstream.problem.tables->data, kRows * dim);
    quantized<8>(upstream.problem.bags, kRows, dim);
    quantized<4>(upstream.problem.bags, kRows, dim);
  }

  template <int kBits>
  void quantized(const embedding_bag::Bags& bags, int64_t rows, int64_t dim) {
    using namespace embedding_bag;
    std::vector<Codes<kBits>> bytes(rows * quantized_row_bytes(dim, kBits));
    for (auto& code : bytes) code.byte = 48 + c.random.below(16);  // Any four make a modest float.
    const Table<Codes<kBits>> table{c.put(bytes), rows, dim, 0};
    const Forward<Codes<kBits>> forward{
        {bags, &table, nullptr, dim}, c.blank<float>(bags.batch * dim), nullptr};
    run(forward);
    c.record("quantized out", forward.out, bags.batch * dim);
  }

  void batch_norm(int64_t rows, int64_t channels, bool batch_statistics) {
    using namespace batch_norm;
    const int64_t size = rows * channels;
    const Moments<T> moments{
        {c.draw<T>(size), rows, channels}, c.blank<double>(channels), c.blank<double>(channels)};
    const Problem<T> p{moments.matrix, moments.mean, moments.variance, 1e-5, c.draw<T>(channels)};
    const Forward<T> forward{p, c.draw<T>(channels), c.blank<T>(size)};
    const Backward<T> backward{
        p, batch_statistics, c.draw<T>(size), c.blank<T>(size), c.blank<T>(channels), c.blank<T>(channels)};
    run(moments), run(forward), run(backward);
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
    const Cells<T> cells{
        c.draw<T>(points * 3, -2.2, 2.2),       points, 3, 0, {0.1, 0.2, 0.4}, {-2, -2, -2}, {2, 2, 2},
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
    const Tiles tiles(g, fine.data(), found.count, coarse.data(), coarse.size() / 4);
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
    const Problem<T> p{map, kind, in, out, groups, c.draw<T>(rows * in), c.draw<T>(weights)};
    const int64_t size = p.out_rows() * out;
    const Forward<T> forward{p, c.draw<T>(out), c.blank<T>(size)};
    const Backward<T> backward{p, c.draw<T>(size), c.blank<T>(rows * in), c.blank<T>(weights),
                               c.blank<T>(out)};
    T* const rectified = c.blank<T>(size);
    Join<T> join{{{forward.out, p.out_rows(), out, 0}, {rectified, p.out_rows(), out, out}},
                 nullptr,
                 nullptr,
                 c.blank<T>(2 * size),
                 p.out_rows(),
                 2 * out,
                 false};
    run(forward), run(backward), run(Rectify<T>{forward.out, forward.out, size, rectified}), run(join);
    join.backward = true;
    run(join);
    c.record("sparse_conv out", join.joined, 2 * size);
    c.record("sparse_conv x_grad", backward.x_grad, rows * in);
    c.record("sparse_conv weight_grad", backward.weight_grad, weights);
    c.record("sparse_conv bias_grad", backward.bias_grad, out);
  }

  void all() {
    for (int i = 0; i < 3; ++i) {
      const int64_t widths[] = {1, 33, 75};
      tables(widths[i], i);
      batch_norm(1 + 1500 * i, widths[i], i != 1);
      for (int64_t points : {0, 1, 900}) sparse(points, widths[i], widths[2 - i], 1, sparse_conv::Kind(i));
      sparse(9000, 6, i ? 6 : 9, i ? 6 / i : 3, sparse_conv::Kind(i));
    }
  }

 private:
  Cases<Host>& c;
};

}  // namespace
}  // namespace paddle_ext::testing

int main(int count, char** arguments) {
  using namespace paddle_ext;
  if (count != 3 || !select_isa(arguments[1])) return std::puts("that instruction set is not available"), 2;
  set_num_threads(std::stoi(arguments[2]));
  testing::Cases<testing::Host> cases;
  cases.all_ragged();
  testing::CpuOnly<float>(cases).all();
  testing::CpuOnly<double>(cases).all();
  std::map<std::string, uint64_t> digests;
  for (const testing::Result& result : cases.results) {
    uint64_t& digest = digests[result.name];
    for (double value : result.values) {
      digest = (digest ^ digest >> 29 ^ (value == value ? bit_cast<uint64_t>(value) : 1)) *
               0x100000001b3;  // NaNs are all alike.
    }
  }
  for (const auto& [name, digest] : digests)
    std::printf("%016llx %s\n", static_cast<unsigned long long>(digest), name.c_str());
}
