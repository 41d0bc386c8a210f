// The output and both gradients are correlations along time, so one routine computes all three. A tap is one
// row of the filter.
// It reads small windows in which time is contiguous: the rows of a wide tensor would share one cache set.
#include <algorithm>
#include <numeric>

#include "core/cpu/math.h"
#include "row_conv/cpu_short.h"

namespace paddle_ext::PADDLE_EXT_TARGET {
namespace {

using namespace row_conv;

// Wider tensors are cut into narrower blocks, whose windows stay in the first cache.
constexpr int64_t kWidestBlock = 256, kNarrowBlock = 128;
// With no more taps or outputs than this, a frame is not read often enough to repay its copy into a window.
constexpr int64_t kFewTaps = 8;
// The sums, a run of taps and one frame must all fit in registers.
constexpr int kTapRun = kRegisters > 16 ? 4 : 3, kOutputStep = 4, kMaxOutputs = kRegisters * 3 / 4;

// A run of frames for a block of channels. column(c)[t] is the c-th vector of channels at frame t.
template <class T>
class Window {
 public:
  Window(int64_t frames, int64_t channels)
      : channels_(channels), stride_((frames + kOutputStep) | 1), vectors_(stride_ * columns()) {}

  int64_t columns() const { return ceil_div(channels_, kLanes<T>); }
  Vec<T>* column(int64_t c) const { return vectors_.data() + c * stride_; }

  template <class S>
  void read(const S* rows, int64_t row_stride, int64_t frames) const {
    for (int64_t t = 0; t < frames; ++t) {
      prefetch(rows, (t + 4) * row_stride, channels_);
      each(t,
           [row = rows + t * row_stride](Vec<T>& vector, int64_t at, auto n) { vector = load(row + at, n); });
    }
    clear(frames, frames + kOutputStep);
  }

  template <class S>
  void write(const Writer& writer, S* rows, int64_t row_stride, int64_t frames) const {
    for (int64_t t = 0; t < frames; ++t) {
      each(t, [&, row = rows + t * row_stride](Vec<T>& vector, int64_t at, auto n) {
        writer(row + at, vector, n);
      });
    }
  }

  void clear(int64_t begin, int64_t end) const {
    for (int64_t c = 0; c < columns(); ++c) std::fill(column(c) + begin, column(c) + end, Vec<T>{});
  }

 private:
  template <class Body>
  PADDLE_EXT_INLINE void each(int64_t t, const Body& body) const {
    Vec<T>* vector = column(0) + t;
    for_vectors<T>(channels_, [&, stride = stride_](int64_t at, auto n) PADDLE_EXT_LAMBDA {
      body(*vector, at, n);
      vector += stride;
    });
  }

  int64_t channels_, stride_;
  Buffer<Vec<T>> vectors_;
};

// sums[r] = sum over k of taps[k] * signal[r + kStep * k], for r below `wanted`, over the terms whose
// place in the signal lies in [begin, end). Sums past `wanted` are arbitrary.
template <int kOutputs, int kStep, class V>
void correlate_run(const V* taps, int64_t tap_count, const V* signal, int64_t begin, int64_t end, int wanted,
                   V* sums) {
  V sum[kOutputs] = {};
  // Taps in [first, last) reach some output; those in [whole_first, whole_last) reach all that are wanted.
  const int64_t first = greater(0, kStep > 0 ? begin - wanted + 1 : 1 - end);
  const int64_t last = lesser(tap_count, kStep > 0 ? end : wanted - begin);
  const int64_t whole_first = kStep > 0 ? begin : wanted - end;
  const int64_t whole_last = lesser(last, kStep > 0 ? end - wanted + 1 : 1 - begin);
  for (int64_t k = first; k < last;) {
    const V* at = signal + kStep * k;
    if (k >= whole_first && k + kTapRun <= whole_last) {
      // Each frame is loaded once and meets every tap of the run, in the taps' order.
      PADDLE_EXT_UNROLL
      for (int i = 0; i < kOutputs + kTapRun - 1; ++i) {
        const int place = kStep > 0 ? i : kOutputs - 1 - i;
        const V frame = at[place];
        PADDLE_EXT_UNROLL
        for (int j = 0; j < kTapRun; ++j) {
          const int r = place - kStep * j;
          if (r >= 0 && r < kOutputs) sum[r] = fma(taps[k + j], frame, sum[r]);
        }
      }
      k += kTapRun;
    } else if (k >= whole_first && k < whole_last) {
      PADDLE_EXT_UNROLL
      for (int r = 0; r < kOutputs; ++r) sum[r] = fma(taps[k], at[r], sum[r]);
      ++k;
    } else {
      const int64_t low = begin - kStep * k, high = end - kStep * k;
      PADDLE_EXT_UNROLL
      for (int r = 0; r < kOutputs; ++r) {
        if (r >= low && r < high) sum[r] = fma(taps[k], at[r], sum[r]);
      }
      ++k;
    }
  }
  PADDLE_EXT_UNROLL
  for (int r = 0; r < kOutputs; ++r) sums[r] = sum[r];
}

// Asks for the rows that the next block will read, a few at a time, while this block computes.
class Prefetcher {
 public:
  template <class S>
  void aim(const S* rows, int64_t stride, int64_t frames, int64_t channels) {
    row_ = uintptr_t(rows);
    stride_ = stride * sizeof(S);
    left_ = frames;
    bytes_ = channels * sizeof(S);
  }

