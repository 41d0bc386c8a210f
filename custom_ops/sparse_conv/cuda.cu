// The convolution, and its input's gradient, which is a convolution too.
#include "sparse_conv/cuda.cuh"

namespace paddle_ext::sparse_conv {
namespace {

template <class S>
struct Convolution {
  __device__ S weight_at(int tap, int group, int in, int to) const {
    const int64_t stored_tap = mirrored ? map.taps - 1 - tap : tap;
    if (transposed)
      return weight[((stored_tap * channels.out + to) * channels.groups + group) * channels.in + in];
    return weight[((stored_tap * channels.in + in) * channels.groups + group) * channels.out + to];
  }

  __device__ Wide<S> bias_at(int group, int to) const {
    return bias ? cuda::widened(bias[group * channels.out + to]) : 0;
  }

  __device__ S* out_at(int64_t target, int group, int to) const {
    return out + (target * channels.groups + group) * channels.out + to;
  }

  // Takes column n of some sums, which is this channel, through the epilogue.
  template <int kRows, int kColumns>
  __device__ void finish(Wide<S> (&sums)[kRows][kColumns], int n, int group, int to) const {
    const int width = channels.groups * channels.out;
    const Wide<S>* line = epilogue.lines + group * channels.out + to;
    const Wide<S> centre = line[0], slope = line[width], shift = line[2 * width];
    PADDLE_EXT_DEVICE_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const Wide<S> value = std::fma(cuda::widened(cuda::narrowed<S>(sums[i][n])) - centre, slope, shift);
      sums[i][n] = epilogue.rectifies && value <= 0 ? 0 : value;
    }
  }

  // One output, by the CPU's arithmetic.
  __device__ void compute_alone(int64_t target, int group, int to) const {
    Wide<S> sum = bias_at(group, to);
    const uint32_t mask = map.masks[target];
    for (int tap = 0; tap < map.taps; ++tap) {
      const int64_t source = mask >> tap % 32 & 1 ? map.rows[tap * map.targets + target] : -1;
      if (!within(source, map.sources)) continue;
      const S* row = x + (source * channels.groups + group) * channels.in;
      PADDLE_EXT_DEVICE_NO_UNROLL
      for (int in = 0; in < channels.in; ++in)
        sum = std::fma(cuda::widened(row[in]), cuda::widened(weight_at(tap, group, in, to)), sum);
    }
    Wide<S> alone[1][1] = {{sum}};
    if (epilogue.lines) finish(alone, 0, group, to);
    *out_at(target, group, to) = cuda::narrowed<S>(alone[0][0]);
  }

  Neighbours map;
  Channels channels;
  const S *x, *weight, *bias;
  S* out;
  // For an input's gradient, the weight's two channel axes are swapped. A submanifold map is its own reverse,
  // with the taps mirrored.
  bool transposed, mirrored;
  Epilogue<Wide<S>> epilogue = {};
};

template <class S>
PADDLE_EXT_KERNEL convolve_narrow(Convolution<S> c) {
  const int64_t item = cuda::item(), width = c.channels.groups * c.channels.out,
                target = cuda::quotient(item, width);
  const int channel = item - target * width;
  if (target < c.map.targets) c.compute_alone(target, channel / c.channels.out, channel % c.channels.out);
}

// A panel is kColumns of one group's output channels, and a step is kDepth of its input channels.
template <class S, int kColumns>
struct Panels {
  static constexpr int kB = kColumns / 8, kStored = lesser(kPacket<S>, 2 * kB);

  // The channel, within its panel, of sums[...][n] in the lanes 4 * g + q. Runs of kStored are contiguous.
  static __device__ int column(int q, int n) { return (n / kStored * 4 + q) * kStored + n % kStored; }

