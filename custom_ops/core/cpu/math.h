// Vector exp, log and their kin, from arithmetic alone, so that no result depends on the platform's libm.
// docs/kl_div.md states their measured errors.
#pragma once

#include "core/cpu/kernel.h"

namespace paddle_ext::PADDLE_EXT_TARGET {

// ln 2 in two parts. The first has few digits, so its product with an exponent is exact.
template <class T>
constexpr T kLn2High = sizeof(T) == 4 ? 0x1.62e4p-1 : 0x1.62e42feep-1;
template <class T>
constexpr T kLn2Low = sizeof(T) == 4 ? 0x1.7f7d1cf79abcap-20 : 0x1.a39ef35793c76p-33;

// This instruction set's part in the formulas that all processors share.
struct Math {
  template <class T>
  PADDLE_EXT_INLINE static Vec<T> splat(T x) {
    return PADDLE_EXT_TARGET::splat(x);
  }
  template <class V>
  PADDLE_EXT_INLINE static V fma(V a, V b, V c) {
    return PADDLE_EXT_TARGET::fma(a, b, c);
  }
  template <class V>
  PADDLE_EXT_INLINE static V sqrt(V x) {
    return PADDLE_EXT_TARGET::sqrt(x);
  }
  template <class V>
  PADDLE_EXT_INLINE static V exp(V x);
  template <class V>
  PADDLE_EXT_INLINE static V log(V x);
  template <class V>
  PADDLE_EXT_INLINE static V tanh(V x);
  static void exp_both(double& a, double& b);
  static void log_both(double& a, double& b);
};

template <class V>
PADDLE_EXT_INLINE V abs(V x) {
  return max(-x, x);
}

// e^x = 2^n e^r, with n = round(x / ln 2).
template <class V>
struct ExpFactors {
  using T = Lane<V>;
  static constexpr T kRounder = sizeof(T) == 4 ? 0x1.8p23 : 0x1.8p52;

  PADDLE_EXT_INLINE explicit ExpFactors(V x)
      : n_in_low_bits(fma(x, splat<T>(1.4426950408889634), splat(kRounder))), n(n_in_low_bits - kRounder) {
    const V r = fma(n, splat(-kLn2Low<T>), fma(n, splat(-kLn2High<T>), x));
    exp_r = fma(fma(exp_series<Math>(r), r, splat<T>(1)), r, splat<T>(1));
  }

  V n_in_low_bits, n, exp_r;
};

template <class V>
PADDLE_EXT_INLINE V Math::exp(V x) {
  using T = Lane<V>;
  constexpr T kUnderflow = sizeof(T) == 4 ? -104 : -746, kOverflow = sizeof(T) == 4 ? 89 : 710;
  constexpr T kNormal = sizeof(T) == 4 ? 86 : 700;
  if (__builtin_expect(surely_all(abs(x) < kNormal), 1)) {  // Then n can be added to the exponent's bits.
    const ExpFactors<V> factors(x);
    constexpr int kDigits = std::numeric_limits<T>::digits - 1;
    return V(BitsOf<T>(factors.exp_r) + (BitsOf<T>(factors.n_in_low_bits) << kDigits));
  }
  // Lanes that vanish are kept out of the arithmetic, where an underflow would be slow on some processors.
  const auto vanishes = x < kUnderflow;
  const ExpFactors<V> factors(vanishes ? V{} : min(splat(kOverflow), x));
  return vanishes ? V{} : times_power_of_two(factors.exp_r, factors.n);
}

// log(x / 2^shift) for a normal x > 0. It is n ln 2 + 2 atanh(s), with x / 2^shift = 2^n (1 + f), 1 + f in
// [sqrt(1/2), sqrt(2)) and s = f / (2 + f).
template <class V>
PADDLE_EXT_INLINE V log_of_normal(V x, V shift) {
  using T = Lane<V>;
  using Limits = std::numeric_limits<T>;
  using Bits = BitsOf<T>;
  constexpr int kDigits = Limits::digits - 1, kTerms = sizeof(T) == 4 ? 4 : 10;
  constexpr T kUnit = int64_t{1} << kDigits;
  const Bits root_half = Bits(splat<T>(0.7071067811865476));
  const Bits bits = Bits(x) + (Bits(splat<T>(1)) - root_half);
  const V n = V(bits >> kDigits | Bits(splat(kUnit))) - (kUnit + (Limits::max_exponent - 1)) - shift;
  const V f = V((bits & ((Lane<Bits>{1} << kDigits) - 1)) + root_half) - 1;
  const V s = f / (2 + f), square = s * s;
  V series = splat<T>(2.0 / (2 * kTerms + 1));
  PADDLE_EXT_UNROLL
  for (int k = kTerms - 1; k >= 1; --k) series = fma(series, square, splat<T>(2.0 / (2 * k + 1)));
  const V small = fma(s, fma(series, square, -f), n * kLn2Low<T>);
  return fma(n, splat(kLn2High<T>), small + f);
}

template <class V>
PADDLE_EXT_INLINE V Math::log(V x) {
  using T = Lane<V>;
  using Limits = std::numeric_limits<T>;
  if (__builtin_expect(surely_all((x >= Limits::min()) & (x < kInfinity<T>)), 1))
    return log_of_normal(x, V{});
  constexpr int kDigits = Limits::digits - 1;
  constexpr T kUnit = int64_t{1} << kDigits;
  const auto subnormal = x < Limits::min();
  const V finite = log_of_normal(subnormal ? x * kUnit : x, subnormal ? splat<T>(kDigits) : V{});
  const V edge = x == 0 ? splat(-kInfinity<T>) : splat(Limits::quiet_NaN());
  return x > 0 ? (x < kInfinity<T> ? finite : x) : edge;
}

// tanh |x| = -m / (2 + m), with m = e^(-2|x|) - 1 taken from the series where it would cancel.
template <class V>
PADDLE_EXT_INLINE V Math::tanh(V x) {
  const V y = -2 * abs(x);
  const V m = y > Lane<V>(-kSeriesReach) ? fma(exp_series<Math>(y) * y, y, y) : exp(y) - 1;
  return (x < 0 ? m : 0 - m) / (2 + m);
}

inline void Math::exp_both(double& a, double& b) {
  const Vec<double> both = exp(Vec<double>{a, b});
  a = both[0];
  b = both[1];
}

inline void Math::log_both(double& a, double& b) {
  const Vec<double> both = log(Vec<double>{a, b});
  a = both[0];
  b = both[1];
}

}  // namespace paddle_ext::PADDLE_EXT_TARGET
