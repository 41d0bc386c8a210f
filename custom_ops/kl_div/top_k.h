// The KL divergence from a teacher that lists only k classes of each row. It is taken over those classes and
// one more, the rest, which holds what they leave of each distribution. q = softmax(input / temperature).
#pragma once

#include "core/error.h"
#include "kl_div/formulas.h"

namespace paddle_ext::kl_div {

template <class X>
struct TopKProblem {
  const X* input;
  const int64_t* ids;  // [rows, k], as are the teacher's log-probabilities.
  const Wide<X>* log_probs;
  const bool* mask;  // Null keeps every row.
  int64_t rows, classes, k;
  double temperature;

  PADDLE_EXT_ANYWHERE bool keeps(int64_t row) const { return !mask || mask[row]; }
  PADDLE_EXT_ANYWHERE bool uses(int64_t slot) const {
    return ids[slot] != -1 && log_probs[slot] != -kInfinity<Wide<X>>;
  }
  PADDLE_EXT_ANYWHERE bool reads(int64_t slot) const { return uses(slot) && within(ids[slot], classes); }
};

// What the gradient needs of a row. With e(x, max) = exp((x - max) / temperature), and before the factor
// 1 / temperature, it is mass e(x, max) / exp(log_sum) - p for a listed class, and rest_slope e(x, rest_max)
// for any other.
template <class T>
struct TopKSummary {
  T max, log_sum, mass, rest_max, rest_slope;

  template <class Math, class V>
  PADDLE_EXT_FORMULA V listed_slope(V input, V log_p, double scale) const {
    return double{mass} * Math::exp((input - double{max}) * scale - double{log_sum}) - Math::exp(log_p);
  }
};

template <class X>
struct TopKForward {
  TopKProblem<X> problem;
  Loss<X> loss;
  TopKSummary<Wide<X>>* summaries;
};

template <class X>
struct TopKBackward {
  TopKProblem<X> problem;
  const TopKSummary<Wide<X>>* summaries;
  Loss<const X> loss_grad;
  X* input_grad;
};

// The sum of e(x, max) over classes that are not listed. They have a maximum of their own, so that a rest too
// small to show beside the listed classes still has a logarithm.
template <class T>
struct Rest {
  T max, sum;
};

// Sums over listed classes, in double, which keeps a small divergence from cancelling to noise.
template <class V>
struct ListedSums {
  V mass, entropy;  // Of the teacher's probabilities.
  V weight, gap;    // Of e(x, max), and of p (log p - log e(x, max)).

  template <class Math>
  PADDLE_EXT_FORMULA static ListedSums of(V input, V log_p, double max, double scale) {
    const V p = Math::exp(log_p), shifted = (input - max) * scale;
    return {p, (p > 0) & (p < 1) ? -p * log_p : V{}, Math::exp(shifted),
            Label<Math, V>(log_p, true).loss(shifted)};
  }

  PADDLE_EXT_FORMULA ListedSums operator+(const ListedSums& other) const {
    return {mass + other.mass, entropy + other.entropy, weight + other.weight, gap + other.gap};
  }

  // How far the mass can move when the log-probabilities are rounded to bfloat16, as stored ones often are.
  PADDLE_EXT_FORMULA V rounding() const { return entropy / 256 + 1e-4; }
  PADDLE_EXT_FORMULA bool exceeds_one() const { return mass > 1 + rounding(); }
};

// Returns the row's loss. `max` is that of all its classes.
template <class Math, class T>
PADDLE_EXT_ANYWHERE double finish_row(const ListedSums<double>& listed, Rest<double> rest, double max,
                                      double scale, TopKSummary<T>& summary) {
  constexpr double kLogOfNothing = -745;  // Its exponential is 0 even in double.
  const double shift = (rest.max - max) * scale;
  double rest_factor = shift, unused = 0;
  Math::exp_both(rest_factor, unused);
  const double weights = listed.weight + rest_factor * rest.sum, sum = weights == 0 ? 1 : weights;
  double log_sum = sum, log_rest_sum = rest.sum;
  Math::log_both(log_sum, log_rest_sum);
  const double q = rest_factor * rest.sum / sum, log_q = shift + log_rest_sum - log_sum;
  // Where the student has no rest, as when every class is listed, rounding must not make the loss infinite.
  const double least = log_q < kLogOfNothing ? listed.rounding() : 0;
  const double p = 1 - listed.mass > least ? 1 - listed.mass : 0, mass = listed.mass + p;
  double log_p = p;
  Math::log_both(log_p, unused);
  summary = {T(max), T(log_sum), T(mass), T(rest.max), T(rest.sum == 0 ? 0 : (mass * q - p) / rest.sum)};
  // The last term is 0 but for rounding, whose effect it cancels where the distributions nearly agree.
  const double loss = listed.gap + listed.mass * log_sum + (p > 0 ? p * (log_p - log_q) : 0) + (1 - mass);
  return loss < 0 ? 0 : loss;
}

enum TopKFault { kBadId, kRepeatedId, kExcessMass };

// `value` is the id, or the bits of the mass.
[[noreturn]] inline void fail_top_k(int kind, int64_t value, int64_t classes) {
  if (kind == kBadId) fail(Error::kIndex, "ids holds ", value, ", outside [-1, ", classes, ")");
  if (kind == kRepeatedId) fail(Error::kValue, "ids holds ", value, " twice in one row");
  fail(Error::kValue, "log_probs has a row whose probabilities sum to ", bit_cast<double>(value),
       ", which is more than 1");
}

}  // namespace paddle_ext::kl_div
