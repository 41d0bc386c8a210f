// Batch normalisation of a [rows, channels] matrix: out = (x - mean) / sqrt(variance + epsilon) * weight +
// bias. The matrices are stored as S, and the parameters in its wide type.
#pragma once

#include "core/types.h"

namespace paddle_ext::batch_norm {

template <class S>
struct Matrix {
  const S* x;
  int64_t rows, channels;
};

// Each channel's mean and biased variance. There must be at least one row.
template <class S>
struct Moments {
  Matrix<S> matrix;
  double* mean;
  double* variance;
};

template <class S>
struct Problem {
  Matrix<S> matrix;
  const double* mean;
  const double* variance;
  double epsilon;
  const Wide<S>* weight;  // Null means ones.
};

template <class S>
struct Forward {
  Problem<S> problem;
  const Wide<S>* bias;  // Null means zeros.
  S* out;
};

// A null gradient is not computed.
template <class S>
struct Backward {
  Problem<S> problem;
  bool batch_statistics;  // The mean and variance are those of x, and so depend on it.
  const S* out_grad;
  S* x_grad;
  Wide<S>* weight_grad;
  Wide<S>* bias_grad;
};

}  // namespace paddle_ext::batch_norm
