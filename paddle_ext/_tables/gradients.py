"""A table's `.grad`: adding rows to it, reading it, and making it dense. Its rows are sorted, and each appears once."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from .._ops import embedding_bag as op
from .._ops.embedding_bag import RowGradient
from .._paddle import autograd
from .._paddle.stock import set_rows, take_rows, widen
from .._paddle.tensors import moved_to, selected_values
from .._paddle.weak_tensor_map import WeakTensorMap
from .state import BackwardPass, find_state, running, state_of

_rows: WeakTensorMap[RowGradient] = WeakTensorMap()


def as_selected_rows(table: Tensor, gradient: RowGradient) -> Tensor:
    selected = op.selected_rows(gradient, table.shape[0])
    _rows.set(selected, gradient)
    return selected


def rows_of(gradient: Tensor | None) -> RowGradient | None:
    """For what `read` and `as_selected_rows` return."""
    return _rows.get(gradient)


def add_to_dense(table: Tensor, dense: Tensor | None, gradient: RowGradient) -> Tensor:
    """In place, where it can be. None stands for zeros."""
    rows, values = gradient
    if dense is None:
        dense = moved_to(paddle.zeros_like(table), table.place)
    else:
        dense = dense.contiguous()
        values = widen(take_rows(dense, rows)) + widen(values)
    set_rows(dense, rows, values)
    return dense


def _parts(table: Tensor, selected: Tensor) -> list[RowGradient]:
    """The parts of the row-sparse gradient that Paddle holds, which a stock op or the user may have replaced."""
    parts, values = state_of(table).parts, selected_values(selected)
    if parts and parts[-1].values.data_ptr() == values.data_ptr():
        return parts
    rows = paddle.to_tensor(selected.rows(), "int64", paddle.CPUPlace())
    return [op.sum_rows(table, [RowGradient(rows, values)])]


def _store(table: Tensor, parts: list[RowGradient]) -> Tensor:
    state_of(table).parts = parts
    selected = as_selected_rows(table, parts[-1])
    autograd.set_gradient(table, selected)
    return selected


def store(table: Tensor, gradient: RowGradient) -> None:
    _store(table, [gradient])


def read(table: Tensor) -> Tensor | None:
    """The whole gradient."""
    held = autograd.held_gradient(table)
    if held is None or not held.is_selected_rows() or not is_watched(table):
        return held
    parts = _parts(table, held)
    if parts is not state_of(table).parts or len(parts) > 1:
        return _store(table, [op.merge_rows(table, parts)])
    _rows.set(held, parts[0])
    return held


def make_dense(table: Tensor) -> Tensor | None:
    held = read(table)
    if rows := rows_of(held):
        held = add_to_dense(table, None, rows)
        state_of(table).parts = []
        autograd.set_gradient(table, held)
    return held


def warn_of_dense(user: str, tables: Sequence[Tensor]) -> None:
    """Once for each table."""
    new = [table for table in tables if not state_of(table).warned]
    for table in new:
        state_of(table).warned = True
    if new:
        warnings.warn(
            f"paddle_ext: {user} cannot take a row-sparse gradient (from sparse=True or a collection), so it gets a "
            f"dense one for {', '.join(table.name for table in new):.200}. That costs as much as the whole table.",
            stacklevel=3,
        )


def forget(table: Tensor) -> None:
    """The gradient is about to be cleared."""
    if state := find_state(table):
        state.parts, state.cleared = [], True


def prepare_to_assign(table: Tensor) -> None:
    """Paddle copies into the gradient that is there, whatever its kind."""
    if state := find_state(table):
        state.parts, state.cleared = [], False
        held = autograd.held_gradient(table)
        if held is not None and held.is_selected_rows():
            autograd.set_gradient(table, None)


def is_watched(table: Tensor) -> bool:
    state = find_state(table)
    return state is not None and state.anchor is not None


def watch(table: Tensor) -> Tensor:
    """Prepares a trainable leaf for row-sparse gradients, and returns its anchor."""
    state = state_of(table)
    if state.anchor is None:
        state.anchor = paddle.to_tensor(0.0, place=paddle.CPUPlace(), stop_gradient=False)
        reference = weakref.ref(table)
        table.register_hook(lambda gradient: _before_another_op_adds(reference(), gradient))
    return state.anchor


def _before_another_op_adds(table: Tensor | None, gradient: Tensor | None) -> None:
    """Paddle adds a dense gradient to a row-sparse one wrongly, and would see only the last part."""
    current = running.current
    if table is None or gradient is None or current is None or current.asked is not None:
        return
    held = read(table) if gradient.is_selected_rows() else make_dense(table)
    if held is not None and not held.is_selected_rows() and not held.is_contiguous():
        autograd.set_gradient(table, held.contiguous())
    state = state_of(table)
    state.cleared = False
    current.reached_by_other_ops.add(id(table))
    if state.replicas:
        current.replicas.add(state.replicas)


class _Deliver(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, gradients: list[RowGradient], *tables: Tensor) -> Tensor:
        ctx.gradients = tuple(as_selected_rows(*pair) for pair in zip(tables, gradients))
        return paddle.to_tensor(0.0, place=paddle.CPUPlace())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        return ctx.gradients


def add(new: list[tuple[Tensor, RowGradient]]) -> None:
    """Adds rows to some tables' gradients. They go through autograd, so that the tables' hooks see them."""
    if not new:
        return
    tables = [table for table, _ in new]
    earlier = [None if state_of(table).cleared else autograd.held_gradient(table) for table in tables]
    for table in tables:
        autograd.set_gradient(table, None)
    with paddle.enable_grad(), running.during(BackwardPass(asked=set())):
        _Deliver.apply([gradient for _, gradient in new], *tables).backward()
    for (table, gradient), held in zip(new, earlier):
        state_of(table).cleared = False
        _accumulate(table, held, gradient.rows)


def _accumulate(table: Tensor, earlier: Tensor | None, rows: Tensor) -> None:
    arrived = autograd.held_gradient(table)
    parts = _parts(table, earlier) if earlier is not None and earlier.is_selected_rows() else []
    dense = None if parts else earlier
    if arrived is not None and arrived.is_selected_rows():
        parts = [*parts, RowGradient(rows, selected_values(arrived))]
    elif arrived is not None:  # A hook made it dense.
        dense = arrived if dense is None else dense + arrived
    if dense is not None:
        state_of(table).parts = []
        autograd.set_gradient(table, add_to_dense(table, dense, op.merge_rows(table, parts)) if parts else dense)
    elif sum(part.rows.shape[0] for part in parts[1:]) > table.shape[0]:
        _store(table, [op.merge_rows(table, parts)])
    elif parts:
        state_of(table).parts = parts  # Merging at every batch would take quadratic time.
        if arrived is None:
            _store(table, parts)
