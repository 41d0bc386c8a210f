// A sparse tensor's indices, as the kernels take them.
#pragma once

#include "bridge/tensor.h"
#include "core/sites.h"

namespace paddle_ext {

inline Sites sites_of(const Device& device, const Tensor& indices, int64_t axes) {
  Sites sites{nullptr, indices.dtype() == DType::INT64, shape_like(indices, "indices", {axes, kAny})[1]};
  require(sites.count <= kMaxItems, "there may be at most ", kMaxItems, " sites, got ", sites.count);
  dispatch<int32_t, int64_t>(
      indices, "indices", [&](auto type) { sites.data = device.data<decltype(type)>(indices, "indices"); });
  return sites;
}

// Appends an output with the axes and dtype of `like`.
inline Sites output_sites(const Device& device, Tensors& outputs, const Tensor& like, int64_t count) {
  const int64_t axes = like.shape()[0];
  return sites_of(device, outputs.emplace_back(device.empty({axes, count}, like.dtype())), axes);
}

}  // namespace paddle_ext
