// The coordinates of a sparse tensor's sites, on any processor.
#pragma once

#include <vector>

#include "core/error.h"
#include "core/types.h"

namespace paddle_ext {

// A view of [axes, count] coordinates, in int32 or int64.
struct Sites {
  PADDLE_EXT_ANYWHERE int64_t get(int axis, int64_t row) const {
    const int64_t at = axis * count + row;
    return is_int64 ? static_cast<const int64_t*>(data)[at] : static_cast<const int32_t*>(data)[at];
  }

  PADDLE_EXT_ANYWHERE void set(int axis, int64_t row, int64_t coordinate) const {
    if (is_int64) {
      static_cast<int64_t*>(data)[axis * count + row] = coordinate;
    } else {
      static_cast<int32_t*>(data)[axis * count + row] = coordinate;
    }
  }

  // Calls body(pointer), of the coordinates' own type.
  template <class Body>
  auto typed(const Body& body) const {
    return is_int64 ? body(static_cast<int64_t*>(data)) : body(static_cast<int32_t*>(data));
  }

  void* data;
  bool is_int64;
  int64_t count;
};

// A grid's sizes, in a form that a GPU kernel can take.
struct Extents {
  static constexpr int kMostAxes = 9;
  static constexpr uint64_t kOutside = ~uint64_t{0};

  explicit Extents(const std::vector<int64_t>& shape) : axes(shape.size()) {
    require(shape.size() <= kMostAxes, "shape may have at most ", kMostAxes, " axes, got ", shape);
    for (int axis = 0; axis < axes; ++axis) {
      sizes[axis] = shape[axis];
      cells *= shape[axis];
    }
  }

  // The number of a site's cell, counting in the order of the coordinates, or kOutside.
  PADDLE_EXT_ANYWHERE uint64_t key_of(const Sites& sites, int64_t row) const {
    uint64_t key = 0;
    for (int axis = 0; axis < kMostAxes; ++axis) {  // A fixed count, so that a GPU needs no copy of `sizes`.
      if (axis >= axes) continue;
      const int64_t coordinate = sites.get(axis, row);
      if (!within(coordinate, sizes[axis])) return kOutside;
      key = key * sizes[axis] + coordinate;
    }
    return key;
  }

  int axes;
  int64_t sizes[kMostAxes] = {};
  uint64_t cells = 1;
};

[[noreturn]] inline void fail_outside(int64_t axis, int64_t row, int64_t coordinate,
                                      const std::vector<int64_t>& shape) {
  fail(Error::kIndex, "indices[", axis, ", ", row, "] = ", coordinate, " is outside the grid ", shape);
}

}  // namespace paddle_ext
