// The CUDA runtime, behind plain declarations. tests/emulator implements them on the host.
#pragma once

#include <vector>

#include "core/types.h"

namespace paddle_ext {

// Runs a kernel whose argument struct points to device memory, except where the struct says otherwise.
template <class Args>
void run_on_cuda(const Args& args, void* stream);

namespace cuda {

// All in stream order. Failures throw.
void* allocate(size_t bytes, void* stream);
void release(void* block, void* stream);
void copy(void* to, const void* from, size_t bytes, void* stream);  // Host memory may be reused on return.
void zero(void* to, size_t bytes, void* stream);
void synchronize(void* stream);
// A stable sort by the keys' low `bits`.
void sort_pairs(const uint32_t* keys, uint32_t* sorted_keys, const uint32_t* values, uint32_t* sorted_values,
                int64_t count, int bits, void* stream);

template <class T>
class Array {
 public:
  Array(int64_t size, void* stream)
      : data(static_cast<T*>(allocate(size * sizeof(T), stream))), size_(size), stream_(stream) {}
  Array(const std::vector<T>& items, void* stream) : Array(items.size(), stream) {
    copy(data, items.data(), items.size() * sizeof(T), stream);
  }
  Array(const Array&) = delete;
  ~Array() { release(data, stream_); }

  // Waits for the stream.
  std::vector<T> download() const {
    std::vector<T> items(size_);
    copy(items.data(), data, size_ * sizeof(T), stream_);
    synchronize(stream_);
    return items;
  }

  T* const data;

 private:
  const int64_t size_;
  void* const stream_;
};

}  // namespace cuda
}  // namespace paddle_ext
