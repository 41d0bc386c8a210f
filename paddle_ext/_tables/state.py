"""What we know of a tensor that is used as a table, and of the backward pass that is running."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from paddle import Tensor

from .._ops.embedding_bag import RowGradient, Use
from .._paddle.weak_tensor_map import WeakTensorMap

if TYPE_CHECKING:
    from .fused import FusedOptimizer

_T = TypeVar("_T")


class Replicas(Protocol):
    """The tables of one model under DataParallel."""

    order: int
    differ: bool  # Whether the last pass left each rank with a gradient of its own.

    def finish_pass(self) -> None: ...


@dataclass
class TableState:
    """A row-sparse gradient is the sum of `parts`, and of what waits in `fused`."""

    parts: list[RowGradient] = field(default_factory=list)
    fused: Callable[[], FusedOptimizer | None] = lambda: None  # This and `view` are weak references.
    view: Callable[[], Any] = lambda: None
    lent: tuple[Tensor, Tensor] | None = None  # A dense copy of `parts` that the user can write to, and how it began.
    touched: list[Tensor] = field(default_factory=list)  # The rows of a fused table that went into a dense gradient.
    hooks: set[int] = field(default_factory=set)
    warned: bool = False
    # The last max_norm and norm_type, and what to add to Paddle's count of in-place writes.
    rescaled_by: tuple[float, float] | None = None
    extra_writes: int = 0
    under_data_parallel: bool = False
    replicas: Replicas | None = None


_states: WeakTensorMap[TableState] = WeakTensorMap()
find_state = _states.get
lock = threading.RLock()  # Several threads may train one table.


def state_of(table: Tensor) -> TableState:
    return find_state(table) or _states.set(table, TableState())


@dataclass
class BackwardPass:
    """What the lookups have recorded so far."""

    keeps_graph: bool
    creates_graph: bool = False
    asked: set[int] | None = None  # Under `paddle.grad`, the `id` of each table whose gradient it is to return.
    uses: list[Use] = field(default_factory=list)
    replicas: set[Replicas] = field(default_factory=set)
    fused: dict[FusedOptimizer, list[Use]] = field(default_factory=dict)


class PerThread(threading.local, Generic[_T]):
    current: _T | None = None

    @contextlib.contextmanager
    def during(self, value: _T | None) -> Iterator[None]:
        outer = self.current
        try:
            self.current = value
            yield
        finally:
            self.current = outer


running: PerThread[BackwardPass] = PerThread()
