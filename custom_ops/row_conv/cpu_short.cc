// For short filters and short chunks: frames are read where they lie, along the channels.
#include "row_conv/cpu_short.h"

#include <algorithm>

#include "core/cpu/math.h"

namespace paddle_ext::PADDLE_EXT_TARGET {
namespace {

using namespace row_conv;

constexpr int kOutputsAtOnce = 4;

template <class S>
struct Filter {
  const S *weight, *bias;
  int64_t channels;
  Activation activation;
  // How far past each frame to prefetch. Several short rows at once defeat the processor's own prefetching.
  size_t bytes_ahead = 0;
};

// Out of line, since it would otherwise be copied for each sum.
template <class V>
[[gnu::noinline]] V activated(Activation activation, V z) {
  return activate<Math>(activation, z);
}

// Writes kVectors vectors of kOutputs frames, from the channel `first`. Output r meets frames[r + k] under
// each tap k below `taps`. Each frame is loaded once, and moves up one output with each tap.
template <int kOutputs, int kVectors, class S, class Count>
PADDLE_EXT_INLINE void write_columns(const Filter<S>& filter, int64_t taps, const S* const* frames,
                                     int64_t first, Count n, const Writer& writer, S* out) {
  using T = Wide<S>;
  constexpr int kSums = kOutputs * kVectors;
  Vec<T> sums[kSums] = {}, met[kSums];
  PADDLE_EXT_UNROLL
  for (int i = kVectors; i < kSums; ++i)
    met[i] = load(frames[i / kVectors - 1] + first + i % kVectors * kLanes<T>, n);
  for (int64_t k = 0; k < taps; ++k) {
    const S *weights = filter.weight + k * filter.channels + first,
            *newest = frames[k + kOutputs - 1] + first;
    PADDLE_EXT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (filter.bytes_ahead && v * kLanes<T> * sizeof(S) % kCacheLine == 0)
        prefetch_far(uintptr_t(newest + v * kLanes<T>) + filter.bytes_ahead);
      const Vec<T> weight = load(weights + v * kLanes<T>, n);
      PADDLE_EXT_UNROLL
      for (int i = v; i < kSums; i += kVectors) {
        met[i] = i + kVectors < kSums ? met[i + kVectors] : load(newest + v * kLanes<T>, n);
        sums[i] = fma(weight, met[i], sums[i]);
      }
    }
  }
  PADDLE_EXT_UNROLL
  for (int i = 0; i < kSums; ++i) {
    const int64_t at = first + i % kVectors * kLanes<T>;
    if (filter.bias) sums[i] += load(filter.bias + at, n);
    S* to = out + i / kVectors * filter.channels + at;
    writer(to, filter.activation == Activation::kNone ? sums[i] : activated(filter.activation, sums[i]), n);
  }
}

template <int kOutputs, class S>
[[gnu::noinline]] void write_frames(const Filter<S> filter, int64_t taps, const S* const* frames,
                                    const Writer& writer, S* out) {
  constexpr int kWidth = kLanes<Wide<S>>;
  int64_t first = 0;
  if constexpr (kOutputs == 1 || kRegisters > 16) {  // Otherwise the sums and frames would not fit.
    // Longer pieces of each frame repay their tail only when one frame is written, or many are read.
    for (; (kOutputs == 1 || taps > 8) && first + 4 * kWidth <= filter.channels; first += 4 * kWidth)
      write_columns<kOutputs, 4>(filter, taps, frames, first, Full{}, writer, out);
  }
  for (; first + 2 * kWidth <= filter.channels; first += 2 * kWidth)
    write_columns<kOutputs, 2>(filter, taps, frames, first, Full{}, writer, out);
  for (; first < filter.channels; first += kWidth)
    write_columns<kOutputs, 1>(filter, taps, frames, first, int(lesser(kWidth, filter.channels - first)),
                               writer, out);
}

// Writes the outputs [begin, end) of a sequence of `length` frames, where frame(t) is the address of one.
template <class S, class Frame>
void convolve(const Filter<S>& filter, int64_t taps, int64_t past, int64_t length, const Frame& frame,
              int64_t begin, int64_t end, const Writer& writer, S* out) {
  const Buffer<const S*> frames(taps + kOutputsAtOnce);
  for (int64_t t = begin, outputs; t < end; t += outputs) {
    const int64_t first = greater(0, t - past), skipped = first - (t - past);
    const bool whole =
        skipped == 0 && t + kOutputsAtOnce <= end && first + taps + kOutputsAtOnce - 1 <= length;
    const int64_t reached = lesser(taps - skipped, length - first);
    outputs = whole ? kOutputsAtOnce : 1;
    for (int64_t i = 0; i < reached + outputs - 1; ++i) frames[i] = frame(first + i);
    Filter<S> rest = filter;
    rest.weight += skipped * filter.channels;
    const auto write = whole ? write_frames<kOutputsAtOnce, S> : write_frames<1, S>;
    write(rest, reached, frames.data(), writer, out + t * filter.channels);
  }
}

template <class Args>
void for_each_element(const Args& args) {
  const auto& streams = args.streams;
  const int64_t frames = streams.held + streams.time;
  parallel_blocks(streams.count * frames, rows_per_task(streams.channels), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t stream = row / frames, t = row % frames;
      for (int64_t channel = 0; channel < streams.channels; ++channel) args.apply(stream, t, channel);
    }
  });
}

}  // namespace

