"""Argument checks shared by both back ends. The decorators in `_entry` add the op's name to their messages."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.base import core
from paddle.base.data_feeder import convert_dtype

FLOATS = ("float32", "float64")
HALVES = ("float16", "bfloat16")
FLOATS_AND_HALVES = FLOATS + HALVES
INDICES = ("int32", "int64")

_GRAPH_VALUES = (paddle.static.Variable, getattr(paddle.pir, "Value", paddle.static.Variable))
_dtype_names: dict[tuple[type, int], str] = {}


def is_eager(value: Any) -> bool:
    return isinstance(value, core.eager.Tensor)


def is_tensor(value: Any) -> bool:
    return isinstance(value, (Tensor, *_GRAPH_VALUES))


def dtype_of(value: Tensor) -> str:
    dtype = value.dtype
    key = (type(dtype), int(dtype))
    if key not in _dtype_names:
        _dtype_names[key] = convert_dtype(dtype).replace("uint16", "bfloat16")
    return _dtype_names[key]


def wide_dtype(value: Tensor) -> str:
    """What a tensor's arithmetic is done in."""
    return "float64" if dtype_of(value) == "float64" else "float32"


def as_dtype(value: Tensor, dtype: str) -> Tensor:
    return value if dtype_of(value) == dtype else value.astype(dtype)


def tensor(name: str, value: Any, dtypes: Sequence[str]) -> str:
    """Returns the dtype."""
    if not is_tensor(value):
        raise TypeError(f"{name} must be a Tensor, got {type(value).__name__}")
    if is_eager(value) and (value.is_sparse() or value.is_selected_rows()):
        raise TypeError(f"{name} must be a dense Tensor, got a sparse one")
    dtype = dtype_of(value)
    if dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(dtypes)}, got {dtype}")
    return dtype


def shape(name: str, value: Tensor, pattern: Sequence[int | str], source: str = "") -> None:
    """A string in the pattern matches any size, and so does -1, which a graph uses for a size not yet known."""
    actual = list(value.shape)
    if len(actual) == len(pattern) and all(
        size == wanted or size == -1 or wanted == -1 or isinstance(wanted, str) for size, wanted in zip(actual, pattern)
    ):
        return
    reason = f" to match {source}" if source else ""
    raise ValueError(f"{name} must have shape [{', '.join(map(str, pattern))}]{reason}, got {actual}")


def choice(name: str, value: Any, choices: Sequence[Any]) -> Any:
    if not any(isinstance(value, type(option)) and value == option for option in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def integer(name: str, value: Any, least: int, most: int = 2**62) -> int:
    if not isinstance(value, (int, np.integer)) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not least <= value <= most:
        raise ValueError(f"{name} must be in [{least}, {most}], got {value}")
    return int(value)


def real(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not least <= float(value) <= most:
        raise ValueError(f"{name} must be in [{least:g}, {most:g}], got {value}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not (value is None or isinstance(value, (int, np.integer, np.bool_))):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def sequence(name: str, value: Any) -> list[Any]:
    """The items of a list, a tuple, or a flat array or tensor."""
    if is_eager(value):
        tensor(name, value, INDICES + FLOATS)
    items = value.tolist() if is_eager(value) or isinstance(value, np.ndarray) else value
    if not isinstance(items, Sequence):
        raise TypeError(f"{name} must be a list of numbers, got {value!r}")
    return [item.item() if is_eager(item) and not item.is_sparse() and item.size == 1 else item for item in items]


def index_tensor(name: str, value: Any) -> Tensor:
    """An int32 or int64 tensor, from one or from a list or array of integers."""
    if not is_tensor(value):
        array = np.asarray(value)
        if array.size and array.dtype.kind not in "iu":
            raise TypeError(f"{name} must hold integers, got {array.dtype} in {value!r:.60}")
        value = paddle.to_tensor(array if array.dtype == np.int32 else array.astype(np.int64))
    tensor(name, value, INDICES)
    return value


def parameter(layer: paddle.nn.Layer, sizes: Sequence[int], attr: Any, initializer: Any = None) -> Tensor:
    """A layer's weight, which cannot be switched off as a bias can."""
    if attr is False:
        raise ValueError("weight_attr must not be False")
    if math.prod(sizes) >= 2**56:  # Paddle's own count of bytes would overflow.
        raise MemoryError(f"a weight of shape {list(sizes)} cannot be allocated")
    return layer.create_parameter(list(sizes), attr, default_initializer=initializer)
