// core/cuda/runtime.h on the emulator. There is one stream, which finishes its work at once.
#include "core/cuda/runtime.h"

#include <algorithm>
#include <new>
#include <numeric>

#include "emulator.h"

namespace paddle_ext::cuda {

void* allocate(size_t bytes, void*) {
  if (bytes == 0) return nullptr;
  if (void* block = emulator::allocate(bytes)) return block;
  throw std::bad_alloc();
}

void release(void* block, void*) {
  if (block) emulator::release(block);
}

void copy(void* to, const void* from, size_t bytes, void*) { emulator::copy(to, from, bytes); }

void zero(void* to, size_t bytes, void*) { emulator::fill(to, 0, bytes); }

void synchronize(void*) { emulator::count_wait(); }

// It counts as one launch, though CUB makes several.
void sort_pairs(const uint32_t* keys, uint32_t* sorted_keys, const uint32_t* values, uint32_t* sorted_values,
                int64_t count, int bits, void*) {
  const emulator::Lock lock(emulator::device_mutex);
  const auto check = [&](const uint32_t* array, bool writes) {
    const char* wrong = emulator::is_device_memory(array)
                            ? emulator::check_access(array, count * sizeof *array, writes)
                            : "touched host memory";
    if (wrong) emulator::report(std::string("a sort ") + wrong);
  };
  check(keys, false);
  check(values, false);
  check(sorted_keys, true);
  check(sorted_values, true);
  emulator::count_launch();
  const emulator::Opened memory;
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [=](int64_t a, int64_t b) { return keys[a] << (32 - bits) < keys[b] << (32 - bits); });
  for (int64_t i = 0; i < count; ++i) {
    sorted_keys[i] = keys[order[i]];
    sorted_values[i] = values[order[i]];
  }
}

}  // namespace paddle_ext::cuda
