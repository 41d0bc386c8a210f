// Finds neighbours without hashing. Adding a tap's offset keeps keys in order, so each line of the kernel
// needs only one cursor, which moves forward through the sorted sources as the targets go by.
#include <algorithm>
#include <atomic>

#include "core/cpu/kernel.h"
#include "sparse_conv/neighbour_map.h"

namespace paddle_ext::PADDLE_EXT_TARGET {
namespace {

using sparse_conv::kTile;
using sparse_conv::Pair;

// Each step of a cursor waits on its last, so several advance together.
constexpr int kCursors = 3;

// For each line, lists the targets that have a source on it, each with the place of its first.
void find_lines(const int64_t* keys, int64_t sources, const int64_t* windows, int32_t slots,
                const int64_t* lines, int64_t line_taps, Pair (&found)[kCursors][kTile],
                int64_t (&counts)[kCursors]) {
  int64_t place[kCursors], count[kCursors] = {};
  PADDLE_EXT_UNROLL
  for (int c = 0; c < kCursors; ++c)
    place[c] = std::lower_bound(keys, keys + sources, windows[0] + lines[c]) - keys;
  for (int32_t slot = 0; slot < slots; ++slot) {
    PADDLE_EXT_UNROLL
    for (int c = 0; c < kCursors; ++c) {
      const int64_t first = windows[slot] + lines[c];
      while (keys[place[c] + kSearchWindow - 1] < first) place[c] += kSearchWindow;
      place[c] += count_below(keys + place[c], first);
      found[c][count[c]] = {int32_t(place[c]), slot};
      count[c] += keys[place[c]] < first + line_taps;
    }
  }
  PADDLE_EXT_UNROLL
  for (int c = 0; c < kCursors; ++c) counts[c] = count[c];
}

// Appends the pairs of the tap at `offset`, and moves each candidate on to the next tap.
Pair* take_tap(const int64_t* keys, const int64_t* windows, int64_t offset, Pair* candidates, int64_t count,
               Pair* next) {
  for (Pair* candidate = candidates; candidate < candidates + count; ++candidate) {
    const Pair pair = *candidate;
    const bool hit = keys[pair.source] == windows[pair.slot] + offset;
    *next = pair;
    next += hit;  // The next pair overwrites a miss, which saves a branch.
    *candidate = {pair.source + hit, pair.slot};
  }
  return next;
}

}  // namespace

void kernel(Target, const sparse_conv::Search& args) {
  sparse_conv::Tiles& tiles = args.tiles;
  const sparse_conv::Geometry& g = tiles.geometry;
  // A line is the taps that meet consecutive keys.
  const int64_t line_taps = g.dilation[2] == 1 ? g.kernel[2] : 1, taps = g.taps(),
                line_count = taps / line_taps;
  std::vector<int64_t> lines;
  for (int64_t tap = 0; tap < taps; tap += line_taps) {
    lines.push_back(tap / (g.kernel[1] * g.kernel[2]) * g.dilation[0] * tiles.grid.strides[1] +
                    tap / g.kernel[2] % g.kernel[1] * g.dilation[1] * tiles.grid.strides[2] +
                    tap % g.kernel[2] * g.dilation[2]);
  }
  lines.resize(round_up(line_count, kCursors));
  const int64_t sources = tiles.sources.size();
  const Buffer<int64_t> guarded(sources + kSearchWindow);
  std::fill_n(std::copy_n(tiles.sources.keys.data(), sources, guarded.data()), kSearchWindow, INT64_MAX);

  std::atomic<int64_t> counted{0};
  parallel_blocks(tiles.kept.size(), 4, [&, keys = guarded.data()](int64_t begin, int64_t end) {
    const Buffer<Pair> found(kTile * taps + 1);
    for (int64_t tile = begin; tile < end; ++tile) {
      if (args.pairs && tiles.kept[tile].size() > 0) continue;
      const int64_t* windows = &tiles.windows.keys[tile * kTile];
      const int64_t slots = lesser(kTile, tiles.windows.size() - tile * kTile);
      int64_t* lengths = &tiles.starts[tile * taps + 1];
      Pair* next = found.data();
      for (int64_t first = 0; first < line_count; first += kCursors) {
        Pair candidates[kCursors][kTile];
        int64_t counts[kCursors];
        find_lines(keys, sources, windows, slots, &lines[first], line_taps, candidates, counts);
        for (int c = 0; c < lesser(kCursors, line_count - first); ++c) {
          for (int64_t tap = 0; tap < line_taps; ++tap) {
            Pair* const start = next;
            next = take_tap(keys, windows, lines[first + c] + tap, candidates[c], counts[c], start);
            if (!args.pairs) *lengths++ = next - start;
          }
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

}  // namespace paddle_ext::PADDLE_EXT_TARGET

PADDLE_EXT_EXPORT(sparse_conv::Search);
