"""The beginning and end of each backward pass."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from .._errors import ArgumentValueError
from .._ops import embedding_bag as op
from .._ops.embedding_bag import RowGradient, Use
from .._paddle import autograd
from .._paddle.amp import without_auto_cast
from . import gradients, view
from .state import BackwardPass, find_state, running, state_of


def _rows_by_table(uses: list[Use]) -> dict[int, tuple[Tensor, RowGradient]]:
    """By the `id` of each trained table that was touched."""
    found: dict[int, tuple[Tensor, list[RowGradient]]] = {}
    for use in op.join_uses(uses):
        for table, rows in zip(use.lookup.tables, use.lookup.row_gradients(use.out_grad, use.scale)):
            if rows and gradients.is_watched(table) and not table.stop_gradient:
                found.setdefault(id(table), (table, []))[1].append(rows)
    return {key: (table, op.merge_rows(table, parts)) for key, (table, parts) in found.items()}


def _backward(run: Callable[[], None]) -> None:
    """A pass that fails changes no table. One inside another, as in `recompute`, leaves exchanges and updates to it."""
    outer = running.current
    if outer is not None and outer.asked is not None:
        return run()
    own = BackwardPass() if outer is None else dataclasses.replace(outer, uses=[])
    with running.during(own):
        run()
    if not (own.uses or own.replicas or own.fused):
        return
    with running.during(None), paddle.no_grad():
        without_auto_cast(_settle, own, outer)


def _settle(own: BackwardPass, outer: BackwardPass | None) -> None:
    rows = _rows_by_table(own.uses)
    gradients.add([(table, touched) for table, touched in rows.values() if not state_of(table).replicas])
    if outer is not None:
        outer.uses += [op.as_use(table, [touched]) for table, touched in rows.values() if state_of(table).replicas]
        return
    for replicas in sorted(own.replicas, key=lambda each: each.order):
        replicas.average({key: touched for key, (_, touched) in rows.items()}, own.reached_by_other_ops)
    for optimizer in sorted(own.fused, key=lambda each: each.order):
        optimizer.apply(own.fused[optimizer], own.scaler)


def _grad(run: Callable[[list[Tensor], bool], list[Any]], inputs: list[Tensor], allow_unused: bool) -> list[Any]:
    """`paddle.grad` returns gradients, and changes nothing."""
    tables = [value for value in inputs if gradients.is_watched(value)]
    own = BackwardPass({id(table) for table in tables})
    with running.during(own):
        results = run([*inputs, *map(gradients.watch, tables)], allow_unused or bool(tables))[: len(inputs)]
    with running.during(None), paddle.no_grad():
        rows = _rows_by_table(own.uses)
    for place, value in enumerate(inputs):
        if id(value) in rows and results[place] is None:
            results[place] = view.returned(*rows[id(value)])
        elif id(value) in rows:
            results[place] = gradients.add_to_dense(value, results[place].detach().clone(), rows[id(value)][1])
        elif tables and results[place] is None and not allow_unused:
            raise ArgumentValueError(
                f"grad: inputs[{place}] got no gradient; set allow_unused=True to have None for it"
            )
    return results


@functools.cache
def install() -> None:
    """The wrappers are permanent, because tables need them after `unpatch()` too. Other tensors are not affected."""
    autograd.surround_passes(_backward, _grad)
    autograd.intercept_gradients(
        find_state,
        {"grad": view.gradient_of, "grad_": view.writable_gradient_of},
        gradients.read,
        gradients.prepare_to_assign,
        gradients.forget,
    )
    autograd.intercept_norms(view.dense_form)
