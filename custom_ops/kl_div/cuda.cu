// A block takes one segment of elements. Segments' sums are merged in a fixed order by a later kernel.
#include "core/cuda_kernel.cuh"
#include "kl_div/kl_div.h"

namespace paddle_ext::kl_div {
namespace {

using cuda::kFoldSteps;
using cuda::kThreads;

constexpr int64_t kSegment = 4096;

// A flat tensor is one row.
struct Segments {
  int64_t rows, columns;

  PADDLE_EXT_ANYWHERE int64_t per_row() const { return ceil_div(columns, kSegment); }
  PADDLE_EXT_ANYWHERE int64_t count() const { return rows * per_row(); }
  PADDLE_EXT_ANYWHERE int64_t row(int64_t segment) const { return segment / per_row(); }

  // Calls body(offset) for each of a thread's packets. Neighbouring threads get neighbouring packets.
  template <int kCount, class Body>
  PADDLE_EXT_ANYWHERE void each(int64_t segment, int thread, const Body& body) const {
    const int64_t first = segment % per_row() * kSegment, size = lesser(kSegment, columns - first);
    const int64_t start = row(segment) * columns + first;
    PADDLE_EXT_DEVICE_UNROLL
    for (int i = 0; i < kSegment / (kThreads * kCount); ++i) {
      const int at = (i * kThreads + thread) * kCount;
      if (at < size) body(start + at);
    }
  }
};

// sums[block] = the sum of term(block, thread).
template <class Term>
struct SumBlocks {
  static constexpr int kPhases = kFoldSteps + 2;
  using Shared = double[kThreads];
  PADDLE_EXT_ANYWHERE void operator()(int phase, int64_t block, int thread, Shared& shared) const {
    if (phase == 0) shared[thread] = term(block, thread);
    if (phase > 0 && phase <= kFoldSteps) cuda::fold(phase - 1, thread, shared);
    if (phase > kFoldSteps && thread == 0) sums[block] = shared[0];
  }
  Term term;
  double* sums;
};

struct Strided {
  PADDLE_EXT_ANYWHERE double operator()(int64_t, int thread) const {
    double sum = 0;
    for (int64_t i = thread; i < count; i += kThreads) sum += values[i];
    return sum;
  }
  const double* values;
  int64_t count;
};

template <class X>
struct Divide {
  PADDLE_EXT_ANYWHERE void operator()(int64_t) const { *loss.total = *sum / loss.divisor; }
  Loss<X> loss;
  const double* sum;
};

template <class X>
void write_total(const Loss<X>& loss, const double* values, int64_t count, void* stream) {
  if (!loss.total) return;
  const cuda::Array<double> sum(1, stream);
  cuda::launch(SumBlocks<Strided>{{values, count}, sum.data}, 1, stream);
  cuda::launch_items(Divide<X>{loss, sum.data}, 1, stream);
}

template <class T>
struct Label {
  PADDLE_EXT_ANYWHERE Label(T stored, bool log_target)
      : absent(stored <= (log_target ? -kInfinity<T> : 0)),
        p(log_target ? std::exp(stored) : stored),
        log_p(log_target ? stored : std::log(stored)) {}
  PADDLE_EXT_ANYWHERE T times_p(T gap) const { return gap == kInfinity<T> ? gap : p * gap; }

