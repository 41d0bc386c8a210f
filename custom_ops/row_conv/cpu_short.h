#pragma once

#include "row_conv/row_conv.h"

namespace paddle_ext::PADDLE_EXT_TARGET {

template <class S>
void forward_without_windows(const row_conv::Forward<S>& args);

}  // namespace paddle_ext::PADDLE_EXT_TARGET
