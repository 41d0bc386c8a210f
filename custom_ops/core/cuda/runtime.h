// The CUDA runtime, behind plain declarations. tests/emulator implements them on the host.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/error.h"
#include "core/types.h"

namespace paddle_ext {
namespace cuda {

// Where a call's kernels run, on the current device.
struct Stream {
  void* handle;
  // Scratch, which may be given to later work on this stream as soon as it is dropped.
  std::function<std::shared_ptr<void>(size_t bytes)> allocate;
};

// Failures throw.
int current_device();
void set_device(int device);
std::shared_ptr<void> allocate_from_driver(size_t bytes);
// A word of host memory that every device can write to. It is never freed.
uint32_t* allocate_flag();
void synchronize(const Stream& stream);
void synchronize_device();
// Whether `mma` works on the current device, with the code that was built for it.
bool has_tensor_cores();
// A card's model and its driver's version. It makes no context.
std::string describe_card(int device);
bool is_capturing(const Stream& stream);

// For a step that needs the host, which a CUDA graph would leave out of its replays.
inline void refuse_capture(const Stream& stream, const char* step) {
  require(!is_capturing(stream), "a CUDA graph cannot capture this call, which ", step);
}

// Keeps float32 products off the tensor cores, so that they have the CPU's bits.
inline std::atomic<bool> float32_by_fma{false};

// Makes a device the current one while it lives.
class OnDevice {
 public:
  explicit OnDevice(int device) : before_(current_device()) { set_device(device); }
  OnDevice(const OnDevice&) = delete;
  ~OnDevice() {
    try {
      set_device(before_);
    } catch (const std::exception&) {  // The next call will meet the same failure.
    }
  }

 private:
  const int before_;
};

// In stream order. Pageable host memory may be reused on return.
void copy(void* to, const void* from, size_t bytes, const Stream& stream);
void copy_rows(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t bytes, size_t rows,
               const Stream& stream);
void fill(void* to, int byte, size_t bytes, const Stream& stream);
// A stable sort by the low `bits` of keys of 32 or 64.
template <class Key>
void sort_pairs(const Key* keys, Key* sorted_keys, const uint32_t* values, uint32_t* sorted_values,
                int64_t count, int bits, const Stream& stream);
// Leaves the distinct keys at the front, ascending, and their number in `distinct`, which is on the device.
void sort_distinct(uint64_t* keys, int64_t count, int bits, int64_t* distinct, const Stream& stream);
// Replaces each item with the sum of those before it.
void exclusive_sum(int64_t* items, int64_t count, const Stream& stream);

template <class T>
class Array {
  std::shared_ptr<void> block_;

 public:
  Array(int64_t size, const Stream& stream)
      : block_(size ? stream.allocate(size * sizeof(T)) : nullptr), data(static_cast<T*>(block_.get())) {}
  Array(const std::vector<T>& items, const Stream& stream) : Array(items.size(), stream) {
    if (!items.empty()) refuse_capture(stream, "copies a list from the host");
    copy(data, items.data(), items.size() * sizeof(T), stream);
  }

  T* const data;
};

// Waits for the stream.
template <class T>
std::vector<T> download(const T* from, int64_t size, const Stream& stream) {
  refuse_capture(stream, "waits for a result");
  std::vector<T> items(size);
  copy(items.data(), from, size * sizeof(T), stream);
  synchronize(stream);
  return items;
}

// In indices.cu.
void widen_indices(const int32_t* from, int64_t* to, int64_t count, const Stream& stream);

}  // namespace cuda

// Runs a kernel whose argument struct points to device memory, except where the struct says otherwise.
template <class Args>
void run_on_cuda(const Args& args, const cuda::Stream& stream);

}  // namespace paddle_ext
