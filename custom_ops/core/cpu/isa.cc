#include "core/cpu/isa.h"

#include <atomic>
#include <cstring>

namespace paddle_ext {
namespace {

constexpr const char* kNames[] = {"baseline", "avx2", "avx512", "neon"};
constexpr Isa kBestFirst[] = {Isa::kAvx512, Isa::kAvx2, Isa::kNeon, Isa::kBaseline};

bool supported(Isa isa) {
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA also has F16C, which older compilers cannot ask about.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (isa == Isa::kAvx2) return avx2;
  if (isa == Isa::kAvx512) {
    return avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  }
#elif defined(__aarch64__)
  if (isa == Isa::kNeon) return true;
#endif
  return isa == Isa::kBaseline;
}

Isa best() {
  const Isa* isa = kBestFirst;
  while (!supported(*isa)) ++isa;
  return *isa;
}

std::atomic<Isa> active{best()};

bool is_standard() {
#if defined(__x86_64__)
  constexpr unsigned kControlBits = 0xffc0, kAllMaskedAndNearest = 0x1f80;
  return (__builtin_ia32_stmxcsr() & kControlBits) == kAllMaskedAndNearest;
#else
  return false;
#endif
}

}  // namespace

#if defined(__x86_64__)
const bool kPrefetchesNear = (__builtin_cpu_init(), __builtin_cpu_is("amd"));
#else
const bool kPrefetchesNear = false;
#endif

Isa active_isa() { return active; }

const char* active_isa_name() { return kNames[int(active_isa())]; }

bool select_isa(const char* name) {
  for (Isa isa : kBestFirst) {
    if (std::strcmp(name, kNames[int(isa)]) == 0 && supported(isa)) {
      active = isa;
      return true;
    }
  }
  return false;
}

// Saving and setting the whole environment is slow, and seldom needed.
StandardFloatingPoint::StandardFloatingPoint() : changes_(!is_standard()) {
  if (!changes_) return;
  std::fegetenv(&saved_);
  std::fesetenv(FE_DFL_ENV);
}

StandardFloatingPoint::~StandardFloatingPoint() {
  if (changes_) std::fesetenv(&saved_);
}

}  // namespace paddle_ext
