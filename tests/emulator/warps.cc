// The calls that a whole warp makes together.
#include <array>
#include <cmath>
#include <cstdlib>
#include <cstring>

#include "core/types.h"
#include "emulator.h"

namespace emulator {

void shuffle(void* value, size_t bytes, int lane) {
  if (unsigned(lane) >= kWarp) stop_kernel("asked for a lane outside its warp");
  memcpy(value, static_cast<const char*>(exchange(value, bytes)) + lane * bytes, bytes);
}

uint32_t or_lanes(uint32_t bits) {
  const uint32_t* all = static_cast<const uint32_t*>(exchange(&bits, sizeof bits));
  for (unsigned lane = 0; lane < kWarp; ++lane) bits |= all[lane];
  return bits;
}

// Sums are rounded to nearest, once. Tensor cores round towards zero.
template <class S>
void mma(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  using namespace paddle_ext;
  constexpr int kPerWord = 4 / sizeof(S);
  constexpr uint32_t kUsedBits = std::is_same_v<S, float> ? ~0x1fffu : ~0u;
  using Words = float[6][kPerWord];  // a's, then b's.
  Words own;
  for (int word = 0; word < 6; ++word) {
    const auto elements = bit_cast<std::array<S, kPerWord>>((word < 4 ? a[word] : b[word - 4]) & kUsedBits);
    for (int k = 0; k < kPerWord; ++k) own[word][k] = widen(elements[k]);
    // A planted fault: what a float32 has beyond TF32 is lost.
    static const bool loses_low_parts = std::getenv("EMULATOR_LOSES_LOW_PARTS");
    if (std::is_same_v<S, float> && loses_low_parts && std::abs(own[word][0]) < 0x1p-10) own[word][0] = 0;
  }
  const Words* lanes = static_cast<const Words*>(exchange(own, sizeof own));
  const int lane = thread_index().x % kWarp;
  for (int i = 0; i < 4; ++i) {
    const int row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
    double sum = c[i];
    for (int word = 0; word < 8; ++word) {
      const float* left = lanes[row % 8 * 4 + word % 4][word / 4 * 2 + row / 8];
      const float* right = lanes[column * 4 + word % 4][4 + word / 4];
      for (int k = 0; k < kPerWord; ++k) sum += double(left[k]) * right[k];
    }
    c[i] = sum;
  }
}

template void mma<float>(float (&)[4], const uint32_t (&)[4], const uint32_t (&)[2]);
template void mma<paddle_ext::Float16>(float (&)[4], const uint32_t (&)[4], const uint32_t (&)[2]);
template void mma<paddle_ext::BFloat16>(float (&)[4], const uint32_t (&)[4], const uint32_t (&)[2]);

}  // namespace emulator
