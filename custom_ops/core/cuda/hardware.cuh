// All that a kernel asks of the GPU beyond arithmetic. tests/emulator has a file of this name that does the
// same on the host.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/cuda/runtime.h"

#define PADDLE_EXT_DEVICE_UNROLL _Pragma("unroll")
#define PADDLE_EXT_DEVICE_UNROLL_BY_4 _Pragma("unroll 4")
#define PADDLE_EXT_DEVICE_NO_UNROLL _Pragma("unroll 1")
// For rare or long code, which would otherwise be repeated in every step of an unrolled loop.
#define PADDLE_EXT_DEVICE_CALL __device__ __noinline__

namespace paddle_ext::cuda {

// Waits for the block's threads.
__device__ inline void barrier() { __syncthreads(); }

// The block's shared memory: one uninitialised T for each type T.
template <class T>
__device__ T& shared() {
  __shared__ T storage;
  return storage;
}

// The value that `lane` passed. All of the warp's lanes must make the call together.
template <class T>
__device__ T shuffle(T value, int lane) {
  static_assert(sizeof(T) % sizeof(uint32_t) == 0);
  uint32_t words[sizeof(T) / sizeof(uint32_t)];
  memcpy(words, &value, sizeof value);
  PADDLE_EXT_DEVICE_UNROLL
  for (uint32_t& word : words) word = __shfl_sync(~0u, word, lane);
  memcpy(&value, words, sizeof value);
  return value;
}

// A whole warp calls these together. They give a bit for each lane's vote, and the union of the lanes' bits.
__device__ inline uint32_t ballot(bool vote) { return __ballot_sync(~0u, vote); }
__device__ inline uint32_t or_lanes(uint32_t bits) {
#if __CUDA_ARCH__ >= 800
  return __reduce_or_sync(~0u, bits);
#else
  for (int step = 1; step < 32; step *= 2) bits |= __shfl_xor_sync(~0u, bits, step);
  return bits;
#endif
}

// The same number. The compiler works out again whatever follows from it, and so need not hold that in
// registers meanwhile.
__device__ inline uint32_t afresh(uint32_t number) {
  asm volatile("" : "+r"(number));
  return number;
}

__device__ inline int count_ones(uint32_t bits) { return __popc(bits); }
__device__ inline int lowest_one(uint32_t bits) { return __ffs(bits) - 1; }

// The architecture that device code is being compiled for, such as 90. Tiles were tuned on that one, and some
// take a few more registers on others.
#ifdef __CUDA_ARCH__
constexpr int kArchitecture = __CUDA_ARCH__ / 10;
#else
constexpr int kArchitecture = 90;
#endif

// c[16 x 8] += a[16 x k] @ b[k x 8] on tensor cores, by a whole warp, from sm_80 on. k is eight words of S,
// and float stands for TF32. With g = lane / 4 and q = lane % 4, a lane holds:
//   a[0], a[1]: word q of a's rows g and g + 8.      a[2], a[3]: word q + 4 of those rows.
//   b[0], b[1]: words q and q + 4 of b's column g.
//   c[0], c[1]: columns 2q and 2q + 1 of c's row g.  c[2], c[3]: those of row g + 8.
template <class S>
__device__ void mma(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
#if __CUDA_ARCH__ >= 800
#define PADDLE_EXT_MMA(shape, type)                                                   \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (std::is_same_v<S, Float16>) PADDLE_EXT_MMA("m16n8k16", "f16");
  if constexpr (std::is_same_v<S, BFloat16>) PADDLE_EXT_MMA("m16n8k16", "bf16");
  if constexpr (std::is_same_v<S, float>) PADDLE_EXT_MMA("m16n8k8", "tf32");
#undef PADDLE_EXT_MMA
#endif
}

// An integer minimum does not depend on the order of its callers.
__device__ inline void lower_to(uint64_t* target, uint64_t value) {
  atomicMin(reinterpret_cast<unsigned long long*>(target), value);
}
__device__ inline void lower_to(uint32_t* target, uint32_t value) { atomicMin(target, value); }

// These return what `target` held.
__device__ inline uint32_t set_bits(uint32_t* target, uint32_t bits) { return atomicOr(target, bits); }
__device__ inline uint64_t compare_and_swap(uint64_t* target, uint64_t expected, uint64_t value) {
  return atomicCAS(reinterpret_cast<unsigned long long*>(target), expected, value);
}

// 2^x in one instruction, to 2 units in the last place. Subnormal results become 0.
__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// One instruction each, where widen and narrow take several.
__device__ inline float from_half(Float16 x) { return __half2float(__ushort_as_half(x.bits)); }
__device__ inline Float16 to_half(float x) { return {__half_as_ushort(__float2half_rn(x))}; }
__device__ inline BFloat16 to_bfloat16(float x) { return {__nv_bfloat16_raw(__float2bfloat16_rn(x)).x}; }

void check_launch();

template <class... Parameters>
void start(void (*kernel)(Parameters...), unsigned blocks, unsigned threads, void* stream,
           Parameters... arguments) {
  kernel<<<blocks, threads, 0, cudaStream_t(stream)>>>(arguments...);
  check_launch();
}

}  // namespace paddle_ext::cuda
