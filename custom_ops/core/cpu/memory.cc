#include "core/cpu/memory.h"

#include <pthread.h>
#include <sys/mman.h>

#include <cstdlib>
#include <mutex>

namespace paddle_ext {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;

// Four sizes to each doubling, so that changing shapes keep meeting the same few sizes.
size_t size_class(size_t bytes) {
  const int top_bit = 63 - __builtin_clzll(bytes);
  return round_up(bytes, int64_t{1} << (top_bit - 2));
}

size_t bytes_to_huge_page(void* address) { return -reinterpret_cast<uintptr_t>(address) % kHugePage; }

void* map_block(size_t size) {
  const size_t slack = size >= kHugePage ? kHugePage : 0;
  void* mapped = mmap(nullptr, size + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  if (slack == 0) return mapped;
  const size_t lead = bytes_to_huge_page(mapped);
  char* block = static_cast<char*>(mapped) + lead;
  if (lead > 0) munmap(mapped, lead);
  munmap(block + size, slack - lead);
#ifdef MADV_HUGEPAGE
  madvise(block, size, MADV_HUGEPAGE);
#endif
  return block;
}

// posix_memalign goes round malloc's per-thread cache, and takes several times as long. So malloc's block is
// aligned here, and the byte before says by how much. The address sanitizer needs the exact bounds.
#ifdef __SANITIZE_ADDRESS__
void* allocate_small(size_t bytes) { return operator new(bytes, std::align_val_t{kCacheLine}); }
void release_small(void* block) { operator delete(block, std::align_val_t{kCacheLine}); }
#else
void* allocate_small(size_t bytes) {
  uint8_t* const start = new uint8_t[bytes + kCacheLine];
  const size_t lead = kCacheLine - reinterpret_cast<uintptr_t>(start) % kCacheLine;
  start[lead - 1] = lead;
  return start + lead;
}
void release_small(void* block) {
  uint8_t* const aligned = static_cast<uint8_t*>(block);
  delete[] (aligned - aligned[-1]);
}
#endif

// Idle blocks, newest first. Each holds its own list node, so that releasing never allocates.
class Cache {
 public:
  void* take(size_t size) {
    const std::lock_guard<std::mutex> lock(mutex);
    for (Idle* block = ring_.older; block != &ring_; block = block->older) {
      if (block->size == size) return unlink(block);
    }
    return nullptr;
  }

  void put(void* memory, size_t size) {
    const std::lock_guard<std::mutex> lock(mutex);
    Idle* block = new (memory) Idle{&ring_, ring_.older, size};
    block->newer->older = block;
    block->older->newer = block;
    bytes_ += size;
    shrink_to(kCacheLimit);
  }

  void clear() {
    const std::lock_guard<std::mutex> lock(mutex);
    shrink_to(0);
  }

  size_t bytes() {
    const std::lock_guard<std::mutex> lock(mutex);
    return bytes_;
  }

  std::mutex mutex;

 private:
  struct Idle {
    Idle *newer, *older;
    size_t size;
  };

  Idle* unlink(Idle* block) {
    block->newer->older = block->older;
    block->older->newer = block->newer;
    bytes_ -= block->size;
    return block;
  }

  void shrink_to(size_t limit) {
    while (bytes_ > limit) {
      Idle* oldest = unlink(ring_.newer);
      munmap(oldest, oldest->size);
    }
  }

  Idle ring_{&ring_, &ring_, 0};
  size_t bytes_ = 0;
};

// Never destroyed, because tensors may be freed after static destructors have run.
Cache* const cache = [] {
  pthread_atfork([] { cache->mutex.lock(); }, [] { cache->mutex.unlock(); }, [] { cache->mutex.unlock(); });
  return new Cache;
}();

}  // namespace

void* allocate(size_t bytes) {
  if (bytes < kSmallestRecycled) return allocate_small(bytes);
  const size_t size = size_class(bytes);
  if (void* block = cache->take(size)) return block;
  if (void* block = map_block(size)) return block;
  cache->clear();
  if (void* block = map_block(size)) return block;
  throw std::bad_alloc();
}

void release(void* block, size_t bytes) {
  if (bytes < kSmallestRecycled) return release_small(block);
  const size_t size = size_class(bytes);
  if (size <= kCacheLimit) return cache->put(block, size);
  munmap(block, size);
}

size_t cached_bytes() { return cache->bytes(); }

void empty_cache() { cache->clear(); }

void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int kCollapse = 25;  // MADV_COLLAPSE, which older headers lack and older kernels refuse.
  const size_t lead = bytes_to_huge_page(memory);
  if (bytes < lead + kHugePage) return;
  madvise(static_cast<char*>(memory) + lead, (bytes - lead) / kHugePage * kHugePage, kCollapse);
#endif
}

}  // namespace paddle_ext
