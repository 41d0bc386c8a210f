// In each direction: one pass for the sums, a small kernel for each channel's line, and one pass for the
// result.
#include "batch_norm/formulas.h"
#include "core/cuda/columns.cuh"

namespace paddle_ext::batch_norm {
namespace {

using cuda::kWarp;

// Each channel's Line, laid out for loads in packets.
template <class T>
struct Lines {
  __device__ void set(int64_t channel, const Line<T>& line) const {
    data[channel] = line.centre;
    data[channels + channel] = line.slope;
    data[2 * channels + channel] = line.shift;
    data[3 * channels + channel] = line.gain;
  }

  template <int kCount>
  __device__ Line<cuda::Packet<T, kCount>> get(int64_t column) const {
    const auto part = [&](int which) { return cuda::load<kCount>(data + which * channels + column); };
    return {part(0), part(1), part(2), part(3)};
  }

  T* data;
  int64_t channels;
};

// A warp takes a channel.
template <class S>
PADDLE_EXT_KERNEL merge_moments(Moments<S> args, cuda::ColumnSums<S> sums) {
  const Matrix<S>& m = args.matrix;
  const int64_t channel = cuda::item() / kWarp;
  if (channel >= m.channels) return;
  const auto rows = [&](int64_t span) { return lesser(sums.span, m.rows - span * sums.span); };
  const auto centre = [&](int64_t span) {
    return cuda::widened(m.x[span * sums.span * m.channels + channel]);
  };
  const double origin = centre(0);
  const double sum = sums.merge(
      [&](int64_t span) { return sum_about(origin, rows(span), centre(span), sums.plain(span, channel)); });
  const double mean = origin + sum / m.rows;
  const double squares = sums.merge([&](int64_t span) {
    return squares_about(mean, rows(span), centre(span), sums.plain(span, channel),
                         sums.centred(span, channel));
  });
  if (threadIdx.x % kWarp) return;
  args.mean[channel] = mean;
  args.variance[channel] = squares < 0 ? 0 : squares / m.rows;
}

template <class S>
PADDLE_EXT_KERNEL forward_lines(Forward<S> args, Lines<Wide<S>> lines) {
  if (cuda::item() < lines.channels) lines.set(cuda::item(), forward_line(args, cuda::item()));
}

template <class T>
PADDLE_EXT_KERNEL write_lines(ForwardLines<T> args) {
  if (cuda::item() < args.forward.problem.matrix.channels) write_line(args, cuda::item());
}

// A warp takes a channel.
template <class S>
PADDLE_EXT_KERNEL backward_lines(Backward<S> args, cuda::ColumnSums<S> sums, Lines<Wide<S>> lines) {
  const int64_t channel = cuda::item() / kWarp;
  if (channel >= lines.channels) return;
  const double sum = sums.merge([&](int64_t span) { return sums.plain(span, channel); });
  const double dot = sums.merge([&](int64_t span) { return sums.centred(span, channel); });
  if (threadIdx.x % kWarp == 0) lines.set(channel, backward_line(args, channel, sum, dot));
}

// A thread takes one packet of columns in this many rows, so that it reads its lines once for all.
constexpr int kRowsEach = 4;

template <bool kWithX, bool kWithGrad, int kCount, class S>
PADDLE_EXT_KERNEL apply_lines(Matrix<S> m, const S* grad, Lines<Wide<S>> lines, S* out) {
  const int64_t packets = m.channels / kCount, run = cuda::quotient(cuda::item(), packets);
  const int64_t column = (cuda::item() - run * packets) * kCount, first = run * kRowsEach;
  if (first >= m.rows) return;
  cuda::Packet<S, kCount> x[kRowsEach], upstream[kRowsEach];
  PADDLE_EXT_DEVICE_UNROLL
  for (int r = 0; r < kRowsEach; ++r) {
    const int64_t at = lesser(first + r, m.rows - 1) * m.channels + column;
    if constexpr (kWithX) x[r] = cuda::load_stored<kCount>(m.x + at);
    if constexpr (kWithGrad) upstream[r] = cuda::load_stored<kCount>(grad + at);
  }
  const auto line = lines.template get<kCount>(column);
  PADDLE_EXT_DEVICE_UNROLL
  for (int r = 0; r < kRowsEach; ++r) {
    auto value = line.shift;
    PADDLE_EXT_DEVICE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if constexpr (kWithX)
        value.at[i] = std::fma(cuda::widened(x[r].at[i]) - line.centre.at[i], line.slope.at[i], value.at[i]);
      if constexpr (kWithGrad)
        value.at[i] = std::fma(cuda::widened(upstream[r].at[i]), line.gain.at[i], value.at[i]);
    }
    if (first + r < m.rows) cuda::store(out + (first + r) * m.channels + column, value);
  }
}

template <bool kWithX, bool kWithGrad, class S>
void apply(const Matrix<S>& m, const S* grad, const Lines<Wide<S>>& lines, S* out,
           const cuda::Stream& stream) {
  const auto body = [&](auto n) {
    constexpr int kCount = decltype(n)::value;
    cuda::launch_items(apply_lines<kWithX, kWithGrad, kCount, S>,
                       ceil_div(m.rows, kRowsEach) * (m.channels / kCount), stream, m, grad, lines, out);
  };
  cuda::with_packets<S>(m.channels, body, m.x, grad, out);
}

}  // namespace