template <class S>
void forward_without_windows(const row_conv::Forward<S>& args) {
  const Problem<S>& p = args.problem;
  const Filter<S> filter{p.weight, p.bias, p.channels, p.activation,
                         2 * kOutputsAtOnce * p.channels * sizeof(S)};
  // A task takes a stretch of all the output's frames, whichever sequences they belong to.
  const int64_t total =
      p.count ? p.sequences[p.count - 1].out.first + p.sequences[p.count - 1].out.stored : 0;
  parallel_blocks(
      total, round_up(rows_per_task(p.channels), kOutputsAtOnce), [&](int64_t first, int64_t last) {
        const Writer writer(p.channels * sizeof(S) % kCacheLine ? 0 : total * p.channels * sizeof(S));
        const auto is_earlier = [&](const Sequence& sequence) {
          return sequence.out.first + sequence.out.stored <= first;
        };
        for (const Sequence* sequence = std::partition_point(p.sequences, p.sequences + p.count, is_earlier);
             sequence < p.sequences + p.count && sequence->out.first < last; ++sequence) {
          const Span in = sequence->in, span = sequence->out;
          const int64_t begin = greater(0, first - span.first), end = lesser(span.stored, last - span.first);
          const int64_t answered = std::clamp(span.length, begin, end);
          S* const out = args.out + span.first * p.channels;
          const auto frame = [&](int64_t t) { return p.x + (in.first + t) * p.channels; };
          convolve(filter, p.taps, p.past, in.length, frame, begin, answered, writer, out);
          std::fill(out + answered * p.channels, out + end * p.channels, S{});
        }
      });
}

template void forward_without_windows(const row_conv::Forward<float>&);
template void forward_without_windows(const row_conv::Forward<double>&);
template void forward_without_windows(const row_conv::Forward<Float16>&);
template void forward_without_windows(const row_conv::Forward<BFloat16>&);

template <class S>
void kernel(Target, const row_conv::Push<S>& args) {
  const Streams<S>& streams = args.streams;
  const int64_t channels = streams.channels, held = streams.held, time = streams.time;
  const Filter<S> filter{args.weight, args.bias, channels, args.activation};
  const Buffer<S> zeros = streams.history ? Buffer<S>() : Buffer<S>::zeros(channels);
  const int64_t grain = rows_per_task((held + time) * channels / 2);
  parallel_blocks(streams.count, grain, [&](int64_t begin, int64_t end) {
    for (int64_t stream = begin; stream < end; ++stream) {
      const auto frame = [&](int64_t t) {
        return streams.history || t >= held ? streams.frame(stream, t) : zeros.data();
      };
      const int64_t taken = streams.taken(stream);
      // The copy reads the frames in the order in which they lie, and leaves them in the cache.
      const int64_t kept = greater(0, held - taken);
      S* const next = args.next_history + stream * held * channels;
      if (streams.history) {
        std::copy_n(frame(taken), kept * channels, next);
      } else {
        std::fill_n(next, kept * channels, S{});
      }
      std::copy_n(frame(taken + kept), (held - kept) * channels, next + kept * channels);
      S* const out = args.out + stream * time * channels;
      convolve(filter, held + 1, 0, held + taken, frame, 0, taken, Writer(0), out);
      std::fill(out + taken * channels, out + time * channels, S{});
    }
  });
}

template <class S>
void kernel(Target, const row_conv::Join<S>& args) {
  for_each_element(args);
}

template <class S>
void kernel(Target, const row_conv::Split<S>& args) {
  for_each_element(args);
}

}  // namespace paddle_ext::PADDLE_EXT_TARGET

PADDLE_EXT_EXPORT_ALL_FLOATS(row_conv::Push);
PADDLE_EXT_EXPORT_ALL_FLOATS(row_conv::Join);
PADDLE_EXT_EXPORT_ALL_FLOATS(row_conv::Split);