  bool absent;
  T p, log_p;
};

template <int kCount, class X, class Y>
struct Losses {
  PADDLE_EXT_ANYWHERE double operator()(int64_t segment, int thread) const {
    Wide<X> sum = 0;
    Segments{1, args.problem.size}.each<kCount>(segment, thread, [&](int64_t at) {
      auto loss = cuda::load<kCount>(args.problem.input + at);
      const auto label = cuda::load<kCount>(args.problem.label + at);
      for (int i = 0; i < kCount; ++i) {
        const Label<Wide<X>> y(label.at[i], args.problem.log_target);
        sum += loss.at[i] = y.absent ? 0 : y.times_p(y.log_p - loss.at[i]);
      }
      if (args.loss.each) cuda::store(args.loss.each + at, loss);
    });
    return sum;
  }
  Forward<X, Y> args;
};

template <int kCount, class X, class Y>
struct Gradients {
  PADDLE_EXT_ANYWHERE void operator()(int64_t item) const {
    using Values = cuda::Packet<Wide<X>, kCount>;
    const Problem<X, Y>& p = args.problem;
    const Wide<X> shared = args.loss_grad.shared_gradient();
    Segments{1, p.size}.each<kCount>(item / kThreads, item % kThreads, [&](int64_t at) {
      const Values label = cuda::load<kCount>(p.label + at),
                   input = args.label_grad ? cuda::load<kCount>(p.input + at) : Values{};
      const Values each = args.loss_grad.each ? cuda::load<kCount>(args.loss_grad.each + at) : Values{};
      Values input_grad, label_grad;
      for (int i = 0; i < kCount; ++i) {
        const Label<Wide<X>> y(label.at[i], p.log_target);
        const Wide<X> upstream = args.loss_grad.each ? each.at[i] : shared, slope = y.log_p - input.at[i] + 1;
        input_grad.at[i] = y.absent ? 0 : -y.p * upstream;
        label_grad.at[i] = y.absent ? 0 : (p.log_target ? y.times_p(slope) : slope) * upstream;
      }
      if (args.input_grad) cuda::store(args.input_grad + at, input_grad);
      if (args.label_grad) cuda::store(args.label_grad + at, label_grad);
    });
  }
  Backward<X, Y> args;
};

// Calls body(input, label) for each of a thread's pairs of logits.
template <int kCount, class X, class Y, class Body>
PADDLE_EXT_ANYWHERE void each_pair(const LogitsProblem<X, Y>& p, int64_t segment, int thread,
                                   const Body& body) {
  Segments{p.rows, p.classes}.each<kCount>(segment, thread, [&](int64_t at) {
    const auto input = cuda::load<kCount>(p.input + at), label = cuda::load<kCount>(p.label + at);
    for (int i = 0; i < kCount; ++i) body(input.at[i], label.at[i]);
  });
}

template <int kCount, class X, class Y>
struct Scan {
  using T = Wide<X>;
  struct Maxima {
    T input, label;
    PADDLE_EXT_ANYWHERE void operator+=(const Maxima& other) {
      input = std::fmax(input, other.input), label = std::fmax(label, other.label);
    }
  };
  struct Sums {
    T input, label, weighted_gap, widest_gap;
    PADDLE_EXT_ANYWHERE void operator+=(const Sums& other) {
      input += other.input, label += other.label, weighted_gap += other.weighted_gap;
      widest_gap = std::fmax(widest_gap, other.widest_gap);
    }
  };
  struct Shared {
    Maxima maxima[kThreads];
    Sums sums[kThreads];
  };
  static constexpr int kSecondPass = kFoldSteps + 1, kPhases = 2 * kSecondPass + 1;

  PADDLE_EXT_ANYWHERE void operator()(int phase, int64_t segment, int thread, Shared& shared) const {
    if (p.mask && !p.mask[Segments{p.rows, p.classes}.row(segment)]) return;
    if (phase == 0) {
      Maxima maxima{kLowest<T>, kLowest<T>};
      each_pair<kCount>(p, segment, thread, [&](T x, T y) { maxima += {x, y}; });
      shared.maxima[thread] = maxima;
    } else if (phase < kSecondPass) {
      cuda::fold(phase - 1, thread, shared.maxima);
    } else if (phase == kSecondPass) {
      Sums sums{};
      each_pair<kCount>(p, segment, thread, [&, top = shared.maxima[0]](T x, T y) {
        x -= top.input, y -= top.label;
        const T weight = std::exp(y * scale);
        sums += {std::exp(x * scale), weight, weight > 0 ? weight * (y - x) : 0, y - x};
      });
      shared.sums[thread] = sums;
    } else if (phase < kPhases - 1) {
      cuda::fold(phase - kSecondPass - 1, thread, shared.sums);
    } else if (thread == 0) {
      const Sums sums = shared.sums[0];
      partials[segment] = {shared.maxima[0].input, shared.maxima[0].label,         sums.input, sums.label,
                           sums.weighted_gap,      sums.widest_gap == kInfinity<T>};
    }
  }

