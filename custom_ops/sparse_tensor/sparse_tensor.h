// What sparse tensors need besides convolution and grouping: voxelising points, ReLU, joins and densifying.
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

  double size, low, first, limit;
};

// cells is [4, count]: the sample, then z, y, x.
template <class S>
struct Cells {
  const S* points;
  int64_t count, columns, sample;
  VoxelAxis axes[3];  // x, y, z.
  int64_t* cells;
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
  } parts[2];
  const int64_t* members;
  const int64_t* offsets;
  S* joined;
  int64_t rows, width;
  bool backward;  // Copies `joined` out to the parts, instead of adding them into it.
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
