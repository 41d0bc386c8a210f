// Sites are found through a hash table, and each group of points is pooled by one thread.
#include <algorithm>

#include "core/cpu/kernel.h"
#include "sparse_tensor/points.h"

namespace paddle_ext::PADDLE_EXT_TARGET {
namespace {

// From keys to rows, by linear probing. It is at most a quarter full, since most searches are for absent
// keys.
class RowsByKey {
 public:
  RowsByKey(const Sites& sites, const Extents& grid)
      : bits_(bit_width(4 * sites.count | 4)), keys_(sites.count), slots_(int64_t{1} << bits_) {
    std::fill_n(slots_.data(), slots_.size(), -1);
    for (int64_t row = 0; row < sites.count; ++row) keys_[row] = grid.key_of(sites, row);
    for (int64_t row = 0; row < sites.count; ++row) slots_[slot_of(keys_[row])] = row;
  }

  int64_t operator()(uint64_t key) const { return slots_[slot_of(key)]; }

 private:
  // The key's own slot, or else an empty one. Four cells in a row start in one cache line.
  uint64_t slot_of(uint64_t key) const {
    uint64_t slot = (key / 4 * 0x9e3779b97f4a7c15 >> (64 - bits_)) ^ key % 4;
    while (slots_[slot] >= 0 && keys_[slots_[slot]] != key) slot = (slot + 5) & (slots_.size() - 1);
    return slot;
  }

  const int bits_;
  const Buffer<uint64_t> keys_;
  const Buffer<int32_t> slots_;
};

template <class Search>
void search(const Search args, int64_t grain) {
  const RowsByKey row_of(args.sites, args.grid);
  parallel_blocks(args.points, grain, [&](int64_t begin, int64_t end) {
    for (int64_t point = begin; point < end; ++point) args.write(point, row_of);
  });
}

constexpr int64_t kStrip = 64;  // Columns that are summed at once.

template <class S>
void pool_group(const sparse_tensor::Pool<S>& args, int64_t group, int64_t first, int64_t count) {
  double sums[kStrip];
  std::fill_n(sums, count, 0.0);
  const double divisor = args.each_row(group, [&](int64_t row) {
    const S* from = args.features + row * args.width + first;
    for (int64_t i = 0; i < count; ++i) sums[i] += widen(from[i]);
  });
  S* to = args.pooled + group * args.width + first;
  for (int64_t i = 0; i < count; ++i) to[i] = narrow<S>(Wide<S>(sums[i] / divisor));
}

template <class S>
void spread_group(const sparse_tensor::Pool<S>& args, int64_t group, int64_t first, int64_t count) {
  const Wide<S> divisor = args.each_row(group, [](int64_t) {});
  const S* from = args.pooled + group * args.width + first;
  S shares[kStrip];
  for (int64_t i = 0; i < count; ++i) shares[i] = narrow<S>(widen(from[i]) / divisor);
  args.each_row(group,
                [&](int64_t row) { std::copy_n(shares, count, args.features + row * args.width + first); });
}

}  // namespace

void kernel(Target, const sparse_tensor::FindRows& args) { search(args, 4096); }

template <class T>
void kernel(Target, const sparse_tensor::FindCorners<T>& args) {
  search(args, 1024);
}

template <class S>
void kernel(Target, const sparse_tensor::Pool<S>& given) {
  if (given.backward) parallel_zero(given.features, given.points * given.width);
  parallel_blocks(given.groups, rows_per_task(4 * given.width), [args = given](int64_t begin, int64_t end) {
    for (int64_t group = begin; group < end; ++group) {
      for (int64_t first = 0; first < args.width; first += kStrip)
        (args.backward ? spread_group<S> : pool_group<S>)(args, group, first,
                                                          lesser(kStrip, args.width - first));
    }
  });
}

}  // namespace paddle_ext::PADDLE_EXT_TARGET

PADDLE_EXT_EXPORT(sparse_tensor::FindRows);
PADDLE_EXT_EXPORT_FLOATS(sparse_tensor::FindCorners);
PADDLE_EXT_EXPORT_ALL_FLOATS(sparse_tensor::Pool);
