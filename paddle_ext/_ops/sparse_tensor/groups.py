"""Grouping a sparse tensor's rows by site, or by sample."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from ..._errors import ArgumentIndexError
from ..._paddle.stock import (
    append,
    checked,
    count_of,
    count_up_to,
    distinct,
    keep,
    positions,
    scalar,
    size,
    stable_order,
)
from ..._paddle.tensors import is_eager
from .. import kernels
from ..grid import keys_of, with_sentinel

# By first occurrence, or sorted. A union is sorted unless the two halves of the rows are identical, and an
# intersection is a union without its groups of one row.
Order = Literal["first", "sorted", "union", "intersection"]


class Groups(NamedTuple):
    """Rows grouped by site. Group g holds the rows members[offsets[g]:offsets[g + 1]]."""

    sites: Tensor
    group_of: Tensor
    members: Tensor
    offsets: Tensor


def group_sites(indices: Tensor, grid: Sequence[int], order: Order = "first", drop_outside: bool = False) -> Groups:
    if not kernels.can_run("sparse_tensor", indices):
        return _group_sites_twin(indices, grid, order, drop_outside)
    parts = kernels.call("sparse_group", indices, shape=list(grid), order=order, drop_outside=drop_outside)
    return Groups(*kernels.constants(parts))


def try_copies_if_ascending(indices: Tensor, grid: Sequence[int]) -> list[Tensor] | None:
    """A short cut for unchecked CPU indices. If they are sorted and distinct, they need no grouping."""
    copies = kernels.try_unchecked("sparse_ascending", (indices,), {"shape": list(grid)})
    return copies if copies and copies[0].ndim == 2 else None


def group_samples(indices: Tensor, batch: int) -> tuple[Tensor, Tensor]:
    """Members and offsets: sample b holds the rows members[offsets[b]:offsets[b + 1]]."""
    if not kernels.can_run("sparse_tensor", indices):
        return _group_samples_twin(indices, batch)
    members, offsets = kernels.constants(kernels.call("sparse_samples", indices, batch=batch))
    return members, offsets


def _group_sites_twin(indices: Tensor, grid: Sequence[int], order: Order, drop_outside: bool) -> Groups:
    if is_eager(indices) and not drop_outside:
        given = indices.numpy()
        outside = (given.T < 0) | (np.array(grid) <= given.T)
        if outside.any():
            row, axis = np.argwhere(outside)[0]
            raise ArgumentIndexError(f"indices[{axis}, {row}] = {given[axis, row]} is outside the grid {list(grid)}")
    sites = with_sentinel(indices)
    keys = keys_of(sites, grid)
    if not (is_eager(indices) or drop_outside):
        keys = checked(keys, (keys == keys[-1]).astype("int64").sum() == 1)  # Only the sentinel is outside.
    given = keys
    if order == "intersection":
        _, places = distinct(keys)
        keys = paddle.where(paddle.gather(count_of(places, size(keys)), places) > 1, keys, keys[-1])
    group_keys, group_of = distinct(keys)
    count = size(group_keys)  # The last group is the sentinel's, with every row that is dropped.

    def list_members() -> tuple[Tensor, Tensor]:
        return stable_order(group_of), count_up_to(group_of + 1, count)

    members, offsets = list_members()
    if order != "sorted":
        first_rows = append(paddle.gather(members, offsets)[:-1], size(keys))
        by_first = paddle.gather(paddle.argsort(paddle.argsort(first_rows)), group_of)
        group_of = by_first if order == "first" else paddle.where(_has_identical_halves(given), by_first, group_of)
        members, offsets = list_members()
    firsts = paddle.gather(sites, paddle.gather(members, offsets), 1)[:, :-1].astype(indices.dtype)
    return Groups(firsts, keep(group_of < count - 1, group_of, -1)[:-1], members[: offsets[-1]], offsets)


def _has_identical_halves(keys: Tensor) -> Tensor:
    """The last key is the sentinel's."""
    rows = scalar(size(keys) - 1)
    in_first_half = paddle.gather(keys, positions(size(keys)) % (rows // 2).clip(min=1))
    return ((keys == in_first_half) | (keys == keys[-1])).all() & (rows % 2 == 0)


def _group_samples_twin(indices: Tensor, batch: int) -> tuple[Tensor, Tensor]:
    samples = append(indices[0].astype("int64"), batch)
    return stable_order(samples)[:-1], count_up_to(samples + 1, batch + 1)
