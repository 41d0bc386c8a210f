// Prints one core's float32 FMA rate, in FLOP/s, from independent chains that never touch memory.
#include <chrono>
#include <cstdio>

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

int main(int seed, char**) {
  typedef float Vector __attribute__((vector_size(4 * kLanes)));
  constexpr int kChains = 12, kSteps = 200'000'000;
  Vector chains[kChains];
  const Vector half = Vector{} + 0.5f * seed;
  for (int c = 0; c < kChains; ++c) chains[c] = half * float(c);
  const auto start = std::chrono::steady_clock::now();
  for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 12
    for (int c = 0; c < kChains; ++c) chains[c] = chains[c] * half + half;
  }
  for (int c = 1; c < kChains; ++c) chains[0] += chains[c];
  const volatile float kept = chains[0][0];
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  std::printf("%g\n", 2.0 * kLanes * kChains * kSteps / elapsed.count());
  return kept == 0;
}
