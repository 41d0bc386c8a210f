// Looks up bags of rows and reduces each bag, in one table or several. Rows are added in the order of their
// ids.
#pragma once

#include "core/error.h"
#include "core/types.h"

namespace paddle_ext::embedding_bag {

enum class Mode { kSum, kMean, kSqrtn, kMax, kMin };

constexpr int64_t kNoPadding = std::numeric_limits<int64_t>::min();
constexpr int64_t kMaxRows = std::numeric_limits<uint32_t>::max();

// A byte of a quantised row. The row is its codes, then a float scale and a float offset.
template <int kBits>
struct Codes {
  uint8_t byte;
};
constexpr int64_t quantized_row_bytes(int64_t dim, int bits) {
  return ceil_div(dim * bits, 8) + 2 * sizeof(float);
}

// What a lookup in a table of S gives.
template <class S>
using Value = std::conditional_t<sizeof(S) == 1, float, S>;

// Bag b of table t holds ids[offsets[t * batch + b], offsets[t * batch + b + 1]).
// The offsets have been checked; the ids have not.
struct Bags {
  const int64_t* ids;
  const int64_t* offsets;
  int64_t tables, batch, size, padding;
  Mode mode;

  PADDLE_EXT_ANYWHERE bool pads(int64_t id) const { return id == padding && padding != kNoPadding; }
  PADDLE_EXT_ANYWHERE bool picks_winners() const { return mode == Mode::kMax || mode == Mode::kMin; }
};

// Its bags fill `dim` columns of the output, starting at `column`.
template <class S>
struct Table {
  S* data;
  int64_t rows, dim, column;
};

template <class S>
struct Problem {
  Bags bags;
  const Table<S>* tables;  // In host memory.
  const Wide<S>* weights;  // One per id, or null.
  int64_t width;           // Of the output.
};

// What a bag's weighted sum is divided by. A bag whose divisor is 0 gives zeros and no gradient.
template <class T>
PADDLE_EXT_ANYWHERE T divisor(const Bags& bags, const T* weights, int64_t bag) {
  if (bags.mode != Mode::kMean && bags.mode != Mode::kSqrtn) return 1;
  const int64_t begin = bags.offsets[bag], end = bags.offsets[bag + 1];
  double sum = 0;
  if (weights) {
    for (int64_t i = begin; i < end; ++i) {
      if (bags.ids[i] != bags.padding)
        sum += bags.mode == Mode::kMean ? weights[i] : double(weights[i]) * weights[i];
    }
  } else {
    int64_t count = end - begin;
    if (bags.padding != kNoPadding) {
      for (int64_t i = begin; i < end; ++i) count -= bags.ids[i] == bags.padding;
    }
    sum = count;
  }
  return bags.mode == Mode::kMean ? sum : __builtin_sqrt(sum);
}

// Turns a bag's dots[i] = out_grad . row(ids[i]) into its weights' gradients, through the divisor too.
template <class T>
PADDLE_EXT_ANYWHERE void dots_to_weight_grads(const Bags& bags, const T* weights, int64_t bag, T* dots) {
  if (bags.mode == Mode::kSum) return;
  const int64_t begin = bags.offsets[bag], end = bags.offsets[bag + 1];
  const double by = divisor(bags, weights, bag);
  double grad_dot_sum = 0;
  for (int64_t i = begin; i < end; ++i)
    grad_dot_sum += bags.ids[i] == bags.padding ? 0 : double(weights[i]) * dots[i];
  for (int64_t i = begin; i < end; ++i) {
    const double divisor_slope = bags.mode == Mode::kMean ? 1 : weights[i] / by;
    const bool counts = bags.ids[i] != bags.padding && by != 0;
    dots[i] = counts ? (dots[i] - grad_dot_sum / by * divisor_slope) / by : 0;
  }
}

[[noreturn]] inline void fail_id(const Bags& bags, int64_t table, int64_t position, int64_t id,
                                 int64_t rows) {
  const bool several = bags.tables > 1;
  fail(Error::kIndex, several ? "ids" : "x", " holds the id ", id, " at position ", position,
       ", outside [0, ", rows, ")", several ? " of table " + describe(table) : "");
}

// Rescales, in place, each looked-up row of a single table whose norm exceeds max_norm. A bad id leaves every
// row as it was.
template <class S>
struct Renorm {
  Problem<S> problem;
  double max_norm, norm_type;
};

template <class S>
struct Forward {
  Problem<S> problem;
  Value<S>* out;
  int32_t* winners;  // For max and min, the position of each output's id, or -1. May be null.
};

// The gradient of the per-sample weights.
template <class S>
struct WeightsBackward {
  Problem<S> problem;
  const Value<S>* out_grad;
  Wide<S>* weights_grad;
};

// What the three forms of the tables' gradient share. Each row's gradient is summed over its repeats.
template <class S>
struct Upstream {
  Problem<S> problem;
  const S* out_grad;
  const int32_t* winners;
  bool scale_by_frequency;
  double scale;
};

// For a single table.
template <class S>
struct DenseBackward {
  Upstream<S> upstream;
  S* table_grad;
};

// Memory for one table's touched rows, which are known only after sorting.
template <class S>
struct RowsOutput {
  int64_t* rows;
  S* values;
};

template <class S>
struct RowsBackward {
  Upstream<S> upstream;
  // Called once with each table's number of touched rows. Fills in where each table's result goes.
  void (*reserve)(void* context, const int64_t* counts, RowsOutput<S>* outputs);
  void* context;
};

enum class Optimizer { kSgd, kAdagrad, kRowwiseAdagrad };
constexpr double kAdagradEpsilon = 1e-8;

// How one table is updated. Its rows' gradients first gain l2 * w + l1 * sign(w).
template <class T>
struct TableStep {
  T learning_rate, l1, l2;
  T* accumulator;  // [rows, dim] for Adagrad, [rows] for the row-wise form.
  int64_t* steps;  // Counts the updates that touched the table. With `number`, it seeds the rounding.
  int64_t number;
};

// Updates the touched rows in place, except in tables whose data is null. A bad id leaves every table as it
// was.
template <class S>
struct FusedUpdate {
  Upstream<S> upstream;
  Optimizer optimizer;
  const TableStep<Wide<S>>* steps;  // By table, in host memory.
};

}  // namespace paddle_ext::embedding_bag
