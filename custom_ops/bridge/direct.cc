#include "bridge/direct.h"

#include <string_view>
#include <unordered_map>

#include "paddle/phi/core/dense_tensor.h"

// What this file uses of Python's stable ABI, so that building needs no Python headers and the library fits
// every version.
extern "C" {
using PyObject = struct _object;
struct PyThreadState;
struct PyMethodDef {
  const char* name;
  PyObject* (*function)(PyObject* self, PyObject* const* arguments, ssize_t count);
  int flags;
  const char* doc;
};
extern PyObject _Py_NoneStruct;
PyObject* PyCFunction_NewEx(PyMethodDef*, PyObject* self, PyObject* module);
PyObject* PyDict_GetItem(PyObject*, PyObject* key);
PyObject* PyErr_Occurred();
void PyEval_RestoreThread(PyThreadState*);
PyThreadState* PyEval_SaveThread();
PyObject* PyList_GetItem(PyObject*, ssize_t);
ssize_t PyList_Size(PyObject*);
long long PyLong_AsLongLong(PyObject*);
PyObject* PyObject_GetAttr(PyObject*, PyObject* name);
int PyObject_IsTrue(PyObject*);
PyObject* PyTuple_GetItem(PyObject*, ssize_t);
ssize_t PyTuple_Size(PyObject*);
const char* PyUnicode_AsUTF8AndSize(PyObject*, ssize_t* size);
PyObject* PyUnicode_InternFromString(const char*);
void PyErr_Clear();
void Py_DecRef(PyObject*);
void Py_IncRef(PyObject*);
}

// Weak, so that a Paddle without one of them only loses the short cut.
namespace paddle::pybind {
[[gnu::weak]] bool PyCheckTensor(PyObject*);
[[gnu::weak]] Tensor& CastPyArg2Tensor(PyObject*, ssize_t position);
[[gnu::weak]] PyObject* ToPyObject(const std::vector<Tensor>&, bool none_if_uninitialised);
[[gnu::weak]] void ThrowExceptionToPython(std::exception_ptr);
}  // namespace paddle::pybind

namespace paddle_ext {
namespace {

namespace pybind = paddle::pybind;

PyObject* none() {
  Py_IncRef(&_Py_NoneStruct);
  return &_Py_NoneStruct;
}

std::string_view text_of(PyObject* text) {
  ssize_t size = 0;
  const char* bytes = PyUnicode_AsUTF8AndSize(text, &size);
  return {bytes, bytes ? size_t(size) : 0};
}

using Converter = paddle::any (*)(PyObject*);

Converter converter_for(const std::string& type) {
  if (type == "bool") return [](PyObject* value) { return paddle::any(PyObject_IsTrue(value) > 0); };
  if (type == "int") return [](PyObject* value) { return paddle::any(int(PyLong_AsLongLong(value))); };
  if (type == "int64_t")
    return [](PyObject* value) { return paddle::any(int64_t(PyLong_AsLongLong(value))); };
  if (type == "std::string") return [](PyObject* value) { return paddle::any(std::string(text_of(value))); };
  return [](PyObject* list) {
    Shape numbers(greater(0, PyList_Size(list)));
    for (size_t i = 0; i < numbers.size(); ++i) numbers[i] = PyLong_AsLongLong(PyList_GetItem(list, i));
    return paddle::any(std::move(numbers));
  };
}

struct Callee {
  struct Attribute {
    std::string name;
    Converter convert;
    PyObject* key = nullptr;  // Made on first use: the library may be loaded without Python's lock.
  };

