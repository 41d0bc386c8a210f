// Looks up bags of rows and reduces each bag. A feature is a batch of bags that read one table, and several
// features may share a table. Rows are added in the order of their ids.
#pragma once

#include <vector>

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

// A bag is summed in runs of this many positions, which are then added in order. So rounding does not grow
// with its length, and a GPU can share out a long one and still give the same bits.
constexpr int64_t kRun = 1024;

// Bag b of feature f holds ids[offset(f * batch + b), offset(f * batch + b + 1)). The ids have not been
// checked.
struct Bags {
  const int64_t* ids;
  const int64_t* offsets;
  int64_t features, batch, size;
  // The CPU gets every offset, checked. A GPU may get them unchecked and without the last, or else null for
  // bags that all have one length.
  bool has_last = true;

  PADDLE_EXT_ANYWHERE int64_t count() const { return features * batch; }
};

template <class S>
struct Table {
  S* data;
  int64_t rows, dim;
};

// How a bag is reduced.
struct Pooling {
  int64_t padding;
  Mode mode;

  PADDLE_EXT_ANYWHERE bool divides() const { return mode == Mode::kMean || mode == Mode::kSqrtn; }
  PADDLE_EXT_ANYWHERE bool pads(int64_t id) const { return id == padding && padding != kNoPadding; }
  PADDLE_EXT_ANYWHERE bool picks_winners() const { return mode == Mode::kMax || mode == Mode::kMin; }
  PADDLE_EXT_ANYWHERE bool sums() const { return !picks_winners(); }
};

// Its bags read the table numbered `table`, and fill `dim` columns of the output, starting at `column`.
template <class S>
struct Feature : Table<S>, Pooling {
  int32_t table;
  int64_t column;
};

// Its lists are in host memory.
template <class S>
struct Problem {
  Bags bags;
  std::vector<Table<S>> tables;
  std::vector<Feature<S>> features;
  const Wide<S>* weights = nullptr;  // One per id, or null.
  int64_t width = 0;                 // The output's columns.

  void add_feature(int32_t table, Pooling pooling) {
    features.push_back({tables[table], pooling, table, width});
    width += tables[table].dim;
  }

  bool any(bool (Pooling::*holds)() const) const {
    for (const Pooling& pooling : features) {
      if ((pooling.*holds)()) return true;
    }
    return false;
  }
};

// What the ids in [begin, end) add to their bag's mass: their count, or the sum of their weights or squares.
template <class T>
PADDLE_EXT_ANYWHERE double mass_of(Pooling pooling, const int64_t* ids, const T* weights, int64_t begin,
                                   int64_t end) {
  if (weights) {
    double sum = 0;
    for (int64_t i = begin; i < end; ++i) {
      if (!pooling.pads(ids[i]))
        sum += pooling.mode == Mode::kMean ? weights[i] : double(weights[i]) * weights[i];
    }
    return sum;
  }
  int64_t count = end - begin;
  if (pooling.padding != kNoPadding) {
    for (int64_t i = begin; i < end; ++i) count -= ids[i] == pooling.padding;
  }
  return count;
}

// What a bag's weighted sum is divided by. A bag whose divisor is 0 gives zeros and no gradient.
PADDLE_EXT_ANYWHERE double divisor_of(Mode mode, double mass) {
  return mode == Mode::kMean ? mass : mode == Mode::kSqrtn ? __builtin_sqrt(mass) : 1;
}

// On the CPU.
template <class T>
T divisor(Pooling pooling, const Bags& bags, const T* weights, int64_t bag) {
  if (!pooling.divides()) return 1;
  double mass = 0;
  for (int64_t first = bags.offsets[bag], end = bags.offsets[bag + 1]; first < end; first += kRun)
    mass += mass_of(pooling, bags.ids, weights, first, lesser(end, first + kRun));
  return divisor_of(pooling.mode, mass);
}

// dots[i] is out_grad . row(ids[i]).
template <class T>
PADDLE_EXT_ANYWHERE double weighted_dots_of(Pooling pooling, const int64_t* ids, const T* weights,
                                            const T* dots, int64_t begin, int64_t end) {
  double sum = 0;
  for (int64_t i = begin; i < end; ++i) sum += pooling.pads(ids[i]) ? 0 : double(weights[i]) * dots[i];
  return sum;
}

// The gradient of a weight in a bag that is divided `by` something, through that divisor too.
PADDLE_EXT_ANYWHERE double weight_gradient(Mode mode, double weight, double dot, double by,
                                           double weighted_dots) {
  const double divisor_slope = mode == Mode::kMean ? 1 : weight / by;
  return by == 0 ? 0 : (dot - weighted_dots / by * divisor_slope) / by;
}

// What can be wrong with the offsets and ids, in the order in which it is reported.
enum Flaw { kFirstOffset, kDecreasingOffset, kOffsetPastEnd, kLastOffset, kBadId };

// For a bad id, `limit` is its table's rows, and `table` is -1 if there is only one feature. For a decreasing
// offset `limit` is the one before, and otherwise the number of ids.
[[noreturn]] inline void fail_at(Flaw flaw, int64_t position, int64_t value, int64_t limit,
                                 int64_t table = -1) {
  if (flaw == kFirstOffset) fail(Error::kValue, "offsets[0] must be 0, got ", value);
  if (flaw == kDecreasingOffset)
    fail(Error::kValue, "offsets must not decrease, but offsets[", position, "] = ", value, " follows ",
         limit);
  if (flaw == kOffsetPastEnd)
    fail(Error::kValue, "offsets[", position, "] = ", value, " is past the ", limit, " ids");
  if (flaw == kLastOffset)
    fail(Error::kValue, "the last of offsets is ", value, ", which leaves ", limit - value, " of ", limit,
         " ids in no bag");
  fail(Error::kIndex, table < 0 ? "x" : "ids", " holds the id ", value, " at position ", position,
       ", outside [0, ", limit, ")", table < 0 ? "" : " of table " + describe(table));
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
  int32_t* winners;      // For max and min, the position of each output's id, or -1. May be null.
  bool trusted = false;  // The ids are another kernel's, so a GPU does not wait to report a bad one.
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

template <class S>
struct DenseBackward {
  Upstream<S> upstream;
  std::vector<S*> table_grads;  // Null for one that is not needed.
};

// Memory for one table's touched rows, which are known only after sorting.
template <class S>
struct RowsOutput {
  int64_t* rows;  // In host memory, where Paddle keeps a gradient's rows.
  S* values;
};

template <class S>
struct RowsBackward {
  Upstream<S> upstream;
  // Called once with each table's number of touched rows. Fills in where each table's result goes.
  void (*reserve)(void* context, const int64_t* counts, RowsOutput<S>* outputs);
  void* context;
};

}  // namespace paddle_ext::embedding_bag
