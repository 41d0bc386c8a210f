// Bad values that only a kernel can see. It leaves them unused, and notes the first for the host to raise.
#pragma once

#include "core/cuda/runtime.h"

namespace paddle_ext::cuda {

// Of a call's faults, the first is that of the least kind, and then of the least position.
struct Fault {
  int kind;  // Below 8.
  int64_t position, values[3];
};

// What a kernel reports through. Each word holds 16 bits of the values under the fault's rank, so that their
// minima are all of one fault, whatever the order of the threads.
struct Reporter {
  static constexpr int kWords = 12, kCallBits = 14;
  uint64_t* words;  // Null, where nothing is to be reported.
  uint32_t* flag;   // In host memory, so that the host can look without waiting.
  uint64_t call;
};

// Surrounds the launches of a call that checks values. `raise` must throw the fault's Error.
// Where it is null, nothing is reported and nothing waits.
class Checked {
 public:
  // Raises an earlier call's deferred fault, if one has come in.
  Checked(void (*raise)(const Fault&), const Stream& stream);
  // Unless errors are deferred, waits and raises this call's fault.
  void finish() const;

  Reporter reporter{};

 private:
  struct Record* record_ = nullptr;
  const Stream& stream_;
};

// Raises the fault that an earlier call left, if any. Call it before writing to a weight or a statistic.
void raise_deferred(const Stream& stream);

// Turning it off waits for every device, and raises a fault that is still deferred.
void defer_errors(bool enabled);

}  // namespace paddle_ext::cuda
