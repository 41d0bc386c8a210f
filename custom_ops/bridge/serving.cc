// Takes the place of direct.cc in the library for C++ servers, and sets up what Python otherwise would.
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "bridge/direct.h"
#include "core/cpu/threads.h"

extern "C" {
void paddle_ext_admit_sparse_half_precision();
void paddle_ext_set_float32_by_fma(int enabled);
}

namespace paddle_ext {
namespace {

// A library that is being loaded cannot fail, so a bad value leaves the default in place.
template <class Apply>
void apply_setting(const char* name, Apply apply) {
  const char* value = std::getenv(name);
  if (value && *value && !apply(value))
    std::fprintf(stderr, "paddle_ext: ignoring %s=%s, which is no valid setting here\n", name, value);
}

[[gnu::constructor]] void set_up() {
  set_num_threads(allowed_cores());
  apply_setting("PADDLE_EXT_NUM_THREADS", [](const char* value) {
    char* end = nullptr;
    const long count = std::strtol(value, &end, 10);
    const bool valid = *end == '\0' && count >= 1 && count <= kMostThreads;
    if (valid) set_num_threads(count);
    return valid;
  });
  apply_setting("PADDLE_EXT_ISA", select_isa);
  apply_setting("PADDLE_EXT_FLOAT32", [](const char* value) {
    const bool by_fma = std::strcmp(value, "fma") == 0;
    paddle_ext_set_float32_by_fma(by_fma);
    return by_fma || std::strcmp(value, "tf32x3") == 0;
  });
  paddle_ext_admit_sparse_half_precision();
}

}  // namespace

void allow_direct_calls(const Op&, bool) {}

}  // namespace paddle_ext
