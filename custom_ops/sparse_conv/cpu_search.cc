// Finds neighbours without hashing. Adding a tap's offset keeps keys in order, so each line of the kernel needs
// only one cursor, which moves forward through the sorted sources as the targets go by.
#include <algorithm>

#include "core/kernel.h"
#include "sparse_conv/neighbour_map.h"

namespace paddle_ext::PADDLE_EXT_TARGET {

using sparse_conv::kTile;
using sparse_conv::Pair;

// Each step of a cursor waits on its last, so several advance together.
constexpr int kCursors = 9;

void kernel(Target, const sparse_conv::Search& args) {
  const sparse_conv::Geometry& g = args.geometry;
  // A line is the taps that meet consecutive keys.
  const int64_t line_taps = g.dilation[2] == 1 ? g.kernel[2] : 1, taps = g.taps();
  std::vector<int64_t> lines;
  for (int64_t tap = 0; tap < taps; tap += line_taps) {
    lines.push_back(tap / (g.kernel[1] * g.kernel[2]) * g.dilation[0] * args.grid.strides[1] +
                    tap / g.kernel[2] % g.kernel[1] * g.dilation[1] * args.grid.strides[2] + tap % g.kernel[2] * g.dilation[2]);
  }
  const int64_t sources = args.sources.size();
  const Buffer<int64_t> guarded(sources + kSearchWindow);
  std::fill_n(std::copy_n(args.sources.keys.data(), sources, guarded.data()), kSearchWindow, INT64_MAX);

  parallel_blocks(args.tiles.pairs.size(), 4, [&, keys = guarded.data()](int64_t first_tile, int64_t last_tile) {
    const Buffer<Pair> found(kTile * taps + 1);
    for (int64_t tile = first_tile; tile < last_tile; ++tile) {
      const int64_t* windows = &args.tiles.windows.keys[tile * kTile];
      const int64_t slots = lesser(kTile, args.tiles.windows.size() - tile * kTile);
      int64_t* lengths = &args.tiles.starts[tile * taps + 1];
      Pair* next = found.data();
      for (size_t first = 0; first < lines.size(); first += kCursors) {
        const int64_t count = lesser(kCursors, lines.size() - first), *offsets = &lines[first];
        int32_t places[kCursors][kTile], cursors[kCursors];
        for (int c = 0; c < count; ++c) cursors[c] = std::lower_bound(keys, keys + sources, windows[0] + offsets[c]) - keys;
        for (int64_t slot = 0; slot < slots; ++slot) {
          for (int c = 0; c < count; ++c) {
            int32_t place = cursors[c], step;
            do {
              place += step = count_below(keys + place, windows[slot] + offsets[c]);
            } while (step == kSearchWindow);
            places[c][slot] = cursors[c] = place;
          }
        }
        for (int c = 0; c < count; ++c) {
          for (int64_t offset = offsets[c], end = offset + line_taps; offset < end; ++offset) {
            const Pair* const start = next;
            for (int32_t slot = 0; slot < slots; ++slot) {
              const int32_t place = places[c][slot];
              const bool hit = keys[place] == windows[slot] + offset;
              *next = {place, slot};
              next += hit, places[c][slot] = place + hit;
            }
            *lengths++ = next - start;
          }
        }
      }
      for (Pair* pair = found.data(); args.sources.reordered() && pair < next; ++pair) {
        pair->source = args.sources.rows[pair->source];
      }
      args.tiles.pairs[tile] = Buffer<Pair>::copy_of(found.data(), next - found.data());
    }
  });
}

}  // namespace paddle_ext::PADDLE_EXT_TARGET

PADDLE_EXT_EXPORT(sparse_conv::Search);
