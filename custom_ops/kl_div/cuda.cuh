// What the losses' CUDA kernels share.
#pragma once

#include "core/cuda/kernel.cuh"
#include "kl_div/formulas.h"

namespace paddle_ext::kl_div {
namespace {

constexpr double kLog2E = 1.4426950408889634;

// Its `exp` is 2^x, which is one instruction, so the caller scales by log2(e).
struct Base2 : cuda::Math {
  __device__ static float exp(float x) { return cuda::fast_exp2(x); }
  __device__ static double exp(double x) { return std::exp2(x); }
};

// Runs as one block. `mask` has `count` flags, and is read only if the divisor is kKeptRows.
template <class X>
PADDLE_EXT_KERNEL write_total(Loss<X> loss, const double* values, int64_t count, const bool* mask) {
  const bool counts = loss.divisor == kKeptRows;
  double sum = 0, kept = 0;
  for (int64_t i = threadIdx.x; i < count; i += cuda::kThreads) {
    sum += values[i];
    if (counts) kept += mask[i];
  }
  sum = cuda::reduce_block(sum);
  const double divisor = counts ? std::fmax(1.0, cuda::reduce_block(kept)) : loss.divisor;
  if (threadIdx.x == 0) *loss.total = sum / divisor;
}

// Runs as one block.
template <class T>
PADDLE_EXT_KERNEL share_among_kept_rows(const T* total, const bool* mask, int64_t rows, T* share) {
  double kept = 0;
  for (int64_t row = threadIdx.x; row < rows; row += cuda::kThreads) kept += mask[row];
  kept = cuda::reduce_block(kept);
  if (threadIdx.x == 0) *share = *total / std::fmax(1.0, kept);
}

// The gradient of a row's loss, over the temperature.
template <class X>
struct RowUpstream {
  const X* each;
  const Wide<X>* total;
  Wide<X> factor;

  __device__ Wide<X> operator()(int64_t row) const { return (each ? widen(each[row]) : *total) * factor; }
};

// Owns the memory that a RowUpstream may point to.
template <class X>
struct SharedUpstream {
  template <class Problem>
  SharedUpstream(Loss<const X> grad, const Problem& p, const cuda::Stream& stream)
      : share(grad.divisor == kKeptRows, stream) {
    if (share.data) {
      cuda::launch(share_among_kept_rows<Wide<X>>, 1, stream, grad.total, p.mask, p.rows, share.data);
      grad = {nullptr, share.data, 1};
    }
    by_row = {grad.each, grad.total, Wide<X>(1 / p.temperature / (grad.each ? 1 : grad.divisor))};
  }

  const cuda::Array<Wide<X>> share;
  RowUpstream<X> by_row;
};

}  // namespace
}  // namespace paddle_ext::kl_div
