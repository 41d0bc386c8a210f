// A block takes one segment of elements. Segments' sums are merged in a fixed order by a later kernel.
#include "core/cuda/kernel.cuh"
#include "kl_div/formulas.h"

namespace paddle_ext::kl_div {
namespace {

using cuda::kThreads;
using cuda::Math;

constexpr int64_t kSegment = 4096;

// A flat tensor is one row.
struct Segments {
  int64_t rows, columns;

  PADDLE_EXT_ANYWHERE int64_t per_row() const { return ceil_div(columns, kSegment); }
  int64_t count() const { return rows * per_row(); }
  // Of this block's segment.
  __device__ int64_t row() const { return blockIdx.x / per_row(); }

  // Calls body(offset) for each of this thread's packets. Neighbouring threads get neighbouring packets.
  template <int kCount, class Body>
  __device__ void each(const Body& body) const {
    const int64_t first = blockIdx.x % per_row() * kSegment;
    const int64_t size = lesser(kSegment, columns - first);
    const int64_t start = row() * columns + first;
    PADDLE_EXT_DEVICE_UNROLL
    for (int i = 0; i < kSegment / (kThreads * kCount); ++i) {
      const int at = (i * kThreads + threadIdx.x) * kCount;
      if (at < size) body(start + at);
    }
  }
};

// For one block.
template <class X>
PADDLE_EXT_KERNEL write_total(Loss<X> loss, const double* values, int64_t count) {
  double sum = 0;
  for (int64_t i = threadIdx.x; i < count; i += kThreads) sum += values[i];
  sum = cuda::reduce_block(sum);
  if (threadIdx.x == 0) *loss.total = sum / loss.divisor;
}

template <int kCount, class X, class Y>
PADDLE_EXT_KERNEL losses(Forward<X, Y> args, double* sums) {
  using T = Wide<X>;
  const Problem<X, Y>& p = args.problem;
  T sum = 0;
  Segments{1, p.size}.each<kCount>([&](int64_t at) {
    const auto input = cuda::load<kCount>(p.input + at), label = cuda::load<kCount>(p.label + at);
    cuda::Packet<T, kCount> loss;
    for (int i = 0; i < kCount; ++i) {
      loss.at[i] = Label<Math, T>(label.at[i], p.log_target).loss(input.at[i]);
      sum += loss.at[i];
    }
    if (args.loss.each) cuda::store(args.loss.each + at, loss);
  });
  const double total = cuda::reduce_block<double>(sum);
  if (threadIdx.x == 0) sums[blockIdx.x] = total;
}

template <int kCount, class X, class Y>
PADDLE_EXT_KERNEL gradients(Backward<X, Y> args) {
  using T = Wide<X>;
  using Values = cuda::Packet<T, kCount>;
  const Problem<X, Y>& p = args.problem;
  const T shared = args.loss_grad.shared_gradient();
  Segments{1, p.size}.each<kCount>([&](int64_t at) {
    const Values label = cuda::load<kCount>(p.label + at);
    const Values input = args.label_grad ? cuda::load<kCount>(p.input + at) : Values{};
    const Values each = args.loss_grad.each ? cuda::load<kCount>(args.loss_grad.each + at) : Values{};
    Values input_grad, label_grad;
    for (int i = 0; i < kCount; ++i) {
      const Label<Math, T> y(label.at[i], p.log_target);
      const T upstream = args.loss_grad.each ? each.at[i] : shared;
      input_grad.at[i] = y.input_grad(upstream);
      label_grad.at[i] = y.label_grad(input.at[i], upstream);
    }
    if (args.input_grad) cuda::store(args.input_grad + at, input_grad);
    if (args.label_grad) cuda::store(args.label_grad + at, label_grad);
  });
}

// Calls body(input, label) for each of this thread's pairs of logits.
template <int kCount, class X, class Y, class Body>
__device__ void each_pair(const LogitsProblem<X, Y>& p, const Body& body) {
  Segments{p.rows, p.classes}.each<kCount>([&](int64_t at) {
    const auto input = cuda::load<kCount>(p.input + at), label = cuda::load<kCount>(p.label + at);
    for (int i = 0; i < kCount; ++i) body(input.at[i], label.at[i]);
  });
}

template <class T>
struct Maxima {
  T input, label;

  __device__ Maxima operator+(Maxima other) const {
    return {std::fmax(input, other.input), std::fmax(label, other.label)};
  }
};

template <class T>
struct Sums {
  T input, label, weighted_gap, widest_gap;

