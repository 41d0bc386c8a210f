"""One table's bags out of stock ops: a row is gathered for each id, and added to its bag."""

from __future__ import annotations

import math

import numpy as np
import paddle
from paddle import Tensor

from ..._paddle.serving import stock_only
from ..._paddle.stock import (
    Ranking,
    append,
    count_of,
    count_up_to,
    distinct,
    keep,
    max_by,
    nonzero,
    positions,
    reshape,
    size,
    sum_by,
    take_rows,
    widen,
    without_last,
)
from ..._paddle.tensors import dtype_of, is_eager, wide_dtype
from .bags import Bags

# As in the kernels, long sums go in runs of this many ids, so that rounding does not grow with the count.
_RUN = 1024


class RowUses:
    """The distinct rows of some ids. A row's first run has the row's rank, and all further runs follow those."""

    def __init__(self, ids: Tensor) -> None:
        ranking, places = Ranking.of(ids), positions(size(ids))
        self.rows, ranks = ranking.distinct, ranking.ranks
        is_further = (paddle.gather(ranks, (places - _RUN).clip(min=0)) == ranks) & (places >= _RUN)
        runs = paddle.where(is_further, places // _RUN + size(self.rows), ranks)
        self.run_of = ranking.as_given(runs)
        self.rank_of_run = paddle.scatter(paddle.zeros([size(self.rows) + size(ids) // _RUN + 1], "int64"), runs, ranks)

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
    """The ids that are not padding, and a sentinel, which reads row 0 and has a bag of its own."""

    def __init__(self, bags: Bags) -> None:
        self.bags = bags
        ids = bags.ids.astype("int64").flatten()
        if bags.offsets is None:
            self.shape = [size(bags.ids, axis) for axis in range(bags.ids.ndim - 1)]
            starts = positions(math.prod(self.shape) + 1) * size(bags.ids, -1)
        else:
            starts = bags.offsets.astype("int64")
            starts = starts if bags.include_last_offset else append(starts, size(ids))
            self.shape = [size(starts) - 1]
        self.count, self.ids = size(starts), append(ids, 0)
        self.weights = None if bags.weights is None else append(reshape(bags.weights, [size(ids), 1]), 0)
        ends = append(starts, size(self.ids))[1:]
        self.bag_of = count_up_to(ends, size(self.ids))
        if bags.padding_idx is None:
            self.lengths = ends - starts
        else:
            places = paddle.nonzero(append(ids, bags.padding_idx + 1) != bags.padding_idx).flatten()
            self.ids, self.bag_of = paddle.gather(self.ids, places), paddle.gather(self.bag_of, places)
            self.weights = None if self.weights is None else paddle.gather(self.weights, places)
            self.lengths = count_of(self.bag_of, self.count)
        self._steps = self._through_runs()

    def _through_runs(self) -> list[tuple[Tensor, int]]:
        """Runs are counted from their bag's start, so its sum does not depend on the other bags."""
        starts, ids = self.lengths.cumsum(0) - self.lengths, size(self.ids)
        first_runs, runs = positions(self.count) + starts // _RUN, self.count + ids // _RUN
        within = positions(ids) - paddle.gather(starts, self.bag_of)
        run_of = paddle.gather(first_runs, self.bag_of) + within // _RUN
        return [(run_of, runs), (count_up_to(first_runs, runs) - 1, self.count)]

    def gather(self, table: Tensor) -> Tensor:
        """Each id's row, as it is stored."""
        return take_rows(_with_a_row(table), self.ids)

    def gather_wide(self, table: Tensor) -> Tensor:
        if not self._needs_runs_for_gradient(table):
            return widen(self.gather(table))
        return RowUses(self.ids).gather_wide(_with_a_row(table))

    def _needs_runs_for_gradient(self, table: Tensor) -> bool:
        if table.stop_gradient or (is_eager(table) and not paddle.is_grad_enabled()):
            return False
        is_for_serving = stock_only.get() and not is_eager(table)
        return dtype_of(table) != wide_dtype(table) or not is_for_serving

    def reduce(self, values: Tensor) -> Tensor:
        if self.bags.scale_grad_by_freq and not values.stop_gradient:
            values = self._scaled_by_frequency(values)
        if self.bags.mode in ("max", "min"):
            out = keep((self.lengths > 0).unsqueeze(1), self._winners(values))
        else:
            out = self._divide(self._sum_by_bag(values if self.weights is None else values * self.weights))
        out = without_last(out)
        return reshape(out, [*self.shape, values.shape[1]]) if len(self.shape) > 1 else out

    def _scaled_by_frequency(self, values: Tensor) -> Tensor:
        """The same values, with the slope of `scaled`. An infinity is the same when scaled, and its difference NaN."""
        rows, places = distinct(self.ids)
        counts = paddle.gather(sum_by(places, (self.bag_of < self.count - 1).astype("int64"), size(rows)), places)
        scaled = values / counts.clip(min=1).astype(values.dtype).unsqueeze(1)
        return paddle.where(values.isfinite(), values.detach() + (scaled - scaled.detach()), scaled)

    def _sum_by_bag(self, values: Tensor) -> Tensor:
        for places, count in self._steps:
            values = sum_by(places, values, count)
        return values

    def _divide(self, sums: Tensor) -> Tensor:
        if self.bags.mode == "sum":
            return sums
        if self.weights is None:
            lengths = self.lengths.clip(min=1).astype(sums.dtype).unsqueeze(1)
            return sums / (lengths if self.bags.mode == "mean" else lengths.sqrt())
        total = self._sum_by_bag(self.weights if self.bags.mode == "mean" else self.weights * self.weights)
        divides = nonzero(total)
        divisor = keep(divides, total, 1)
        return keep(divides, sums / (divisor if self.bags.mode == "mean" else divisor.sqrt()))

    def _winners(self, values: Tensor) -> Tensor:
        """Finds the winner's position and gathers it: Paddle's maxima share ties' gradient, and can drop NaN."""

        def largest(x: Tensor) -> Tensor:
            return max_by(self.bag_of, x, self.count)

        keys = values.detach() if self.bags.mode == "max" else -values.detach()
        if is_eager(values) and values.stop_gradient and math.isfinite(keys.sum()):
            return largest(keys) if self.bags.mode == "max" else -largest(keys)
        lowest, nan = float(np.finfo(dtype_of(values)).min), keys.isnan()
        keys = keep(keys > lowest, keys, lowest)
        has_nan = paddle.gather(largest(nan.astype(keys.dtype)), self.bag_of) > 0
        wins = (has_nan & nan) | (~has_nan & (keys >= paddle.gather(largest(keys), self.bag_of)))
        last = size(values) - 1
        from_end = (last - positions(size(values))).unsqueeze(1) * wins.astype("int64")
        return paddle.take_along_axis(values, last - largest(from_end), 0, broadcast=False)


def _with_a_row(table: Tensor) -> Tensor:
    """For the sentinel, where a sparse tensor's values may have none."""
    return table if table.shape[0] > 0 else append(widen(table), 0)
