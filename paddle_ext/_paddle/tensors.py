"""Telling Paddle's kinds of tensor apart, and making those that its public API cannot."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.base import core
from paddle.base.data_feeder import convert_dtype
from paddle.base.framework import EagerParamBase, _current_expected_place, _dygraph_place_guard, _get_paddle_place

_GRAPH_VALUES = (paddle.static.Variable, getattr(paddle.pir, "Value", paddle.static.Variable))
_EagerTensor = core.eager.Tensor
_TENSORS = (Tensor, *_GRAPH_VALUES)
_dtype_names: dict[tuple[type, int], str] = {}
# Recent Paddles give every tensor one of these objects, whose number is slow to read.
_SHARED_DTYPES = {
    id(getattr(paddle, name)): name
    for name in ("float16", "bfloat16", "float32", "float64", "int32", "int64", "uint8", "bool")
}


def is_eager(value: object) -> bool:
    return isinstance(value, _EagerTensor)


def is_tensor(value: object) -> bool:
    return isinstance(value, _TENSORS)


def is_coo(value: Any) -> bool:
    if isinstance(value, _EagerTensor):
        return bool(value.is_sparse_coo())
    return hasattr(value, "is_sparse_coo_tensor_type") and value.is_sparse_coo_tensor_type()


def is_csr(value: Any) -> bool:
    if is_eager(value):
        return bool(value.is_sparse_csr())
    return hasattr(value, "is_sparse_csr_tensor_type") and value.is_sparse_csr_tensor_type()


def is_dense(value: Any) -> bool:
    return is_tensor(value) and not (is_coo(value) or is_csr(value))


def is_initialized(value: Tensor) -> bool:
    """Whether an eager tensor has memory. A parameter under `LazyGuard` has none yet."""
    return bool(value._is_initialized())


def dtype_of(value: Tensor) -> str:
    dtype = value.dtype
    if name := _SHARED_DTYPES.get(id(dtype)):
        return name
    key = (type(dtype), int(dtype))
    if key not in _dtype_names:
        _dtype_names[key] = convert_dtype(dtype).replace("uint16", "bfloat16")
    return _dtype_names[key]


def wide_dtype(value: Tensor) -> str:
    """What a tensor's arithmetic is done in."""
    return "float64" if dtype_of(value) == "float64" else "float32"


def as_dtype(value: Tensor, dtype: str) -> Tensor:
    return value if dtype_of(value) == dtype else value.astype(dtype)


def device_of(value: Tensor) -> str:
    """A name such as "cpu" or "gpu:1". The current device stands in for a graph's values, and for pinned memory."""
    if not is_eager(value):
        return str(paddle.get_device())
    place = value.place
    if value.is_dist():
        return "other"
    if place.is_cpu_place():
        return "cpu"
    if place.is_gpu_place():
        return f"gpu:{place.gpu_device_id()}"
    if place.is_custom_place():
        return f"{place.custom_device_type()}:{place.custom_device_id()}"
    return str(paddle.get_device()) if place.is_cuda_pinned_place() else "other"


def device_type(value: Tensor) -> str:
    return device_of(value).partition(":")[0]


@contextlib.contextmanager
def eagerly_on(device: str) -> Iterator[None]:
    """Even while a graph is being built."""
    place = paddle.device._convert_to_place(device)
    with _dygraph_place_guard(place) if paddle.in_dynamic_mode() else paddle.base.dygraph.guard(place):
        yield


def tensor_from(array: np.ndarray, stop_gradient: bool = True) -> Tensor:
    """On the current device, by a plain copy."""
    return core.eager.Tensor(value=array, place=_current_expected_place(), stop_gradient=stop_gradient)


def on_same_device(a: Tensor, b: Tensor) -> bool:
    return bool(a.place._equals(b.place))


