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
  double* mean;
  double* variance;
  double epsilon;
  const Wide<S>* weight;  // Null means ones.
};

// A running statistic, in float or double, and where its next value goes. Null if there is none.
struct Running {
  const void* values;
  void* next;
  bool is_double;
};

template <class S>
struct Forward {
  Problem<S> problem;
  const Wide<S>* bias;  // Null means zeros.
  S* out;
  // If the problem's mean and variance were `measured`, the running ones move towards them. Otherwise those
  // are first filled from the running ones.
  Running running_mean = {}, running_variance = {};
  double momentum = 1;
  bool measured = false;
};

// In place of Forward, for a caller that goes over the rows itself. It writes each channel's centre, slope
// and shift as [3, channels], and the statistics.
template <class T>
struct ForwardLines {
  Forward<T> forward;
  T* lines;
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

  bool needs_sums() const { return weight_grad || bias_grad || batch_statistics; }
};

}  // namespace paddle_ext::batch_norm
