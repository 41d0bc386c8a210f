// Maths that every processor shares. V is a vector on the CPU and a plain number on a GPU, so a choice is
// always `?:` and never a branch. `Math` is the processor's own: splat, fma, sqrt, exp, log and tanh.
#pragma once

#include "core/types.h"

namespace paddle_ext {

template <class V, bool = std::is_arithmetic_v<V>>
struct LaneOf {
  using type = V;
};
template <class V>
struct LaneOf<V, false> {
  using type = std::decay_t<decltype(std::declval<V>()[0])>;
};
// The type of V's numbers.
template <class V>
using Lane = typename LaneOf<V>::type;

// exp_series holds to the last bit up to here, a little past ln(2) / 2.
constexpr double kSeriesReach = 0.35;

PADDLE_EXT_ANYWHERE constexpr double inverse_factorial(int n) {
  double term = 1;
  for (int k = 1; k <= n; ++k) term /= k;
  return term;
}

// (e^x - 1 - x) / x^2, by Taylor's series from the term in x^kFirst on.
template <class Math, int kFirst = 2, class V>
PADDLE_EXT_FORMULA V exp_series(V x) {
  using T = Lane<V>;
  constexpr int kLast = sizeof(T) == 4 ? 7 : 13;
  constexpr T kCoefficient = inverse_factorial(kFirst);
  if constexpr (kFirst == kLast) {
    return Math::splat(kCoefficient);
  } else {
    return Math::fma(exp_series<Math, kFirst + 1>(x), x, Math::splat(kCoefficient));
  }
}

}  // namespace paddle_ext
