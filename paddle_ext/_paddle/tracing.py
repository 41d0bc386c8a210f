"""Telling `to_static` how to treat our functions."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import paddle
from paddle.base import core
from paddle.base.dygraph.base import _convert_into_variable, in_to_static_mode

from .tensors import is_eager

__all__ = ["in_graph", "in_old_static_mode", "in_to_static_mode", "keep_for_earlier_uses", "traced", "untraced"]

_F = TypeVar("_F", bound=Callable[..., Any])
_MARKER = getattr(paddle.jit, "marker", None)


def in_old_static_mode() -> bool:
    """Whether a program of the kind before PIR is being built."""
    return not paddle.framework.in_dynamic_or_pir_mode()


def keep_for_earlier_uses(value: Any, is_harmless: Callable[[dict[str, Any]], bool]) -> None:
    """Gives the ops that have read a graph value so far a copy of it, so that their gradients survive a write to it.

    `is_harmless` is asked with each op's attributes.
    """
    for op in value.all_used_ops():
        trains = any(not result.stop_gradient for result in op.results() if result.is_dense_tensor_type())
        if not trains or op.name() == "pd_op.assign" or is_harmless(op.attrs()):
            continue
        here = paddle.pir.get_current_insertion_point()
        paddle.pir.set_insertion_point(op)
        copy = paddle.assign(value)
        paddle.pir.set_insertion_point(here)
        for operand in op.operands():
            if operand.source().is_same(value):
                operand.set_source(copy)


def in_graph(value: Any) -> Any:
    """Turns the eager tensors that a captured function closes over into graph values. Some of their methods crash."""
    if type(value) in (list, tuple):
        return type(value)(map(in_graph, value))
    return _convert_into_variable(value) if is_eager(value) else value


def traced(function: _F) -> _F:
    """Within an `untraced` function, a user's callable that a full graph must still rewrite."""
    return cast(_F, paddle.jit.dy2static.Call(function)) if in_to_static_mode() else function


def untraced(function: _F, *, captured: bool, short_cut: Callable[..., Any] | None = None) -> _F:
    """Keeps `to_static` from rewriting a function. The default mode puts it in a graph only if `captured`.

    An eager call first goes to `short_cut`, which takes the same arguments, and returns None to decline.
    """
    if _MARKER is None:
        return cast(_F, paddle.jit.not_to_static(function))

    if short_cut:
        short_cut.__qualname__ = function.__qualname__  # For Python's own errors about the arguments.

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        # Where the default mode runs a call eagerly, it would otherwise go on to trace the frames inside it.
        tracer = core.set_eval_frame(None)
        try:
            if not paddle.in_dynamic_mode():
                args, kwargs = in_graph(args), {name: in_graph(value) for name, value in kwargs.items()}
            elif short_cut and (result := short_cut(*args, **kwargs)) is not None:
                return result
            return function(*args, **kwargs)
        finally:
            core.set_eval_frame(tracer)

    call.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    mark = _MARKER.unified if captured else _MARKER.force_dynamic
    return cast(_F, mark(paddle.jit.not_to_static(call)))
