// Both losses are bound by memory: each pass reads its inputs once and keeps nothing of their size.
#include "core/math.h"
#include "kl_div/kl_div.h"

namespace paddle_ext::PADDLE_EXT_TARGET {
namespace {

using namespace kl_div;

// Sums run this far in the wide type, and are then merged in double. Two segments fit in the first cache.
constexpr int64_t kSegment = 2048;

// Calls body(std::bool_constant<flag>).
template <class Body>
void with_flag(bool flag, const Body& body) {
  flag ? body(std::true_type{}) : body(std::false_type{});
}

// The label as p and log p. Where it is absent, both the loss and its gradients are 0.
template <bool kLogTarget, class T>
struct Label {
  PADDLE_EXT_INLINE explicit Label(Vec<T> stored)
      : p(kLogTarget ? exp(stored) : stored), log_p(kLogTarget ? stored : log(stored)), stored_(stored) {}

  PADDLE_EXT_INLINE Vec<T> unless_absent(Vec<T> value) const {
    return stored_ <= (kLogTarget ? -kInfinity<T> : 0) ? Vec<T>{} : value;
  }

  // An infinite gap stays infinite even where p has underflowed.
  PADDLE_EXT_INLINE Vec<T> times_p(Vec<T> gap) const {
    return kLogTarget ? (gap == kInfinity<T> ? gap : p * gap) : p * gap;
  }

  Vec<T> p, log_p;

 private:
  Vec<T> stored_;
};

template <class X, class Y>
Partial scan_segment(const X* input, const Y* label, int64_t size, Wide<X> scale) {
  using T = Wide<X>;
  Lanes<T> input_maxima(kLowest<T>), label_maxima(kLowest<T>), input_sum, label_sum, weighted_gap, widest_gap;
  for_lanes<T>(size, [&](int64_t at, auto n, int part) PADDLE_EXT_LAMBDA {
    input_maxima.part[part] = max(pad(load(input + at, n), n, kLowest<T>), input_maxima.part[part]);
    label_maxima.part[part] = max(pad(load(label + at, n), n, kLowest<T>), label_maxima.part[part]);
  });
  const T input_max = input_maxima.largest(), label_max = label_maxima.largest();
  for_lanes<T>(size, [&](int64_t at, auto n, int part) PADDLE_EXT_LAMBDA {
    prefetch(input, at + size);
    prefetch(label, at + size);
    const Vec<T> x = pad(load(input + at, n) - input_max, n, -kInfinity<T>);
    const Vec<T> y = pad(load(label + at, n) - label_max, n, -kInfinity<T>), p = exp(y * scale);
    input_sum.part[part] += exp(x * scale);
    label_sum.part[part] += p;
    weighted_gap.part[part] = fma(p, p > 0 ? y - x : Vec<T>{}, weighted_gap.part[part]);
    widest_gap.part[part] = max(y - x, widest_gap.part[part]);
  });
  return {input_max,       label_max,          input_sum.sum(),
          label_sum.sum(), weighted_gap.sum(), widest_gap.largest() == kInfinity<T>};
}

struct VectorMath {
  static void exp(double& a, double& b) { assign(a, b, PADDLE_EXT_TARGET::exp(Vec<double>{a, b})); }
  static void log(double& a, double& b) { assign(a, b, PADDLE_EXT_TARGET::log(Vec<double>{a, b})); }
  static void assign(double& a, double& b, Vec<double> both) { a = both[0], b = both[1]; }
};

// The sum of p (e^d - 1 - d). An error in either normaliser changes it only to second order.
template <class X, class Y, class T>
T divergence_without_cancellation(const X* input, const Y* label, int64_t size, T scale, RowSummary<T> row) {
  Lanes<T> sum;
  for_lanes<T>(size, [&](int64_t at, auto n, int part) PADDLE_EXT_LAMBDA {
    const Vec<T> x = pad(load(input + at, n) - row.input_max, n, -kInfinity<T>);
    const Vec<T> y = pad(load(label + at, n) - row.label_max, n, -kInfinity<T>);
    const Vec<T> q = exp(x * scale - row.input_log_sum), p = exp(y * scale - row.label_log_sum);
    const Vec<T> d = (x - y) * scale - (row.input_log_sum - row.label_log_sum);
    const Vec<T> far = p > 0 ? q - p - p * d : q;
    sum.part[part] += abs(d) < T(kSeriesReach) ? p * d * d * exp_series(d) : far;
  });
  return sum.sum();
}

// Calls body(segment, row, first element, elements). Long rows are shared among threads, short ones grouped.
template <class Problem, class Body>
void for_segments(const Problem& p, const Body& body) {
  const int64_t per_row = ceil_div(p.classes, kSegment);
  const int64_t grain = rows_per_task(lesser(p.classes, kSegment) + 64);
  parallel_blocks(p.rows * per_row, grain, [&](int64_t begin, int64_t end) {
    for (int64_t segment = begin; segment < end; ++segment) {
      const int64_t row = segment / per_row, first = segment % per_row * kSegment;
      body(segment, row, row * p.classes + first, lesser(kSegment, p.classes - first));
    }
  });
}

}  // namespace

template <class X, class Y>
void kernel(Target, const kl_div::Forward<X, Y>& args) {
  using T = Wide<X>;
  const int64_t size = args.problem.size;
  const auto sums = Buffer<double>::zeros(ceil_div(size, kTaskElements));
  with_flag(args.problem.log_target, [&](auto log_target) {
    parallel_blocks(size, kTaskElements, [&](int64_t begin, int64_t end) {
      const Writer writer(args.loss.each ? size * sizeof(X) : 0);
      for (int64_t first = begin; first < end; first += kSegment) {
        const X* input = args.problem.input + first;
        const Y* label = args.problem.label + first;
        X* each = args.loss.each ? args.loss.each + first : nullptr;
        Lanes<T> sum;
        for_lanes<T>(lesser(kSegment, end - first), [&](int64_t at, auto n, int part) PADDLE_EXT_LAMBDA {
          prefetch(input, at + kSegment / 2);
          prefetch(label, at + kSegment / 2);
          const Label<decltype(log_target)::value, T> y(load(label + at, n));
          const Vec<T> loss = y.unless_absent(y.times_p(y.log_p - load(input + at, n)));
          if (each) writer(each + at, loss, n);
          sum.part[part] += pad(loss, n, 0);
        });
        sums[begin / kTaskElements] += sum.sum();
      }
    });
  });
  double total = 0;
  for (int64_t i = 0; i < sums.size(); ++i) total += sums[i];
  if (args.loss.total) *args.loss.total = total / args.loss.divisor;
}

template <class X, class Y>
void kernel(Target, const kl_div::Backward<X, Y>& args) {
  using T = Wide<X>;
  const Vec<T> shared = splat(args.loss_grad.shared_gradient());
  with_flag(args.problem.log_target, [&](auto log_target) {
    parallel_blocks(args.problem.size, kTaskElements, [&](int64_t begin, int64_t end) {
      const auto [p, loss_grad, input_grad, label_grad] = args;
      const Writer writer(p.size * sizeof(X));
      const auto body = [&, p = p, each = loss_grad.each, dx = input_grad, dy = label_grad](
                            int64_t at, auto n) PADDLE_EXT_LAMBDA {
        at += begin;
        prefetch(p.label, at + kSegment / 2);
        const Label<decltype(log_target)::value, T> y(load(p.label + at, n));
        const Vec<T> upstream = each ? load(each + at, n) : shared;
        if (dx) writer(dx + at, y.unless_absent(-y.p * upstream), n);
        if (dy) {
          const Vec<T> slope = y.log_p - load(p.input + at, n) + 1;
          writer(dy + at, y.unless_absent((log_target ? y.times_p(slope) : slope) * upstream), n);
        }
      };
      for_vectors<T>(end - begin, body);
    });
  });
}

template <class X, class Y>
void kernel(Target, const kl_div::LogitsForward<X, Y>& args) {
  using T = Wide<X>;
  const LogitsProblem<X, Y>& p = args.problem;
  const T scale = 1 / p.temperature;
  const int64_t per_row = ceil_div(p.classes, kSegment);
  const auto kept = [&](int64_t row) { return !p.mask || p.mask[row]; };

  const Buffer<Partial> partials(p.rows * per_row);
  for_segments(p, [&](int64_t segment, int64_t row, int64_t first, int64_t size) {
    if (kept(row)) partials[segment] = scan_segment(p.input + first, p.label + first, size, scale);
  });
  parallel_blocks(p.rows, rows_per_task(64 * per_row), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      args.summaries[row] =
          merge_segments<T, VectorMath>(partials.data() + row * per_row, kept(row) ? per_row : 0, scale);
    }
  });
  const Buffer<double> refined(partials.size());
  for_segments(p, [&](int64_t segment, int64_t row, int64_t first, int64_t size) {
    if (!args.summaries[row].cancels()) return;
    refined[segment] =
        divergence_without_cancellation(p.input + first, p.label + first, size, scale, args.summaries[row]);
  });

  double total = 0;
  for (int64_t row = 0; row < p.rows; ++row) {
    const T divergence = args.summaries[row].refine(refined.data() + row * per_row, per_row);
    if (args.loss.each) args.loss.each[row] = narrow<X>(divergence);
    total += divergence;
  }
  if (args.loss.total) *args.loss.total = total / args.loss.divisor;
}

