"""Guards round a PyLayer's faults."""

from __future__ import annotations

import weakref
from typing import Any

import paddle
from paddle import Tensor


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
