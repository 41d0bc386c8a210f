"""Loss scaling. A scaler also steps the fused tables that no optimizer holds, since only it knows when to skip."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import paddle
from paddle import Tensor

from .._paddle.amp import without_auto_cast
from .._paddle.autograd import held_gradient
from .._paddle.optimizers import parameters_of, unscale_in_place
from .._paddle.tensors import is_eager
from .._parallel import exchange
from .._tables import gradients
from .._tables.fused import FusedOptimizer, by_optimizer
from .._tables.parameter import Table, reader
from .._tables.state import PerThread, state_of
from . import clipping

_Stock = Callable[..., Any]


@dataclass
class Round:
    """The fused tables that wait for a scaler's step, before and after it has unscaled them."""

    scaled: dict[FusedOptimizer, list[Tensor]] = field(default_factory=dict)
    unscaled: dict[FusedOptimizer, list[Tensor]] = field(default_factory=dict)
    overflowed: bool = False


_rounds: weakref.WeakKeyDictionary[Any, Round] = weakref.WeakKeyDictionary()
_scaler: PerThread[Callable[[], Any]] = PerThread()


def current_round() -> Round | None:
    """Every gradient counts as scaled from a scaler's `scale` to its step, as a pass may start from a gradient."""
    scaler = _scaler.current and _scaler.current()
    return None if scaler is None else _rounds.setdefault(scaler, Round())


def scale(stock: _Stock, self: Any, var: Tensor) -> Tensor:
    scaled, reference = stock(self, var), weakref.ref(self)

    def begin(*_: Any) -> None:
        _scaler.current = reference

    if is_eager(scaled) and scaled is not var and paddle.is_grad_enabled():
        if self in _rounds and _rounds[self].unscaled:  # The program unscaled, and then stepped without the scaler.
            _finish(self)
        begin()
        if not scaled.stop_gradient:
            scaled.register_hook(begin)  # Its pass may come after another loss's step.
    return scaled


def _unscale(scaler: Any, parameters: list[Tensor], unscale_dense: Callable[[], Any]) -> bool:
    """Unscales the tables among `parameters`, and those that wait for the scaler. True if anything overflowed."""
    own = _rounds.setdefault(scaler, Round())
    free = [table for tables in own.scaled.values() for table in tables]
    tables = [value for value in parameters if isinstance(value, Table)] + free
    unread = [fused for fused, some in by_optimizer(tables).items() if fused.is_all_of(some)]
    touched = [gradients.rows_of(table) for table in tables if state_of(table).fused() not in unread]
    with reader.during(held_gradient):
        unscale_dense()
    dense = [gradient for gradient in map(held_gradient, free) if gradient is not None]
    finite = unscale_in_place(scaler, [*(rows.values for rows in touched if rows), *dense]) and not scaler._found_inf
    for fused in unread:
        finite &= fused.unscale(1 / scaler._scale.item())
    if clipping.must_join(parameters, True) or any(fused.order >= 0 for fused in own.scaled):
        finite = exchange.holds_on_every_rank(finite)
    own.scaled, own.unscaled, own.overflowed = {}, own.unscaled | own.scaled, own.overflowed or not finite
    return not finite


def unscale(stock: _Stock, self: Any, optimizer: Any) -> None:
    if not (self._enable and paddle.in_dynamic_mode()):
        return stock(self, optimizer)
    if without_auto_cast(_unscale, self, parameters_of(optimizer), lambda: stock(self, optimizer)):
        self._found_inf = paddle.ones_like(self._found_inf)


def step(stock: _Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    result = stock(self, *args, **kwargs)
    _finish(self)
    return result


@paddle.no_grad()
def _finish(scaler: Any) -> None:
    _scaler.current = None
    if scaler in _rounds and _rounds[scaler].scaled:  # Fleet gives a scaler an `_unscale` of its own.
        without_auto_cast(_unscale, scaler, [], lambda: None)
    own = _rounds.pop(scaler, Round())
    for fused, tables in own.unscaled.items():
        without_auto_cast(fused.use_up, tables, [] if own.overflowed else None)
