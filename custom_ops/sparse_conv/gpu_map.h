// The neighbour map as a GPU holds it. neighbour_map.h defines the words. Its size follows from the numbers
// of sites, so the host never waits to learn it.
#pragma once

#include "sparse_conv/neighbour_map.h"

namespace paddle_ext::sparse_conv {

// A view of each target's sources.
struct Neighbours {
  static int64_t words(int64_t targets, int64_t taps) { return (taps + 2) * targets; }

  Neighbours(int32_t* memory, int64_t source_count, int64_t target_count, int64_t tap_count)
      : sources(source_count),
        targets(target_count),
        taps(tap_count),
        rows(memory),
        masks(memory ? reinterpret_cast<uint32_t*>(memory + taps * targets) : nullptr),
        order(memory ? reinterpret_cast<uint32_t*>(memory + (taps + 1) * targets) : nullptr) {}

  int64_t sources, targets;
  int taps;
  int32_t* rows;    // [taps, targets]: a source's row, or -1.
  uint32_t* masks;  // [targets]: bit tap % 32 is set for each tap that has a source.
  uint32_t* order;  // [targets]: those with like masks side by side. It changes speed, never results.
};

struct alignas(8) RowPair {
  int32_t source, target;
};

// A view of the map without its gaps: tap k has pairs[starts[k], starts[k + 1]), by ascending target.
struct PairLists {
  static int64_t slots(int64_t targets, int64_t taps) { return taps + 1 + taps * targets; }

  // `memory` has slots() places of 8 bytes.
  PairLists(void* memory, int64_t taps)
      : starts(static_cast<int64_t*>(memory)),
        pairs(memory ? static_cast<RowPair*>(memory) + taps + 1 : nullptr) {}

  int64_t* starts;
  RowPair* pairs;
};

// Only gradients and transposed convolutions need `reversed` and `lists`. Where they are null, a kernel that
// needs them makes its own.
struct GpuMap : Neighbours {
  std::vector<int64_t> kernel;
  Neighbours reversed;
  PairLists lists;
};

// The sources are the fine sites, which must be distinct. One outside its grid meets nothing.
struct FindNeighbours {
  const Geometry& geometry;
  Sites fine, coarse;
  Neighbours out;
};

// Fills those of the map's `reversed` and `lists` that are not null.
struct Complete {
  GpuMap map;
};

// Target i has rows[offsets[i], offsets[i + 1]): a source's row or -1, for each tap.
struct ListWindows {
  Neighbours map;
  int64_t *rows, *offsets;
};

}  // namespace paddle_ext::sparse_conv
