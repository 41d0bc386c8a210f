"""The twins of the lookups: several tables, `max_norm`, quantised rows, row-sparse gradients and fused updates."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ..._paddle.autograd import set_gradient
from ..._paddle.stock import (
    concat,
    contents_writer,
    keep,
    row_writer,
    scalar,
    set_rows,
    take_rows,
    together,
    widen,
    write_together,
)
from ..._paddle.tensors import as_dtype, dtype_of, is_eager
from ..grid import column
from .bags import Bags, FusedStep, RowGradient, TableStep, check_bags
from .optimizers import OPTIMIZERS
from .rounding import round_stochastically
from .twin_batch import Batch
from .twin_lookup import Lookup, RowUses


def _renormed(rows: Tensor, max_norm: float, norm_type: float) -> Tensor:
    unit = rows.abs().max(1, keepdim=True)
    length = unit
    if norm_type != math.inf:
        order = scalar(norm_type, rows.dtype)
        length = unit * ((rows / keep(unit > 0, unit, 1)).abs() ** order).sum(1, keepdim=True) ** (1 / order)
    limit = scalar(max_norm, rows.dtype)
    return rows * keep(length > limit, limit / (length + scalar(1e-7, rows.dtype)), 1)


def _prepare(tables: list[Tensor], bags: Bags) -> tuple[Batch, list[tuple[int, Lookup]]]:
    """The batch, and each feature's table and lookup. Only a single table can have `max_norm`."""
    if is_eager(tables[0]):
        check_bags(bags, [table.shape[0] for table in tables])
    if bags.max_norm < math.inf and (table := tables[0]).shape[1]:
        rows = bags.ids.astype("int64").flatten()
        with paddle.no_grad():
            set_rows(table, rows, _renormed(widen(take_rows(table, rows)), bags.max_norm, bags.norm_type))
    batch = Batch(bags)
    return batch, [(table, Lookup(batch, feature)) for feature, table in enumerate(batch.layout.tables)]


def collection(tables: list[Tensor], bags: Bags) -> Tensor:
    # The gradients from a table's several features must be added before they are rounded.
    shared = {t for t, table in enumerate(tables) if bags.layout().tables.count(t) > 1 and not table.stop_gradient}
    read = [widen(table) if t in shared else table for t, table in enumerate(tables)]
    batch, lookups = _prepare(tables, bags)
    out = batch.output([lookup.reduce(lookup.gather_wide(read[t])) for t, lookup in lookups])
    return as_dtype(out, dtype_of(tables[0]))


def _float32_from_bytes(octets: Tensor) -> list[Tensor]:
    """[n, 8] little-endian bytes as two columns of floats, in float64. A graph cannot reinterpret memory.

    Among words with the same sign and exponent, which are the top 9 bits, the value is linear in the word.
    """
    tops = np.arange(512)
    slopes = np.where(tops < 256, 1, -1) * 2.0 ** (np.maximum(tops % 256, 1) - 150)
    lines = paddle.to_tensor(slopes), paddle.to_tensor(slopes * ((tops % 256 > 0) - tops) * 2**23)
    words = paddle.matmul(octets.astype("float64").reshape([-1, 4]), column(256.0 ** np.arange(4), "float64")).flatten()
    top = (words * scalar(2.0**-23, "float64")).astype("int64")
    slope, shift = (paddle.gather(each, top) for each in lines)
    floats = (words * slope + shift).reshape([-1, 2])
    return [floats[:, :1], floats[:, 1:]]