  Tensors (*function)(const Context&);
  Names inputs;
  std::vector<Attribute> attributes;
  bool differentiable;
};

std::unordered_map<std::string_view, Callee>& callees() {
  static std::unordered_map<std::string_view, Callee> all;
  return all;
}

struct Conditions {
  bool records;    // Autograd is recording, and the op has a gradient.
  bool tentative;  // Python has checked nothing. Only tensors on the CPU will do, and an error is not raised.
};

// Null unless a kernel can read it as it is, and autograd can ignore it.
const Tensor* plain_tensor(PyObject* object, Conditions conditions) {
  static PyObject* const kStopGradient = PyUnicode_InternFromString("stop_gradient");
  if (!pybind::PyCheckTensor(object)) return nullptr;
  const Tensor& tensor = pybind::CastPyArg2Tensor(object, 0);
  if (!tensor.is_dense_tensor()) return nullptr;
  const auto& dense = *static_cast<const phi::DenseTensor*>(tensor.impl().get());
  if (!dense.meta().is_contiguous()) return nullptr;
  if (conditions.tentative && !(dense.numel() > 0 && dense.initialized() && tensor.is_cpu())) return nullptr;
  if (!conditions.records) return &tensor;
  PyObject* stops = PyObject_GetAttr(object, kStopGradient);
  const bool ignored = stops && PyObject_IsTrue(stops) > 0;
  Py_DecRef(stops);
  return ignored ? &tensor : nullptr;
}

// Without its name, which each copy would allocate, and its place in autograd, which an output that is also
// an input must not share.
Tensor bare(const Tensor& tensor) { return Tensor(tensor.impl()); }

bool add_input(Context& context, const std::string& name, PyObject* given, Conditions conditions) {
  if (given == &_Py_NoneStruct) {
    context.EmplaceBackInput(Tensor());
    return name.find("@OPTIONAL") != name.npos;
  }
  if (name.find("@VECTOR") == name.npos) {
    const Tensor* tensor = plain_tensor(given, conditions);
    if (tensor) context.EmplaceBackInput(bare(*tensor));
    return tensor;
  }
  Tensors tensors;
  for (ssize_t i = 0; i < PyList_Size(given); ++i) {
    const Tensor* tensor = plain_tensor(PyList_GetItem(given, i), conditions);
    if (!tensor) return false;
    tensors.push_back(bare(*tensor));
  }
  context.EmplaceBackInputs(tensors);
  return !tensors.empty();
}

bool fill(Context& context, Callee& callee, PyObject* inputs, PyObject* attributes, Conditions conditions) {
  if (PyTuple_Size(inputs) != ssize_t(callee.inputs.size())) return false;
  context.AllMutableInput()->reserve(callee.inputs.size());
  for (size_t i = 0; i < callee.inputs.size(); ++i) {
    if (!add_input(context, callee.inputs[i], PyTuple_GetItem(inputs, i), conditions)) return false;
  }
  for (Callee::Attribute& attribute : callee.attributes) {
    if (!attribute.key) attribute.key = PyUnicode_InternFromString(attribute.name.c_str());
    PyObject* value = PyDict_GetItem(attributes, attribute.key);
    if (!value) return false;
    context.EmplaceBackAttr(attribute.convert(value));
  }
  return !PyErr_Occurred();
}

struct WithoutPythonsLock {
  ~WithoutPythonsLock() { PyEval_RestoreThread(state); }
  PyThreadState* const state = PyEval_SaveThread();
};

// Takes the op's name, a tuple of inputs, a dict of attributes, and whether gradients are being recorded and
// the call is tentative. Returns the outputs, or None to leave the call to the usual way.
PyObject* call(PyObject*, PyObject* const* arguments, ssize_t count) {
  const auto found = count == 5 ? callees().find(text_of(arguments[0])) : callees().end();
  if (found == callees().end()) return none();
  const Conditions conditions{found->second.differentiable && PyObject_IsTrue(arguments[3]) > 0,
                              PyObject_IsTrue(arguments[4]) > 0};
  try {
    Context context;
    if (!fill(context, found->second, arguments[1], arguments[2], conditions)) {
      PyErr_Clear();
      return none();
    }
    Tensors outputs;
    {
      const WithoutPythonsLock unlocked;
      outputs = found->second.function(context);
    }
    return pybind::ToPyObject(outputs, false);
  } catch (...) {
    if (conditions.tentative) return none();
    pybind::ThrowExceptionToPython(std::current_exception());
    return nullptr;
  }
}

}  // namespace

void allow_direct_calls(const Op& op, bool differentiable) {
  Callee& callee = callees()[op.name] = {op.binding.direct, op.inputs, {}, differentiable};
  for (const std::string& declared : op.binding.attributes) {
    const size_t colon = declared.find(": ");
    callee.attributes.push_back({declared.substr(0, colon), converter_for(declared.substr(colon + 2))});
  }
}

}  // namespace paddle_ext

// The Python function, or None with a Paddle that it is not known to fit.
extern "C" PyObject* paddle_ext_direct_caller() {
  using namespace paddle::pybind;
  constexpr int kFastCall = 0x80;
  static PyMethodDef method{"call", paddle_ext::call, kFastCall, nullptr};
  const bool found = PyCheckTensor && CastPyArg2Tensor && ToPyObject && ThrowExceptionToPython;
  return PADDLE_EXT_PADDLE_VERSION >= 303 && found ? PyCFunction_NewEx(&method, nullptr, nullptr)
                                                   : paddle_ext::none();
}
