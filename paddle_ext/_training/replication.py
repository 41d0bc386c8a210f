"""Tables under DataParallel. Its reducer crashes on a row-sparse gradient, so the ranks exchange rows themselves."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor

from .._errors import ArgumentValueError
from .._ops import embedding_bag as op
from .._ops.embedding_bag import RowGradient
from .._paddle import autograd
from .._paddle.stock import widen
from .._paddle.tensors import as_dtype, dtype_of, is_eager, wide_dtype
from .._parallel import exchange
from .._tables import end_of_backward, gradients
from .._tables.state import find_state, running, state_of

# Set where a table's `no_sync` is ours, and not the user's. Unlike the table's state, its copies keep it.
_TAKEN = "_paddle_ext_taken_from_reducer"
_DENSE = -1
_orders = itertools.count()


def is_replicated(parameter: Tensor) -> bool:
    state = find_state(parameter)
    return state is not None and state.under_data_parallel


def drift_error(cause: str) -> ArgumentValueError:
    return ArgumentValueError(
        f"{cause} cannot be used under DataParallel: each rank would change other rows, and the replicas drift apart"
    )


class Replicas:
    """One model's tables. Every rank exchanges all of them, in one order, whichever it used."""

    def __init__(self, tables: Sequence[Tensor], group: Any) -> None:
        self.order, self._tables, self._group = next(_orders), list(map(weakref.ref, tables)), group

    def join_when_reached(self, outputs: Any) -> None:
        """A rank whose pass uses none of the tables must still take part."""

        def join(_: Tensor) -> None:
            if running.current is not None:
                running.current.replicas.add(self)

        for out in paddle.utils.flatten(outputs):
            if is_eager(out) and not out.stop_gradient and not out.is_leaf:
                out.register_hook(join)

    def average(self, touched: dict[int, RowGradient], reached_by_other_ops: set[int]) -> None:
        """Takes what this rank's pass gave each table, by its `id`."""
        tables = [
            table
            for table in (held() for held in self._tables)
            if table is not None and state_of(table).replicas is self
        ]
        own = [touched.get(id(table)) for table in tables]
        counts = [
            _DENSE if id(table) in reached_by_other_ops else rows.rows.shape[0] if rows else 0
            for table, rows in zip(tables, own)
        ]
        if not counts:
            return
        by_table = exchange.all_gather(paddle.to_tensor(counts, "int64"), self._group).numpy().T.tolist()
        for table, rows, by_rank in zip(tables, own, by_table):
            if table.stop_gradient or not any(by_rank):
                continue
            gradients.watch(table)
            if _DENSE in by_rank:
                self._average_dense(table, rows)
            else:
                gradients.add([(table, self._average_rows(table, rows, by_rank))])

    def _average_dense(self, table: Tensor, rows: RowGradient | None) -> None:
        """Averaging leaves what earlier passes added, which is equal on all ranks, as it is."""
        gradients.add([(table, rows)] if rows else [])
        dense = gradients.make_dense(table)
        share = widen(paddle.zeros_like(table) if dense is None else dense.contiguous()) / self._group.nranks
        paddle.distributed.all_reduce(share, group=self._group)
        state_of(table).cleared = False
        autograd.set_gradient(table, as_dtype(share, dtype_of(table)))

    def _average_rows(self, table: Tensor, own: RowGradient | None, counts: list[int]) -> RowGradient:
        rows = paddle.zeros([max(counts)], "int64")
        values = paddle.zeros([max(counts), table.shape[1]], wide_dtype(table))
        if own:
            rows[: own.rows.shape[0]], values[: own.rows.shape[0]] = own.rows, widen(own.values)
        rows, values = (exchange.all_gather(padded, self._group) for padded in (rows, values))
        values = as_dtype(values, dtype_of(table))
        parts = [RowGradient(rows[rank, :count], values[rank, :count]) for rank, count in enumerate(counts) if count]
        return op.sum_rows(table, parts, 1 / self._group.nranks)


def replicate(model: paddle.nn.Layer, tables: Sequence[Tensor], group: Any) -> None:
    """Takes `tables` away from DataParallel's reducer, which has just broadcast every parameter but `no_sync` ones."""
    shared = {id(table): table for table in tables if hasattr(table, _TAKEN) or not getattr(table, "no_sync", False)}
    for parameter in model.parameters():
        state_of(parameter).under_data_parallel = id(parameter) in shared or not getattr(parameter, "no_sync", False)
    if not shared:
        return
    end_of_backward.install()
    replicas = Replicas(list(shared.values()), group)
    for table in shared.values():
        if hasattr(table, _TAKEN):
            paddle.distributed.broadcast(table.detach(), group.ranks[0], group)
        setattr(table, _TAKEN, True)
        table.no_sync, state_of(table).replicas = True, replicas
        if not table.stop_gradient:
            gradients.watch(table)
    model.register_forward_post_hook(lambda _layer, _inputs, outputs: replicas.join_when_reached(outputs))


class _NoReducer:
    """DataParallel insists on a parameter to reduce, and a model may have only tables."""

    def prepare_for_backward(self, outputs: Any) -> None:
        pass


def init_reducer(stock: Callable[..., None], self: Any) -> None:
    """It runs after the first broadcast, which `no_sync` would have skipped if set earlier."""
    ours = [layer for layer in self.sublayers() if hasattr(layer, "_self_synchronised_tables")]
    replicate(self, [table for layer in ours for table in layer._self_synchronised_tables()], self.group)
    if ours and all(getattr(weight, "no_sync", False) or not weight.trainable for weight in self.parameters()):
        self._reducer = _NoReducer()
    else:
        stock(self)
