// kl_div. A block takes one segment of elements. Segments' sums are merged in a fixed order by a later
// kernel.
#include "kl_div/cuda.cuh"

namespace paddle_ext::kl_div {
namespace {

using cuda::kThreads;
using cuda::Math;

constexpr int64_t kSegment = 4096;

// Calls body(offset) for each of this thread's packets. Neighbouring threads get neighbouring packets.
template <int kCount, class Body>
__device__ void each_packet(int64_t size, const Body& body) {
  const int64_t first = int64_t{blockIdx.x} * kSegment;
  PADDLE_EXT_DEVICE_UNROLL
  for (int i = 0; i < kSegment / (kThreads * kCount); ++i) {
    const int64_t at = first + (i * kThreads + threadIdx.x) * kCount;
    if (at < size) body(at);
  }
}

template <int kCount, class X, class Y>
PADDLE_EXT_KERNEL losses(Forward<X, Y> args, double* sums) {
  using T = Wide<X>;
  const Problem<X, Y>& p = args.problem;
  T sum = 0;
  each_packet<kCount>(p.size, [&](int64_t at) {
    const auto input = cuda::load<kCount>(p.input + at), label = cuda::load<kCount>(p.label + at);
    cuda::Packet<T, kCount> loss;
    for (int i = 0; i < kCount; ++i) {
      loss.at[i] = Label<Math, T>(label.at[i], p.log_target).loss(input.at[i]);
      sum += loss.at[i];
    }
    if (args.loss.each) cuda::store(args.loss.each + at, loss);
  });
  const double total = cuda::reduce_block<double>(sum);
  if (threadIdx.x == 0) sums[blockIdx.x] = total;
}

template <int kCount, class X, class Y>
PADDLE_EXT_KERNEL gradients(Backward<X, Y> args) {
  using T = Wide<X>;
  using Values = cuda::Packet<T, kCount>;
  const Problem<X, Y>& p = args.problem;
  const T shared = args.loss_grad.shared_gradient();
  each_packet<kCount>(p.size, [&](int64_t at) {
    const Values label = cuda::load<kCount>(p.label + at);
    const Values input = args.label_grad ? cuda::load<kCount>(p.input + at) : Values{};
    const Values each = args.loss_grad.each ? cuda::load<kCount>(args.loss_grad.each + at) : Values{};
    Values input_grad, label_grad;
    for (int i = 0; i < kCount; ++i) {
      const Label<Math, T> y(label.at[i], p.log_target);
      const T upstream = args.loss_grad.each ? each.at[i] : shared;
      input_grad.at[i] = y.input_grad(upstream);
      label_grad.at[i] = y.label_grad(input.at[i], upstream);
    }
    if (args.input_grad) cuda::store(args.input_grad + at, input_grad);
    if (args.label_grad) cuda::store(args.label_grad + at, label_grad);
  });
}

}  // namespace

template <class X, class Y>
void launch_kernels(const Forward<X, Y>& args, const cuda::Stream& stream) {
  const Problem<X, Y>& p = args.problem;
  const int64_t segments = ceil_div(p.size, kSegment);
  const cuda::Array<double> sums(segments, stream);
  const auto body = [&](auto n) {
    cuda::launch(losses<decltype(n)::value, X, Y>, segments, stream, args, sums.data);
  };
  cuda::with_packets<X>(p.size, body, p.input, p.label, args.loss.each);
  if (args.loss.total) cuda::launch(write_total<X>, 1, stream, args.loss, sums.data, segments, nullptr);
}

template <class X, class Y>
void launch_kernels(const Backward<X, Y>& args, const cuda::Stream& stream) {
  const Problem<X, Y>& p = args.problem;
  const auto body = [&](auto n) {
    cuda::launch(gradients<decltype(n)::value, X, Y>, ceil_div(p.size, kSegment), stream, args);
  };
  cuda::with_packets<X>(p.size, body, p.input, p.label, args.loss_grad.each, args.input_grad,
                        args.label_grad);
}

}  // namespace paddle_ext::kl_div

PADDLE_EXT_KL_DIV_KERNELS(PADDLE_EXT_EXPORT_CUDA, Forward);
PADDLE_EXT_KL_DIV_KERNELS(PADDLE_EXT_EXPORT_CUDA, Backward);
