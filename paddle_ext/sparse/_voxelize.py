"""From points to a sparse tensor, or to padded voxels."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .. import _checks
from .._entry import graph_breaking
from .._errors import ArgumentValueError
from .._ops import sparse_tensor as op
from .._paddle.stock import concat
from .._paddle.tensors import dtype_of, wide_dtype
from . import _object, _sites
from ._points import REDUCTIONS, pooled, rows_in


def _numbers(name: str, value: Any, count: int, least: float) -> list[float]:
    values = _checks.sequence(name, value)
    if len(values) != count:
        raise ArgumentValueError(f"{name} must be {count} numbers, got {value!r}")
    return [_checks.real(f"each number in {name}", number, least, 1e100) for number in values]


def _sizes_and_bounds(voxel_size: Any, point_range: Any) -> tuple[list[float], list[float]]:
    voxel_size = _checks.plain(voxel_size)
    sizes = _numbers("voxel_size", [voxel_size] * 3 if isinstance(voxel_size, (int, float)) else voxel_size, 3, 1e-100)
    return sizes, _numbers("point_range", point_range, 6, -1e100)


def _grid(samples: int, extents: list[int], sizes: list[float], bounds: list[float]) -> tuple[int, ...]:
    if min(extents) < 1:
        raise ArgumentValueError(
            f"point_range {bounds} must span at least one voxel of voxel_size {sizes} along each axis"
        )
    return _sites.checked_grid("the grid of point_range and voxel_size", [samples, *reversed(extents)])


def _extents(sizes: list[float], bounds: list[float]) -> list[int]:
    """The cells along x, y and z. Halves round up, as in spconv."""
    ratios = [(high - low) / size for low, high, size in zip(bounds, bounds[3:], sizes)]
    slacks = [min(1e-6 * abs(ratio), 0.01) for ratio in ratios]  # The numbers may have been float32.
    extents = [math.floor(ratio + slack + 0.5) for ratio, slack in zip(ratios, slacks)]
    for axis, ratio, slack, extent, low, size in zip("xyz", ratios, slacks, extents, bounds, sizes):
        if 0 < extent < ratio - slack:
            warnings.warn(
                f"voxelize: point_range spans {ratio:g} voxels along {axis} and the grid has {extent}, "
                f"so points from {axis} = {low + extent * size:g} on are dropped",
                stacklevel=5,
            )
    return extents


def _hard_extents(sizes: list[float], bounds: list[float], dtype: str) -> list[int]:
    """As spconv finds them, in the points' own arithmetic."""
    with np.errstate(all="ignore"):
        ratios = (np.array(bounds[3:], dtype) - np.array(bounds[:3], dtype)) / np.array(sizes, dtype)
    return [math.floor(ratio + 0.5) for ratio in np.nan_to_num(ratios).tolist()]


def _check_columns(points: Tensor) -> None:
    if 0 <= points.shape[1] < 3:
        raise ArgumentValueError(f"points must have columns x, y and z, got shape {list(points.shape)}")


def _batch(name: str, given: Any) -> list[Tensor]:
    """One float matrix, or a list of them with one width and dtype."""
    listed = isinstance(given, (list, tuple))
    parts = [
        paddle.to_tensor(part) if isinstance(part, np.ndarray) else part for part in (given if listed else [given])
    ]
    if not parts:
        raise ArgumentValueError(f"{name} must not be an empty list")
    for place, part in enumerate(parts):
        label = f"{name}[{place}]" if listed else name
        _checks.tensor(label, part, [dtype_of(parts[0])] if place else _checks.ALL_FLOATS)
        _checks.shape(label, part, ["points", parts[0].shape[1] if place else "columns"])
    return parts


