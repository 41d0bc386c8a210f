// RowConv for any filter; cuda_walk.cu is faster for the usual ones.
// As on the CPU, one correlation gives the output and both gradients. A thread holds a run of sums for a
// packet of channels and slides a window of frames along in registers; a warp covers neighbouring channels.
#include <optional>

#include "row_conv/cuda.cuh"

namespace paddle_ext::row_conv {
namespace {

using cuda::kWarp;
using cuda::Math;
using cuda::Packet;

constexpr int kRun = 8, kBlockFrames = kRun * cuda::kThreads / kWarp;

// sums[r] += the sum over k of taps[k] * signal[origin + r + kStep * k], within the signal's `length` rows.
template <int kStep, int kCount, class A, class B, class T>
__device__ void correlate(const A* taps, int64_t tap_count, const B* signal, int64_t origin, int64_t length,
                          int64_t stride, Packet<T, kCount> (&sums)[kRun]) {
  const auto frame = [=](int64_t t) {
    return within(t, length) ? cuda::load<kCount>(signal + t * stride) : Packet<T, kCount>{};
  };
  tap_count = lesser(tap_count, kStep > 0 ? length - origin : origin + kRun);
  Packet<T, kCount> window[kRun];
  PADDLE_EXT_DEVICE_UNROLL
  for (int r = 0; r < kRun; ++r) window[r] = frame(origin + r);
  for (int64_t first = 0; first < tap_count; first += kRun) {
    // Unrolled, the window's rotation is a renaming of registers.
    PADDLE_EXT_DEVICE_UNROLL
    for (int j = 0; j < kRun; ++j) {
      if (first + j >= tap_count) break;
      const int64_t start = origin + kStep * (first + j);
      const auto tap = cuda::load<kCount>(taps + (first + j) * stride);
      PADDLE_EXT_DEVICE_UNROLL
      for (int r = 0; r < kRun; ++r) {
        if (!within(start + r, length)) continue;
        PADDLE_EXT_DEVICE_UNROLL
        for (int i = 0; i < kCount; ++i) {
          sums[r].at[i] = std::fma(tap.at[i], window[(kRun + r + kStep * j) % kRun].at[i], sums[r].at[i]);
        }
      }
      window[kStep > 0 ? j : kRun - 1 - j] = frame(kStep > 0 ? start + kRun : start - 1);
    }
  }
}

enum class Result { kOutput, kActivationGrad, kInputGrad };

// Correlates `signal` with the filter, and writes frames of `to`.
template <Result kResult, int kCount, class S, class Signal, class To>
PADDLE_EXT_KERNEL write_frames(Problem<S> p, Pieces pieces, const Signal* signal,
                               [[maybe_unused]] const S* out_grad, To* to) {
  using Values = Packet<Wide<S>, kCount>;
  constexpr bool kBackwards = kResult == Result::kInputGrad;
  const int64_t strips = ceil_div(p.channels, kWarp * kCount);
  const int64_t channel = (blockIdx.x % strips * kWarp + threadIdx.x % kWarp) * kCount;
  const Piece block = pieces[blockIdx.x / strips];
  const Span from = kBackwards ? block.sequence.out : block.sequence.in;
  const Span span = kBackwards ? block.sequence.in : block.sequence.out;
  const int64_t first = block.first + threadIdx.x / kWarp * kRun;
  if (channel >= p.channels || first >= span.stored) return;

  Values sums[kRun] = {};
  if (first < span.length && from.length > 0) {
    correlate<kBackwards ? -1 : 1>(p.weight + channel, p.taps, signal + from.first * p.channels + channel,
                                   kBackwards ? first + p.past : first - p.past, from.length, p.channels,
                                   sums);
  }
  PADDLE_EXT_DEVICE_UNROLL
  for (int r = 0; r < kRun; ++r) {
    if (first + r >= span.stored) break;
    const int64_t at = (span.first + first + r) * p.channels + channel;
    Values value = kBackwards ? sums[r] : with_bias(sums[r], p.bias, channel);
    if (first + r >= span.length) {
      value = {};
    } else if constexpr (kResult == Result::kOutput) {
      for (auto& z : value.at) z = activate<Math>(p.activation, z);
    } else if constexpr (kResult == Result::kActivationGrad) {
      const Values grad = cuda::load<kCount>(out_grad + at);
      for (int i = 0; i < kCount; ++i)
        value.at[i] = through_activation<Math>(p.activation, value.at[i], grad.at[i]);
    }
    cuda::store(to + at, value);
  }
}

// partials is [parts, taps, channels]. Each part sums its own pieces, in order.
template <int kCount, class S, class G>
PADDLE_EXT_KERNEL filter_partials(Problem<S> p, Pieces pieces, int64_t parts, const G* grad,
                                  Wide<S>* partials) {
  const int64_t item = cuda::item(), packets = p.channels / kCount, runs = ceil_div(p.taps, kRun);
  const int64_t channel = item % packets * kCount;
  const int64_t tap = item / packets % runs * kRun;
  const int64_t part = item / packets / runs;
  if (part >= parts) return;
  Packet<Wide<S>, kCount> sums[kRun] = {};
  for (int64_t b = pieces.count() * part / parts; b < pieces.count() * (part + 1) / parts; ++b) {
    const Piece piece = pieces[b];
    const Span in = piece.sequence.in, out = piece.sequence.out;
    const int64_t first = piece.first;
    if (first >= out.length) continue;
    correlate<1>(grad + (out.first + first) * p.channels + channel, lesser(kBlockFrames, out.length - first),
                 p.x + in.first * p.channels + channel, first + tap - p.past, in.length, p.channels, sums);
  }
  PADDLE_EXT_DEVICE_UNROLL
  for (int r = 0; r < kRun; ++r) {
    if (tap + r < p.taps) cuda::store(partials + (part * p.taps + tap + r) * p.channels + channel, sums[r]);
  }
}

// partials is [parts, channels].
template <class G>
PADDLE_EXT_KERNEL bias_partials(Pieces pieces, int64_t channels, int64_t parts, const G* grad,
                                Wide<G>* partials) {
  const int64_t item = cuda::item(), part = item / channels, channel = item % channels;
  if (part >= parts) return;
  Wide<G> sum = 0;
  for (int64_t b = pieces.count() * part / parts; b < pieces.count() * (part + 1) / parts; ++b) {
    const Piece piece = pieces[b];
    const Span out = piece.sequence.out;
    PADDLE_EXT_DEVICE_UNROLL_BY_4
    for (int64_t t = piece.first; t < lesser(out.length, piece.first + pieces.span); ++t)
      sum += cuda::widened(grad[(out.first + t) * channels + channel]);
  }
  partials[item] = sum;
}

// Runs as one block, in which each thread takes a stretch of the lengths. Packed sequences come to cover x
// exactly, even if the lengths are bad.
PADDLE_EXT_KERNEL sum_lengths(Frames frames, int64_t* starts, cuda::Reporter reporter) {
  const int64_t stretch = ceil_div(frames.count, cuda::kThreads);
  const int64_t begin = threadIdx.x * stretch, end = lesser(frames.count, begin + stretch);
  const auto length = [&](int64_t i) {
    return within(frames.lengths[i], frames.time + 1) ? frames.lengths[i] : 0;
  };
  auto& sums = cuda::shared<int64_t[cuda::kThreads]>();
  int64_t sum = 0;
  for (int64_t i = begin; i < end; ++i) {
    if (length(i) != frames.lengths[i]) cuda::report(reporter, kBadLength, i, frames.lengths[i], frames.time);
    sum += length(i);
  }
  sums[threadIdx.x] = sum;
  cuda::barrier();
  sum = 0;
  for (unsigned other = 0; other < threadIdx.x; ++other) sum += sums[other];
  for (int64_t i = begin; i < end; ++i) {
    starts[i] = frames.packed ? lesser(sum, frames.time) : sum;
    sum += length(i);
  }
  if (threadIdx.x < cuda::kThreads - 1) return;
  starts[frames.count] = frames.packed ? frames.time : sum;
  if (frames.packed && sum != frames.time) cuda::report(reporter, kBadTotal, 0, sum, frames.time);
}

cuda::Array<int64_t> starts_of(const Frames& frames, cuda::Reporter reporter, const cuda::Stream& stream) {
  const cuda::Array<int64_t> starts(frames.lengths ? frames.count + 1 : 0, stream);
  if (frames.lengths) cuda::launch(sum_lengths, 1, stream, frames, starts.data, reporter);
  return starts;
}

template <class S>
class Launcher {
 public:
  Launcher(const Problem<S>& problem, const int64_t* starts, const cuda::Stream& stream)
      : p_(problem), pieces_{problem.frames, starts, kBlockFrames}, stream_(stream) {}

