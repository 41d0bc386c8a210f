#include "sparse_conv/neighbour_map.h"

#include <algorithm>
#include <numeric>

namespace paddle_ext::sparse_conv {
namespace {

// The key, on the padded fine grid, at which each coarse site's window begins.
template <class Index>
SortedKeys window_keys(const Geometry& g, const Index* coarse, int64_t sites) {
  const Grid padded = g.padded_fine();
  Grid lattice(g.coarse);
  lattice.strides = padded.strides;
  for (int axis = 1; axis < 4; ++axis) lattice.strides[axis] *= g.coarse[axis] > 1 ? g.stride[axis - 1] : 1;
  return SortedKeys(lattice.keys(coarse, sites), padded.cells);
}

}  // namespace

void Geometry::check() const {
  require(fine.size() == 4 && coarse.size() == 4 && fine[0] == coarse[0], "the grids ", fine, " and ", coarse,
          " must be [batch, depth, height, width] with one batch size");
  const auto check_axes = [](const char* name, const std::vector<int64_t>& values, int64_t least,
                             int64_t most) {
    require(values.size() == 3 &&
                std::all_of(values.begin(), values.end(), [=](int64_t v) { return v >= least && v <= most; }),
            name, " must be three numbers in [", least, ", ", most, "], got ", values);
  };
  check_axes("kernel_size", kernel, 1, kMaxTaps);
  check_axes("stride", stride, 1, kMaxItems);
  check_axes("padding", padding, 0, kMaxItems);
  check_axes("dilation", dilation, 1, kMaxItems);
  require(taps() <= kMaxTaps, "kernel_size ", kernel, " has more than ", kMaxTaps, " taps");
  // Each throws if its grid is too large.
  Grid{coarse};
  padded_fine();
}

Grid Geometry::padded_fine() const {
  std::vector<int64_t> before{0}, padded{fine[0]};
  for (int axis = 0; axis < 3; ++axis) {
    const __int128 reach =
        __int128(coarse[axis + 1] - 1) * stride[axis] + (kernel[axis] - 1) * dilation[axis] + 1;
    const __int128 size = std::max(reach, __int128(fine[axis + 1]) + padding[axis]);
    require(size <= kMaxCells + kMaxCells / 2, "shape ", fine, " is too large for stride ", stride);
    before.push_back(padding[axis]);
    padded.push_back(size);
  }
  return Grid(fine, before, padded);
}

template <class Index>
Tiles::Tiles(const Geometry& g, const Index* fine, int64_t fine_sites, const Index* coarse,
             int64_t coarse_sites)
    : geometry(g),
      grid(g.padded_fine()),
      taps(g.taps()),
      sources(grid.keys(fine, fine_sites), grid.cells),
      starts(ceil_div(coarse_sites, kTile) * taps + 1),
      kept(ceil_div(coarse_sites, kTile)) {
  const bool same_sites = fine == coarse && fine_sites == coarse_sites && g.fine == g.coarse;
  if (!same_sites || g.stride != std::vector<int64_t>(3, 1)) windows = window_keys(g, coarse, coarse_sites);
  starts[0] = 0;
  run(Search{*this, nullptr});
  std::partial_sum(starts.data(), starts.data() + starts.size(), starts.data());
}

template Tiles::Tiles(const Geometry&, const int32_t*, int64_t, const int32_t*, int64_t);
template Tiles::Tiles(const Geometry&, const int64_t*, int64_t, const int64_t*, int64_t);

void Tiles::write(Pair* all_pairs, int64_t* all_starts, int32_t* order) {
  std::copy_n(starts.data(), starts.size(), all_starts);
  parallel_blocks(kept.size(), 16, [&](int64_t begin, int64_t end) {
    for (int64_t t = begin; t < end; ++t)
      std::copy_n(kept[t].data(), kept[t].size(), all_pairs + starts[t * taps]);
  });
  if (size() > kMostKept) run(Search{*this, all_pairs});
  parallel_blocks(targets().size(), kTaskElements, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) order[i] = targets().row(i);
  });
}

