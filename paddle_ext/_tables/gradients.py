"""A table's gradient: adding rows to it, reading it as rows, and making it dense.

It is either rows, and Paddle then holds only a mark, or dense, and Paddle holds all of it.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from .._ops import embedding_bag as op
from .._ops.embedding_bag import RowGradient, Use
from .._paddle.autograd import held_gradient, is_marked, mark, set_gradient
from .._paddle.stock import set_rows, take_rows, widen
from .._paddle.tensors import as_dtype, dtype_of, moved_to, selected_values
from .state import lock, state_of


def rows_by_table(uses: list[Use]) -> list[tuple[Tensor, RowGradient]]:
    """The sum of the uses' gradients, for each trained table that they touch."""
    found: dict[int, tuple[Tensor, list[RowGradient]]] = {}
    for use in op.join_uses(uses):
        for table, rows in zip(use.lookup.tables, use.lookup.row_gradients(use.out_grad, use.scale)):
            if rows and not table.stop_gradient:
                found.setdefault(id(table), (table, []))[1].append(rows)
    return [(table, op.merge_rows(table, parts)) for table, parts in found.values()]


def as_dense(table: Tensor, gradient: RowGradient | None, onto: Tensor | None = None) -> Tensor:
    """The rows, added to zeros or, in place where it can be, to `onto`."""
    dense = moved_to(paddle.zeros_like(table), table.place) if onto is None else onto.contiguous()
    if gradient:
        rows, values = gradient
        set_rows(
            dense, rows, values if onto is None or not len(rows) else widen(take_rows(dense, rows)) + widen(values)
        )
        if state_of(table).fused():
            state_of(table).touched.append(rows)
    return dense


def as_rows(table: Tensor, dense: Tensor | None) -> RowGradient | None:
    """For a fused table: the rows that lookups touched, and any others whose gradient is not zero."""
    if dense is None:
        return None
    values = widen(dense).numpy()
    rows = np.unique(np.concatenate([np.flatnonzero(values.any(1)), *(r.numpy() for r in state_of(table).touched)]))
    listed = paddle.to_tensor(rows, "int64", paddle.CPUPlace())
    if not rows.size:
        return op.no_rows(table) if state_of(table).touched else None
    return RowGradient(listed, as_dtype(take_rows(dense, listed), dtype_of(table)))


def is_row_sparse(table: Tensor) -> bool:
    """Whether the gradient is rows, or there is none."""
    _catch_up(table)
    held = held_gradient(table)
    if held is None or not held.is_selected_rows():
        return held is None
    rows = paddle.to_tensor(held.rows(), "int64", paddle.CPUPlace())  # Paddle's own sparse Embedding used the table.
    state_of(table).parts = [op.sum_rows(table, [RowGradient(rows, selected_values(held))])] if len(rows) else []
    mark(table)
    return True


def add(table: Tensor, gradient: RowGradient) -> None:
    state = state_of(table)
    with lock:
        if not is_row_sparse(table):
            return set_gradient(table, as_dense(table, gradient, held_gradient(table)))
        mark(table)
        state.parts.append(gradient)
        # Merging at every batch would take quadratic time, and never merging would take unbounded memory.
        if sum(part.rows.shape[0] for part in state.parts[1:]) > table.shape[0]:
            state.parts = [op.merge_rows(table, state.parts)]


def rows_of(table: Tensor) -> RowGradient | None:
    """The whole gradient, if it is row-sparse."""
    state = state_of(table)
    with lock:
        if not is_row_sparse(table):
            return None
        if fused := state.fused():
            fused.deliver()
        if len(state.parts) > 1:
            state.parts = [op.merge_rows(table, state.parts)]
        return state.parts[0] if state.parts else None


def make_dense(table: Tensor, user: str | None) -> Tensor | None:
    """From now until it is cleared, Paddle holds the gradient. The warning names `user`, if there is one."""
    with lock:
        if rows := rows_of(table):
            if user:
                warn_of_dense(user, [table])
            _store_dense(table, dense_copy(table, rows))
        elif held_gradient(table) is None:
            set_gradient(table, None)  # Paddle may go on to add to it, or assign it.
        return held_gradient(table)


def dense_copy(table: Tensor, gradient: RowGradient) -> Tensor:
    """Of what `rows_of` gave. Once a copy has been lent, it is always that one."""
    if not (lent := state_of(table).lent):
        return as_dense(table, gradient)
    for copy in lent:
        set_rows(copy, *gradient)
    return lent[0]


def _store_dense(table: Tensor, dense: Tensor) -> None:
    state = state_of(table)
    set_gradient(table, dense)
    state.parts, state.lent = [], None
    if (view := state.view()) is not None:
        view.become(dense)


def _catch_up(table: Tensor) -> None:
    """Heeds what the user did without our knowledge: a clearing from C++, or a write to a lent copy."""

    def are_equal(a: Tensor, b: Tensor) -> bool:  # Paddle does not count every kind of write.
        return bool(a.numpy().tobytes() == b.numpy().tobytes())

    state = state_of(table)
    if not is_marked(table) and held_gradient(table) is None:
        _forget_rows(table)
    elif state.lent and not are_equal(*state.lent):
        (written, before), state.lent = state.lent, None
        if not are_equal(before, as_dense(table, op.merge_rows(table, state.parts))):
            raise RuntimeError(f"{table.name}: a view of its gradient was written to, but the gradient had changed")
        _store_dense(table, written)


def _forget_rows(table: Tensor) -> None:
    state = state_of(table)
    if (view := state.view()) is not None:
        view.leave_table()
    if fused := state.fused():
        fused.drop(table)
    state.parts, state.touched, state.lent, state.view = [], [], None, lambda: None


def clear(table: Tensor) -> None:
    with lock:
        _forget_rows(table)
        set_gradient(table, None)


def warn_of_dense(user: str, tables: Sequence[Tensor]) -> None:
    """Once for each table."""
    new = [table for table in tables if not state_of(table).warned]
    for table in new:
        state_of(table).warned = True
    if new:
        warnings.warn(
            f"paddle_ext: {user} cannot take a row-sparse gradient (from sparse=True or a collection), so it gets a "
            f"dense one for {', '.join(table.name for table in new):.200}. That costs as much as the whole table.",
            stacklevel=4,
        )
