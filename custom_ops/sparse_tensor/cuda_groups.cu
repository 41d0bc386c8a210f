// Sorts the rows by key. A run of equal keys is a group, and one scan numbers the groups and places their
// rows.
#include "core/cpu/grid.h"
#include "core/cuda/kernel.cuh"
#include "sparse_tensor/groups.h"

namespace paddle_ext::sparse_tensor {
namespace {

constexpr uint64_t kUnset = ~uint64_t{0};

// All that the host waits for. It follows the tallies in memory, so that the scan fills `total`.
struct Summary {
  int64_t total;
  uint64_t first_outside, halves_differ;
};

// A tally holds a number of groups in its upper half, and one of rows in its lower.
PADDLE_EXT_ANYWHERE int64_t groups_in(int64_t tally) { return tally >> 32; }
PADDLE_EXT_ANYWHERE int64_t rows_in(int64_t tally) { return uint32_t(tally); }

// Sites outside the grid get the key `cells`, and so come last.
PADDLE_EXT_KERNEL list_keys(Sites given, Extents grid, bool compares_halves, uint64_t* keys, uint32_t* rows,
                            Summary* summary) {
  const int64_t row = cuda::item(), half = given.count / 2;
  if (row >= given.count) return;
  const uint64_t key = grid.key_of(given, row);
  keys[row] = key == Extents::kOutside ? grid.cells : key;
  rows[row] = row;
  if (key == Extents::kOutside && summary->first_outside > uint64_t(row))
    cuda::lower_to(&summary->first_outside, row);
  if (compares_halves && row < half && key != grid.key_of(given, row + half)) summary->halves_differ = true;
}

struct Runs {
  // Most runs are one row long, so each looks at the next key before it searches.
  __device__ int64_t start(int64_t i) const {
    if (i == 0 || keys[i - 1] != keys[i]) return i;
    return i - cuda::last_where(i + 1, [&](int64_t back) { return keys[i - back] == keys[i]; });
  }
  __device__ int64_t length_from(int64_t i) const {
    if (i + 1 == count || keys[i + 1] != keys[i]) return 1;
    return 1 + cuda::last_where(count - i, [&](int64_t ahead) { return keys[i + ahead] == keys[i]; });
  }

  __device__ bool is_grouped(int64_t i) const {
    const bool shared = (i > 0 && keys[i - 1] == keys[i]) || (i + 1 < count && keys[i + 1] == keys[i]);
    return keys[i] != outside && (shared || !drops_single_rows);
  }

  // The tallies are in the order that the groups will have.
  __device__ int64_t& tally(int64_t i) const {
    const bool by_row =
        order == Order::kFirst || (order == Order::kUnion && summary->halves_differ == kUnset);
    return tallies[by_row ? rows[i] : i];
  }

