// What sparse tensors need besides convolution and grouping: voxelising points, ReLU, joins, gathering
// rows and densifying.
#pragma once

#include "core/sites.h"

namespace paddle_ext::sparse_tensor {

// How a grid cuts one axis.
struct VoxelAxis {
  // The bounds are held as the points' own type S would hold them, so that a point given as a bound's number
  // lies on it.
  template <class S>
  static VoxelAxis of(double size, double low, double high) {
    return {size, low, widen(narrow<S>(low)), widen(narrow<S>(high))};
  }

  // -1 for a position that is out of range, or not finite.
  PADDLE_EXT_FORMULA int64_t cell(double position) const {
    const double steps = position > low ? (position - low) / size : 0;
    const bool inside =
        (position >= first) & (position < limit) & (-kInfinity<double> < position) & (steps < 0x1p62);
    return inside ? steps : -1;
  }

  // The cell as detectors' voxelisers find it: every step is rounded to S, and only the grid is a limit.
  template <class S>
  PADDLE_EXT_FORMULA int64_t hard_cell(Wide<S> position) const {
    const auto rounded = [](Wide<S> value) { return widen(narrow<S>(value)); };
    const Wide<S> steps = rounded(rounded(position - Wide<S>(first)) / rounded(size));
    return steps >= 0 && steps < Wide<S>(0x1p62) ? int64_t(steps) : -1;
  }

  double size, low, first, limit;
};

// cells is [4, count]: the sample, then z, y, x.
template <class S>
struct Cells {
  const S* points;
  int64_t count, columns, sample;
  VoxelAxis axes[3];  // x, y, z.
  int64_t* cells;
  bool hard = false;
};

// Copies sites for as long as they are inside the grid and strictly ascending, and says whether all are.
template <class Index>
struct CopyAscending {
  const Index* sites;
  int64_t count;
  Extents grid;
  Index* copy;
  bool& ascending;
};

// out = gate > 0 ? values : 0. With gate = values this is ReLU, and with the upstream gradient as values its
// gradient.
template <class S>
struct Rectify {
  const S* gate;
  const S* values;
  int64_t size;
  S* out;
};

// Output row g takes the rows members[offsets[g], offsets[g + 1]), which count through the first part and
// then the second. Without members, it takes row g of both.
template <class S>
struct Join {
  struct Part {
    S* values;  // Null, in the backward direction, for a gradient that is not needed.
    int64_t rows, width, column;
    Wide<S> sign = 1;
  } parts[2];
  const int64_t* members;
  const int64_t* offsets;
  S* joined;
  int64_t rows, width;
  bool backward;  // Copies `joined` out to the parts, instead of adding them into it.
};

// Row g of the product is of the first factor's row pairs[2g] and the second's row pairs[2g + 1], which
// counts on from the first's rows. Without pairs, it is of row g of both.
template <class S>
struct Multiply {
  // -1 if it is out of range.
  PADDLE_EXT_ANYWHERE int64_t row_of(int factor, int64_t g) const {
    const int64_t row = pairs ? uint64_t(pairs[2 * g + factor]) - (factor ? counts[0] : 0) : g;
    return within(row, counts[factor]) ? row : -1;
  }

  const S* factors[2];
  int64_t counts[2];
  const int64_t* pairs;
  int64_t rows, width;
  // Either `out`, or `out_grad` and those of `grads` that are needed. Their rows of no pair are left alone.
  S* out = nullptr;
  const S* out_grad = nullptr;
  S* grads[2] = {};
};

// `each` places for each of some groups of rows. Group g has the rows from members[offsets[g]] on or, without
// offsets, the one row members[g].
struct Slots {
  PADDLE_EXT_ANYWHERE int64_t filled(int64_t group) const {
    if (!offsets) return 1;
    const int64_t begin = offsets[group], end = offsets[group + 1];
    return begin >= 0 && begin <= end && end <= member_count ? lesser(end - begin, each) : 0;
  }
  PADDLE_EXT_ANYWHERE int64_t member(int64_t group, int64_t slot) const {
    return members[(offsets ? offsets[group] : group) + slot];
  }

  const int64_t* members;
  int64_t member_count;
  const int64_t* offsets;
  int64_t groups, each;
};

// Copies rows into their slots, [groups, each, width], with zeros in the empty ones.
template <class S>
struct Gather {
  Slots slots;
  S* rows;
  int64_t count, width;
  S* gathered;
  bool backward;  // Copies the other way, with zeros in the rows that have no slot.
};

// Each voxel's z, y and x, and the number of points that it keeps.
struct ListVoxels {
  PADDLE_EXT_FORMULA void write(int64_t voxel) const {
    for (int axis = 0; axis < 3; ++axis) cells[3 * voxel + axis] = sites.get(1 + axis, voxel);
    counts[voxel] = slots.filled(voxel);
  }

  Slots slots;
  Sites sites;
  int32_t *cells, *counts;
};

// Writes each row of `values` to its site in `dense`, and zeros elsewhere. The sites must be distinct.
template <class S>
struct Densify {
  // Of a cell's first channel. Its others follow at steps of `plane`.
  PADDLE_EXT_ANYWHERE int64_t place(int64_t cell) const {
    return cell / plane * plane * channels + cell % plane;
  }

  Sites sites;
  Extents grid;
  int64_t channels;
  int64_t plane;  // With channels first, the cells of one sample. With channels last, 1.
  S *values, *dense;
  bool backward;  // Reads the rows from `dense` instead.
};

}  // namespace paddle_ext::sparse_tensor
