"""The beginning and end of each backward pass.

Paddle's hook for a pass's end would not do: it also fires when a nested pass ends, and outlives a failed one.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from .._errors import ArgumentValueError
from .._ops.embedding_bag import Use
from .._paddle.amp import without_auto_cast
from .._tables import gradients, lookup, view
from .._tables.fused import FusedOptimizer
from .._tables.parameter import Table
from .._tables.state import BackwardPass, running, state_of
from . import optimizers, scaling


def backward(stock: Callable[..., None], tensors: Any, upstream: Any, retain_graph: bool, *rest: Any) -> None:
    """A pass that fails adds no rows. One inside another, as in `recompute`, leaves what it records to that one."""
    outer = running.current
    own = dataclasses.replace(outer, keeps_graph=retain_graph) if outer else BackwardPass(retain_graph)
    with running.during(own):
        stock(tensors, upstream, retain_graph, *rest)
    if not outer and (own.uses or own.replicas or own.fused):
        with paddle.no_grad():
            without_auto_cast(_finish, own)


def _finish(own: BackwardPass) -> None:
    _add(own.uses)
    for replicas in sorted(own.replicas, key=lambda each: each.order):
        replicas.finish_pass()
    for fused, uses in own.fused.items():
        _finish_fused(fused, uses)


def _add(uses: list[Use]) -> None:
    for table, rows in gradients.rows_by_table(uses):
        if state_of(table).hooks:  # They were registered after the lookup.
            with running.during(BackwardPass(False)):
                table.backward(lookup.for_hooks(table, rows))
        else:
            gradients.add(table, rows)


def _finish_fused(fused: FusedOptimizer, uses: list[Use]) -> None:
    """A fused update waits for whoever steps the table: an optimizer that holds it, or else a scaler."""
    tables = fused.trained_tables()
    free, scaler = optimizers.not_held(tables), scaling.current_round()
    if any(state_of(table).hooks for table in tables):
        _add(uses)
    elif scaler or len(free) < len(tables):
        fused.keep(uses)
    else:
        return fused.update(uses)
    if scaler and (free or not tables):
        scaler.scaled[fused] = free
    elif free:
        fused.use_up(free)


def grad(stock: Callable[..., list[Any]], outputs: Any, inputs: Any, *options: Any) -> list[Any]:
    """`paddle.grad` returns gradients, and changes nothing."""
    upstream, retain_graph, create_graph, only_inputs, allow_unused, *rest = options
    asked = {id(value) for value in inputs if isinstance(value, Table)}
    own = BackwardPass(retain_graph, create_graph, asked)
    with running.during(own):
        settings = upstream, retain_graph, create_graph, only_inputs, allow_unused or bool(asked), *rest
        results: list[Tensor | None] = stock(outputs, [*inputs, *lookup.anchors_of(asked)], *settings)[: len(inputs)]
    if not asked:
        return results
    with paddle.no_grad():
        touched = {id(table): rows for table, rows in without_auto_cast(gradients.rows_by_table, own.uses)}
    for place, (value, dense) in enumerate(zip(inputs, results)):
        if (rows := touched.get(id(value))) and dense is None:
            results[place] = view.on_its_own(value, rows)
        elif rows and dense is not None:
            results[place] = dense + gradients.as_dense(value.detach(), rows)
        elif dense is None and not allow_unused:
            raise ArgumentValueError(
                f"grad: inputs[{place}] got no gradient; set allow_unused=True to have None for it"
            )
    return results
