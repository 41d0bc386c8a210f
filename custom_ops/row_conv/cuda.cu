// As on the CPU, one correlation gives the output and both gradients. A thread holds a run of sums for a
// packet of channels and slides a window of frames along in registers; a warp covers neighbouring channels.
#include "core/cuda/kernel.cuh"
#include "row_conv/row_conv.h"

namespace paddle_ext::row_conv {
namespace {

using cuda::kWarp;
using cuda::Math;
using cuda::Packet;

constexpr int kRun = 8, kBlockFrames = kRun * cuda::kThreads / kWarp;

struct Block {
  Sequence sequence;
  int64_t first;
};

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
PADDLE_EXT_KERNEL write_frames(Problem<S> p, const Block* blocks, const Signal* signal,
                               [[maybe_unused]] const S* out_grad, To* to) {
  using Values = Packet<Wide<S>, kCount>;
  constexpr bool kBackwards = kResult == Result::kInputGrad;
  const int64_t strips = ceil_div(p.channels, kWarp * kCount);
  const int64_t channel = (blockIdx.x % strips * kWarp + threadIdx.x % kWarp) * kCount;
  const Block block = blocks[blockIdx.x / strips];
  const Span from = kBackwards ? block.sequence.out : block.sequence.in;
  const Span span = kBackwards ? block.sequence.in : block.sequence.out;
  const int64_t first = block.first + threadIdx.x / kWarp * kRun;
  if (channel >= p.channels || first >= span.stored) return;

  Values sums[kRun] = {};
  if (first < span.length && from.length > 0) {
    correlate<kBackwards ? -1 : 1>(p.weight + channel, p.taps, signal + from.first * p.channels + channel,
                                   first, from.length, p.channels, sums);
  }
  PADDLE_EXT_DEVICE_UNROLL
  for (int r = 0; r < kRun; ++r) {
    if (first + r >= span.stored) break;
    const int64_t at = (span.first + first + r) * p.channels + channel;
    Values value = sums[r];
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

// partials is [parts, taps, channels]. Each part sums its own blocks, in order.
template <int kCount, class S, class G>
PADDLE_EXT_KERNEL filter_partials(Problem<S> p, const Block* blocks, int64_t count, int64_t parts,
                                  const G* grad, Wide<S>* partials) {
  const int64_t item = cuda::item(), packets = p.channels / kCount, runs = ceil_div(p.taps, kRun);
  const int64_t channel = item % packets * kCount;
  const int64_t tap = item / packets % runs * kRun;
  const int64_t part = item / packets / runs;
  if (part >= parts) return;
  Packet<Wide<S>, kCount> sums[kRun] = {};
  for (int64_t b = count * part / parts; b < count * (part + 1) / parts; ++b) {
    const Span in = blocks[b].sequence.in, out = blocks[b].sequence.out;
    const int64_t first = blocks[b].first;
    if (first >= out.length) continue;
    correlate<1>(grad + (out.first + first) * p.channels + channel, lesser(kBlockFrames, out.length - first),
                 p.x + in.first * p.channels + channel, first + tap, in.length, p.channels, sums);
  }
  PADDLE_EXT_DEVICE_UNROLL
  for (int r = 0; r < kRun; ++r) {
    if (tap + r < p.taps) cuda::store(partials + (part * p.taps + tap + r) * p.channels + channel, sums[r]);
  }
}

template <class S>
PADDLE_EXT_KERNEL sum_parts(const Wide<S>* partials, int64_t parts, int64_t size, S* out) {
  const int64_t item = cuda::item();
  if (item >= size) return;
  double sum = 0;
  for (int64_t part = 0; part < parts; ++part) sum += partials[part * size + item];
  out[item] = narrow<S>(sum);
}

template <class S>
class Launcher {
 public:
  Launcher(const Problem<S>& problem, void* stream) : Launcher(problem, list_blocks(problem), stream) {}

  template <Result kResult, int kCount, class Signal, class To>
  void frames(const Signal* signal, const S* out_grad, To* to) const {
    cuda::launch(write_frames<kResult, kCount, S, Signal, To>, count_ * ceil_div(p_.channels, kWarp * kCount),
                 stream_, p_, blocks_.data, signal, out_grad, to);
  }

  template <int kCount, class G>
  void gradients(const G* grad, S* x_grad, S* weight_grad) const {
    if (x_grad) frames<Result::kInputGrad, kCount>(grad, nullptr, x_grad);
    if (!weight_grad) return;
    // Enough parts to fill a large GPU, chosen by shape alone.
    const int64_t size = p_.taps * p_.channels, parts = lesser(count_, ceil_div(int64_t{1} << 22, size));
    const cuda::Array<Wide<S>> partials(parts * size, stream_);
    cuda::launch_items(filter_partials<kCount, S, G>,
                       parts * ceil_div(p_.taps, kRun) * (p_.channels / kCount), stream_, p_, blocks_.data,
                       count_, parts, grad, partials.data);
    cuda::launch_items(sum_parts<S>, size, stream_, partials.data, parts, size, weight_grad);
  }

 private:
  Launcher(const Problem<S>& problem, const std::vector<Block>& blocks, void* stream)
      : p_(problem), count_(blocks.size()), blocks_(blocks, stream), stream_(stream) {}

  static std::vector<Block> list_blocks(const Problem<S>& p) {
    std::vector<Block> blocks;
    for (const Sequence* sequence = p.sequences; sequence < p.sequences + p.count; ++sequence) {
      for (int64_t t = 0; t < sequence->in.stored; t += kBlockFrames) blocks.push_back({*sequence, t});
    }
    return blocks;
  }

  const Problem<S> p_;
  const int64_t count_;
  const cuda::Array<Block> blocks_;
  void* const stream_;
};

}  // namespace

template <class S>
void launch_kernels(const Forward<S>& args, void* stream) {
  const Problem<S>& p = args.problem;
  const Launcher<S> launcher(p, stream);
  const auto body = [&](auto count) {
    launcher.template frames<Result::kOutput, decltype(count)::value>(p.x, nullptr, args.out);
  };
  cuda::with_packets<Wide<S>>(p.channels, body, p.x, p.weight, args.out);
}

template <class S>
void launch_kernels(const Backward<S>& args, void* stream) {
  const Problem<S>& p = args.problem;
  const Launcher<S> launcher(p, stream);
  const auto body = [&](auto count) {
    constexpr int kCount = decltype(count)::value;
    if (p.activation == Activation::kNone)
      return launcher.template gradients<kCount>(args.out_grad, args.x_grad, args.weight_grad);
    const Span last = p.count ? p.sequences[p.count - 1].out : Span{};
    const cuda::Array<Wide<S>> grad((last.first + last.stored) * p.channels, stream);
    launcher.template frames<Result::kActivationGrad, kCount>(p.x, args.out_grad, grad.data);
    launcher.template gradients<kCount>(grad.data, args.x_grad, args.weight_grad);
  };
  cuda::with_packets<Wide<S>>(p.channels, body, p.x, p.weight, args.out_grad, args.x_grad);
}

}  // namespace paddle_ext::row_conv

PADDLE_EXT_EXPORT_CUDA_FLOATS_AND_HALVES(row_conv::Forward);
PADDLE_EXT_EXPORT_CUDA_FLOATS_AND_HALVES(row_conv::Backward);
