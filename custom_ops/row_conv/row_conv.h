// out[t] = act(the sum over k of weight[k] * x[t + k - past], + bias), within the sequence. Taps are added in
// ascending order, one FMA each, and the bias last, so that any cutting of a stream gives the same bits.
#pragma once

#include <vector>

#include "core/activation.h"
#include "core/error.h"

namespace paddle_ext::row_conv {

// One sequence's rows in the input, or in the output: `length` frames, then padding up to `stored`.
struct Span {
  int64_t first, length, stored;
};

// A stream's step or flush answers fewer frames than it is given.
struct Sequence {
  Span in, out;
};

// How x divides into sequences: `count` of `time` frames each, or packed into `time` frames in all.
struct Frames {
  int64_t count, time;
  int64_t held;  // The last frames of each sequence that a streaming call does not answer.
  bool packed;
  const int64_t* lengths;  // Null if every sequence is whole.
  bool checked;            // If not, a GPU's forward pass reports bad ones.

  PADDLE_EXT_ANYWHERE int64_t answered() const { return greater(0, time - held); }
  // `before` is the sum of the earlier lengths.
  PADDLE_EXT_ANYWHERE Sequence sequence(int64_t index, int64_t before, int64_t length) const {
    if (packed) return {{before, length, length}, {before, length, length}};
    return {{index * time, length, time}, {index * answered(), greater(0, length - held), answered()}};
  }
};

[[noreturn]] inline void fail_length(int64_t index, int64_t length, int64_t time) {
  fail(Error::kValue, "lengths[", index, "] = ", length, " is outside [0, ", time, "]");
}

[[noreturn]] inline void fail_total(int64_t total, int64_t time) {
  fail(Error::kValue, "lengths must sum to the ", time, " rows of x, got ", total);
}

// Checks lengths that are in host memory.
inline std::vector<Sequence> list_sequences(const Frames& frames) {
  std::vector<Sequence> sequences;
  int64_t total = 0;
  for (int64_t i = 0; i < frames.count; ++i) {
    const int64_t length = frames.lengths ? frames.lengths[i] : frames.time;
    if (!within(length, frames.time + 1)) fail_length(i, length, frames.time);
    sequences.push_back(frames.sequence(i, total, length));
    total += length;
  }
  if (frames.packed && frames.lengths && total != frames.time) fail_total(total, frames.time);
  return sequences;
}

template <class S>
struct Problem {
  Frames frames;              // The CUDA kernels find the sequences from this.
  const Sequence* sequences;  // The CPU kernels read this list.
  int64_t count, channels, taps;
  Activation activation;
  const S* x;
  const S* weight;
  const S* bias = nullptr;
  int64_t past = 0;
};

template <class S>
struct Forward {
  Problem<S> problem;
  S* out;
};

// A null gradient is not computed.
template <class S>
struct Backward {
  Problem<S> problem;
  const S* out_grad;
  S* x_grad;
  S* weight_grad;
  S* bias_grad = nullptr;
};

// Streams that each hold their last `held` frames, and are given a chunk of `time` more.
template <class S>
struct Streams {
  // The frames of its chunk that a stream takes. A bad length takes none.
  PADDLE_EXT_ANYWHERE int64_t taken(int64_t stream) const {
    return !lengths ? time : within(lengths[stream], time + 1) ? lengths[stream] : 0;
  }

  // Frame t of the history and then the chunk. Null stands for zeros.
  PADDLE_EXT_ANYWHERE S* frame(int64_t stream, int64_t t) const {
    if (t >= held) return chunk ? chunk + (stream * time + t - held) * channels : nullptr;
    return history ? history + (stream * held + t) * channels : nullptr;
  }

  int64_t count, held, time, channels;
  const int64_t* lengths;
  S *history, *chunk;
};

template <class S>
struct Push {
  Streams<S> streams;
  bool checked;  // If not, a GPU reports bad lengths.
  Activation activation;
  const S *weight, *bias;
  S *out, *next_history;
};

// For the gradient of a push: each stream's frames as one sequence, and its length.
template <class S>
struct Join {
  PADDLE_EXT_FORMULA void apply(int64_t stream, int64_t t, int64_t channel) const {
    const S* from = streams.frame(stream, t);
    joined[(stream * (streams.held + streams.time) + t) * streams.channels + channel] =
        from ? from[channel] : S{};
    if (t == 0 && channel == 0) lengths[stream] = streams.held + streams.taken(stream);
  }

  Streams<S> streams;
  S* joined;
  int64_t* lengths;
};

// The reverse of Join. The frames that became the next history also get its gradient.
template <class S>
struct Split {
  PADDLE_EXT_FORMULA void apply(int64_t stream, int64_t t, int64_t channel) const {
    S* to = streams.frame(stream, t);
    if (!to) return;
    const int64_t next = t - streams.taken(stream);
    Wide<S> grad =
        widen(joined_grad[(stream * (streams.held + streams.time) + t) * streams.channels + channel]);
    if (next_grad && within(next, streams.held))
      grad += widen(next_grad[(stream * streams.held + next) * streams.channels + channel]);
    to[channel] = narrow<S>(grad);
  }

  Streams<S> streams;  // Points to the gradients that are needed.
  const S *joined_grad, *next_grad;
};

}  // namespace paddle_ext::row_conv
