#include <cub/device/device_radix_sort.cuh>
#include <new>
#include <stdexcept>

#include "core/cuda/kernel.cuh"

namespace paddle_ext::cuda {
namespace {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would report it again.
  if (status == cudaErrorMemoryAllocation) throw std::bad_alloc();
  throw std::runtime_error(cudaGetErrorString(status));
}

cudaStream_t handle(const Stream& stream) { return cudaStream_t(stream.handle); }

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

void sort_pairs(const uint32_t* keys, uint32_t* sorted_keys, const uint32_t* values, uint32_t* sorted_values,
                int64_t count, int bits, const Stream& stream) {
  size_t bytes = 0;
  const auto sort = [&](void* scratch) {
    check(cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, sorted_keys, values, sorted_values,
                                          int(count), 0, bits, handle(stream)));
  };
  sort(nullptr);  // Only asks how much scratch it needs.
  sort(Array<char>(greater(1, bytes), stream).data);
}

}  // namespace paddle_ext::cuda
