// core/cuda/runtime.h on the emulator. There is one stream, which finishes its work at once.
#include "core/cuda/runtime.h"

#include <algorithm>
#include <new>
#include <numeric>

#include "emulator.h"

namespace paddle_ext::cuda {

int current_device() { return emulator::current_device(); }

void set_device(int device) { emulator::current_device() = device; }

std::shared_ptr<void> allocate_from_driver(size_t bytes) {
  if (void* block = emulator::allocate(bytes)) return {block, emulator::release};
  throw std::bad_alloc();
}

uint32_t* allocate_flag() { return emulator::allocate_flag(); }

void synchronize(const Stream&) { emulator::count_wait(); }

void synchronize_device() { emulator::count_wait(); }

void copy(void* to, const void* from, size_t bytes, const Stream&) { emulator::copy(to, from, bytes); }

void copy_rows(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t bytes, size_t rows,
               const Stream&) {
  for (size_t row = 0; row < rows; ++row)
    emulator::copy(static_cast<char*>(to) + row * to_pitch, static_cast<const char*>(from) + row * from_pitch,
                   bytes);
}

void fill(void* to, int byte, size_t bytes, const Stream&) { emulator::fill(to, byte, bytes); }

// It counts as one launch, though CUB makes several.
void sort_pairs(const uint32_t* keys, uint32_t* sorted_keys, const uint32_t* values, uint32_t* sorted_values,
                int64_t count, int bits, const Stream&) {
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
