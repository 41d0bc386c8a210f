// Batch normalisation of a [rows, channels] matrix: out = (x - mean) / sqrt(variance + epsilon) * weight +
// bias.
#pragma once

#include "core/types.h"

namespace paddle_ext::batch_norm {

template <class T>
struct Matrix {
  const T* x;
  int64_t rows, channels;
};

// Each channel's mean and biased variance. There must be at least one row.
template <class T>
struct Moments {
  Matrix<T> matrix;
  double* mean;
  double* variance;
};

template <class T>
struct Problem {
  Matrix<T> matrix;
  const double* mean;
  const double* variance;
  double epsilon;
  const T* weight;  // Null means ones.
};

template <class T>
struct Forward {
  Problem<T> problem;
  const T* bias;  // Null means zeros.
  T* out;
};

// A null gradient is not computed.
template <class T>
struct Backward {
  Problem<T> problem;
  bool batch_statistics;  // The mean and variance are those of x, and so depend on it.
  const T* out_grad;
  T* x_grad;
  T* weight_grad;
  T* bias_grad;
};

}  // namespace paddle_ext::batch_norm
