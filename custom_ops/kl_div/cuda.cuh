// What both losses' CUDA kernels share.
#pragma once

#include "core/cuda/kernel.cuh"
#include "kl_div/formulas.h"

namespace paddle_ext::kl_div {
namespace {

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

}  // namespace
}  // namespace paddle_ext::kl_div
