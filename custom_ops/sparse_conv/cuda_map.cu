// Finds neighbours through a hash table of the sources, and sorts the targets by the taps that they have.
#include <algorithm>
#include <numeric>

#include "core/cuda/kernel.cuh"
#include "sparse_conv/gpu_map.h"

namespace paddle_ext::sparse_conv {
namespace {

using cuda::kFewThreads;
using cuda::kWarp;

constexpr uint64_t kNoKey = Extents::kOutside;

// The window of a site, on the other grid.
struct Window {
  Window(const Geometry& g, bool sites_are_coarse)
      : own(sites_are_coarse ? g.coarse : g.fine),
        other(sites_are_coarse ? g.fine : g.coarse),
        from_coarse(sites_are_coarse) {
    std::copy_n(g.kernel.data(), 3, kernel);
    std::copy_n(g.stride.data(), 3, stride);
    std::copy_n(g.padding.data(), 3, padding);
    std::copy_n(g.dilation.data(), 3, dilation);
  }

  // Calls visit(tap, key) for every tap, with the cell that the site meets there, or kNoKey.
  template <class Visit>
  __device__ void each(const Sites& sites, int64_t row, const Visit& visit) const {
    const uint64_t sample = own.key_of(sites, row) == kNoKey ? kNoKey : sites.get(0, row);
    const int64_t z = sites.get(1, row), y = sites.get(2, row), x = sites.get(3, row);
    for (int i = 0, tap = 0; i < kernel[0]; ++i) {
      const uint64_t plane = extend(sample, 0, z, i);
      for (int j = 0; j < kernel[1]; ++j) {
        const uint64_t line = extend(plane, 1, y, j);
        for (int k = 0; k < kernel[2]; ++k) visit(tap++, extend(line, 2, x, k));
      }
    }
  }

  // Appends one axis to a key.
  __device__ uint64_t extend(uint64_t key, int axis, int64_t at, int64_t k) const {
    const int64_t shift = k * dilation[axis] - padding[axis], size = other.sizes[axis + 1];
    if (key == kNoKey || (!from_coarse && at < shift)) return kNoKey;
    const int64_t met = from_coarse ? at * stride[axis] + shift : cuda::quotient(at - shift, stride[axis]);
    const bool on_lattice = from_coarse || met * stride[axis] + shift == at;
    return on_lattice && within(met, size) ? key * size + met : kNoKey;
  }

  int64_t most_reached() const {
    int64_t most = 1;
    for (int axis = 0; axis < 3; ++axis) {
      const int period = from_coarse ? 1 : stride[axis] / std::gcd(stride[axis], dilation[axis]);
      most *= lesser(ceil_div(kernel[axis], period), other.sizes[axis + 1]);
    }
    return most;
  }

  Extents own, other;
  bool from_coarse;
  int kernel[3], stride[3], padding[3], dilation[3];
};

// Unused places, and one more at the end, hold the first key past the grid.
PADDLE_EXT_KERNEL_OF(kFewThreads, 1)
list_reached(Window window, Sites sites, uint64_t* keys, int64_t places) {
  const int64_t row = cuda::item<kFewThreads>();
  if (row == sites.count) keys[places] = window.other.cells;
  if (row >= sites.count) return;
  int64_t place = row;
  window.each(sites, row, [&](int, uint64_t key) {
    if (key == kNoKey) return;
    keys[place] = key;
    place += sites.count;
  });
  for (; place < places; place += sites.count) keys[place] = window.other.cells;
}

PADDLE_EXT_KERNEL write_sites(const uint64_t* keys, Extents grid, Sites sites) {
  const int64_t row = cuda::item();
  if (row >= sites.count) return;
  int64_t key = keys[row];
  PADDLE_EXT_DEVICE_UNROLL
  for (int axis = 3; axis >= 0; --axis) {
    const int64_t rest = cuda::quotient(key, grid.sizes[axis]);
    sites.set(axis, row, key - rest * grid.sizes[axis]);
    key = rest;
  }
}

// From keys to rows. Where a key lands depends on timing; what find() returns does not.
struct HashTable {
  // Four cells in a row share a memory sector, and move on together.
  __device__ uint64_t first(uint64_t key) const {
    return (key / 4 * 0x9e3779b97f4a7c15 >> (64 - bits)) ^ key % 4;
  }
  __device__ uint64_t next(uint64_t place) const { return (place + 5) & ((uint64_t{1} << bits) - 1); }

  __device__ void insert(uint64_t key, uint32_t row) const {
    for (uint64_t place = first(key);; place = next(place)) {
      const uint64_t held = cuda::compare_and_swap(keys + place, kNoKey, key);
      if (held == kNoKey || held == key) return cuda::lower_to(rows + place, row);
    }
  }

  __device__ int32_t find(uint64_t key) const {
    for (uint64_t place = first(key);; place = next(place)) {
      const uint64_t held = keys[place];
      if (held == kNoKey) return -1;
      if (held == key) return rows[place];
    }
  }

