"""EmbeddingBag by gathering each touched row once, and then once per id."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.base import core

from .._checks import as_dtype, dtype_of, is_eager, wide_dtype
from .._records import ADAGRAD_EPSILON, Bags, FusedStep, RowGradient
from .common import append, distinct, keep, nonzero, positions, scalar, size, sum_by, widen


def check_offsets(offsets: np.ndarray, ids: int, include_last: bool) -> None:
    if not offsets.size:
        if ids or include_last:
            raise ValueError(f"offsets is empty, with {ids} ids{' and include_last_offset' * include_last}")
        return
    if offsets[0] != 0:
        raise ValueError(f"offsets[0] must be 0, got {offsets[0]}")
    for place in np.flatnonzero(offsets[1:] < offsets[:-1])[:1] + 1:
        raise ValueError(
            f"offsets must not decrease, but offsets[{place}] = {offsets[place]} follows {offsets[place - 1]}"
        )
    for place in np.flatnonzero(offsets > ids)[:1]:
        raise ValueError(f"offsets[{place}] = {offsets[place]} is past the {ids} ids")
    if include_last and offsets[-1] != ids:
        raise ValueError(
            f"the last of offsets is {offsets[-1]}, which leaves {ids - offsets[-1]} of {ids} ids in no bag"
        )


def check_bags(bags: Bags, table_rows: list[int]) -> None:
    """Raises what the kernel would."""
    ids, several = bags.ids.numpy().ravel(), len(table_rows) > 1
    bounds = [0, ids.size]
    if bags.offsets is not None:
        offsets = bags.offsets.numpy()
        check_offsets(offsets, ids.size, bags.include_last_offset)
        if several:
            bounds = offsets[np.arange(len(table_rows) + 1) * (offsets.size // len(table_rows))].tolist()
    for table, (rows, begin, end) in enumerate(zip(table_rows, bounds, bounds[1:])):
        own = ids[begin:end]
        for place in np.flatnonzero(((own < 0) | (own >= rows)) & (own != bags.padding_idx))[:1] + begin:
            where = f"at position {place}, outside [0, {rows}){f' of table {table}' * several}"
            raise IndexError(f"{'ids' if several else 'x'} holds the id {ids[place]} {where}")


def split_tables(bags: Bags, tables: int) -> list[Bags]:
    """A collection's bags, table by table. Together the parts' own checks cover all of the offsets."""
    if tables == 1 or bags.offsets is None:
        return [bags]
    offsets = bags.offsets.astype("int64")
    batch = (size(offsets) - 1) // tables
    parts = []
    for table in range(tables):
        last = table == tables - 1
        own = offsets[table * batch :] if last else offsets[table * batch : (table + 1) * batch + 1]
        begin = own[0] if table else scalar(0)
        span = slice(begin, None if last else own[-1])
        weights = None if bags.weights is None else bags.weights[span]
        parts.append(bags._replace(ids=bags.ids[span], offsets=own - begin, weights=weights))
    return parts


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
        self.bag_of = paddle.searchsorted(starts, positions(size(ids) + 1), right=True) - 1
        ids = append(ids if bags.padding_idx is None else keep(ids != bags.padding_idx, ids, height), height)
        self.real = (ids != height).unsqueeze(1)
        rows, self.row_of = distinct(ids)
        self.rows = rows[:-1]

    def gather(self, table: Tensor) -> Tensor:
        return _take_rows(table, self.rows)

    def reduce(self, touched: Tensor, weights: Tensor | None) -> Tensor:
        touched = append(touched, 0)
        ones = self.real.astype(touched.dtype)
        if self.bags.scale_grad_by_freq:
            scaled = keep(touched.isfinite(), touched) / sum_by(self.row_of, ones, size(touched)).clip(min=1)
            touched = touched.detach() + (scaled - scaled.detach())
        values = paddle.gather(touched, self.row_of)
        if self.bags.mode in ("max", "min"):
            out = keep(sum_by(self.bag_of, ones, self.count) > 0, self._winners(values))
        else:
            factors = ones if weights is None else keep(self.real, append(weights.flatten(), 0).unsqueeze(1))
            out = self._divide(sum_by(self.bag_of, values * factors, self.count), factors)
        return out[:-1].reshape([*self.shape, touched.shape[1]]) if len(self.shape) > 1 else out[:-1]

    def _divide(self, sums: Tensor, factors: Tensor) -> Tensor:
        if self.bags.mode == "sum":
            return sums
        total = sum_by(self.bag_of, factors if self.bags.mode == "mean" else factors * factors, self.count)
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


def renormed(rows: Tensor, max_norm: float, norm_type: float) -> Tensor:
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
            _set_rows(table, lookup.rows, renormed(widen(lookup.gather(table)), bags.max_norm, bags.norm_type))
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


def look_up_tables(tables: list[Tensor], bags: Bags, for_training: bool) -> tuple[Tensor, Any]:
    check_bags(bags, [table.shape[0] for table in tables])
    # A small graph of its own, whose leaves are the touched rows and the weights, gives the gradients later.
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
    return as_dtype(out.detach().clone(), dtype_of(tables[0])), (out, touched, weights)


def row_gradients(
    tables: list[Tensor], bags: Bags, saved: Any, out_grad: Tensor, scale: float, for_tables: bool, for_weights: bool
) -> tuple[list[RowGradient | None], Tensor | None]:
    out, touched, weights = saved
    leaves = [part.values for part in touched] + [weights] * for_weights
    grads = paddle.grad([out], leaves, [widen(out_grad)], retain_graph=True, allow_unused=True)
    gradients = [
        RowGradient(part.rows, as_dtype(grad * scalar(scale, grad.dtype), dtype_of(tables[0])))
        if for_tables and 0 not in part.values.shape
        else None
        for part, grad in zip(touched, grads)
    ]
    return gradients, grads[-1] if for_weights else None


def update_tables(
    tables: list[Tensor], bags: Bags, saved: Any, out_grad: Tensor, scale: float, step: FusedStep, for_weights: bool
) -> Tensor | None:
    # The saved output stands in for the tables, so that half tables' gradients stay wide.
    gradients, weights_grad = row_gradients([saved[0]], bags, saved, out_grad, scale, True, for_weights)
    for place, (table, gradient) in enumerate(zip(tables, gradients)):
        if gradient is None or table.stop_gradient:
            continue
        rows, direction = gradient
        if step.optimizer != "sgd":
            squares = direction * direction
            total = paddle.gather(step.accumulators[place], rows) + (
                squares if step.optimizer == "adagrad" else squares.mean(1)
            )
            _set_rows(step.accumulators[place], rows, total)
            direction = direction / (total.reshape([rows.shape[0], -1]).sqrt() + scalar(ADAGRAD_EPSILON, total.dtype))
        _set_rows(table, rows, widen(_take_rows(table, rows)) - direction * scalar(step.learning_rate, direction.dtype))
    return weights_grad


def blank_selected_rows(like: Tensor) -> Tensor:
    return core.eager.Tensor(like.dtype, [], "", core.VarDesc.VarType.SELECTED_ROWS, False)


def selected_rows(gradient: RowGradient, height: int) -> Tensor:
    target = blank_selected_rows(gradient.values)
    selected = target.value().get_selected_rows()
    selected.set_rows(gradient.rows.tolist())
    selected.set_height(height)
    selected.get_tensor()._share_data_with(gradient.values.value().get_tensor())
    return target
