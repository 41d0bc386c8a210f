// Eager calls that need no gradient go from Python straight to the binding. Paddle's own entry copies the
// description of every registered op on each call, which takes longer than a small kernel does.
#pragma once

#include "bridge/op.h"

namespace paddle_ext {

void allow_direct_calls(const Op& op, bool differentiable);

}  // namespace paddle_ext
