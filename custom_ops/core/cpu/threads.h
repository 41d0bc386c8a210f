// Parallel loops. Callers cut a sum by shape alone, so the thread count never changes a result.
#pragma once

#include "core/types.h"

namespace paddle_ext {

constexpr int kMostThreads = 1024;

// By the affinity mask, and the CPU quotas of the control groups that the file `membership` lists.
int allowed_cores(const char* groups_root = "/sys/fs/cgroup", const char* membership = "/proc/self/cgroup");

int num_threads();
void set_num_threads(int count);

void run_tasks(int64_t count, void (*call)(const void* body, int64_t task), const void* body);

// Calls body(task) for each task in [0, count). If tasks throw, the lowest one's exception reaches the
// caller. A nested or concurrent loop runs on its calling thread.
template <class Body>
void parallel_for(int64_t count, const Body& body) {
  run_tasks(
      count, [](const void* erased, int64_t task) { (*static_cast<const Body*>(erased))(task); }, &body);
}

// Calls body(begin, end) for each block of `grain` items.
template <class Body>
void parallel_blocks(int64_t items, int64_t grain, const Body& body) {
  parallel_for(ceil_div(items, grain),
               [&](int64_t block) { body(block * grain, lesser(items, (block + 1) * grain)); });
}

// Elements of light work that repay handing a task to another thread.
constexpr int64_t kTaskElements = 1 << 15;

inline int64_t rows_per_task(int64_t width) { return greater(1, kTaskElements / greater(1, width)); }

template <class T>
void parallel_zero(T* data, int64_t count) {
  parallel_blocks(count, 8 * kTaskElements,
                  [&](int64_t begin, int64_t end) { memset(data + begin, 0, (end - begin) * sizeof(T)); });
}

}  // namespace paddle_ext
