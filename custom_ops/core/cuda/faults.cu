#include <atomic>
#include <map>
#include <mutex>

#include "core/cuda/faults.h"
#include "core/error.h"

namespace paddle_ext::cuda {

// One device's first fault. It is never freed, since a process may end after CUDA has.
struct Record {
  explicit Record(const Stream& stream)
      : words(allocate_from_driver(Reporter::kWords * sizeof(uint64_t))), flag(allocate_flag()) {
    clear(stream);
  }

  void clear(const Stream& stream) {
    fill(words.get(), 0xff, Reporter::kWords * sizeof(uint64_t), stream);
    *flag = 0;
  }

  void raise_any(const Stream& stream) {
    if (!*flag) return;
    synchronize_device();  // The fault may be another stream's, and half written.
    const std::vector<uint64_t> found =
        download(static_cast<uint64_t*>(words.get()), Reporter::kWords, stream);
    clear(stream);
    Fault fault{int(found[0] >> 47 & 7), int64_t(found[0] >> 16 & kMaxItems), {}};
    for (int word = 0; word < Reporter::kWords; ++word)
      fault.values[word / 4] |= (found[word] & 0xffff) << word % 4 * 16;
    raisers[found[0] >> 50](fault);
  }

  const std::shared_ptr<void> words;
  volatile uint32_t* const flag;
  uint64_t calls = 0;
  void (*raisers[1 << Reporter::kCallBits])(const Fault&);
};

namespace {

using Records = std::map<int, Record*>;  // By device.

std::atomic<bool> deferring{false};
std::mutex deferred_mutex;
Records deferred;
// A thread that waits for its own fault must not get another's.
thread_local Records awaited;

Record* record_in(Records& records, const Stream& stream) {
  Record*& record = records[current_device()];
  if (!record) record = new Record(stream);
  return record;
}

void raise_late(Record& record, const Stream& stream) {
  try {
    record.raise_any(stream);
  } catch (const Error& error) {
    fail(error.kind, error.message, ", in an earlier call whose error was deferred");
  }
}

}  // namespace

Checked::Checked(void (*raise)(const Fault&), const Stream& stream) : stream_(stream) {
  if (!raise) return;
  refuse_capture(stream, "reports bad input to the host");
  const std::lock_guard<std::mutex> lock(deferred_mutex);
  const bool defers = deferring;
  Record* const record = record_in(defers ? deferred : awaited, stream);
  if (defers) raise_late(*record, stream);
  record_ = defers ? nullptr : record;
  const uint64_t call = record->calls++ % (1 << Reporter::kCallBits);
  record->raisers[call] = raise;
  reporter = {static_cast<uint64_t*>(record->words.get()), const_cast<uint32_t*>(record->flag), call};
}

void Checked::finish() const {
  if (!record_) return;
  synchronize(stream_);
  record_->raise_any(stream_);
}

void raise_deferred(const Stream& stream) {
  const std::lock_guard<std::mutex> lock(deferred_mutex);
  if (deferring) raise_late(*record_in(deferred, stream), stream);
}

void defer_errors(bool enabled) {
  if (!deferring.exchange(enabled) || enabled) return;
  const std::lock_guard<std::mutex> lock(deferred_mutex);
  for (const auto& [device, record] : deferred) {
    const OnDevice selected(device);
    synchronize_device();
    raise_late(*record, Stream{});
  }
}

}  // namespace paddle_ext::cuda