  template <Result kResult, int kCount, class Signal, class To>
  void frames(const Signal* signal, const S* out_grad, To* to) const {
    cuda::launch(write_frames<kResult, kCount, S, Signal, To>,
                 pieces_.count() * ceil_div(p_.channels, kWarp * kCount), stream_, p_, pieces_, signal,
                 out_grad, to);
  }

  template <int kCount, class G>
  void gradients(const G* grad, S* x_grad, S* weight_grad) const {
    if (x_grad) frames<Result::kInputGrad, kCount>(grad, nullptr, x_grad);
    if (!weight_grad) return;
    // Enough parts to fill a large GPU, chosen by shape alone.
    const int64_t size = p_.taps * p_.channels,
                  parts = lesser(pieces_.count(), ceil_div(int64_t{1} << 22, size));
    const cuda::Array<Wide<S>> partials(parts * size, stream_);
    cuda::launch_items(filter_partials<kCount, S, G>,
                       parts * ceil_div(p_.taps, kRun) * (p_.channels / kCount), stream_, p_, pieces_, parts,
                       grad, partials.data);
    cuda::launch(sum_parts<S>, ceil_div(size, kWarp), stream_, partials.data, parts, size, weight_grad);
  }

  template <class G>
  void bias_gradient(const G* grad, S* bias_grad) const {
    if (!bias_grad) return;
    const int64_t parts = lesser(pieces_.count(), ceil_div(int64_t{1} << 19, p_.channels));
    const cuda::Array<Wide<S>> partials(parts * p_.channels, stream_);
    cuda::launch_items(bias_partials<G>, parts * p_.channels, stream_, pieces_, p_.channels, parts, grad,
                       partials.data);
    cuda::launch(sum_parts<S>, ceil_div(p_.channels, kWarp), stream_, partials.data, parts, p_.channels,
                 bias_grad);
  }

