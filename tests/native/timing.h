// How cuda_speed.cc times a case, and holds its memory.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdio>

#include "cases.h"
#include "stream.h"

namespace paddle_ext::testing {

inline int64_t shrink = 1;
inline double copy_rate = 0;
inline const cuda::Stream stream = recycling_stream();

inline int64_t scaled(int64_t size) { return ceil_div(size, shrink); }

template <class Work>
double mean_seconds(const Work& work, int repeats) {
  cuda::synchronize(stream);
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < repeats; ++i) work();
  cuda::synchronize(stream);
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / repeats;
}

// The median of three runs of back-to-back calls. A shrunken case only has to work, and to work again.
template <class Work>
double seconds_each(const Work& work) {
  work();
  if (shrink > 1) return mean_seconds(work, 1);
  double runs[3];
  for (double& seconds : runs) seconds = mean_seconds(work, 50);
  std::sort(runs, runs + 3);
  return runs[1];
}

// Work that is not bound by memory gives 0 `bytes`, and gets no share.
template <class Work>
void time_work(const std::string& name, double bytes, const Work& work) {
  const double seconds = seconds_each(work);
  std::printf("%s\t%.0f\t", name.c_str(), seconds * 1e6);
  if (bytes > 0) std::printf("%.0f%%", 100 * bytes / seconds / copy_rate);
  std::puts("");
  std::fflush(stdout);
}

template <class... Args>
void time(const std::string& name, double bytes, const Args&... args) {
  time_work(name, bytes, [&] { (run_on_cuda(args, stream), ...); });
}

// One case's memory.
class Arrays {
 public:
  // Recycled memory is for what a timed call allocates. It stays with the stream.
  explicit Arrays(bool recycled = false) : recycled_(recycled) {}

  template <class T>
  T* put(const std::vector<T>& items) {
    T* data = blank<T>(items.size());
    cuda::copy(data, items.data(), items.size() * sizeof(T), stream);
    return data;
  }

  template <class T>
  T* blank(int64_t size) {
    const size_t bytes = greater(1, size) * sizeof(T);
    return static_cast<T*>(
        blocks_.emplace_back(recycled_ ? stream.allocate(bytes) : cuda::allocate_from_driver(bytes)).get());
  }

  // A pattern of prime length, repeated.
  template <class S>
  S* draw(int64_t size, double low = -2, double high = 2) {
    const std::vector<S> pattern = random.values<S>(lesser(size, 1000003), low, high);
    S* data = blank<S>(size);
    for (int64_t at = 0; at < size; at += pattern.size())
      cuda::copy(data + at, pattern.data(), lesser(pattern.size(), size - at) * sizeof(S), stream);
    return data;
  }

  Random random;

 private:
  const bool recycled_;
  std::vector<std::shared_ptr<void>> blocks_;
};

template <class... Parts>
std::string name_of(const Parts&... parts) {
  return ((describe(parts) + " ") + ...);
}

template <class S>
const char* kType = sizeof(S) == 4               ? "float32"
                    : std::is_same_v<S, Float16> ? "float16"
                                                 : "bfloat16";

}  // namespace paddle_ext::testing
