// Prints the cores that the control groups in the arguments would allow on a machine with 64.
#include <sched.h>

#include <cstdio>

#include "core/cpu/threads.h"

int sched_getaffinity(pid_t, size_t, cpu_set_t* mask) noexcept {
  CPU_ZERO(mask);
  for (int core = 0; core < 64; ++core) CPU_SET(core, mask);
  return 0;
}

int main(int, char** arguments) {
  std::printf("%d\n", paddle_ext::allowed_cores(arguments[1], arguments[2]));
}
