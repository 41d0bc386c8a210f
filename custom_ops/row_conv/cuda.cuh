// What RowConv's CUDA kernels share: sequences cut into pieces, with no help from the host.
#pragma once

#include "core/cuda/kernel.cuh"
#include "row_conv/row_conv.h"

namespace paddle_ext::row_conv {

enum Flaw { kBadLength, kBadTotal };

inline void raise_fault(const cuda::Fault& fault) {
  if (fault.kind == kBadLength) fail_length(fault.position, fault.values[0], fault.values[1]);
  fail_total(fault.values[0], fault.values[1]);
}

template <class T, int kCount, class S>
__device__ cuda::Packet<T, kCount> with_bias(cuda::Packet<T, kCount> sums, const S* bias, int64_t channel) {
  if (!bias) return sums;
  const auto own = cuda::load<kCount>(bias + channel);
  PADDLE_EXT_DEVICE_UNROLL
  for (int c = 0; c < kCount; ++c) sums.at[c] += own.at[c];
  return sums;
}

struct Piece {
  Sequence sequence;
  int64_t first;  // Its first frame. It is past the sequence's end for a spare piece.
};

struct Pieces {
  Frames frames;
  const int64_t* starts;  // With lengths, their running sums from 0, bad ones left out.
  int64_t span;           // The frames in a piece.

  // Packed sequence s has the pieces from starts[s] / span + s on.
  PADDLE_EXT_ANYWHERE int64_t count() const {
    return frames.packed ? frames.time / span + frames.count : frames.count * ceil_div(frames.time, span);
  }

  __device__ Piece operator[](int64_t piece) const {
    const auto first_piece = [&](int64_t s) {
      if (!frames.packed) return s * ceil_div(frames.time, span);
      return starts ? starts[s] / span + s : 0;
    };
    const int64_t s = frames.packed
                          ? cuda::last_where(frames.count, [&](int64_t i) { return first_piece(i) <= piece; })
                          : cuda::quotient(piece, ceil_div(frames.time, span));
    const Sequence sequence = starts ? frames.sequence(s, starts[s], starts[s + 1] - starts[s])
                                     : frames.sequence(s, 0, frames.time);
    return {sequence, (piece - first_piece(s)) * span};
  }
};

// The walk, in cuda_walk.cu, is for filters that fit in registers, and not for float64.
template <class S>
bool can_walk(const Problem<S>& p) {
  const bool long_enough = p.frames.time >= p.taps * (p.frames.packed ? p.frames.count : 1);
  return p.taps <= 48 && p.channels < 1 << 24 && long_enough;
}

// Writes the output or, given `out_grad`, the gradient before the activation.
template <class S>
void walk_forward(const Problem<S>& p, const int64_t* starts, const S* out_grad, S* to,
                  const cuda::Stream& stream);

template <class S>
void walk_backward(const Backward<S>& args, const int64_t* starts, const cuda::Stream& stream);

// out[i] = the sum of partials[part, i]. A block takes a warp's worth of columns, and its warps share the
// parts.
template <class S>
PADDLE_EXT_KERNEL sum_parts(const Wide<S>* partials, int64_t parts, int64_t size, S* out) {
  constexpr int kWarps = cuda::kThreads / cuda::kWarp;
  auto& shares = cuda::shared<double[kWarps][cuda::kWarp]>();
  const int lane = threadIdx.x % cuda::kWarp, warp = threadIdx.x / cuda::kWarp;
  const int64_t column = int64_t{blockIdx.x} * cuda::kWarp + lane;
  double sum = 0;
  for (int64_t part = warp; column < size && part < parts; part += kWarps)
    sum += partials[part * size + column];
  shares[warp][lane] = sum;
  cuda::barrier();
  if (warp > 0 || column >= size) return;
  for (int other = 1; other < kWarps; ++other) sum += shares[other][lane];
  out[column] = narrow<S>(sum);
}

}  // namespace paddle_ext::row_conv
