#include "core/cpu/grid.h"

#include <algorithm>
#include <atomic>

#include "core/cpu/sort.h"

namespace paddle_ext {
namespace {

// Adds up to four axes to the keys in one pass, and returns whether every coordinate is inside the grid.
template <class Index>
bool add_axes(const Grid& grid, size_t first, const Index* indices, int64_t count, int64_t begin, int64_t end,
              int64_t* __restrict keys) {
  constexpr int kAxes = 4;
  const Index* along[kAxes];
  uint64_t strides[kAxes], sizes[kAxes];
  for (size_t i = 0; i < kAxes; ++i) {
    const size_t axis = lesser(first + i, grid.sizes.size() - 1);  // A repeated axis adds nothing.
    along[i] = indices + axis * count;
    strides[i] = axis == first + i ? grid.strides[axis] : 0;
    sizes[i] = grid.sizes[axis];
  }
  for (int64_t row = begin; row < end; ++row) {
    uint64_t key = first ? keys[row] : grid.origin;
#pragma GCC unroll 4
    for (int i = 0; i < kAxes; ++i) {
      const uint64_t coordinate = along[i][row];
      if (coordinate >= sizes[i]) return false;
      key += coordinate * strides[i];
    }
    keys[row] = key;
  }
  return true;
}

}  // namespace

Grid::Grid(const std::vector<int64_t>& shape, const std::vector<int64_t>& before,
           const std::vector<int64_t>& padded)
    : sizes(shape), strides(shape.size()) {
  int64_t unpadded = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    require(shape[axis] >= 0, "shape must not be negative, got ", shape);
    strides[axis] = cells;
    const bool too_many =
        __builtin_mul_overflow(unpadded, greater(1, shape[axis]), &unpadded) || unpadded > kMaxCells;
    require(!too_many, "shape ", shape, " has more than 2^62 cells");
    const bool overflows = __builtin_mul_overflow(cells, greater(1, padded[axis]), &cells);
    require(!overflows, "shape ", shape, ", padded to ", padded, ", has 2^63 cells or more");
    origin += before[axis] * strides[axis];
  }
}

template <class Index>
Buffer<int64_t> Grid::keys(const Index* indices, int64_t count, bool drop_outside) const {
  require(count <= kMaxItems, "there may be at most ", kMaxItems, " sites, got ", count);
  Buffer<int64_t> result(count);
  parallel_blocks(count, 4096, [&, key = result.data()](int64_t begin, int64_t end) {
    bool inside = true;
    for (size_t first = 0; inside && first < sizes.size(); first += 4)
      inside = add_axes(*this, first, indices, count, begin, end, key);
    for (int64_t i = begin; !inside && i < end; ++i) {
      key[i] = origin;
      for (size_t axis = 0; axis < sizes.size(); ++axis) {
        const int64_t coordinate = indices[axis * count + i];
        if (!within(coordinate, sizes[axis])) {
          if (!drop_outside) fail_outside(axis, i, coordinate, sizes);
          key[i] = cells;
          break;
        }
        key[i] += coordinate * strides[axis];
      }
    }
  });
  return result;
}

template <class Index>
void Grid::coordinates(const int64_t* keys, int64_t count, Index* indices) const {
  parallel_blocks(count, 4096, [&](int64_t begin, int64_t end) {
    const size_t last = sizes.size() - 1;
    int64_t line = -sizes[last];  // The key at which the previous site's line starts.
    for (int64_t i = begin; i < end; ++i) {
      if (keys[i] - line < sizes[last]) {
        for (size_t axis = 0; axis < last; ++axis) indices[axis * count + i] = indices[axis * count + i - 1];
      } else {
        line = 0;
        for (size_t axis = 0; axis < last; ++axis) {
          const int64_t coordinate = (keys[i] - line) / strides[axis];
          indices[axis * count + i] = coordinate;
          line += coordinate * strides[axis];
        }
      }
      indices[last * count + i] = keys[i] - line;
    }
  });
}

template Buffer<int64_t> Grid::keys(const int32_t*, int64_t, bool) const;
template Buffer<int64_t> Grid::keys(const int64_t*, int64_t, bool) const;
template void Grid::coordinates(const int64_t*, int64_t, int32_t*) const;
template void Grid::coordinates(const int64_t*, int64_t, int64_t*) const;

SortedKeys::SortedKeys(Buffer<int64_t> unsorted, int64_t largest) : keys(std::move(unsorted)) {
  std::atomic<bool> ascending{true};
  parallel_blocks(size(), kTaskElements, [&, key = keys.data()](int64_t begin, int64_t end) {
    int64_t signs = -1;  // Stays negative while each key is below the next.
    for (int64_t i = greater(1, begin); i < end; ++i) signs &= key[i - 1] - key[i];
    if (signs >= 0) ascending = false;
  });
  if (ascending) return;

  struct Item {
    int64_t key, row;
  };
  Buffer<Item> items(size());
  rows = Buffer<int32_t>(size());
  parallel_blocks(size(), kTaskElements, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) items[i] = {keys[i], i};
  });
  radix_sort(items, largest, [](const Item& item) { return item.key; });
  parallel_blocks(size(), kTaskElements, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      keys[i] = items[i].key;
      rows[i] = items[i].row;
    }
  });
}

}  // namespace paddle_ext
