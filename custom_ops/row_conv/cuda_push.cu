// A push is one launch. A thread has a packet of channels, and writes a few outputs or a frame of the
// history.
#include <optional>

#include "row_conv/cuda.cuh"

namespace paddle_ext::row_conv {
namespace {

using cuda::Packet;

constexpr int kRun = 4;

template <int kCount, class S>
PADDLE_EXT_KERNEL push(Push<S> args, cuda::Reporter reporter) {
  const Streams<S>& streams = args.streams;
  const int64_t channels = streams.channels, runs = ceil_div(streams.time, kRun), jobs = runs + streams.held;
  const int64_t row = cuda::quotient(cuda::item(), channels / kCount), stream = cuda::quotient(row, jobs);
  if (stream >= streams.count) return;
  const int64_t channel = (cuda::item() - row * (channels / kCount)) * kCount, job = row - stream * jobs;
  const int64_t taken = streams.taken(stream);
  if (channel == 0 && job == 0 && streams.lengths && streams.lengths[stream] != taken)
    cuda::report(reporter, kBadLength, stream, streams.lengths[stream], streams.time);
  const auto frame = [&](int64_t t) {
    const S* from = t < streams.held + taken ? streams.frame(stream, t) : nullptr;
    return from ? cuda::load_stored<kCount>(from + channel) : Packet<S, kCount>{};
  };
  if (job >= runs) {
    S* to = args.next_history + (stream * streams.held + job - runs) * channels + channel;
    *reinterpret_cast<Packet<S, kCount>*>(to) = frame(taken + job - runs);
    return;
  }

  const int64_t first = job * kRun;
  Packet<Wide<S>, kCount> sums[kRun] = {}, window[kRun];
  PADDLE_EXT_DEVICE_UNROLL
  for (int r = 1; r < kRun; ++r) window[r] = cuda::widened(frame(first + r - 1));
  PADDLE_EXT_DEVICE_UNROLL_BY_4
  for (int64_t k = 0; k <= streams.held; ++k) {
    const auto tap = cuda::load<kCount>(args.weight + k * channels + channel);
    PADDLE_EXT_DEVICE_UNROLL
    for (int r = 0; r < kRun; ++r) {
      window[r] = r + 1 < kRun ? window[(r + 1) % kRun] : cuda::widened(frame(first + k + r));
      for (int c = 0; c < kCount; ++c) sums[r].at[c] = std::fma(tap.at[c], window[r].at[c], sums[r].at[c]);
    }
  }
  PADDLE_EXT_DEVICE_UNROLL
  for (int r = 0; r < kRun; ++r) {
    if (first + r >= streams.time) break;
    auto values = with_bias(sums[r], args.bias, channel);
    for (auto& z : values.at) z = first + r < taken ? activate<cuda::Math>(args.activation, z) : 0;
    cuda::store(args.out + (stream * streams.time + first + r) * channels + channel, values);
  }
}

template <class Args>
PADDLE_EXT_KERNEL apply_to_elements(Args args) {
  const int64_t row = cuda::quotient(cuda::item(), args.streams.channels),
                frames = args.streams.held + args.streams.time;
  const int64_t stream = cuda::quotient(row, frames);
  if (stream < args.streams.count)
    args.apply(stream, row - stream * frames, cuda::item() - row * args.streams.channels);
}

template <class Args>
void for_each_element(const Args& args, const cuda::Stream& stream) {
  const auto& streams = args.streams;
  cuda::launch_items(apply_to_elements<Args>,
                     streams.count * (streams.held + streams.time) * streams.channels, stream, args);
}

}  // namespace

template <class S>
void launch_kernels(const Push<S>& args, const cuda::Stream& stream) {
  const Streams<S>& streams = args.streams;
  std::optional<cuda::Checked> checked;
  if (!args.checked) checked.emplace(raise_fault, stream);
  const auto body = [&](auto count) {
    const int64_t rows = streams.count * (ceil_div(streams.time, kRun) + streams.held);
    cuda::launch_items(push<decltype(count)::value, S>, rows * (streams.channels / count), stream, args,
                       checked ? checked->reporter : cuda::Reporter{});
  };
  cuda::with_packets<Wide<S>>(streams.channels, body, streams.history, streams.chunk, args.weight, args.bias,
                              args.out, args.next_history);
  if (checked) checked->finish();
}

template <class S>
void launch_kernels(const Join<S>& args, const cuda::Stream& stream) {
  for_each_element(args, stream);
}

template <class S>
void launch_kernels(const Split<S>& args, const cuda::Stream& stream) {
  for_each_element(args, stream);
}

}  // namespace paddle_ext::row_conv

PADDLE_EXT_EXPORT_CUDA_ALL_FLOATS(row_conv::Push);
PADDLE_EXT_EXPORT_CUDA_ALL_FLOATS(row_conv::Join);
PADDLE_EXT_EXPORT_CUDA_ALL_FLOATS(row_conv::Split);
