"""Decorators for the public functions and methods: how they name errors, and how to_static treats them.

Where a call can take less time than its checks, a `short_cut` offers the arguments to the binding, whose own checks are
cheap. Anything that it declines or refuses then goes the usual way.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ._errors import Refusal
from ._paddle.amp import auto_cast_is_on, without_auto_cast
from ._paddle.tracing import untraced

_F = TypeVar("_F", bound=Callable[..., Any])


def named(op: str) -> Callable[[_F], _F]:
    """Starts each refusal's message with the name that the user called, however deep it was raised.

    It also keeps `auto_cast` from the stock ops inside.
    """

    def decorate(function: _F) -> _F:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                if auto_cast_is_on():  # Asking first saves passing the arguments on twice.
                    return without_auto_cast(function, *args, **kwargs)
                return function(*args, **kwargs)
            except Refusal as refusal:
                refusal.args = (f"{op}: {refusal.reason}",)
                raise

        return cast(_F, call)

    return decorate


def traceable(op: str, short_cut: Callable[..., Any] | None = None) -> Callable[[_F], _F]:
    """For a function that takes eager tensors and graph values alike, so to_static need not rewrite it."""
    return lambda function: untraced(named(op)(function), captured=True, short_cut=short_cut)


def graph_breaking(op: str, short_cut: Callable[..., Any] | None = None) -> Callable[[_F], _F]:
    """For a function that default to_static must run eagerly. Full-graph capture and export still trace it."""
    return lambda function: untraced(named(op)(function), captured=False, short_cut=short_cut)
