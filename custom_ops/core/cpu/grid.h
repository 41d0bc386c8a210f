// Sites of a sparse grid as 64-bit keys, whose order is that of their coordinates.
#pragma once

#include <vector>

#include "core/cpu/memory.h"
#include "core/cpu/threads.h"
#include "core/sites.h"

namespace paddle_ext {

constexpr int64_t kMaxCells = int64_t{1} << 62;

class Grid {
 public:
  explicit Grid(const std::vector<int64_t>& shape) : Grid(shape, std::vector<int64_t>(shape.size()), shape) {}
  // A grid set `before` cells into a larger one, so that stepping past its edge meets no other site's key.
  Grid(const std::vector<int64_t>& shape, const std::vector<int64_t>& before,
       const std::vector<int64_t>& padded);

  // The keys of `indices`, which is [rank, count]. A site outside the grid throws, or gets the key `cells`.
  template <class Index>
  Buffer<int64_t> keys(const Index* indices, int64_t count, bool drop_outside = false) const;

  // The reverse of keys(), for ascending keys of an unpadded grid.
  template <class Index>
  void coordinates(const int64_t* keys, int64_t count, Index* indices) const;

  std::vector<int64_t> sizes, strides;
  int64_t origin = 0, cells = 1;
};

struct SortedKeys {
  // Equal keys keep their order.
  SortedKeys(Buffer<int64_t> unsorted, int64_t largest);

  int64_t size() const { return keys.size(); }
  int64_t row(int64_t rank) const { return reordered() ? rows[rank] : rank; }
  bool reordered() const { return rows.size() > 0; }

  Buffer<int64_t> keys;
  Buffer<int32_t> rows;  // Where each key came from. Empty if they were already strictly ascending.
};

}  // namespace paddle_ext
