#include "sparse_tensor/groups.h"

#include <algorithm>
#include <numeric>

#include "core/cpu/grid.h"

namespace paddle_ext::sparse_tensor {
namespace {

// The runs of equal keys among the sorted rows. Each is a group.
class Runs {
 public:
  // Keys equal to `outside` join no group.
  Runs(Buffer<int64_t> keys, int64_t outside, bool sort_sites);

  void drop_single_rows();

  void write(int64_t* group_of, int64_t* members, int64_t* offsets) const;

  // Whether group g is simply row g.
  bool rows_in_order() const { return !sorted_.reordered(); }

  int64_t count, grouped_rows;

 private:
  int64_t run_of(int64_t group) const { return run_of_group_.size() ? run_of_group_[group] : group; }

  SortedKeys sorted_;
  Buffer<int32_t> run_starts_, run_of_group_;
};

Runs::Runs(Buffer<int64_t> keys, int64_t outside, bool sort_sites) : sorted_(std::move(keys), outside) {
  const int64_t* key = sorted_.keys.data();
  grouped_rows = std::lower_bound(key, key + sorted_.size(), outside) - key;
  count = grouped_rows;
  if (rows_in_order()) return;

  run_starts_ = Buffer<int32_t>(grouped_rows + 1);
  count = 0;
  for (int64_t i = 0; i < grouped_rows; ++i) {
    run_starts_[count] = i;
    count += i == 0 || key[i] != key[i - 1];
  }
  run_starts_[count] = grouped_rows;
  if (sort_sites) return;

  // Put each run at its first row, then close the gaps.
  run_of_group_ = Buffer<int32_t>(sorted_.size());
  int32_t *const begin = run_of_group_.data(), *const end = begin + sorted_.size();
  std::fill(begin, end, -1);
  for (int64_t run = 0; run < count; ++run) begin[sorted_.rows[run_starts_[run]]] = run;
  std::fill(std::remove(begin, end, -1), end, -1);
}

void Runs::drop_single_rows() {
  const int64_t before = rows_in_order() ? 0 : count;
  Buffer<int32_t> kept(before);
  count = grouped_rows = 0;
  for (int64_t group = 0; group < before; ++group) {
    const int64_t run = run_of(group), length = run_starts_[run + 1] - run_starts_[run];
    if (length == 1) continue;
    kept[count++] = run;
    grouped_rows += length;
  }
  run_of_group_ = std::move(kept);
}

void Runs::write(int64_t* group_of, int64_t* members, int64_t* offsets) const {
  if (grouped_rows < sorted_.size()) std::fill_n(group_of, sorted_.size(), -1);
  offsets[0] = 0;
  if (rows_in_order()) {
    return parallel_blocks(count, kTaskElements / 2, [=](int64_t begin, int64_t end) {
      for (int64_t* array : {group_of, members}) std::iota(array + begin, array + end, begin);
      std::iota(offsets + begin + 1, offsets + end + 1, begin + 1);
    });
  }
  int64_t next = 0;
  for (int64_t group = 0; group < count; ++group) {
    for (int64_t i = run_starts_[run_of(group)]; i < run_starts_[run_of(group) + 1]; ++i) {
      const int64_t row = sorted_.rows[i];
      members[next++] = row;
      group_of[row] = group;
    }
    offsets[group + 1] = next;
  }
}

template <class Index>
void group(const GroupBySite& args, const Index* given) {
  const Grid grid(args.shape);
  const int64_t rows = args.given.count;
  Buffer<int64_t> keys = grid.keys(given, rows, args.drop_outside);
  const int64_t* middle = keys.data() + rows / 2;
  const bool identical_halves =
      args.order >= Order::kUnion && rows % 2 == 0 && std::equal(middle, middle + rows / 2, keys.data());
  const bool keeps_order = args.order == Order::kFirst || identical_halves;
  Runs runs(std::move(keys), grid.cells, !keeps_order);
  if (args.order == Order::kIntersection) runs.drop_single_rows();
  const Groups out = args.reserve(runs.count, runs.grouped_rows);
  runs.write(out.group_of, out.members, out.offsets);
  parallel_blocks(runs.count, kTaskElements / 2, [&](int64_t begin, int64_t end) {
    for (size_t axis = 0; axis < args.shape.size(); ++axis) {
      const Index* from = given + axis * rows;
      Index* to = static_cast<Index*>(out.sites.data) + axis * runs.count;
      if (runs.rows_in_order()) {
        std::copy(from + begin, from + end, to + begin);
      } else {
        std::transform(out.offsets + begin, out.offsets + end, to + begin,
                       [=](int64_t first) { return from[out.members[first]]; });
      }
    }
  });
}

}  // namespace
}  // namespace paddle_ext::sparse_tensor

template <>
void paddle_ext::run(const sparse_tensor::GroupBySite& args) {
  args.given.typed([&](const auto* given) { sparse_tensor::group(args, given); });
}

// A counting sort.
template <>
void paddle_ext::run(const sparse_tensor::GroupBySample& args) {
  const auto sample = [&](int64_t row) {
    return within(args.sites.get(0, row), args.batch) ? args.sites.get(0, row) : args.batch;
  };
  for (int64_t point = 0; args.of_points && point < args.sites.count; ++point) {
    const int64_t row = args.sites.get(0, point);
    if (row < -1 || row >= args.batch) sparse_tensor::fail_row(point, row, args.batch);
  }
  std::fill_n(args.offsets, args.batch + 1, 0);
  for (int64_t row = 0; row < args.sites.count; ++row) ++args.offsets[sample(row)];
  std::partial_sum(args.offsets, args.offsets + args.batch + 1, args.offsets);
  for (int64_t row = args.sites.count; row-- > 0;) args.members[--args.offsets[sample(row)]] = row;
  if (!args.of_points || args.batch == 0) return;
  std::fill(args.members + args.offsets[args.batch], args.members + args.sites.count, -1);
  args.offsets[args.batch] = args.sites.count;
}

template <>
void paddle_ext::run(const sparse_tensor::Select& args) {
  const auto* keep = reinterpret_cast<const uint8_t*>(args.keep);  // A stored bool may hold any byte.
  const int64_t rows = args.given.count;
  const sparse_tensor::Selection out = args.reserve(rows - std::count(keep, keep + rows, 0));
  // The next row overwrites one that is dropped, which saves a branch.
  for (int64_t row = 0, next = 0; next < out.sites.count; next += keep[row++] != 0) out.rows[next] = row;
  parallel_for(args.axes, [&](int64_t axis) {
    for (int64_t i = 0; i < out.sites.count; ++i) out.sites.set(axis, i, args.given.get(axis, out.rows[i]));
  });
}
