// Makes the emulator two Paddle plug-in devices, "emulated:0" and "emulated:1". Stock ops on them copy their
// inputs to the CPU.
#include <cstdlib>
#include <numeric>
#include <utility>

#include "emulator.h"
#include "paddle/phi/backends/device_ext.h"

namespace {

template <class... Parameters>
C_Status succeed(Parameters...) {
  return C_SUCCESS;
}

template <class... Parameters>
C_Status wait(Parameters...) {
  emulator::count_wait();
  return C_SUCCESS;
}

// Streams and events hold nothing, but Paddle takes a null one for none.
template <class Handle>
C_Status create(C_Device, Handle* handle) {
  static char anything;
  *handle = reinterpret_cast<Handle>(&anything);
  return C_SUCCESS;
}

template <size_t kValue>
C_Status answer(size_t* result) {
  *result = kValue;
  return C_SUCCESS;
}

C_Status get_device(C_Device device) {
  device->id = emulator::current_device();
  return C_SUCCESS;
}

C_Status set_device(C_Device device) {
  emulator::current_device() = device->id;
  return C_SUCCESS;
}

C_Status list_devices(size_t* ids) {
  std::iota(ids, ids + emulator::kDevices, 0);
  return C_SUCCESS;
}

C_Status allocate(C_Device device, void** block, size_t bytes) {
  const int before = std::exchange(emulator::current_device(), device->id);
  *block = emulator::allocate(bytes);
  emulator::current_device() = before;
  return *block ? C_SUCCESS : C_FAILED;
}

C_Status release(C_Device, void* block, size_t) {
  emulator::release(block);
  return C_SUCCESS;
}

C_Status allocate_on_host(C_Device, void** block, size_t bytes) {
  *block = std::malloc(bytes);
  return *block ? C_SUCCESS : C_FAILED;
}

C_Status release_on_host(C_Device, void* block, size_t) {
  std::free(block);
  return C_SUCCESS;
}

C_Status copy(C_Device, void* to, const void* from, size_t bytes) {
  emulator::copy(to, from, bytes);
  return C_SUCCESS;
}

C_Status fill(C_Device, void* to, unsigned char byte, size_t bytes) {
  emulator::fill(to, byte, bytes);
  return C_SUCCESS;
}

C_Status memory_stats(C_Device, size_t* total, size_t* unused) {
  *total = size_t{2} << 30;
  *unused = *total;
  return C_SUCCESS;
}

}  // namespace

extern "C" void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = const_cast<char*>("emulated");
  params->sub_device_type = const_cast<char*>("v1");
  C_DeviceInterface& device = *params->interface;
  device = {};
  device.size = sizeof device;
  device.set_device = set_device;
  device.get_device = get_device;
  device.get_device_count = answer<emulator::kDevices>;
  device.get_device_list = list_devices;
  device.create_stream = create;
  device.destroy_stream = succeed;
  device.create_event = create;
  device.destroy_event = succeed;
  device.record_event = succeed;
  device.stream_wait_event = succeed;
  device.synchronize_device = wait;
  device.synchronize_stream = wait;
  device.synchronize_event = wait;
  device.device_memory_allocate = allocate;
  device.device_memory_deallocate = release;
  device.device_memory_set = fill;
  device.device_memory_stats = memory_stats;
  device.device_min_chunk_size = [](C_Device, size_t* bytes) { return answer<256>(bytes); };
  device.host_memory_allocate = allocate_on_host;
  device.host_memory_deallocate = release_on_host;
  device.memory_copy_h2d = copy;
  device.memory_copy_d2h = copy;
  device.memory_copy_d2d = copy;
  device.memory_copy_p2p = [](C_Device to_device, C_Device, void* to, const void* from, size_t bytes) {
    return copy(to_device, to, from, bytes);
  };
}