template <class S>
void launch_kernels(const Moments<S>& args, const cuda::Stream& stream) {
  const Matrix<S>& m = args.matrix;
  const cuda::SummedColumns<true, false, S> sums(m.x, nullptr, nullptr, m.rows, m.channels, stream);
  cuda::launch_items(merge_moments<S>, m.channels * kWarp, stream, args, sums.view);
}

template <class S>
void launch_kernels(const Forward<S>& args, const cuda::Stream& stream) {
  const Matrix<S>& m = args.problem.matrix;
  const cuda::Array<Wide<S>> memory(4 * m.channels, stream);
  const Lines<Wide<S>> lines{memory.data, m.channels};
  cuda::launch_items(forward_lines<S>, m.channels, stream, args, lines);
  apply</*kWithX=*/true, /*kWithGrad=*/false, S>(m, nullptr, lines, args.out, stream);
}

template <class T>
void launch_kernels(const ForwardLines<T>& args, const cuda::Stream& stream) {
  cuda::launch_items(write_lines<T>, args.forward.problem.matrix.channels, stream, args);
}

template <class S>
void launch_kernels(const Backward<S>& args, const cuda::Stream& stream) {
  const Matrix<S>& m = args.problem.matrix;
  const cuda::SummedColumns<true, true, S> sums(m.x, args.out_grad, args.problem.mean,
                                                args.needs_sums() ? m.rows : 0, m.channels, stream);
  const cuda::Array<Wide<S>> memory(4 * m.channels, stream);
  const Lines<Wide<S>> lines{memory.data, m.channels};
  cuda::launch_items(backward_lines<S>, m.channels * kWarp, stream, args, sums.view, lines);
  if (!args.x_grad) return;
  if (args.batch_statistics)
    return apply</*kWithX=*/true, /*kWithGrad=*/true>(m, args.out_grad, lines, args.x_grad, stream);
  apply</*kWithX=*/false, /*kWithGrad=*/true>(m, args.out_grad, lines, args.x_grad, stream);
}

}  // namespace paddle_ext::batch_norm

PADDLE_EXT_EXPORT_CUDA_ALL_FLOATS(batch_norm::Moments);
PADDLE_EXT_EXPORT_CUDA_ALL_FLOATS(batch_norm::Forward);
PADDLE_EXT_EXPORT_CUDA(batch_norm::ForwardLines<float>);
PADDLE_EXT_EXPORT_CUDA(batch_norm::ForwardLines<double>);
PADDLE_EXT_EXPORT_CUDA_ALL_FLOATS(batch_norm::Backward);
