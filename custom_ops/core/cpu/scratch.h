// Scratch memory for a parallel loop that must not fail halfway.
#pragma once

#include <atomic>
#include <vector>

#include "core/cpu/kernel.h"
#include "core/cpu/memory.h"
#include "core/cpu/threads.h"

namespace paddle_ext::PADDLE_EXT_TARGET {

// A block of `size` items for each thread, all allocated at once.
template <class T>
class ThreadScratch {
 public:
  explicit ThreadScratch(int64_t size)
      : stride_(ceil_div(size, kCacheLine) * kCacheLine),
        taken_(num_threads()),
        blocks_(checked_product(stride_, taken_.size())) {}

  // Calls body(block), which must not throw. It waits only if threads were added meanwhile.
  template <class Body>
  void borrow(const Body& body) {
    size_t place = 0;
    while (taken_[place].exchange(true)) place = (place + 1) % taken_.size();
    body(blocks_.data() + place * stride_);
    taken_[place] = false;
  }

 private:
  const int64_t stride_;
  std::vector<std::atomic<bool>> taken_;
  const Buffer<T> blocks_;
};

}  // namespace paddle_ext::PADDLE_EXT_TARGET
