// Lookahead convolution: out[t] = act(sum over k of weight[k] * x[t + k]), stopping at the sequence's end.
// Taps are added in ascending order, one FMA each, so that any cutting of a stream gives the same bits.
#pragma once

#include "core/activation.h"

namespace paddle_ext::row_conv {

// One sequence's rows in the input, or in the output: `length` frames, then padding up to `stored`.
struct Span {
  int64_t first, length, stored;
};

// A streaming step answers fewer frames than it is given.
struct Sequence {
  Span in, out;
};

template <class S>
struct Problem {
  const Sequence* sequences;  // In host memory.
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
