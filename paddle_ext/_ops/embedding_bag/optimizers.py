"""The fused optimizers: the states that each keeps, and the twin of its rule in optimizers.h."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from paddle import Tensor

from ..._paddle.stock import scalar

_EPSILON = 1e-8

# From the touched rows' gradients and states, the betas and the step's number, to the direction and the next states.
_Rule = Callable[[Tensor, list[Tensor], tuple[float, float], int], tuple[Tensor, list[Tensor]]]


class Optimizer(NamedTuple):
    twin: _Rule
    states: tuple[str, ...] = ()  # Their names in a `state_dict`.
    row_wise: bool = False  # Whether a state has one number for each row.
    reads_steps: bool = False


def _root(squares: Tensor) -> Tensor:
    return squares.sqrt() + scalar(_EPSILON, squares.dtype)


def _sgd(grad: Tensor, states: list[Tensor], *_: object) -> tuple[Tensor, list[Tensor]]:
    return grad, states


def _adagrad(grad: Tensor, states: list[Tensor], *_: object) -> tuple[Tensor, list[Tensor]]:
    squares = states[0] + grad * grad
    return grad / _root(squares), [squares]


def _rowwise_adagrad(grad: Tensor, states: list[Tensor], *_: object) -> tuple[Tensor, list[Tensor]]:
    squares = states[0] + (grad * grad).mean(1)
    return grad / _root(squares).unsqueeze(1), [squares]


def _adam(grad: Tensor, states: list[Tensor], betas: tuple[float, float], step: int) -> tuple[Tensor, list[Tensor]]:
    moments = [old + (new - old) * scalar(1 - b, grad.dtype) for old, new, b in zip(states, (grad, grad * grad), betas)]
    first, second = (moment / scalar(1 - beta**step, grad.dtype) for moment, beta in zip(moments, betas))
    return first / _root(second), moments


OPTIMIZERS = {
    "sgd": Optimizer(_sgd),
    "adagrad": Optimizer(_adagrad, ("accumulators",)),
    "rowwise_adagrad": Optimizer(_rowwise_adagrad, ("accumulators",), row_wise=True),
    "adam": Optimizer(_adam, ("first_moments", "second_moments"), reads_steps=True),
}
