// Kullback-Leibler divergence of a label p from an input q: the sum of p (log p - log q), with 0 where p is
// 0. X and Y are the storage types of the input and the label. They share their wide type.
#pragma once

#include "core/types.h"

namespace paddle_ext::kl_div {

// As a divisor, on a GPU: the number of rows that the mask keeps, or 1 if there are none.
constexpr double kKeptRows = -1;

// Either `each` receives one loss per item, or `total` their sum over `divisor`. Also used for the gradient.
template <class X>
struct Loss {
  X* each;
  Wide<X>* total;
  double divisor;

  PADDLE_EXT_ANYWHERE Wide<X> shared_gradient() const { return total ? *total / divisor : 0; }
};

// The input holds log q; the label holds p, or log p if `log_target`.
template <class X, class Y>
struct Problem {
  const X* input;
  const Y* label;
  int64_t size;
  bool log_target;
};

template <class X, class Y>
struct Forward {
  Problem<X, Y> problem;
  Loss<X> loss;
};

// A null gradient is not computed.
template <class X, class Y>
struct Backward {
  Problem<X, Y> problem;
  Loss<const X> loss_grad;
  X* input_grad;
  Y* label_grad;
};

// p = softmax(label / temperature) and q = softmax(input / temperature), row by row. With m = beta p +
// (1 - beta) q, the loss is beta KL(p, m) + (1 - beta) KL(q, m). At beta = 0 it is KL(p, q), and at 1 KL(q,
// p).
template <class X, class Y>
struct LogitsProblem {
  const X* input;
  const Y* label;
  const bool* mask;  // Null keeps every row.
  int64_t rows, classes;
  double temperature;
  double beta = 0;
};

// log q = (input - input_max) / temperature - input_log_sum, and likewise log p.
template <class T>
struct RowSummary {
  T input_max, label_max, input_log_sum, label_log_sum, divergence;

  // A row that the mask drops, or whose label is all -inf, has no loss and no gradient.
  PADDLE_EXT_ANYWHERE static RowSummary dropped() { return {0, 0, 0, -kInfinity<T>, 0}; }
  PADDLE_EXT_ANYWHERE bool is_dropped() const { return label_log_sum == -kInfinity<T>; }

  // A small divergence is a difference of nearly equal sums. It is then taken again as the sum of
  // p (e^d - 1 - d), with d = log q - log p, whose terms are all positive.
  PADDLE_EXT_ANYWHERE bool cancels() const { return !is_dropped() && divergence < T{1} / 16; }
  PADDLE_EXT_ANYWHERE T refine(const double* segment_sums, int64_t count) {
    if (!cancels()) return divergence;
    double sum = 0;
    for (int64_t i = 0; i < count; ++i) sum += segment_sums[i];
    divergence = sum;
    return divergence;
  }
};

// Over a row or a segment, where beta > 0: the loss, KL(q, m) and KL(p, m).
template <class T>
struct MixtureSums {
  T loss, of_input, of_label;

  PADDLE_EXT_ANYWHERE MixtureSums operator+(const MixtureSums& other) const {
    return {loss + other.loss, of_input + other.of_input, of_label + other.of_label};
  }
};

template <class X, class Y>
struct LogitsForward {
  LogitsProblem<X, Y> problem;
  Loss<X> loss;
  RowSummary<Wide<X>>* summaries;
  MixtureSums<Wide<X>>* mixtures = nullptr;  // By row, where beta > 0.
};

template <class X, class Y>
struct LogitsBackward {
  LogitsProblem<X, Y> problem;
  const RowSummary<Wide<X>>* summaries;
  Loss<const X> loss_grad;
  X* input_grad;
  Y* label_grad;
  const MixtureSums<Wide<X>>* mixtures = nullptr;
};

// Turns a mask of numbers into flags, on a GPU. If `checks`, a number other than 0 and 1 is an error.
template <class M>
struct MaskFlags {
  const M* mask;
  int64_t rows;
  bool* flags;
  bool checks;
};

// Applies EXPORT to an argument struct, for each pair of types that has a kernel.
#define PADDLE_EXT_KL_DIV_KERNELS(EXPORT, Args)                   \
  EXPORT(kl_div::Args<float, float>);                             \
  EXPORT(kl_div::Args<double, double>);                           \
  EXPORT(kl_div::Args<float, paddle_ext::Float16>);               \
  EXPORT(kl_div::Args<float, paddle_ext::BFloat16>);              \
  EXPORT(kl_div::Args<paddle_ext::Float16, paddle_ext::Float16>); \
  EXPORT(kl_div::Args<paddle_ext::BFloat16, paddle_ext::BFloat16>)

}  // namespace paddle_ext::kl_div
