// Kernels are compiled with -fsanitize=thread,alignment, which puts a call before each load and store. These
// definitions receive those calls in place of the sanitizers' own run-time libraries.
#include <cstdio>
#include <cstdlib>

#include "emulator.h"

#define DEFINE_ACCESSES(bytes)                                                           \
  void __tsan_read##bytes(void* address) { emulator::on_access(address, bytes, false); } \
  void __tsan_write##bytes(void* address) { emulator::on_access(address, bytes, true); }

extern "C" {
DEFINE_ACCESSES(1)
DEFINE_ACCESSES(2)
DEFINE_ACCESSES(4)
DEFINE_ACCESSES(8)
DEFINE_ACCESSES(16)
void __tsan_read_range(void* address, size_t bytes) { emulator::on_access(address, bytes, false); }
void __tsan_write_range(void* address, size_t bytes) { emulator::on_access(address, bytes, true); }
// The host code beside the kernels has atomics, which the compiler turns into calls too.
int __tsan_atomic32_fetch_add(int* at, int value, int) {
  return __atomic_fetch_add(at, value, __ATOMIC_SEQ_CST);
}
char __tsan_atomic8_exchange(char* at, char value, int) {
  return __atomic_exchange_n(at, value, __ATOMIC_SEQ_CST);
}
char __tsan_atomic8_load(const char* at, int) { return __atomic_load_n(at, __ATOMIC_SEQ_CST); }
void __tsan_init() {}
void __tsan_vptr_update(void*, void*) {}

void __ubsan_handle_type_mismatch_v1_abort(void*, void*) {
  emulator::stop_kernel("used a misaligned address");
  std::fputs("host code used a misaligned address\n", stderr);
  std::abort();
}
}
