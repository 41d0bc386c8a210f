// The matrix products of linear_distillation_loss, on the CPU.
#pragma once

#include "core/types.h"

namespace paddle_ext::kl_div {

// A dense matrix, which is stored row after row or, if `transposed`, column after column.
template <class S>
struct Matrix {
  const S* data;
  int64_t rows, columns;
  bool transposed;

  int64_t pitch() const { return transposed ? rows : columns; }
  const S* at(int64_t row, int64_t column) const {
    return data + (transposed ? column * rows + row : row * columns + column);
  }
};

// out = softcap tanh((a b + bias) / softcap), or with `accumulates` out += a b.
template <class S>
struct Product {
  Matrix<Wide<S>> a;
  Matrix<S> b;
  const Wide<S>* bias;  // Null for none.
  double softcap;       // 0 for none.
  bool accumulates;
  Wide<S>* out;
};

}  // namespace paddle_ext::kl_div