  Words* packed;  // [panels, taps, steps, kB, lanes]: the weight, in the order in which warps read it.
  int count, per_group, steps;
};

template <class S, int kColumns>
PADDLE_EXT_KERNEL_OF(kFewThreads, 1)
pack_weight(uint32_t warps, Convolution<S> c, Panels<S, kColumns> panels) {
  const uint32_t warp = warp_number(), block = warp / panels.kB, lane = threadIdx.x % kWarp;
  if (warp >= warps) return;
  const int tap = block / panels.steps % c.map.taps, panel = block / panels.steps / c.map.taps;
  const int to =
      panel % panels.per_group * kColumns + panels.column(lane / 8, 2 * (warp % panels.kB) + lane / 4 % 2);
  Packet<S, kPacket<S>> packet{};
  PADDLE_EXT_DEVICE_UNROLL
  for (int j = 0; j < kPacket<S>; ++j) {
    const int in = block % panels.steps * kDepth<S> + lane % 4 * kPacket<S> + j;
    if (in < c.channels.in && to < c.channels.out)
      packet.at[j] = c.weight_at(tap, panel / panels.per_group, in, to);
  }
  panels.packed[int64_t{warp} * kWarp + lane] = bit_cast<Words>(packet);
}

// Rounds and stores a warp's sums. Lane i holds the `target` of row i.
template <int kColumns, class S, int kA, int kSums>
__device__ void store_sums(const Convolution<S>& c, Wide<S> (&sums)[kA][kSums], int32_t target, int group,
                           int first_column) {
  using Layout = Panels<S, kColumns>;
  constexpr int kStored = Layout::kStored;
  const int g = threadIdx.x % kWarp / 4, q = threadIdx.x % 4;
  const bool in_packets = c.channels.out % kStored == 0 && uintptr_t(c.out) % 16 == 0;
  if (c.epilogue.lines) {
    PADDLE_EXT_DEVICE_UNROLL
    for (int n = 0; n < kSums; ++n) {
      const int to = first_column + Layout::column(q, n);
      if (to < c.channels.out) c.finish(sums, n, group, to);
    }
  }
  bool has_nan = false;
  PADDLE_EXT_DEVICE_UNROLL
  for (int i = 0; i < kA; ++i) {
    const int64_t row = cuda::shuffle(target, i * 8 + g);
    PADDLE_EXT_DEVICE_UNROLL
    for (int n = 0; n < kSums; n += kStored) {
      const int first = first_column + Layout::column(q, n);
      if (row < 0 || first >= c.channels.out) continue;
      S* to = c.out_at(row, group, first);
      Packet<S, kStored> packet;
      PADDLE_EXT_DEVICE_UNROLL
      for (int j = 0; j < kStored; ++j) {
        has_nan |= std::isnan(sums[i][n + j]);
        packet.at[j] = cuda::narrowed<S>(sums[i][n + j]);
      }
      if (in_packets) {
        *reinterpret_cast<Packet<S, kStored>*>(to) = packet;
        continue;
      }
      PADDLE_EXT_DEVICE_UNROLL
      for (int j = 0; j < kStored; ++j) {
        if (first + j < c.channels.out) to[j] = packet.at[j];
      }
    }
  }
  // An infinity becomes NaN in TF32, and where it meets the zeros of a tap that a target lacks.
  if (!cuda::ballot(has_nan)) return;
  PADDLE_EXT_DEVICE_NO_UNROLL
  for (int i = 0; i < kA * kSums; ++i) {
    const int64_t row = cuda::shuffle(target, i / kSums * 8 + g);
    const int to = first_column + Layout::column(q, i % kSums);
    if (row >= 0 && to < c.channels.out && std::isnan(cuda::widened(*c.out_at(row, group, to))))
      c.compute_alone(row, group, to);
  }
}

// A warp computes kRows targets of one panel, and visits only the taps that one of them has. A target that
// lacks a tap adds exact zeros there, so no sum depends on the other targets.
template <class Product, int kRows, int kColumns, int kBlocks, bool kPrefetch, class S = typename Product::S>
PADDLE_EXT_KERNEL_OF(kFewThreads, kBlocks)
convolve_tiles(uint32_t warps, Convolution<S> c, Rows<S> x, Panels<S, kColumns> panels) {
  static_assert(kRows <= kWarp);
  constexpr int kA = kRows / 8, kB = kColumns / 8;
  const uint32_t warp = warp_number();
  if (warp >= warps) return;
  const int lane = threadIdx.x % kWarp, g = lane / 4, q = lane % 4, taps = c.map.taps;
  const int panel = warp % panels.count, group = panel / panels.per_group;
  const int first_column = panel % panels.per_group * kColumns;

  const int64_t slot = int64_t{warp / panels.count} * kRows + lane;
  const int64_t listed = lane < kRows && slot < c.map.targets ? int64_t{c.map.order[slot]} : -1;
  const int32_t target = within(listed, c.map.targets) ? listed : -1;
  const uint32_t mask = target < 0 ? 0 : c.map.masks[target], wanted = cuda::or_lanes(mask);

  Wide<S> sums[kA][2 * kB];
  PADDLE_EXT_DEVICE_UNROLL
  for (int n = 0; n < 2 * kB; ++n) {
    const int to = first_column + panels.column(q, n);
    const Wide<S> bias = to < c.channels.out ? c.bias_at(group, to) : 0;
    PADDLE_EXT_DEVICE_UNROLL
    for (int i = 0; i < kA; ++i) sums[i][n] = bias;
  }

  int32_t source, upcoming;
  // Finds the first wanted tap from `first` on, and starts to load its source.
  const auto look_ahead = [&](int first) {
    const uint32_t rotated = wanted >> first % 32 | wanted << (-first & 31);
    const int found = wanted ? first + cuda::lowest_one(rotated) : taps;
    upcoming = found < taps && mask >> found % 32 & 1 ? c.map.rows[found * c.map.targets + target] : -1;
    return found;
  };
  int tap, following = look_ahead(0), step;
  const auto next_tap = [&] {
    source = upcoming;
    step = 0;
    tap = following;
    following = look_ahead(tap + 1);
  };
  const auto gather = [&](int i) {
    return x.template load<Words>(cuda::shuffle(source, i * 8 + g),
                                  x.column(group, step * kDepth<S> + q * kPacket<S>));
  };

  next_tap();
  Words a[kA], b[kB], prefetched[kA];
  PADDLE_EXT_DEVICE_UNROLL
  for (int i = 0; i < kA * kPrefetch; ++i) prefetched[i] = gather(i);
  while (tap < taps) {
    const Words* weight =
        panels.packed + int64_t{(panel * taps + tap) * panels.steps + step} * kB * kWarp + lane;
    PADDLE_EXT_DEVICE_UNROLL
    for (int i = 0; i < kA; ++i) a[i] = kPrefetch ? prefetched[i] : gather(i);
    PADDLE_EXT_DEVICE_UNROLL
    for (int n = 0; n < kB; ++n) b[n] = weight[n * kWarp];
    if (++step == panels.steps) next_tap();
    PADDLE_EXT_DEVICE_UNROLL
    for (int i = 0; i < kA * kPrefetch; ++i) prefetched[i] = gather(i);
    Product::add(sums, a, b, lane);
  }
  // Through a shuffle, or the compiler would keep each column's number in a register since the bias.
  store_sums<kColumns>(c, sums, target, group, cuda::shuffle(first_column, 0));
}

template <class Product, int kRows, int kColumns, int kBlocks, bool kPrefetch, class S>
void convolve_tiled(const Convolution<S>& c, const cuda::Stream& stream) {
  const int per_group = ceil_div(c.channels.out, kColumns), steps = ceil_div(c.channels.in, kDepth<S>);
  const int count = c.channels.groups * per_group;
  const int64_t packing_warps = int64_t{count} * c.map.taps * steps * (kColumns / 8);
  const cuda::Array<Words> packed(packing_warps * kWarp, stream);
  const Panels<S, kColumns> panels{packed.data, count, per_group, steps};
  const PaddedRows<S> x(c.x, c.map.sources, c.channels.groups, c.channels.in, stream);
  launch_warps(pack_weight<S, kColumns>, packing_warps, stream, c, panels);
  launch_warps(convolve_tiles<Product, kRows, kColumns, kBlocks, kPrefetch>,
               ceil_div(c.map.targets, kRows) * count, stream, c, x.view, panels);
}

template <class S>
void convolve(const Convolution<S>& c, const cuda::Stream& stream) {
  if (c.channels.too_narrow_to_tile())
    return cuda::launch_items(convolve_narrow<S>, c.map.targets * c.channels.groups * c.channels.out, stream,
                              c);
  with_product<S>([&](auto product) {
    using Product = decltype(product);
    with_width_class(c.channels.out, [&](auto width) {
      constexpr ForwardTiling kTiling = kForwardTilings[Product::kKind][decltype(width)::value];
      convolve_tiled<Product, kTiling.rows, kTiling.columns, kTiling.blocks, kTiling.prefetch>(c, stream);
    });
  });
}

// From the map's targets to its sources.
template <class S>
void convolve_reversed(Convolution<S> c, const GpuMap& map, const cuda::Stream& stream) {
  const cuda::Array<int32_t> own(map.reversed.rows ? 0 : Neighbours::words(map.sources, map.taps), stream);
  c.map = own.data ? Neighbours(own.data, map.targets, map.sources, map.taps) : map.reversed;
  if (own.data) run_on_cuda(Complete{{map, map.kernel, c.map, PairLists(nullptr, 0)}}, stream);
  convolve(c, stream);
}

}  // namespace

