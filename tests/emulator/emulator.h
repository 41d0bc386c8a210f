// A GPU on the host. It runs the real kernels, and reports what a GPU would crash on or get wrong.
#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <string>

namespace emulator {

constexpr unsigned kWarp = 32;
constexpr int kDevices = 2;

// Held by every call from the host: Paddle's executors use several threads.
inline std::recursive_mutex device_mutex;
using Lock = std::lock_guard<std::recursive_mutex>;

// ---- log.cc: what tests read back ----

void report(const std::string& fault);
// The faults since the last call, a line each.
std::string take_faults();

struct Counts {
  int64_t launches, waits;
};
void count_launch(int launches = 1);
void count_queued_work();
// Counts only if there is work to wait for.
void count_wait();
// The counts since the last call. What follows is taken to come after other work, as it would in a model.
Counts take_counts();

// Logs a kernel's address within its library to the file EMULATOR_LAUNCH_LOG. The kernel at the address in
// EMULATOR_IDLE_KERNEL does nothing, and the one in EMULATOR_FATAL_KERNEL ends the process.
bool may_launch(const void* kernel);

// ---- memory.cc ----

// The calling thread's. Memory is allocated on it, and kernels run on it.
int& current_device();
// A word of host memory that kernels may write to.
uint32_t* allocate_flag();
bool is_flag(const void* address);
// Null if the device is full.
void* allocate(size_t bytes);
void release(void* block);
void copy(void* to, const void* from, size_t bytes);
void fill(void* to, int byte, size_t bytes);
bool is_device_memory(const void* address);
// Records an access to device memory. Returns what is wrong with it, or null.
const char* check_access(const void* address, size_t bytes, bool writes);
// Whether host code has touched device memory since the last call.
bool take_host_touch();
// A page that the host has touched stays within its reach until this.
void close_touched_pages();

// Device memory can be reached only while one of these lives.
class Opened {
 public:
  Opened();  // All of it.
  Opened(const void* address, size_t bytes);
  ~Opened();

 private:
  char* first_page_ = nullptr;
  size_t bytes_ = 0;
};

// ---- threads.cc ----

struct Launch {
  unsigned blocks, threads;
  void (*call)(const void* parameters);
  const void* parameters;
  size_t parameter_bytes;
};
// Throws std::runtime_error at a kernel's first fault.
void run(const Launch& launch);

// For kernels.
struct Index {
  unsigned x;
};
Index thread_index();
Index block_index();
void barrier();
void* shared(const void* key, size_t bytes);
// Every lane posts `bytes`, and gets all 32 posts, side by side. They last until its next such call.
const void* exchange(const void* post, size_t bytes);

// For instrumentation.cc. Neither does anything outside a kernel.
void on_access(const void* address, size_t bytes, bool writes);
void stop_kernel(const char* fault);

// ---- warps.cc: as in hardware.cuh ----

void shuffle(void* value, size_t bytes, int lane);
uint32_t or_lanes(uint32_t bits);
template <class S>
void mma(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]);

// ---- runtime.cc ----

// False makes it a card from before sm_80.
extern "C" void emulator_set_tensor_cores(bool present);

}  // namespace emulator
