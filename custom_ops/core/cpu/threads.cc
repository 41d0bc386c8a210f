// A pool of std::thread. OpenMP would not do: Paddle sets OMP_NUM_THREADS=1, and libgomp hangs after a fork.
#include "core/cpu/threads.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "core/cpu/isa.h"

namespace paddle_ext {
namespace {

// Long enough to bridge the Python between two layers; waking a sleeping thread costs about 50 us.
constexpr std::chrono::microseconds kSpinTime{300};

// Yielding lets an oversubscribed core run someone else; pausing leaves a shared core to its other thread.
void relax() {
  for (int i = 0; i < 32; ++i) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  std::this_thread::yield();
}

class Job {
 public:
  Job(int64_t count, void (*call)(const void*, int64_t), const void* body)
      : count_(count), call_(call), body_(body), failed_task_(count) {}

  void work() {
    for (int64_t task = next_++; task < count_; task = next_++) {
      try {
        call_(body_, task);
      } catch (...) {
        next_ = count_;  // Every lower task is already taken, so the lowest failure is still found.
        const std::lock_guard<std::mutex> lock(mutex_);
        if (task < failed_task_) {
          failed_task_ = task;
          failure_ = std::current_exception();
        }
      }
    }
  }

  void rethrow() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  const int64_t count_;
  void (*const call_)(const void*, int64_t);
  const void* const body_;
  std::atomic<int64_t> next_{0};
  std::mutex mutex_;
  int64_t failed_task_;
  std::exception_ptr failure_;
};

class Pool {
 public:
  // Returns false if another loop has the pool.
  bool try_run(Job& job, int helpers) {
    if (taken_.exchange(true)) return false;
    if (helpers != helpers_) restart(helpers);
    job_ = &job;
    announce();
    job.work();
    job_ = nullptr;
    while (working_ > 0) relax();
    taken_ = false;
    return true;
  }

 private:
  void announce() {
    {
      const std::lock_guard<std::mutex> lock(mutex_);
      ++announcements_;
    }
    wake_.notify_all();
  }

  void restart(int helpers) {
    stopping_ = true;
    announce();
    for (std::thread& thread : threads_) thread.join();
    threads_.clear();
    stopping_ = false;
    helpers_ = helpers;
    try {
      while (int(threads_.size()) < helpers) threads_.emplace_back([this] { serve(); });
    } catch (const std::exception&) {
      // The system allows no more threads. Those that started share the work.
    }
  }

  void serve() {
    const StandardFloatingPoint standard;
    for (uint64_t seen = announcements_; !stopping_; seen = await_news(seen)) {
      ++working_;
      if (Job* job = job_) job->work();
      --working_;
    }
  }

  uint64_t await_news(uint64_t seen) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (announcements_ == seen && std::chrono::steady_clock::now() < deadline) relax();
    if (announcements_ == seen) {
      std::unique_lock<std::mutex> lock(mutex_);
      wake_.wait(lock, [&] { return announcements_ != seen; });
    }
    return announcements_;
  }

  std::atomic<bool> taken_{false}, stopping_{false};
  std::atomic<Job*> job_{nullptr};
  std::atomic<int> working_{0};
  std::atomic<uint64_t> announcements_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::thread> threads_;
  int helpers_ = 0;
};

std::atomic<int> thread_count{1};

// Never destroyed: at exit its threads may be asleep, and in a forked child they do not exist.
Pool* pool = [] {
  pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
  return new Pool;
}();

}  // namespace

int num_threads() { return thread_count; }

void set_num_threads(int count) { thread_count = count; }

void run_tasks(int64_t count, void (*call)(const void*, int64_t), const void* body) {
  Job job(count, call, body);
  if (count < 2 || !pool->try_run(job, thread_count - 1)) job.work();
  job.rethrow();
}

}  // namespace paddle_ext
