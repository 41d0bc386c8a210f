// Sums down the columns of a [rows, channels] matrix. A block sums one span of rows in the wide type, and the
// caller merges the spans in double.
#pragma once

#include "core/cuda/kernel.cuh"

namespace paddle_ext::cuda {

// For each span and channel, the sums of a and of a * b. b is x less its centre, and a is grad. Where there
// is no grad, a is b. Where there is no x, b is 0.
template <class S>
struct ColumnSums {
  const S* x;
  const S* grad;
  const double* centres;  // Null means the span's first row.
  int64_t rows, channels;
  int span;
  Wide<S>* partials;  // [spans, 2, channels]

  PADDLE_EXT_ANYWHERE int64_t spans() const { return ceil_div(rows, span); }
  __device__ double plain(int64_t index, int64_t channel) const {
    return partials[2 * index * channels + channel];
  }
  __device__ double centred(int64_t index, int64_t channel) const { return plain(index, channels + channel); }

  // The sum of term(index) over the spans, by a whole warp.
  template <class Term>
  __device__ double merge(const Term& term) const {
    double total = 0;
    for (int64_t index = threadIdx.x % kWarp; index < spans(); index += kWarp) total += term(index);
    return reduce_team<kWarp>(total);
  }
};

// A block takes up to kThreads packets of columns, and as many rows at once as it has threads for.
template <bool kWithX, bool kWithGrad, int kCount, class S>
PADDLE_EXT_KERNEL sum_spans(ColumnSums<S> c, unsigned strips) {
  using T = Wide<S>;
  auto& shares = shared<T[2][kThreads * kCount]>();
  const int64_t index = blockIdx.x / strips, first_column = int64_t{blockIdx.x % strips} * kThreads * kCount;
  const int width = lesser(c.channels - first_column, kThreads * kCount), packets = width / kCount;
  const int lanes = kThreads / packets, lane = threadIdx.x / packets,
            count = lesser(c.span, c.rows - index * c.span);
  const int64_t column = first_column + threadIdx.x % packets * kCount,
                first = index * c.span * c.channels + column;

  Packet<T, kCount> centre{}, sums{}, products{};
  if constexpr (kWithX) {
    PADDLE_EXT_DEVICE_UNROLL
    for (int i = 0; i < kCount; ++i)
      centre.at[i] = c.centres ? T(c.centres[column + i]) : widened(c.x[first + i]);
  }
  PADDLE_EXT_DEVICE_UNROLL_BY_4
  for (int row = lane < lanes ? lane : count; row < count; row += lanes) {
    Packet<T, kCount> x{}, grad{};
    if constexpr (kWithX) x = load<kCount>(c.x + first + row * c.channels);
    if constexpr (kWithGrad) grad = load<kCount>(c.grad + first + row * c.channels);
    PADDLE_EXT_DEVICE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const T b = x.at[i] - centre.at[i], a = kWithGrad ? grad.at[i] : b;
      sums.at[i] += a;
      if (kWithX) products.at[i] = std::fma(a, b, products.at[i]);
    }
  }
  PADDLE_EXT_DEVICE_UNROLL
  for (int i = 0; i < kCount; ++i) {
    shares[0][threadIdx.x * kCount + i] = sums.at[i];
    shares[1][threadIdx.x * kCount + i] = products.at[i];
  }
  barrier();
  for (int i = threadIdx.x; i < 2 * width; i += kThreads) {
    T sum = 0;
    for (int other = 0; other < lanes; ++other) sum += shares[i / width][other * width + i % width];
    c.partials[(2 * index + i / width) * c.channels + first_column + i % width] = sum;
  }
}

// Holds the partial sums.
template <bool kWithX, bool kWithGrad, class S>
struct SummedColumns {
  SummedColumns(const S* x, const S* grad, const double* centres, int64_t rows, int64_t channels,
                const Stream& stream)
      : view{x, grad, centres, rows, channels, span_for(rows), nullptr},
        partials(2 * view.spans() * channels, stream) {
    view.partials = partials.data;
    const auto body = [&](auto n) {
      constexpr int kCount = decltype(n)::value;
      const int64_t strips = ceil_div(channels, kThreads * kCount);
      launch(sum_spans<kWithX, kWithGrad, kCount, S>, view.spans() * strips, stream, view, unsigned(strips));
    };
    with_packets<S>(channels, body, x, grad);
  }

  // Enough spans to fill a large GPU.
  static int span_for(int64_t rows) {
    int span = 128;
    while (span < 2048 && span * 256 < rows) span *= 2;
    return span;
  }

  ColumnSums<S> view;
  const Array<Wide<S>> partials;
};

}  // namespace paddle_ext::cuda
