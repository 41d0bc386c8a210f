"""Lookups whose backward pass records only the rows that were used. They are eager only."""

from __future__ import annotations

import functools
import weakref
from typing import Protocol

import paddle
from paddle import Tensor

from .._ops import embedding_bag as op
from .._ops.embedding_bag import Bags, RowGradient, Use
from .._paddle.amp import without_auto_cast
from .._paddle.autograd import detour, view_of
from .._paddle.tensors import dtype_of
from . import gradients, versions
from .fused import FusedOptimizer
from .state import BackwardPass, lock, running, state_of

_links: weakref.WeakSet[_Link] = weakref.WeakSet()


class Pass(Protocol):
    tables: list[Tensor]
    bags: Bags
    trains: bool

    def forward(self) -> Tensor: ...

    def backward(self, out_grad: Tensor, scale: float, for_weights: bool) -> tuple[list[Use], Tensor | None]:
        """What gives the tables' gradients times `scale`, and the per-sample weights' gradient."""


class Lookup:
    """One forward pass through some tables, kept for its backward pass."""

    def __init__(self, tables: list[Tensor], bags: Bags, trains: bool) -> None:
        self.tables, self.bags = tables, bags
        self.trains = trains and not all(table.stop_gradient for table in tables)

    def forward(self) -> Tensor:
        with versions.rescaling(self.tables[0], self.bags):
            out, self.saved = op.look_up_tables(self.tables, self.bags, self.trains)
        self.check_unchanged = versions.guard(self.tables, self.bags)
        return out

    def backward(self, out_grad: Tensor, scale: float, for_weights: bool) -> tuple[list[Use], Tensor | None]:
        self.check_unchanged()
        uses = [Use(self.saved, out_grad, scale)] if self.trains else []
        return uses, self.saved.weights_gradient(out_grad) if for_weights else None


@functools.cache
def _zero(dtype: str = "float32") -> Tensor:
    return paddle.to_tensor(0.0, dtype, paddle.CPUPlace())


class _Link:
    """A lookup's place in autograd. `anchor` is a leaf that stands for the tables, which get no gradient from Paddle.

    A table that has hooks is the exception. They are code that we do not know, so Paddle brings them a dense gradient.
    """

    def __init__(self, lookup: Pass, fused: FusedOptimizer | None) -> None:
        self.lookup: Pass | None = lookup
        self.fused, self.tables, self.anchor = fused, lookup.tables, _zero().detach()
        self.anchor.stop_gradient = False
        self.hooked = [t for t in self.tables if lookup.trains and state_of(t).hooks and not t.stop_gradient]
        weights = lookup.bags.weights
        self.for_weights = weights is not None and not weights.stop_gradient
        self.handed_on: dict[int | None, Tensor | None] = {}  # By a hooked table's `id`, and the weights' under None.

    def attach(self, out: Tensor, weights: Tensor | None) -> Tensor:
        sources = {id(table): table for table in self.hooked} | ({None: weights} if self.for_weights else {})
        links = [detour(value, _zero(), functools.partial(self._hand_on, key)) for key, value in sources.items()]
        joined = paddle.add_n([self.anchor, *links]) if links else self.anchor
        if dtype_of(out) != "float32":  # Paddle casts a gradient to its source's type, before any hook sees it.
            joined = detour(joined, _zero(dtype_of(out)), lambda _: _zero())
        # The view comes last, so that the user's hooks on the output run before ours.
        return view_of(detour(joined, out, functools.partial(without_auto_cast, self._backward)))

    def _hand_on(self, key: int | None, _: Tensor) -> Tensor:
        return self.handed_on.pop(key)

    def _backward(self, out_grad: Tensor) -> Tensor:
        current, lookup = running.current, self.lookup
        if current is None:
            raise RuntimeError("embedding_bag: with sparse=True, use Tensor.backward, autograd.backward or paddle.grad")
        if current.creates_graph:
            raise NotImplementedError("embedding_bag: there is no second derivative, so create_graph must be False")
        if lookup is None:
            raise RuntimeError("embedding_bag: a second backward pass needs retain_graph=True in the first")
        if not current.keeps_graph:
            self.lookup = None
        with paddle.no_grad():
            uses, self.handed_on[None] = lookup.backward(out_grad, 1.0, self.for_weights)
            self._record(current, uses)
        return _zero(dtype_of(out_grad))

    def _record(self, current: BackwardPass, uses: list[Use]) -> None:
        if self.hooked:
            touched = {id(table): (table, rows) for table, rows in gradients.rows_by_table(uses)}
            for table in self.hooked:
                self.handed_on[id(table)] = for_hooks(table, touched.pop(id(table), (table, None))[1])
            uses = [op.as_use(table, [rows]) for table, rows in touched.values()]
        if current.asked is not None:
            current.uses += [] if current.asked.isdisjoint(map(id, self.tables)) else uses
        elif self.fused:  # A rank that holds no table is listed too, since it has a say in skipping a step.
            current.fused.setdefault(self.fused, []).extend(uses)
        else:
            current.uses += uses
            current.replicas.update(filter(None, (state_of(table).replicas for table in self.tables)))


def for_hooks(table: Tensor, rows: RowGradient | None) -> Tensor:
    gradients.warn_of_dense("a hook on the table", [table])
    return gradients.as_dense(table, rows)


def anchors_of(asked: set[int]) -> list[Tensor]:
    """Of the lookups, still in some graph, in any table whose `id` is given."""
    with lock:
        return [link.anchor for link in _links if link.lookup and not asked.isdisjoint(map(id, link.tables))]


def run(lookup: Pass, fused: FusedOptimizer | None = None) -> Tensor:
    """Runs a lookup, under autograd if that is recording."""
    with paddle.no_grad():
        out = lookup.forward()
    if not paddle.is_grad_enabled():
        return out
    link = _Link(lookup, fused)
    with lock:
        _links.add(link)
    return link.attach(out, lookup.bags.weights)


def look_up_and_rescale(table: Tensor, bags: Bags) -> Tensor:
    """With `max_norm`, and a dense gradient."""
    with versions.rescaling(table, bags):
        out = op.embedding_bag(table, bags)
    if not out.stop_gradient:
        check_unchanged = versions.guard([table], bags)
        out.register_hook(lambda _: check_unchanged())
    return out
