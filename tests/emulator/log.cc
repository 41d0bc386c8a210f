#include <dlfcn.h>

#include <cstdlib>
#include <fstream>
#include <map>
#include <utility>

#include "emulator.h"

namespace emulator {
namespace {

std::string faults;
Counts counts;
bool busy = true;

}  // namespace

void report(const std::string& fault) { faults += fault + "\n"; }

std::string take_faults() {
  const Lock lock(device_mutex);
  if (take_host_touch()) report("host code touched device memory");
  return std::exchange(faults, "");
}

bool may_launch(const void* kernel) {
  const Lock lock(device_mutex);
  static std::map<const void*, bool> known;
  if (const auto found = known.find(kernel); found != known.end()) return found->second;
  Dl_info library;
  dladdr(kernel, &library);
  const std::string address = std::to_string(uintptr_t(kernel) - uintptr_t(library.dli_fbase));
  const auto is_named_by = [&](const char* name) {
    return std::getenv(name) && std::getenv(name) == address;
  };
  if (const char* log = std::getenv("EMULATOR_LAUNCH_LOG"))
    std::ofstream(log, std::ios::app) << address << '\n';
  if (is_named_by("EMULATOR_FATAL_KERNEL")) std::abort();
  return known[kernel] = !is_named_by("EMULATOR_IDLE_KERNEL");
}

void count_launch(int launches) {
  counts.launches += launches;
  busy = true;
}

void count_queued_work() { busy = true; }

void count_wait() {
  const Lock lock(device_mutex);
  counts.waits += busy;
  busy = false;
}

Counts take_counts() {
  const Lock lock(device_mutex);
  busy = true;
  return std::exchange(counts, {});
}

}  // namespace emulator

// For Python.
extern "C" const char* emulator_take_faults() {
  static std::string text;
  text = emulator::take_faults();
  return text.c_str();
}

extern "C" emulator::Counts emulator_take_counts() { return emulator::take_counts(); }
