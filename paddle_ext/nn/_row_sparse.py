"""Lookups whose backward pass touches only the rows that were used: as a row-sparse gradient, or as an update.

An op cannot output SelectedRows, but a PyLayer can, so this path is eager only.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import paddle
from paddle import Tensor

from .. import _paddle
from .._ops import embedding_bag as op
from .._ops.embedding_bag import Bags, FusedStep, RowGradient
from .._parallel import replication

# Set on each parameter that we have given a row-sparse gradient.
_ROW_SPARSE = "_paddle_ext_row_sparse"


def has_row_sparse_gradient(parameter: Tensor) -> bool:
    if not getattr(parameter, _ROW_SPARSE, False) or parameter.stop_gradient:
        return False
    gradient = _paddle.gradient_of(parameter)
    return gradient is not None and gradient.is_selected_rows()


def can_take_rows(table: Tensor) -> bool:
    """Paddle misshapes a row-sparse gradient that flows on through another op, and its reducer crashes on one."""
    if not (_paddle.is_eager(table) and paddle.is_grad_enabled() and table.is_leaf and not table.stop_gradient):
        return False
    return not replication.is_left_to_the_reducer(table)


class Pass(Protocol):
    def forward(self) -> Tensor: ...

    def backward(self, out_grad: Tensor, scale: float, for_weights: bool) -> tuple[list[Tensor | None], Tensor | None]:
        """The tables' gradients times `scale`, and the per-sample weights'."""


class Lookup:
    """One forward pass through some tables, kept for its backward pass. `fused` gives the step to take, if any."""

    def __init__(self, tables: list[Tensor], bags: Bags, trains: bool, fused: Callable[[], FusedStep] | None) -> None:
        self.tables, self.bags, self.fused = tables, bags, fused
        self.trains = trains and not all(table.stop_gradient for table in tables)

    def _versions(self) -> list[int]:
        return [
            value.inplace_version
            for value in (self.bags.ids, self.bags.offsets, self.bags.weights)
            if value is not None
        ]

    def forward(self) -> Tensor:
        self.versions = self._versions()
        out, self.saved = op.look_up_tables(self.tables, self.bags, self.trains)
        return out

    def backward(self, out_grad: Tensor, scale: float, for_weights: bool) -> tuple[list[Tensor | None], Tensor | None]:
        _paddle.refuse_second_derivative("embedding_bag")
        if self._versions() != self.versions:
            raise RuntimeError("embedding_bag: the ids, offsets or weights were changed in place before backward")
        if self.trains and self.fused:
            return [None] * len(self.tables), self.saved.update(out_grad, scale, self.fused(), for_weights=for_weights)
        gradients, weights_grad = self.saved.row_gradients(
            out_grad, scale, for_tables=self.trains, for_weights=for_weights
        )
        return [self._deliver(*pair) for pair in zip(self.tables, gradients)], weights_grad

    def _deliver(self, table: Tensor, gradient: RowGradient | None) -> Tensor | None:
        if table.stop_gradient:
            return None
        if replication.is_replicated(table):
            gradient = replication.average_over_ranks(table, gradient)
        if gradient is None:  # SelectedRows with no rows would kill SGD.
            return None
        setattr(table, _ROW_SPARSE, True)
        return op.selected_rows(gradient, table.shape[0])


class _Differentiable(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, lookup: Pass, weights: Tensor | None, *tables: Tensor) -> Tensor:
        ctx.lookup, ctx.for_weights = lookup, weights is not None
        return lookup.forward()

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> Any:
        table_grads, weights_grad = ctx.lookup.backward(out_grad, 1.0, ctx.for_weights)
        if ctx.for_weights:
            return (weights_grad, *table_grads)
        return tuple(table_grads)


def attach(lookup: Pass, weights: Tensor | None, tables: list[Tensor]) -> Tensor:
    """Runs a lookup under autograd."""
    out = _Differentiable.apply(lookup, None if weights is None or weights.stop_gradient else weights, *tables)
    return _paddle.refuse_second_backward("embedding_bag with sparse=True, or a collection", out, lookup)


def look_up(
    tables: list[Tensor], bags: Bags, trains: bool = True, fused: Callable[[], FusedStep] | None = None
) -> Tensor:
    return attach(Lookup(tables, bags, trains and paddle.is_grad_enabled(), fused), bags.weights, tables)
