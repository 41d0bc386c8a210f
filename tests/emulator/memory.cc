// Device memory is one range of addresses that the host may not touch, with a state for each byte. Each
// device has an equal part of it.
#include <dlfcn.h>
#include <execinfo.h>
#include <signal.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <iterator>
#include <map>

#include "emulator.h"

namespace emulator {
namespace {

constexpr size_t kCapacity = size_t{4} << 30, kDeviceCapacity = kCapacity / kDevices;
constexpr size_t kAlignment = 256;  // As cudaMalloc's. It is also the least gap between two blocks.

enum State : char { kFree, kUnwritten, kWritten };

// Every launch changes the protection of each page twice, so they are huge ones.
constexpr size_t kPage = size_t{2} << 20;

char* reserve(int protection) {
  void* mapped =
      mmap(nullptr, kCapacity + kPage, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  char* const first = static_cast<char*>(mapped) + -uintptr_t(mapped) % kPage;
  madvise(first, kCapacity, MADV_HUGEPAGE);
  return first;
}

char* const memory = reserve(PROT_NONE);
char* const states = reserve(PROT_READ | PROT_WRITE);
// Sizes by offset. Never destroyed, because Paddle frees tensors after static destructors have run.
auto& blocks = *new std::map<size_t, size_t>;

uint32_t flags[4096];
size_t flags_used;

size_t offset_of(const void* address) { return uintptr_t(address) - uintptr_t(memory); }

volatile sig_atomic_t host_touched = false, left_open = false;
struct sigaction earlier_handler;

// Paddle runs a few of its CPU kernels straight on a plug-in's memory, where a GPU would have its own.
bool in_stock_kernel() {
  void* frames[32];
  bool in_paddle = false;
  for (int i = 0, count = backtrace(frames, 32); i < count; ++i) {
    Dl_info found;
    if (!dladdr(frames[i], &found)) continue;
    if (strstr(found.dli_fname, "/ops.so")) return false;
    in_paddle |= strstr(found.dli_fname, "/libphi") || strstr(found.dli_fname, "/libpaddle");
  }
  return in_paddle;
}

// Notes a touch of device memory and lets it through. Any other crash goes to the earlier handler.
void on_segfault(int, siginfo_t* info, void*) {
  if (is_device_memory(info->si_addr)) {
    if (!in_stock_kernel()) host_touched = true;
    left_open = true;
    mprotect(memory + offset_of(info->si_addr) / kPage * kPage, kPage, PROT_READ | PROT_WRITE);
  } else {
    sigaction(SIGSEGV, &earlier_handler, nullptr);
  }
}

// Paddle and pytest install handlers of their own, so this is repeated.
void watch_for_touches() {
  struct sigaction ours{}, current;
  ours.sa_sigaction = on_segfault;
  ours.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &ours, &current);
  if (current.sa_sigaction != on_segfault) earlier_handler = current;
}

bool is_allocated(const void* address, size_t bytes) {
  const size_t offset = offset_of(address);
  auto block = blocks.upper_bound(offset);
  if (block == blocks.begin()) return false;
  --block;
  return offset + bytes <= block->first + block->second;
}

}  // namespace

bool is_device_memory(const void* address) { return offset_of(address) < kCapacity; }

int& current_device() {
  [[gnu::tls_model("initial-exec")]] static thread_local int device = 0;
  return device;
}

uint32_t* allocate_flag() {
  const Lock lock(device_mutex);
  return flags + flags_used++ % std::size(flags);
}

bool is_flag(const void* address) { return uintptr_t(address) - uintptr_t(flags) < sizeof flags; }

void close_touched_pages() {
  if (left_open) mprotect(memory, kCapacity, PROT_NONE);
  left_open = false;
}

bool take_host_touch() {
  close_touched_pages();
  const bool touched = host_touched;
  host_touched = false;
  return touched;
}

void* allocate(size_t bytes) {
  const Lock lock(device_mutex);
  watch_for_touches();
  const size_t base = current_device() * kDeviceCapacity, limit = base + kDeviceCapacity;
  size_t offset = base + kAlignment;
  for (auto block = blocks.lower_bound(base); block != blocks.end() && block->first < limit; ++block) {
    if (offset + bytes + kAlignment <= block->first) break;
    offset = (block->first + block->second + 2 * kAlignment - 1) / kAlignment * kAlignment;
  }
  if (bytes > kCapacity || offset + bytes + kAlignment > limit) return nullptr;
  blocks[offset] = bytes;
  memset(states + offset, kUnwritten, bytes);
  return memory + offset;
}

void release(void* address) {
  const Lock lock(device_mutex);
  const auto block = blocks.find(offset_of(address));
  if (block == blocks.end()) return report("memory that was not allocated was freed");
  memset(states + block->first, kFree, block->second);
  blocks.erase(block);
}

const char* check_access(const void* address, size_t bytes, bool writes) {
  if (offset_of(address) / kDeviceCapacity != size_t(current_device()))
    return "touched another device's memory";
  char* const first = states + offset_of(address);
  for (char* state = first; state < first + bytes; ++state) {
    if (*state == kWritten) continue;
    if (*state == kFree) return "touched device memory outside every allocation";
    if (!writes) return "read memory that nothing wrote";
    *state = kWritten;
  }
  return nullptr;
}

void copy(void* to, const void* from, size_t bytes) {
  if (bytes == 0) return;
  const Lock lock(device_mutex);
  const bool to_device = is_device_memory(to), from_device = is_device_memory(from);
  if ((to_device && !is_allocated(to, bytes)) || (from_device && !is_allocated(from, bytes))) {
    return report("a copy touched device memory outside every allocation");
  }
  const Opened target(to, bytes), source(from, bytes);
  memmove(to, from, bytes);
  if (to_device && from_device) {
    memmove(states + offset_of(to), states + offset_of(from), bytes);
  } else if (to_device) {
    memset(states + offset_of(to), kWritten, bytes);
  } else if (from_device && memchr(states + offset_of(from), kUnwritten, bytes)) {
    report("a copy to the host read memory that nothing wrote");
  }
  if (to_device) {
    count_queued_work();
  } else {
    count_wait();
  }
}

void fill(void* to, int byte, size_t bytes) {
  if (bytes == 0) return;
  const Lock lock(device_mutex);
  if (!is_allocated(to, bytes)) return report("a fill touched memory outside every allocation");
  const Opened target(to, bytes);
  memset(to, byte, bytes);
  memset(states + offset_of(to), kWritten, bytes);
  count_queued_work();
}

Opened::Opened() : Opened(memory, blocks.empty() ? 0 : blocks.rbegin()->first + blocks.rbegin()->second) {}

Opened::Opened(const void* address, size_t bytes) {
  if (!is_device_memory(address)) return;
  first_page_ = memory + offset_of(address) / kPage * kPage;
  bytes_ = (offset_of(address) % kPage + bytes + kPage - 1) / kPage * kPage;
  mprotect(first_page_, bytes_, PROT_READ | PROT_WRITE);
}

Opened::~Opened() {
  if (first_page_) mprotect(first_page_, bytes_, PROT_NONE);
}

}  // namespace emulator