  const uint64_t* keys;
  const uint32_t* rows;
  int64_t count;
  uint64_t outside;
  Order order;
  bool drops_single_rows;
  int64_t* tallies;
  const Summary* summary;
};

PADDLE_EXT_KERNEL tally_runs(Runs runs) {
  const int64_t i = cuda::item();
  if (i >= runs.count) return;
  const bool leads = runs.is_grouped(i) && (i == 0 || runs.keys[i - 1] != runs.keys[i]);
  runs.tally(i) = leads ? int64_t{1} << 32 | runs.length_from(i) : 0;
}

PADDLE_EXT_KERNEL write_groups(Runs runs, Sites given, int axes, Groups out) {
  const int64_t i = cuda::item();
  if (i >= runs.count) return;
  if (i == 0) out.offsets[out.sites.count] = rows_in(runs.summary->total);
  const int64_t row = runs.rows[i];
  if (!runs.is_grouped(i)) {
    out.group_of[row] = -1;
    return;
  }
  const int64_t start = runs.start(i), before = runs.tally(start), group = groups_in(before);
  out.group_of[row] = group;
  out.members[rows_in(before) + i - start] = row;
  if (i != start) return;
  out.offsets[group] = rows_in(before);
  for (int axis = 0; axis < axes; ++axis) out.sites.set(axis, group, given.get(axis, row));
}

[[noreturn]] void fail_at(const GroupBySite& args, int64_t row, const cuda::Stream& stream) {
  for (int64_t axis = 0;; ++axis) {
    const int64_t coordinate = args.given.typed([&](const auto* indices) -> int64_t {
      return cuda::download(indices + axis * args.given.count + row, 1, stream)[0];
    });
    if (!within(coordinate, args.shape.at(axis))) fail_outside(axis, row, coordinate, args.shape);
  }
}

PADDLE_EXT_KERNEL list_samples(GroupBySample args, uint32_t* samples, uint32_t* rows, uint64_t* first_bad) {
  const int64_t row = cuda::item();
  if (row >= args.sites.count) return;
  if (first_bad && (args.sites.get(0, row) < -1 || args.sites.get(0, row) >= args.batch))
    cuda::lower_to(first_bad, row);
  samples[row] = within(args.sites.get(0, row), args.batch) ? args.sites.get(0, row) : args.batch;
  rows[row] = row;
}

PADDLE_EXT_KERNEL write_samples(GroupBySample args, const uint32_t* samples, const uint32_t* rows) {
  const int64_t i = cuda::item();
  const bool pads = args.of_points && args.batch > 0;
  if (i < args.sites.count) args.members[i] = pads && samples[i] == args.batch ? -1 : int64_t{rows[i]};
  if (i > args.batch) return;
  const int64_t start =
      cuda::last_where(args.sites.count + 1, [&](int64_t end) { return samples[end - 1] < i; });
  args.offsets[i] = pads && i == args.batch ? args.sites.count : start;
}

// One more than there are rows, for the scan to leave the total in.
PADDLE_EXT_KERNEL mark_kept(const uint8_t* keep, int64_t count, int64_t* places) {
  const int64_t row = cuda::item();
  if (row <= count) places[row] = row < count && keep[row];
}

PADDLE_EXT_KERNEL write_kept(Sites given, int axes, const int64_t* places, Selection out) {
  const int64_t row = cuda::item();
  if (row >= given.count || places[row + 1] == places[row]) return;
  out.rows[places[row]] = row;
  for (int axis = 0; axis < axes; ++axis) out.sites.set(axis, places[row], given.get(axis, row));
}

}  // namespace

// It waits once, to learn how many groups there are.
void launch_kernels(const GroupBySite& args, const cuda::Stream& stream) {
  const int64_t count = args.given.count;
  Grid{args.shape};  // Throws if it is too large.
  require(count < kMaxItems, "on a GPU there may be at most ", kMaxItems - 1, " sites, got ", count);
  if (count == 0) return cuda::fill(args.reserve(0, 0).offsets, 0, sizeof(int64_t), stream);
  const Extents grid(args.shape);
  const Order of_two_lists = count % 2 ? Order::kSorted : Order::kUnion;
  const Order order = args.order >= Order::kUnion ? of_two_lists : args.order;
  const cuda::Array<uint64_t> keys(2 * count, stream);
  const cuda::Array<uint32_t> rows(2 * count, stream);
  const cuda::Array<int64_t> tallies(count + sizeof(Summary) / sizeof(int64_t), stream);
  Summary* const summary = reinterpret_cast<Summary*>(tallies.data + count);
  const Runs runs{keys.data + count,
                  rows.data + count,
                  count,
                  grid.cells,
                  order,
                  args.order == Order::kIntersection,
                  tallies.data,
                  summary};

  cuda::fill(summary, 0xff, sizeof(Summary), stream);
  cuda::launch_items(list_keys, count, stream, args.given, grid, order == Order::kUnion, keys.data, rows.data,
                     summary);
  cuda::sort_pairs(keys.data, keys.data + count, rows.data, rows.data + count, count,
                   bit_width(grid.cells | 1), stream);
  cuda::launch_items(tally_runs, count, stream, runs);
  cuda::exclusive_sum(tallies.data, count + 1, stream);
  const Summary found = cuda::download(summary, 1, stream)[0];
  if (found.first_outside != kUnset && !args.drop_outside) fail_at(args, found.first_outside, stream);
  cuda::launch_items(write_groups, count, stream, runs, args.given, grid.axes,
                     args.reserve(groups_in(found.total), rows_in(found.total)));
}

// For points it waits once, to learn whether their rows are good.
void launch_kernels(const GroupBySample& args, const cuda::Stream& stream) {
  const int64_t count = args.sites.count;
  if (count == 0) return cuda::fill(args.offsets, 0, (args.batch + 1) * sizeof(int64_t), stream);
  const cuda::Array<uint32_t> samples(2 * count, stream), rows(2 * count, stream);
  const cuda::Array<uint64_t> first_bad(args.of_points, stream);
  if (args.of_points) cuda::fill(first_bad.data, 0xff, sizeof(uint64_t), stream);
  cuda::launch_items(list_samples, count, stream, args, samples.data, rows.data, first_bad.data);
  cuda::sort_pairs(samples.data, samples.data + count, rows.data, rows.data + count, count,
                   bit_width(args.batch | 1), stream);
  cuda::launch_items(write_samples, greater(count, args.batch + 1), stream, args, samples.data + count,
                     rows.data + count);
  const uint64_t point = args.of_points ? cuda::download(first_bad.data, 1, stream)[0] : kUnset;
  if (point == kUnset) return;
  args.sites.typed(
      [&](const auto* given) { fail_row(point, cuda::download(given + point, 1, stream)[0], args.batch); });
}

// It waits once, to learn how many rows are kept.
void launch_kernels(const Select& args, const cuda::Stream& stream) {
  const int64_t count = args.given.count;
  const cuda::Array<int64_t> places(count + 1, stream);
  cuda::launch_items(mark_kept, count + 1, stream, reinterpret_cast<const uint8_t*>(args.keep), count,
                     places.data);
  cuda::exclusive_sum(places.data, count + 1, stream);
  const Selection out = args.reserve(cuda::download(places.data + count, 1, stream)[0]);
  cuda::launch_items(write_kept, count, stream, args.given, int(args.axes), places.data, out);
}

}  // namespace paddle_ext::sparse_tensor

PADDLE_EXT_EXPORT_CUDA(sparse_tensor::GroupBySite);
PADDLE_EXT_EXPORT_CUDA(sparse_tensor::GroupBySample);
PADDLE_EXT_EXPORT_CUDA(sparse_tensor::Select);
