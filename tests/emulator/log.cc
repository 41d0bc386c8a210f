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
