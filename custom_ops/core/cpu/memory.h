// Memory for outputs and scratch. Fresh pages cost more than most kernels do, so large blocks are recycled.
#pragma once

#include <cstddef>
#include <memory>
#include <new>

#include "core/types.h"

namespace paddle_ext {

constexpr size_t kCacheLine = 64;
constexpr size_t kSmallestRecycled = size_t{64} << 10;
constexpr size_t kCacheLimit = size_t{1} << 30;

// The block is aligned to a cache line and uninitialised. Throws std::bad_alloc.
void* allocate(size_t bytes);
void release(void* block, size_t bytes);
size_t cached_bytes();
void empty_cache();
// Moves memory that is read at random onto huge pages, where the system can. Its contents stay as they are.
void prefer_huge_pages(void* memory, size_t bytes);

inline size_t checked_product(size_t a, size_t b) {
  size_t product;
  if (__builtin_mul_overflow(a, b, &product) || product >> 60) throw std::bad_alloc();
  return product;
}

// An uninitialised array of a trivial type.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(int64_t size)
      : size_(size),
        block_(static_cast<T*>(allocate(checked_product(size, sizeof(T)))), {size * sizeof(T)}) {}

  static Buffer zeros(int64_t size) {
    Buffer buffer(size);
    memset(buffer.data(), 0, size * sizeof(T));
    return buffer;
  }

  static Buffer copy_of(const T* items, int64_t size) {
    Buffer buffer(size);
    memcpy(buffer.data(), items, size * sizeof(T));
    return buffer;
  }

  int64_t size() const { return size_; }
  T* data() const { return block_.get(); }
  T& operator[](int64_t index) const { return data()[index]; }

 private:
  struct Release {
    size_t bytes;
    void operator()(T* block) const { release(block, bytes); }
  };
  int64_t size_ = 0;
  std::unique_ptr<T, Release> block_{nullptr, Release{0}};
};

}  // namespace paddle_ext
