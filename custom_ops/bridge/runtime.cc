// Settings and helpers that Python reaches through ctypes.
#include "bridge/gpu.h"
#include "bridge/tensor.h"
#include "core/cpu/isa.h"
#include "core/cpu/memory.h"
#include "core/cpu/threads.h"
#include "core/cuda/faults.h"
#include "core/error.h"

extern "C" {
void paddle_ext_set_num_threads(int count) { paddle_ext::set_num_threads(count); }
int paddle_ext_allowed_cores() { return paddle_ext::allowed_cores(); }
const char* paddle_ext_gpu_type() { return paddle_ext::gpu_type(); }
const char* paddle_ext_isa() { return paddle_ext::active_isa_name(); }
int paddle_ext_select_isa(const char* name) { return paddle_ext::select_isa(name); }
void paddle_ext_set_float32_by_fma(int enabled) { paddle_ext::cuda::float32_by_fma = enabled; }
const char* paddle_ext_describe_card([[maybe_unused]] int device) {
  static thread_local std::string text;
#ifdef PADDLE_EXT_CUDA
  try {
    text = paddle_ext::cuda::describe_card(device);
  } catch (const std::exception& error) {
    text = error.what();
  }
#endif
  return text.c_str();
}
// Returns "", or the kind of an Error as a digit and then its message.
const char* paddle_ext_defer_errors([[maybe_unused]] int enabled) {
  static thread_local std::string text;
  text.clear();
#ifdef PADDLE_EXT_CUDA
  try {
    paddle_ext::cuda::defer_errors(enabled);
  } catch (const paddle_ext::Error& error) {
    text = std::to_string(error.kind) + error.message;
  } catch (const std::exception& error) {
    text = std::string("0") + error.what();
  }
#endif
  return text.c_str();
}
// Python cannot change a tensor's class. This gives an object of another class its contents and place in
// autograd.
void paddle_ext_assign_tensor(paddle::Tensor* to, const paddle::Tensor* from) { *to = *from; }
size_t paddle_ext_cached_bytes() { return paddle_ext::cached_bytes(); }
void paddle_ext_empty_cache() { paddle_ext::empty_cache(); }
void paddle_ext_prefer_huge_pages(void* memory, size_t bytes) {
  paddle_ext::prefer_huge_pages(memory, bytes);
}
}