def _dequantized(bits: int, dim: int, packed: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
    codes = packed[:, :-8].astype("float32")
    if bits == 4:
        high = (codes / 16).floor()
        codes = paddle.stack([codes - 16 * high, high], 2).flatten(1)[:, :dim]
    return codes * scales.astype("float32") + offsets.astype("float32")


def quantized_collection(tables: list[Tensor], bags: Bags, bits: int, dims: list[int]) -> Tensor:
    batch, lookups = _prepare(tables, bags)
    packed = [each.gather(tables[t]) for t, each in lookups]
    rows = zip(lookups, packed, *together(_float32_from_bytes, [each[:, -8:] for each in packed]))
    return batch.output([each.reduce(_dequantized(bits, dims[t], *parts)) for (t, each), *parts in rows])


@dataclass
class _TableLookup:
    """A small graph of its own, whose leaves are the gathered rows and the weights."""

    tables: list[Tensor]
    out: Tensor
    gathered: list[list[tuple[Tensor, Tensor]]]  # By table, each of its features' ids and rows.
    weights: Tensor | None
    upstream: Tensor | None = None  # What the leaves' gradients came from.

    def _differentiate(self, out_grad: Tensor) -> None:
        """Through `backward`, since `paddle.grad` crashes inside another `paddle.grad`."""
        if out_grad is not self.upstream:
            for leaf in [rows for leaves in self.gathered for _, rows in leaves] + [self.weights]:
                if leaf is not None:
                    set_gradient(leaf, None)
            self.out.backward(widen(out_grad).detach(), retain_graph=True)
            self.upstream = out_grad

    def with_own_inputs(self) -> _TableLookup:
        return self  # The graph holds copies.

    def weights_gradient(self, out_grad: Tensor) -> Tensor:
        assert self.weights is not None
        self._differentiate(out_grad)
        return paddle.zeros_like(self.weights) if self.weights.grad is None else self.weights.grad

    def _wide_gradients(self, out_grad: Tensor, scale: float) -> list[RowGradient | None]:
        self._differentiate(out_grad)
        return [_merged(leaves, scale) for leaves in self.gathered]

    def row_gradients(self, out_grad: Tensor, scale: float) -> list[RowGradient | None]:
        dtype = dtype_of(self.tables[0])
        return [g and RowGradient(g.rows, as_dtype(g.values, dtype)) for g in self._wide_gradients(out_grad, scale)]

    def update(self, out_grad: Tensor, scale: float, step: FusedStep) -> None:
        each = zip(self.tables, self._wide_gradients(out_grad, scale), step.tables)
        updates = [_update(table, rows, step, own) for table, rows, own in each if rows and not table.stop_gradient]
        write_together(writer for writers in updates for writer in writers)


def _merged(leaves: list[tuple[Tensor, Tensor]], scale: float) -> RowGradient | None:
    """The sum of their gradients, without the sentinels'."""
    parts = [(ids[1:], rows.grad.detach()[1:]) for ids, rows in leaves if len(ids) > 1 and rows.shape[1]]
    if not parts:
        return None
    ids, grads = map(concat, zip(*parts))
    uses = RowUses(ids)
    sums = uses.sum(grads)
    return RowGradient(uses.rows, sums if scale == 1 else sums * scalar(scale, sums.dtype))


def _update(table: Tensor, gradient: RowGradient, step: FusedStep, own: TableStep) -> list[Callable[[], Any]]:
    """Changes nothing yet, and returns the writes."""
    rows, grad = gradient
    old = widen(take_rows(table, rows))
    if own.l1 or own.l2:
        grad = grad + old.sign() * scalar(own.l1, old.dtype) + old * scalar(own.l2, old.dtype)
    before = [paddle.gather(state, rows) for state in own.states]
    direction, after = OPTIMIZERS[step.optimizer].twin(grad, before, step.betas, own.steps.item() + 1)
    kept = scalar(1 - own.learning_rate * step.weight_decay, old.dtype)
    new = old * kept - direction * scalar(own.learning_rate, old.dtype)
    if old.dtype != table.dtype:
        new = round_stochastically(new, dtype_of(table), own.steps.item(), own.number, rows)
    writers = [row_writer(whole, rows, part) for whole, part in zip([table, *own.states], [new, *after])]
    return [*writers, contents_writer(own.steps, own.steps + 1)]


def look_up_tables(tables: list[Tensor], bags: Bags) -> tuple[Tensor, _TableLookup]:
    with paddle.enable_grad():
        weights = None if bags.weights is None else bags.weights.detach()
        if weights is not None:
            weights.stop_gradient = False
        gathered: list[list[tuple[Tensor, Tensor]]] = [[] for _ in tables]
        outs = []
        batch, lookups = _prepare(tables, bags._replace(weights=weights))
        for table, lookup in lookups:
            rows = widen(lookup.gather(tables[table].detach()))
            rows.stop_gradient = False
            gathered[table].append((lookup.ids, rows))
            outs.append(lookup.reduce(rows))
        out = batch.output(outs)
    return as_dtype(out.detach().clone(), dtype_of(tables[0])), _TableLookup(tables, out, gathered, weights)