  uint64_t* keys;
  uint32_t* rows;
  int bits;
};

// What targets are sorted by, so that a run of them lacks the same taps. The taps furthest from the centre,
// which are the rarest, count most; neighbours differ in one tap (a Gray code); and full windows, the slow
// ones, come first.
struct Ranking {
  static constexpr int kBits = 24;
  // Targets are sorted within runs of this many, so that the rows being gathered stay in the L2 cache.
  static constexpr int64_t kRun = 1 << 17;

  Ranking(const std::vector<int64_t>& kernel, uint32_t* memory, int64_t targets)
      : ranks(memory), rows(memory + targets) {
    const auto distance = [&](int tap) {
      const auto off = [&](int64_t k, int axis) { return std::abs(2 * k + 1 - kernel[axis]); };
      const int64_t z = tap / kernel[2] / kernel[1], y = tap / kernel[2] % kernel[1], x = tap % kernel[2];
      return z < kernel[0] ? 3 * off(z, 0) + 2 * off(y, 1) + 2 * off(x, 2) : -1;
    };
    std::iota(taps, taps + 32, 0);
    std::stable_sort(taps, taps + 32, [&](int a, int b) { return distance(a) > distance(b); });
  }

  __device__ void enter(const Neighbours& map, int64_t row, uint32_t mask) const {
    uint32_t rank = 0;
    PADDLE_EXT_DEVICE_UNROLL
    for (int i = 0; i < kBits; ++i) rank = rank << 1 | ((rank ^ mask >> taps[i]) & 1);
    map.masks[row] = mask;
    rows[row] = row;
    ranks[row] = uint32_t(row / kRun) << kBits | (rank ^ ((1u << kBits) - 1));
  }

