#include "sparse_conv/neighbour_map.h"

#include <algorithm>
#include <numeric>

#include "core/cpu/sort.h"

namespace paddle_ext::sparse_conv {
namespace {

// About how many keys are listed at once, with their repeats.
constexpr int64_t kRoundKeys = 1 << 20;

// The coordinates, times `scale`, that a site reaches along one axis.
struct AxisReach {
  AxisReach(const Geometry& g, int axis, bool is_transposed, int64_t key_scale)
      : taps(g.kernel[axis]),
        stride(g.stride[axis]),
        padding(g.padding[axis]),
        dilation(g.dilation[axis]),
        limit((is_transposed ? g.fine : g.coarse)[axis + 1]),
        scale(key_scale),
        shift(stride & (stride - 1) ? -1 : __builtin_ctzll(stride)),
        transposed(is_transposed) {}

  int64_t collect(int64_t site, int64_t* reached) const {
    int64_t count = 0;
    for (int64_t k = taps - 1; k >= 0; --k) {
      int64_t other = site * stride - padding + k * dilation;
      bool on_lattice = true;
      if (!transposed) {
        const int64_t exact = site + padding - k * dilation;
        other = shift >= 0 ? exact >> shift : exact / stride;
        on_lattice = other * stride == exact;
      }
      reached[count] = uint64_t(other) * scale;
      count += within(other, limit) & on_lattice;  // The next one overwrites a miss.
    }
    return count;
  }

