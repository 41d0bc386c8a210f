"""`auto_cast`. It must not reach the stock ops that ours are made of, so each op says for itself what it casts."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from paddle.base import core, framework

from .tensors import as_dtype, dtype_of, is_dense

_T = TypeVar("_T")


class _Suspended(threading.local):
    dtype: str | None = None


_suspended = _Suspended()


_OFF = core.AmpLevel.O0
_OFF_VALUE = _OFF.value
# It gives None while Paddle 2.6 builds a graph.
_settings = getattr(core, "_get_amp_attrs", framework._dygraph_tracer)


def auto_cast_is_on() -> bool:
    settings = _settings()
    return settings is not None and settings._amp_level.value != _OFF_VALUE


def without_auto_cast(function: Callable[..., _T], *args: Any, **kwargs: Any) -> _T:
    if not auto_cast_is_on():
        return function(*args, **kwargs)
    settings = _settings()
    level = settings._amp_level
    outer, _suspended.dtype = _suspended.dtype, settings._amp_dtype
    settings._amp_level = _OFF
    try:
        return function(*args, **kwargs)
    finally:
        settings._amp_level, _suspended.dtype = level, outer


def half_dtype(op: str) -> str | None:
    """Within `without_auto_cast`: the type that the caller's `auto_cast` wants this op to compute in, if any."""
    if _suspended.dtype not in ("float16", "bfloat16"):
        return None
    _, black_list = framework._dygraph_tracer()._get_amp_op_list() if framework._dygraph_tracer() else ((), ())
    return None if op in black_list else _suspended.dtype


def auto_cast(op: str, value: Any) -> Any:
    """A tensor in the op's `half_dtype`, if it has one. As for stock ops, float64 stays."""
    half = half_dtype(op)
    if half and is_dense(value) and dtype_of(value) in ("float32", "float16", "bfloat16"):
        return as_dtype(value, half)
    return value
