// What a fused update does to one element, for every processor.
//
// Rounding is stochastic, without which an update smaller than half a step of a half type would be lost. The
// noise is a hash of where and when the update happens, so that runs repeat and resume to the bit.
#pragma once

#include "core/math.h"

namespace paddle_ext::embedding_bag {

// The gradient, plus that of l1 |w| + l2 w^2 / 2.
template <class Math, class V>
PADDLE_EXT_FORMULA V regularised(V grad, V weight, Lane<V> l1, Lane<V> l2) {
  const V pull = weight > 0 ? Math::splat(l1) : weight < 0 ? Math::splat(-l1) : V{};
  return Math::fma(Math::splat(l2), weight, grad + pull);
}

// Multiplying carries low bits upwards, and shifting carries high bits back down.
PADDLE_EXT_FORMULA uint32_t mix(uint32_t hash, uint32_t value) {
  hash = (hash ^ value) * 0x2c1b3c6du;
  hash = (hash ^ hash >> 15) * 0x297a2d39u;
  return hash ^ hash >> 15;
}

PADDLE_EXT_FORMULA uint32_t row_hash(int64_t step, int64_t table, int64_t row) {
  return mix(mix(mix(1, step), table), row);
}

// One of the two values of S round x, chosen so that its expectation is x.
template <class S>
PADDLE_EXT_FORMULA S narrow_stochastically(float x, uint32_t hash) {
  constexpr bool kFloat16 = std::is_same_v<S, Float16>;
  constexpr float kPrecision = kFloat16 ? 0x1p-10f : 0x1p-7f, kLeastNormal = kFloat16 ? 0x1p-14f : 0x1p-126f;
  const float power = bit_cast<float>(bit_cast<uint32_t>(x) & 0x7f800000u);
  if (power == kInfinity<float>) return narrow<S>(x);
  const float spacing = (power > kLeastNormal ? power : kLeastNormal) * kPrecision;
  const float steps = x / spacing, below = __builtin_floorf(steps);
  const bool up = steps - below > (hash >> 8) * 0x1p-24f;
  return narrow<S>((below + up) * spacing);
}

}  // namespace paddle_ext::embedding_bag
