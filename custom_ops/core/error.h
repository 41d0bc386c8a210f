// Refusals. The bridge turns each kind into the Python exception of the same name.
#pragma once

#include <cstdint>
#include <string>
#include <type_traits>
#include <vector>

namespace paddle_ext {

struct Error {
  enum Kind { kValue, kType, kIndex } kind;
  std::string message;
};

template <class Part>
std::string describe(const Part& part) {
  if constexpr (std::is_arithmetic_v<Part>) {
    return std::to_string(part);
  } else if constexpr (std::is_same_v<Part, std::vector<int64_t>>) {
    std::string text;
    for (int64_t size : part) text += (text.empty() ? "" : ", ") + std::to_string(size);
    return "[" + text + "]";
  } else {
    return part;
  }
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Error::Kind kind, Parts... parts) {
  Error error{kind, {}};
  ((error.message += describe(parts)), ...);
  throw error;
}

template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) fail(Error::kValue, parts...);
}

}  // namespace paddle_ext
