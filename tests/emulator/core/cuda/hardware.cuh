// Takes the place of custom_ops/core/cuda/hardware.cuh, which documents these names.
#pragma once

#include <cmath>
#include <tuple>

#include "core/cuda/runtime.h"
#include "emulator.h"

#define __global__ __attribute__((abi_tag("kernel")))  // So that the kernels can be listed.
#define __device__
#define __launch_bounds__(...)
#define threadIdx (emulator::thread_index())
#define blockIdx (emulator::block_index())
#define PADDLE_EXT_DEVICE_UNROLL
#define PADDLE_EXT_DEVICE_UNROLL_BY_4
#define PADDLE_EXT_DEVICE_NO_UNROLL
#define PADDLE_EXT_DEVICE_CALL

namespace paddle_ext::cuda {

using emulator::barrier;

template <class T>
T& shared() {
  static char key;
  return *static_cast<T*>(emulator::shared(&key, sizeof(T)));
}

template <class T>
T shuffle(T value, int lane) {
  emulator::shuffle(&value, sizeof value, lane);
  return value;
}

using emulator::mma;
using emulator::or_lanes;

inline uint32_t ballot(bool vote) { return or_lanes(uint32_t{vote} << threadIdx.x % emulator::kWarp); }

inline int count_ones(uint32_t bits) { return __builtin_popcount(bits); }
inline int lowest_one(uint32_t bits) { return __builtin_ctz(bits); }

// The newest, whose kernels take every step that sm_90's do, and some in two parts.
constexpr int kArchitecture = 120;

template <class T>
void lower_to(T* target, std::common_type_t<T> value) {
  if (value < *target) *target = value;
}

// It is atomic, so the check for races in shared memory must not see it.
[[gnu::noinline, gnu::no_sanitize("thread")]] inline uint32_t set_bits(uint32_t* target, uint32_t bits) {
  const uint32_t held = *target;
  *target = held | bits;
  return held;
}

inline uint64_t compare_and_swap(uint64_t* target, uint64_t expected, uint64_t value) {
  const uint64_t held = *target;
  if (held == expected) *target = value;
  return held;
}

inline uint32_t afresh(uint32_t number) { return number; }

inline float fast_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

inline float from_half(Float16 x) { return widen(x); }
inline Float16 to_half(float x) { return narrow<Float16>(x); }
inline BFloat16 to_bfloat16(float x) { return narrow<BFloat16>(x); }

template <class... Parameters>
void start(void (*kernel)(Parameters...), unsigned blocks, unsigned threads, void*, Parameters... arguments) {
  struct Call {
    void (*kernel)(Parameters...);
    std::tuple<Parameters...> arguments;
  };
  const Call call{kernel, {arguments...}};
  const auto make = [](const void* erased) {
    const Call& given = *static_cast<const Call*>(erased);
    std::apply(given.kernel, given.arguments);
  };
  if (!emulator::may_launch(reinterpret_cast<const void*>(kernel))) return;
  emulator::run({blocks, threads, make, &call, sizeof call});
}

}  // namespace paddle_ext::cuda
