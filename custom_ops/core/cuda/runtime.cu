#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>
#include <cub/device/device_select.cuh>
#include <map>
#include <new>
#include <stdexcept>

#include "core/cuda/kernel.cuh"

namespace paddle_ext::cuda {
namespace {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears the error, which the next launch would report again.
  if (status == cudaErrorMemoryAllocation) throw std::bad_alloc();
  throw std::runtime_error(cudaGetErrorString(status));
}

cudaStream_t handle(const Stream& stream) { return cudaStream_t(stream.handle); }

// CUB's first call only says how much scratch it needs.
template <class Call>
void with_scratch(const Stream& stream, const Call& call) {
  size_t bytes = 0;
  check(call(nullptr, bytes));
  check(call(Array<char>(greater(1, bytes), stream).data, bytes));
}

__global__ void probe() {}

}  // namespace

int current_device() {
  int device = 0;
  check(cudaGetDevice(&device));
  return device;
}

void set_device(int device) { check(cudaSetDevice(device)); }

std::shared_ptr<void> allocate_from_driver(size_t bytes) {
  void* block = nullptr;
  check(cudaMalloc(&block, bytes));
  return {block, cudaFree};
}

uint32_t* allocate_flag() {
  void* flag = nullptr;
  check(cudaHostAlloc(&flag, sizeof(uint32_t), cudaHostAllocMapped | cudaHostAllocPortable));
  return static_cast<uint32_t*>(flag);
}

void synchronize(const Stream& stream) { check(cudaStreamSynchronize(handle(stream))); }

void synchronize_device() { check(cudaDeviceSynchronize()); }

// A new card may be running PTX that was built for an old one, so the card's own number would not do.
bool has_tensor_cores() {
  static thread_local std::map<int, int> built_for;
  int& architecture = built_for[current_device()];
  if (!architecture) {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, probe));
    architecture = attributes.ptxVersion;
  }
  return architecture >= 80;
}

std::string describe_card(int device) {
  cudaDeviceProp card;
  int driver = 0;
  check(cudaGetDeviceProperties(&card, device));
  check(cudaDriverGetVersion(&driver));
  return std::string(card.name) + ", sm_" + std::to_string(10 * card.major + card.minor) +
         ", driver for CUDA " + std::to_string(driver / 1000) + "." + std::to_string(driver % 1000 / 10);
}

bool is_capturing(const Stream& stream) {
  cudaStreamCaptureStatus status;
  check(cudaStreamIsCapturing(handle(stream), &status));
  return status != cudaStreamCaptureStatusNone;
}

void copy(void* to, const void* from, size_t bytes, const Stream& stream) {
  if (bytes) check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, handle(stream)));
}

void copy_rows(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t bytes, size_t rows,
               const Stream& stream) {
  if (bytes && rows)
    check(cudaMemcpy2DAsync(to, to_pitch, from, from_pitch, bytes, rows, cudaMemcpyDefault, handle(stream)));
}

void fill(void* to, int byte, size_t bytes, const Stream& stream) {
  if (bytes) check(cudaMemsetAsync(to, byte, bytes, handle(stream)));
}

void check_launch() { check(cudaGetLastError()); }

template <class Key>
void sort_pairs(const Key* keys, Key* sorted_keys, const uint32_t* values, uint32_t* sorted_values,
                int64_t count, int bits, const Stream& stream) {
  with_scratch(stream, [&](void* scratch, size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, sorted_keys, values, sorted_values,
                                           int(count), 0, bits, handle(stream));
  });
}

template void sort_pairs(const uint32_t*, uint32_t*, const uint32_t*, uint32_t*, int64_t, int, const Stream&);
template void sort_pairs(const uint64_t*, uint64_t*, const uint32_t*, uint32_t*, int64_t, int, const Stream&);

void sort_distinct(uint64_t* keys, int64_t count, int bits, int64_t* distinct, const Stream& stream) {
  const Array<uint64_t> sorted(count, stream);
  with_scratch(stream, [&](void* scratch, size_t& bytes) {
    return cub::DeviceRadixSort::SortKeys(scratch, bytes, keys, sorted.data, int(count), 0, bits,
                                          handle(stream));
  });
  with_scratch(stream, [&](void* scratch, size_t& bytes) {
    return cub::DeviceSelect::Unique(scratch, bytes, sorted.data, keys, distinct, int(count), handle(stream));
  });
}

void exclusive_sum(int64_t* items, int64_t count, const Stream& stream) {
  with_scratch(stream, [&](void* scratch, size_t& bytes) {
    return cub::DeviceScan::ExclusiveSum(scratch, bytes, items, items, int(count), handle(stream));
  });
}

}  // namespace paddle_ext::cuda