  int64_t taps, stride, padding, dilation, limit, scale;
  int64_t shift;  // log2(stride), or -1 if that is not whole.
  bool transposed;
};

// The keys that sites [begin, end) reach, with repeats.
template <class Index>
Buffer<int64_t> keys_reached(const Geometry& g, const Grid& grid, const Index* indices, int64_t sites,
                             bool transposed, int64_t begin, int64_t end) {
  const AxisReach depth(g, 0, transposed, grid.strides[1]), height(g, 1, transposed, grid.strides[2]),
      width(g, 2, transposed, 1);
  const Buffer<int64_t> found((end - begin) * g.taps());
  const Buffer<int64_t> d(depth.taps), h(height.taps), w(width.taps), run((end - begin) * width.taps + 1);
  int64_t* next = found.data();
  // Sites on one line share their depths and heights, and most of their widths are repeats.
  for (int64_t i = begin; i < end;) {
    const int64_t sample = indices[i], z = indices[sites + i], y = indices[2 * sites + i];
    int64_t widths = 0, last = -1;
    do {
      for (int64_t j = 0, n = width.collect(indices[3 * sites + i], w.data()); j < n; ++j) {
        run[widths] = w[j];
        widths += w[j] != last;
        last = w[j];
      }
    } while (++i < end && indices[2 * sites + i] == y && indices[sites + i] == z && indices[i] == sample);
    const int64_t depths = depth.collect(z, d.data()), heights = height.collect(y, h.data());
    for (int64_t a = 0; a < depths; ++a) {
      for (int64_t b = 0; b < heights; ++b, next += widths) {
        const int64_t line = sample * grid.strides[0] + d[a] + h[b];
        for (int64_t c = 0; c < widths; ++c) next[c] = line + run[c];
      }
    }
  }
  return Buffer<int64_t>::copy_of(found.data(), next - found.data());
}

// Returns how many keys are left.
int64_t sort_and_drop_repeats(Buffer<int64_t>& keys, int64_t largest) {
  radix_sort(keys, largest, [](int64_t key) { return key; });
  int64_t distinct = 0, last = -1;
  int64_t* key = keys.data();
  for (int64_t i = 0, size = keys.size(); i < size; ++i) {
    const int64_t current = key[i];
    key[distinct] = current;
    distinct += current != last;
    last = current;
  }
  return distinct;
}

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
static void reach(const Reach& args, const Index* indices) {
  const Geometry& g = args.geometry;
  const int64_t sites = args.sites.count;
  const bool transposed = args.transposed;
  Grid(transposed ? g.coarse : g.fine).keys(indices, sites);  // Checks the sites.
  const Grid grid(transposed ? g.fine : g.coarse);
  const int64_t grain = greater(1, 2 * kTaskElements / g.taps());
  int64_t keys_per_site = 1;
  for (int axis = 0; axis < 3; ++axis)
    keys_per_site *=
        transposed ? g.kernel[axis]
                   : lesser(g.kernel[axis], ceil_div(g.kernel[axis] * g.dilation[axis], g.stride[axis]));
  // In rounds, each of which adds to the distinct keys so far. Rounds grow with those, so the time is linear.
  Buffer<int64_t> keys;
  int64_t count = 0;
  for (int64_t first = 0; first < sites;) {
    const int64_t taken = lesser(sites - first, ceil_div(greater(kRoundKeys, count), keys_per_site));
    std::vector<Buffer<int64_t>> pieces(ceil_div(taken, grain));
    parallel_blocks(taken, grain, [&](int64_t begin, int64_t end) {
      pieces[begin / grain] = keys_reached(g, grid, indices, sites, transposed, first + begin, first + end);
    });
    std::vector<int64_t> starts{count};
    for (const auto& piece : pieces) starts.push_back(starts.back() + piece.size());
    Buffer<int64_t> joined(starts.back());
    std::copy_n(keys.data(), count, joined.data());
    parallel_for(pieces.size(), [&](int64_t i) {
      std::copy_n(pieces[i].data(), pieces[i].size(), joined.data() + starts[i]);
    });
    pieces.clear();
    keys = std::move(joined);
    count = sort_and_drop_repeats(keys, grid.cells - 1);
    first += taken;
  }
  require(count <= kMaxItems, "there may be at most ", kMaxItems, " output sites, got ", count);
  grid.coordinates(keys.data(), count, static_cast<Index*>(args.reserve(count).data));
}

template <class Index>
Tiles::Tiles(const Geometry& g, const Index* fine, int64_t fine_sites, const Index* coarse,
             int64_t coarse_sites)
    : geometry(g),
      grid(g.padded_fine()),
      taps(g.taps()),
      sources(grid.keys(fine, fine_sites), grid.cells),
      windows(window_keys(g, coarse, coarse_sites)),
      starts(ceil_div(coarse_sites, kTile) * taps + 1),
      kept(ceil_div(coarse_sites, kTile)) {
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
  parallel_blocks(windows.size(), kTaskElements, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) order[i] = windows.row(i);
  });
}

void Map::check(int64_t count) const {
  constexpr const char* kDamaged = "the neighbour map does not fit the input's sites";
  require(starts[0] == 0 && size() == count && std::is_sorted(starts, starts + lists() + 1), kDamaged);
  const auto listed = Buffer<char>::zeros(targets);
  parallel_blocks(tiles(), 16, [&](int64_t begin, int64_t end) {
    for (int64_t tile = begin; tile < end; ++tile) {
      const uint32_t source_limit = lesser(sources, kMaxItems), slot_limit = slots(tile),
                     target_limit = lesser(targets, kMaxItems);
      // An entry out of range sets the sign bit, in itself or in its distance to the last that is allowed.
      const auto signs = [](int32_t entry, uint32_t limit) { return entry | (limit - 1 - entry); };
      uint32_t all = 0;
      for (const Pair *pair = pairs + starts[tile * taps], *stop = pairs + starts[(tile + 1) * taps];
           pair < stop; ++pair) {
        all |= signs(pair->source, source_limit) | signs(pair->slot, slot_limit);
      }
      for (int64_t slot = 0; slot < slot_limit; ++slot)
        all |= signs(order[tile * kTile + slot], target_limit);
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

template <>
void paddle_ext::run(const sparse_conv::Reach& args) {
  args.sites.typed([&](const auto* indices) { sparse_conv::reach(args, indices); });
}
