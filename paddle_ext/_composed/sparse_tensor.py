"""Grouping rows by site, voxelising, ReLU and joins, through sorted keys."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .._checks import is_eager
from .._entry import refuse_second_backward, refuse_second_derivative
from .._records import Groups
from . import common
from .common import append, distinct, keep, positions, scalar, size, stable_order, strides_of, sum_by


def column(values: Sequence[float], dtype: str = "int64") -> Tensor:
    return paddle.to_tensor(np.array(values, dtype).reshape(-1, 1))


def cell_count(grid: Sequence[int]) -> int:
    return strides_of(grid)[0] * max(1, grid[0])


def with_sentinel(indices: Tensor) -> Tensor:
    """As int64, with one more site, which is outside every grid."""
    return paddle.concat([indices.astype("int64"), column([-(2**62)] * indices.shape[0])], 1)


def keys_of(sites: Tensor, grid: Sequence[int]) -> Tensor:
    """Keys in the order of the coordinates. A site outside the grid gets `cell_count(grid)`."""
    inside = ((sites >= 0) & (sites < column(grid))).all(0)
    keys = (keep(inside.unsqueeze(0), sites) * column(strides_of(grid))).sum(0)
    return paddle.where(inside, keys, column([cell_count(grid)])[0])


def group_sites(indices: Tensor, grid: Sequence[int], order: str = "first", drop_outside: bool = False) -> Groups:
    if is_eager(indices) and not drop_outside:
        given = indices.numpy()
        for row, axis in np.argwhere((given.T < 0) | (np.array(grid) <= given.T))[:1]:
            raise IndexError(f"indices[{axis}, {row}] = {given[axis, row]} is outside the grid {list(grid)}")
    sites = with_sentinel(indices)
    keys, group_of = distinct(keys_of(sites, grid))
    count = size(keys)

    def list_members() -> tuple[Tensor, Tensor]:
        members = stable_order(group_of)
        return members, paddle.searchsorted(paddle.gather(group_of, members), positions(count))

    members, offsets = list_members()
    if order != "sorted":
        by_first = paddle.gather(paddle.argsort(paddle.argsort(paddle.gather(members, offsets))), group_of)
        if order == "union":
            half = scalar(size(indices, 1) // 2)
            twice = (by_first == positions(size(sites, 1)) % half.clip(min=1))[:-1].all()
            by_first = paddle.where(twice & (half * 2 == size(indices, 1)), by_first, group_of)
        group_of = by_first
        members, offsets = list_members()
    firsts = paddle.gather(sites, paddle.gather(members, offsets), 1)[:, :-1].astype(indices.dtype)
    return Groups(firsts, keep(group_of < count - 1, group_of, -1)[:-1], members[: offsets[-1]], offsets)


def cells(points: Tensor, sample: int, voxel_size: Sequence[float], point_range: Sequence[float]) -> Tensor:
    position = points.detach()[:, :3].astype("float64").transpose([1, 0])
    cell = (position - column(point_range[:3], "float64")) / column(voxel_size, "float64")
    xyz = keep((cell >= 0) & (position < column(point_range[3:], "float64")), cell, -1).astype("int64")
    return paddle.stack([paddle.full_like(xyz[0], sample), xyz[2], xyz[1], xyz[0]])


class _Link(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, values: Tensor, result: Callable[[], Tensor], align: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.result, ctx.align = result, align
        return result()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        refuse_second_derivative("sparse_coo_tensor")
        return ctx.align(grad).values()


def link_to_values(sparse: Tensor, values: Tensor, align: Callable[[Tensor], Tensor]) -> Tensor:
    result = [sparse].pop  # Hides the tensor from autograd, and does not keep it alive.
    return refuse_second_backward("sparse_coo_tensor", _Link.apply(values, result, align), result)


def relu(x: Tensor) -> Tensor:
    return keep(~(x <= 0), x)


def join(x: Tensor, y: Tensor, groups: Groups | None, concat: bool) -> Tensor:
    if groups is not None:
        count = size(groups.offsets)
        x, y = (
            sum_by(append(places, count - 1), append(values, 0), count)[:-1]
            for values, places in ((x, groups.group_of[: size(x)]), (y, groups.group_of[size(x) :]))
        )
    return common.concat([x, y], 1) if concat else x + y
