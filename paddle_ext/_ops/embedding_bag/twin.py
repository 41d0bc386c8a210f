"""embedding_bag out of stock ops: each touched row is gathered once, and then once for each id."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor

from ..._paddle import as_dtype, dtype_of, is_eager, wide_dtype
from ..._paddle.stock import append, distinct, keep, nonzero, positions, scalar, size, sum_by, widen
from .bags import Bags, FusedStep, RowGradient, check_bags, split_tables

_ADAGRAD_EPSILON = 1e-8
# As in the kernels, long sums go in runs of this many ids, so that rounding does not grow with the count.
_RUN = 1024


def _take_rows(table: Tensor, rows: Tensor) -> Tensor:
    """On the CPU, gather has no float16 kernel, and embedding none for bytes."""
    return paddle.nn.functional.embedding(rows, table) if dtype_of(table) == "float16" else paddle.gather(table, rows)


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
        self.count = size(starts)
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
        return _take_rows(table, self.rows)

    def _sum_by_bag(self, values: Tensor) -> Tensor:
        return sum_by(self.bag_of_run, sum_by(self.bag_run_of, values, size(self.bag_of_run)), self.count)

    def reduce(self, touched: Tensor, weights: Tensor | None) -> Tensor:
        touched = append(touched, 0)
        ones = self.real.astype(touched.dtype)
        if self.bags.scale_grad_by_freq:
            uses = sum_by(self.row_of_run, sum_by(self.row_run_of, ones, size(self.row_of_run)), size(touched))
            scaled = keep(touched.isfinite(), touched) / uses.clip(min=1)
            touched = touched.detach() + (scaled - scaled.detach())
        values = paddle.gather(paddle.gather(touched, self.row_of_run), self.row_run_of)
        if self.bags.mode in ("max", "min"):
            out = keep(self._sum_by_bag(ones) > 0, self._winners(values))
        else:
            factors = ones if weights is None else keep(self.real, append(weights.flatten(), 0).unsqueeze(1))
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


@paddle.no_grad()
def _set_rows(table: Tensor, rows: Tensor, values: Tensor) -> None:
    values, frozen = as_dtype(values, dtype_of(table)), table.stop_gradient
    if not is_eager(table):
        paddle.assign(paddle.scatter(table, rows, values), table)
        table.stop_gradient = frozen
    elif rows.shape[0]:
        table.detach().index_put_((rows,), values)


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
            _set_rows(table, lookup.rows, _renormed(widen(lookup.gather(table)), bags.max_norm, bags.norm_type))
    return _Lookup(bags, table.shape[0] if table.shape[0] >= 0 else 2**31)


def embedding_bag(table: Tensor, bags: Bags) -> Tensor:
    if is_eager(table):
        check_bags(bags, [table.shape[0]])
    lookup = _prepare(table, bags)
    return as_dtype(lookup.reduce(widen(lookup.gather(table)), bags.weights), dtype_of(table))


def _float32_from_bytes(parts: Tensor) -> Tensor:
    """[n, 4] little-endian bytes as [n, 1] floats, by arithmetic, since a graph cannot reinterpret memory."""
    low, middle, high, top = (parts[:, place : place + 1] for place in range(4))
    exponent = top % 128 * 2 + high // 128
    digits = low + 256 * middle + 65536 * (high % 128 + 128 * (exponent > 0).astype("int32"))
    power = scalar(2.0, "float64") ** (exponent.clip(min=1) - 150).astype("float64")
    return (((1 - top // 128 * 2) * digits).astype("float64") * power).astype("float32")


def quantized_embedding_bag(table: Tensor, bags: Bags, bits: int, dim: int) -> Tensor:
    if is_eager(table):
        check_bags(bags, [table.shape[0]])
    lookup = _prepare(table, bags)
    packed = append(lookup.gather(table).astype("int32"), 0)
    codes = packed[:, :-8]
    if bits == 4:
        codes = paddle.stack([codes % 16, codes // 16], 2).flatten(1)[:, :dim]
    rows = codes.astype("float32") * _float32_from_bytes(packed[:, -8:-4]) + _float32_from_bytes(packed[:, -4:])
    return lookup.reduce(rows[:-1], bags.weights)


@dataclass
class _TableLookup:
    """A small graph of its own, whose leaves are the touched rows and the weights."""

    tables: list[Tensor]
    out: Tensor
    touched: list[RowGradient]
    weights: Tensor | None

    def _wide_gradients(
        self, out_grad: Tensor, scale: float, for_weights: bool
    ) -> tuple[list[RowGradient | None], Tensor | None]:
        leaves = [part.values for part in self.touched] + ([self.weights] if for_weights else [])
        grads = paddle.grad([self.out], leaves, [widen(out_grad)], retain_graph=True, allow_unused=True)
        gradients = [
            None if 0 in part.values.shape else RowGradient(part.rows, grad * scalar(scale, grad.dtype))
            for part, grad in zip(self.touched, grads)
        ]
        return gradients, grads[-1] if for_weights else None

    def row_gradients(
        self, out_grad: Tensor, scale: float, *, for_tables: bool, for_weights: bool
    ) -> tuple[list[RowGradient | None], Tensor | None]:
        gradients, weights_grad = self._wide_gradients(out_grad, scale, for_weights)
        dtype = dtype_of(self.tables[0])
        narrowed = [RowGradient(g.rows, as_dtype(g.values, dtype)) if g and for_tables else None for g in gradients]
        return narrowed, weights_grad

    def update(self, out_grad: Tensor, scale: float, step: FusedStep, *, for_weights: bool) -> Tensor | None:
        gradients, weights_grad = self._wide_gradients(out_grad, scale, for_weights)
        for place, (table, gradient) in enumerate(zip(self.tables, gradients)):
            if gradient is None or table.stop_gradient:
                continue
            rows, direction = gradient
            if step.optimizer != "sgd":
                squares = direction * direction if step.optimizer == "adagrad" else (direction * direction).mean(1)
                total = paddle.gather(step.accumulators[place], rows) + squares
                _set_rows(step.accumulators[place], rows, total)
                root = total.reshape([rows.shape[0], -1]).sqrt()
                direction = direction / (root + scalar(_ADAGRAD_EPSILON, total.dtype))
            change = direction * scalar(step.learning_rate, direction.dtype)
            _set_rows(table, rows, widen(_take_rows(table, rows)) - change)
        return weights_grad


def look_up_tables(tables: list[Tensor], bags: Bags) -> tuple[Tensor, _TableLookup]:
    check_bags(bags, [table.shape[0] for table in tables])
    with paddle.enable_grad():
        weights = None if bags.weights is None else bags.weights.detach()
        if weights is not None:
            weights.stop_gradient = False
        touched, outs = [], []
        for table, part in zip(tables, split_tables(bags._replace(weights=weights), len(tables))):
            lookup = _prepare(table, part)
            rows = widen(lookup.gather(table.detach()))
            rows.stop_gradient = False
            touched.append(RowGradient(lookup.rows, rows))
            outs.append(lookup.reduce(rows, part.weights))
        out = paddle.concat(outs, -1)
    return as_dtype(out.detach().clone(), dtype_of(tables[0])), _TableLookup(tables, out, touched, weights)
