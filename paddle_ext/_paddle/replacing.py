"""Finding and wrapping Paddle's own functions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import paddle


def own_kwargs(stock: Callable[..., Any], block: Any) -> dict[str, Any]:
    """Paddle's point into the block, and `to_static` keeps them after it is freed. pybind11 then hands one out in
    place of any new value at that address, which now and then crashes a later `to_static` call."""
    return {name: paddle.pir.Value(value) for name, value in stock(block).items()}


def wrapped(original: Any, wrapper: Callable[..., Any]) -> Any:
    """`wrapper` takes the original, and then its arguments."""
    if isinstance(original, classmethod):
        return classmethod(wrapped(original.__func__, wrapper))

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return paddle.jit.not_to_static(call)


def find(path: str) -> tuple[Any, str]:
    """The owner of a name within `paddle`, or None if this Paddle lacks it, and so has no use for our change to it."""
    owner, _, name = path.rpartition(".")
    try:
        operator.attrgetter(path)(paddle)
    except AttributeError:
        return None, name
    return operator.attrgetter(owner)(paddle), name


def wrap(path: str, wrapper: Callable[..., Any]) -> None:
    owner, name = find(path)
    setattr(owner, name, wrapped(getattr(owner, name), wrapper))


def inner_cell(path: str) -> Any:
    """Where a decorated function keeps the one that it calls, or None."""
    outer = getattr(*find(path), None)
    cells = getattr(outer, "__closure__", None) or ()
    return next((cell for cell in cells if cell.cell_contents is getattr(outer, "__wrapped__", None)), None)
