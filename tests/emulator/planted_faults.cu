// Runs one small program with a fault planted in it, or without, and prints what the emulator reports.
// Usage: planted_faults PROGRAM sound|faulty
#include <cstdio>
#include <map>
#include <stdexcept>

#include "../native/stream.h"
#include "core/cuda/kernel.cuh"

namespace paddle_ext {
namespace {

using cuda::kThreads;
using testing::kStream;
using Floats = cuda::Array<float>;
using Shared = float[kThreads];

Floats ones(int count = kThreads) { return Floats(std::vector<float>(count, 1), kStream); }

PADDLE_EXT_KERNEL copy_items(const float* from, float* to, int count) {
  if (cuda::item() < count) to[cuda::item()] = from[cuda::item()];
}

PADDLE_EXT_KERNEL copy_packet(const float* from, float* to) { cuda::store(to, cuda::load<4>(from)); }

PADDLE_EXT_KERNEL reverse_twice(float* items, bool first_barrier, bool second_barrier) {
  auto& staged = cuda::shared<Shared>();
  staged[threadIdx.x] = 0;
  cuda::barrier();
  for (int round = 0; round < 2; ++round) {
    staged[threadIdx.x] = items[threadIdx.x];
    if (first_barrier) cuda::barrier();
    items[threadIdx.x] = staged[kThreads - 1 - threadIdx.x];
    if (second_barrier) cuda::barrier();
  }
}

PADDLE_EXT_KERNEL read_shared(float* items, unsigned writers) {
  auto& staged = cuda::shared<Shared>();
  if (threadIdx.x < writers) staged[threadIdx.x] = 1;
  cuda::barrier();
  items[threadIdx.x] = staged[threadIdx.x];
}

PADDLE_EXT_KERNEL sum_warps(float* items, unsigned threads) {
  if (threadIdx.x < threads) items[threadIdx.x] = cuda::reduce_team<cuda::kWarp>(items[threadIdx.x]);
}

// Each thread takes the next place, so `order` lists them in the order in which they ran.
PADDLE_EXT_KERNEL sign_in(int* next, int* order) { order[(*next)++] = cuda::item(); }

void copy(const float* from, float* to, int count = kThreads) {
  cuda::launch(copy_items, 1, kStream, from, to, count);
}

const std::map<std::string, void (*)(bool)> kPrograms{
    {"host_reads_device",
     [](bool faulty) {
       const Floats items = ones();
       [[maybe_unused]] volatile float first =
           faulty ? items.data[0] : cuda::download(items.data, kThreads, kStream)[0];
     }},
    {"kernel_reads_host",
     [](bool faulty) {
       const std::vector<float> on_host(kThreads);
       copy(faulty ? on_host.data() : ones().data, ones().data);
     }},
    {"kernel_reads_another_device",
     [](bool faulty) {
       const Floats from = ones();
       cuda::set_device(faulty);
       cuda::launch(copy_items, 1, kStream, from.data, ones().data, kThreads);
     }},
    {"kernel_writes_host",
     [](bool faulty) {
       float on_host[kThreads];
       copy(ones().data, faulty ? on_host : ones().data);
     }},
    {"past_the_end", [](bool faulty) { copy(ones().data, ones(faulty ? kThreads - 1 : kThreads).data); }},
    {"misaligned_packet",
     [](bool faulty) { cuda::launch(copy_packet, 1, kStream, ones().data + (faulty ? 2 : 4), ones().data); }},
    {"no_barrier_before_reading",
     [](bool faulty) { cuda::launch(reverse_twice, 1, kStream, ones().data, !faulty, true); }},
    {"no_barrier_before_rewriting",
     [](bool faulty) { cuda::launch(reverse_twice, 1, kStream, ones().data, true, !faulty); }},
    {"unwritten_input",
     [](bool faulty) {
       const Floats scratch(kThreads, kStream);
       copy(ones().data, scratch.data, faulty ? kThreads - 1 : kThreads);
       copy(scratch.data, ones().data);
     }},
    {"unwritten_output",
     [](bool faulty) {
       const Floats out(kThreads, kStream);
       copy(ones().data, out.data, faulty ? kThreads - 1 : kThreads);
       cuda::download(out.data, kThreads, kStream);
     }},
    {"unwritten_shared",
     [](bool faulty) {
       cuda::launch(read_shared, 1, kStream, ones().data, faulty ? kThreads - 1 : kThreads);
     }},
    {"lane_misses_shuffle",
     [](bool faulty) { cuda::launch(sum_warps, 1, kStream, ones().data, faulty ? 63 : 64); }},
    {"order", [](bool) {
       const cuda::Array<int> next(std::vector<int>{0}, kStream), order(8 * kThreads, kStream);
       cuda::launch(sign_in, 8, kStream, next.data, order.data);
       for (int item : cuda::download(order.data, 8 * kThreads, kStream)) std::printf("%d ", item);
     }}};

}  // namespace
}  // namespace paddle_ext

int main(int, char** arguments) {
  try {
    paddle_ext::kPrograms.at(arguments[1])(std::string(arguments[2]) == "faulty");
  } catch (const std::runtime_error&) {
    // The launch was stopped, and its fault is in the log.
  }
  std::fputs(emulator::take_faults().c_str(), stdout);
}
