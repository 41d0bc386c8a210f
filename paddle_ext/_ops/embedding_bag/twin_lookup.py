"""One feature's bags out of stock ops: a row is gathered for each id, and added to its bag."""

from __future__ import annotations

import functools
import math

import numpy as np
import paddle
from paddle import Tensor

from ..._paddle.serving import stock_only
from ..._paddle.stock import (
    Ranking,
    append,
    checked,
    distinct,
    keep,
    max_by,
    nonzero,
    positions,
    scalar,
    size,
    sum_by,
    take_rows,
    widen,
)
from ..._paddle.tensors import device_type, dtype_of, is_eager, wide_dtype
from .twin_batch import RUN, Batch


class RowUses:
    """The distinct rows of some ids. A row's first run has the row's rank, and all further runs follow those."""

    def __init__(self, ids: Tensor) -> None:
        ranking, places = Ranking.of(ids), positions(size(ids))
        self.rows, ranks = ranking.distinct, ranking.ranks
        is_further = (paddle.gather(ranks, (places - RUN).clip(min=0)) == ranks) & (places >= RUN)
        runs = paddle.where(is_further, places // RUN + size(self.rows), ranks)
        self.run_of = ranking.as_given(runs)
        self.rank_of_run = paddle.scatter(paddle.zeros([size(self.rows) + size(ids) // RUN + 1], "int64"), runs, ranks)

    def sum(self, by_id: Tensor) -> Tensor:
        by_run, rows = sum_by(self.run_of, by_id, size(self.rank_of_run)), size(self.rows)
        return sum_by(self.rank_of_run[rows:], by_run[rows:], rows, onto=by_run[:rows])

    def gather_wide(self, table: Tensor) -> Tensor:
        """Each id's row, such that the gradient is summed by run, and in the wide type."""
        if dtype_of(table) == wide_dtype(table):
            by_run = take_rows(table, paddle.gather(self.rows, self.rank_of_run))
        else:
            by_run = take_rows(widen(take_rows(table, self.rows)), self.rank_of_run)
        return take_rows(by_run, self.run_of)


class Lookup:
    """A feature's ids, after a sentinel, which reads row 0 and has a bag of its own."""

    def __init__(self, batch: Batch, feature: int) -> None:
        self.batch, self.feature, self.mode = batch, feature, batch.layout.modes[feature]
        self.ids = batch.part_of(feature, batch.ids)
        self.weights = None if batch.weights is None else batch.part_of(feature, batch.weights)

    @functools.cached_property
    def bag_of(self) -> Tensor:
        return self.batch.part_of(self.feature, self.batch.result_of_id)

    def _readable(self, table: Tensor) -> tuple[Tensor, Tensor]:
        """The table and the ids. A sparse tensor's values may have no row for the sentinel, and so gain one."""
        if table.shape[0] > 0:
            return table, self.ids
        ids = self.ids
        if not (is_eager(table) or self.batch.options.trusted):
            ids = checked(ids, append(ids[1:], -1).max() < size(table))
        return append(widen(table), 0), ids

    def gather(self, table: Tensor) -> Tensor:
        """Each id's row, as it is stored."""
        return take_rows(*self._readable(table))

    def gather_wide(self, table: Tensor) -> Tensor:
        if not self._needs_runs_for_gradient(table):
            return widen(self.gather(table))
        table, ids = self._readable(table)
        return RowUses(ids).gather_wide(table)

    def _needs_runs_for_gradient(self, table: Tensor) -> bool:
        if table.stop_gradient or (is_eager(table) and not paddle.is_grad_enabled()):
            return False
        is_for_serving = stock_only.get() and not is_eager(table)
        return dtype_of(table) != wide_dtype(table) or not is_for_serving

    def reduce(self, values: Tensor) -> Tensor:
        if self.batch.options.scale_grad_by_freq and not values.stop_gradient:
            values = self._scaled_by_frequency(values)
        if self.mode in ("max", "min"):
            return keep((self.batch.lengths_of(self.feature) > 0).unsqueeze(1), self._winners(values))
        return self._divide(self._sum_by_bag(values if self.weights is None else values * self.weights))

    def _scaled_by_frequency(self, values: Tensor) -> Tensor:
        """The same values, with the slope of `scaled`. An infinity is the same when scaled, and its difference NaN."""
        rows, places = distinct(self.ids)
        counts = paddle.gather(sum_by(places, (self.bag_of > 0).astype("int64"), size(rows)), places)
        scaled = values / counts.clip(min=1).astype(values.dtype).unsqueeze(1)
        return paddle.where(values.isfinite(), values.detach() + (scaled - scaled.detach()), scaled)

    def _sum_by_bag(self, values: Tensor) -> Tensor:
        if is_eager(values) and device_type(values) == "cpu" and self.batch.lengths.max() <= RUN:
            return sum_by(self.bag_of, values, self.batch.bags + 1)  # Here it adds in order, in half the time.
        return self.batch.runs.sum(self.feature, values)

    def _divide(self, sums: Tensor) -> Tensor:
        if self.mode == "sum":
            return sums
        if self.weights is None:
            lengths = self.batch.lengths_of(self.feature).maximum(scalar(1)).astype(sums.dtype).unsqueeze(1)
            return sums / (lengths if self.mode == "mean" else lengths.sqrt())
        total = self._sum_by_bag(self.weights if self.mode == "mean" else self.weights * self.weights)
        divides = nonzero(total)
        divisor = keep(divides, total, 1)
        return keep(divides, sums / (divisor if self.mode == "mean" else divisor.sqrt()))

    def _winners(self, values: Tensor) -> Tensor:
        """Finds the winner's position and gathers it: Paddle's maxima share ties' gradient, and can drop NaN."""

        def largest(x: Tensor) -> Tensor:
            return max_by(self.bag_of, x, self.batch.bags + 1)

        keys = values.detach() if self.mode == "max" else -values.detach()
        if is_eager(values) and values.stop_gradient and math.isfinite(keys.sum()):
            return largest(keys) if self.mode == "max" else -largest(keys)
        lowest, nan = float(np.finfo(dtype_of(values)).min), keys.isnan()
        keys = keep(keys > lowest, keys, lowest)
        has_nan = paddle.gather(largest(nan.astype(keys.dtype)), self.bag_of) > 0
        wins = (has_nan & nan) | (~has_nan & (keys >= paddle.gather(largest(keys), self.bag_of)))
        last = size(values) - 1
        from_end = (last - positions(size(values))).unsqueeze(1) * wins.astype("int64")
        return paddle.take_along_axis(values, last - largest(from_end), 0, broadcast=False)
