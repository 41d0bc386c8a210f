// How many cores this process may keep busy.
#include <sched.h>

#include <cmath>
#include <fstream>
#include <string>
#include <thread>

#include "core/cpu/threads.h"

namespace paddle_ext {
namespace {

// A control group's share of time, in cores. One without a limit has "max" in v2, and -1 in v1.
double quota_of(const std::string& root, const std::string& group) {
  double quota = 0, period = 0;
  if (!(std::ifstream(root + group + "/cpu.max") >> quota >> period)) {
    std::ifstream(root + "/cpu" + group + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(root + "/cpu" + group + "/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? quota / period : kMostThreads;
}

}  // namespace

int allowed_cores(const char* groups_root, const char* membership) {
  cpu_set_t mask;
  const bool has_mask = sched_getaffinity(0, sizeof(mask), &mask) == 0;
  double cores = has_mask ? CPU_COUNT(&mask) : std::thread::hardware_concurrency();
  cores = std::fmin(cores, quota_of(groups_root, ""));
  std::ifstream lines(membership);
  for (std::string line; std::getline(lines, line);) {
    // A line ends with a group's path, and the limits of its ancestors hold too.
    for (auto group = line.substr(line.rfind(':') + 1); group.find('/') == 0; group.resize(group.rfind('/')))
      cores = std::fmin(cores, quota_of(groups_root, group));
  }
  return std::fmax(1, std::ceil(cores));
}

}  // namespace paddle_ext
