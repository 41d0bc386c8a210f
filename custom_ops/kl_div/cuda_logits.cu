// kl_div_with_logits in one pass: each thread keeps running maxima, and rescales its sums when they rise. A
// team of threads, a warp or a block, takes one segment of a row. js_div_with_logits needs a second pass.
#include "kl_div/cuda.cuh"
#include "kl_div/mixture.h"

namespace paddle_ext::kl_div {
namespace {

using cuda::kThreads;
using cuda::kWarp;
using cuda::Math;
using cuda::Packet;

constexpr int64_t kSegment = 65536, kMostForAWarp = 2048;

struct FastMath : Math {
  __device__ static float exp(float x) { return cuda::fast_exp2(x * float(kLog2E)); }
  __device__ static double exp(double x) { return std::exp(x); }
};

// One team's share of the logits.
template <int kTeam>
struct Segment {
  __device__ Segment(int64_t rows, int64_t classes)
      : index(cuda::item() / kTeam), member(threadIdx.x % kTeam) {
    const int64_t per_row = ceil_div(classes, kSegment);
    row = cuda::quotient(index, per_row);
    const int64_t column = (index - row * per_row) * kSegment;
    first = row * classes + column;
    size = row < rows ? lesser(kSegment, classes - column) : 0;
  }

  template <class T, class Merge = cuda::Add>
  __device__ T reduce(T value, Merge merge = {}) const {
    if constexpr (kTeam == kWarp) {
      return cuda::reduce_team<kWarp>(value, merge);
    } else {
      return cuda::reduce_block(value, merge);
    }
  }

  int64_t index, row, first;
  int member, size;
};

// The fields of a Partial.
template <class T>
struct Softmaxes {
  T input_max, label_max, input_sum, label_sum, weighted_gap, widest_gap;

  __device__ void raise(T input, T label, T scale) {
    input = std::fmax(input, input_max);
    label = std::fmax(label, label_max);
    const T input_shift = input_max - input, label_shift = label_max - label;
    const T factor = Base2::exp(label_shift * scale);
    input_sum *= Base2::exp(input_shift * scale);
    label_sum *= factor;
    weighted_gap = label_sum > 0 ? std::fma(label_sum, label_shift - input_shift, factor * weighted_gap) : 0;
    input_max = input;
    label_max = label;
  }

