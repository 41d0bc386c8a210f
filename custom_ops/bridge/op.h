// Registering ops with Paddle. Their names, inputs and attributes are stored in users' exported models.
#pragma once

#include "bridge/tensor.h"
#include "core/isa.h"
#include "paddle/phi/api/ext/op_meta_info.h"

#ifdef PADDLE_EXT_CUDA
#include "core/cuda.h"
#endif

namespace paddle_ext {

using Names = std::vector<std::string>;
using Shapes = std::vector<Shape>;
using DTypes = std::vector<DType>;
using VectorShapes = std::vector<Shapes>;
using VectorDTypes = std::vector<DTypes>;
using Attributes = std::vector<paddle::any>;
using paddle::Grad;
using paddle::Optional;

// Rethrows the current exception as one that Paddle turns into Python's. Any other would abort the process.
[[noreturn]] void rethrow_for_paddle(const char* op);

template <const char* kName, auto kFunction>
void guarded(paddle::CustomOpKernelContext* context) {
  try {
    const StandardFloatingPoint standard;
    paddle::KernelFuncImpl<decltype(kFunction), kFunction>::Compute(context);
  } catch (...) {
    rethrow_for_paddle(kName);
  }
}

struct Op {
  const char* name;
  Names inputs, outputs, attributes;
  paddle::KernelFunc kernel;
  // Only for ops that captured graphs hold. A size that is not yet known is -1.
  paddle::InferShapeFunc shapes = nullptr;
  paddle::InferDtypeFunc dtypes = nullptr;
};

// It takes the op's attributes.
struct GradOp {
  Names inputs, outputs;
  paddle::KernelFunc kernel;
};

struct Registration {
  explicit Registration(const Op& op);
  // Also registers a second derivative that raises: without one, Paddle can silently take it for zero.
  Registration(const Op& op, const GradOp& grad);
};

// Which inputs need a gradient, one bit each. Paddle does not tell a backward op, so it is an attribute.
inline bool needs(int needs_grad, int input) { return needs_grad >> input & 1; }

// Captured graphs have no double attribute, so a real number travels as its bits in an int64.
inline double real(int64_t bits) { return bit_cast<double>(bits); }

// The position of `value` among `choices`.
template <class Enum>
Enum choose(const char* name, const std::string& value, std::initializer_list<const char*> choices) {
  int position = 0;
  for (const char* choice : choices) {
    if (value == choice) return Enum(position);
    ++position;
  }
  fail(Error::kValue, "unknown ", name, " '", value, "'");
}

template <class T>
T attribute(const Attributes& attributes, int position) {
  return paddle::any_cast<T>(attributes.at(position));
}

// For shape inference, which must not fail on a wrong rank: the kernel reports that.
inline int64_t size_at(const Shape& shape, int64_t axis) {
  return within(axis, shape.size()) ? shape[axis] : -1;
}

inline DTypes first_dtype(const DTypes& inputs, const VectorDTypes&, const Attributes&) {
  return {inputs[0]};
}

template <DType... kDTypes>
DTypes fixed_dtypes(const DTypes&, const VectorDTypes&, const Attributes&) {
  return {kDTypes...};
}

// Runs a kernel that also has a CUDA form.
template <class Args>
void run([[maybe_unused]] const Device& device, const Args& args) {
#ifdef PADDLE_EXT_CUDA
  if (!device.is_cpu()) return run_on_cuda(args, device.stream());
#endif
  run(args);
}

}  // namespace paddle_ext
