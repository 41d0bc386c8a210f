// The weight's and the bias's gradients. Each tap's pairs are dealt out in shares, whose sums are then
// merged.
#include "core/cuda/columns.cuh"
#include "sparse_conv/cuda.cuh"

namespace paddle_ext::sparse_conv {
namespace {

// Deals `spread` shares among the taps in proportion to their pairs, and one more to each. The split depends
// on the map and the shapes alone, not on the device or on timing.
struct Shares {
  __device__ int first(int tap) const {
    return lists.starts[tap] * spread / greater(1, lists.starts[taps]) + tap;
  }

  // All lanes of a warp must call it together.
  __device__ int tap_of(int share) const {
    int tap = -1;
    for (int own = threadIdx.x % kWarp; own < round_up(taps, kWarp); own += kWarp)
      tap += cuda::count_ones(cuda::ballot(own < taps && first(own) <= share));
    return tap;
  }

  // The pair's source is always a row of x.
  __device__ RowPair pair(int64_t at) const {
    const RowPair listed = lists.pairs[at];
    return swapped ? RowPair{listed.target, listed.source} : listed;
  }

  PairLists lists;
  int taps, spread;
  bool swapped;
};

// [shares, groups, down, across] tiles of [in, out] sums. Each is one warp's.
template <class T>
struct Partials {
  PADDLE_EXT_ANYWHERE int64_t tiles_per_share() const { return int64_t{groups} * down * across; }

  // The element's address in the first share.
  __device__ T* at(int64_t group, int row, int column) const {
    const int64_t tile = (group * down + row / in) * across + column / out;
    return data + (tile * in + row % in) * out + column % out;
  }

