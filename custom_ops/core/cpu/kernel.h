// What every cpu*.cc includes: vector loops, reductions in a fixed order, and the export of its kernels.
#pragma once

#include "core/cpu/isa.h"
#include "core/cpu/memory.h"
#include "core/cpu/simd.h"
#include "core/cpu/threads.h"
#include "core/error.h"

namespace paddle_ext {

template <class Target, class Args>
void run_on(const Args& args) {
  kernel(Target{}, args);
}

// Makes this build's kernel(Target, const Args&) reachable from run(args). For use outside any namespace.
#define PADDLE_EXT_EXPORT(...) \
  template void paddle_ext::run_on<paddle_ext::PADDLE_EXT_TARGET::Target>(const paddle_ext::__VA_ARGS__&)
#define PADDLE_EXT_EXPORT_FLOATS(Args) \
  PADDLE_EXT_EXPORT(Args<float>);      \
  PADDLE_EXT_EXPORT(Args<double>)
#define PADDLE_EXT_EXPORT_ALL_FLOATS(Args)      \
  PADDLE_EXT_EXPORT_FLOATS(Args);               \
  PADDLE_EXT_EXPORT(Args<paddle_ext::Float16>); \
  PADDLE_EXT_EXPORT(Args<paddle_ext::BFloat16>)

namespace PADDLE_EXT_TARGET {

// Calls body(start, count) for each vector of T in [0, size).
template <class T, class Body>
PADDLE_EXT_INLINE void for_vectors(int64_t size, const Body& body) {
  int64_t start = 0;
  for (; start + kLanes<T> <= size; start += kLanes<T>) body(start, Full{});
  if (start < size) body(start, int(size - start));
}

// Reductions across lanes use this many logical lanes, whatever the native width, and then a fixed tree.
constexpr int kLogicalLanes = 16;

template <class T>
struct Lanes {
  static constexpr int kParts = kLogicalLanes / kLanes<T>;
  Vec<T> part[kParts];

  PADDLE_EXT_INLINE explicit Lanes(T initial = 0) {
    for (Vec<T>& vector : part) vector = splat(initial);
  }

  PADDLE_EXT_INLINE T sum() const {
    return fold([](auto a, auto b) { return a + b; }) + T{0};  // Never -0.
  }
  PADDLE_EXT_INLINE T largest() const {
    return fold([](auto a, auto b) { return a > b ? a : b; });
  }

 private:
  template <int kCount = kLogicalLanes, class Merge>
  PADDLE_EXT_INLINE static T fold(const void* lanes, const Merge& merge) {
    if constexpr (kCount == 1) {
      return load_pack<1>(static_cast<const T*>(lanes), Full{})[0];
    } else {
      constexpr int kHalf = kCount / 2, kStep = kHalf < kLanes<T> ? kHalf : kLanes<T>;
      Pack<T, kStep> halves[2][kHalf / kStep];
      memcpy(halves, lanes, sizeof halves);
      for (int i = 0; i < kHalf / kStep; ++i) halves[0][i] = merge(halves[0][i], halves[1][i]);
      return fold<kHalf>(halves[0], merge);
    }
  }
  template <class Merge>
  PADDLE_EXT_INLINE T fold(const Merge& merge) const {
    return fold(part, merge);
  }
};

// Like for_vectors, and also passes the part of a Lanes<T> that the vector belongs to.
template <class T, class Body>
PADDLE_EXT_INLINE void for_lanes(int64_t size, const Body& body) {
  int64_t start = 0;
  for (; start + kLogicalLanes <= size; start += kLogicalLanes) {
    PADDLE_EXT_UNROLL
    for (int part = 0; part < Lanes<T>::kParts; ++part) body(start + part * kLanes<T>, Full{}, part);
  }
  for (int part = 0; start < size; ++part, start += kLanes<T>) {
    body(start, int(lesser(kLanes<T>, size - start)), part);
  }
}

// Replaces the lanes past `count` with `fill`.
template <class V>
PADDLE_EXT_INLINE V pad(V value, Full, Lane<V>) {
  return value;
}
template <class V>
PADDLE_EXT_INLINE V pad(V value, int count, Lane<V> fill) {
  return lane_numbers<Lane<V>>() < Lane<V>(count) ? value : splat(fill);
}

// Calls body(std::integral_constant<int, n>) for a run-time n in [1, kMax].
template <int kMax, class Body>
PADDLE_EXT_INLINE void with_constant(int64_t n, const Body& body) {
  if constexpr (kMax > 1) {
    if (n < kMax) return with_constant<kMax - 1>(n, body);
  }
  body(std::integral_constant<int, kMax>{});
}

// Columns that fit in registers: kVectors vectors, of which the last has `last` lanes.
template <class T, int kCount>
struct Strip {
  static constexpr int kVectors = kCount;
  int64_t first;
  int last;