  void advance() {
    for (int64_t asked = 0; left_ > 0 && asked < kMaxOutputs * kVectorBytes; asked += bytes_) {
      for (int64_t at = 0; at < bytes_; at += kCacheLine) prefetch_far(row_ + at);
      row_ += stride_;
      --left_;
    }
  }

 private:
  uintptr_t row_ = 0;
  int64_t stride_ = 0, left_ = 0, bytes_ = 0;
};

// out[t] = sum over k of taps[k] * signal[origin + t + kStep * k], within the signal's `length` frames.
template <int kStep, class T>
void correlate(const Window<T>& taps, int64_t tap_origin, int64_t tap_count, const Window<T>& signal,
               int64_t origin, int64_t length, const Window<T>& out, int64_t outputs, Prefetcher& next) {
  for (int64_t c = 0; c < out.columns(); ++c) {
    for (int64_t t = 0; t < outputs; t += kMaxOutputs) {
      next.advance();
      const int wanted = lesser(kMaxOutputs, outputs - t);
      with_constant<kMaxOutputs / kOutputStep>(ceil_div(wanted, kOutputStep), [&](auto steps) {
        correlate_run<steps() * kOutputStep, kStep>(taps.column(c) + tap_origin, tap_count,
                                                    signal.column(c) + origin + t, -origin - t,
                                                    length - origin - t, wanted, out.column(c) + t);
      });
    }
  }
}

// Frames [first, first + size) of one sequence.
struct Block {
  const Sequence* sequence;
  int64_t first, size;

  int64_t frames_of(int64_t length) const { return std::clamp<int64_t>(length - first, 0, size); }

  // Aims at the rows that the block reads, less those that the one before it did.
  template <class S>
  void announce(Prefetcher& prefetcher, const S* rows, const Span& span, int64_t stride, int64_t channels,
                int64_t lookahead) const {
    const int64_t begin = first ? first + lookahead : 0, end = lesser(span.length, first + size + lookahead);
    if (begin < end) prefetcher.aim(rows + (span.first + begin) * stride, stride, end - begin, channels);
  }
};

// Tasks take one block of channels over a group of time blocks. The grouping depends on shape alone.
template <class S>
class Schedule {
 public:
  Schedule(const Problem<S>& problem, int64_t most_tasks)
      : block_frames(48 * lesser(4, ceil_div(problem.taps, 20))),
        channels_(problem.channels),
        block_channels_(channels_ > kWidestBlock ? kNarrowBlock : kWidestBlock) {
    int64_t frames = 0, answered = 0;
    for (const Sequence* sequence = problem.sequences; sequence < problem.sequences + problem.count;
         ++sequence) {
      for (int64_t t = 0; t < sequence->in.stored; t += block_frames)
        blocks_.push_back({sequence, t, block_frames});
      longest = greater(longest, sequence->in.length);
      frames += sequence->in.stored;
      answered += sequence->out.stored;
    }
    columns_ = ceil_div(channels_, block_channels_);
    groups = std::clamp<int64_t>(lesser(blocks_.size(), frames / 64), 1,
                                 ceil_div(most_tasks, greater(1, ceil_div(channels_, kWidestBlock))));
    taps = lesser(problem.taps, longest + problem.past);
    // A streaming step is over before another thread could fetch its input.
    tasks_together_ = answered * channels_ < kTaskElements / 4 ? greater(1, columns_) : 1;
    tensor_bytes = frames * channels_ * sizeof(S);
  }

