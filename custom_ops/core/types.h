// Storage types, the wider types that kernels compute in, and small integer helpers.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#ifdef __CUDACC__
#define PADDLE_EXT_ANYWHERE __host__ __device__ inline
#else
#define PADDLE_EXT_ANYWHERE inline
#endif
// A formula must be compiled into its caller, with the caller's instruction set.
#define PADDLE_EXT_FORMULA PADDLE_EXT_ANYWHERE __attribute__((always_inline))

namespace paddle_ext {

template <class To, class From>
PADDLE_EXT_ANYWHERE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// What values stored as S are computed in.
template <class S>
using Wide = std::conditional_t<std::is_same_v<std::remove_const_t<S>, double>, double, float>;

template <class T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();
template <class T>
constexpr T kLowest = std::numeric_limits<T>::lowest();

// Positions of ids and rows of sites are held in 32 bits.
constexpr int64_t kMaxItems = std::numeric_limits<int32_t>::max();

PADDLE_EXT_ANYWHERE float widen(float x) { return x; }
PADDLE_EXT_ANYWHERE double widen(double x) { return x; }
PADDLE_EXT_ANYWHERE float widen(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }
PADDLE_EXT_ANYWHERE float widen(Float16 x) {
  const uint32_t sign = uint32_t{x.bits & 0x8000u} << 16;
  const uint32_t rest = uint32_t{x.bits & 0x7fffu} << 13;
  const bool finite = rest < 0x0f800000u;
  if (!finite) return bit_cast<float>(sign | 0x7f800000u | rest);
  // The product moves the exponent to float's bias, and normalises a subnormal.
  return bit_cast<float>(sign | bit_cast<uint32_t>(bit_cast<float>(rest) * 0x1p112f));
}

// Rounds to nearest, ties to even.
template <class S>
PADDLE_EXT_ANYWHERE S narrow(Wide<S> x) {
  if constexpr (std::is_same_v<S, BFloat16>) {
    const uint32_t bits = bit_cast<uint32_t>(x);
    return {uint16_t(x != x ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16)};
  } else if constexpr (std::is_same_v<S, Float16>) {
    const uint32_t sign = bit_cast<uint32_t>(x) >> 16 & 0x8000u;
    const uint32_t bits = bit_cast<uint32_t>(x) & 0x7fffffffu;
    if (bits > 0x7f800000u) return {uint16_t(sign | 0x7e00u)};   // NaN.
    if (bits >= 0x47800000u) return {uint16_t(sign | 0x7c00u)};  // 2^16 or more is infinite.
    // Adding 0.5 leaves a subnormal's rounded digits in the lowest bits.
    if (bits < 0x38800000u) return {uint16_t(sign | bit_cast<uint32_t>(bit_cast<float>(bits) + 0.5f))};
    return {uint16_t(sign | (bits - 0x38000000u + 0xfffu + (bits >> 13 & 1)) >> 13)};
  } else {
    return x;
  }
}

PADDLE_EXT_ANYWHERE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
PADDLE_EXT_ANYWHERE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
PADDLE_EXT_ANYWHERE constexpr int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
PADDLE_EXT_ANYWHERE constexpr int64_t greater(int64_t a, int64_t b) { return a < b ? b : a; }
inline int bit_width(uint64_t value) { return value ? 64 - __builtin_clzll(value) : 0; }
PADDLE_EXT_ANYWHERE constexpr bool within(int64_t index, int64_t size) {
  return uint64_t(index) < uint64_t(size);
}

}  // namespace paddle_ext
