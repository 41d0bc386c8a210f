#pragma once

#include <cstdint>

namespace paddle_ext {

// Prints the largest error of the vector exp and log, in units in the last place, over every `step`-th float
// and four million doubles spread over their whole range.
struct MeasureError {
  uint64_t step;
};

}  // namespace paddle_ext
