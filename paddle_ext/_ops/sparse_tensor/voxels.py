"""From points to the cells that hold them, and on to padded voxels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from ..._paddle.serving import rearranged
from ..._paddle.stock import append, keep, positions, scalar, size, widen, without_last
from ..._paddle.tensors import as_dtype, dtype_of
from .. import kernels
from ..grid import column
from .groups import Groups


def _attributes(sample: int, voxel_size: Sequence[float], point_range: Sequence[float]) -> dict[str, Any]:
    sizes, bounds = list(map(kernels.real, voxel_size)), list(map(kernels.real, point_range))
    return {"sample": sample, "voxel_size": sizes, "point_range": bounds}


def cells(points: Tensor, sample: int, voxel_size: Sequence[float], point_range: Sequence[float]) -> Tensor:
    """[4, points]: the sample, then z, y, x. A point that is out of range has a negative coordinate."""
    if not kernels.can_run("sparse_tensor", points):
        return _cells_twin(points, sample, voxel_size, point_range)
    attributes = _attributes(sample, voxel_size, point_range)
    return kernels.constants(kernels.call("sparse_cells", points.detach(), **attributes))[0]


def hard_cells(points: Tensor, voxel_size: Sequence[float], point_range: Sequence[float]) -> Tensor:
    """As `cells`, but with every step rounded to the points' dtype, and with no upper bound."""
    if not kernels.can_run("sparse_tensor", points):
        return _hard_cells_twin(points, voxel_size, point_range)
    attributes = _attributes(0, voxel_size, point_range)
    return kernels.constants(kernels.call("sparse_hard_cells", points.detach(), **attributes))[0]


def fill_voxels(points: Tensor, groups: Groups, max_points: int, max_voxels: int) -> tuple[Tensor, Tensor, Tensor]:
    """The first groups' first points, padded with zeros; the groups' z, y, x; and how many points each keeps."""
    if not kernels.can_run("sparse_tensor", points):
        return _fill_voxels_twin(points, groups, max_points, max_voxels)
    inputs = (points, groups.sites, groups.members, groups.offsets)
    voxels, *lists = kernels.call("sparse_fill_voxels", *inputs, max_points=max_points, max_voxels=max_voxels)
    zyx, counts = kernels.constants(lists)
    return voxels, zyx, counts


def _sample_and_zyx(sample: int, xyz: Tensor) -> Tensor:
    return paddle.stack([paddle.full_like(xyz[0], sample), xyz[2], xyz[1], xyz[0]])


def _cells_twin(points: Tensor, sample: int, voxel_size: Sequence[float], point_range: Sequence[float]) -> Tensor:
    position = points.detach().astype("float64")[:, :3].transpose([1, 0])
    cell = (position - column(point_range[:3], "float64")) / column(voxel_size, "float64")
    # As the points' own type holds them.
    bounds = column(point_range, "float64").astype(points.dtype).astype("float64")
    inside = position.isfinite() & (position >= bounds[:3]) & (position < bounds[3:])
    return _sample_and_zyx(sample, keep(inside, cell.clip(min=0), -1).astype("int64"))


def _hard_cells_twin(points: Tensor, voxel_size: Sequence[float], point_range: Sequence[float]) -> Tensor:
    def rounded(value: Tensor) -> Tensor:
        return widen(as_dtype(value, dtype_of(points)))

    position = rearranged(lambda each: each[:, :3].transpose([1, 0]), widen(points.detach()))
    low, sizes = rounded(column(point_range[:3], "float64")), rounded(column(voxel_size, "float64"))
    steps = rounded(rounded(position - low) / sizes)
    return _sample_and_zyx(0, keep((steps >= 0) & (steps < 2.0**62), steps, -1).astype("int64"))


def _fill_voxels_twin(
    points: Tensor, groups: Groups, max_points: int, max_voxels: int
) -> tuple[Tensor, Tensor, Tensor]:
    # One more voxel, which is empty, keeps every tensor from being so.
    offsets = groups.offsets[: max_voxels + 1]
    counts = (append(offsets[1:], offsets[-1]) - offsets).clip(max=max_points)
    slots = positions(max_points).unsqueeze(0)
    filled = slots < counts.unsqueeze(1)
    places = paddle.where(filled, offsets.unsqueeze(1) + slots, scalar(size(groups.members)))
    rows = paddle.gather(append(groups.members, size(points)), places.flatten())
    voxels = paddle.gather(append(widen(points), 0), rows).reshape([-1, max_points, points.shape[1]])
    zyx = groups.sites.transpose([1, 0])[:max_voxels, 1:]
    return as_dtype(without_last(voxels), dtype_of(points)), zyx.astype("int32"), counts[:-1].astype("int32")