  LogitsProblem<X, Y> p;
  T scale;
  Partial* partials;
};

struct Libm {
  PADDLE_EXT_ANYWHERE static void exp(double& a, double& b) { a = std::exp(a), b = std::exp(b); }
  PADDLE_EXT_ANYWHERE static void log(double& a, double& b) { a = std::log(a), b = std::log(b); }
};

template <class T>
struct Merge {
  PADDLE_EXT_ANYWHERE void operator()(int64_t row) const {
    summaries[row] =
        merge_segments<T, Libm>(partials + row * per_row, !mask || mask[row] ? per_row : 0, scale);
  }
  const Partial* partials;
  const bool* mask;
  int64_t per_row;
  T scale;
  RowSummary<T>* summaries;
};

template <int kCount, class X, class Y>
struct WithoutCancellation {
  using T = Wide<X>;
  PADDLE_EXT_ANYWHERE double operator()(int64_t segment, int thread) const {
    const RowSummary<T> row = summaries[Segments{p.rows, p.classes}.row(segment)];
    T sum = 0;
    if (!row.cancels()) return sum;
    each_pair<kCount>(p, segment, thread, [&](T x, T y) {
      x -= row.input_max, y -= row.label_max;
      const T d = (x - y) * scale - (row.input_log_sum - row.label_log_sum),
              weight = std::exp(y * scale - row.label_log_sum);
      sum += std::abs(d) < 1 ? weight * (std::expm1(d) - d)
                             : std::exp(x * scale - row.input_log_sum) - (weight > 0 ? weight * (1 + d) : 0);
    });
    return sum;
  }
  LogitsProblem<X, Y> p;
  T scale;
  const RowSummary<T>* summaries;
};

template <class X>
struct FinishRows {
  PADDLE_EXT_ANYWHERE void operator()(int64_t row) const {
    losses[row] = summaries[row].refine(refined + row * per_row, per_row);
    if (each) each[row] = narrow<X>(losses[row]);
  }
  RowSummary<Wide<X>>* summaries;
  const double* refined;
  int64_t per_row;
  double* losses;
  X* each;
};

template <int kCount, class X, class Y>
struct LogitsGradients {
  using T = Wide<X>;
  PADDLE_EXT_ANYWHERE void operator()(int64_t item) const {
    const LogitsProblem<X, Y>& p = args.problem;
    const Segments segments{p.rows, p.classes};
    const int64_t index = segments.row(item / kThreads);
    const RowSummary<T> row = args.summaries[index];
    const T upstream =
        (args.loss_grad.each ? widen(args.loss_grad.each[index]) : args.loss_grad.shared_gradient()) * scale;
    segments.each<kCount>(item / kThreads, item % kThreads, [&](int64_t at) {
      cuda::Packet<T, kCount> input_grad{}, label_grad{};
      if (!row.is_dropped()) {
        const auto input = cuda::load<kCount>(p.input + at), label = cuda::load<kCount>(p.label + at);
        for (int i = 0; i < kCount; ++i) {
          const T log_q = (input.at[i] - row.input_max) * scale - row.input_log_sum;
          const T log_p = (label.at[i] - row.label_max) * scale - row.label_log_sum, weight = std::exp(log_p);
          input_grad.at[i] = (std::exp(log_q) - weight) * upstream;
          label_grad.at[i] = weight == 0 ? 0 : weight * (log_p - log_q - row.divergence) * upstream;
        }
      }
      if (args.input_grad) cuda::store(args.input_grad + at, input_grad);
      if (args.label_grad) cuda::store(args.label_grad + at, label_grad);
    });
  }
  LogitsBackward<X, Y> args;
  T scale;
};

}  // namespace

template <class X, class Y>
void launch_kernels(const Forward<X, Y>& args, void* stream) {
  const int64_t segments = Segments{1, args.problem.size}.count();
  const cuda::Array<double> sums(segments, stream);
  const auto body = [&](auto n) {
    cuda::launch(SumBlocks<Losses<decltype(n)::value, X, Y>>{{args}, sums.data}, segments, stream);
  };
  cuda::with_packets<Wide<X>>(args.problem.size, body, args.problem.input, args.problem.label,
                              args.loss.each);
  write_total(args.loss, sums.data, segments, stream);
}

template <class X, class Y>
void launch_kernels(const Backward<X, Y>& args, void* stream) {
  const Problem<X, Y>& p = args.problem;
  const auto body = [&](auto n) {
    cuda::launch_items(Gradients<decltype(n)::value, X, Y>{args}, Segments{1, p.size}.count() * kThreads,
                       stream);
  };
  cuda::with_packets<Wide<X>>(p.size, body, p.input, p.label, args.loss_grad.each, args.input_grad,
                              args.label_grad);
}

template <class X, class Y>
void launch_kernels(const LogitsForward<X, Y>& args, void* stream) {
  const LogitsProblem<X, Y>& p = args.problem;
  const Segments segments{p.rows, p.classes};
  const Wide<X> scale = 1 / p.temperature;
  const cuda::Array<Partial> partials(segments.count(), stream);
  const cuda::Array<double> refined(segments.count(), stream), losses(p.rows, stream);
  const auto body = [&](auto n) {
    constexpr int kCount = decltype(n)::value;
    cuda::launch(Scan<kCount, X, Y>{p, scale, partials.data}, segments.count(), stream);
    cuda::launch_items(Merge<Wide<X>>{partials.data, p.mask, segments.per_row(), scale, args.summaries},
                       p.rows, stream);
    cuda::launch(SumBlocks<WithoutCancellation<kCount, X, Y>>{{p, scale, args.summaries}, refined.data},
                 segments.count(), stream);
  };
  cuda::with_packets<Wide<X>>(p.classes, body, p.input, p.label);
  cuda::launch_items(
      FinishRows<X>{args.summaries, refined.data, segments.per_row(), losses.data, args.loss.each}, p.rows,
      stream);
  write_total(args.loss, losses.data, p.rows, stream);
}

template <class X, class Y>
void launch_kernels(const LogitsBackward<X, Y>& args, void* stream) {
  const LogitsProblem<X, Y>& p = args.problem;
  const auto body = [&](auto n) {
    cuda::launch_items(LogitsGradients<decltype(n)::value, X, Y>{args, Wide<X>(1 / p.temperature)},
                       Segments{p.rows, p.classes}.count() * kThreads, stream);
  };
  cuda::with_packets<Wide<X>>(p.classes, body, p.input, p.label, args.input_grad, args.label_grad);
}

}  // namespace paddle_ext::kl_div

PADDLE_EXT_KL_DIV_KERNELS(PADDLE_EXT_EXPORT_CUDA);
