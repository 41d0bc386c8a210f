"""embedding_bag out of stock ops: each touched row is gathered once, and then once for each id."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor

from ..._paddle import as_dtype, dtype_of, is_eager, wide_dtype
from ..._paddle.stock import (
    append,
    concat,
    distinct,
    keep,
    nonzero,
    positions,
    scalar,
    set_rows,
    size,
    sum_by,
    take_rows,
    widen,
)
from .bags import Bags, FusedStep, RowGradient, TableStep, check_bags, split_features
from .optimizers import OPTIMIZERS
from .rounding import round_stochastically

# As in the kernels, long sums go in runs of this many ids, so that rounding does not grow with the count.
_RUN = 1024


class _Lookup:
    """One table's bags, with a last id that is padding and has a bag of its own."""

    def __init__(self, bags: Bags, height: int) -> None:
        self.bags = bags
        ids = bags.ids.astype("int64").flatten()
        if bags.offsets is None:
            self.shape = [size(bags.ids, axis) for axis in range(bags.ids.ndim - 1)]
            starts = positions(math.prod(self.shape) + 1) * size(bags.ids, -1)
        else:
            starts = bags.offsets.astype("int64")
            starts = starts if bags.include_last_offset else append(starts, size(ids))
            self.shape = [size(starts) - 1]
        self.count, self.ids = size(starts), size(ids)
        places = positions(size(ids) + 1)
        self.bag_of = paddle.searchsorted(starts, places, right=True) - 1
        # A bag's runs end where the place is a multiple of _RUN, and are numbered bag + place // _RUN.
        stretches = size(ids) // _RUN + 1
        self.bag_run_of = self.bag_of + places // _RUN
        first_runs = positions(self.count) + starts // _RUN
        self.bag_of_run = paddle.searchsorted(first_runs, positions(self.count + stretches), right=True) - 1

        ids = append(ids if bags.padding_idx is None else keep(ids != bags.padding_idx, ids, height), height)
        self.real = (ids != height).unsqueeze(1)
        # A row is gathered once for each stretch of _RUN ids that uses it, so its gradient is summed in runs too.
        row_runs, self.row_run_of = distinct(ids * stretches + places // _RUN)
        rows = paddle.unique_consecutive(row_runs // stretches)
        self.row_of_run = paddle.searchsorted(rows, row_runs // stretches)
        self.rows = rows[:-1]

    def gather(self, table: Tensor) -> Tensor:
        return take_rows(table, self.rows)

    def _sum_by_bag(self, values: Tensor) -> Tensor:
        return sum_by(self.bag_of_run, sum_by(self.bag_run_of, values, size(self.bag_of_run)), self.count)

    def reduce(self, touched: Tensor) -> Tensor:
        touched, weights = append(touched, 0), self.bags.weights
        ones = self.real.astype(touched.dtype)
        if self.bags.scale_grad_by_freq:
            uses = sum_by(self.row_of_run, sum_by(self.row_run_of, ones, size(self.row_of_run)), size(touched))
            # The same values, with the slope of `scaled`. An infinity is the same when scaled, and its difference NaN.
            scaled, finite = touched / uses.clip(min=1), touched.isfinite()
            touched = paddle.where(finite, touched.detach() + (scaled - scaled.detach()), scaled)
        values = paddle.gather(paddle.gather(touched, self.row_of_run), self.row_run_of)
        if self.bags.mode in ("max", "min"):
            out = keep(self._sum_by_bag(ones) > 0, self._winners(values))
        else:
            factors = ones if weights is None else keep(self.real, append(weights.reshape([self.ids]), 0).unsqueeze(1))
            out = self._divide(self._sum_by_bag(values * factors), factors)
        return out[:-1].reshape([*self.shape, touched.shape[1]]) if len(self.shape) > 1 else out[:-1]

    def _divide(self, sums: Tensor, factors: Tensor) -> Tensor:
        if self.bags.mode == "sum":
            return sums
        total = self._sum_by_bag(factors if self.bags.mode == "mean" else factors * factors)
        divides = nonzero(total)
        divisor = keep(divides, total, 1)
        return keep(divides, sums / (divisor if self.bags.mode == "mean" else divisor.sqrt()))

    def _winners(self, values: Tensor) -> Tensor:
        """Finds the winner's position and gathers it: segment_max shares ties' gradient and can drop NaN."""

        def largest(x: Tensor) -> Tensor:
            return paddle.geometric.segment_max(x, self.bag_of)

        lowest = float(np.finfo(wide_dtype(values)).min)
        keys = values.detach() if self.bags.mode == "max" else -values.detach()
        nan = keys.isnan()
        keys = keep(self.real & (keys > lowest), keys, lowest)
        has_nan = paddle.gather(largest(nan.astype(keys.dtype)), self.bag_of) > 0
        wins = self.real & ((has_nan & nan) | (~has_nan & (keys >= paddle.gather(largest(keys), self.bag_of))))
        last = size(values) - 1
        from_end = (last - positions(size(values))).unsqueeze(1) * wins.astype("int64")
        return paddle.take_along_axis(values, last - largest(from_end), 0, broadcast=False)


def _renormed(rows: Tensor, max_norm: float, norm_type: float) -> Tensor:
    unit = rows.abs().max(1, keepdim=True)
    length = unit
    if norm_type != math.inf:
        order = scalar(norm_type, rows.dtype)
        length = unit * ((rows / keep(unit > 0, unit, 1)).abs() ** order).sum(1, keepdim=True) ** (1 / order)
    limit = scalar(max_norm, rows.dtype)
    return rows * keep(length > limit, limit / (length + scalar(1e-7, rows.dtype)), 1)


def _prepare(table: Tensor, bags: Bags) -> _Lookup:
    if bags.max_norm < math.inf and table.shape[1]:
        lookup = _Lookup(bags._replace(padding_idx=None), table.shape[0])
        with paddle.no_grad():
            set_rows(table, lookup.rows, _renormed(widen(lookup.gather(table)), bags.max_norm, bags.norm_type))
    return _Lookup(bags, table.shape[0] if table.shape[0] >= 0 else 2**31)


def _prepare_features(tables: list[Tensor], bags: Bags) -> list[tuple[int, _Lookup]]:
    if is_eager(tables[0]):
        check_bags(bags, [table.shape[0] for table in tables])
    return [(table, _prepare(tables[table], part)) for table, part in split_features(bags)]


def collection(tables: list[Tensor], bags: Bags) -> Tensor:
    outs = [lookup.reduce(widen(lookup.gather(tables[t]))) for t, lookup in _prepare_features(tables, bags)]
    return as_dtype(concat(outs, -1), dtype_of(tables[0]))


def _float32_from_bytes(parts: Tensor) -> Tensor:
    """[n, 4] little-endian bytes as [n, 1] floats, by arithmetic, since a graph cannot reinterpret memory."""
    low, middle, high, top = (parts[:, place : place + 1] for place in range(4))
    exponent = top % 128 * 2 + high // 128
    digits = low + 256 * middle + 65536 * (high % 128 + 128 * (exponent > 0).astype("int32"))
    power = scalar(2.0, "float64") ** (exponent.clip(min=1) - 150).astype("float64")
    return (((1 - top // 128 * 2) * digits).astype("float64") * power).astype("float32")


def _dequantized(packed: Tensor, bits: int, dim: int) -> Tensor:
    packed = append(packed.astype("int32"), 0)
    codes = packed[:, :-8]
    if bits == 4:
        codes = paddle.stack([codes % 16, codes // 16], 2).flatten(1)[:, :dim]
    rows = codes.astype("float32") * _float32_from_bytes(packed[:, -8:-4]) + _float32_from_bytes(packed[:, -4:])
    return rows[:-1]


def quantized_collection(tables: list[Tensor], bags: Bags, bits: int, dims: list[int]) -> Tensor:
    lookups = _prepare_features(tables, bags)
    return concat([lookup.reduce(_dequantized(lookup.gather(tables[t]), bits, dims[t])) for t, lookup in lookups], -1)


@dataclass
class _TableLookup:
    """A small graph of its own, whose leaves are the touched rows and the weights."""

    tables: list[Tensor]
    out: Tensor
    touched: list[list[RowGradient]]  # By table, a part for each of its features.
    weights: Tensor | None
    differentiated: bool = False

    def _differentiate(self, out_grad: Tensor) -> None:
        """Once. Through `backward`, since `paddle.grad` crashes inside another `paddle.grad`."""
        if not self.differentiated:
            self.differentiated = True
            self.out.backward(widen(out_grad).detach())

    def weights_gradient(self, out_grad: Tensor) -> Tensor:
        assert self.weights is not None
        self._differentiate(out_grad)
        return paddle.zeros_like(self.weights) if self.weights.grad is None else self.weights.grad

    def _wide_gradients(self, out_grad: Tensor, scale: float) -> list[RowGradient | None]:
        self._differentiate(out_grad)
        merged = (_merged([part for part in parts if 0 not in part.values.shape]) for parts in self.touched)
        return [sums and RowGradient(sums.rows, sums.values * scalar(scale, sums.values.dtype)) for sums in merged]

    def row_gradients(self, out_grad: Tensor, scale: float) -> list[RowGradient | None]:
        dtype = dtype_of(self.tables[0])
        return [g and RowGradient(g.rows, as_dtype(g.values, dtype)) for g in self._wide_gradients(out_grad, scale)]

    def update(self, out_grad: Tensor, scale: float, step: FusedStep) -> None:
        for table, gradient, own in zip(self.tables, self._wide_gradients(out_grad, scale), step.tables):
            if gradient is not None and not table.stop_gradient:
                _update(table, gradient, step, own)


def _merged(leaves: list[RowGradient]) -> RowGradient | None:
    """The sum of their gradients."""
    parts = [RowGradient(rows, values.grad.detach()) for rows, values in leaves]
    if len(parts) < 2:
        return parts[0] if parts else None
    rows, places = distinct(paddle.concat([part.rows for part in parts]))
    return RowGradient(rows, sum_by(places, paddle.concat([part.values for part in parts]), size(rows)))


def _update(table: Tensor, gradient: RowGradient, step: FusedStep, own: TableStep) -> None:
    rows, grad = gradient
    old = widen(take_rows(table, rows))
    if own.l1 or own.l2:
        grad = grad + old.sign() * scalar(own.l1, old.dtype) + old * scalar(own.l2, old.dtype)
    before = [paddle.gather(state, rows) for state in own.states]
    direction, after = OPTIMIZERS[step.optimizer].twin(grad, before, step.betas, own.steps.item() + 1)
    for state, values in zip(own.states, after):
        set_rows(state, rows, values)
    kept = scalar(1 - own.learning_rate * step.weight_decay, old.dtype)
    new = old * kept - direction * scalar(own.learning_rate, old.dtype)
    if old.dtype != table.dtype:
        new = round_stochastically(new, dtype_of(table), own.steps.item(), own.number, rows)
    set_rows(table, rows, new)
    own.steps.set_value(own.steps + 1)


def look_up_tables(tables: list[Tensor], bags: Bags) -> tuple[Tensor, _TableLookup]:
    with paddle.enable_grad():
        weights = None if bags.weights is None else bags.weights.detach()
        if weights is not None:
            weights.stop_gradient = False
        touched: list[list[RowGradient]] = [[] for _ in tables]
        outs = []
        for table, lookup in _prepare_features(tables, bags._replace(weights=weights)):
            rows = widen(lookup.gather(tables[table].detach()))
            rows.stop_gradient = False
            touched[table].append(RowGradient(lookup.rows, rows))
            outs.append(lookup.reduce(rows))
        out = paddle.concat(outs, -1)
    return as_dtype(out.detach().clone(), dtype_of(tables[0])), _TableLookup(tables, out, touched, weights)
