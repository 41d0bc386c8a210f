// kl_div_with_top_k. A block takes a row. It marks the listed classes in shared memory, which also finds
// repeats, and sums the others in one pass with running maxima.
#include "kl_div/cuda.cuh"
#include "kl_div/top_k.h"

namespace paddle_ext::kl_div {
namespace {

using cuda::kThreads;
using cuda::Math;
using cuda::Packet;

constexpr int kSegment = 65536;
using Marks = uint32_t[kSegment / 32];

// `scale` is log2(e) / temperature.
template <class T>
__device__ Rest<T> raised(Rest<T> rest, T max, T scale) {
  max = std::fmax(max, rest.max);
  return {max, rest.sum * Base2::exp((rest.max - max) * scale)};
}

template <class X>
__device__ void mark_listed(const TopKProblem<X>& p, int64_t first, Marks& marks, cuda::Reporter reporter) {
  cuda::barrier();  // Every thread must be done with the last segment's marks.
  const int words = ceil_div(lesser(kSegment, p.classes - first), 32);
  for (int word = threadIdx.x; word < words; word += kThreads) marks[word] = 0;
  cuda::barrier();
  for (int64_t slot = blockIdx.x * p.k + threadIdx.x; slot < (blockIdx.x + 1) * p.k; slot += kThreads) {
    const int64_t id = p.ids[slot], at = id - first;
    if (!p.reads(slot) || !within(at, kSegment)) continue;
    if (cuda::set_bits(marks + at / 32, 1u << at % 32) >> at % 32 & 1)
      cuda::report(reporter, kRepeatedId, id, id);
  }
  cuda::barrier();
}

template <int kCount, class X, class T>
__device__ Rest<T> scan_segment(const X* input, int size, const Marks& marks, Rest<T> rest, T scale) {
  constexpr int kInFlight = kCount == 8 ? 2 : 4;
  for (int first = threadIdx.x * kCount; first < size; first += kThreads * kCount * kInFlight) {
    Packet<X, kCount> stored[kInFlight];
    uint32_t left_out[kInFlight];
    PADDLE_EXT_DEVICE_UNROLL
    for (int j = 0; j < kInFlight; ++j) {
      const int at = first + j * kThreads * kCount;
      stored[j] = cuda::load_stored<kCount>(input + (at < size ? at : first));
      left_out[j] = at < size ? marks[at / 32] >> at % 32 : ~0u;
    }
    T x[kInFlight * kCount], max = rest.max;
    PADDLE_EXT_DEVICE_UNROLL
    for (int i = 0; i < kInFlight * kCount; ++i) {
      const T value = cuda::widened(stored[i / kCount].at[i % kCount]);
      x[i] = left_out[i / kCount] >> i % kCount & 1 ? -kInfinity<T> : value;
      max = std::fmax(max, x[i]);
    }
    rest = raised(rest, max, scale);
    PADDLE_EXT_DEVICE_UNROLL
    for (int i = 0; i < kInFlight * kCount; ++i) rest.sum += Base2::exp((x[i] - max) * scale);
  }
  return rest;
}

template <int kCount, class X>
PADDLE_EXT_KERNEL_OF(kThreads, sizeof(X) == 8 ? 1 : 4)
scan_rests(TopKProblem<X> p, Wide<X> scale, Rest<Wide<X>>* rests, cuda::Reporter reporter) {
  using T = Wide<X>;
  if (!p.keeps(blockIdx.x)) return;
  Marks& marks = cuda::shared<Marks>();
  Rest<T> rest{kLowest<T>, 0};
  for (int64_t first = 0; first < p.classes; first += kSegment) {
    mark_listed(p, first, marks, reporter);
    const X* input = p.input + blockIdx.x * p.classes + first;
    rest = scan_segment<kCount>(input, lesser(kSegment, p.classes - first), marks, rest, scale);
  }
  rest = cuda::reduce_block(rest, [=](Rest<T> a, Rest<T> b) {
    a = raised(a, b.max, scale);
    return Rest<T>{a.max, a.sum + raised(b, a.max, scale).sum};
  });
  if (threadIdx.x == 0) rests[blockIdx.x] = rest;
}

// A warp takes a row. This is apart from the scan, whose speed depends on having few registers.
template <class X>
PADDLE_EXT_KERNEL add_listed(TopKForward<X> args, const Rest<Wide<X>>* rests, double* losses,
                             cuda::Reporter reporter) {
  using cuda::kWarp;
  const TopKProblem<X>& p = args.problem;
  const int64_t row = cuda::item() / kWarp, first = row * p.k + threadIdx.x % kWarp, end = (row + 1) * p.k;
  if (row >= p.rows) return;
  TopKSummary<Wide<X>> summary{};
  double loss = 0;
  if (p.keeps(row)) {
    const auto input = [&](int64_t slot) {
      return double{cuda::widened(p.input[row * p.classes + p.ids[slot]])};
    };
    const Rest<double> rest{rests[row].max, rests[row].sum};
    double max = rest.max;
    for (int64_t slot = first; slot < end; slot += kWarp) {
      if (p.reads(slot)) max = std::fmax(max, input(slot));
      if (p.uses(slot) && !p.reads(slot)) cuda::report(reporter, kBadId, slot, p.ids[slot], p.classes);
    }
    max = cuda::reduce_team<kWarp>(max, [](double a, double b) { return std::fmax(a, b); });
    ListedSums<double> sums{};
    for (int64_t slot = first; slot < end; slot += kWarp) {
      if (p.reads(slot))
        sums = sums + ListedSums<double>::of<Math>(input(slot), p.log_probs[slot], max, 1 / p.temperature);
    }
    sums = cuda::reduce_team<kWarp>(sums);
    if (threadIdx.x % kWarp != 0) return;
    if (sums.exceeds_one()) cuda::report(reporter, kExcessMass, row, bit_cast<int64_t>(sums.mass));
    loss = finish_row<Math>(sums, rest, max, 1 / p.temperature, summary);
  }
  if (threadIdx.x % kWarp != 0) return;
  args.summaries[row] = summary;
  losses[row] = loss;
  if (args.loss.each) args.loss.each[row] = narrow<X>(loss);
}

// It takes every class for one of the rest, and the next kernel writes over the listed ones.
template <int kCount, class X>
PADDLE_EXT_KERNEL rest_gradients(TopKProblem<X> p, const TopKSummary<Wide<X>>* summaries,
                                 RowUpstream<X> upstream, Wide<X> scale, X* input_grad) {
  using T = Wide<X>;
  const int64_t at = cuda::item() * kCount, row = cuda::quotient(cuda::item(), p.classes / kCount);
  if (row >= p.rows) return;
  Packet<T, kCount> grad{};
  if (p.keeps(row)) {
    const auto x = cuda::load<kCount>(p.input + at);
    const T max = summaries[row].rest_max, slope = summaries[row].rest_slope * upstream(row);
    PADDLE_EXT_DEVICE_UNROLL
    for (int c = 0; c < kCount; ++c) grad.at[c] = Base2::exp((x.at[c] - max) * scale) * slope;
  }
  cuda::store(input_grad + at, grad);
}

template <class X>
PADDLE_EXT_KERNEL listed_gradients(TopKProblem<X> p, const TopKSummary<Wide<X>>* summaries,
                                   RowUpstream<X> upstream, X* input_grad) {
  const int64_t slot = cuda::item(), row = cuda::quotient(slot, p.k);
  if (row >= p.rows || !p.keeps(row) || !p.reads(slot)) return;
  const int64_t at = row * p.classes + p.ids[slot];
  const double slope = summaries[row].template listed_slope<Math, double>(
      cuda::widened(p.input[at]), p.log_probs[slot], 1 / p.temperature);
  input_grad[at] = cuda::narrowed<X>(slope * upstream(row));
}

void raise(const cuda::Fault& fault) { fail_top_k(fault.kind, fault.values[0], fault.values[1]); }

}  // namespace

template <class X>
void launch_kernels(const TopKForward<X>& args, const cuda::Stream& stream) {
  const TopKProblem<X>& p = args.problem;
  const cuda::Array<Rest<Wide<X>>> rests(p.rows, stream);
  const cuda::Array<double> losses(p.rows, stream);
  const cuda::Checked checked(raise, stream);
  const auto body = [&](auto n) {
    cuda::launch(scan_rests<decltype(n)::value, X>, p.rows, stream, p, kLog2E / p.temperature, rests.data,
                 checked.reporter);
  };
  cuda::with_packets<X>(p.classes, body, p.input);
  cuda::launch_items(add_listed<X>, p.rows * cuda::kWarp, stream, args, rests.data, losses.data,
                     checked.reporter);
  if (args.loss.total) cuda::launch(write_total<X>, 1, stream, args.loss, losses.data, p.rows, p.mask);
  checked.finish();
}

template <class X>
void launch_kernels(const TopKBackward<X>& args, const cuda::Stream& stream) {
  const TopKProblem<X>& p = args.problem;
  const SharedUpstream<X> shared(args.loss_grad, p, stream);
  const auto body = [&](auto n) {
    cuda::launch_items(rest_gradients<decltype(n)::value, X>, p.rows * p.classes / n, stream, p,
                       args.summaries, shared.by_row, kLog2E / p.temperature, args.input_grad);
  };
  cuda::with_packets<X>(p.classes, body, p.input, args.input_grad);
  cuda::launch_items(listed_gradients<X>, p.rows * p.k, stream, p, args.summaries, shared.by_row,
                     args.input_grad);
}

}  // namespace paddle_ext::kl_div

PADDLE_EXT_EXPORT_CUDA_ALL_FLOATS(kl_div::TopKForward);
PADDLE_EXT_EXPORT_CUDA_ALL_FLOATS(kl_div::TopKBackward);