  // Calls body(group, first channel, channels, first block, end of blocks).
  template <class Body>
  void run(const Body& body) const {
    parallel_blocks(groups * columns_, tasks_together_, [&](int64_t begin, int64_t end) {
      const int64_t count = blocks_.size();
      for (int64_t task = begin; task < end; ++task) {
        const int64_t group = task / columns_, channel = task % columns_ * block_channels_;
        body(group, channel, lesser(block_channels_, channels_ - channel),
             blocks_.data() + count * group / groups, blocks_.data() + count * (group + 1) / groups);
      }
    });
  }

  const int64_t block_frames;  // Each block also reads its lookahead, so more taps call for longer blocks.
  int64_t groups, longest = 0, tensor_bytes;
  int64_t taps;  // Taps past the longest sequence are left out.

 private:
  std::vector<Block> blocks_;
  int64_t channels_, block_channels_, columns_, tasks_together_;
};

// Writes a block's frames of `span`, and zeros over its padding.
template <class S>
void write_block(const Writer& writer, const Window<Wide<S>>& window, const Block& block, const Span& span,
                 S* rows, int64_t stride) {
  const int64_t stored = block.frames_of(span.stored);
  if (stored == 0) return;
  window.clear(block.frames_of(span.length), stored);
  window.write(writer, rows + (span.first + block.first) * stride, stride, stored);
}

// Adds the block's part of the bias, if there is one, to a window's first frames.
template <class S>
void add_bias(const Problem<S>& p, int64_t channel, int64_t channels, const Window<Wide<S>>& window,
              int64_t frames) {
  if (!p.bias) return;
  for_vectors<Wide<S>>(channels, [&](int64_t at, auto n) {
    const Vec<Wide<S>> bias = load(p.bias + channel + at, n);
    Vec<Wide<S>>* z = window.column(at / kLanes<Wide<S>>);
    for (int64_t t = 0; t < frames; ++t) z[t] += bias;
  });
}

}  // namespace

template <class S>
void kernel(Target, const row_conv::Forward<S>& args) {
  using T = Wide<S>;
  const Problem<S>& p = args.problem;
  if (lesser(p.taps, p.frames.answered()) <= kFewTaps) return forward_without_windows(args);
  const Schedule<S> schedule(p, 64);
  const int64_t taps = schedule.taps, stride = p.channels, future = taps - 1 - p.past;
  schedule.run([&](int64_t, int64_t channel, int64_t channels, const Block* block, const Block* end) {
    const Window<T> weight(taps, channels),
        x(lesser(schedule.block_frames + taps, schedule.longest), channels);
    const Window<T> out(schedule.block_frames, channels);
    const Writer writer(stride * sizeof(S) % kCacheLine ? 0 : schedule.tensor_bytes);
    Prefetcher next;
    weight.read(p.weight + channel, stride, taps);
    for (; block < end; ++block) {
      const auto& [in_span, out_span] = *block->sequence;
      if (const int64_t frames = block->frames_of(out_span.length)) {
        const int64_t start = greater(0, block->first - p.past);
        const int64_t seen = lesser(block->first + frames + future, in_span.length) - start;
        x.read(p.x + (in_span.first + start) * stride + channel, stride, seen);
        if (block + 1 < end)
          block[1].announce(next, p.x + channel, block[1].sequence->in, stride, channels, future);
        correlate<1>(weight, 0, taps, x, block->first - p.past - start, seen, out, frames, next);
        add_bias(p, channel, channels, out, frames);
        for (int64_t c = 0; c < out.columns() && p.activation != Activation::kNone; ++c) {
          Vec<T>* z = out.column(c);
          for (int64_t t = 0; t < frames; ++t) z[t] = activate<Math>(p.activation, z[t]);
        }
      }
      write_block(writer, out, *block, out_span, args.out + channel, stride);
    }
  });
}

template <class S>
void kernel(Target, const row_conv::Backward<S>& args) {
  using T = Wide<S>;
  const Problem<S>& p = args.problem;
  const Schedule<S> schedule(p, 64);
  const int64_t taps = schedule.taps, stride = p.channels, future = taps - 1 - p.past;
  const bool activated = p.activation != Activation::kNone;
  const Buffer<T> partials(args.weight_grad ? schedule.groups * taps * stride : 0);
  const Buffer<T> bias_partials(args.bias_grad ? schedule.groups * stride : 0);
  schedule.run([&](int64_t group, int64_t channel, int64_t channels, const Block* block, const Block* end) {
    const Window<T> weight(taps, channels), total(taps, channels), bias_total(1, channels),
        result(schedule.block_frames + taps, channels);
    const Window<T> grad(schedule.block_frames + taps, channels),
        x(schedule.block_frames + 2 * taps, channels);
    const Writer writer(stride * sizeof(S) % kCacheLine ? 0 : schedule.tensor_bytes);
    weight.read(p.weight + channel, stride, taps);
    total.clear(0, taps);
    bias_total.clear(0, 1);
    Prefetcher next_x, next_grad;
    for (; block < end; ++block) {
      const auto& [in_span, out_span] = *block->sequence;
      const int64_t frames = block->frames_of(in_span.length);
      // A frame's gradient comes from outputs on both sides of it, so their window starts `lead` frames
      // early.
      const int64_t lead = args.x_grad && frames ? lesser(block->first, future) : 0,
                    start = block->first - lead;
      const int64_t wanted = frames ? lead + frames + (args.x_grad ? p.past : 0) : 0;
      const int64_t grads = std::clamp<int64_t>(out_span.length - start, 0, wanted),
                    own = lesser(frames, grads - lead);
      const int64_t x_start = greater(0, start - p.past), origin = start - p.past - x_start;
      const int64_t seen = lesser(start + grads + future, in_span.length) - x_start;
      if (grads > 0) {
        grad.read(args.out_grad + (out_span.first + start) * stride + channel, stride, grads);
        if (activated || args.weight_grad)
          x.read(p.x + (in_span.first + x_start) * stride + channel, stride, seen);
      }
      if (block + 1 < end) {
        block[1].announce(next_x, p.x + channel, block[1].sequence->in, stride, channels, taps - 1);
        block[1].announce(next_grad, args.out_grad + channel, block[1].sequence->out, stride, channels,
                          p.past);
      }
      if (activated && grads > 0) {  // Recomputing the activation's input is cheaper than storing it.
        correlate<1>(weight, 0, taps, x, origin, seen, result, grads, next_x);
        add_bias(p, channel, channels, result, grads);
        for (int64_t c = 0; c < grad.columns(); ++c) {
          const Vec<T>* z = result.column(c);
          Vec<T>* g = grad.column(c);
          for (int64_t t = 0; t < grads; ++t) g[t] = through_activation<Math>(p.activation, z[t], g[t]);
        }
      }
      for (int64_t c = 0; args.bias_grad && c < grad.columns(); ++c)
        *bias_total.column(c) +=
            std::accumulate(grad.column(c) + lead, grad.column(c) + lead + greater(0, own), Vec<T>{});
      if (args.weight_grad && own > 0) {
        const int64_t reached = lesser(taps, seen - lead - origin);
        correlate<1>(grad, lead, own, x, origin + lead, seen, result, reached, next_x);
        for (int64_t c = 0; c < total.columns(); ++c) {
          for (int64_t k = 0; k < reached; ++k) total.column(c)[k] += result.column(c)[k];
        }
      }
      if (args.x_grad) {
        correlate<-1>(weight, 0, taps, grad, lead + p.past, grads, result, frames, next_grad);
        write_block(writer, result, *block, in_span, args.x_grad + channel, stride);
      }
    }
    if (partials.size()) total.write(Writer(0), &partials[group * taps * stride + channel], stride, taps);
    if (bias_partials.size())
      bias_total.write(Writer(0), &bias_partials[group * stride + channel], stride, 1);
  });
  if (args.bias_grad) sum_partials(bias_partials.data(), schedule.groups, stride, args.bias_grad);
  if (!args.weight_grad) return;
  const int64_t reached = taps * stride;
  parallel_zero(args.weight_grad + reached, p.taps * stride - reached);
  sum_partials(partials.data(), schedule.groups, reached, args.weight_grad);
}

}  // namespace paddle_ext::PADDLE_EXT_TARGET

PADDLE_EXT_EXPORT_ALL_FLOATS(row_conv::Forward);
PADDLE_EXT_EXPORT_ALL_FLOATS(row_conv::Backward);