  uint32_t *ranks, *rows;
  uint8_t taps[32];
};

// Launches `kernel`, which enters each target's mask, and then orders the targets.
template <class Kernel, class... Arguments>
void rank_targets(Kernel kernel, const Neighbours& map, const std::vector<int64_t>& kernel_size,
                  const cuda::Stream& stream, const Arguments&... arguments) {
  const cuda::Array<uint32_t> memory(3 * map.targets, stream);
  const Ranking ranking(kernel_size, memory.data, map.targets);
  cuda::launch_items<kFewThreads>(kernel, map.targets, stream, map, ranking, arguments...);
  const int bits = lesser(32, Ranking::kBits + bit_width((map.targets - 1) / Ranking::kRun));
  cuda::sort_pairs(ranking.ranks, memory.data + 2 * map.targets, ranking.rows, map.order, map.targets, bits,
                   stream);
}

PADDLE_EXT_KERNEL_OF(kFewThreads, 1) insert_sources(HashTable table, Extents grid, Sites sources) {
  const int64_t row = cuda::item<kFewThreads>();
  const uint64_t key = row < sources.count ? grid.key_of(sources, row) : kNoKey;
  if (key != kNoKey) table.insert(key, row);
}

PADDLE_EXT_KERNEL_OF(kFewThreads, 1)
find_sources(Neighbours map, Ranking ranking, HashTable table, Window window, Sites targets) {
  const int64_t row = cuda::item<kFewThreads>();
  if (row >= map.targets) return;
  uint32_t mask = 0;
  window.each(targets, row, [&](int tap, uint64_t key) {
    const int32_t source = key == kNoKey ? -1 : table.find(key);
    map.rows[tap * map.targets + row] = source;
    mask |= uint32_t{source >= 0} << tap % 32;
  });
  ranking.enter(map, row, mask);
}

// Under one tap, no two targets have the same source.
PADDLE_EXT_KERNEL swap_sides(Neighbours map, Neighbours reversed) {
  const int64_t row = cuda::item();
  PADDLE_EXT_DEVICE_UNROLL_BY_4
  for (int tap = 0; row < map.targets && tap < map.taps; ++tap) {
    const int32_t source = map.rows[tap * map.targets + row];
    if (within(source, map.sources)) reversed.rows[tap * map.sources + source] = row;
  }
}

PADDLE_EXT_KERNEL_OF(kFewThreads, 1) read_masks(Neighbours map, Ranking ranking) {
  const int64_t row = cuda::item<kFewThreads>();
  if (row >= map.targets) return;
  uint32_t mask = 0;
  for (int tap = 0; tap < map.taps; ++tap)
    mask |= uint32_t{map.rows[tap * map.targets + row] >= 0} << tap % 32;
  ranking.enter(map, row, mask);
}

// A warp takes a piece of one tap's targets, and counts its pairs or writes them. A last, empty tap ends the
// lists.
constexpr int kPieceRounds = 8;

template <bool kCounting>
PADDLE_EXT_KERNEL_OF(kFewThreads, 1)
list_pieces(Neighbours map, PairLists lists, int64_t pieces, int64_t* places) {
  const int64_t warp = cuda::item<kFewThreads>() / kWarp, lane = threadIdx.x % kWarp;
  if (warp > map.taps * pieces) return;
  const int64_t tap = cuda::quotient(warp, pieces),
                first = (warp - tap * pieces) * kPieceRounds * kWarp + lane;
  int64_t place = kCounting ? 0 : places[warp];
  if (!kCounting && first == 0) lists.starts[tap] = place;
  int32_t sources[kPieceRounds];
  PADDLE_EXT_DEVICE_UNROLL
  for (int i = 0; i < kPieceRounds; ++i) {
    const int64_t target = first + i * kWarp;
    sources[i] = tap < map.taps && target < map.targets ? map.rows[tap * map.targets + target] : -1;
  }
  PADDLE_EXT_DEVICE_UNROLL
  for (int i = 0; i < kPieceRounds; ++i) {
    const uint32_t found = cuda::ballot(sources[i] >= 0), earlier = found & ((1u << lane) - 1);
    if (!kCounting && sources[i] >= 0)
      lists.pairs[place + cuda::count_ones(earlier)] = {sources[i], int32_t(first + i * kWarp)};
    place += cuda::count_ones(found);
  }
  if (kCounting && lane == 0) places[warp] = place;
}

PADDLE_EXT_KERNEL write_windows(ListWindows args) {
  const int64_t item = cuda::item(), taps = args.map.taps, target = cuda::quotient(item, taps);
  if (item <= args.map.targets) args.offsets[item] = item * taps;
  if (target < args.map.targets)
    args.rows[item] = args.map.rows[(item - target * taps) * args.map.targets + target];
}

}  // namespace

// It waits once, to learn how many sites there are.
void launch_kernels(const OutputSites& args, const cuda::Stream& stream) {
  const Window window(args.geometry, args.transposed);
  const int64_t places = window.most_reached() * args.sites.count;
  require(places < kMaxItems, "on a GPU, ", args.sites.count, " sites may reach at most ", kMaxItems - 1,
          " cells with their repeats, got ", places);
  if (places == 0) return void(args.reserve(0));
  const cuda::Array<uint64_t> keys(places + 1, stream);
  const cuda::Array<int64_t> distinct(1, stream);
  cuda::launch_items<kFewThreads>(list_reached, args.sites.count + 1, stream, window, args.sites, keys.data,
                                  places);
  cuda::sort_distinct(keys.data, places + 1, bit_width(window.other.cells), distinct.data, stream);
  const Sites reached = args.reserve(cuda::download(distinct.data, 1, stream)[0] - 1);
  cuda::launch_items(write_sites, reached.count, stream, keys.data, window.other, reached);
}

void launch_kernels(const FindNeighbours& args, const cuda::Stream& stream) {
  if (args.out.targets == 0) return;
  const Window window(args.geometry, /*sites_are_coarse=*/true);
  const int bits = bit_width(3 * args.fine.count + 4);
  const int64_t places = int64_t{1} << bits;
  const cuda::Array<uint64_t> memory(places + places / 2, stream);
  const HashTable table{memory.data, reinterpret_cast<uint32_t*>(memory.data + places), bits};
  cuda::fill(memory.data, 0xff, (places + places / 2) * sizeof(uint64_t), stream);
  cuda::launch_items<kFewThreads>(insert_sources, args.fine.count, stream, table, window.other, args.fine);
  rank_targets(find_sources, args.out, args.geometry.kernel, stream, table, window, args.coarse);
}

void launch_kernels(const Complete& args, const cuda::Stream& stream) {
  const Neighbours &map = args.map, &reversed = args.map.reversed;
  if (reversed.rows) {
    cuda::fill(reversed.rows, 0xff, map.taps * map.sources * sizeof(int32_t), stream);
    cuda::launch_items(swap_sides, map.targets, stream, map, reversed);
    rank_targets(read_masks, reversed, args.map.kernel, stream);
  }
  if (args.map.lists.starts) {
    const int64_t pieces = map.targets / (kPieceRounds * kWarp) + 1, warps = map.taps * pieces + 1;
    const cuda::Array<int64_t> places(warps, stream);
    cuda::launch_items<kFewThreads>(list_pieces<true>, warps * kWarp, stream, map, args.map.lists, pieces,
                                    places.data);
    cuda::exclusive_sum(places.data, warps, stream);
    cuda::launch_items<kFewThreads>(list_pieces<false>, warps * kWarp, stream, map, args.map.lists, pieces,
                                    places.data);
  }
}

void launch_kernels(const ListWindows& args, const cuda::Stream& stream) {
  cuda::launch_items(write_windows, args.map.targets * args.map.taps + 1, stream, args);
}

}  // namespace paddle_ext::sparse_conv

PADDLE_EXT_EXPORT_CUDA(sparse_conv::OutputSites);
PADDLE_EXT_EXPORT_CUDA(sparse_conv::FindNeighbours);
PADDLE_EXT_EXPORT_CUDA(sparse_conv::Complete);
PADDLE_EXT_EXPORT_CUDA(sparse_conv::ListWindows);
