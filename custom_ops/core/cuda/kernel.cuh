// What every cuda*.cu includes: launches, reductions in a fixed order, packets, and the export of its
// kernels.
#pragma once

#include <cmath>

#include "core/cuda/hardware.cuh"
#include "core/error.h"

namespace paddle_ext {

template <class Args>
void run_on_cuda(const Args& args, void* stream) {
  launch_kernels(args, stream);
}

// Makes launch_kernels(const Args&, stream) reachable from run_on_cuda. For use outside any namespace.
#define PADDLE_EXT_EXPORT_CUDA(...) \
  template void paddle_ext::run_on_cuda(const paddle_ext::__VA_ARGS__&, void*)
#define PADDLE_EXT_EXPORT_CUDA_FLOATS_AND_HALVES(Args) \
  PADDLE_EXT_EXPORT_CUDA(Args<float>);                 \
  PADDLE_EXT_EXPORT_CUDA(Args<double>);                \
  PADDLE_EXT_EXPORT_CUDA(Args<paddle_ext::Float16>);   \
  PADDLE_EXT_EXPORT_CUDA(Args<paddle_ext::BFloat16>)

namespace cuda {

constexpr int kWarp = 32, kThreads = 256;

// Starts a kernel's definition. It may use all the registers that one block can have.
#define PADDLE_EXT_KERNEL __global__ void __launch_bounds__(paddle_ext::cuda::kThreads, 1)

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t blocks, void* stream, const Arguments&... arguments) {
  require(blocks <= kMaxItems, "the input needs ", blocks, " blocks of threads, and a GPU takes ", kMaxItems);
  if (blocks > 0) start<Parameters...>(kernel, blocks, kThreads, stream, arguments...);
}

// With at least a thread for each of `count` items. The kernel leaves out the spare ones.
template <class Kernel, class... Arguments>
void launch_items(Kernel kernel, int64_t count, void* stream, const Arguments&... arguments) {
  launch(kernel, ceil_div(count, kThreads), stream, arguments...);
}

__device__ inline int64_t item() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

struct Add {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

// Merges the values of each kTeam neighbouring lanes, and gives all of them the result.
template <int kTeam, class T, class Merge = Add>
__device__ T reduce_team(T value, Merge merge = {}) {
  PADDLE_EXT_DEVICE_UNROLL
  for (int step = kTeam / 2; step > 0; step /= 2)
    value = merge(value, shuffle(value, (threadIdx.x % kWarp) ^ step));
  return value;
}

// Likewise for the whole block.
template <class T, class Merge = Add>
__device__ T reduce_block(T value, Merge merge = {}) {
  auto& by_warp = shared<T[kThreads / kWarp]>();
  value = reduce_team<kWarp>(value, merge);
  if (threadIdx.x % kWarp == 0) by_warp[threadIdx.x / kWarp] = value;
  barrier();
  T total = by_warp[0];
  PADDLE_EXT_DEVICE_UNROLL
  for (int warp = 1; warp < kThreads / kWarp; ++warp) total = merge(total, by_warp[warp]);
  barrier();  // Before another call writes by_warp.
  return total;
}

// The GPU's part in the formulas that all processors share.
struct Math {
  template <class T>
  PADDLE_EXT_ANYWHERE static T splat(T x) {
    return x;
  }
  template <class T>
  PADDLE_EXT_ANYWHERE static T fma(T a, T b, T c) {
    return std::fma(a, b, c);
  }
  template <class T>
  PADDLE_EXT_ANYWHERE static T exp(T x) {
    return std::exp(x);
  }
  template <class T>
  PADDLE_EXT_ANYWHERE static T log(T x) {
    return std::log(x);
  }
  template <class T>
  PADDLE_EXT_ANYWHERE static T tanh(T x) {
    return std::tanh(x);
  }
  PADDLE_EXT_ANYWHERE static void exp_both(double& a, double& b) {
    a = exp(a);
    b = exp(b);
  }
  PADDLE_EXT_ANYWHERE static void log_both(double& a, double& b) {
    a = log(a);
    b = log(b);
  }
};

// kCount neighbouring elements, moved by one instruction.
template <class S, int kCount>
struct alignas(kCount * sizeof(S)) Packet {
  S at[kCount];
};

template <int kCount, class S>
__device__ Packet<Wide<S>, kCount> load(const S* from) {
  const auto stored = *reinterpret_cast<const Packet<S, kCount>*>(from);
  Packet<Wide<S>, kCount> wide;
  PADDLE_EXT_DEVICE_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if constexpr (std::is_same_v<S, Float16>) {
      wide.at[i] = from_half(stored.at[i]);
    } else {
      wide.at[i] = widen(stored.at[i]);
    }
  }
  return wide;
}

template <class S, int kCount>
__device__ void store(S* to, const Packet<Wide<S>, kCount>& wide) {
  Packet<S, kCount> stored;
  PADDLE_EXT_DEVICE_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if constexpr (std::is_same_v<S, Float16>) {
      stored.at[i] = to_half(wide.at[i]);
    } else {
      stored.at[i] = narrow<S>(wide.at[i]);
    }
  }
  *reinterpret_cast<Packet<S, kCount>*>(to) = stored;
}

// Calls body(std::integral_constant<int, n>): a packet of 16 wide bytes if `sizes` (or-ed together) and every
// pointer allow it, else single elements.
template <class T, class Body, class... Pointees>
void with_packets(int64_t sizes, const Body& body, const Pointees*... pointers) {
  constexpr int kCount = 16 / sizeof(T);
  if (sizes % kCount == 0 && ((uintptr_t(pointers) % (kCount * sizeof(Pointees)) == 0) && ...)) {
    body(std::integral_constant<int, kCount>{});
  } else {
    body(std::integral_constant<int, 1>{});
  }
}

}  // namespace cuda
}  // namespace paddle_ext
