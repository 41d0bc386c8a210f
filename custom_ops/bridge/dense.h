// The only way in which the bindings may construct a phi::DenseTensor.
#pragma once

#include "paddle/phi/core/dense_tensor.h"

namespace paddle_ext {

// A DenseTensor can be larger than its header says. Paddle 2.6 ends it with 16 bytes for oneDNN, behind a
// macro that extensions cannot set, and its constructor writes them.
template <class... Arguments>
std::shared_ptr<phi::DenseTensor> make_dense(const Arguments&... arguments) {
  struct WithRoom {
    explicit WithRoom(const Arguments&... given) : tensor(given...) {}
    phi::DenseTensor tensor;
    char room[64];
  };
  const auto owner = std::make_shared<WithRoom>(arguments...);
  return {owner, &owner->tensor};
}

}  // namespace paddle_ext