  __device__ Softmaxes merged(Softmaxes other, T scale) {
    raise(other.input_max, other.label_max, scale);
    other.raise(input_max, label_max, scale);
    return {input_max,
            label_max,
            input_sum + other.input_sum,
            label_sum + other.label_sum,
            weighted_gap + other.weighted_gap,
            std::fmax(widest_gap, other.widest_gap)};
  }
};

// `scale` is log2(e) / temperature.
template <int kTeam, int kCount, class X, class Y>
PADDLE_EXT_KERNEL_OF(kThreads, sizeof(X) == 8                  ? 1
                               : kTeam == kWarp && kCount == 8 ? 2
                                                               : 3)
scan_segments(LogitsProblem<X, Y> p, Wide<X> scale, Partial* partials) {
  using T = Wide<X>;
  constexpr int kInFlight = kTeam > kWarp && kCount == 8 ? 2 : 4;
  const Segment<kTeam> own(p.rows, p.classes);
  if (own.size == 0 || (p.mask && !p.mask[own.row])) return;
  const X* input = p.input + own.first;
  const Y* label = p.label + own.first;
  Softmaxes<T> s{kLowest<T>, kLowest<T>, 0, 0, 0, 0};
  for (int first = own.member * kCount; first < own.size; first += kTeam * kCount * kInFlight) {
    Packet<X, kCount> x[kInFlight];
    Packet<Y, kCount> y[kInFlight];
    PADDLE_EXT_DEVICE_UNROLL
    for (int j = 0; j < kInFlight; ++j) {
      const int wanted = first + j * kTeam * kCount;
      const int at = wanted < own.size ? wanted : first;  // A repeat leaves the maxima alone.
      x[j] = cuda::load_stored<kCount>(input + at);
      y[j] = cuda::load_stored<kCount>(label + at);
    }
    T input_max = s.input_max, label_max = s.label_max;
    PADDLE_EXT_DEVICE_UNROLL
    for (int i = 0; i < kInFlight * kCount; ++i) {
      input_max = std::fmax(input_max, cuda::widened(x[i / kCount].at[i % kCount]));
      label_max = std::fmax(label_max, cuda::widened(y[i / kCount].at[i % kCount]));
    }
    s.raise(input_max, label_max, scale);
    PADDLE_EXT_DEVICE_UNROLL
    for (int j = 0; j < kInFlight; ++j) {
      if (first + j * kTeam * kCount >= own.size) break;
      PADDLE_EXT_DEVICE_UNROLL
      for (int c = 0; c < kCount; ++c) {
        add_logits<Base2>(cuda::widened(x[j].at[c]) - input_max, cuda::widened(y[j].at[c]) - label_max, scale,
                          s.input_sum, s.label_sum, s.weighted_gap, s.widest_gap);
      }
    }
  }
  s = own.reduce(s, [=](Softmaxes<T> a, Softmaxes<T> b) { return a.merged(b, scale); });
  if (own.member == 0)
    partials[own.index] = {s.input_max, s.label_max, s.input_sum, s.label_sum, s.weighted_gap, s.widest_gap};
}

template <class T>
PADDLE_EXT_KERNEL summarise_rows(int64_t rows, int64_t per_row, const Partial* partials, const bool* mask,
                                 T scale, RowSummary<T>* summaries) {
  const int64_t row = cuda::item();
  if (row < rows)
    summaries[row] =
        merge_segments<Math, T>(partials + row * per_row, !mask || mask[row] ? per_row : 0, scale);
}

// The second pass, for rows whose distributions nearly agree.
template <int kTeam, int kCount, class X, class Y>
PADDLE_EXT_KERNEL sum_without_cancellation(LogitsProblem<X, Y> p, Wide<X> scale,
                                           const RowSummary<Wide<X>>* summaries, double* sums) {
  using T = Wide<X>;
  const Segment<kTeam> own(p.rows, p.classes);
  if (own.size == 0) return;
  const RowSummary<T> row = summaries[own.row];
  if (!row.cancels()) return;
  T sum = 0;
  for (int at = own.member * kCount; at < own.size; at += kTeam * kCount) {
    const auto x = cuda::load<kCount>(p.input + own.first + at),
               y = cuda::load<kCount>(p.label + own.first + at);
    PADDLE_EXT_DEVICE_UNROLL
    for (int c = 0; c < kCount; ++c)
      sum += positive_term<FastMath>(x.at[c] - row.input_max, y.at[c] - row.label_max, scale, row);
  }
  const double total = own.reduce(double{sum});
  if (own.member == 0) sums[own.index] = total;
}

template <int kTeam, int kCount, class X, class Y>
PADDLE_EXT_KERNEL sum_mixtures(LogitsProblem<X, Y> p, Wide<X> scale, Shares<Wide<X>> shares,
                               const RowSummary<Wide<X>>* summaries, MixtureSums<double>* mixed) {
  using T = Wide<X>;
  const Segment<kTeam> own(p.rows, p.classes);
  if (own.size == 0) return;
  const RowSummary<T> row = summaries[own.row];
  if (row.is_dropped()) return;
  MixtureSums<T> sums{};
  for (int at = own.member * kCount; at < own.size; at += kTeam * kCount) {
    const auto x = cuda::load<kCount>(p.input + own.first + at),
               y = cuda::load<kCount>(p.label + own.first + at);
    PADDLE_EXT_DEVICE_UNROLL
    for (int c = 0; c < kCount; ++c)
      sums = sums +
             Mixture<FastMath, T>::of(x.at[c] - row.input_max, y.at[c] - row.label_max, scale, row, shares)
                 .terms();
  }
  const MixtureSums<double> total = own.reduce(MixtureSums<double>{sums.loss, sums.of_input, sums.of_label});
  if (own.member == 0) mixed[own.index] = total;
}

// What the second pass gives for each segment, of one kind or the other.
struct SecondPass {
  double* refined;
  MixtureSums<double>* mixed;
};

template <class X, class Y>
PADDLE_EXT_KERNEL finish_rows(LogitsForward<X, Y> args, int64_t per_row, SecondPass second,
                              double* row_losses) {
  const int64_t row = cuda::item();
  if (row >= args.problem.rows) return;
  if (args.mixtures)
    args.mixtures[row] = merge_mixtures(args.summaries[row], second.mixed + row * per_row, per_row);
  const Wide<X> loss = args.mixtures ? args.mixtures[row].loss
                                     : args.summaries[row].refine(second.refined + row * per_row, per_row);
  row_losses[row] = loss;
  if (args.loss.each) args.loss.each[row] = narrow<X>(loss);
}

// One packet a thread, with nothing else to do, is what streams fastest.
template <bool kMixes, bool kForLabel, int kCount, class X, class Y>
PADDLE_EXT_KERNEL gradients(LogitsBackward<X, Y> args, Wide<X> scale, RowUpstream<X> upstream_of,
                            [[maybe_unused]] Shares<Wide<X>> shares) {
  using T = Wide<X>;
  const LogitsProblem<X, Y>& p = args.problem;
  const int64_t at = cuda::item() * kCount, index = cuda::quotient(cuda::item(), p.classes / kCount);
  if (index >= p.rows) return;
  const RowSummary<T> row = args.summaries[index];
  const T upstream = upstream_of(index);
  Packet<T, kCount> input_grad{}, label_grad{};
  if (!p.mask || p.mask[index]) {
    const auto x = cuda::load<kCount>(p.input + at), y = cuda::load<kCount>(p.label + at);
    PADDLE_EXT_DEVICE_UNROLL
    for (int c = 0; c < kCount && !row.is_dropped(); ++c) {
      if constexpr (kMixes) {
        const auto mixture =
            Mixture<FastMath, T>::of(x.at[c] - row.input_max, y.at[c] - row.label_max, scale, row, shares);
        input_grad.at[c] = mixture.input_grad(args.mixtures[index], upstream);
        if (kForLabel && args.label_grad)
          label_grad.at[c] = mixture.label_grad(args.mixtures[index], upstream);
      } else {
        const LogitSlopes<FastMath, T> slopes(x.at[c], y.at[c], scale, row);
        input_grad.at[c] = slopes.input_grad(upstream);
        if (kForLabel && args.label_grad) label_grad.at[c] = slopes.label_grad(upstream);
      }
    }
  }
  if (args.input_grad) cuda::store(args.input_grad + at, input_grad);
  if (kForLabel && args.label_grad) cuda::store(args.label_grad + at, label_grad);
}

template <class M>
PADDLE_EXT_KERNEL to_flags(MaskFlags<M> args, cuda::Reporter reporter) {
  const int64_t row = cuda::item();
  if (row >= args.rows) return;
  double value;
  if constexpr (std::is_integral_v<M>) {
    value = args.mask[row];
  } else {
    value = widen(args.mask[row]);
  }
  args.flags[row] = value == 1;
  if (value != 0 && value != 1) cuda::report(reporter, 0, row, bit_cast<int64_t>(value));
}

void fail_mask(const cuda::Fault& fault) {
  char value[32];
  snprintf(value, sizeof value, "%g", bit_cast<double>(fault.values[0]));
  fail(Error::kValue, "mask must hold only 0 and 1, got ", value);
}

template <int kTeam, int kCount, class X, class Y>
void summarise(const LogitsForward<X, Y>& args, int64_t per_row, SecondPass second,
               const cuda::Stream& stream) {
  const LogitsProblem<X, Y>& p = args.problem;
  const Wide<X> scale = 1 / p.temperature;
  const int64_t segments = p.rows * per_row;
  const cuda::Array<Partial> partials(segments, stream);
  cuda::launch_items(scan_segments<kTeam, kCount, X, Y>, segments * kTeam, stream, p, kLog2E / p.temperature,
                     partials.data);
  cuda::launch_items(summarise_rows<Wide<X>>, p.rows, stream, p.rows, per_row, partials.data, p.mask, scale,
                     args.summaries);
  if (args.mixtures) {
    cuda::launch_items(sum_mixtures<kTeam, kCount, X, Y>, segments * kTeam, stream, p, scale,
                       Shares<Wide<X>>(p.beta), args.summaries, second.mixed);
  } else {
    cuda::launch_items(sum_without_cancellation<kTeam, kCount, X, Y>, segments * kTeam, stream, p, scale,
                       args.summaries, second.refined);
  }
}

}  // namespace

template <class X, class Y>
void launch_kernels(const LogitsForward<X, Y>& args, const cuda::Stream& stream) {
  const LogitsProblem<X, Y>& p = args.problem;
  const int64_t per_row = ceil_div(p.classes, kSegment);
  const cuda::Array<double> refined(p.rows * per_row, stream), row_losses(p.rows, stream);
  const cuda::Array<MixtureSums<double>> mixed(args.mixtures ? p.rows * per_row : 0, stream);
  const SecondPass second{refined.data, mixed.data};
  const auto body = [&](auto n) {
    constexpr int kCount = decltype(n)::value;
    if (p.classes <= kMostForAWarp) {
      summarise<kWarp, kCount>(args, per_row, second, stream);
    } else {
      summarise<kThreads, kCount>(args, per_row, second, stream);
    }
  };
  cuda::with_packets<X>(p.classes, body, p.input, p.label);
  cuda::launch_items(finish_rows<X, Y>, p.rows, stream, args, per_row, second, row_losses.data);
  if (args.loss.total) cuda::launch(write_total<X>, 1, stream, args.loss, row_losses.data, p.rows, p.mask);
}

template <class X, class Y>
void launch_kernels(const LogitsBackward<X, Y>& args, const cuda::Stream& stream) {
  const LogitsProblem<X, Y>& p = args.problem;
  const SharedUpstream<X> shared(args.loss_grad, p, stream);
  const auto body = [&](auto n) {
    constexpr int kCount = decltype(n)::value;
    const auto plain =
        args.label_grad ? gradients<false, true, kCount, X, Y> : gradients<false, false, kCount, X, Y>;
    cuda::launch_items(args.mixtures ? gradients<true, true, kCount, X, Y> : plain, p.rows * p.classes / n,
                       stream, args, 1 / p.temperature, shared.by_row, Shares<Wide<X>>(p.beta));
  };
  cuda::with_packets<X>(p.classes, body, p.input, p.label, args.input_grad, args.label_grad);
}

template <class M>
void launch_kernels(const MaskFlags<M>& args, const cuda::Stream& stream) {
  if (!args.checks) return cuda::launch_items(to_flags<M>, args.rows, stream, args, cuda::Reporter{});
  const cuda::Checked checked(fail_mask, stream);
  cuda::launch_items(to_flags<M>, args.rows, stream, args, checked.reporter);
  checked.finish();
}

}  // namespace paddle_ext::kl_div

PADDLE_EXT_KL_DIV_KERNELS(PADDLE_EXT_EXPORT_CUDA, LogitsForward);
PADDLE_EXT_KL_DIV_KERNELS(PADDLE_EXT_EXPORT_CUDA, LogitsBackward);
PADDLE_EXT_EXPORT_CUDA_ALL_FLOATS(kl_div::MaskFlags);
PADDLE_EXT_EXPORT_CUDA(kl_div::MaskFlags<uint8_t>);
PADDLE_EXT_EXPORT_CUDA(kl_div::MaskFlags<int32_t>);
PADDLE_EXT_EXPORT_CUDA(kl_div::MaskFlags<int64_t>);
