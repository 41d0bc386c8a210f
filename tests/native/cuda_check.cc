// Compares every CUDA kernel with the CPU one, and two runs with each other. Built by nvcc it runs on a GPU
// and also measures bandwidth; built by a host compiler it runs on the emulator.
#include <chrono>
#include <cmath>
#include <cstdio>
#include <functional>

#include "cases.h"
#include "core/cpu/threads.h"
#include "core/cuda/runtime.h"

#ifdef __CUDACC__
#include <cuda_runtime.h>
#else
#include "emulator.h"
#endif

namespace paddle_ext::testing {

// In warp_calls.cu.
bool mma_multiplies();
bool reductions_sum();

namespace {

double seconds_each(const std::function<void()>& work) {
  constexpr int kRepeats = 20;
  work();
  cuda::synchronize(nullptr);
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < kRepeats; ++i) work();
  cuda::synchronize(nullptr);
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / kRepeats;
}

class Gpu {
 public:
  template <class T>
  T* put(const std::vector<T>& items) {
    const auto block = std::make_shared<cuda::Array<T>>(items, nullptr);
    blocks_.push_back(block);
    return block->data;
  }
  template <class T>
  std::vector<T> get(const T* data, int64_t size) {
    std::vector<T> items(size);
    cuda::copy(items.data(), data, size * sizeof(T), nullptr);
    cuda::synchronize(nullptr);
    return items;
  }
  template <class Args>
  void launch(const char* name, const Args& args, int64_t bytes) {
    run_on_cuda(args, nullptr);
    if (copy_rate == 0) return;
    const double rate = bytes / seconds_each([&] { run_on_cuda(args, nullptr); });
    std::printf("%-34s %7.0f GB/s  %3.0f%% of a copy%s\n", name, rate / 1e9, 100 * rate / copy_rate,
                rate < 0.7 * copy_rate ? "  (goal: 70%)" : "");
  }

  double copy_rate = 0;  // Set to time the kernels.

 private:
  std::vector<std::shared_ptr<void>> blocks_;
};

int passed = 0, failed = 0;

void expect(bool holds, const std::string& what) {
  if (!holds) std::printf("FAILED: %s\n", what.c_str());
  ++(holds ? passed : failed);
}

// Within one step of a half type, or a few hundred of a wide one, at the scale of the largest value.
bool agrees(const Result& ours, const Result& reference) {
  double scale = 0;
  for (double value : reference.values)
    scale = std::isfinite(value) ? std::fmax(scale, std::abs(value)) : scale;
  const double tolerance = reference.epsilon * (reference.epsilon > 1e-4 ? 1 : 256) * scale;
  for (size_t i = 0; i < ours.values.size(); ++i) {
    const double a = ours.values[i], b = reference.values[i];
    if (!(a == b || std::abs(a - b) <= tolerance || (std::isnan(a) && std::isnan(b)))) return false;
  }
  return true;
}

template <class Script>
void compare(const Script& script, double copy_rate = 0) {
  Cases<Host> cpu;
  Cases<Gpu> first, second;
  second.copy_rate = copy_rate;
  script(cpu);
  script(first);
  script(second);
  for (size_t i = 0; i < cpu.results.size(); ++i) {
    const std::vector<double>& once = first.results[i].values;
    const std::vector<double>& again = second.results[i].values;
    const std::string name = cpu.results[i].name + ", result " + std::to_string(i);
    expect(agrees(first.results[i], cpu.results[i]), name + " differs from the CPU's");
    expect(once.empty() || memcmp(once.data(), again.data(), once.size() * sizeof(double)) == 0,
           name + " differs between runs");
  }
}

template <class Machine>
std::string bad_id_message(int mode) {
  try {
    Cases<Machine>().template embedding_bag<float>(41, 8, 30, 9, mode, true, true);
  } catch (const Error& error) {
    return error.message;
  }
  return "";
}

[[maybe_unused]] void measure_bandwidth() {
  constexpr int64_t kBytes = int64_t{1} << 30;
  const cuda::Array<char> from(kBytes, nullptr), to(kBytes, nullptr);
  const double rate = 2 * kBytes / seconds_each([&] { cuda::copy(to.data, from.data, kBytes, nullptr); });
  std::printf("%-34s %7.0f GB/s\n", "device copy", rate / 1e9);
  compare(
      [](auto& cases) {
        cases.template row_conv<float>(std::vector<int64_t>(64, 1000), 1000, 1024, 20, 0, false);
      },
      rate);
  compare([](auto& cases) { cases.template kl_div<float, float>(2048, 32000, true, false); }, rate);
  for (bool weighted : {false, true}) {
    compare([=](auto& cases) { cases.template embedding_bag<float>(1000000, 128, 65536, 63, 0, weighted); },
            rate);
  }
}

}  // namespace
}  // namespace paddle_ext::testing

int main() {
  using namespace paddle_ext::testing;
#ifdef __CUDACC__
  cudaDeviceProp device;
  if (cudaGetDeviceProperties(&device, 0) != cudaSuccess) {
    std::puts("no GPU found");
    return 1;
  }
  std::puts(device.name);
#endif
  paddle_ext::set_num_threads(2);
  expect(mma_multiplies(), "mma gives the matrix product");
  expect(reductions_sum(), "reductions give the sums");
  compare([](auto& cases) { cases.all_ragged(); });
  for (int mode : {0, 3}) {
    expect(!bad_id_message<Gpu>(mode).empty() && bad_id_message<Gpu>(mode) == bad_id_message<Host>(mode),
           "a bad id is reported as on the CPU");
  }
#ifdef __CUDACC__
  measure_bandwidth();
#else
  const std::string faults = emulator::take_faults();
  expect(faults.empty(), faults);
#endif
  std::printf("cuda: %d passed, %d failed\n", passed, failed);
  return failed > 0;
}
