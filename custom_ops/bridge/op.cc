#include "bridge/op.h"

#include "bridge/direct.h"
#include "paddle/phi/core/enforce.h"

namespace paddle_ext {
namespace {

using Code = common::ErrorCode;
#if PADDLE_EXT_PADDLE_VERSION < 300
using PaddleError = phi::enforce::EnforceNotMet;
constexpr Code kTypeError = Code::INVALID_ARGUMENT;
#else
using PaddleError = common::enforce::EnforceNotMet;
constexpr Code kTypeError = Code::INVALID_TYPE;
#endif

[[noreturn]] void raise(Code code, const std::string& message) {
  throw PaddleError(common::ErrorSummary(code, message), __FILE__, __LINE__);
}

void refuse_second_derivative(Context*) {
  raise(Code::UNIMPLEMENTED, "paddle_ext's kernels have no second derivative");
}

// Each declared op, as a member of a JSON object. Paddle's own list cannot be walked: the size of its items
// depends on how Paddle was built.
std::string& schemas() {
  static std::string members;
  return members;
}

std::string json_list(const Names& items) {
  std::string text;
  for (const std::string& item : items) text += (text.empty() ? "\"" : ", \"") + item + "\"";
  return "[" + text + "]";
}

paddle::OpMetaInfoBuilder declare(const char* name, int order, Names inputs, Names outputs, Binding binding) {
  constexpr const char* kSuffixes[] = {"", "_grad", "_grad_grad"};
  schemas() += std::string(schemas().empty() ? "" : ", ") + "\"paddle_ext_" + name + kSuffixes[order] +
               "\": {\"inputs\": " + json_list(inputs) + ", \"outputs\": " + json_list(outputs) +
               ", \"attributes\": " + json_list(binding.attributes) + "}";
  paddle::OpMetaInfoBuilder builder(std::string("paddle_ext_") + name, order);
  builder.Inputs(std::move(inputs)).Outputs(std::move(outputs)).Attrs(std::move(binding.attributes));
  return builder.SetKernelFn(binding.function);
}

}  // namespace

void rethrow_for_paddle(const char* op) {
  const std::string prefix = std::string(op) + ": ";
  try {
    throw;
  } catch (const Error& error) {
    constexpr Code kCodes[] = {Code::INVALID_ARGUMENT, kTypeError, Code::OUT_OF_RANGE};
    raise(kCodes[error.kind], prefix + error.message);
  } catch (const PaddleError&) {
    throw;
  } catch (const std::bad_alloc&) {
    raise(Code::RESOURCE_EXHAUSTED, prefix + "out of memory");
  } catch (const std::exception& error) {
    raise(Code::EXTERNAL, prefix + error.what());
  }
}

void set_outputs(Context& context, const Tensors& outputs) {
  const std::vector<Tensor*>& targets = *context.AllMutablePlainOutput();
  for (size_t i = 0; i < targets.size(); ++i) paddle::AssignTensorImpl(outputs.at(i), targets[i]);
}

Registration::Registration(const Op& op) {
  auto builder = declare(op.name, 0, op.inputs, op.outputs, op.binding);
  if (op.shapes) builder.SetInferShapeFn(op.shapes).SetInferDtypeFn(op.dtypes);
  allow_direct_calls(op, false);
}

Registration::Registration(const Op& op, const GradOp& grad) : Registration(op) {
  allow_direct_calls(op, true);
  declare(op.name, 1, grad.inputs, grad.outputs, grad.binding);
  Names inputs, outputs;
  for (const std::string& output : grad.outputs) inputs.push_back(Grad(output));
  for (const std::string& input : grad.inputs) outputs.push_back(Grad(input));
  declare(op.name, 2, inputs, outputs, {refuse_second_derivative, {}});
}

}  // namespace paddle_ext

// Python passes attributes by the names that it reads here.
extern "C" const char* paddle_ext_schemas() {
  static const std::string json = "{" + paddle_ext::schemas() + "}";
  return json.c_str();
}
