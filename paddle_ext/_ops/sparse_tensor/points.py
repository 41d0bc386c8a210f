"""Between points and the sites that hold them: finding a cell's row, a position's corners, and pooling."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from ..._errors import ArgumentIndexError
from ..._paddle.stock import (
    append,
    checked,
    count_of,
    count_up_to,
    keep,
    scalar,
    search,
    size,
    stable_order,
    sum_by,
    take_rows,
    without_last,
)
from ..._paddle.tensors import as_dtype, dtype_of, is_eager
from .. import kernels
from ..grid import column, keys_of, outside_key, with_sentinel


def find_rows(indices: Tensor, grid: Sequence[int], cells: Tensor) -> Tensor:
    """The row of each of `cells`, `[points, axes]`, among distinct sites, or −1."""
    if not kernels.can_run("sparse_tensor", indices):
        return _rows_of(indices, grid, with_sentinel(cells.transpose([1, 0])))[:-1]
    return kernels.constants(kernels.call("sparse_find_rows", indices, cells, shape=list(grid)))[0]


def corners(indices: Tensor, grid: Sequence[int], places: Tensor) -> tuple[Tensor, Tensor]:
    """`[points, 2^rank]` each: the rows of the cells round each place, or −1, and their multilinear weights."""
    if not kernels.can_run("sparse_tensor", indices):
        return _corners_twin(indices, grid, places)
    rows, weights = kernels.constants(kernels.call("sparse_corners", indices, places, shape=list(grid)))
    return rows, weights


def group_points(rows: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Members and offsets: site s holds the points members[offsets[s]:offsets[s + 1]], other than −1."""
    if not kernels.can_run("sparse_tensor", indices):
        return _group_points_twin(rows, indices)
    members, offsets = kernels.constants(kernels.call("sparse_group_points", rows, indices))
    return members, offsets


def pool(features: Tensor, members: Tensor, offsets: Tensor, mean: bool) -> Tensor:
    """Each group's sum or mean, taken in float64: a float32 sum of far coordinates would lose a voxel's digits."""
    if not kernels.can_run("sparse_tensor", features):
        return _pool_twin(features, members, offsets, mean)
    return kernels.call("sparse_pool_points", features, members, offsets, mean=mean)[0]


def check_rows(rows: Tensor, count: int) -> None:
    """Raises what the kernel would."""
    given = rows.numpy()
    if (bad := (given < -1) | (given >= count)).any():
        raise ArgumentIndexError(f"rows[{bad.argmax()}] = {given[bad.argmax()]} is outside [-1, {count})") from None


def _rows_of(indices: Tensor, grid: Sequence[int], cells: Tensor) -> Tensor:
    """`cells` is int64 `[axes, points]`, and not empty."""
    keys, wanted = keys_of(with_sentinel(indices), grid), keys_of(cells, grid)
    order = paddle.argsort(keys)
    rows = paddle.gather(order, search(paddle.gather(keys, order), wanted))
    return keep((paddle.gather(keys, rows) == wanted) & (wanted != outside_key(grid)), rows, -1)


def _corners_twin(indices: Tensor, grid: Sequence[int], places: Tensor) -> tuple[Tensor, Tensor]:
    """Tensors here are `[axes, points, corners]`, and the last point is a sentinel."""
    rank = len(grid) - 1
    uppers = np.array([(0, *corner) for corner in itertools.product((0, 1), repeat=rank)], "float64").T[:, None]
    upper, centres = paddle.to_tensor(uppers), column([0] + [0.5] * rank, "float64").unsqueeze(2)
    from_centre = append(places.astype("float64"), -9).transpose([1, 0]).unsqueeze(2) - centres
    from_centre = keep(from_centre.abs() < 2.0**62, from_centre, -9)
    low = from_centre.floor()
    share = from_centre - low
    weights = (upper * share + (1 - upper) * (1 - share))[1:].prod(0)
    rows = _rows_of(indices, grid, (low + upper).astype("int64").reshape([rank + 1, -1])).reshape([-1, 2**rank])
    counts = (rows >= 0) & (weights > 0) & (share[0] <= 0)
    return keep(counts, rows, -1)[:-1], as_dtype(keep(counts, weights)[:-1], dtype_of(places))


def _group_points_twin(rows: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    count, given = scalar(size(indices, 1)), append(rows.astype("int64"), -1)
    if is_eager(rows):
        check_rows(rows, indices.shape[1])
    else:
        given = checked(given, (given.min() >= -1) & (given.max() < count))
    sites = paddle.where(given < 0, count, given)
    offsets = count_up_to(sites + 1, count + 1)
    return stable_order(sites)[: offsets[-1]], offsets


def _pool_twin(features: Tensor, members: Tensor, offsets: Tensor, mean: bool) -> Tensor:
    """The sentinel is a row of zeros, in a group of its own."""
    members = append(members, size(features))
    group_of = count_up_to(append(offsets, size(members))[1:], size(members))
    sums = sum_by(group_of, take_rows(append(features.astype("float64"), 0), members), size(offsets))
    if mean:
        sums = sums / count_of(group_of, size(offsets)).clip(min=1).astype("float64").unsqueeze(1)
    return as_dtype(without_last(sums), dtype_of(features))