template <class S>
void launch_kernels(const Forward<S, GpuMap>& args, const cuda::Stream& stream) {
  const Problem<S, GpuMap>& p = args.problem;
  const Convolution<S> c{p.map, Channels(p), p.x, p.weight, args.bias, args.out, false, false, args.epilogue};
  if (p.kind == Kind::kTransposed) return convolve_reversed(c, p.map, stream);
  convolve(c, stream);
}

template <class S>
void launch_kernels(const Backward<S, GpuMap>& args, const cuda::Stream& stream) {
  const Problem<S, GpuMap>& p = args.problem;
  parameter_gradients(args, stream);
  if (!args.x_grad) return;
  Convolution<S> c{p.map,   Channels(p), args.out_grad, p.weight,
                   nullptr, args.x_grad, true,          p.kind == Kind::kSubmanifold};
  std::swap(c.channels.in, c.channels.out);
  if (p.kind == Kind::kRegular) return convolve_reversed(c, p.map, stream);
  convolve(c, stream);
}

}  // namespace paddle_ext::sparse_conv

PADDLE_EXT_EXPORT_CUDA_ALL_FLOATS(sparse_conv::GpuForward);
PADDLE_EXT_EXPORT_CUDA_ALL_FLOATS(sparse_conv::GpuBackward);
