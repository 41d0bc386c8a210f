// Takes the place of custom_ops/core/cuda/hardware.cuh, which documents these names.
#pragma once

#include <array>
#include <cmath>
#include <tuple>

#include "core/cuda/runtime.h"
#include "emulator.h"

#define __global__
#define __device__
#define __launch_bounds__(...)
#define threadIdx (emulator::thread_index())
#define blockIdx (emulator::block_index())
#define PADDLE_EXT_DEVICE_UNROLL
#define PADDLE_EXT_DEVICE_UNROLL_BY_4
#define PADDLE_EXT_DEVICE_CALL

namespace paddle_ext::cuda {

using emulator::barrier;

template <class T>
T& shared() {
  static char key;
  return *static_cast<T*>(emulator::shared(&key, sizeof(T)));
}

template <class T>
std::array<T, emulator::kWarp> from_all_lanes(const T& value) {
  std::array<T, emulator::kWarp> all;
  emulator::exchange(&value, sizeof value, all.data());
  return all;
}

template <class T>
T shuffle(T value, int lane) {
  return from_all_lanes(value)[lane];
}

// Sums are rounded to nearest, once. Tensor cores round towards zero.
template <class S>
void mma(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  struct Operands {
    uint32_t a[4], b[2];
  };
  using Elements = std::array<S, 4 / sizeof(S)>;
  constexpr uint32_t kUsedBits = std::is_same_v<S, float> ? ~0x1fffu : ~0u;
  const auto lanes = from_all_lanes(Operands{{a[0], a[1], a[2], a[3]}, {b[0], b[1]}});
  const int lane = threadIdx.x % emulator::kWarp;
  for (int i = 0; i < 4; ++i) {
    const int row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
    double sum = c[i];
    for (int word = 0; word < 8; ++word) {
      const auto left =
          bit_cast<Elements>(lanes[row % 8 * 4 + word % 4].a[word / 4 * 2 + row / 8] & kUsedBits);
      const auto right = bit_cast<Elements>(lanes[column * 4 + word % 4].b[word / 4] & kUsedBits);
      for (size_t k = 0; k < left.size(); ++k) sum += double(widen(left[k])) * widen(right[k]);
    }
    c[i] = sum;
  }
}

inline void lower_to(uint64_t* target, uint64_t value) {
  if (value < *target) *target = value;
}

inline float fast_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

inline float from_half(Float16 x) { return widen(x); }
inline Float16 to_half(float x) { return narrow<Float16>(x); }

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
  emulator::run({blocks, threads, make, &call, sizeof call});
}

}  // namespace paddle_ext::cuda
