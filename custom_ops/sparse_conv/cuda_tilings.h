// Every tile shape of the convolution's CUDA kernels, by kind of product and by width (16, 32, 64 and 128
// channels). A forward tiling changes only speed. A gradient's also sets the order of its sums.
#pragma once

#include "core/types.h"

namespace paddle_ext::sparse_conv {

enum ProductKind {
  kTensorHalfPrecision,
  kTensorFloats,
  kFmaFloats,
  kFmaDoubles,
  kFmaHalfPrecision,
  kProductKinds
};
constexpr int kWidthClasses = 4;

struct ForwardTiling {
  int rows, columns;  // One warp's tile, of at most 32 rows.
  int blocks;         // A multiprocessor must hold this many, which caps a thread's registers.
  bool prefetch;
};
constexpr ForwardTiling kForwardTilings[kProductKinds][kWidthClasses] = {
    {{32, 16, 6, true}, {32, 32, 3, true}, {32, 64, 1, true}, {32, 128, 1, true}},
    {{32, 16, 1, false}, {32, 32, 4, false}, {16, 64, 4, false}, {32, 64, 3, false}},
    {{32, 16, 1, true}, {32, 32, 1, false}, {32, 32, 4, false}, {32, 64, 3, false}},
    {{32, 16, 1, false}, {32, 32, 1, false}, {32, 32, 1, false}, {32, 32, 1, false}},
    {{32, 16, 1, false}, {32, 32, 1, false}, {32, 32, 1, false}, {32, 32, 1, false}},
};

struct GradientTiling {
  int in, out;  // The channels of one warp.
  int blocks, all_warps;
};
constexpr GradientTiling kGradientTilings[kProductKinds][kWidthClasses] = {
    {{16, 16, 8, 4096}, {32, 32, 1, 2048}, {64, 64, 1, 1024}, {64, 64, 1, 1024}},
    {{16, 16, 1, 2048}, {32, 32, 1, 1024}, {64, 64, 1, 1024}, {64, 64, 1, 2048}},
    {{16, 16, 8, 2048}, {32, 32, 1, 2048}, {64, 64, 1, 1024}, {64, 64, 1, 2048}},
    {{16, 16, 1, 4096}, {32, 32, 1, 4096}, {32, 32, 1, 4096}, {32, 32, 1, 4096}},
    {{16, 16, 1, 4096}, {32, 32, 1, 2048}, {32, 32, 1, 2048}, {32, 32, 1, 2048}},
};

// Groups with fewer channels than this, on either side, would leave a tile nearly empty. Each of their
// outputs gets a thread instead.
constexpr int kNarrowestTiledGroup = 8, kNarrowGradientWarps = 8192;

// The widest class that pads `channels` no more than 32 would.
inline int width_class(int channels) {
  const int units = ceil_div(channels, 32);
  if (channels <= 16) return 0;
  return units % 2 ? 1 : units % 4 ? 2 : 3;
}

// Calls body(std::integral_constant<int, width_class(channels)>).
template <int kClass = 0, class Body>
void with_width_class(int channels, const Body& body) {
  if (width_class(channels) == kClass) return body(std::integral_constant<int, kClass>{});
  if constexpr (kClass + 1 < kWidthClasses) with_width_class<kClass + 1>(channels, body);
}

}  // namespace paddle_ext::sparse_conv
