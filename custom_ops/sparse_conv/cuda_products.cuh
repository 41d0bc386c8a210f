// Three ways for a warp to add a[8 * kA x depth] @ b[depth x 8 * kB] to sums that it keeps in registers,
// where depth is 64 bytes of S. Lane 4 * g + q holds the q-th 16 bytes of a's rows 8 * i + g as a[i], and of
// b's columns 8 * n + g as b[n]. Its sums[i][2 * n + c] lies in row 8 * i + g and column 8 * n + 2 * q + c.
#pragma once

#include "core/cuda/kernel.cuh"
#include "sparse_conv/cuda_tilings.h"

namespace paddle_ext::sparse_conv {

using cuda::Packet;
using Words = Packet<uint32_t, 4>;
template <class S>
constexpr int kPacket = sizeof(Words) / sizeof(S);
template <class S>
constexpr int kDepth = 4 * kPacket<S>;

// Adds sixteen rows of the product to c, with two instructions.
template <class S>
__device__ void multiply_packets(float (&c)[4], const Words& upper, const Words& lower, const Words& b) {
  cuda::mma<S>(c, {upper.at[0], lower.at[0], upper.at[1], lower.at[1]}, {b.at[0], b.at[1]});
  cuda::mma<S>(c, {upper.at[2], lower.at[2], upper.at[3], lower.at[3]}, {b.at[2], b.at[3]});
}

// Float16 or BFloat16 on tensor cores, summed in float.
template <class Half>
struct TensorHalfPrecision {
  using S = Half;
  static constexpr ProductKind kKind = kTensorHalfPrecision;

  template <int kA, int kB>
  static __device__ void add(float (&sums)[kA][2 * kB], const Words (&a)[kA], const Words (&b)[kB], int) {
    PADDLE_EXT_DEVICE_UNROLL
    for (int n = 0; n < kB; ++n) {
      PADDLE_EXT_DEVICE_UNROLL
      for (int i = 0; i < kA; i += 2) {
        float c[4] = {sums[i][2 * n], sums[i][2 * n + 1], sums[i + 1][2 * n], sums[i + 1][2 * n + 1]};
        multiply_packets<S>(c, a[i], a[i + 1], b[n]);
        PADDLE_EXT_DEVICE_UNROLL
        for (int j = 0; j < 4; ++j) sums[i + j / 2][2 * n + j % 2] = c[j];
      }
    }
  }
};

// Floats on tensor cores, each as the sum of two TF32 numbers. An infinite operand gives NaN.
struct TensorFloats {
  using S = float;
  static constexpr ProductKind kKind = kTensorFloats;

  struct Split {
    __device__ explicit Split(const Words& whole) {
      PADDLE_EXT_DEVICE_UNROLL
      for (int j = 0; j < 4; ++j) {
        high.at[j] = (whole.at[j] + 0x1000) & ~0x1fffu;
        low.at[j] = bit_cast<uint32_t>(bit_cast<float>(whole.at[j]) - bit_cast<float>(high.at[j]));
        // Rounding carries the NaN that a GPU makes, 0x7fffffff, into the sign. `low` is then NaN instead.
      }
    }
    Words high, low;
  };

  template <int kA, int kB>
  static __device__ void add(float (&sums)[kA][2 * kB], const Words (&a)[kA], const Words (&b)[kB], int) {
    PADDLE_EXT_DEVICE_UNROLL
    for (int n = 0; n < kB; ++n) {
      PADDLE_EXT_DEVICE_UNROLL
      for (int i = 0; i < kA; i += 2) {
        // Tensor cores round their sums towards zero, so they only get short ones.
        const Split upper(a[i]), lower(a[i + 1]), column(b[n]);
        float c[4] = {};
        multiply_packets<S>(c, upper.low, lower.low, column.high);
        multiply_packets<S>(c, upper.high, lower.high, column.low);
        multiply_packets<S>(c, upper.high, lower.high, column.high);
        PADDLE_EXT_DEVICE_UNROLL
        for (int j = 0; j < 4; ++j) sums[i + j / 2][2 * n + j % 2] += c[j];
      }
    }
  }
};

// Any type by fused multiply-adds, in ascending order of depth as on the CPU.
template <class Stored>
struct PlainFma {
  using S = Stored;
  using T = Wide<S>;
  static constexpr ProductKind kKind = sizeof(S) == 2   ? kFmaHalfPrecision
                                       : sizeof(S) == 4 ? kFmaFloats
                                                        : kFmaDoubles;

  template <int kA, int kB>
  static __device__ void add(T (&sums)[kA][2 * kB], const Words (&a)[kA], const Words (&b)[kB], int lane) {
    const auto element = [](const Words& words, int j) {
      return cuda::widened(bit_cast<Packet<S, kPacket<S>>>(words).at[j]);
    };
    for (int holder = 0; holder < 4; ++holder) {
      PADDLE_EXT_DEVICE_UNROLL
      for (int j = 0; j < kPacket<S>; ++j) {
        T left[kA];
        PADDLE_EXT_DEVICE_UNROLL
        for (int i = 0; i < kA; ++i) left[i] = cuda::shuffle(element(a[i], j), lane / 4 * 4 + holder);
        PADDLE_EXT_DEVICE_UNROLL
        for (int n = 0; n < 2 * kB; ++n) {
          const T right = cuda::shuffle(element(b[n / 2], j), lane % 4 * 8 + n % 2 * 4 + holder);
          PADDLE_EXT_DEVICE_UNROLL
          for (int i = 0; i < kA; ++i) sums[i][n] = std::fma(left[i], right, sums[i][n]);
        }
      }
    }
  }
};

// Calls body(product), for the one that this device takes S with.
template <class S, class Body>
void with_product(const Body& body) {
  if constexpr (sizeof(S) == 2) {
    if (cuda::has_tensor_cores()) return body(TensorHalfPrecision<S>{});
  } else if constexpr (sizeof(S) == 4) {
    if (cuda::has_tensor_cores() && !cuda::float32_by_fma) return body(TensorFloats{});
  }
  body(PlainFma<S>{});
}

}  // namespace paddle_ext::sparse_conv
