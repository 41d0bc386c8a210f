// Each thread of a block is a fiber, which runs until it ends or meets a barrier or a warp-wide call. Blocks,
// warps and lanes take their turns in a new shuffled order every time.
//
// makecontext only gives a fiber its stack. Turns change by the compiler's own jumps, since swapcontext makes
// a system call and the C library's longjmp takes longer than most turns.
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <numeric>
#include <random>
#include <stdexcept>
#include <vector>

#include "emulator.h"

namespace emulator {
namespace {

constexpr size_t kStackBytes = 64 << 10, kSharedBytes = 48 << 10, kMostPostBytes = 64;
constexpr unsigned kMostThreads = 1024;

enum class State { kNew, kInExchange, kAtBarrier, kEnded };

using Resumption = void* [5];

// It may not be in the same function as __builtin_setjmp. Other fibers run within each function that jumps,
// so noipa keeps its callers from assuming what it leaves unchanged.
[[noreturn, gnu::noipa]] void jump(Resumption to) { __builtin_longjmp(to, 1); }

struct Fiber {
  unsigned thread;
  State state;
  Resumption start, resume;
  char stack[kStackBytes];
};

// Who has used a byte of shared memory since the last barrier.
struct Uses {
  static constexpr int16_t kNobody = -1, kSeveral = -2, kNever = -3;  // Nothing has written it yet.
  int16_t writer = kNever, reader = kNobody;
};

struct Block {
  unsigned index;
  alignas(16) char shared[kSharedBytes];
  size_t shared_bytes;
  std::map<const void*, char*> variables;
  std::vector<Uses> uses;
  // Of the warp that is running: what its lanes are posting, and what they posted in the last exchange.
  alignas(16) char boards[2][kWarp * kMostPostBytes];
  char *posts = boards[0], *posted = boards[1];
};

const Launch* launch;
Block block;
std::vector<std::unique_ptr<Fiber>> fibers;
Resumption scheduler;
const char* fault;
std::minstd_rand generator;
// Null on the host, whose other threads may be running instrumented code too.
[[gnu::tls_model("initial-exec")]] thread_local Fiber* running;

[[gnu::noipa]] void give_way(State state) {
  running->state = state;
  if (__builtin_setjmp(running->resume) == 0) jump(scheduler);
}

void fiber_main() {
  if (__builtin_setjmp(running->start) != 0) launch->call(launch->parameters);
  running->state = State::kEnded;
  jump(scheduler);
}

[[gnu::noipa]] void add_fiber() {
  fibers.emplace_back(new Fiber);
  running = fibers.back().get();
  running->thread = fibers.size() - 1;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {running->stack, 0, kStackBytes};
  makecontext(&context, fiber_main, 0);
  if (__builtin_setjmp(scheduler) == 0) setcontext(&context);
  running = nullptr;
}

[[noreturn]] void fail(const std::string& what) {
  report(what);
  throw std::runtime_error(what);
}

[[gnu::noipa]] void take_turn(Fiber& fiber) {
  running = &fiber;
  if (__builtin_setjmp(scheduler) == 0) jump(fiber.state == State::kNew ? fiber.start : fiber.resume);
  const unsigned thread = running->thread;
  running = nullptr;
  if (fault)
    fail("thread " + std::to_string(thread) + " of block " + std::to_string(block.index) + " " + fault);
}

std::vector<unsigned> shuffled(unsigned count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), generator);
  return order;
}

// Until each lane has ended or is at a barrier.
void run_warp(unsigned warp, const std::vector<unsigned>& lanes) {
  while (true) {
    unsigned exchanging = 0;
    for (unsigned lane : lanes) {
      Fiber& fiber = *fibers[warp * kWarp + lane];
      if (fiber.state != State::kEnded) take_turn(fiber);
      exchanging += fiber.state == State::kInExchange;
    }
    if (exchanging == 0) return;
    if (exchanging < kWarp) fail("some lanes missed a call that the whole warp must make");
    std::swap(block.posted, block.posts);
  }
}

