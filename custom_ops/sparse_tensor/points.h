// Between points and the sites that hold them: finding a cell's row, a position's corners, and pooling.
#pragma once

#include "core/cpu/isa.h"
#include "core/sites.h"

namespace paddle_ext::sparse_tensor {

// The searches below take row_of(key), which gives the row of the site with that key, or -1.

// rows[p] is the row of the site at cells[p], or -1. The sites must be distinct.
struct FindRows {
  template <class RowOf>
  PADDLE_EXT_ANYWHERE void write(int64_t point, const RowOf& row_of) const {
    uint64_t key = 0;
    bool inside = true;
    for (int axis = 0; axis < Extents::kMostAxes; ++axis) {
      if (axis >= grid.axes) continue;
      const int64_t coordinate = cells.get(0, point * grid.axes + axis);
      inside &= within(coordinate, grid.sizes[axis]);
      key = key * grid.sizes[axis] + coordinate;
    }
    rows[point] = inside ? row_of(key) : -1;
  }

  Sites sites;
  Extents grid;
  Sites cells;  // [points, axes], as one flat axis.
  int64_t points;
  int64_t* rows;
};

// The 2^rank cells whose centres surround each position, with the last axis changing fastest, and their
// multilinear weights. A corner that is not stored, or has no weight, gets the row -1.
template <class T>
struct FindCorners {
  static constexpr int kMostRank = 3;

  template <class RowOf>
  PADDLE_EXT_ANYWHERE void write(int64_t point, const RowOf& row_of) const {
    const int rank = grid.axes - 1;
    const T* position = positions + point * grid.axes;
    const double sample = position[0];
    bool near = sample >= 0 && sample < grid.sizes[0] && sample == double(int64_t(sample));
    int64_t low[kMostRank] = {};
    double share[kMostRank] = {};  // The upper corner's.
    for (int axis = 0; axis < kMostRank; ++axis) {
      if (axis >= rank) continue;
      const double from_centre = position[1 + axis] - 0.5;
      near &= from_centre > -1 && from_centre < grid.sizes[1 + axis];
      low[axis] = near && from_centre >= 0 ? int64_t(from_centre) : -1;
      share[axis] = from_centre - low[axis];
    }
    for (int corner = 0; corner < 1 << rank; ++corner) {
      uint64_t key = near ? int64_t(sample) : 0;
      double weight = 1;
      bool inside = near;
      for (int axis = 0; axis < kMostRank; ++axis) {
        if (axis >= rank) continue;
        const int upper = corner >> (rank - 1 - axis) & 1;
        inside &= within(low[axis] + upper, grid.sizes[1 + axis]);
        key = key * grid.sizes[1 + axis] + (low[axis] + upper);
        weight *= upper ? share[axis] : 1 - share[axis];
      }
      const int64_t row = inside && weight > 0 ? row_of(key) : -1, place = (point << rank) + corner;
      rows[place] = row;
      weights[place] = row < 0 ? 0 : T(weight);
    }
  }

  Sites sites;
  Extents grid;
  const T* positions;  // [points, axes]: the sample, then coordinates in cells.
  int64_t points;
  int64_t* rows;
  T* weights;
};

// Row g of `pooled` is the sum or mean of the rows members[offsets[g], offsets[g + 1]) of `features`,
// skipping -1. It is taken in double, because features are often coordinates far from the origin.
template <class S>
struct Pool {
  // Calls visit(row) for each of a group's rows, and returns what their sum is divided by.
  template <class Visit>
  PADDLE_EXT_ANYWHERE double each_row(int64_t group, const Visit& visit) const {
    int64_t count = 0;
    for (int64_t i = greater(0, offsets[group]), end = lesser(member_count, offsets[group + 1]); i < end;
         ++i) {
      if (!within(members[i], points)) continue;
      visit(members[i]);
      ++count;
    }
    return mean ? greater(1, count) : 1;
  }

  const int64_t *members, *offsets;
  int64_t member_count, groups, points, width;
  bool mean;
  S *features, *pooled;
  bool backward;  // Spreads `pooled` over `features` instead, with zeros in the rows of no group.
};

}  // namespace paddle_ext::sparse_tensor
