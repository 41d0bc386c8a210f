"""Tables under DataParallel. Its reducer sees only dense gradients, so the ranks exchange rows themselves."""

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
from .._paddle.autograd import held_gradient, set_gradient
from .._paddle.stock import widen
from .._paddle.tensors import as_dtype, dtype_of, is_eager, moved_to, wide_dtype
from .._parallel import exchange
from .._tables import gradients
from .._tables.parameter import adopt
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

    def __init__(self, model: Any, tables: Sequence[Tensor]) -> None:
        self.order, self.differ = next(_orders), False
        self._model, self._tables, self._group = weakref.ref(model), list(map(weakref.ref, tables)), model.group
        self._syncs: bool | None = None  # As for Paddle's reducer, it is the forward pass that is inside `no_sync()`.

    def _join(self, _: Tensor) -> None:
        if running.current is not None and running.current.asked is None:
            running.current.replicas.add(self)

    def after_forward(self, model: Any, _: Any, outputs: Any) -> None:
        """A rank whose pass uses none of the tables must still take part."""
        if paddle.is_grad_enabled():
            self._syncs = model.grad_need_sync
        for out in paddle.utils.flatten(outputs):
            if is_eager(out) and not out.stop_gradient and not out.is_leaf:
                out.register_hook(self._join)

    def finish_pass(self) -> None:
        """Averages whole gradients. What earlier passes added is equal on all ranks, and so stays as it is."""
        syncs = getattr(self._model(), "grad_need_sync", True) if self._syncs is None else self._syncs
        self._syncs, self.differ = None, not syncs
        alive = [table for held in self._tables if (table := held()) is not None]
        tables = [table for table in alive if state_of(table).replicas is self and not table.stop_gradient]
        if not (syncs and tables):
            return
        own = list(map(gradients.rows_of, tables))
        counts = [
            rows.rows.shape[0] if rows else 0 if held_gradient(table) is None else _DENSE
            for table, rows in zip(tables, own)
        ]
        by_table = exchange.all_gather(paddle.to_tensor(counts, "int64"), self._group).numpy().T.tolist()
        for table, rows, by_rank in zip(tables, own, by_table):
            if _DENSE in by_rank:
                self._average_dense(table)
            elif any(by_rank):
                average = self._average_rows(table, rows, by_rank)
                gradients.clear(table)
                gradients.add(table, average)

    def _average_dense(self, table: Tensor) -> None:
        dense = gradients.make_dense(table, None)
        share = widen(paddle.zeros_like(table) if dense is None else dense.contiguous()) / self._group.nranks
        set_gradient(table, moved_to(as_dtype(exchange.all_reduce(share, self._group), dtype_of(table)), table.place))

    def _average_rows(self, table: Tensor, own: RowGradient | None, counts: list[int]) -> RowGradient:
        rows = paddle.zeros([max(counts)], "int64")
        values = paddle.zeros([max(counts), table.shape[1]], wide_dtype(table))
        if own:
            rows[: own.rows.shape[0]], values[: own.rows.shape[0]] = own.rows, widen(own.values)
        rows, values = (exchange.all_gather(padded, self._group) for padded in (rows, values))
        values = as_dtype(values, dtype_of(table))
        parts = [RowGradient(rows[rank, :count], values[rank, :count]) for rank, count in enumerate(counts) if count]
        return op.sum_rows(table, parts, 1 / self._group.nranks)


def mark_replicated(model: paddle.nn.Layer) -> None:
    for parameter in model.parameters():
        state_of(parameter).under_data_parallel = hasattr(parameter, _TAKEN) or not getattr(parameter, "no_sync", False)


def _replicate(model: Any, tables: Sequence[Tensor]) -> None:
    """Takes `tables` away from DataParallel's reducer, which has just broadcast every parameter but `no_sync` ones."""
    mark_replicated(model)
    shared = {id(table): table for table in tables if is_replicated(table) and adopt(table)}
    if not shared:
        return
    replicas = Replicas(model, list(shared.values()))
    for table in shared.values():
        if hasattr(table, _TAKEN):
            exchange.broadcast(table, model.group)
        setattr(table, _TAKEN, True)
        table.no_sync, state_of(table).replicas = True, replicas
    model.register_forward_post_hook(lambda *call: replicas.after_forward(*call))


class _NoReducer:
    """DataParallel insists on a parameter to reduce, and a model may have only tables."""

    def prepare_for_backward(self, outputs: Any) -> None:
        pass


def _tables_of(model: paddle.nn.Layer) -> list[Tensor] | None:
    """None if it has none of our layers."""
    ours = [layer for layer in model.sublayers(include_self=True) if hasattr(layer, "_self_synchronised_tables")]
    return [table for layer in ours for table in layer._self_synchronised_tables()] if ours else None


def init(stock: Callable[..., None], self: Any, layers: Any, *args: Any, **kwargs: Any) -> None:
    """Keeps tables in host memory out of the first broadcast, where NCCL would refuse them."""
    if paddle.get_device() != "cpu" and exchange.world_size() > 1 and isinstance(layers, paddle.nn.Layer):
        for table in _tables_of(layers) or ():
            if table.place.is_cpu_place() and not getattr(table, "no_sync", False):
                setattr(table, _TAKEN, True)
                table.no_sync = True
    stock(self, layers, *args, **kwargs)


def init_reducer(stock: Callable[..., None], self: Any) -> None:
    """It runs after the first broadcast, which `no_sync` would have skipped if set earlier."""
    _replicate(self, (tables := _tables_of(self)) or [])
    is_all_ours = all(getattr(weight, "no_sync", False) or not weight.trainable for weight in self.parameters())
    if tables is not None and is_all_ours:
        self._reducer = _NoReducer()
    else:
        stock(self)
