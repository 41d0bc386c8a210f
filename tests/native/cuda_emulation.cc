// The CUDA runtime on the host. Blocks, and the threads within each phase, run in a new shuffled order every
// time, and fresh memory is filled with NaN, so that a missing barrier or an unwritten value changes the
// result.
#include <algorithm>
#include <numeric>
#include <random>

#include "core/cuda_kernel.cuh"

namespace paddle_ext::cuda {

void* allocate(size_t bytes, void*) { return memset(operator new(bytes), 0xff, bytes); }
void release(void* block, void*) { operator delete(block); }
void copy(void* to, const void* from, size_t bytes, void*) {
  std::copy_n(static_cast<const char*>(from), bytes, static_cast<char*>(to));
}
void zero(void* to, size_t bytes, void*) { std::fill_n(static_cast<char*>(to), bytes, 0); }
void synchronize(void*) {}

void sort_pairs(const uint32_t* keys, uint32_t* sorted_keys, const uint32_t* values, uint32_t* sorted_values,
                int64_t count, int bits, void*) {
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [=](int64_t a, int64_t b) { return keys[a] << (32 - bits) < keys[b] << (32 - bits); });
  for (int64_t i = 0; i < count; ++i) sorted_keys[i] = keys[order[i]], sorted_values[i] = values[order[i]];
}

void emulate(int64_t blocks, int phases, size_t shared_bytes,
             const std::function<void(int, int64_t, int, void*)>& body) {
  static std::minstd_rand random;
  const auto shuffled = [](int64_t count) {
    std::vector<int64_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), random);
    return order;
  };
  const std::vector<int64_t> orders[] = {shuffled(kThreads), shuffled(kThreads), shuffled(kThreads)};
  for (int64_t block : shuffled(blocks)) {
    const Array<char> shared(shared_bytes, nullptr);
    for (int phase = 0; phase < phases; ++phase) {
      for (int64_t thread : orders[random() % 3]) body(phase, block, thread, shared.data);
    }
  }
}

}  // namespace paddle_ext::cuda
