"""What we know of a tensor that is used as a table, and of the backward pass that is running."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from paddle import Tensor

from .._ops.embedding_bag import RowGradient, Use
from .._paddle.weak_tensor_map import WeakTensorMap

if TYPE_CHECKING:
    from .fused import FusedOptimizer


class Replicas(Protocol):
    """The tables of one model under DataParallel."""

    order: int

    def average(self, touched: dict[int, RowGradient], reached_by_other_ops: set[int]) -> None: ...


@dataclass
class TableState:
    # A leaf that stands for the table in autograd, which would otherwise add up its row-sparse gradients, wrongly.
    anchor: Tensor | None = None
    # A row-sparse gradient is the sum of these. Paddle holds the last, and they are merged when it is read.
    parts: list[RowGradient] = field(default_factory=list)
    cleared: bool = False  # Whether a dense gradient is only the zeros that clearing left.
    warned: bool = False
    # The last max_norm and norm_type, and how many in-place writes only repeated them.
    rescaled_by: tuple[float, float] | None = None
    repeated_rescalings: int = 0
    under_data_parallel: bool = False
    replicas: Replicas | None = None


_states: WeakTensorMap[TableState] = WeakTensorMap()
find_state = _states.get


def state_of(table: Tensor) -> TableState:
    return find_state(table) or _states.set(table, TableState())


@dataclass
class BackwardPass:
    """What the lookups have recorded so far. Tables are known by their `id`."""

    asked: set[int] | None = None  # Under `paddle.grad`, the tables whose gradients it is to return.
    uses: list[Use] = field(default_factory=list)
    reached_by_other_ops: set[int] = field(default_factory=set)
    replicas: set[Replicas] = field(default_factory=set)
    fused: dict[FusedOptimizer, list[Use]] = field(default_factory=dict)
    scaler: Any = None


class _Running(threading.local):
    current: BackwardPass | None = None

    @contextlib.contextmanager
    def during(self, backward_pass: BackwardPass | None) -> Iterator[None]:
        outer, self.current = self.current, backward_pass
        try:
            yield
        finally:
            self.current = outer


running = _Running()
