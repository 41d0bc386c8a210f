// Activations and their derivatives, for every processor. core/math.h explains V and Math.
#pragma once

#include "core/math.h"

namespace paddle_ext {

enum class Activation { kNone, kRelu, kTanh, kSigmoid, kSilu };

template <class Math, class V>
PADDLE_EXT_FORMULA V sigmoid(V z) {
  return 1 / (1 + Math::exp(-z));
}

// NaN stays NaN.
template <class Math, class V>
PADDLE_EXT_FORMULA V activate(Activation activation, V z) {
  if (activation == Activation::kNone) return z;
  if (activation == Activation::kRelu) return z < 0 ? V{} : z;
  if (activation == Activation::kTanh) return Math::tanh(z);
  const V s = sigmoid<Math>(z);
  return activation == Activation::kSigmoid ? s : z * s;
}

// The gradient of z, given that of activate(z).
template <class Math, class V>
PADDLE_EXT_FORMULA V through_activation(Activation activation, V z, V grad) {
  if (activation == Activation::kNone) return grad;
  if (activation == Activation::kRelu) return z > 0 ? grad : V{};
  if (activation == Activation::kTanh) {
    const V t = Math::tanh(z);
    return grad * (1 - t * t);
  }
  const V s = sigmoid<Math>(z);
  return grad * s * (activation == Activation::kSigmoid ? 1 - s : 1 + z * (1 - s));
}

}  // namespace paddle_ext
