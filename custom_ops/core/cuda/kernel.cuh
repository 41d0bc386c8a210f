// What every cuda*.cu includes: launches, reductions in a fixed order, packets, and the export of its
// kernels.
#pragma once

#include <cmath>

#include "core/cuda/faults.h"
#include "core/cuda/hardware.cuh"
#include "core/error.h"

namespace paddle_ext {

template <class Args>
void run_on_cuda(const Args& args, const cuda::Stream& stream) {
  launch_kernels(args, stream);
}

// Makes launch_kernels(const Args&, stream) reachable from run_on_cuda. For use outside any namespace.
#define PADDLE_EXT_EXPORT_CUDA(...) \
  template void paddle_ext::run_on_cuda(const paddle_ext::__VA_ARGS__&, const paddle_ext::cuda::Stream&)
#define PADDLE_EXT_EXPORT_CUDA_ALL_FLOATS(Args)      \
  PADDLE_EXT_EXPORT_CUDA(Args<float>);               \
  PADDLE_EXT_EXPORT_CUDA(Args<double>);              \
  PADDLE_EXT_EXPORT_CUDA(Args<paddle_ext::Float16>); \
  PADDLE_EXT_EXPORT_CUDA(Args<paddle_ext::BFloat16>)

namespace cuda {

// A block has kThreads threads, or kFewThreads where each needs many registers or runs for long.
constexpr int kWarp = 32, kThreads = 256, kFewThreads = 128;

// Starts a kernel's definition. `blocks` must fit on one multiprocessor, which caps a thread's registers.
// With no such number, the compiler would rather spill a few. From sm_120 on, one block fewer avoids spills.
#define PADDLE_EXT_KERNEL_OF(threads, blocks) \
  __global__ void __launch_bounds__(threads,  \
                                    (blocks) - ((blocks) > 1 && paddle_ext::cuda::kArchitecture >= 120))
#define PADDLE_EXT_KERNEL PADDLE_EXT_KERNEL_OF(paddle_ext::cuda::kThreads, 1)

template <int kBlock = kThreads, class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t blocks, const Stream& stream,
            const Arguments&... arguments) {
  require(blocks <= kMaxItems, "the input needs ", blocks, " blocks of threads, and a GPU takes ", kMaxItems);
  if (blocks > 0) start<Parameters...>(kernel, blocks, kBlock, stream.handle, arguments...);
}

// Launches at least a thread for each of `count` items. The kernel must skip the spare threads.
template <int kBlock = kThreads, class Kernel, class... Arguments>
void launch_items(Kernel kernel, int64_t count, const Stream& stream, const Arguments&... arguments) {
  launch<kBlock>(kernel, ceil_div(count, kBlock), stream, arguments...);
}

template <int kBlock = kThreads>
__device__ int64_t item() {
  return int64_t{blockIdx.x} * kBlock + threadIdx.x;
}

// Of numbers that are not negative. Dividing 64 bits takes several times as long.
__device__ inline int64_t quotient(int64_t a, int64_t b) {
  return (a | b) >> 32 ? a / b : uint32_t(a) / uint32_t(b);
}

// The last i in [0, count) for which holds(i), or 0. It must hold up to some point and not after it.
template <class Holds>
__device__ int64_t last_where(int64_t count, const Holds& holds) {
  int64_t low = 0;
  for (int64_t high = count; high - low > 1;) {
    const int64_t middle = (low + high) / 2;
    if (holds(middle)) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

static PADDLE_EXT_DEVICE_CALL __attribute__((unused)) void report(Reporter to, int kind, int64_t position,
                                                                  int64_t first = 0, int64_t second = 0,
                                                                  int64_t third = 0) {
  if (!to.words) return;
  const uint64_t rank = to.call << 50 | uint64_t(kind) << 47 | uint64_t(lesser(position, kMaxItems)) << 16;
  for (int word = 0; word < Reporter::kWords; ++word) {
    const uint64_t value = word < 4 ? first : word < 8 ? second : third;
    lower_to(to.words + word, rank | (value >> word % 4 * 16 & 0xffff));
  }
  *to.flag = 1;
}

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

// Merges the values of all the block's threads.
template <class T, class Merge = Add>
__device__ T reduce_block(T value, Merge merge = {}) {
  auto& by_warp = shared<T[kThreads / kWarp]>();
  value = reduce_team<kWarp>(value, merge);
  if (threadIdx.x % kWarp == 0) by_warp[threadIdx.x / kWarp] = value;
  barrier();
  T total = by_warp[0];
  PADDLE_EXT_DEVICE_UNROLL
  for (int warp = 1; warp < kThreads / kWarp; ++warp) total = merge(total, by_warp[warp]);
  barrier();  // Every thread must read by_warp before the next call writes it.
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
  PADDLE_EXT_ANYWHERE static T sqrt(T x) {
    return std::sqrt(x);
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

constexpr size_t packet_alignment(size_t bytes) { return bytes < 16 ? bytes : 16; }

// kCount neighbouring elements, moved 16 bytes at a time.
template <class S, int kCount>
struct alignas(packet_alignment(kCount * sizeof(S))) Packet {
  S at[kCount];
};

// Loading and widening are apart, so that several loads can be in flight.
template <int kCount, class S>
__device__ Packet<S, kCount> load_stored(const S* from) {
  return *reinterpret_cast<const Packet<S, kCount>*>(from);
}

template <class S>
__device__ Wide<S> widened(S stored) {
  if constexpr (std::is_same_v<S, Float16>) {
    return from_half(stored);
  } else {
    return widen(stored);
  }
}

template <class S, int kCount>
__device__ Packet<Wide<S>, kCount> widened(const Packet<S, kCount>& stored) {
  Packet<Wide<S>, kCount> wide;
  PADDLE_EXT_DEVICE_UNROLL
  for (int i = 0; i < kCount; ++i) wide.at[i] = widened(stored.at[i]);
  return wide;
}

template <int kCount, class S>
__device__ Packet<Wide<S>, kCount> load(const S* from) {
  return widened(load_stored<kCount>(from));
}

template <class S>
__device__ S narrowed(Wide<S> wide) {
  if constexpr (std::is_same_v<S, Float16>) {
    return to_half(wide);
  } else if constexpr (std::is_same_v<S, BFloat16>) {
    return to_bfloat16(wide);
  } else {
    return wide;
  }
}

template <class S, int kCount>
__device__ void store(S* to, const Packet<Wide<S>, kCount>& wide) {
  Packet<S, kCount> stored;
  PADDLE_EXT_DEVICE_UNROLL
  for (int i = 0; i < kCount; ++i) stored.at[i] = narrowed<S>(wide.at[i]);
  *reinterpret_cast<Packet<S, kCount>*>(to) = stored;
}

// Whether `sizes`, or-ed together, and every pointer allow packets of kCount elements.
template <int kCount, class... Pointees>
bool allows_packets(int64_t sizes, const Pointees*... pointers) {
  return sizes % kCount == 0 &&
         ((uintptr_t(pointers) % packet_alignment(kCount * sizeof(Pointees)) == 0) && ...);
}

// Calls body(std::integral_constant<int, n>): 16 bytes of S where that is allowed, else single elements.
template <class S, class Body, class... Pointees>
void with_packets(int64_t sizes, const Body& body, const Pointees*... pointers) {
  constexpr int kCount = 16 / sizeof(S);
  if (allows_packets<kCount>(sizes, pointers...)) {
    body(std::integral_constant<int, kCount>{});
  } else {
    body(std::integral_constant<int, 1>{});
  }
}

}  // namespace cuda
}  // namespace paddle_ext
