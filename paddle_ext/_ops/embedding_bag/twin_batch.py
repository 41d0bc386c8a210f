"""Where each id of a batch goes, out of stock ops. It is worked out once, for all features."""

from __future__ import annotations

import functools
import math
from typing import Any

import paddle
from paddle import Tensor

from ..._paddle.serving import rearranged
from ..._paddle.stock import (
    append,
    between,
    checked,
    count_up_to,
    items_of,
    placed,
    positions,
    reshape,
    rows_between,
    scalar,
    size,
    span,
    sum_by,
    take_rows,
)
from ..._paddle.tensors import is_eager
from ..grid import column
from .bags import Bags

# As in the kernels, long sums go in runs of at most this many ids, so that rounding does not grow with the count.
RUN = 1024
_NO_PADDING = -(2**62)


class Batch:
    """The ids that are not padding, feature after feature.

    So that no tensor is empty, a feature's values begin with a sentinel's, and its results with a sentinel bag's.
    """

    def __init__(self, bags: Bags) -> None:
        self.options, self.layout = bags, bags.layout()
        features, checks = len(self.layout.tables), not (bags.trusted or is_eager(bags.ids))
        self.ids = bags.ids.astype("int64").flatten()
        self.weights = None if bags.weights is None else reshape(bags.weights, [size(self.ids), 1])
        self.shape = [size(bags.ids, axis) for axis in range(bags.ids.ndim - 1)]
        if bags.offsets is None:
            starts = positions(math.prod(self.shape) + 1) * size(bags.ids, -1)
        else:
            starts = bags.offsets.astype("int64")
            starts = starts if bags.include_last_offset else append(starts, size(self.ids))
        self.bags = size(starts) - 1 if features == 1 else (size(starts) - 1) // features  # Of each feature.
        self.first_bags = positions(features + 1) * self.bags
        if checks and bags.offsets is not None:
            starts = self._checked(starts)
        if any(padding is not None for padding in self.layout.paddings):
            starts = self._drop_padding(starts)
        # A gather refuses an id that is too large by itself.
        self.starts = checked(starts, append(self.ids, 0).min() >= 0) if checks else starts
        self.lengths = append(self.starts, size(self.ids))[1:] - self.starts  # The last is 0, and no bag's.
        self.first_ids = paddle.gather(self.starts, self.first_bags)
        self._id_bounds, self._bag_bounds = items_of(self.first_ids), items_of(self.first_bags)

    def _checked(self, starts: Tensor) -> Tensor:
        edges = paddle.concat([_zero(), starts, scalar(size(self.ids)).reshape([1])])
        steps = edges[1:] - edges[:-1]
        covers_the_ids = (steps.min() >= 0) & (steps[0] + steps[-1] == 0)
        return checked(starts, covers_the_ids & (self.first_bags[-1] + 1 == size(starts)))

    def _drop_padding(self, starts: Tensor) -> Tensor:
        """Returns where the bags then start. One more id is kept meanwhile."""
        ids, paddings = append(self.ids, 0), [self.layout.paddings[table] for table in self.layout.tables]
        by_feature = column([_NO_PADDING if each is None else each for each in (None, *paddings, None)]).flatten()
        feature_of = count_up_to(paddle.gather(starts, self.first_bags), size(ids))
        is_kept = (ids != paddle.gather(by_feature, feature_of)).astype("int64")
        places = paddle.nonzero(is_kept).flatten()
        self.ids = paddle.gather(ids, places)[:-1]
        if self.weights is not None:
            self.weights = span(paddle.gather(append(self.weights, 0), places), None, -1)
        return paddle.gather(is_kept.cumsum(0) - is_kept, starts)

    def part_of(self, feature: int, by_id: Tensor) -> Tensor:
        """With 0 for the sentinel."""
        return _after_zero(by_id, *self._id_bounds[feature : feature + 2])

    def lengths_of(self, feature: int) -> Tensor:
        return _after_zero(self.lengths, *self._bag_bounds[feature : feature + 2])

    @functools.cached_property
    def result_of_bag(self) -> Tensor:
        """Each bag's row among its feature's results."""
        return positions(size(self.starts)) % scalar(self.bags).maximum(scalar(1)) + 1

    @functools.cached_property
    def result_of_id(self) -> Tensor:
        return _spread(self.result_of_bag, self.starts, size(self.ids) + 1)

    @functools.cached_property
    def runs(self) -> Runs:
        return Runs(self)

    def output(self, by_feature: list[Tensor]) -> Tensor:
        joined = by_feature[0] if len(by_feature) == 1 else paddle.concat(by_feature, 1)
        out = rows_between(joined, 1, None)
        return reshape(out, [*self.shape, joined.shape[1]]) if len(self.shape) > 1 else out


