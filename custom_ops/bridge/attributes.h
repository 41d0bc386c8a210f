// An op's attributes are a struct that names its members, in their stored order:
//
//   template <class Visit>
//   void each(Visit visit) { visit("act", act); ... }
//
// That one list declares them to Paddle and reads them back. Python passes them by the same names.
#pragma once

#include <string>
#include <vector>

#include "core/error.h"
#include "core/types.h"
#include "paddle/utils/any.h"

namespace paddle_ext {

using Names = std::vector<std::string>;

struct NoAttributes {
  template <class Visit>
  void each(Visit) {}
};

// Which inputs need a gradient, one bit each. Paddle does not tell a backward op, so it is an attribute. In
// a graph, which may yet be asked for any gradient, the bits are those of the inputs that were given.
struct NeedsGrad {
  int bits;
  bool operator[](int input) const { return bits >> input & 1; }
};

// How Paddle holds a member of each type. Captured graphs have no double attribute, so a real number travels
// as its bits in an int64.
inline const char* stored_type(bool) { return "bool"; }
inline const char* stored_type(int) { return "int"; }
inline const char* stored_type(NeedsGrad) { return "int"; }
inline const char* stored_type(int64_t) { return "int64_t"; }
inline const char* stored_type(double) { return "int64_t"; }
inline const char* stored_type(const std::string&) { return "std::string"; }
inline const char* stored_type(const std::vector<int64_t>&) { return "std::vector<int64_t>"; }
inline const char* stored_type(const std::vector<double>&) { return "std::vector<int64_t>"; }

template <class T>
void read(const paddle::any& stored, T& member) {
  member = paddle::any_cast<T>(stored);
}
inline void read(const paddle::any& stored, NeedsGrad& member) { read(stored, member.bits); }
inline void read(const paddle::any& stored, double& member) {
  member = bit_cast<double>(paddle::any_cast<int64_t>(stored));
}
inline void read(const paddle::any& stored, std::vector<double>& member) {
  for (int64_t bits : paddle::any_cast<std::vector<int64_t>>(stored))
    member.push_back(bit_cast<double>(bits));
}

template <class Attributes>
Names declare_attributes() {
  Names declared;
  Attributes{}.each([&](const std::string& name, const auto& member) {
    declared.push_back(name + ": " + stored_type(member));
  });
  return declared;
}

template <class Attributes>
Attributes read_attributes(const std::vector<paddle::any>& stored) {
  Attributes attributes{};
  size_t position = 0;
  attributes.each([&](const char*, auto& member) { read(stored.at(position++), member); });
  return attributes;
}

// The enumerator at the position of `value` among `choices`.
template <class Enum>
Enum choose(const char* name, const std::string& value, std::initializer_list<const char*> choices) {
  int position = 0;
  for (const char* choice : choices) {
    if (value == choice) return Enum(position);
    ++position;
  }
  fail(Error::kValue, "unknown ", name, " '", value, "'");
}

}  // namespace paddle_ext
