"""What a benchmark case is. Frameworks are imported inside functions, since each runs in a process of its own."""

from __future__ import annotations

import importlib
import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

Step = Callable[[], Sequence[Any]]
"""One timed call. It returns the tensors that the contenders must agree on."""


class Case(NamedTuple):
    name: str
    shape: str
    contenders: dict[str, Callable[[], Step]]


def case(name: str, shape: str, set_up: Callable[..., Step], peers: Sequence[str], *arguments: Any) -> Case:
    """`set_up(contender, *arguments)` builds each contender's step. The twin's is ours, run inside `stock_ops`."""
    contenders = {"ours": "ours", "twin": "ours"} | {peer: peer for peer in peers}
    return Case(name, shape, {label: partial(set_up, contender, *arguments) for label, contender in contenders.items()})


def median_seconds(step: Callable[[], Any], duration: float = 0.25) -> float:
    times: list[float] = []
    deadline = time.perf_counter() + duration
    while (start := time.perf_counter()) < deadline:
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def noise(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, dtype=np.float32)


class Framework:
    """The few calls in which Paddle and PyTorch differ."""

    def __init__(self, contender: str) -> None:
        self.is_paddle = contender in ("ours", "paddle")
        self.module: Any = importlib.import_module("paddle" if self.is_paddle else "torch")
        self.functional: Any = (
            importlib.import_module("paddle_ext.nn.functional") if contender == "ours" else self.module.nn.functional
        )

    def tensor(self, array: np.ndarray, grad: bool = False) -> Any:
        if not self.is_paddle:
            return self.module.tensor(array, requires_grad=grad)
        value = self.module.to_tensor(array)
        return self.module.nn.Parameter(value) if grad else value  # Only a parameter's gradient can be row-sparse.

    def loss(self, out: Any, upstream: Any) -> Any:
        """A scalar whose gradient for `out` is `upstream`, without the copy that Paddle makes of a given gradient."""
        return _inject(self.is_paddle).apply(out, [upstream].pop)

    def gradients(self, loss: Any, inputs: list[Any]) -> Sequence[Any]:
        gradients: Sequence[Any] = (self.module.grad if self.is_paddle else self.module.autograd.grad)([loss], inputs)
        return gradients


@cache
def _inject(is_paddle: bool) -> Any:
    module = importlib.import_module("paddle" if is_paddle else "torch")
    base: Any = module.autograd.PyLayer if is_paddle else module.autograd.Function

    class Inject(base):
        @staticmethod
        def forward(ctx: Any, out: Any, take_upstream: Callable[[], Any]) -> Any:
            ctx.take_upstream = take_upstream
            return module.zeros([])

        @staticmethod
        def backward(ctx: Any, grad: Any) -> Any:
            return ctx.take_upstream() if is_paddle else (ctx.take_upstream(), None)

    return Inject
