// The default stream, for the programs that run kernels without Paddle.
#pragma once

#include <map>

#include "core/cuda/runtime.h"

namespace paddle_ext::testing {

// Fresh scratch every time, so that the emulator and compute-sanitizer know what has been written.
inline const cuda::Stream kStream{nullptr, cuda::allocate_from_driver};

// Recycles scratch, as Paddle's allocator does, and so costs no time.
inline cuda::Stream recycling_stream() {
  const auto idle = std::make_shared<std::multimap<size_t, std::shared_ptr<void>>>();
  return {nullptr, [idle](size_t bytes) {
            const auto found = idle->find(bytes);
            const auto block =
                found == idle->end() ? cuda::allocate_from_driver(bytes) : idle->extract(found).mapped();
            return std::shared_ptr<void>(block.get(), [=](void*) { idle->emplace(bytes, block); });
          }};
}

}  // namespace paddle_ext::testing