 private:
  const Problem<S> p_;
  const Pieces pieces_;
  const cuda::Stream& stream_;
};

template <class S>
void convolve(const Forward<S>& args, const int64_t* starts, const cuda::Stream& stream) {
  const Problem<S>& p = args.problem;
  if constexpr (!std::is_same_v<S, double>) {
    if (can_walk(p)) return walk_forward<S>(p, starts, nullptr, args.out, stream);
  }
  const auto body = [&](auto count) {
    Launcher<S>(p, starts, stream)
        .template frames<Result::kOutput, decltype(count)::value>(p.x, nullptr, args.out);
  };
  cuda::with_packets<Wide<S>>(p.channels, body, p.x, p.weight, p.bias, args.out);
}

}  // namespace

template <class S>
void launch_kernels(const Forward<S>& args, const cuda::Stream& stream) {
  const Frames& frames = args.problem.frames;
  if (frames.count == 0) return;
  std::optional<cuda::Checked> checked;
  if (!frames.checked) checked.emplace(raise_fault, stream);
  convolve(args, starts_of(frames, checked ? checked->reporter : cuda::Reporter{}, stream).data, stream);
  if (checked) checked->finish();
}

template <class S>
void launch_kernels(const Backward<S>& args, const cuda::Stream& stream) {
  const Problem<S>& p = args.problem;
  if (p.frames.count == 0) {
    cuda::fill(args.weight_grad, 0, args.weight_grad ? p.taps * p.channels * sizeof(S) : 0, stream);
    return cuda::fill(args.bias_grad, 0, args.bias_grad ? p.channels * sizeof(S) : 0, stream);
  }
  const cuda::Array<int64_t> starts = starts_of(p.frames, {}, stream);
  const bool activates = p.activation != Activation::kNone;
  const int64_t outputs = (p.frames.packed ? 1 : p.frames.count) * p.frames.answered() * p.channels;
  // The gradient before the activation. The walk reads gradients as S, so it leaves a half type's to the
  // rest.
  const cuda::Array<Wide<S>> grad(activates ? outputs : 0, stream);
  const Launcher<S> launcher(p, starts.data, stream);
  if (!activates) launcher.bias_gradient(args.out_grad, args.bias_grad);
  if constexpr (std::is_same_v<S, float>) {
    if (activates && can_walk(p)) {
      walk_forward(p, starts.data, args.out_grad, grad.data, stream);
      launcher.bias_gradient(grad.data, args.bias_grad);
      return walk_backward<S>({p, grad.data, args.x_grad, args.weight_grad}, starts.data, stream);
    }
  }
  if constexpr (!std::is_same_v<S, double>) {
    if (!activates && can_walk(p)) return walk_backward(args, starts.data, stream);
  }
  const auto body = [&](auto count) {
    constexpr int kCount = decltype(count)::value;
    if (!activates) return launcher.template gradients<kCount>(args.out_grad, args.x_grad, args.weight_grad);
    launcher.template frames<Result::kActivationGrad, kCount>(p.x, args.out_grad, grad.data);
    launcher.bias_gradient(grad.data, args.bias_grad);
    launcher.template gradients<kCount>(grad.data, args.x_grad, args.weight_grad);
  };
  cuda::with_packets<Wide<S>>(p.channels, body, p.x, p.weight, p.bias, args.out_grad, args.x_grad);
}

}  // namespace paddle_ext::row_conv

PADDLE_EXT_EXPORT_CUDA_ALL_FLOATS(row_conv::Forward);
PADDLE_EXT_EXPORT_CUDA_ALL_FLOATS(row_conv::Backward);