  T* data;
  int groups, down, across, in, out;
};

// Packet n gets channel first + n of this lane's rows, which are every fourth of the warp's.
template <int kCount, class S>
__device__ void load_transposed(Words (&to)[kCount], const Rows<S>& from, int32_t row, int first) {
  using Line = Packet<uint32_t, kCount * sizeof(S) / 4>;
  Line lines[kPacket<S>];
  PADDLE_EXT_DEVICE_UNROLL
  for (int j = 0; j < kPacket<S>; ++j)
    lines[j] = from.template load<Line>(cuda::shuffle(row, 4 * j + threadIdx.x % 4), first);
  PADDLE_EXT_DEVICE_UNROLL
  for (int n = 0; n < kCount; ++n) {
    Packet<S, kPacket<S>> packet;
    PADDLE_EXT_DEVICE_UNROLL
    for (int j = 0; j < kPacket<S>; ++j) packet.at[j] = bit_cast<Packet<S, kCount>>(lines[j]).at[n];
    to[n] = bit_cast<Words>(packet);
  }
}

// A warp sums one share of a tap's outer products, for kIn by kOut channels. A tap's shares take turns at its
// pairs, so that all warps move through the rows together and find them in the L2 cache.
template <class Product, int kIn, int kOut, int kBlocks, class S = typename Product::S>
PADDLE_EXT_KERNEL_OF(kFewThreads, kBlocks)
sum_tiles(uint32_t warps, Shares shares, Rows<S> x, Rows<S> out_grad, Partials<Wide<S>> partials) {
  // Only on sm_90 does the largest TF32 tile fit in registers. Elsewhere it takes two passes, with the same
  // bits.
  constexpr int kPasses = Product::kKind == kTensorFloats && kOut == 64 && cuda::kArchitecture != 90 ? 2 : 1;
  constexpr int kA = kIn / 8, kColumns = kOut / 8, kB = kColumns / kPasses;
  const uint32_t warp = warp_number(), line = warp / partials.across;
  if (warp >= warps) return;
  const int lane = threadIdx.x % kWarp, g = lane / 4, q = lane % 4;
  const int group = line / partials.down % partials.groups, share = line / partials.down / partials.groups;
  const int x_column = x.column(group, line % partials.down * kIn + g * kA);
  const int tap = shares.tap_of(share), stride = (shares.first(tap + 1) - shares.first(tap)) * kDepth<S>;
  const int64_t end = shares.lists.starts[tap + 1];

  PADDLE_EXT_DEVICE_NO_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    const int grad_column = out_grad.column(group, warp % partials.across * kOut + g * kColumns + pass * kB);
    int left = end - shares.lists.starts[tap] - (share - shares.first(tap)) * kDepth<S>;
    const auto fetch = [&] {
      return lane < kDepth<S> && lane < left ? shares.pair(end - left + lane) : RowPair{-1, -1};
    };
    Wide<S> sums[kA][2 * kB] = {};
    for (RowPair upcoming = fetch(); left > 0;) {
      const RowPair pair = upcoming;
      left -= stride;
      upcoming = fetch();
      Words a[kA], b[kB];
      load_transposed(a, x, pair.source, x_column);
      load_transposed(b, out_grad, pair.target, grad_column);
      Product::add(sums, a, b, lane);
    }

    Wide<S>* to = partials.data + (int64_t{warp} * kIn + g * kA) * kOut + 2 * q * kColumns + pass * kB;
    PADDLE_EXT_DEVICE_UNROLL
    for (int i = 0; i < 2 * kA; ++i) {
      Packet<Wide<S>, kB> run;
      PADDLE_EXT_DEVICE_UNROLL
      for (int n = 0; n < kB; ++n) run.at[n] = sums[i / 2][2 * n + i % 2];
      cuda::store(to + i / 2 * kOut + i % 2 * kColumns, run);
    }
  }
}

// A lane sums one share for one of a tap's weights. The partials take all groups as one.
template <class S>
PADDLE_EXT_KERNEL_OF(kFewThreads, 1)
sum_narrow(uint32_t warps, Shares shares, Channels channels, const S* x, int64_t x_rows, const S* out_grad,
           int64_t out_rows, Partials<Wide<S>> partials) {
  const uint32_t warp = warp_number(), across = partials.across;
  if (warp >= warps) return;
  const int column = warp % across * kWarp + threadIdx.x % kWarp, in = warp / across % partials.down;
  const int share = warp / across / partials.down, tap = shares.tap_of(share), group = column / channels.out;
  const int64_t end = shares.lists.starts[tap + 1], stride = shares.first(tap + 1) - shares.first(tap);
  Wide<S> sum = 0;
  PADDLE_EXT_DEVICE_UNROLL_BY_4
  for (int64_t at = shares.lists.starts[tap] + share - shares.first(tap); at < end; at += stride) {
    const RowPair pair = shares.pair(at);
    if (group >= channels.groups || !within(pair.source, x_rows) || !within(pair.target, out_rows)) continue;
    const S feature = x[(int64_t{pair.source} * channels.groups + group) * channels.in + in];
    const S grad = out_grad[int64_t{pair.target} * channels.groups * channels.out + column];
    sum = std::fma(cuda::widened(feature), cuda::widened(grad), sum);
  }
  partials.data[cuda::item<kFewThreads>()] = sum;
}

// A warp merges 16 neighbouring sums: the lanes 4 * g + q add every eighth share, then a fixed tree adds
// those.
template <class S>
PADDLE_EXT_KERNEL_OF(kFewThreads, 1)
merge_shares(uint32_t warps, Shares shares, Partials<Wide<S>> partials, int depth, int width,
             S* weight_grad) {
  const uint32_t warp = warp_number(), strips = ceil_div(width, 16), line = warp / strips;
  if (warp >= warps) return;
  const int lane = threadIdx.x % kWarp, column = warp % strips * 16 + lane % 4 * 4;
  const int group = line % partials.groups, in = line / partials.groups % depth,
            tap = line / partials.groups / depth;
  Packet<Wide<S>, 4> total{};
  const Wide<S>* first = partials.at(group, in, column);
  const int64_t per_share = partials.tiles_per_share() * partials.in * partials.out;
  for (int share = shares.first(tap) + lane / 4, end = shares.first(tap + 1); share < end; share += 8) {
    const auto part = cuda::load_stored<4>(first + share * per_share);
    PADDLE_EXT_DEVICE_UNROLL
    for (int j = 0; j < 4; ++j) total.at[j] += part.at[j];
  }
  PADDLE_EXT_DEVICE_UNROLL
  for (int j = 0; j < 4; ++j) {
    for (int distance = 4; distance < kWarp; distance *= 2)
      total.at[j] += cuda::shuffle(total.at[j], lane ^ distance);
    if (lane < 4 && column + j < width)
      weight_grad[int64_t{line} * width + column + j] = cuda::narrowed<S>(total.at[j]);
  }
}

// Calls sum(warps, shares, partials) with about `all_warps`, and merges what they leave.
template <class S, class Sum>
void sum_in_shares(const Backward<S, GpuMap>& args, const PairLists& lists, Partials<Wide<S>> partials,
                   int all_warps, const cuda::Stream& stream, const Sum& sum) {
  const Problem<S, GpuMap>& p = args.problem;
  const int64_t per_share = partials.tiles_per_share();
  const int spread = lesser(greater(0, all_warps / per_share - p.map.taps), p.map.targets / 16);
  const Shares shares{lists, p.map.taps, spread, p.kind == Kind::kTransposed};
  const int64_t warps = (spread + p.map.taps) * per_share;
  const cuda::Array<Wide<S>> memory(warps * partials.in * partials.out, stream);
  partials.data = memory.data;
  sum(warps, shares, partials);
  const int depth = p.in_channels / p.groups, width = p.out_channels / partials.groups;
  launch_warps(merge_shares<S>, int64_t{p.map.taps} * depth * partials.groups * ceil_div(width, 16), stream,
               shares, partials, depth, width, args.weight_grad);
}

template <class Product, int kIn, int kOut, int kBlocks, class S>
void weight_gradient_tiled(const Backward<S, GpuMap>& args, const PairLists& lists, int all_warps,
                           const cuda::Stream& stream) {
  const Problem<S, GpuMap>& p = args.problem;
  const Channels channels(p);
  const PaddedRows<S> x(p.x, p.in_rows(), channels.groups, channels.in, stream);
  const PaddedRows<S> out_grad(args.out_grad, p.out_rows(), channels.groups, channels.out, stream);
  sum_in_shares(args, lists,
                {nullptr, channels.groups, int(ceil_div(channels.in, kIn)), int(ceil_div(channels.out, kOut)),
                 kIn, kOut},
                all_warps, stream,
                [&](int64_t warps, const Shares& shares, const Partials<Wide<S>>& partials) {
                  launch_warps(sum_tiles<Product, kIn, kOut, kBlocks>, warps, stream, shares, x.view,
                               out_grad.view, partials);
                });
}

template <class S>
void weight_gradient(const Backward<S, GpuMap>& args, const cuda::Stream& stream) {
  const Problem<S, GpuMap>& p = args.problem;
  const Channels channels(p);
  const cuda::Array<int64_t> own(p.map.lists.starts ? 0 : PairLists::slots(p.map.targets, p.map.taps),
                                 stream);
  const PairLists lists = own.data ? PairLists(own.data, p.map.taps) : p.map.lists;
  if (own.data) run_on_cuda(Complete{{p.map, p.map.kernel, Neighbours(nullptr, 0, 0, 0), lists}}, stream);

  if (channels.too_narrow_to_tile()) {
    const auto sum = [&](int64_t warps, const Shares& shares, const Partials<Wide<S>>& partials) {
      launch_warps(sum_narrow<S>, warps, stream, shares, channels, p.x, p.in_rows(), args.out_grad,
                   p.out_rows(), partials);
    };
    return sum_in_shares(args, lists,
                         {nullptr, 1, channels.in, int(ceil_div(p.out_channels, kWarp)), 1, kWarp},
                         kNarrowGradientWarps, stream, sum);
  }
  const int narrower = width_class(channels.in) < width_class(channels.out) ? channels.in : channels.out;
  with_product<S>([&](auto product) {
    using Product = decltype(product);
    with_width_class(narrower, [&](auto width) {
      constexpr GradientTiling kTiling = kGradientTilings[Product::kKind][decltype(width)::value];
      weight_gradient_tiled<Product, kTiling.in, kTiling.out, kTiling.blocks>(args, lists, kTiling.all_warps,
                                                                              stream);
    });
  });
}

template <class S>
PADDLE_EXT_KERNEL_OF(kFewThreads, 1)
merge_bias(uint32_t channels, cuda::ColumnSums<S> sums, S* bias_grad) {
  const uint32_t channel = warp_number();
  if (channel >= channels) return;
  const double total = sums.merge([&](int64_t span) { return sums.plain(span, channel); });
  if (threadIdx.x % kWarp == 0) bias_grad[channel] = cuda::narrowed<S>(total);
}

}  // namespace

template <class S>
void parameter_gradients(const Backward<S, GpuMap>& args, const cuda::Stream& stream) {
  const Problem<S, GpuMap>& p = args.problem;
  if (args.weight_grad) weight_gradient(args, stream);
  if (!args.bias_grad) return;
  const cuda::SummedColumns<false, true, S> sums(nullptr, args.out_grad, nullptr, p.out_rows(),
                                                 p.out_channels, stream);
  launch_warps(merge_bias<S>, p.out_channels, stream, sums.view, args.bias_grad);
}

template void parameter_gradients(const GpuBackward<float>&, const cuda::Stream&);
template void parameter_gradients(const GpuBackward<double>&, const cuda::Stream&);
template void parameter_gradients(const GpuBackward<Float16>&, const cuda::Stream&);
template void parameter_gradients(const GpuBackward<BFloat16>&, const cuda::Stream&);

}  // namespace paddle_ext::sparse_conv
