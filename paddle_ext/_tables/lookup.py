"""Lookups whose backward pass records only the rows that were used. They are eager only."""

from __future__ import annotations

from typing import Any, Protocol

import paddle
from paddle import Tensor

from .._ops import embedding_bag as op
from .._ops.embedding_bag import Bags, Use
from .._paddle.py_layer import refuse_second_backward, refuse_second_derivative
from .._paddle.tensors import is_eager
from . import end_of_backward, gradients, versions
from .fused import FusedOptimizer
from .state import BackwardPass, running, state_of


def can_take_rows(table: Tensor) -> bool:
    """Rows cannot flow on through another op, nor through DataParallel's reducer."""
    end_of_backward.install()  # Now, in case this is the first run of a block that a backward pass will recompute.
    if not (is_eager(table) and paddle.is_grad_enabled() and table.is_leaf and not table.stop_gradient):
        return False
    state = state_of(table)
    return state.replicas is not None or not state.under_data_parallel


class Pass(Protocol):
    def forward(self) -> Tensor: ...

    def backward(self, current: BackwardPass, out_grad: Tensor, scale: float, for_weights: bool) -> Tensor | None:
        """Records the tables' gradients times `scale`, and returns the per-sample weights'."""


class Lookup:
    """One forward pass through some tables, kept for its backward pass."""

    def __init__(self, tables: list[Tensor], bags: Bags, trains: bool, fused: FusedOptimizer | None) -> None:
        self.tables, self.bags, self.fused = tables, bags, fused
        self.trains = trains and not all(table.stop_gradient for table in tables)

    def forward(self) -> Tensor:
        with versions.rescaling(self.tables[0], self.bags):
            out, self.saved = op.look_up_tables(self.tables, self.bags, self.trains)
        self.check_unchanged = versions.guard(self.tables, self.bags)
        return out

    def backward(self, current: BackwardPass, out_grad: Tensor, scale: float, for_weights: bool) -> Tensor | None:
        self.check_unchanged()
        if self.trains and self.fused and current.asked is None:
            current.fused.setdefault(self.fused, []).append(Use(self.saved, out_grad, scale))
        elif self.trains and (current.asked is None or not current.asked.isdisjoint(map(id, self.tables))):
            current.uses.append(Use(self.saved, out_grad, scale))
            current.replicas.update(filter(None, (state_of(table).replicas for table in self.tables)))
        return self.saved.weights_gradient(out_grad) if for_weights else None


class _Differentiable(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, lookup: Pass, weights: Tensor | None, *anchors: Tensor) -> Tensor:
        ctx.lookup, ctx.for_weights, ctx.anchors = lookup, weights is not None, len(anchors)
        return lookup.forward()

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> Any:
        refuse_second_derivative("embedding_bag")
        if running.current is None:
            raise RuntimeError("embedding_bag: with sparse=True, use Tensor.backward, autograd.backward or paddle.grad")
        weights_grad = ctx.lookup.backward(running.current, out_grad, 1.0, ctx.for_weights)
        nothing = (None,) * ctx.anchors
        return (weights_grad, *nothing) if ctx.for_weights else nothing


def attach(lookup: Pass, weights: Tensor | None, tables: list[Tensor], *more_anchors: Tensor) -> Tensor:
    """Runs a lookup under autograd."""
    end_of_backward.install()
    anchors = [gradients.watch(table) for table in tables if not table.stop_gradient]
    trained_weights = None if weights is None or weights.stop_gradient else weights
    out = _Differentiable.apply(lookup, trained_weights, *anchors, *more_anchors)
    return refuse_second_backward("embedding_bag with sparse=True, or a collection", out, lookup)


def look_up(tables: list[Tensor], bags: Bags, trains: bool = True, fused: FusedOptimizer | None = None) -> Tensor:
    return attach(Lookup(tables, bags, trains and paddle.is_grad_enabled(), fused), bags.weights, tables)


def look_up_and_rescale(table: Tensor, bags: Bags) -> Tensor:
    """With `max_norm`, and a dense gradient."""
    with versions.rescaling(table, bags):
        out = op.embedding_bag(table, bags)
    if not out.stop_gradient:
        check_unchanged = versions.guard([table], bags)
        out.register_hook(lambda _: check_unchanged())
    return out
