// Takes the place of custom_ops/bridge/gpu.cc, so that the bindings treat the plug-in device as a GPU.
#include "bridge/gpu.h"

#include "emulator.h"

namespace paddle_ext {

const char* gpu_type() { return "emulated"; }
bool is_on_gpu(const paddle::Tensor& tensor) { return tensor.is_custom_device(); }
// Each binding starts here.
void* stream_of(const paddle::Tensor&) {
  emulator::close_touched_pages();
  return nullptr;
}

}  // namespace paddle_ext