@graph_breaking("voxelize")
def voxelize(
    points: Tensor | Sequence[Tensor],
    voxel_size: float | Sequence[float],
    point_range: Sequence[float],
    features: Tensor | Sequence[Tensor] | None = None,
    reduce: str = "mean",
) -> tuple[Tensor, Tensor]:
    """Pools points into the voxels that hold them.

    Args:
        points: `[points, 3 or more]`: x, y, z and any further columns. A list of them is a batch.
        voxel_size: Along x, y and z, or one size for all.
        point_range: Three minima, then three exclusive maxima. The grid is extent / size, rounded with halves up,
            and D, H, W = z, y, x. It warns if the grid ends before the range does.
        features: `[points, channels]`, as a list or joined for a batch. By default, the points. They get gradients.
        reduce: "mean", "max" or "sum".

    Returns:
        The sorted NDHWC tensor, and each point's row in it: −1 where the point is outside or not finite.

    Examples:
        >>> points = paddle.to_tensor([[0.25, 0.0, 0.0], [0.75, 0.0, 0.0], [9.0, 0.0, 0.0]])
        >>> x, rows = paddle_ext.sparse.voxelize(points, [1, 1, 1], [0, 0, 0, 4, 2, 1])
        >>> list(x.shape), x.values().tolist(), rows.tolist()
        ([1, 1, 2, 4, 3], [[0.5, 0.0, 0.0]], [0, 0, -1])
    """
    clouds = _batch("points", points)
    _check_columns(clouds[0])
    sizes, bounds = _sizes_and_bounds(voxel_size, point_range)
    grid = _grid(len(clouds), _extents(sizes, bounds), sizes, bounds)
    _checks.choice("reduce", reduce, REDUCTIONS)

    parts = clouds if features is None else _batch("features", features)
    counts, given = [cloud.shape[0] for cloud in clouds], [part.shape[0] for part in parts]
    if given != counts and given != [sum(counts)] and min(counts + given) >= 0:
        raise ArgumentValueError(f"features must have a row for each point, {counts}, got {given}")

    cells = concat([op.cells(cloud, sample, sizes, bounds) for sample, cloud in enumerate(clouds)], 1)
    groups = op.group_sites(cells, grid, "sorted", drop_outside=True)
    sites, values = _sites.Sites(groups.sites, grid), pooled(concat(parts), groups.members, groups.offsets, reduce)
    return _object.pack(sites, values), rows_in(sites, groups.group_of)


@graph_breaking("hard_voxelize")
def hard_voxelize(
    points: Tensor,
    voxel_size: float | Sequence[float],
    point_range: Sequence[float],
    max_points: int,
    max_voxels: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Lists one cloud's points by voxel, as spconv and Paddle3D do for the detectors that were trained with them.

    A point's cell is floor((point − minimum) / size), with every step in the points' dtype. Voxels, and the points in
    each, are in order of arrival, and later ones are dropped.

    Args:
        points: `[points, C]`: x, y, z and any further columns. They get gradients.
        voxel_size: As in `voxelize`, and so is `point_range`.
        max_points: The most that a voxel keeps.
        max_voxels: The most voxels.

    Returns:
        The voxels, `[V, max_points, C]` and padded with zeros; their cells, `[V, 3]` as z, y, x; and their numbers of
        points, `[V]`. The last two are int32.

    Examples:
        >>> points = paddle.to_tensor([[3.5, 0.0, 0.0], [0.5, 1.5, 0.0], [3.25, 0.0, 0.0]])
        >>> voxels, cells, counts = paddle_ext.sparse.hard_voxelize(points, [1, 1, 1], [0, 0, 0, 4, 2, 1], 2, 100)
        >>> voxels[:, :, 0].tolist(), cells.tolist(), counts.tolist()
        ([[3.5, 3.25], [0.5, 0.0]], [[0, 0, 3], [0, 1, 0]], [2, 1])
    """
    points = paddle.to_tensor(points) if isinstance(points, np.ndarray) else points
    _checks.tensor("points", points, _checks.ALL_FLOATS)
    _checks.shape("points", points, ["points", "columns"])
    _check_columns(points)
    sizes, bounds = _sizes_and_bounds(voxel_size, point_range)
    grid = _grid(1, _hard_extents(sizes, bounds, wide_dtype(points)), sizes, bounds)
    if max(grid) > 2**31:
        raise ArgumentValueError(f"point_range and voxel_size give the grid {list(grid[1:])}, too long for int32 cells")
    limits = _checks.integer("max_points", max_points, 1, 2**24), _checks.integer("max_voxels", max_voxels, 0)
    groups = op.group_sites(op.hard_cells(points, sizes, bounds), grid, "first", drop_outside=True)
    return op.fill_voxels(points, groups, *limits)
