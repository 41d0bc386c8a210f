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

// Our own pool for the current device. The default one gives its memory back at every synchronisation.
cudaMemPool_t pool() {
  static const std::vector<cudaMemPool_t> pools = [] {
    int devices = 0;
    check(cudaGetDeviceCount(&devices));
    std::vector<cudaMemPool_t> all(devices);
    for (int device = 0; device < devices; ++device) {
      cudaMemPoolProps properties{};
      properties.allocType = cudaMemAllocationTypePinned;
      properties.location = {cudaMemLocationTypeDevice, device};
      uint64_t kept_bytes = uint64_t{256} << 20;
      check(cudaMemPoolCreate(&all[device], &properties));
      check(cudaMemPoolSetAttribute(all[device], cudaMemPoolAttrReleaseThreshold, &kept_bytes));
    }
    return all;
  }();
  int device = 0;
  check(cudaGetDevice(&device));
  return pools[device];
}

}  // namespace

void* allocate(size_t bytes, void* stream) {
  void* block = nullptr;
  if (bytes) check(cudaMallocFromPoolAsync(&block, bytes, pool(), cudaStream_t(stream)));
  return block;
}

void release(void* block, void* stream) {
  if (block) cudaFreeAsync(block, cudaStream_t(stream));
}

void copy(void* to, const void* from, size_t bytes, void* stream) {
  if (bytes) check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, cudaStream_t(stream)));
}

void zero(void* to, size_t bytes, void* stream) {
  if (bytes) check(cudaMemsetAsync(to, 0, bytes, cudaStream_t(stream)));
}

void synchronize(void* stream) { check(cudaStreamSynchronize(cudaStream_t(stream))); }

void check_launch() { check(cudaGetLastError()); }

void sort_pairs(const uint32_t* keys, uint32_t* sorted_keys, const uint32_t* values, uint32_t* sorted_values,
                int64_t count, int bits, void* stream) {
  size_t bytes = 0;
  const auto sort = [&](void* scratch) {
    check(cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, sorted_keys, values, sorted_values,
                                          int(count), 0, bits, cudaStream_t(stream)));
  };
  sort(nullptr);  // Only asks how much scratch it needs.
  sort(Array<char>(greater(1, bytes), stream).data);
}

}  // namespace paddle_ext::cuda
