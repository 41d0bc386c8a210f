"""Telling `to_static` how to treat our functions."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import paddle
from paddle.base import core
from paddle.base.dygraph.base import _convert_into_variable, in_to_static_mode

from .serving import replace_operands, safe_to_serve
from .stock import detach
from .tensors import is_eager

_F = TypeVar("_F", bound=Callable[..., Any])
_MARKER = getattr(paddle.jit, "marker", None)


def in_old_static_mode() -> bool:
    """Whether a program of the kind before PIR is being built."""
    return not paddle.framework.in_dynamic_or_pir_mode()


def is_traced_for_cinn() -> bool:
    """Whether the graph being built is about to be compiled by CINN, and not only saved. Paddle has no flag for it."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "_perform_call":
            backend = getattr(frame.f_locals.get("self"), "_kwargs", {}).get("backend")
            return "CINN" in str(backend)
    return False


@functools.cache
def keep_full_graphs_apart(mode: Callable[[], bool]) -> None:
    """From now on, `to_static` and `jit.save` reuse a full graph only where `mode` answers as it did at its tracing."""
    key = paddle.jit.dy2static.program_translator.CacheKey
    stock_hash = key.__hash__
    key.__hash__ = lambda self: hash((stock_hash(self), True)) if mode() else stock_hash(self)


def forget_partial_graphs() -> None:
    """Those of default `to_static`, whose cache takes no key of ours."""
    if module := sys.modules.get("paddle.jit.sot.opcode_translator.executor.executor_cache"):
        module.OpcodeExecutorCache().clear()


@contextlib.contextmanager
def writing_in_graph(value: Any, is_harmless: Callable[[dict[str, Any]], bool]) -> Iterator[None]:
    """Round an op that writes to a graph value without Paddle's knowledge.

    Earlier ops get a copy for their gradients, unless `is_harmless` holds for their attributes.
    """
    _copy_for_earlier_uses(value, is_harmless)
    _hold_order(value)
    yield
    _hold_order(value)


@paddle.no_grad()
def _hold_order(value: Any) -> None:
    """The executor runs a value's readers in any order, but moves none across a write. This one copies nothing."""
    frozen = value.stop_gradient
    paddle._C_ops.assign_out_(detach(value), value)
    value.stop_gradient = frozen


def _copy_for_earlier_uses(value: Any, is_harmless: Callable[[dict[str, Any]], bool]) -> None:
    for op in value.all_used_ops():
        trains = any(not result.stop_gradient for result in op.results() if result.is_dense_tensor_type())
        if not trains or op.name() == "pd_op.assign" or is_harmless(op.attrs()):
            continue
        here = paddle.pir.get_current_insertion_point()
        paddle.pir.set_insertion_point(op)
        copy = paddle.assign(value)
        paddle.pir.set_insertion_point(here)
        replace_operands([op], value, copy)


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
                with contextlib.nullcontext() if in_old_static_mode() else safe_to_serve():
                    return function(*args, **kwargs)
            if short_cut and (result := short_cut(*args, **kwargs)) is not None:
                return result
            return function(*args, **kwargs)
        finally:
            core.set_eval_frame(tracer)

    call.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    mark = _MARKER.unified if captured else _MARKER.force_dynamic
    return cast(_F, mark(paddle.jit.not_to_static(call)))
