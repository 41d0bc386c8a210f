// Sparse convolution over a neighbour map: out[target] = bias + the sum over its pairs of x[source] @
// weight[tap]. An output starts at the bias and adds taps, then input channels, in ascending order, whatever
// else is in the batch.
#pragma once

#include "sparse_conv/gpu_map.h"

namespace paddle_ext::sparse_conv {

enum class Kind {
  kRegular,      // The map's sources are the input's rows.
  kSubmanifold,  // As kRegular, and the map is its own reverse with the taps mirrored.
  kTransposed,   // The map's targets are the input's rows.
};

// M is Map on the CPU, and GpuMap on a GPU.
template <class S, class M = Map>
struct Problem {
  M map;
  Kind kind;
  int64_t in_channels, out_channels, groups;
  const S* x;
  const S* weight;  // [taps, in_channels / groups, out_channels]

  int64_t in_rows() const { return kind == Kind::kTransposed ? map.targets : map.sources; }
  int64_t out_rows() const { return kind == Kind::kTransposed ? map.sources : map.targets; }
};

// What is done to each output after it is rounded: (out - centre) * slope + shift, and then perhaps ReLU.
template <class T>
struct Epilogue {
  const T* lines = nullptr;  // [3, out_channels]: the centres, slopes and shifts. Null for no epilogue.
  bool rectifies = false;
};

template <class S, class M = Map>
struct Forward {
  Problem<S, M> problem;
  const S* bias;  // Null means zeros.
  S* out;
  Epilogue<Wide<S>> epilogue = {};
};

// A null gradient is not computed.
template <class S, class M = Map>
struct Backward {
  Problem<S, M> problem;
  const S* out_grad;
  S* x_grad;
  S* weight_grad;
  S* bias_grad;
};

template <class S>
using GpuForward = Forward<S, GpuMap>;
template <class S>
using GpuBackward = Backward<S, GpuMap>;

}  // namespace paddle_ext::sparse_conv