def moved_to(value: Tensor, place: Any) -> Tensor:
    """`place` is a Place or its name."""
    target = _get_paddle_place(place)
    if value.place._equals(target):
        return value
    # A GPU reads pinned memory in its own time, and Paddle keeps that alive meanwhile.
    return value._copy_to(target, not value.place.is_cuda_pinned_place() or "cpu" in str(target))


def computing_place(value: Tensor) -> Any:
    """Its own, or the current one for pinned memory, which a DataLoader gives on a GPU."""
    return _current_expected_place() if value.place.is_cuda_pinned_place() else value.place


def replace_contents(target: Tensor, source: Tensor) -> None:
    """Makes `target` hold what `source` does, of whatever kind, and keep its own place in autograd."""
    source._share_underline_tensor_to(target)


def overwrite(target: Tensor, value: Tensor) -> None:
    """`paddle.assign` outside autograd, without its slow checks where it can be."""
    if is_eager(target) and target.stop_gradient and value.stop_gradient:
        paddle._C_ops.assign_out_(value, target)
    else:
        with paddle.no_grad():
            paddle.assign(value, target)


def blank(kind: type[Tensor] = Tensor) -> Any:
    """A dense tensor with no memory. `Tensor()` would make one on the current device, and wait for it."""
    types = core.VarDesc.VarType
    return kind(types.FP32, [], "", types.DENSE_TENSOR if hasattr(types, "DENSE_TENSOR") else types.LOD_TENSOR, False)


def sharing(dense: Any) -> Tensor:
    fresh = blank()
    fresh.get_tensor()._share_data_with(dense)
    return fresh


def alias(value: Tensor) -> Tensor:
    """The same memory and gradient, but with its own count of in-place writes."""
    fresh = sharing(value.get_tensor())
    if value.stop_gradient or not paddle.is_grad_enabled():
        return fresh
    view = paddle._C_ops.reshape(value, value.shape)  # The public function would return `value` itself.
    replace_contents(view, fresh)
    return view


def stretch(flat: Tensor, first: int, shape: list[int]) -> Tensor:
    """Part of a tensor's memory, outside autograd. Stock slicing would copy it, or move it to the current device."""
    part = sharing(flat.get_tensor()._slice(first, first + math.prod(shape)))
    part.get_tensor()._set_dims(shape)
    return part


def rows_of(matrix: Tensor, begin: int, end: int) -> Tensor:
    """As `stretch`, for some rows of a contiguous matrix."""
    return sharing(matrix.get_tensor()._slice(begin, end))


def viewed_as(value: Tensor, shape: list[int]) -> Tensor:
    """As `stretch`, for all of a contiguous tensor."""
    view = sharing(value.get_tensor())
    view.get_tensor()._set_dims(shape)
    return view


def declare_write(value: Tensor) -> None:
    """Makes autograd refuse a gradient that depends on what the tensor held before."""
    value._bump_inplace_version()


def copy_of(value: Tensor) -> Tensor:
    """On the value's own device, which need not be the current one."""
    return value._copy_to(value.place, True)


def shares_memory(a: Any, b: Tensor) -> bool:
    return is_eager(a) and is_initialized(a) and bool(a._is_shared_buffer_with(b))


def plain_parameter(parameter: Tensor) -> Tensor:
    """One of Paddle's own class, with the same memory, name and settings."""
    plain = EagerParamBase([1], parameter.dtype, name=parameter.name, trainable=parameter.trainable)
    vars(plain).update(vars(parameter))
    replace_contents(plain, parameter)
    return plain


def selected_values(selected: Tensor) -> Tensor:
    """The values in SelectedRows, which is the gradient of Paddle's own sparse Embedding. They are not copied."""
    return selected._get_tensor_from_selected_rows()


def height_of(selected: Tensor) -> int:
    """The rows of the table that some SelectedRows belong to."""
    return int(selected.value().get_selected_rows().height())


def gradient_of(value: Tensor) -> Tensor | None:
    """`value.grad`, without the warning about tensors that are not leaves."""
    return value._grad_ivar()
