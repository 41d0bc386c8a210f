"""From points to a sparse tensor, and back."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .. import _checks, _paddle
from .._entry import graph_breaking
from .._errors import ArgumentIndexError, ArgumentValueError
from .._ops import sparse_tensor as op
from .._paddle.stock import concat
from . import _sites


def _numbers(name: str, value: Any, count: int, least: float) -> list[float]:
    values = _checks.sequence(name, value)
    if len(values) != count:
        raise ArgumentValueError(f"{name} must be {count} numbers, got {value!r}")
    return [_checks.real(f"each number in {name}", number, least, 1e100) for number in values]


def _extents(sizes: list[float], bounds: list[float]) -> list[int]:
    """The cells along x, y and z. Halves round up, as in spconv."""
    ratios = [(high - low) / size for low, high, size in zip(bounds, bounds[3:], sizes)]
    slacks = [min(1e-6 * abs(ratio), 0.01) for ratio in ratios]  # The numbers may have been float32.
    extents = [math.floor(ratio + slack + 0.5) for ratio, slack in zip(ratios, slacks)]
    if min(extents) < 1:
        raise ArgumentValueError(
            f"point_range {bounds} must span at least one voxel of voxel_size {sizes} along each axis"
        )
    for axis, ratio, slack, extent, low, size in zip("xyz", ratios, slacks, extents, bounds, sizes):
        if extent < ratio - slack:
            warnings.warn(
                f"voxelize: point_range spans {ratio:g} voxels along {axis} and the grid has {extent}, "
                f"so points from {axis} = {low + extent * size:g} on are dropped",
                stacklevel=5,
            )
    return extents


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
        _checks.tensor(label, part, [_paddle.dtype_of(parts[0])] if place else _checks.FLOATS_AND_HALVES)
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
    if 0 <= clouds[0].shape[1] < 3:
        raise ArgumentValueError(f"points must have columns x, y and z, got shape {list(clouds[0].shape)}")
    voxel_size = _checks.plain(voxel_size)
    sizes = _numbers("voxel_size", [voxel_size] * 3 if isinstance(voxel_size, (int, float)) else voxel_size, 3, 1e-100)
    bounds = _numbers("point_range", point_range, 6, -1e100)
    extents = _extents(sizes, bounds)
    grid = _sites.checked_grid("the grid of point_range and voxel_size", [len(clouds), *reversed(extents)])
    _checks.choice("reduce", reduce, ("mean", "max", "sum"))

    parts = clouds if features is None else _batch("features", features)
    counts, given = [cloud.shape[0] for cloud in clouds], [part.shape[0] for part in parts]
    if given != counts and given != [sum(counts)] and min(counts + given) >= 0:
        raise ArgumentValueError(f"features must have a row for each point, {counts}, got {given}")

    cells = concat([op.cells(cloud, sample, sizes, bounds) for sample, cloud in enumerate(clouds)], 1)
    groups = op.group_sites(cells, grid, "sorted", drop_outside=True)
    # Features are often coordinates far from the origin, whose float32 sum would lose the digits within a voxel.
    features = _paddle.as_dtype(concat(parts), _paddle.dtype_of(parts[0]) if reduce == "max" else "float64")
    values = _sites.reduce_rows(features, groups.members, groups.offsets, reduce)
    return _sites.pack(
        _sites.Sites(groups.sites, grid), _paddle.as_dtype(values, _paddle.dtype_of(parts[0]))
    ), groups.group_of


@graph_breaking("devoxelize")
def devoxelize(x: Tensor, rows: Tensor) -> Tensor:
    """Each point's features, `[points, channels]`, from a tensor on the sites that `voxelize` gave. Row −1 gives zeros.

    Examples:
        >>> points = paddle.to_tensor([[0.25, 0.0, 0.0], [0.75, 0.0, 0.0], [9.0, 0.0, 0.0]])
        >>> x, rows = paddle_ext.sparse.voxelize(points, [1, 1, 1], [0, 0, 0, 4, 2, 1])
        >>> paddle_ext.sparse.devoxelize(x, rows)[:, 0].tolist()
        [0.5, 0.5, 0.0]
    """
    _, values = _sites.unpack("x", x)
    rows = _checks.index_tensor("rows", rows)
    _checks.shape("rows", rows, ["points"])
    try:
        return _sites.reduce_rows(values, rows.unsqueeze(1), None, trusted=False)
    except ArgumentIndexError:
        given = rows.numpy()
        bad = (given < -1) | (given >= values.shape[0])
        if bad.any():
            place = bad.argmax()
            raise ArgumentIndexError(f"rows[{place}] = {given[place]} is outside [-1, {values.shape[0]})") from None
        raise
