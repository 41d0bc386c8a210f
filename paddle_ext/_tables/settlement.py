"""The beginning and end of each backward pass."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from .._errors import ArgumentValueError
from .._ops import embedding_bag as op
from .._paddle import autograd
from . import gradients, view
from .state import BackwardPass, find_state, running, state_of


def _add_local_rows(ended: BackwardPass) -> None:
    local = [ended.rows.pop(key) for key, (table, _) in list(ended.rows.items()) if not state_of(table).replicas]
    gradients.add([(table, op.merge_rows(table, parts)) for table, parts in local])


def _backward(run: Callable[[], None]) -> None:
    """A pass that fails changes no table. One inside another, as in `recompute`, leaves exchanges and updates to it."""
    outer = running.current
    if outer is not None and outer.asked is not None:
        return run()
    own = (
        BackwardPass()
        if outer is None
        else BackwardPass(None, {}, outer.reached_by_other_ops, outer.replicas, outer.fused)
    )
    with running.during(own):
        run()
    with running.during(None), paddle.no_grad():
        _add_local_rows(own)
        if outer is not None:
            for key, (table, parts) in own.rows.items():
                outer.rows.setdefault(key, (table, []))[1].extend(parts)
            return
        for replicas in sorted(own.replicas, key=lambda each: each.order):
            replicas.average(own)
        for optimizer in sorted(own.fused, key=lambda each: each.order):
            optimizer.apply(own.fused[optimizer], own.scaler)


def _grad(run: Callable[[list[Tensor], bool], list[Any]], inputs: list[Tensor], allow_unused: bool) -> list[Any]:
    """`paddle.grad` returns gradients, and changes nothing."""
    tables = [value for value in inputs if gradients.is_watched(value)]
    own = BackwardPass({id(table) for table in tables})
    with running.during(own):
        results = run([*inputs, *map(gradients.watch, tables)], allow_unused or bool(tables))[: len(inputs)]
    for place, value in enumerate(inputs):
        if id(value) in own.rows:
            with paddle.no_grad():
                rows, dense = op.merge_rows(*own.rows[id(value)]), results[place]
                results[place] = (
                    view.returned(value, rows) if dense is None else gradients.add_to_dense(value, dense.clone(), rows)
                )
        elif tables and results[place] is None and not allow_unused:
            raise ArgumentValueError(
                f"grad: inputs[{place}] got no gradient; set allow_unused=True to have None for it"
            )
    return results


@functools.cache
def install() -> None:
    """For good, since tables may hold row-sparse gradients from now on. Other tensors are not affected."""
    autograd.surround_passes(_backward, _grad)
    autograd.intercept_gradients(
        find_state,
        {"grad": view.gradient_of, "grad_": view.writable_gradient_of},
        gradients.read,
        gradients.prepare_to_assign,
        gradients.forget,
    )
    autograd.intercept_norms(view.dense_form)