def _zero() -> Tensor:
    return paddle.zeros([1], "int64")


def _after_zero(x: Tensor, begin: Any, end: Any) -> Tensor:
    return rearranged(
        lambda each: paddle.concat([paddle.zeros([1, *x.shape[1:]], each.dtype), between(each, begin, end)]), x
    )


def _spread(values: Tensor, starts: Tensor, count: Any) -> Tensor:
    """`count` items, in which each value holds from its start until the next. The first start is 0."""
    return sum_by(starts, values - paddle.concat([_zero(), values[:-1]]), count).cumsum(0)


class Runs:
    """Sums a feature's bags by gathering its values into runs of one length, padded with zeros.

    The sentinel bag has a run, then each bag, and then come the further runs of the longer bags, after another
    sentinel. Adding every value straight to its bag would be simpler, but where several threads do so, ONNX Runtime
    loses some, and a GPU changes their order.
    """

    def __init__(self, batch: Batch) -> None:
        first_bags, first_ids, starts, lengths = batch.first_bags, batch.first_ids, batch.starts, batch.lengths
        bags, places = scalar(batch.bags), size(batch.ids) + 1
        some_bags = bags.maximum(scalar(1))
        features = size(first_bags) - 1
        longest = (
            paddle.concat([lengths, paddle.zeros([features], "int64")])[: features * some_bags]
            .reshape([features, -1])
            .max(1)
        )
        twice_the_mean = 2 * (first_ids[1:] - first_ids[:-1]) // some_bags + 1  # It bounds the padding.
        widths = longest.minimum(twice_the_mean).clip(1, RUN)

        def by_bag(by_feature: Tensor) -> Tensor:
            return _spread(by_feature, first_bags[:-1], size(starts))

        width = by_bag(widths)
        further = (lengths - 1).maximum(scalar(0)) // width
        ends = further.cumsum(0)
        first_further = paddle.gather(ends - further, first_bags)
        runs = first_further[1:] - first_further[:-1] + (bags + 2)
        first_slots = paddle.concat([_zero(), (runs * widths).cumsum(0)])
        self._homes = paddle.gather(append(batch.result_of_bag, 0), count_up_to(ends, ends[-1] + 1))

        # An id's slot is its position and a shift, which changes where a bag or its further runs begin.
        shift = by_bag(first_slots[:-1]) - starts
        second_run = ends - further + by_bag(bags + 2 - first_further[:-1])
        shifts = paddle.stack([shift + batch.result_of_bag * width, shift + (second_run - 1) * width], 1).flatten()
        edges = paddle.stack([starts, starts + lengths.minimum(width)], 1).flatten()
        slot_of = append((positions(places) + _spread(shifts, edges, places))[:-1], first_slots[-1])
        self._value_in_slot = placed(
            slot_of, positions(places) - _spread(first_ids - 1, first_ids, places), first_slots[-1] + 1
        )

        self._slot_bounds, self._further_bounds = items_of(first_slots), items_of(first_further)
        self._runs, self._widths, self._numbers = items_of(runs), items_of(widths), positions(runs.max() + 1)
        (self._results,), self._first = items_of((bags + 1).reshape([1])), _zero()
        self._own_runs = between(self._numbers, items_of(self._first)[0], self._results)

    def sum(self, feature: int, values: Tensor) -> Tensor:
        slots = between(self._value_in_slot, *self._slot_bounds[feature : feature + 2])
        padded = paddle.scatter(values, self._first, paddle.zeros([1, values.shape[1]], values.dtype))
        by_run = take_rows(padded, slots.reshape([-1, self._widths[feature]])).sum(1)
        further = take_rows(by_run, between(self._numbers, self._results, self._runs[feature]))
        homes = _after_zero(self._homes, *self._further_bounds[feature : feature + 2])
        return sum_by(homes, further, None, onto=take_rows(by_run, self._own_runs))
