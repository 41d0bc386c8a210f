// What the convolution's CUDA kernels share. Features go from memory straight into the registers that a
// product reads: the order of its rows, columns and depth is free, so each lane takes whichever are
// contiguous.
#pragma once

#include "sparse_conv/cuda_products.cuh"
#include "sparse_conv/sparse_conv.h"

extern PADDLE_EXT_EXPORT_CUDA(sparse_conv::Complete);  // In cuda_map.cu.

namespace paddle_ext::sparse_conv {

using cuda::kFewThreads;
using cuda::kWarp;

// [count, groups, width] features, which can be read in packets of up to 8 elements.
template <class S>
struct Rows {
  // Where a group's channel lies in a row, or -1 past the width.
  __device__ int column(int group, int channel) const {
    return channel < width ? group * width + channel : -1;
  }

  // Zeros for row -1 or column -1.
  template <class Into>
  __device__ Into load(int32_t row, int column) const {
    if (uint32_t(row) >= count || column < 0) return {};
    return *reinterpret_cast<const Into*>(data + int64_t{row} * pitch + column);
  }

  const S* data;
  uint32_t count;
  int pitch, width;
};

template <class S>
PADDLE_EXT_KERNEL pad_lines(const S* from, int channels, S* to, int width, int64_t size) {
  const int64_t item = cuda::item(), line = cuda::quotient(item, width), column = item - line * width;
  if (item < size) to[item] = column < channels ? from[line * channels + column] : S{};
}

// The caller's features if they allow packets, and else a padded copy.
template <class S>
struct PaddedRows {
  PaddedRows(const S* from, int64_t count, int groups, int channels, const cuda::Stream& stream)
      : view{from, uint32_t(count), int(groups * round_up(channels, 8)), int(round_up(channels, 8))},
        copy(cuda::allows_packets<8>(channels, from) ? 0 : count * view.pitch, stream) {
    if (!copy.data) return;
    const int64_t size = count * view.pitch;
    cuda::launch_items(pad_lines<S>, size, stream, from, channels, copy.data, view.width, size);
    view.data = copy.data;
  }

  Rows<S> view;
  const cuda::Array<S> copy;
};

// Each group's channels.
struct Channels {
  template <class S>
  explicit Channels(const Problem<S, GpuMap>& p)
      : groups(p.groups), in(p.in_channels / p.groups), out(p.out_channels / p.groups) {
    constexpr int64_t kMost = 1 << 24;
    require(greater(p.in_channels, p.out_channels) <= kMost, "on a GPU there may be at most ", kMost,
            " channels, got ", greater(p.in_channels, p.out_channels));
  }

  bool too_narrow_to_tile() const { return groups > 1 && lesser(in, out) < kNarrowestTiledGroup; }

  int groups, in, out;
};

// Warps are numbered in 32 bits.
template <class Kernel, class... Arguments>
void launch_warps(Kernel kernel, int64_t warps, const cuda::Stream& stream, const Arguments&... arguments) {
  require(warps <= kMaxItems, "the input needs ", warps, " warps, and a GPU takes ", kMaxItems);
  cuda::launch_items<kFewThreads>(kernel, warps * kWarp, stream, uint32_t(warps), arguments...);
}

__device__ inline uint32_t warp_number() { return blockIdx.x * (kFewThreads / kWarp) + threadIdx.x / kWarp; }

// In cuda_weight.cu.
template <class S>
void parameter_gradients(const Backward<S, GpuMap>& args, const cuda::Stream& stream);

}  // namespace paddle_ext::sparse_conv