void Map::check(int64_t count) const {
  constexpr const char* kDamaged = "the neighbour map does not fit the input's sites";
  require(starts[0] == 0 && size() == count && std::is_sorted(starts, starts + lists() + 1), kDamaged);
  const auto listed = Buffer<char>::zeros(targets);
  parallel_blocks(tiles(), 16, [&](int64_t begin, int64_t end) {
    for (int64_t tile = begin; tile < end; ++tile) {
      const int64_t first = starts[tile * taps], length = starts[(tile + 1) * taps] - first;
      const uint32_t slot_limit = slots(tile), last_target = lesser(targets, kMaxItems) - 1;
      uint32_t all = 0;
      run(CheckPairs{
          pairs + first, length, {int32_t(lesser(sources, kMaxItems) - 1), int32_t(slot_limit - 1)}, all});
      for (int64_t slot = 0; slot < slot_limit; ++slot) {
        const uint32_t target = order[tile * kTile + slot];
        all |= target | (last_target - target);
      }
      require(all >> 31 == 0, kDamaged);
      for (int64_t slot = 0; slot < slot_limit; ++slot) listed[order[tile * kTile + slot]] = true;
    }
  });
  require(!memchr(listed.data(), false, targets), kDamaged);
}

Reversed::Reversed(const Map& forward)
    : map{nullptr, nullptr, nullptr, forward.targets, forward.sources, forward.taps},
      pairs_(forward.size()),
      starts_(map.lists() + 1),
      order_(map.targets) {
  // A counting sort by source tile. Taps never share a list, so each is a task, with its own run of counters.
  const int64_t tiles = map.tiles(), taps = map.taps;
  const auto next = Buffer<int64_t>::zeros(tiles * taps);
  const auto for_each_pair = [&](const auto& visit) {
    parallel_for(taps, [&](int64_t tap) {
      int64_t* counters = next.data() + tap * tiles;
      for (int64_t tile = 0; tile < forward.tiles(); ++tile) {
        const Pair *pair = forward.pairs + forward.starts[tile * taps + tap],
                   *end = forward.pairs + forward.starts[tile * taps + tap + 1];
        for (; pair < end; ++pair)
          visit(counters[uint32_t(pair->source) / kTile], *pair, forward.order + tile * kTile);
      }
    });
  };
  for_each_pair([](int64_t& count, Pair, const int32_t*) { ++count; });
  starts_[0] = 0;
  for (int64_t tile = 0, list = 0; tile < tiles; ++tile) {
    for (int64_t tap = 0; tap < taps; ++tap, ++list) {
      int64_t& counter = next[tap * tiles + tile];
      starts_[list + 1] = starts_[list] + counter;
      counter = starts_[list];
    }
  }
  for_each_pair([to = pairs_.data()](int64_t& at, Pair pair, const int32_t* targets) {
    to[at++] = {targets[pair.slot], int32_t(uint32_t(pair.source) % kTile)};
  });
  std::iota(order_.data(), order_.data() + map.targets, 0);
  map.pairs = pairs_.data();
  map.starts = starts_.data();
  map.order = order_.data();
}

void list_windows(const Map& map, int64_t* rows, int64_t* offsets) {
  offsets[map.targets] = map.size();
  parallel_for(map.tiles(), [&](int64_t tile) {
    const int64_t begin = map.starts[tile * map.taps], end = map.starts[(tile + 1) * map.taps];
    int64_t next[kTile + 1] = {begin};
    for (int64_t i = begin; i < end; ++i) ++next[map.pairs[i].slot + 1];
    std::partial_sum(next, next + kTile, next);
    std::copy_n(next, map.slots(tile), offsets + tile * kTile);
    for (int64_t i = begin; i < end; ++i) rows[next[map.pairs[i].slot]++] = map.pairs[i].source;
  });
}

}  // namespace paddle_ext::sparse_conv
