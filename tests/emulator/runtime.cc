// core/cuda/runtime.h on the emulator. There is one stream, which finishes its work at once.
#include "core/cuda/runtime.h"

#include <algorithm>
#include <cstdlib>
#include <new>
#include <numeric>

#include "emulator.h"

static bool tensor_cores = !std::getenv("EMULATOR_BEFORE_SM_80"), capturing = false;

extern "C" void emulator_set_capturing(bool now) { capturing = now; }

void emulator::emulator_set_tensor_cores(bool present) { tensor_cores = present; }

namespace paddle_ext::cuda {
namespace {

template <class T>
void check(const T* array, int64_t count, bool writes) {
  const char* wrong = emulator::is_device_memory(array)
                          ? emulator::check_access(array, count * sizeof(T), writes)
                          : "touched host memory";
  if (wrong && count > 0) emulator::report(std::string("a sort or scan ") + wrong);
}

// As CUB makes them for a large input: a histogram, its scan, and a pass for every 8 bits.
int launches_to_sort(int bits) { return 2 + ceil_div(bits, 8); }

}  // namespace

int current_device() { return emulator::current_device(); }

void set_device(int device) { emulator::current_device() = device; }

std::shared_ptr<void> allocate_from_driver(size_t bytes) {
  if (void* block = emulator::allocate(bytes)) return {block, emulator::release};
  throw std::bad_alloc();
}

uint32_t* allocate_flag() { return emulator::allocate_flag(); }

void synchronize(const Stream&) { emulator::count_wait(); }

void synchronize_device() { emulator::count_wait(); }

bool has_tensor_cores() { return tensor_cores; }

std::string describe_card(int) {
  const char* driver = std::getenv("EMULATOR_DRIVER");
  return std::string("An emulated card, driver ") + (driver ? driver : "1");
}

bool is_capturing(const Stream&) { return capturing; }

void copy(void* to, const void* from, size_t bytes, const Stream&) { emulator::copy(to, from, bytes); }

void copy_rows(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t bytes, size_t rows,
               const Stream&) {
  for (size_t row = 0; row < rows; ++row)
    emulator::copy(static_cast<char*>(to) + row * to_pitch, static_cast<const char*>(from) + row * from_pitch,
                   bytes);
}

void fill(void* to, int byte, size_t bytes, const Stream&) { emulator::fill(to, byte, bytes); }

template <class Key>
void sort_pairs(const Key* keys, Key* sorted_keys, const uint32_t* values, uint32_t* sorted_values,
                int64_t count, int bits, const Stream&) {
  const emulator::Lock lock(emulator::device_mutex);
  check(keys, count, false);
  check(values, count, false);
  check(sorted_keys, count, true);
  check(sorted_values, count, true);
  emulator::count_launch(launches_to_sort(bits));
  const emulator::Opened memory;
  const int ignored = 8 * sizeof(Key) - bits;
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [=](int64_t a, int64_t b) { return keys[a] << ignored < keys[b] << ignored; });
  for (int64_t i = 0; i < count; ++i) {
    sorted_keys[i] = keys[order[i]];
    sorted_values[i] = values[order[i]];
  }
}

template void sort_pairs(const uint32_t*, uint32_t*, const uint32_t*, uint32_t*, int64_t, int, const Stream&);
template void sort_pairs(const uint64_t*, uint64_t*, const uint32_t*, uint32_t*, int64_t, int, const Stream&);

void sort_distinct(uint64_t* keys, int64_t count, int bits, int64_t* distinct, const Stream&) {
  const emulator::Lock lock(emulator::device_mutex);
  check(keys, count, false);
  check(distinct, 1, true);
  emulator::count_launch(launches_to_sort(bits) + 2);
  const emulator::Opened memory;
  std::stable_sort(keys, keys + count,
                   [=](uint64_t a, uint64_t b) { return a << (64 - bits) < b << (64 - bits); });
  *distinct = std::unique(keys, keys + count) - keys;
}

void exclusive_sum(int64_t* items, int64_t count, const Stream&) {
  const emulator::Lock lock(emulator::device_mutex);
  check(items, count, false);
  emulator::count_launch(2);
  const emulator::Opened memory;
  std::exclusive_scan(items, items + count, items, int64_t{0});
}

}  // namespace paddle_ext::cuda
