// Makes the emulator a Paddle plug-in device, "emulated:0". Stock ops on it copy their inputs to the CPU.
#include <cstdlib>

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
  device->id = 0;
  return C_SUCCESS;
}

C_Status allocate(C_Device, void** block, size_t bytes) {
  *block = emulator::allocate(bytes);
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
  device.set_device = succeed;
  device.get_device = get_device;
  device.get_device_count = answer<1>;
  device.get_device_list = answer<0>;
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
}
