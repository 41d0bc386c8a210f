// What sparse tensors need besides convolution: grouping rows by site, voxelising points, ReLU, add and
// concat.
#pragma once

#include "core/cpu/grid.h"

namespace paddle_ext::sparse_tensor {

// Rows that share a site form a group. Groups are in the order of their sites, or of their first rows.
class Groups {
 public:
  // Keys equal to `outside` join no group.
  Groups(Buffer<int64_t> keys, int64_t outside, bool sort_sites);

  // group_of[row] is the row's group, or -1. Group g holds members[offsets[g], offsets[g + 1]), ascending.
  void write(int64_t* group_of, int64_t* members, int64_t* offsets) const;

  // Whether group g is simply row g.
  bool rows_in_order() const { return !sorted_.reordered(); }

  int64_t count, grouped_rows;

 private:
  SortedKeys sorted_;
  Buffer<int32_t> run_starts_, run_of_group_;  // A run is a group's place among the sorted keys.
};

// cells is [4, count]: the sample, then z, y, x. A point out of range, or not finite, gets a negative
// coordinate.
template <class S>
struct Cells {
  const S* points;
  int64_t count, columns, sample;
  double size[3], low[3], high[3];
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

}  // namespace paddle_ext::sparse_tensor
