// What every cuda.cu includes. A kernel is a struct whose phases have a barrier between them and share
// nothing but its Shared. That lets the tests run the same bodies on the host, in any order of blocks and
// threads.
#pragma once

#include <cmath>
#include <functional>

#include "core/cuda.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif
#ifdef __CUDA_ARCH__
#define PADDLE_EXT_DEVICE_UNROLL _Pragma("unroll")
#else
#define PADDLE_EXT_DEVICE_UNROLL
#endif

namespace paddle_ext {

template <class Args>
void run_on_cuda(const Args& args, void* stream) {
  launch_kernels(args, stream);
}

#define PADDLE_EXT_EXPORT_CUDA(...) \
  template void paddle_ext::run_on_cuda(const paddle_ext::__VA_ARGS__&, void*)
#define PADDLE_EXT_EXPORT_CUDA_FLOATS_AND_HALVES(Args) \
  PADDLE_EXT_EXPORT_CUDA(Args<float>);                 \
  PADDLE_EXT_EXPORT_CUDA(Args<double>);                \
  PADDLE_EXT_EXPORT_CUDA(Args<paddle_ext::Float16>);   \
  PADDLE_EXT_EXPORT_CUDA(Args<paddle_ext::BFloat16>)

namespace cuda {

constexpr int kThreads = 256;

#ifdef __CUDACC__
void check_launch();

template <class Kernel>
__global__ void __launch_bounds__(kThreads, 1) run_phases(const Kernel kernel, int64_t blocks) {
  __shared__ typename Kernel::Shared shared;
  for (int64_t block = blockIdx.x; block < blocks; block += gridDim.x) {
#pragma unroll
    for (int phase = 0; phase < Kernel::kPhases; ++phase) {
      kernel(phase, block, threadIdx.x, shared);
      if (Kernel::kPhases > 1) __syncthreads();
    }
  }
}

template <class Kernel>
void launch(const Kernel& kernel, int64_t blocks, void* stream) {
  if (blocks == 0) return;
  run_phases<<<lesser(blocks, kMaxItems), kThreads, 0, cudaStream_t(stream)>>>(kernel, blocks);
  check_launch();
}
#else
void emulate(int64_t blocks, int phases, size_t shared_bytes,
             const std::function<void(int, int64_t, int, void*)>& body);

template <class Kernel>
void launch(const Kernel& kernel, int64_t blocks, void*) {
  using Shared = typename Kernel::Shared;
  emulate(blocks, Kernel::kPhases, sizeof(Shared), [&](int phase, int64_t block, int thread, void* shared) {
    kernel(phase, block, thread, *static_cast<Shared*>(shared));
  });
}
#endif

template <class Body>
struct EachItem {
  static constexpr int kPhases = 1;
  using Shared = char;
  PADDLE_EXT_ANYWHERE void operator()(int, int64_t block, int thread, Shared&) const {
    if (block * kThreads + thread < count) body(block * kThreads + thread);
  }
  Body body;
  int64_t count;
};

// Calls body(item) for each item in [0, count), a thread each.
template <class Body>
void launch_items(const Body& body, int64_t count, void* stream) {
  launch(EachItem<Body>{body, count}, ceil_div(count, kThreads), stream);
}

// Merges a block's items into the first, in a fixed order, over steps 0 and 1. Both need a barrier before
// them.
constexpr int kFoldSteps = 2;
template <class Item>
PADDLE_EXT_ANYWHERE void fold(int step, int thread, Item (&items)[kThreads]) {
  const int stride = step == 0 ? 16 : 1;
  if (thread >= stride) return;
  Item total = items[thread];
  for (int i = 1; i < 16; ++i) total += items[thread + i * stride];
  items[thread] = total;
}

// The only atomic: an integer minimum does not depend on the order of its callers.
PADDLE_EXT_ANYWHERE void lower_to(uint32_t* target, uint32_t value) {
#ifdef __CUDA_ARCH__
  atomicMin(target, value);
#else
  if (value < *target) *target = value;
#endif
}

// kCount neighbouring elements, moved by one instruction.
template <class S, int kCount>
struct alignas(kCount * sizeof(S)) Packet {
  S at[kCount];
};

template <int kCount, class S>
PADDLE_EXT_ANYWHERE Packet<Wide<S>, kCount> load(const S* from) {
  const auto stored = *reinterpret_cast<const Packet<S, kCount>*>(from);
  Packet<Wide<S>, kCount> wide;
  PADDLE_EXT_DEVICE_UNROLL
  for (int i = 0; i < kCount; ++i) {
#ifdef __CUDA_ARCH__
    if constexpr (std::is_same_v<S, Float16>) {
      wide.at[i] = __half2float(__ushort_as_half(stored.at[i].bits));
      continue;
    }
#endif
    wide.at[i] = widen(stored.at[i]);
  }
  return wide;
}

template <class S, int kCount>
PADDLE_EXT_ANYWHERE void store(S* to, const Packet<Wide<S>, kCount>& wide) {
  Packet<S, kCount> stored;
  PADDLE_EXT_DEVICE_UNROLL
  for (int i = 0; i < kCount; ++i) {
#ifdef __CUDA_ARCH__
    if constexpr (std::is_same_v<S, Float16>) {
      stored.at[i].bits = __half_as_ushort(__float2half_rn(wide.at[i]));
      continue;
    }
#endif
    stored.at[i] = narrow<S>(wide.at[i]);
  }
  *reinterpret_cast<Packet<S, kCount>*>(to) = stored;
}

// Calls body(std::integral_constant<int, n>): a packet of 16 wide bytes if `sizes` (or-ed together) and every
// pointer allow it, else single elements.
template <class T, class Body, class... Pointees>
void with_packets(int64_t sizes, const Body& body, const Pointees*... pointers) {
  constexpr int kCount = 16 / sizeof(T);
  if (sizes % kCount == 0 && ((uintptr_t(pointers) % (kCount * sizeof(Pointees)) == 0) && ...)) {
    return body(std::integral_constant<int, kCount>{});
  }
  body(std::integral_constant<int, 1>{});
}

}  // namespace cuda
}  // namespace paddle_ext