void run_block(unsigned index) {
  block.index = index;
  block.shared_bytes = 0;
  block.variables.clear();
  block.uses.clear();
  const auto begin = fibers.begin(), end = begin + launch->threads;
  std::for_each(begin, end, [](const auto& fiber) { fiber->state = State::kNew; });
  while (std::any_of(begin, end, [](const auto& fiber) { return fiber->state != State::kEnded; })) {
    const std::vector<unsigned> lanes = shuffled(kWarp);
    for (unsigned warp : shuffled(launch->threads / kWarp)) run_warp(warp, lanes);
    for (Uses& uses : block.uses) uses = {std::min(uses.writer, Uses::kNobody), Uses::kNobody};
  }
}

// A missing barrier shows here whatever the order of the threads was.
const char* add_use(Uses& uses, int16_t thread, bool writes) {
  const bool other_reader = uses.reader != Uses::kNobody && uses.reader != thread;
  if ((uses.writer >= 0 && uses.writer != thread) || (writes && other_reader))
    return "used shared memory that another thread used, with no barrier between";
  if (!writes && uses.writer == Uses::kNever)
    return "read shared memory that nothing wrote before the last barrier";
  uses = writes ? Uses{thread, uses.reader} : Uses{uses.writer, other_reader ? Uses::kSeveral : thread};
  return nullptr;
}

// Neighbouring bytes nearly always have one history, and are then judged once.
const char* check_shared_access(size_t offset, size_t bytes, bool writes) {
  for (Uses *uses = &block.uses[offset], *end = uses + bytes; uses < end;) {
    const Uses before = *uses;
    Uses after = before;
    if (const char* wrong = add_use(after, running->thread, writes)) return wrong;
    while (uses < end && memcmp(uses, &before, sizeof before) == 0) *uses++ = after;
  }
  return nullptr;
}

bool lies_in(const void* address, size_t bytes, const void* range, size_t range_bytes) {
  const size_t offset = uintptr_t(address) - uintptr_t(range);
  return offset < range_bytes && offset + bytes <= range_bytes;
}

// Out of line, so that the commonest access, to a local variable, saves no registers.
[[gnu::noinline]] void check_beyond_stack(const void* address, size_t bytes, bool writes) {
  const char* wrong = nullptr;
  if (is_device_memory(address)) {
    wrong = check_access(address, bytes, writes);
  } else if (lies_in(address, bytes, block.shared, block.shared_bytes)) {
    wrong = check_shared_access(static_cast<const char*>(address) - block.shared, bytes, writes);
  } else if (!is_flag(address) &&
             (writes || !lies_in(address, bytes, launch->parameters, launch->parameter_bytes))) {
    wrong = "touched host memory";
  }
  if (wrong) stop_kernel(wrong);
}

}  // namespace

void run(const Launch& given) {
  const Lock lock(device_mutex);
  if (given.blocks == 0 || given.threads == 0 || given.threads > kMostThreads || given.threads % kWarp) {
    fail("a launch must have at least one block, of 1 to 32 whole warps");
  }
  launch = &given;
  fault = nullptr;
  count_launch();
  while (fibers.size() < given.threads) add_fiber();
  const Opened memory;
  for (unsigned index : shuffled(given.blocks)) run_block(index);
}

Index thread_index() { return {running->thread}; }

Index block_index() { return {block.index}; }

void barrier() { give_way(State::kAtBarrier); }

void* shared(const void* key, size_t bytes) {
  char*& variable = block.variables[key];
  if (variable) return variable;
  variable = block.shared + block.shared_bytes;
  block.shared_bytes += (bytes + 15) / 16 * 16;
  if (block.shared_bytes > kSharedBytes) stop_kernel("asked for more than 48 KiB of shared memory");
  block.uses.resize(block.shared_bytes);
  return variable;
}

const void* exchange(const void* post, size_t bytes) {
  if (bytes > kMostPostBytes) stop_kernel("posted more than 64 bytes to its warp");
  memcpy(block.posts + running->thread % kWarp * bytes, post, bytes);
  give_way(State::kInExchange);
  return block.posted;
}

void on_access(const void* address, size_t bytes, bool writes) {
  if (running && !lies_in(address, bytes, running->stack, kStackBytes))
    check_beyond_stack(address, bytes, writes);
}

void stop_kernel(const char* what) {
  if (!running) return;
  fault = what;
  give_way(State::kEnded);
}

}  // namespace emulator
