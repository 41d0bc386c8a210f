// What RowConv's bindings share.
#pragma once

#include "bridge/op.h"
#include "row_conv/row_conv.h"

namespace paddle_ext::row_conv {

inline constexpr char kName[] = "row_conv";

inline Activation activation_named(const std::string& act) {
  return choose<Activation>("act", act, {"none", "relu", "tanh", "sigmoid", "silu"});
}

}  // namespace paddle_ext::row_conv
