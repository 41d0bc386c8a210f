// The KL losses are bound by memory: each pass reads its inputs once and keeps nothing of their size.
#include "core/cpu/math.h"
#include "kl_div/formulas.h"
#include "kl_div/mixture.h"

namespace paddle_ext::PADDLE_EXT_TARGET {
namespace {

using namespace kl_div;

// Sums run this far in the wide type, and are then merged in double. Two segments fit in the first cache.
constexpr int64_t kSegment = 2048;

// Calls body(std::bool_constant<flag>).
template <class Body>
void with_flag(bool flag, const Body& body) {
  if (flag) {
    body(std::true_type{});
  } else {
    body(std::false_type{});
  }
}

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
    const Vec<T> y = pad(load(label + at, n) - label_max, n, -kInfinity<T>);
    add_logits<Math>(x, y, scale, input_sum.part[part], label_sum.part[part], weighted_gap.part[part],
                     widest_gap.part[part]);
  });
  return {input_max, label_max, input_sum.sum(), label_sum.sum(), weighted_gap.sum(), widest_gap.largest()};
}

template <class X, class Y, class T>
T divergence_without_cancellation(const X* input, const Y* label, int64_t size, T scale, RowSummary<T> row) {
  Lanes<T> sum;
  for_lanes<T>(size, [&](int64_t at, auto n, int part) PADDLE_EXT_LAMBDA {
    const Vec<T> x = pad(load(input + at, n) - row.input_max, n, -kInfinity<T>);
    const Vec<T> y = pad(load(label + at, n) - row.label_max, n, -kInfinity<T>);
    sum.part[part] += positive_term<Math>(x, y, scale, row);
  });
  return sum.sum();
}

// Calls body(mixture, at, count, part) over a segment. Each element has an exp, then a log, then another exp
// to wait for. In three short loops, the processor can work on several vectors at once.
template <class X, class Y, class T, class Body>
PADDLE_EXT_INLINE void for_mixtures(const X* input, const Y* label, int64_t size, T scale,
                                    const RowSummary<T> row, const Shares<T> shares, const Body& body) {
  const auto ratio_at = [=](int64_t at, auto n) PADDLE_EXT_LAMBDA {
    return LogRatio<Vec<T>>(pad(load(input + at, n) - row.input_max, n, -kInfinity<T>),
                            pad(load(label + at, n) - row.label_max, n, -kInfinity<T>), scale, row, shares);
  };
  Vec<T> expm1s[kSegment / kLanes<T>], logs[kSegment / kLanes<T>];
  for_vectors<T>(size, [&](uint64_t at, auto n) PADDLE_EXT_LAMBDA {
    prefetch(input, at + kSegment);
    expm1s[at / kLanes<T>] = ratio_at(at, n).template expm1<Math>();
  });
  for (int64_t v = 0; v < ceil_div(size, kLanes<T>); ++v) {
    prefetch(label, v * kLanes<T> + kSegment);
    logs[v] = log_m_over_a<Math>(expm1s[v], shares);
  }
  for_lanes<T>(size, [&](uint64_t at, auto n, int part) PADDLE_EXT_LAMBDA {
    body(Mixture<Math, Vec<T>>(ratio_at(at, n), shares, expm1s[at / kLanes<T>], logs[at / kLanes<T>]), at, n,
         part);
  });
}

