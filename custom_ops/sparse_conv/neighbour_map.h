// The neighbour map: which input row meets which output row, and where in a convolution's kernel.
//
// A site is a grid cell that holds a point. A tap is one position of the kernel. A pair is two sites that
// meet under a tap: its source is read, and its target is summed into.
#pragma once

#include <functional>
#include <optional>

#include "core/cpu/grid.h"
#include "core/cpu/isa.h"

namespace paddle_ext::sparse_conv {

constexpr int64_t kMaxTaps = 1 << 15;

// Along each axis, coarse site o meets fine site o * stride - padding + k * dilation under tap k.
// A convolution goes from fine to coarse, and a transposed one from coarse to fine.
struct Geometry {
  std::vector<int64_t> fine, coarse;  // Batch, depth, height, width.
  std::vector<int64_t> kernel, stride, padding, dilation;

  void check() const;
  int64_t taps() const { return kernel[0] * kernel[1] * kernel[2]; }
  // The fine grid, with room for every window.
  Grid padded_fine() const;
};

// The sorted sites that `sites` reach: coarse from fine, or fine from coarse if `transposed`.
struct OutputSites {
  const Geometry& geometry;
  Sites sites;
  bool transposed;
  std::function<Sites(int64_t count)> reserve;  // Gives the memory for them, of the same type as `sites`.
};

// Targets are taken in tiles, whose sums stay in cache while each tap passes over them.
constexpr int64_t kTile = 256;

struct Pair {
  int32_t source, slot;  // The source's row, and the target's place in its tile.
};

// A view. Tile t has the targets order[t * kTile + slot]; its pairs under tap k begin at starts[t * taps +
// k].
struct Map {
  const Pair* pairs;
  const int64_t* starts;
  const int32_t* order;
  int64_t sources, targets, taps;

  int64_t tiles() const { return ceil_div(targets, kTile); }
  int64_t lists() const { return tiles() * taps; }
  int64_t size() const { return starts[lists()]; }
  int64_t slots(int64_t tile) const { return lesser(kTile, targets - tile * kTile); }
  // Throws unless every entry is in range and every target is listed, given that there are `count` pairs.
  void check(int64_t count) const;
};

// The map whose targets are the coarse sites, tile by tile, before its final size is known.
struct Tiles {
  template <class Index>
  Tiles(const Geometry& geometry, const Index* fine, int64_t fine_sites, const Index* coarse,
        int64_t coarse_sites);

  int64_t size() const { return starts[starts.size() - 1]; }
  void write(Pair* pairs, int64_t* starts, int32_t* order);
  const SortedKeys& targets() const { return windows ? *windows : sources; }
  // The key of a target's first tap.
  int64_t window(int64_t rank) const {
    return windows ? windows->keys[rank] : sources.keys[rank] - grid.origin;
  }

  const Geometry& geometry;
  const Grid grid;
  const int64_t taps;
  SortedKeys sources;
  std::optional<SortedKeys> windows;  // None if they are the sources, moved by the padding.
  Buffer<int64_t> starts;
  // Up to kMostKept pairs, by tile. `write` finds the others again, or a large map would be held twice.
  std::vector<Buffer<Pair>> kept;
  static constexpr int64_t kMostKept = 1 << 22;
};

// With no `pairs`, counts: it fills `tiles.kept`, and leaves each list's length in the next list's start.
// Otherwise it writes the tiles that were not kept to their places.
struct Search {
  Tiles& tiles;
  Pair* pairs;
};

// Sets the sign bit of `signs` unless every source and slot is in [0, that of `last`].
struct CheckPairs {
  const Pair* pairs;
  int64_t count;
  Pair last;
  uint32_t& signs;
};

// The same pairs, with sources and targets swapped.
class Reversed {
 public:
  explicit Reversed(const Map& forward);

  Map map;

 private:
  Buffer<Pair> pairs_;
  Buffer<int64_t> starts_;
  Buffer<int32_t> order_;
};

// Lists each target's sources in tap order, targets in tile order: target i has rows[offsets[i], offsets[i +
// 1]).
void list_windows(const Map& map, int64_t* rows, int64_t* offsets);

}  // namespace paddle_ext::sparse_conv

template <>
void paddle_ext::run(const sparse_conv::OutputSites& args);