// The input's gradient is (q - p) / temperature, and the label's p (log p - log q - divergence) /
// temperature.
template <class X, class Y>
void kernel(Target, const kl_div::LogitsBackward<X, Y>& args) {
  using T = Wide<X>;
  const LogitsProblem<X, Y>& problem = args.problem;
  const T scale = 1 / problem.temperature, shared = args.loss_grad.shared_gradient();
  for_segments(problem, [&](int64_t, int64_t index, int64_t first, int64_t size) {
    const RowSummary<T> row = args.summaries[index];
    const X* input = problem.input + first;
    const Y* label = problem.label + first;
    X* input_grad = args.input_grad ? args.input_grad + first : nullptr;
    Y* label_grad = args.label_grad ? args.label_grad + first : nullptr;
    if (row.is_dropped()) {
      if (input_grad) memset(input_grad, 0, size * sizeof(X));
      if (label_grad) memset(label_grad, 0, size * sizeof(Y));
      return;
    }
    const T upstream = (args.loss_grad.each ? widen(args.loss_grad.each[index]) : shared) * scale;
    const Writer writer(size < kSegment / 4 ? 0 : problem.rows * problem.classes * sizeof(X));
    for_vectors<T>(size, [&, scale](int64_t at, auto n) PADDLE_EXT_LAMBDA {
      prefetch(input, at + kSegment / 2);
      prefetch(label, at + kSegment / 2);
      const Vec<T> log_q = (load(input + at, n) - row.input_max) * scale - row.input_log_sum;
      const Vec<T> log_p = (load(label + at, n) - row.label_max) * scale - row.label_log_sum, p = exp(log_p);
      if (input_grad) writer(input_grad + at, (exp(log_q) - p) * upstream, n);
      if (label_grad)
        writer(label_grad + at, p == 0 ? p : p * (log_p - log_q - row.divergence) * upstream, n);
    });
  });
}

}  // namespace paddle_ext::PADDLE_EXT_TARGET

PADDLE_EXT_KL_DIV_KERNELS(PADDLE_EXT_EXPORT);
