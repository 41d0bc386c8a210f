// A thread walks along a piece of a sequence with its channels' filter and a window of frames in registers,
// so each frame is loaded once. Taps are padded to kTaps at compile time, and the padding is skipped.
//
// Frames outside the sequence are read as zeros. That is exact unless one meets an infinity or a sum of -0,
// so a sum that comes out as NaN or 0 near an end is taken again without them.
#include "row_conv/cuda.cuh"

namespace paddle_ext::row_conv {
namespace {

using cuda::kFewThreads;
using cuda::Packet;

template <int kTapCount, int kChannels, int kForwardFrames, int kBackwardFrames>
struct Tiling {
  // The most taps, the channels that a thread has, and the frames that it takes at a time in each direction.
  static constexpr int kTaps = kTapCount, kCount = kChannels, kForwardRun = kForwardFrames,
                       kBackwardRun = kBackwardFrames;
};

template <class S, class Body, class... Pointees>
void with_tiling(const Problem<S>& p, const Body& body, const Pointees*... pointers) {
  constexpr int kWide = 16 / sizeof(S);
  if (p.taps <= 4 && cuda::allows_packets<kWide>(p.channels, p.x, p.weight, p.bias, pointers...)) {
    body(Tiling<4, kWide, 32 / kWide, 32 / kWide>{});
  } else if (p.taps <= 24 && cuda::allows_packets<2>(p.channels, p.x, p.weight, p.bias, pointers...)) {
    body(Tiling<24, 2, 16, 8>{});
  } else if (p.taps <= 24) {
    body(Tiling<24, 1, 16, 16>{});
  } else {
    body(Tiling<48, 1, 16, 16>{});
  }
}

// By shape alone: long pieces reload fewer frames, and short ones give a small input more threads.
template <class S>
Pieces pieces_of(const Problem<S>& p, const int64_t* starts, int64_t long_span) {
  const Pieces long_pieces{p.frames, starts, long_span};
  return long_pieces.count() * p.channels >= 1 << 16 ? long_pieces : Pieces{p.frames, starts, 32};
}

// Frames [first, first + kRows) of a thread's channels, with zeros outside [0, length).
template <int kRows, int kCount, class S>
__device__ void load_rows(const S* sequence, int64_t first, int64_t length, int channels,
                          Packet<float, kCount>* rows) {
  Packet<S, kCount> stored[kRows];
  channels = cuda::afresh(channels);  // Or else each row's offset would be held through the whole walk.
  const int64_t origin = first * channels;
  if (first >= 0 && first + kRows <= length) {
    PADDLE_EXT_DEVICE_UNROLL
    for (int r = 0; r < kRows; ++r) stored[r] = cuda::load_stored<kCount>(sequence + origin + r * channels);
  } else {
    const int begin = lesser(kRows, greater(0, -first)), end = lesser(kRows, greater(0, length - first));
    PADDLE_EXT_DEVICE_UNROLL
    for (int r = 0; r < kRows; ++r)
      stored[r] = r >= begin && r < end ? cuda::load_stored<kCount>(sequence + (origin + r * channels))
                                        : Packet<S, kCount>{};
  }
  PADDLE_EXT_DEVICE_UNROLL
  for (int r = 0; r < kRows; ++r) rows[r] = cuda::widened(stored[r]);
}

// The sum over i in [begin, end) of a[i] * b[origin + step * i], in frames.
template <class S>
__device__ float exact_sum(const S* a, const S* b, int64_t origin, int step, int64_t begin, int64_t end,
                           int channels) {
  float sum = 0;
  for (int64_t i = begin; i < end; ++i)
    sum = std::fma(cuda::widened(a[i * channels]), cuda::widened(b[(origin + step * i) * channels]), sum);
  return sum;
}

// What a thread works on.
template <int kCount>
struct Walker {
  __device__ Walker(const Pieces& pieces, int64_t channel_count) : channels(channel_count) {
    const int64_t item = cuda::item<kFewThreads>();
    index = cuda::quotient(item, channels / kCount);
    channel = (item - index * (channels / kCount)) * kCount;
    exists = index < pieces.count();
    if (exists) piece = pieces[index];
  }

