// Run-time choice among the builds of a kernel. Each cpu*.cc is compiled once per instruction set, inside
// that set's namespace; run(args) calls the active build's `kernel` overload for the argument struct.
#pragma once

#include <cfenv>

namespace paddle_ext {

// clang-format off
namespace baseline { struct Target {}; }
namespace avx2 { struct Target {}; }
namespace avx512 { struct Target {}; }
namespace neon { struct Target {}; }
// clang-format on

enum class Isa { kBaseline, kAvx2, kAvx512, kNeon };

Isa active_isa();
const char* active_isa_name();
// Returns false, and changes nothing, if the name is unknown or the processor lacks the set.
bool select_isa(const char* name);

// Whether rows should be prefetched into the first cache. On AMD's processors that measures up to a quarter
// faster than into the second.
extern const bool kPrefetchesNear;

// Another library may have set flush-to-zero on the caller's thread alone, which would make a result
// depend on which thread computed it.
class StandardFloatingPoint {
 public:
  StandardFloatingPoint();
  ~StandardFloatingPoint();

 private:
  std::fenv_t saved_;
  const bool changes_;
};

template <class Target, class Args>
void run_on(const Args& args);

template <class Args>
void run(const Args& args) {
  const StandardFloatingPoint standard;
#if defined(__x86_64__)
  if (active_isa() == Isa::kAvx512) return run_on<avx512::Target>(args);
  if (active_isa() == Isa::kAvx2) return run_on<avx2::Target>(args);
#elif defined(__aarch64__)
  if (active_isa() == Isa::kNeon) return run_on<neon::Target>(args);
#endif
  run_on<baseline::Target>(args);
}

}  // namespace paddle_ext
