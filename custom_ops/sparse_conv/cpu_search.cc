// Finds neighbours without hashing. Adding a tap's offset keeps keys in order, so a vector of targets meets a
// short run of the sorted sources. Counting the sources below each key that it wants gives that key's place,
// and shows whether it is there.
#include <algorithm>
#include <atomic>

#include "core/cpu/kernel.h"
#include "sparse_conv/neighbour_map.h"

namespace paddle_ext::PADDLE_EXT_TARGET {
namespace {

using sparse_conv::kTile;
using sparse_conv::Pair;

// A line is up to this many taps that meet consecutive keys.
constexpr int kLineTaps = 3;

struct Line {
  int64_t offset, taps;
};

std::vector<Line> lines_of(const sparse_conv::Geometry& g, const Grid& grid) {
  std::vector<Line> lines;
  for (int64_t tap = 0; tap < g.taps(); tap += lines.back().taps) {
    const int64_t z = tap / (g.kernel[1] * g.kernel[2]), y = tap / g.kernel[2] % g.kernel[1],
                  x = tap % g.kernel[2];
    lines.push_back(
        {z * g.dilation[0] * grid.strides[1] + y * g.dilation[1] * grid.strides[2] + x * g.dilation[2],
         g.dilation[2] == 1 ? lesser(kLineTaps, g.kernel[2] - x) : 1});
  }
  return lines;
}

// places[i] = how many keys are below wanted[i] + offset. The searches take each step together, so that none
// waits on its last.
template <int kCount, class Key>
void find_places(const Key* keys, int64_t begin, int64_t end, const Key* wanted, int64_t stride, Key offset,
                 int64_t* places) {
  std::fill_n(places, kCount, begin);
  for (int64_t size = end - begin + 1; size > 1; size -= size / 2) {
    PADDLE_EXT_UNROLL
    for (int i = 0; i < kCount; ++i)
      places[i] += size / 2 & -int64_t(keys[places[i] + size / 2 - 1] < wanted[i * stride] + offset);
  }
}

// below[t][slot] = how many keys are below windows[slot] + offset + t.
template <class Key>
void count_below(const Key* keys, int64_t sources, const Key* windows, int64_t slots, Key offset,
                 int32_t (&below)[kLineTaps + 1][kTile]) {
  constexpr int kStep = kLanes<Key>, kVectors = kTile / kStep;
  int64_t ends[2], places[kVectors + 1];
  find_places<2>(keys, 0, sources, windows, kTile - 1, offset, ends);
  find_places<kVectors>(keys, ends[0], ends[1], windows, kStep, offset, places);
  places[kVectors] = ends[1];
  for (int64_t slot = 0; slot < slots; slot += kStep) {
    const Vec<Key> wanted = load_pack<kStep>(windows + slot, Full{}) + offset;
    const int64_t begin = places[slot / kStep], end = places[slot / kStep + 1] + kLineTaps;
    Vec<Key> counts[kLineTaps + 1];
    for (Vec<Key>& count : counts) count = splat<Key>(begin);
    for (int64_t next = begin; next < end; next += kStep - 1) {
      // A binary search in each lane. The table's last key stops it.
      const Vec<Key> table =
          pad(load_pack<kStep>(keys + next, Full{}), kStep - 1, std::numeric_limits<Key>::max());
      Vec<Key> place{};
      PADDLE_EXT_UNROLL
      for (Key step = kStep / 2; step > 0; step /= 2)
        place = look_up(table, place + (step - 1)) < wanted ? place + step : place;
      PADDLE_EXT_UNROLL
      for (int t = 0; t <= kLineTaps; ++t) {
        counts[t] += place;
        place = look_up(table, place) == wanted + t ? place + 1 : place;
      }
    }
    PADDLE_EXT_UNROLL
    for (int t = 0; t <= kLineTaps; ++t)
      store_pack(&below[t][slot], __builtin_convertvector(counts[t], Pack<int32_t, kStep>), Full{});
  }
}

// Appends a pair for each slot where the count rises.
Pair* list_pairs(const int32_t* before, const int32_t* after, int32_t slots, Pair* next) {
  constexpr int kStep = kLanes<int32_t>;
  Vec<int32_t> numbers = lane_numbers<int32_t>();
  for (int32_t slot = 0; slot < slots; slot += kStep, numbers += kStep) {
    const Vec<int32_t> sources = load_pack<kStep>(before + slot, Full{});
    const Vec<int32_t> found = (sources < load_pack<kStep>(after + slot, Full{})) & (numbers < slots);
    next += store_pairs_where(reinterpret_cast<int32_t*>(next), sources, numbers, found);
  }
  return next;
}

template <class Key>
void search(const sparse_conv::Search& args) {
  sparse_conv::Tiles& tiles = args.tiles;
  const std::vector<Line> lines = lines_of(tiles.geometry, tiles.grid);
  const int64_t sources = tiles.sources.size(), taps = tiles.taps;
  const Buffer<Key> guarded(sources + kLineTaps + kLanes<Key>);
  parallel_blocks(sources, kTaskElements / 2, [&](int64_t begin, int64_t end) {
    std::copy(&tiles.sources.keys[begin], &tiles.sources.keys[end], &guarded[begin]);
  });
  std::fill_n(&guarded[sources], kLineTaps + kLanes<Key>, std::numeric_limits<Key>::max());

  std::atomic<int64_t> counted{0};
  parallel_blocks(tiles.kept.size(), 4, [&, keys = guarded.data()](int64_t begin, int64_t end) {
    const Buffer<Pair> found(kTile * taps + kLanes<int32_t>);
    int32_t below[kLineTaps + 1][kTile] = {};
    for (int64_t tile = begin; tile < end; ++tile) {
      if (args.pairs && tiles.kept[tile].size() > 0) continue;
      const int64_t slots = lesser(kTile, tiles.targets().size() - tile * kTile);
      Key windows[kTile];
      for (int64_t slot = 0; slot < slots; ++slot) windows[slot] = tiles.window(tile * kTile + slot);
      std::fill(windows + slots, windows + kTile, windows[slots - 1]);
      int64_t* lengths = &tiles.starts[tile * taps + 1];
      Pair* next = found.data();
      for (const Line& line : lines) {
        count_below<Key>(keys, sources, windows, slots, line.offset, below);
        for (int64_t tap = 0; tap < line.taps; ++tap) {
          Pair* const start = next;
          next = list_pairs(below[tap], below[tap + 1], slots, start);
          if (!args.pairs) *lengths++ = next - start;
        }
      }
      for (Pair* pair = found.data(); tiles.sources.reordered() && pair < next; ++pair) {
        pair->source = tiles.sources.rows[pair->source];
      }
      if (args.pairs) {
        std::copy(found.data(), next, args.pairs + tiles.starts[tile * taps]);
      } else if ((counted += next - found.data()) <= tiles.kMostKept) {
        tiles.kept[tile] = Buffer<Pair>::copy_of(found.data(), next - found.data());
      }
    }
  });
}

}  // namespace

void kernel(Target, const sparse_conv::Search& args) {
  const int64_t largest = greater(args.tiles.grid.cells, args.tiles.sources.size());
  if (largest < INT32_MAX - kLineTaps) return search<int32_t>(args);
  search<int64_t>(args);
}

void kernel(Target, const sparse_conv::CheckPairs& args) {
  // An entry out of range sets the sign bit, in itself or in its distance to the last that is allowed.
  const auto last = Vec<uint32_t>(splat(bit_cast<int64_t>(args.last)));
  const auto* words = reinterpret_cast<const uint32_t*>(args.pairs);
  Vec<uint32_t> signs{};
  for_vectors<uint32_t>(2 * args.count, [&](int64_t at, auto n) PADDLE_EXT_LAMBDA {
    const Vec<uint32_t> entries = load_pack<kLanes<uint32_t>>(words + at, n);
    signs |= entries | (last - entries);
  });
  for (int lane = 0; lane < kLanes<uint32_t>; ++lane) args.signs |= signs[lane];
}

}  // namespace paddle_ext::PADDLE_EXT_TARGET

PADDLE_EXT_EXPORT(sparse_conv::Search);
PADDLE_EXT_EXPORT(sparse_conv::CheckPairs);
