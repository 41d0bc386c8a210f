"""Lookups whose backward pass touches only the rows that were used: as a row-sparse gradient, or as an update.

An op cannot output SelectedRows, but a PyLayer can, so this path is eager only.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import paddle
from paddle import Tensor

from .. import _backend, _checks, _distributed
from .._entry import refuse_second_backward, refuse_second_derivative
from .._records import Bags, FusedStep, RowGradient

# Attributes set on parameters: that we gave it a row-sparse gradient, and the id of its DataParallel group.
_ROW_SPARSE, _GROUP = "_paddle_ext_row_sparse", "_paddle_ext_group"


def has_row_sparse_gradient(parameter: Tensor) -> bool:
    if not getattr(parameter, _ROW_SPARSE, False) or parameter.stop_gradient:
        return False
    gradient = parameter._grad_ivar()
    return gradient is not None and gradient.is_selected_rows()


def can_take_rows(table: Tensor) -> bool:
    """Paddle misshapes a row-sparse gradient that flows on through another op, and its reducer crashes on one."""
    if not (_checks.is_eager(table) and paddle.is_grad_enabled() and table.is_leaf and not table.stop_gradient):
        return False
    return not hasattr(table, _GROUP) or getattr(table, "no_sync", False)


def drift_message(cause: str) -> str:
    return f"{cause} cannot be used under DataParallel: each rank would change other rows, and the replicas drift apart"


def refuse_drift(cause: str, table: Tensor) -> None:
    if hasattr(table, _GROUP):
        raise ValueError(drift_message(cause))


def replicate(parameters: Iterable[Tensor], tables: Iterable[Tensor], group: Any) -> None:
    """Takes `tables` away from DataParallel's reducer. Their rows are exchanged in backward instead."""

    def average_if_dense(gradient: Tensor) -> Tensor | None:
        """Another op used the table too. Averaging leaves our part, already equal on all ranks, as it is."""
        if not gradient._is_initialized() or gradient.is_selected_rows():
            return None
        share = gradient / group.nranks
        paddle.distributed.all_reduce(share, group=group)
        return share

    for parameter in parameters:
        if not getattr(parameter, "no_sync", False):
            setattr(parameter, _GROUP, group.id)
    for table in tables:
        if not getattr(table, "no_sync", False) and not table.stop_gradient:
            table.no_sync = True
            table.register_hook(average_if_dense)


def _average_over_ranks(table: Tensor, gradient: RowGradient | None) -> RowGradient | None:
    group, wide = paddle.distributed.get_group(getattr(table, _GROUP)), _checks.wide_dtype(table)
    own_rows, own_values = gradient or (paddle.empty([0], "int64"), paddle.empty([0], wide))
    rows, values = (
        paddle.concat(_distributed.exchange([own] * group.nranks, group))
        for own in (own_rows, _checks.as_dtype(own_values, wide).flatten())
    )
    if rows.shape[0] == 0:
        return None
    # Summing repeated rows is the gradient of a lookup in which each row is a bag.
    backend, bags = _backend.of(table), Bags(rows.unsqueeze(1))
    out, saved = backend.look_up_tables([table], bags, True)
    upstream = values.reshape(out.shape).astype(out.dtype)
    merged: list[RowGradient | None] = backend.row_gradients(
        [table], bags, saved, upstream, 1 / group.nranks, True, False
    )[0]
    return merged[0]


class Lookup:
    """One forward pass through some tables, kept for its backward pass. `fused` gives the step to take, if any."""

    def __init__(self, tables: list[Tensor], bags: Bags, trains: bool, fused: Callable[[], FusedStep] | None) -> None:
        self.tables, self.bags, self.fused = tables, bags, fused
        self.trains = trains and not all(table.stop_gradient for table in tables)
        self.backend = _backend.of(tables[0])

    def _versions(self) -> list[int]:
        return [value.inplace_version for value in self.bags[:3] if value is not None]

    def forward(self) -> Tensor:
        self.versions = self._versions()
        out, self.saved = self.backend.look_up_tables(self.tables, self.bags, self.trains)
        return out

    def backward(self, out_grad: Tensor, scale: float, for_weights: bool) -> tuple[list[Tensor | None], Tensor | None]:
        """The tables' gradients and the per-sample weights'."""
        refuse_second_derivative("embedding_bag")
        if self._versions() != self.versions:
            raise RuntimeError("embedding_bag: the ids, offsets or weights were changed in place before backward")
        arguments = (self.tables, self.bags, self.saved, out_grad, scale)
        if self.trains and self.fused:
            return [None] * len(self.tables), self.backend.update_tables(*arguments, self.fused(), for_weights)
        gradients, weights_grad = self.backend.row_gradients(*arguments, self.trains, for_weights)
        return [self._deliver(*pair) for pair in zip(self.tables, gradients)], weights_grad

    def _deliver(self, table: Tensor, gradient: RowGradient | None) -> Tensor | None:
        if table.stop_gradient:
            return None
        if hasattr(table, _GROUP):
            gradient = _average_over_ranks(table, gradient)
        if gradient is None:  # SelectedRows with no rows would kill SGD.
            return None
        setattr(table, _ROW_SPARSE, True)
        return self.backend.selected_rows(gradient, table.shape[0])


class _Differentiable(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, lookup: Any, weights: Tensor | None, *tables: Tensor) -> Tensor:
        ctx.lookup, ctx.for_weights = lookup, weights is not None
        return lookup.forward()

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> Any:
        table_grads, weights_grad = ctx.lookup.backward(out_grad, 1.0, ctx.for_weights)
        return (*[weights_grad] * ctx.for_weights, *table_grads)


def attach(lookup: Any, weights: Tensor | None, tables: list[Tensor]) -> Tensor:
    """Runs anything that has `Lookup`'s forward and backward under autograd."""
    out = _Differentiable.apply(lookup, None if weights is None or weights.stop_gradient else weights, *tables)
    return refuse_second_backward("embedding_bag with sparse=True, or a collection", out, lookup)


def look_up(
    tables: list[Tensor], bags: Bags, trains: bool = True, fused: Callable[[], FusedStep] | None = None
) -> Tensor:
    return attach(Lookup(tables, bags, trains and paddle.is_grad_enabled(), fused), bags.weights, tables)
