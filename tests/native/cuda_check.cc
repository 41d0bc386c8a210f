// Compares every CUDA kernel with the CPU one, and two runs with each other. Built by nvcc it runs on a GPU;
// built by a host compiler it runs on the emulator.
#include <cmath>
#include <cstdio>

#include "core/cpu/threads.h"
#include "sparse_cases.h"
#include "stream.h"
#include "table_cases.h"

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

class Gpu {
 public:
  template <class T>
  T* put(const std::vector<T>& items) {
    const auto block = std::make_shared<cuda::Array<T>>(items, kStream);
    blocks_.push_back(block);
    return block->data;
  }
  template <class T>
  std::vector<T> get(const T* data, int64_t size) {
    return cuda::download(data, size, kStream);
  }
  template <class Args>
  void launch(const Args& args) {
    run_on_cuda(args, kStream);
  }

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
  if (ours.values.size() != reference.values.size()) return false;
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
void compare(const Script& script) {
  TableCases<Host> cpu;
  TableCases<Gpu> first, second;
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

template <class S, class Machine>
SparseCases<S, S, Machine> sparse(Cases<Machine>& cases) {
  return SparseCases<S, S, Machine>(cases);
}

template <class S>
void compare_convolutions(bool fused) {
#ifdef __CUDACC__
  for (int variant = 0; variant < 3; ++variant) compare([=](auto& cases) { sparse<S>(cases).all(variant); });
  compare([=](auto& cases) { sparse<S>(cases).tilings(5000, fused); });
#endif
  compare([=](auto& cases) { sparse<S>(cases).tilings(50, fused); });
}

template <class S>
void compare_sparse() {
  compare_convolutions<S>(sizeof(S) == 8 || !cuda::has_tensor_cores());
  compare([](auto& cases) {
    sparse<S>(cases).batch_norms();
    sparse<S>(cases).tensors(700, sizeof(S) == 2 ? 8 : 3);
    sparse<S>(cases).tensors(0, 1);
  });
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
  if (paddle_ext::cuda::has_tensor_cores()) expect(mma_multiplies(), "mma gives the matrix product");
  expect(reductions_sum(), "reductions give the sums");
  compare([](auto& cases) { cases.all_ragged(); });
  compare([](auto& cases) { cases.all_collections(); });
  compare([](auto& cases) { cases.template tilings<float>(); });
  compare([](auto& cases) { cases.template tilings<paddle_ext::BFloat16>(); });
  compare_sparse<float>();
  compare_sparse<double>();
  compare_sparse<paddle_ext::Float16>();
  compare_sparse<paddle_ext::BFloat16>();
  paddle_ext::cuda::float32_by_fma = true;
  compare_convolutions<float>(true);
  for (int mode : {0, 3}) {
    expect(!bad_id_message<Gpu>(mode).empty() && bad_id_message<Gpu>(mode) == bad_id_message<Host>(mode),
           "a bad id is reported as on the CPU");
  }
#ifndef __CUDACC__
  emulator::emulator_set_tensor_cores(false);
  compare_convolutions<paddle_ext::Float16>(true);
  const std::string faults = emulator::take_faults();
  expect(faults.empty(), faults);
#endif
  std::printf("cuda: %d passed, %d failed\n", passed, failed);
  return failed > 0;
}
