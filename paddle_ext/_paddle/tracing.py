"""Telling `to_static` how to treat our functions."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import paddle
from paddle.base import core
from paddle.base.dygraph.base import _convert_into_variable

from .tensors import is_eager

_F = TypeVar("_F", bound=Callable[..., Any])
_MARKER = getattr(paddle.jit, "marker", None)


def in_graph(value: Any) -> Any:
    """Turns the eager tensors that a captured function closes over into graph values. Some of their methods crash."""
    if type(value) in (list, tuple):
        return type(value)(map(in_graph, value))
    return _convert_into_variable(value) if is_eager(value) else value


def untraced(function: _F, *, captured: bool) -> _F:
    """Keeps `to_static` from rewriting a function. The default mode puts it in a graph only if `captured`."""
    if _MARKER is None:
        return cast(_F, paddle.jit.not_to_static(function))

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        # Where the default mode runs a call eagerly, it would otherwise go on to trace the frames inside it.
        tracer = core.set_eval_frame(None)
        try:
            if not paddle.in_dynamic_mode():
                args, kwargs = in_graph(args), {name: in_graph(value) for name, value in kwargs.items()}
            return function(*args, **kwargs)
        finally:
            core.set_eval_frame(tracer)

    call.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    mark = _MARKER.unified if captured else _MARKER.force_dynamic
    return cast(_F, mark(paddle.jit.not_to_static(call)))