template <class X, class Y, class T>
MixtureSums<double> sum_mixture(const X* input, const Y* label, int64_t size, T scale,
                                const RowSummary<T> row, const Shares<T> shares) {
  Lanes<T> loss, of_input, of_label;
  for_mixtures(input, label, size, scale, row, shares,
               [&](const auto& mixture, int64_t, auto, int part) PADDLE_EXT_LAMBDA {
                 const MixtureSums<Vec<T>> terms = mixture.terms();
                 loss.part[part] += terms.loss;
                 of_input.part[part] += terms.of_input;
                 of_label.part[part] += terms.of_label;
               });
  return {loss.sum(), of_input.sum(), of_label.sum()};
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
          const Label<Math, Vec<T>> y(load(label + at, n), log_target);
          const Vec<T> loss = y.loss(load(input + at, n));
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
      const X *input = args.problem.input, *each = args.loss_grad.each;
      const Y* label = args.problem.label;
      X* input_grad = args.input_grad;
      Y* label_grad = args.label_grad;
      const Writer writer(args.problem.size * sizeof(X));
      for_vectors<T>(end - begin, [&](int64_t offset, auto n) PADDLE_EXT_LAMBDA {
        const int64_t at = begin + offset;
        prefetch(label, at + kSegment / 2);
        const Label<Math, Vec<T>> y(load(label + at, n), log_target);
        const Vec<T> upstream = each ? load(each + at, n) : shared;
        if (input_grad) writer(input_grad + at, y.input_grad(upstream), n);
        if (label_grad) writer(label_grad + at, y.label_grad(load(input + at, n), upstream), n);
      });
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
          merge_segments<Math, T>(partials.data() + row * per_row, kept(row) ? per_row : 0, scale);
    }
  });
  const Buffer<double> refined(args.mixtures ? 0 : partials.size());
  const Buffer<MixtureSums<double>> mixed(args.mixtures ? partials.size() : 0);
  for_segments(p, [&](int64_t segment, int64_t row, int64_t first, int64_t size) {
    const RowSummary<T> summary = args.summaries[row];
    if (args.mixtures && !summary.is_dropped()) {
      mixed[segment] = sum_mixture(p.input + first, p.label + first, size, scale, summary, Shares<T>(p.beta));
    } else if (summary.cancels()) {
      refined[segment] =
          divergence_without_cancellation(p.input + first, p.label + first, size, scale, summary);
    }
  });

  double total = 0;
  for (int64_t row = 0; row < p.rows; ++row) {
    if (args.mixtures)
      args.mixtures[row] = merge_mixtures(args.summaries[row], mixed.data() + row * per_row, per_row);
    const T divergence = args.mixtures ? args.mixtures[row].loss
                                       : args.summaries[row].refine(refined.data() + row * per_row, per_row);
    if (args.loss.each) args.loss.each[row] = narrow<X>(divergence);
    total += divergence;
  }
  if (args.loss.total) *args.loss.total = total / args.loss.divisor;
}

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
    if (args.mixtures) {
      const MixtureSums<T> sums = args.mixtures[index];
      return for_mixtures(input, label, size, scale, row, Shares<T>(problem.beta),
                          [&](const auto& mixture, int64_t at, auto n, int) PADDLE_EXT_LAMBDA {
                            if (input_grad) writer(input_grad + at, mixture.input_grad(sums, upstream), n);
                            if (label_grad) writer(label_grad + at, mixture.label_grad(sums, upstream), n);
                          });
    }
    for_vectors<T>(size, [&, scale](int64_t at, auto n) PADDLE_EXT_LAMBDA {
      prefetch(input, at + kSegment / 2);
      prefetch(label, at + kSegment / 2);
      const LogitSlopes<Math, Vec<T>> slopes(load(input + at, n), load(label + at, n), scale, row);
      if (input_grad) writer(input_grad + at, slopes.input_grad(upstream), n);
      if (label_grad) writer(label_grad + at, slopes.label_grad(upstream), n);
    });
  });
}

}  // namespace paddle_ext::PADDLE_EXT_TARGET

PADDLE_EXT_KL_DIV_KERNELS(PADDLE_EXT_EXPORT, Forward);
PADDLE_EXT_KL_DIV_KERNELS(PADDLE_EXT_EXPORT, Backward);
PADDLE_EXT_KL_DIV_KERNELS(PADDLE_EXT_EXPORT, LogitsForward);
PADDLE_EXT_KL_DIV_KERNELS(PADDLE_EXT_EXPORT, LogitsBackward);
