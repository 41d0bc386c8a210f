// The generalised Jensen-Shannon divergence, element by element, for every processor.
//
// Of p and q, call the one with the larger share of the mixture a, and the other b, with the share c <= 1/2.
// With d = log b - log a, log(m / a) = log1p(c expm1(d)). That keeps its digits for any c, and for d near 0.
#pragma once

#include "core/math.h"
#include "kl_div/kl_div.h"

namespace paddle_ext::kl_div {

template <class T>
struct Shares {
  PADDLE_EXT_FORMULA explicit Shares(double beta)
      : of_label(beta), of_input(1 - beta), smaller(beta < 0.5 ? beta : 1 - beta), label_is_a(beta >= 0.5) {}

  T of_label, of_input, smaller;
  bool label_is_a;
};

template <class V>
struct LogRatio {
  using T = Lane<V>;
  // Past this d, b is all of the mixture.
  static constexpr T kFarthest = sizeof(T) == 4 ? 80 : 700;

  // x and y are the input and the label, each less its row's maximum, and `scale` is 1 / temperature.
  PADDLE_EXT_FORMULA LogRatio(V x, V y, T scale, const RowSummary<T>& row, const Shares<T>& shares)
      : log_q(x * scale - row.input_log_sum),
        log_p(y * scale - row.label_log_sum),
        gap(x == y ? V{} : x - y) {
    const V log_q_over_p = gap * scale - (row.input_log_sum - row.label_log_sum);
    d = shares.label_is_a ? log_q_over_p : -log_q_over_p;
    near = d > kFarthest ? kFarthest - V{} : d;
  }

  PADDLE_EXT_FORMULA auto is_small() const { return (-d > d ? -d : d) < T(kSeriesReach); }

  template <class Math>
  PADDLE_EXT_FORMULA V expm1() const {
    return is_small() ? Math::fma(exp_series<Math>(near) * near, near, near) : Math::exp(near) - 1;
  }

  V log_q, log_p, gap, d, near;
};

// The last term restores what rounding took from the sum.
template <class Math, class V>
PADDLE_EXT_FORMULA V log_m_over_a(V expm1, const Shares<Lane<V>>& shares) {
  const V change = expm1 * shares.smaller, sum = 1 + change;
  return Math::log(sum) + (sum < 2 ? (change - (sum - 1)) * (2 - sum) : V{});
}

template <class Math, class V>
class Mixture {
  using T = Lane<V>;

 public:
  PADDLE_EXT_FORMULA Mixture(const LogRatio<V>& ratio, const Shares<T>& shares, V expm1, V log_m_over_a)
      : shares_(shares), ratio_(ratio), expm1_(expm1) {
    const V of_a = (ratio.d > ratio.kFarthest ? ratio.near - ratio.d : V{}) - log_m_over_a,
            of_b = ratio.near - log_m_over_a;
    log_p_over_m_ = shares.label_is_a ? of_a : of_b;
    log_q_over_m_ = is_reverse() ? ratio.d : shares.label_is_a ? of_b : of_a;
  }

  // All of the steps at once.
  PADDLE_EXT_FORMULA static Mixture of(V x, V y, T scale, const RowSummary<T>& row, const Shares<T>& shares) {
    const LogRatio<V> ratio(x, y, scale, row, shares);
    const V expm1 = ratio.template expm1<Math>();
    return {ratio, shares, expm1, log_m_over_a<Math>(expm1, shares)};
  }

  PADDLE_EXT_FORMULA MixtureSums<V> terms() const {
    const V q = Math::exp(ratio_.log_q), p = Math::exp(ratio_.log_p);
    const V of_input = times(q, log_q_over_m_), of_label = times(p, log_p_over_m_);
    V loss = of_input * shares_.of_input + of_label * shares_.of_label;
    if (is_reverse()) {  // The terms q d - (q - p) have the same sum as q d, and none is negative.
      loss = of_input - (ratio_.is_small() ? p * expm1_ : q - p);
      loss = ratio_.gap == kInfinity<T> ? ratio_.gap : loss;
    }
    return {loss < 0 ? V{} : loss, of_input, of_label};
  }

  // `upstream` includes the factor 1 / temperature.
  PADDLE_EXT_FORMULA V input_grad(const MixtureSums<T>& row, T upstream) const {
    return times(Math::exp(ratio_.log_q), log_q_over_m_ - row.of_input) *
           (is_reverse() ? upstream : upstream * shares_.of_input);
  }

  PADDLE_EXT_FORMULA V label_grad(const MixtureSums<T>& row, T upstream) const {
    const V p = Math::exp(ratio_.log_p);
    if (is_reverse()) return (p - Math::exp(ratio_.log_q)) * upstream;
    return times(p, log_p_over_m_ - row.of_label) * (upstream * shares_.of_label);
  }

 private:
  PADDLE_EXT_FORMULA static V times(V probability, V value) {
    return probability == 0 ? V{} : probability * value;
  }
  PADDLE_EXT_FORMULA bool is_reverse() const { return shares_.of_input == 0; }

  Shares<T> shares_;
  LogRatio<V> ratio_;
  V expm1_, log_p_over_m_, log_q_over_m_;
};

// Adds a row's segments in order. A dropped row has none.
template <class T>
PADDLE_EXT_ANYWHERE MixtureSums<T> merge_mixtures(const RowSummary<T>& row,
                                                  const MixtureSums<double>* segments, int64_t count) {
  MixtureSums<double> sums{};
  for (int64_t i = 0; i < count && !row.is_dropped(); ++i) sums = sums + segments[i];
  return {T(sums.loss), T(sums.of_input), T(sums.of_label)};
}

}  // namespace paddle_ext::kl_div
