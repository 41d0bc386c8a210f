// The inner loop of every matrix product.
#pragma once

#include "core/cpu/kernel.h"

namespace paddle_ext::PADDLE_EXT_TARGET {

// The register tile is kRowsFor<vectors> rows by up to kMaxVectors vectors.
constexpr int kMaxVectors = kRegisters / 8;
template <int kVectors>
constexpr int kRowsFor = kVectors == kMaxVectors ? 6 : 8;

// A register tile goes on from the sums in memory, or starts from zero and is then added to them, which
// keeps rounding from growing with the depth, or replaces them.
enum class Start { kFromSums, kApart, kAfresh };

// sums(r)[v] += the sum over i of rows(r)[i * step] * matrix[i * kVectors + v].
template <int kRows, int kVectors, class T, Start kStart = Start::kFromSums, class Rows, class Sums>
PADDLE_EXT_INLINE void multiply_add(const Rows& rows, int64_t step, const Vec<T>* matrix, int64_t depth,
                                    const Sums& sums) {
  Vec<T> sum[kRows][kVectors];
  decltype(rows(0)) row[kRows];
  PADDLE_EXT_UNROLL
  for (int r = 0; r < kRows; ++r) {
    row[r] = rows(r);
    PADDLE_EXT_UNROLL
    for (int v = 0; v < kVectors; ++v) sum[r][v] = kStart == Start::kFromSums ? sums(r)[v] : Vec<T>{};
  }
  for (int64_t at = 0, end = depth * step; at < end; at += step, matrix += kVectors) {
    Vec<T> column[kVectors];
    PADDLE_EXT_UNROLL
    for (int v = 0; v < kVectors; ++v) column[v] = matrix[v];
    PADDLE_EXT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vec<T> factor = splat(row[r][at]);
      PADDLE_EXT_UNROLL
      for (int v = 0; v < kVectors; ++v) sum[r][v] = fma(factor, column[v], sum[r][v]);
    }
  }
  PADDLE_EXT_UNROLL
  for (int r = 0; r < kRows; ++r) {
    PADDLE_EXT_UNROLL
    for (int v = 0; v < kVectors; ++v)
      sums(r)[v] = kStart == Start::kApart ? sums(r)[v] + sum[r][v] : sum[r][v];
  }
}

// Covers `count` rows with calls of body(first, rows), where rows is a constant: whole tiles, then small
// ones.
template <int kRows, class Body>
PADDLE_EXT_INLINE void for_row_tiles(int64_t count, const Body& body) {
  int64_t first = 0;
  for (; first + kRows <= count; first += kRows) body(first, std::integral_constant<int, kRows>{});
  if (first + 4 <= count) {
    body(first, std::integral_constant<int, 4>{});
    first += 4;
  }
  if (first + 2 <= count) {
    body(first, std::integral_constant<int, 2>{});
    first += 2;
  }
  if (first < count) body(first, std::integral_constant<int, 1>{});
}

}  // namespace paddle_ext::PADDLE_EXT_TARGET
