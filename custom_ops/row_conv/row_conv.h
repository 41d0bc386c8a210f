// Lookahead convolution: out[t] = act(sum over k of weight[k] * x[t + k]), stopping at the sequence's end.
// Taps are added in ascending order, one FMA each, so that any cutting of a stream gives the same bits.
#pragma once

#include <vector>

#include "core/activation.h"
#include "core/error.h"

namespace paddle_ext::row_conv {

// One sequence's rows in the input, or in the output: `length` frames, then padding up to `stored`.
struct Span {
  int64_t first, length, stored;
};

// A streaming step answers fewer frames than it is given.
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
  Frames frames;              // What a GPU reads,
  const Sequence* sequences;  // and the CPU.
  int64_t count, channels, taps;
  Activation activation;
  const S* x;
  const S* weight;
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
};

}  // namespace paddle_ext::row_conv
