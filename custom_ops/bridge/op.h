// Registering ops with Paddle. Their names, inputs and attributes are stored in users' exported models.
#pragma once

#include "bridge/attributes.h"
#include "bridge/tensor.h"
#include "core/cpu/isa.h"
#include "paddle/phi/api/ext/op_meta_info.h"

namespace paddle_ext {

using Shapes = std::vector<Shape>;
using DTypes = std::vector<DType>;
using Context = paddle::CustomOpKernelContext;
using paddle::Grad;
using paddle::Optional;

// Rethrows the current exception as one that Paddle turns into Python's. Any other would abort the process.
[[noreturn]] void rethrow_for_paddle(const char* op);

void set_outputs(Context& context, const Tensors& outputs);

template <class Input>
Input input_at(const Context& context, size_t position) {
  const auto [begin, end] = context.InputRangeAt(position);
  if constexpr (std::is_same_v<Input, Tensors>) {
    Tensors tensors = context.InputsBetween(begin, end);
    for (Tensor& tensor : tensors) tensor = in_plain_layout(tensor);
    return tensors;
  } else if constexpr (std::is_same_v<Input, MaybeTensor>) {
    const MaybeTensor tensor = context.OptionalInputAt(begin);
    return tensor ? in_plain_layout(*tensor) : tensor;
  } else {
    return in_plain_layout(context.InputAt(begin));
  }
}

// Calls a binding, which takes the op's attributes and then its inputs, and returns its outputs.
template <class Binding>
struct Caller;
template <class Own, class... Inputs>
struct Caller<Tensors (*)(const Own&, const Inputs&...)> {
  using Attributes = Own;

  template <auto kBinding>
  static Tensors call(const Context& context) {
    return call<kBinding>(context, std::index_sequence_for<Inputs...>{});
  }

  template <auto kBinding, size_t... kPositions>
  static Tensors call(const Context& context, std::index_sequence<kPositions...>) {
    return kBinding(read_attributes<Attributes>(context.Attrs()), input_at<Inputs>(context, kPositions)...);
  }
};

struct Binding {
  paddle::KernelFunc function;
  Names attributes;
  Tensors (*direct)(const Context&) = nullptr;  // Runs the binding and returns its outputs.
};

// kName starts the binding's error messages.
template <const char* kName, auto kBinding>
Tensors call_guarded(const Context& context) {
  try {
    const StandardFloatingPoint standard;
    return Caller<decltype(kBinding)>::template call<kBinding>(context);
  } catch (...) {
    rethrow_for_paddle(kName);
  }
}

template <const char* kName, auto kBinding>
Binding binding() {
  return {[](Context* context) { set_outputs(*context, call_guarded<kName, kBinding>(*context)); },
          declare_attributes<typename Caller<decltype(kBinding)>::Attributes>(),
          call_guarded<kName, kBinding>};
}

// Adapts a function from the inputs' shapes to the outputs', or from their dtypes to the outputs'. It takes
// the op's attributes first, if their type is given. A size that is not yet known is -1.
template <auto kFunction, class Attributes = void, class Item>
std::vector<Item> infer(const std::vector<Item>& inputs, const std::vector<std::vector<Item>>&,
                        [[maybe_unused]] const std::vector<paddle::any>& stored) {
  if constexpr (std::is_void_v<Attributes>) {
    return kFunction(inputs);
  } else {
    return kFunction(read_attributes<Attributes>(stored), inputs);
  }
}

struct Op {
  const char* name;
  Names inputs, outputs;
  Binding binding;
  // Only for ops that captured graphs hold.
  paddle::InferShapeFunc shapes = nullptr;
  paddle::InferDtypeFunc dtypes = nullptr;
};

// It takes the op's attributes.
struct GradOp {
  Names inputs, outputs;
  Binding binding;
};

struct Registration {
  explicit Registration(const Op& op);
  // Also registers a second derivative that raises: without one, Paddle can silently take it for zero.
  Registration(const Op& op, const GradOp& grad);
};

// For shape inference, which must not fail on a wrong rank: the kernel reports that.
inline int64_t size_at(const Shape& shape, int64_t axis) {
  return within(axis, shape.size()) ? shape[axis] : -1;
}

inline DTypes first_dtype(const DTypes& inputs) { return {inputs[0]}; }

template <DType... kDTypes>
DTypes fixed_dtypes(const DTypes&) {
  return {kDTypes...};
}

// The device must be a GPU, which it never is in a build without CUDA.
template <class Args>
void run_on_gpu([[maybe_unused]] const Device& device, [[maybe_unused]] const Args& args) {
#ifdef PADDLE_EXT_CUDA
  run_on_cuda(args, device.stream());
#endif
}

template <class Args>
void run(const Device& device, const Args& args) {
  if (device.is_cpu()) return run(args);
  run_on_gpu(device, args);
}

}  // namespace paddle_ext
