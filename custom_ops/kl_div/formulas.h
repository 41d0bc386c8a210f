// Both losses, element by element, for every processor. core/math.h explains V and Math.
#pragma once

#include "core/math.h"
#include "kl_div/kl_div.h"

namespace paddle_ext::kl_div {

// One label of kl_div, stored as p or as log p. Where p is 0, so are the loss and both gradients.
template <class Math, class V>
class Label {
  using T = Lane<V>;

 public:
  PADDLE_EXT_FORMULA Label(V stored, bool log_target)
      : stored_(stored),
        p_(log_target ? Math::exp(stored) : stored),
        log_p_(log_target ? stored : Math::log(stored)),
        log_target_(log_target) {}

  PADDLE_EXT_FORMULA V loss(V log_q) const { return unless_absent(times_p(log_p_ - log_q)); }

  PADDLE_EXT_FORMULA V input_grad(V upstream) const { return unless_absent(-p_ * upstream); }

  PADDLE_EXT_FORMULA V label_grad(V log_q, V upstream) const {
    const V slope = log_p_ - log_q + 1;
    return unless_absent((log_target_ ? times_p(slope) : slope) * upstream);
  }

 private:
  PADDLE_EXT_FORMULA V unless_absent(V value) const {
    return stored_ <= (log_target_ ? -kInfinity<T> : 0) ? V{} : value;
  }

  // An infinite gap stays infinite even where exp(log p) has underflowed.
  PADDLE_EXT_FORMULA V times_p(V gap) const {
    if (!log_target_) return p_ * gap;
    return gap == kInfinity<T> ? gap : p_ * gap;
  }

  V stored_, p_, log_p_;
  bool log_target_;
};

// Adds a pair of logits to the sums of a Partial. x and y are the input and the label, each less its
// segment's maximum, and `scale` is 1 / temperature.
template <class Math, class V>
PADDLE_EXT_FORMULA void add_logits(V x, V y, Lane<V> scale, V& input_sum, V& label_sum, V& weighted_gap,
                                   V& widest_gap) {
  const V weight = Math::exp(y * scale), gap = y - x;
  input_sum += Math::exp(x * scale);
  label_sum += weight;
  weighted_gap = Math::fma(weight, weight > 0 ? gap : V{}, weighted_gap);
  widest_gap = gap > widest_gap ? gap : widest_gap;
}

// p (e^d - 1 - d), with d = log q - log p. x and y are the logits less their row's maxima. An error in
// either normaliser changes the sum of these only to second order.
template <class Math, class V>
PADDLE_EXT_FORMULA V positive_term(V x, V y, Lane<V> scale, const RowSummary<Lane<V>>& row) {
  const V q = Math::exp(x * scale - row.input_log_sum);
  const V p = Math::exp(y * scale - row.label_log_sum);
  const V d = (x - y) * scale - (row.input_log_sum - row.label_log_sum);
  const V magnitude = -d > d ? -d : d;
  const V far = p > 0 ? q - p - p * d : q;
  return magnitude < Lane<V>(kSeriesReach) ? p * d * d * exp_series<Math>(d) : far;
}

// The gradients of a pair of logits. `upstream` includes the factor 1 / temperature.
template <class Math, class V>
class LogitSlopes {
  using T = Lane<V>;

 public:
  PADDLE_EXT_FORMULA LogitSlopes(V input, V label, T scale, const RowSummary<T>& row)
      : log_q_((input - row.input_max) * scale - row.input_log_sum),
        log_p_((label - row.label_max) * scale - row.label_log_sum),
        p_(Math::exp(log_p_)),
        divergence_(row.divergence) {}

  PADDLE_EXT_FORMULA V input_grad(T upstream) const { return (Math::exp(log_q_) - p_) * upstream; }

  PADDLE_EXT_FORMULA V label_grad(T upstream) const {
    return p_ == 0 ? p_ : p_ * (log_p_ - log_q_ - divergence_) * upstream;
  }

 private:
  V log_q_, log_p_, p_;
  T divergence_;
};

// Sums over one segment of a row, relative to the segment's own maxima.
struct Partial {
  double input_max, label_max;
  double input_sum, label_sum;  // Sums of exp((logit - max) / temperature).
  double weighted_gap;          // Sums the label's exponential * ((label - max) - (input - max)).
  double widest_gap;            // Infinite if the input is -inf somewhere that the label is not.
};

// Math::exp_both and Math::log_both each replace two doubles, which the CPU does in one vector.
template <class Math, class T>
PADDLE_EXT_ANYWHERE RowSummary<T> merge_segments(const Partial* partials, int64_t count, double scale) {
  Partial row{kLowest<T>, kLowest<T>, 0, 0, 0, 0};
  for (const Partial* part = partials; part < partials + count; ++part) {
    if (part->input_max > row.input_max) row.input_max = part->input_max;
    if (part->label_max > row.label_max) row.label_max = part->label_max;
    if (part->widest_gap > row.widest_gap) row.widest_gap = part->widest_gap;
  }
  for (const Partial* part = partials; part < partials + count; ++part) {
    const double input_shift = part->input_max - row.input_max;
    const double label_shift = part->label_max - row.label_max;
    double input_factor = 1, label_factor = 1;
    if (count > 1) {
      input_factor = input_shift * scale;
      label_factor = label_shift * scale;
      Math::exp_both(input_factor, label_factor);
    }
    row.input_sum += input_factor * part->input_sum;
    row.label_sum += label_factor * part->label_sum;
    if (label_factor * part->label_sum > 0) {
      row.weighted_gap += label_factor * (part->weighted_gap + part->label_sum * (label_shift - input_shift));
    }
  }
  if (row.label_sum == 0) return RowSummary<T>::dropped();
  double input_log = row.input_sum == 0 ? 1 : row.input_sum;
  double label_log = row.label_sum;
  Math::log_both(input_log, label_log);
  const bool infinite = row.widest_gap == kInfinity<double>;
  const double gap = infinite ? kInfinity<double> : row.weighted_gap * scale / row.label_sum;
  return {T(row.input_max), T(row.label_max), T(input_log), T(label_log), T(gap + (input_log - label_log))};
}

}  // namespace paddle_ext::kl_div
