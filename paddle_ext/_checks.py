"""Argument checks shared by both back ends. The decorators in `_entry` add the op's name to their messages."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import paddle
from paddle import Tensor

from ._errors import ArgumentTypeError, ArgumentValueError, OutOfMemoryError
from ._paddle.tensors import dtype_of, is_eager, is_initialized, is_tensor

FLOATS = ("float32", "float64")
HALF_PRECISION = ("float16", "bfloat16")
ALL_FLOATS = FLOATS + HALF_PRECISION
INDICES = ("int32", "int64")


_T = TypeVar("_T")
_SIMPLE = frozenset([type(None), bool, int, float, str])


def remembered(check: Callable[..., _T]) -> Callable[..., _T]:
    """For a check of options: it runs once for the same plain arguments. Callers must not change its result."""
    cached = functools.lru_cache(maxsize=256, typed=True)(check)

    @functools.wraps(check)
    def call(*args: Any) -> _T:
        return cached(*args) if _SIMPLE.issuperset(map(type, args)) else check(*args)

    return call


def tensor(name: str, value: Any, dtypes: Sequence[str]) -> str:
    """Returns the dtype."""
    if is_eager(value):
        if not value.is_dense() and (value.is_sparse() or value.is_selected_rows()):
            raise ArgumentTypeError(f"{name} must be a dense Tensor, got a sparse one")
    elif not is_tensor(value):
        raise ArgumentTypeError(f"{name} must be a Tensor, got {type(value).__name__}")
    dtype = dtype_of(value)
    if dtype not in dtypes:
        raise ArgumentTypeError(f"{name} must be {' or '.join(dtypes)}, got {dtype}")
    return dtype


def shape(name: str, value: Tensor, pattern: Sequence[int | str], source: str = "") -> None:
    """A string in the pattern matches any size, and so does -1, which a graph uses for a size not yet known."""
    actual = list(value.shape)
    if len(actual) == len(pattern):
        for size, wanted in zip(actual, pattern):
            if not (size == wanted or isinstance(wanted, str) or -1 in (size, wanted)):
                break
        else:
            return
    reason = f" to match {source}" if source else ""
    raise ArgumentValueError(f"{name} must have shape [{', '.join(map(str, pattern))}]{reason}, got {actual}")


def plain(value: Any) -> Any:
    """NumPy's numbers and arrays, and dense tensors, as Python's numbers and lists, at any depth."""
    if type(value) is int:
        return value
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    is_array = isinstance(value, (np.ndarray, np.generic)) or (
        is_eager(value) and value.is_dense() and is_initialized(value)
    )
    return value.tolist() if is_array else value


def choice(name: str, value: Any, choices: Sequence[Any]) -> Any:
    if (value is None or type(value) is str) and value in choices:
        return value
    value = plain(value)
    if not any(isinstance(value, type(option)) and value == option for option in choices):
        raise ArgumentValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def integer(name: str, value: Any, least: int, most: int = 2**62) -> int:
    if type(value) is int and least <= value <= most:
        return value
    if not isinstance(value, (int, np.integer)) or isinstance(value, bool):
        raise ArgumentTypeError(f"{name} must be an integer, got {value!r}")
    if not least <= value <= most:
        raise ArgumentValueError(f"{name} must be in [{least}, {most}], got {value}")
    return int(value)


def real(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise ArgumentTypeError(f"{name} must be a number, got {value!r}")
    if not least <= float(value) <= most:
        raise ArgumentValueError(f"{name} must be in [{least:g}, {most:g}], got {value}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not (value is None or isinstance(value, (int, np.integer, np.bool_))):
        raise ArgumentTypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def sequence(name: str, value: Any) -> list[Any]:
    """The items of a list, a tuple, or a flat array or tensor."""
    items = plain(value)
    if not isinstance(items, Sequence):
        raise ArgumentTypeError(f"{name} must be a list of numbers, got {value!r}")
    return list(items)


def _array(name: str, value: Any, kinds: str, wanted: str) -> np.ndarray:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError) as error:  # Ragged, or holding a sparse tensor.
        raise ArgumentTypeError(f"{name} must hold {wanted}, got {value!r:.60}") from error
    if array.size and array.dtype.kind not in kinds:
        raise ArgumentTypeError(f"{name} must hold {wanted}, got {array.dtype} in {value!r:.60}")
    return array


def mask_tensor(name: str, value: Any) -> Tensor:
    """A bool tensor, from one or from a list or array of bools."""
    if not is_tensor(value):
        value = paddle.to_tensor(_array(name, value, "b", "bools").astype(bool))
    tensor(name, value, ["bool"])
    return value


def index_tensor(name: str, value: Any) -> Tensor:
    """An int32 or int64 tensor, from one or from a list or array of integers."""
    if not is_tensor(value):
        array = _array(name, value, "iu", "integers")
        array = array if array.dtype == np.int32 else array.astype(np.int64)
        # On the host, a kernel's binding can check them without waiting for a GPU.
        value = paddle.to_tensor(array, place=paddle.CPUPlace() if paddle.in_dynamic_mode() else None)
    tensor(name, value, INDICES)
    return value


def parameter(layer: paddle.nn.Layer, sizes: Sequence[int], attr: Any, initializer: Any = None) -> Tensor:
    """A layer's weight, which cannot be switched off as a bias can."""
    if attr is False:
        raise ArgumentValueError("weight_attr must not be False")
    too_large = OutOfMemoryError(f"a weight of shape {list(sizes)} cannot be allocated")
    if math.prod(sizes) >= 2**56:  # Paddle's own count of bytes would overflow.
        raise too_large
    try:
        return layer.create_parameter(list(sizes), attr, default_initializer=initializer)
    except MemoryError as error:
        raise too_large from error