  int64_t width() const { return (kVectors - 1) * kLanes<T> + last; }

  // Calls body(vector, column, count).
  template <class Body>
  PADDLE_EXT_INLINE void each(const Body& body) const {
    PADDLE_EXT_UNROLL
    for (int v = 0; v < kVectors - 1; ++v) body(v, first + v * kLanes<T>, Full{});
    body(kVectors - 1, first + (kVectors - 1) * kLanes<T>, last);
  }
};

// Cuts `width` columns into nearly equal strips of at most kMax vectors, and calls body(strip).
template <class T, int kMax, class Body>
PADDLE_EXT_INLINE void for_strips(int64_t width, const Body& body) {
  for (int64_t first = 0; first < width;) {
    const int64_t vectors_left = ceil_div(width - first, kLanes<T>);
    const int64_t strips_left = ceil_div(vectors_left, kMax);
    const int64_t vectors = ceil_div(vectors_left, strips_left);
    const int last = lesser(kLanes<T>, width - first - (vectors - 1) * kLanes<T>);
    with_constant<kMax>(vectors, [&](auto count) { body(Strip<T, decltype(count)::value>{first, last}); });
    first += vectors * kLanes<T>;
  }
}

// Calls add(i, sum) for i in [begin, end). Long sums go in runs, so that rounding does not grow with the
// count.
template <class V, int kVectors, class Add>
PADDLE_EXT_INLINE void sum_in_runs(int64_t begin, int64_t end, V (&total)[kVectors], const Add& add) {
  constexpr int64_t kRun = 1024;
  for (int64_t i = begin; i < end;) {
    V sum[kVectors] = {};
    for (const int64_t stop = lesser(end, i + kRun); i < stop; ++i) add(i, sum);
    PADDLE_EXT_UNROLL
    for (int v = 0; v < kVectors; ++v) total[v] += sum[v];
  }
}

// out[i] = the sum of partials[part * size + i], in the order of the parts.
template <class S>
void sum_partials(const Wide<S>* partials, int64_t parts, int64_t size, S* out) {
  parallel_blocks(size, round_up(rows_per_task(parts), kLogicalLanes), [&](int64_t begin, int64_t end) {
    for_vectors<Wide<S>>(end - begin, [&](int64_t at, auto n) {
      Vec<Wide<S>> sum{};
      for (int64_t part = 0; part < parts; ++part) sum += load(partials + part * size + begin + at, n);
      store(out + begin + at, sum, n);
    });
  });
}

// Takes an integer, since the address may lie outside any object.
PADDLE_EXT_INLINE void prefetch(uintptr_t address) { __builtin_prefetch(reinterpret_cast<void*>(address)); }

template <class S>
PADDLE_EXT_INLINE void prefetch(const S* from, int64_t offset, int64_t count = 1) {
  const uintptr_t begin = reinterpret_cast<uintptr_t>(from) + uintptr_t(offset) * sizeof(S);
  for (size_t at = 0; at < count * sizeof(S); at += kCacheLine) prefetch(begin + at);
  if (count > 1) prefetch(begin + count * sizeof(S) - 1);
}

// Into the second cache, which can have more misses outstanding than the first.
PADDLE_EXT_INLINE void prefetch_far(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<void*>(address), 0, 2);
}

template <class S>
PADDLE_EXT_INLINE void prefetch_far(const S* from, int64_t offset, int64_t count) {
  const uintptr_t begin = uintptr_t(from) + uintptr_t(offset) * sizeof(S), end = begin + count * sizeof(S);
  for (uintptr_t at = begin / kCacheLine * kCacheLine; at < end; at += kCacheLine) prefetch_far(at);
}

// The lines of the first kMostBytes, and that of the last of `bytes`, without a loop.
template <int kMostBytes>
PADDLE_EXT_INLINE void prefetch_lines(uintptr_t address, int64_t bytes) {
  PADDLE_EXT_UNROLL
  for (int at = 0; at < kMostBytes; at += kCacheLine) prefetch_far(address + at);
  prefetch_far(address + bytes - 1);
}

}  // namespace PADDLE_EXT_TARGET
}  // namespace paddle_ext