  __device__ Sums operator+(Sums other) const {
    return {input + other.input, label + other.label, weighted_gap + other.weighted_gap,
            std::fmax(widest_gap, other.widest_gap)};
  }
};

template <int kCount, class X, class Y>
PADDLE_EXT_KERNEL scan_segments(LogitsProblem<X, Y> p, Wide<X> scale, Partial* partials) {
  using T = Wide<X>;
  if (p.mask && !p.mask[Segments{p.rows, p.classes}.row()]) return;
  Maxima<T> top{kLowest<T>, kLowest<T>};
  each_pair<kCount>(p, [&](T x, T y) { top = top + Maxima<T>{x, y}; });
  top = cuda::reduce_block(top);
  Sums<T> sums{};
  each_pair<kCount>(p, [&](T x, T y) {
    add_logits<Math>(x - top.input, y - top.label, scale, sums.input, sums.label, sums.weighted_gap,
                     sums.widest_gap);
  });
  sums = cuda::reduce_block(sums);
  if (threadIdx.x > 0) return;
  partials[blockIdx.x] = {top.input, top.label, sums.input, sums.label, sums.weighted_gap, sums.widest_gap};
}

template <class T>
PADDLE_EXT_KERNEL summarise_rows(Segments segments, const Partial* partials, const bool* mask, T scale,
                                 RowSummary<T>* summaries) {
  const int64_t row = cuda::item();
  if (row >= segments.rows) return;
  const int64_t count = !mask || mask[row] ? segments.per_row() : 0;
  summaries[row] = merge_segments<Math, T>(partials + row * segments.per_row(), count, scale);
}

template <int kCount, class X, class Y>
PADDLE_EXT_KERNEL sum_without_cancellation(LogitsProblem<X, Y> p, Wide<X> scale,
                                           const RowSummary<Wide<X>>* summaries, double* sums) {
  using T = Wide<X>;
  const RowSummary<T> row = summaries[Segments{p.rows, p.classes}.row()];
  if (!row.cancels()) return;
  T sum = 0;
  each_pair<kCount>(
      p, [&](T x, T y) { sum += positive_term<Math>(x - row.input_max, y - row.label_max, scale, row); });
  const double total = cuda::reduce_block<double>(sum);
  if (threadIdx.x == 0) sums[blockIdx.x] = total;
}

template <class X>
PADDLE_EXT_KERNEL finish_rows(Segments segments, RowSummary<Wide<X>>* summaries, const double* refined,
                              double* row_losses, X* each) {
  const int64_t row = cuda::item();
  if (row >= segments.rows) return;
  const Wide<X> loss = summaries[row].refine(refined + row * segments.per_row(), segments.per_row());
  row_losses[row] = loss;
  if (each) each[row] = narrow<X>(loss);
}

template <int kCount, class X, class Y>
PADDLE_EXT_KERNEL logits_gradients(LogitsBackward<X, Y> args, Wide<X> scale) {
  using T = Wide<X>;
  const LogitsProblem<X, Y>& p = args.problem;
  const Segments segments{p.rows, p.classes};
  const int64_t index = segments.row();
  const RowSummary<T> row = args.summaries[index];
  const T upstream =
      (args.loss_grad.each ? widen(args.loss_grad.each[index]) : args.loss_grad.shared_gradient()) * scale;
  segments.each<kCount>([&](int64_t at) {
    cuda::Packet<T, kCount> input_grad{}, label_grad{};
    if (!row.is_dropped()) {
      const auto input = cuda::load<kCount>(p.input + at), label = cuda::load<kCount>(p.label + at);
      for (int i = 0; i < kCount; ++i) {
        const LogitSlopes<Math, T> slopes(input.at[i], label.at[i], scale, row);
        input_grad.at[i] = slopes.input_grad(upstream);
        label_grad.at[i] = slopes.label_grad(upstream);
      }
    }
    if (args.input_grad) cuda::store(args.input_grad + at, input_grad);
    if (args.label_grad) cuda::store(args.label_grad + at, label_grad);
  });
}

}  // namespace

template <class X, class Y>
void launch_kernels(const Forward<X, Y>& args, void* stream) {
  const Problem<X, Y>& p = args.problem;
  const int64_t segments = Segments{1, p.size}.count();
  const cuda::Array<double> sums(segments, stream);
  const auto body = [&](auto n) {
    cuda::launch(losses<decltype(n)::value, X, Y>, segments, stream, args, sums.data);
  };
  cuda::with_packets<Wide<X>>(p.size, body, p.input, p.label, args.loss.each);
  if (args.loss.total) cuda::launch(write_total<X>, 1, stream, args.loss, sums.data, segments);
}

template <class X, class Y>
void launch_kernels(const Backward<X, Y>& args, void* stream) {
  const Problem<X, Y>& p = args.problem;
  const auto body = [&](auto n) {
    cuda::launch(gradients<decltype(n)::value, X, Y>, Segments{1, p.size}.count(), stream, args);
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
  const cuda::Array<double> refined(segments.count(), stream), row_losses(p.rows, stream);
  const auto body = [&](auto n) {
    constexpr int kCount = decltype(n)::value;
    cuda::launch(scan_segments<kCount, X, Y>, segments.count(), stream, p, scale, partials.data);
    cuda::launch_items(summarise_rows<Wide<X>>, p.rows, stream, segments, partials.data, p.mask, scale,
                       args.summaries);
    cuda::launch(sum_without_cancellation<kCount, X, Y>, segments.count(), stream, p, scale, args.summaries,
                 refined.data);
  };
  cuda::with_packets<Wide<X>>(p.classes, body, p.input, p.label);
  cuda::launch_items(finish_rows<X>, p.rows, stream, segments, args.summaries, refined.data, row_losses.data,
                     args.loss.each);
  if (args.loss.total) cuda::launch(write_total<X>, 1, stream, args.loss, row_losses.data, p.rows);
}

template <class X, class Y>
void launch_kernels(const LogitsBackward<X, Y>& args, void* stream) {
  const LogitsProblem<X, Y>& p = args.problem;
  const Wide<X> scale = 1 / p.temperature;
  const auto body = [&](auto n) {
    cuda::launch(logits_gradients<decltype(n)::value, X, Y>, Segments{p.rows, p.classes}.count(), stream,
                 args, scale);
  };
  cuda::with_packets<Wide<X>>(p.classes, body, p.input, p.label, args.input_grad, args.label_grad);
}

}  // namespace paddle_ext::kl_div

PADDLE_EXT_KL_DIV_KERNELS(PADDLE_EXT_EXPORT_CUDA);
