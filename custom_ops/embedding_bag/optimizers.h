// The fused optimizers, for every processor. A row with the gradient g becomes
//
//   w * (1 - learning_rate * weight_decay) - rate * direction.
//
// A rule says what states it keeps, and how they give the rate and the direction. Python allocates the
// states, from its own list in optimizers.py.
#pragma once

#include <algorithm>
#include <cmath>

#include "core/math.h"
#include "embedding_bag/embedding_bag.h"

namespace paddle_ext::embedding_bag {

constexpr double kEpsilon = 1e-8;
constexpr int kMostStates = 2;

// How one table is updated. Its rows' gradients first gain l2 * w + l1 * sign(w).
template <class T>
struct TableStep {
  T learning_rate, l1, l2;
  T kept;                  // 1 - learning_rate * weight_decay
  T* states[kMostStates];  // [rows, dim] each, or [rows] for a rule that is row-wise.
  int64_t* steps;          // Counts the updates that touched the table. With `number`, it seeds the rounding.
  int64_t number;
  bool frozen;
};

struct Betas {
  double first, second;
};

// What is the same for all of a table's rows in one update.
template <class T>
struct Schedule {
  T rate;
  T first_share, second_share, second_correction;  // Only Adam uses these.
};

struct Sgd {
  static constexpr const char* kName = "sgd";
  static constexpr int kStates = 0;
  static constexpr bool kRowWise = false;

  // `step` counts the table's updates, from 1.
  template <class T>
  PADDLE_EXT_FORMULA static Schedule<T> schedule(T learning_rate, Betas, int64_t /*step*/) {
    return {learning_rate, 0, 0, 0};
  }

  // Only for a rule that is row-wise: it advances the row's state.
  template <class T>
  PADDLE_EXT_FORMULA static T row_rate(T rate, T /*mean_square*/, T& /*state*/) {
    return rate;
  }

  // Unless the rule is row-wise, it advances these elements' states.
  template <class Math, class V>
  PADDLE_EXT_FORMULA static V direction(V grad, V* /*states*/, const Schedule<Lane<V>>&) {
    return grad;
  }
};

struct Adagrad : Sgd {
  static constexpr const char* kName = "adagrad";
  static constexpr int kStates = 1;

  template <class Math, class V>
  PADDLE_EXT_FORMULA static V direction(V grad, V* squares, const Schedule<Lane<V>>&) {
    *squares = Math::fma(grad, grad, *squares);
    return grad / (Math::sqrt(*squares) + Lane<V>(kEpsilon));
  }
};

struct RowwiseAdagrad : Sgd {
  static constexpr const char* kName = "rowwise_adagrad";
  static constexpr int kStates = 1;
  static constexpr bool kRowWise = true;

  template <class T>
  PADDLE_EXT_FORMULA static T row_rate(T rate, T mean_square, T& squares) {
    squares += mean_square;
    return rate / (std::sqrt(squares) + T(kEpsilon));
  }
};

struct Adam : Sgd {
  static constexpr const char* kName = "adam";
  static constexpr int kStates = 2;

  template <class T>
  PADDLE_EXT_FORMULA static Schedule<T> schedule(T learning_rate, Betas betas, int64_t step) {
    // The powers are found by squaring, because pow's bits differ from library to library.
    Betas powers{1, 1}, squares = betas;
    for (int64_t left = greater(1, step); left > 0; left /= 2) {
      if (left % 2) powers = {powers.first * squares.first, powers.second * squares.second};
      squares = {squares.first * squares.first, squares.second * squares.second};
    }
    return {T(learning_rate / (1 - powers.first)), T(1 - betas.first), T(1 - betas.second),
            T(1 / __builtin_sqrt(1 - powers.second))};
  }

  template <class Math, class V>
  PADDLE_EXT_FORMULA static V direction(V grad, V* moments, const Schedule<Lane<V>>& now) {
    moments[0] = Math::fma(Math::splat(now.first_share), grad - moments[0], moments[0]);
    moments[1] = Math::fma(Math::splat(now.second_share), grad * grad - moments[1], moments[1]);
    return moments[0] / (Math::sqrt(moments[1]) * now.second_correction + Lane<V>(kEpsilon));
  }
};

template <class... Rules>
struct RuleList {
  static constexpr int kStates[] = {Rules::kStates...};
  static constexpr bool kRowWise[] = {Rules::kRowWise...};

  static int named(const std::string& name) {
    const std::string names[] = {Rules::kName...};
    const size_t number = std::find(std::begin(names), std::end(names), name) - names;
    require(number < sizeof...(Rules), "unknown optimizer '", name, "'");
    return number;
  }

  // Calls body(rule), for the rule at that place in the list.
  template <class Body>
  PADDLE_EXT_FORMULA static void with(int number, const Body& body) {
    int place = 0;
    ((place++ == number ? body(Rules{}) : void()), ...);
  }
};
using Optimizers = RuleList<Sgd, Adagrad, RowwiseAdagrad, Adam>;

// Updates the touched rows in place. A bad id leaves every table as it was.
template <class S>
struct FusedUpdate {
  Upstream<S> upstream;
  int optimizer;                    // The rule's index in Optimizers.
  const TableStep<Wide<S>>* steps;  // By table, in host memory.
  Betas betas = {};
};

template <class S>
struct RowGradient {
  Table<S> table;
  const int64_t* rows;  // Ascending, and within the table.
  const S* gradients;
  int64_t count;
};

// The same update on the CPU, from gradients that are already summed by row.
template <class S>
struct RowsUpdate {
  const RowGradient<S>* tables;
  int64_t count;
  int optimizer;
  const TableStep<Wide<S>>* steps;
  Betas betas;
};

// The step of Paddle's SGD for a row-sparse gradient, on the CPU, where Paddle's own kernel has one thread.
template <class T>
struct Descent : RowGradient<T> {
  T learning_rate;
};

}  // namespace paddle_ext::embedding_bag
