"""Grouping rows by site, voxelising, ReLU, joins and densifying. The twins work through sorted keys."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from .. import _paddle
from .._errors import ArgumentIndexError
from .._paddle import as_dtype, dtype_of, is_eager, refuse_second_backward, refuse_second_derivative, stock
from .._paddle.stock import append, distinct, keep, positions, scalar, size, stable_order, sum_by, widen
from . import kernels
from .grid import cell_count, column, keys_of, with_sentinel

# By first occurrence; sorted; or sorted unless the two halves of the rows are identical.
Order = Literal["first", "sorted", "union"]


class Groups(NamedTuple):
    """Rows grouped by site. Group g holds the rows members[offsets[g]:offsets[g + 1]]."""

    sites: Tensor
    group_of: Tensor
    members: Tensor
    offsets: Tensor


def group_sites(indices: Tensor, grid: Sequence[int], order: Order = "first", drop_outside: bool = False) -> Groups:
    if not kernels.can_run(indices):
        return _group_sites_twin(indices, grid, order, drop_outside)
    parts = kernels.call("sparse_group", indices, shape=list(grid), order=order, drop_outside=drop_outside)
    return Groups(*kernels.constants(parts))


def group_samples(indices: Tensor, batch: int) -> tuple[Tensor, Tensor]:
    """Members and offsets: sample b holds the rows members[offsets[b]:offsets[b + 1]]."""
    if not kernels.can_run(indices):
        return _group_samples_twin(indices, batch)
    members, offsets = kernels.constants(kernels.call("sparse_samples", indices, batch=batch))
    return members, offsets


def cells(points: Tensor, sample: int, voxel_size: Sequence[float], point_range: Sequence[float]) -> Tensor:
    """[4, points]: the sample, then z, y, x. A point that is out of range has a negative coordinate."""
    if not kernels.can_run(points):
        return _cells_twin(points, sample, voxel_size, point_range)
    sizes, bounds = [kernels.real(number) for number in voxel_size], [kernels.real(number) for number in point_range]
    found = kernels.call("sparse_cells", points.detach(), sample=sample, voxel_size=sizes, point_range=bounds)
    return kernels.constants(found)[0]


def link_to_values(sparse: Tensor, values: Tensor, align: Callable[[Tensor], Tensor]) -> Tensor:
    """`sparse`, such that the values of `align(its gradient)` become the gradient of `values`."""
    if not (_paddle.CUSTOM_OPS_TAKE_SPARSE and kernels.can_run(values)):
        return _link_twin(sparse, values, align)
    (out,) = kernels.call("sparse_pack", values)
    _paddle.replace_contents(out, sparse)
    out.register_hook(align)
    return out


def relu(x: Tensor) -> Tensor:
    if not kernels.can_run(x):
        wide = widen(x)
        return as_dtype(keep(~(wide <= 0), wide), dtype_of(x))
    return kernels.call("sparse_relu", x)[0]


def join(x: Tensor, y: Tensor, groups: Groups | None, concat: bool) -> Tensor:
    """Adds or concatenates rows. `groups` counts through x's rows and then y's; None pairs them in order."""
    if not kernels.can_run(x):
        return as_dtype(_join_twin(widen(x), widen(y), groups, concat), dtype_of(x))
    members, offsets = (groups.members, groups.offsets) if groups else (None, None)
    return kernels.call("sparse_join", x, y, members, offsets, concat=concat, needs_grad=kernels.needs_grad(x, y))[0]


def to_dense(values: Tensor, indices: Tensor, grid: Sequence[int], channels_first: bool) -> Tensor:
    """`values` is a matrix, on distinct sites. Its columns become the last axis, or the second."""
    if not kernels.can_run(values):
        return _to_dense_twin(values, indices, grid, channels_first)
    return kernels.call("sparse_to_dense", values, indices, shape=list(grid), channels_first=channels_first)[0]


def _group_sites_twin(indices: Tensor, grid: Sequence[int], order: Order, drop_outside: bool) -> Groups:
    if is_eager(indices) and not drop_outside:
        given = indices.numpy()
        outside = (given.T < 0) | (np.array(grid) <= given.T)
        if outside.any():
            row, axis = np.argwhere(outside)[0]
            raise ArgumentIndexError(f"indices[{axis}, {row}] = {given[axis, row]} is outside the grid {list(grid)}")
    sites = with_sentinel(indices)
    keys, group_of = distinct(keys_of(sites, grid))
    count = size(keys)

    def list_members() -> tuple[Tensor, Tensor]:
        members = stable_order(group_of)
        return members, paddle.searchsorted(paddle.gather(group_of, members), positions(count))

    members, offsets = list_members()
    if order != "sorted":
        first_rows = paddle.gather(members, offsets)
        by_first = paddle.gather(paddle.argsort(paddle.argsort(first_rows)), group_of)
        if order == "union":
            half = scalar(size(indices, 1) // 2)
            twice = (by_first == positions(size(sites, 1)) % half.clip(min=1))[:-1].all()
            by_first = paddle.where(twice & (half * 2 == size(indices, 1)), by_first, group_of)
        group_of = by_first
        members, offsets = list_members()
    firsts = paddle.gather(sites, paddle.gather(members, offsets), 1)[:, :-1].astype(indices.dtype)
    return Groups(firsts, keep(group_of < count - 1, group_of, -1)[:-1], members[: offsets[-1]], offsets)


def _group_samples_twin(indices: Tensor, batch: int) -> tuple[Tensor, Tensor]:
    samples = append(indices[0].astype("int64"), batch)
    members = stable_order(samples)
    return members[:-1], paddle.searchsorted(paddle.gather(samples, members), positions(batch + 1))


def _cells_twin(points: Tensor, sample: int, voxel_size: Sequence[float], point_range: Sequence[float]) -> Tensor:
    position = points.detach()[:, :3].astype("float64").transpose([1, 0])
    cell = (position - column(point_range[:3], "float64")) / column(voxel_size, "float64")
    bounds = (
        column(point_range, "float64").astype(points.dtype).astype("float64")
    )  # As the points' own type holds them.
    inside = position.isfinite() & (position >= bounds[:3]) & (position < bounds[3:])
    xyz = keep(inside, cell.clip(min=0), -1).astype("int64")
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


def _link_twin(sparse: Tensor, values: Tensor, align: Callable[[Tensor], Tensor]) -> Tensor:
    result = [sparse].pop  # Hides the tensor from autograd, and does not keep it alive.
    return refuse_second_backward("sparse_coo_tensor", _Link.apply(values, result, align), result)


def _join_twin(x: Tensor, y: Tensor, groups: Groups | None, concat: bool) -> Tensor:
    if groups is not None:
        count = size(groups.offsets)
        x, y = (
            sum_by(append(places, count - 1), append(values, 0), count)[:-1]
            for values, places in ((x, groups.group_of[: size(x)]), (y, groups.group_of[size(x) :]))
        )
    return stock.concat([x, y], 1) if concat else x + y


def _to_dense_twin(values: Tensor, indices: Tensor, grid: Sequence[int], channels_first: bool) -> Tensor:
    rows = sum_by(keys_of(with_sentinel(indices), grid), append(widen(values), 0), cell_count(grid) + 1)
    dense = rows[: math.prod(grid)].reshape([*grid, values.shape[1]])
    if channels_first:
        dense = dense.transpose([0, len(grid), *range(1, len(grid))])
    return as_dtype(dense, dtype_of(values))
