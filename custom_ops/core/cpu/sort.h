// A stable, threaded radix sort.
#pragma once

#include <utility>

#include "core/cpu/memory.h"
#include "core/cpu/threads.h"

namespace paddle_ext {

// Sorts by key(item), which lies in [0, largest].
template <class Item, class Key>
void radix_sort(Buffer<Item>& items, uint64_t largest, const Key& key) {
  const int64_t count = items.size();
  if (count < 2 || largest == 0) return;
  const int bits = bit_width(largest);
  const int passes = ceil_div(bits, count < 1024 ? 8 : 11), digit_bits = ceil_div(bits, passes);
  const int64_t digits = int64_t{1} << digit_bits;
  const int64_t grain = greater(kTaskElements, ceil_div(count, 64)), blocks = ceil_div(count, grain);
  Buffer<Item> sorted(count);
  const Buffer<int64_t> slots(blocks * digits);
  for (int shift = 0; shift < bits; shift += digit_bits) {
    // Calls visit(item, slot), where each block of items has a slot for each digit.
    const auto for_each_item = [&](auto visit) {
      parallel_blocks(count, grain, [&](int64_t begin, int64_t end) {
        const Item* from = items.data();
        const uint64_t mask = digits - 1;
        int64_t* __restrict own_slots = slots.data() + begin / grain * digits;
        const auto own_visit = visit;  // Copies, which the loop's stores cannot alias.
        const int own_shift = shift;
        for (int64_t i = begin; i < end; ++i)
          own_visit(from[i], own_slots[uint64_t(key(from[i])) >> own_shift & mask]);
      });
    };
    memset(slots.data(), 0, slots.size() * sizeof(int64_t));
    for_each_item([](const Item&, int64_t& slot) { ++slot; });
    // Each slot's count becomes the place of its first item.
    int64_t next = 0;
    for (int64_t digit = 0; digit < digits; ++digit) {
      for (int64_t at = digit; at < slots.size(); at += digits) {
        const int64_t size = slots[at];
        slots[at] = next;
        next += size;
      }
    }
    // Too many runs grow at once for the processor to foresee them. But if many blocks fit in the cache,
    // asking ahead would only take lines from the thread that is writing the next run.
    const uintptr_t ahead = blocks <= 2 || count * sizeof(Item) > (4 << 20) ? kCacheLine : 0;
    for_each_item([ahead, to = sorted.data()](const Item& item, int64_t& slot) {
      Item* const place = to + slot++;
      if (ahead) __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(place) + ahead), 1);
      *place = item;
    });
    std::swap(items, sorted);
  }
}

}  // namespace paddle_ext