  Piece piece;
  int64_t index;
  int channels, channel;
  bool exists;
};

template <class Tiles, class S>
PADDLE_EXT_KERNEL_OF(kFewThreads, 1)
forward(Problem<S> p, Pieces pieces, const S* out_grad, S* to) {
  constexpr int kTaps = Tiles::kTaps, kCount = Tiles::kCount, kRun = Tiles::kForwardRun;
  using Values = Packet<float, kCount>;
  const Walker<kCount> own(pieces, p.channels);
  if (!own.exists) return;
  const Span in = own.piece.sequence.in, out = own.piece.sequence.out;
  const int channels = own.channels, taps = p.taps;
  const int64_t first = own.piece.first, end = lesser(out.stored, first + pieces.span),
                answered = lesser(end, out.length);
  const S *x = p.x + in.first * channels + own.channel, *weight = p.weight + own.channel;
  const int64_t origin = out.first * channels + own.channel;

  const auto finish = [&](int64_t at, Values values) {
    values = with_bias(values, p.bias, own.channel);
    if (out_grad) {
      const Values grad = cuda::load<kCount>(out_grad + at);
      for (int c = 0; c < kCount; ++c)
        values.at[c] = through_activation<cuda::Math>(p.activation, values.at[c], grad.at[c]);
    } else {
      for (float& z : values.at) z = activate<cuda::Math>(p.activation, z);
    }
    cuda::store(to + at, values);
  };

  Values filter[kTaps], window[kTaps - 1 + kRun];
  load_rows<kTaps>(weight, 0, taps, channels, filter);
  load_rows<kTaps - 1>(x, first - p.past, in.length, channels, window);
  bool doubtful = false;
  for (int64_t t = first; t < answered; t += kRun) {
    load_rows<kRun>(x, t - p.past + kTaps - 1, in.length, channels, window + kTaps - 1);
    Values sums[kRun] = {};
    PADDLE_EXT_DEVICE_UNROLL
    for (int k = 0; k < kTaps; ++k) {
      if (k >= taps) break;
      PADDLE_EXT_DEVICE_UNROLL
      for (int i = 0; i < kRun * kCount; ++i) {
        const int r = i / kCount, c = i % kCount;
        sums[r].at[c] = std::fma(filter[k].at[c], window[r + k].at[c], sums[r].at[c]);
      }
    }
    const int frames = lesser(kRun, answered - t);
    if (t < p.past || t - p.past + kRun + taps - 1 > in.length) {
      PADDLE_EXT_DEVICE_UNROLL
      for (int i = 0; i < kRun * kCount; ++i)
        doubtful |= i / kCount < frames && !(std::fabs(sums[i / kCount].at[i % kCount]) > 0);
    }
    if (p.activation == Activation::kNone) {
      const int step = cuda::afresh(channels);
      PADDLE_EXT_DEVICE_UNROLL
      for (int r = 0; r < kRun; ++r) {
        if (r < frames)
          cuda::store(to + origin + t * channels + r * step, with_bias(sums[r], p.bias, own.channel));
      }
    } else {
      // One copy of the activation's code: the sums move up to meet it.
      for (int r = 0; r < frames; ++r) {
        finish(origin + (t + r) * channels, sums[0]);
        PADDLE_EXT_DEVICE_UNROLL
        for (int later = 1; later < kRun; ++later) sums[later - 1] = sums[later];
      }
    }
    PADDLE_EXT_DEVICE_UNROLL
    for (int r = 0; r < kTaps - 1; ++r) window[r] = window[r + kRun];
  }
  for (int64_t t = first < p.past ? first : greater(first, in.length + p.past - taps + 1);
       doubtful && t < answered; ++t) {
    Values sum;
    PADDLE_EXT_DEVICE_UNROLL
    for (int c = 0; c < kCount; ++c)
      sum.at[c] = exact_sum(weight + c, x + c, t - p.past, 1, greater(0, p.past - t),
                            lesser(taps, in.length + p.past - t), channels);
    finish(origin + t * channels, sum);
  }
  for (int64_t t = greater(first, answered); t < end; ++t) cuda::store(to + origin + t * channels, Values{});
}

// Both gradients read the same window: dx[t] is the sum of w[k] g[t + past - k], and dw[k] that of x[t] g[t +
// past - k]. partials is [pieces, taps, channels], or null.
template <class Tiles, class S>
PADDLE_EXT_KERNEL_OF(kFewThreads, 1)
backward(Backward<S> args, Pieces pieces, float* partials) {
  constexpr int kTaps = Tiles::kTaps, kCount = Tiles::kCount;
  // For half types, and from sm_120 on, the longest filter leaves registers for only half a run.
  constexpr bool kIsCramped = kTaps > 24 && (sizeof(S) == 2 || cuda::kArchitecture >= 120);
  constexpr int kRun = Tiles::kBackwardRun / (kIsCramped ? 2 : 1);
  using Values = Packet<float, kCount>;
  const Problem<S>& p = args.problem;
  const Walker<kCount> own(pieces, p.channels);
  if (!own.exists) return;
  const Span in = own.piece.sequence.in, out = own.piece.sequence.out;
  const int channels = own.channels, taps = p.taps;
  const int64_t first = own.piece.first, end = lesser(in.stored, first + pieces.span),
                read = lesser(end, in.length);
  const int64_t origin = in.first * channels + own.channel;
  const S *x = p.x + origin, *weight = p.weight + own.channel,
          *grad = args.out_grad + (out.first * channels + own.channel);

  Values filter[kTaps], filter_grad[kTaps] = {}, window[kTaps - 1 + kRun];
  load_rows<kTaps>(weight, 0, taps, channels, filter);
  load_rows<kTaps - 1>(grad, first + p.past - (kTaps - 1), out.length, channels, window);
  bool doubtful = false;
  for (int64_t t = first; t < read; t += kRun) {
    Values frames[kRun], sums[kRun] = {};
    load_rows<kRun>(grad, t + p.past, out.length, channels, window + kTaps - 1);
    load_rows<kRun>(x, t, in.length, channels, frames);
    PADDLE_EXT_DEVICE_UNROLL
    for (int k = 0; k < kTaps; ++k) {
      if (k >= taps) break;
      PADDLE_EXT_DEVICE_UNROLL
      for (int i = 0; i < kRun * kCount; ++i) {
        const int r = i / kCount, c = i % kCount;
        const float g = window[kTaps - 1 + r - k].at[c];
        sums[r].at[c] = std::fma(filter[k].at[c], g, sums[r].at[c]);
        filter_grad[k].at[c] = std::fma(frames[r].at[c], g, filter_grad[k].at[c]);
      }
    }
    // A weight that is not finite shows in every sum.
    for (float sum : sums[0].at) doubtful |= !std::isfinite(sum);
    const int count = args.x_grad ? lesser(kRun, read - t) : 0;
    PADDLE_EXT_DEVICE_UNROLL
    for (int r = 0; r < kRun; ++r) {
      if (r < count) cuda::store(args.x_grad + origin + t * channels + r * channels, sums[r]);
    }
    PADDLE_EXT_DEVICE_UNROLL
    for (int r = 0; r < kTaps - 1; ++r) window[r] = window[r + kRun];
  }
  for (int64_t t = doubtful ? first : greater(first, read); args.x_grad && t < end; ++t) {
    Values sum{};
    PADDLE_EXT_DEVICE_UNROLL
    for (int c = 0; c < kCount; ++c) {
      if (t < read)
        sum.at[c] = exact_sum(weight + c, grad + c, t + p.past, -1, greater(0, t + p.past - out.length + 1),
                              lesser(taps, t + p.past + 1), channels);
    }
    cuda::store(args.x_grad + origin + t * channels, sum);
  }

  if (!partials) return;
  partials += own.index * taps * channels + own.channel;
  doubtful = false;
  PADDLE_EXT_DEVICE_UNROLL
  for (int k = 0; k < kTaps; ++k) {
    if (k < taps) cuda::store(partials + k * channels, filter_grad[k]);
    for (float sum : filter_grad[k].at) doubtful |= std::isnan(sum);
  }
  for (int i = 0; doubtful && i < taps * kCount; ++i) {
    const int k = i / kCount, c = i % kCount;
    partials[k * channels + c] = exact_sum(x + c, grad + c, p.past - k, 1, greater(first, k - p.past),
                                           lesser(read, out.length + k - p.past), channels);
  }
}

}  // namespace

template <class S>
void walk_forward(const Problem<S>& p, const int64_t* starts, const S* out_grad, S* to,
                  const cuda::Stream& stream) {
  const Pieces pieces = pieces_of(p, starts, 128);
  const auto body = [&](auto tiles) {
    cuda::launch_items<kFewThreads>(forward<decltype(tiles), S>, pieces.count() * (p.channels / tiles.kCount),
                                    stream, p, pieces, out_grad, to);
  };
  with_tiling(p, body, out_grad, to);
}

template <class S>
void walk_backward(const Backward<S>& args, const int64_t* starts, const cuda::Stream& stream) {
  const Problem<S>& p = args.problem;
  const Pieces pieces = pieces_of(p, starts, 256);
  const int64_t size = p.taps * p.channels;
  const cuda::Array<float> partials(args.weight_grad ? pieces.count() * size : 0, stream);
  const auto body = [&](auto tiles) {
    cuda::launch_items<kFewThreads>(backward<decltype(tiles), S>,
                                    pieces.count() * (p.channels / tiles.kCount), stream, args, pieces,
                                    partials.data);
  };
  with_tiling(p, body, args.out_grad, args.x_grad);
  if (args.weight_grad)
    cuda::launch(sum_parts<S>, ceil_div(size, cuda::kWarp), stream, partials.data, pieces.count(), size,
                 args.weight_grad);
}

#define PADDLE_EXT_EXPORT_WALK(S)                                                                   \
  template void walk_forward(const Problem<S>&, const int64_t*, const S*, S*, const cuda::Stream&); \
  template void walk_backward(const Backward<S>&, const int64_t*, const cuda::Stream&)
PADDLE_EXT_EXPORT_WALK(float);
PADDLE_EXT_EXPORT_WALK(Float16);
PADDLE_EXT_EXPORT_WALK(BFloat16);

}  // namespace paddle_ext::row_conv
