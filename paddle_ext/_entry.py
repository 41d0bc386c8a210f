"""Decorators for the public functions and methods: how they name errors, and how to_static treats them."""

from __future__ import annotations

import functools
import inspect
import re
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import paddle
from paddle import Tensor
from paddle.base import core
from paddle.base.dygraph.base import _convert_into_variable

from ._checks import is_eager

_F = TypeVar("_F", bound=Callable[..., Any])

# Paddle wraps a kernel's message as "(InvalidArgument) op: message (at file:line)".
_KERNEL_MESSAGE = re.compile(r"\(\w+\) [\w ]+: (.*?) \(at custom_ops/", re.DOTALL)
_MARKER = getattr(paddle.jit, "marker", None)


def named(op: str) -> Callable[[_F], _F]:
    """Starts each refusal's message with the name that the user called, however deep it was raised."""

    def decorate(function: _F) -> _F:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except (ValueError, TypeError, IndexError, MemoryError) as error:
                kernel = _KERNEL_MESSAGE.search(str(error))
                reason = error.__dict__.setdefault("_reason", kernel[1] if kernel else str(error))
                error.args = (f"{op}: {reason}",)
                raise

        return cast(_F, call)

    return decorate


def in_graph(value: Any) -> Any:
    """Turns the eager tensors that a captured function closes over into graph values. Some of their methods crash."""
    if type(value) in (list, tuple):
        return type(value)(map(in_graph, value))
    return _convert_into_variable(value) if is_eager(value) else value


def _untraced(op: str, function: _F) -> _F:
    """Where default to_static runs a call eagerly, it would otherwise go on to trace the frames inside it."""
    run = named(op)(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        tracer = core.set_eval_frame(None)
        try:
            if not paddle.in_dynamic_mode():
                args, kwargs = in_graph(args), {name: in_graph(value) for name, value in kwargs.items()}
            return run(*args, **kwargs)
        finally:
            core.set_eval_frame(tracer)

    call.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return cast(_F, paddle.jit.not_to_static(call if _MARKER else run))


def traceable(op: str) -> Callable[[_F], _F]:
    """For a function that takes eager tensors and graph values alike, so to_static need not rewrite it."""
    mark = _MARKER.unified if _MARKER else lambda function: function
    return lambda function: mark(_untraced(op, function))


def graph_breaking(op: str) -> Callable[[_F], _F]:
    """For a function that default to_static must run eagerly. Full-graph capture and export still trace it."""
    mark = _MARKER.force_dynamic if _MARKER else lambda function: function
    return lambda function: mark(_untraced(op, function))


def refuse_second_derivative(op: str) -> None:
    """For a PyLayer's backward, in which gradients are enabled only under `create_graph=True`."""
    if paddle.is_grad_enabled():
        raise NotImplementedError(f"{op}: there is no second derivative, so create_graph must be False")


def refuse_second_backward(op: str, out: Tensor, state: Any) -> Tensor:
    """For a PyLayer's output, and an object that only its context holds.

    Paddle frees the context after one backward pass, even under `retain_graph=True`, and crashes in the next.
    """
    alive = weakref.ref(state)

    def check(grad: Tensor) -> None:
        if alive() is None:
            raise RuntimeError(f"{op}: backward can pass through here only once, so add the losses and call it once")

    if not out.stop_gradient:
        out.register_hook(check)
    return out
