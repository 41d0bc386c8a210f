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

template <class Math, class V>
class Mixture {
  using T = Lane<V>;
  // Past this d, b is all of the mixture.
  static constexpr T kFarthest = sizeof(T) == 4 ? 80 : 700;

 public:
  // x and y are the input and the label, each less its row's maximum, and `scale` is 1 / temperature.
  PADDLE_EXT_FORMULA Mixture(V x, V y, T scale, const RowSummary<T>& row, const Shares<T>& shares)
      : shares_(shares),
        log_q_(x * scale - row.input_log_sum),
        log_p_(y * scale - row.label_log_sum),
        gap_(x == y ? V{} : x - y) {
    const V log_ratio = gap_ * scale - (row.input_log_sum - row.label_log_sum);
    d_ = shares.label_is_a ? log_ratio : -log_ratio;
    const V near = d_ > kFarthest ? Math::splat(kFarthest) : d_;
    expm1_ = is_small() ? Math::fma(exp_series<Math>(near) * near, near, near) : Math::exp(near) - 1;
    // The last term restores what rounding took from the sum.
    const V change = expm1_ * shares.smaller, sum = 1 + change;
    const V log_m_over_a = Math::log(sum) + (sum < 2 ? (change - (sum - 1)) * (2 - sum) : V{});
    const V of_a = (d_ > kFarthest ? near - d_ : V{}) - log_m_over_a, of_b = near - log_m_over_a;
    log_p_over_m_ = shares.label_is_a ? of_a : of_b;
    log_q_over_m_ = is_reverse() ? d_ : shares.label_is_a ? of_b : of_a;
  }

  PADDLE_EXT_FORMULA MixtureSums<V> terms() const {
    const V q = Math::exp(log_q_), p = Math::exp(log_p_);
    const V of_input = times(q, log_q_over_m_), of_label = times(p, log_p_over_m_);
    V loss = of_input * shares_.of_input + of_label * shares_.of_label;
    if (is_reverse()) {  // The terms q d - (q - p) have the same sum as q d, and none is negative.
      loss = of_input - (is_small() ? p * expm1_ : q - p);
      loss = gap_ == kInfinity<T> ? gap_ : loss;
    }
    return {loss < 0 ? V{} : loss, of_input, of_label};
  }

  // `upstream` includes the factor 1 / temperature.
  PADDLE_EXT_FORMULA V input_grad(const MixtureSums<T>& row, T upstream) const {
    return times(Math::exp(log_q_), log_q_over_m_ - row.of_input) *
           (is_reverse() ? upstream : upstream * shares_.of_input);
  }

  PADDLE_EXT_FORMULA V label_grad(const MixtureSums<T>& row, T upstream) const {
    const V p = Math::exp(log_p_);
    if (is_reverse()) return (p - Math::exp(log_q_)) * upstream;
    return times(p, log_p_over_m_ - row.of_label) * (upstream * shares_.of_label);
  }

 private:
  PADDLE_EXT_FORMULA static V times(V probability, V value) {
    return probability == 0 ? V{} : probability * value;
  }
  PADDLE_EXT_FORMULA bool is_reverse() const { return shares_.of_input == 0; }
  PADDLE_EXT_FORMULA auto is_small() const { return (-d_ > d_ ? -d_ : d_) < T(kSeriesReach); }

  Shares<T> shares_;
  V log_q_, log_p_, gap_, d_, expm1_, log_p_over_m_, log_q_over_m_;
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
