"""Between points and a sparse tensor's sites, as point-voxel networks go back and forth."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .. import _checks
from .._entry import graph_breaking
from .._errors import ArgumentIndexError, ArgumentValueError
from .._ops import embedding_bag
from .._ops import sparse_tensor as op
from .._paddle.stock import detach
from .._paddle.tensors import as_dtype, dtype_of, moved_to, wide_dtype
from .._paddle.weak_tensor_map import WeakTensorMap
from . import _object
from ._sites import Sites, reduce_rows, same_indices

REDUCTIONS = ("mean", "max", "sum")
# The indices and grid that some rows were found in. Rows are plain integers, which would fit any tensor large enough.
_found_in: WeakTensorMap[tuple[Tensor, tuple[int, ...]]] = WeakTensorMap()


def rows_in(sites: Sites, rows: Tensor) -> Tensor:
    if sites.eager:
        _found_in.set(rows, (sites.own, sites.grid))
    return rows


def _checked_rows(rows: Any, name: str, sites: Sites) -> Tensor:
    if sites.eager and (found_in := _found_in.get(rows)):
        own, grid = found_in
        if grid != sites.grid or not same_indices(moved_to(own, sites.own.place), sites.own):
            raise ArgumentValueError(
                f"rows were found among {own.shape[1]} sites of the grid {list(grid)}, and {name} has other sites, "
                f"{sites.own.shape[1]} of the grid {list(sites.grid)}: use find_rows for those"
            )
    rows = _checks.index_tensor("rows", rows)
    _checks.shape("rows", rows, ["points"])
    return rows


def pooled(features: Tensor, members: Tensor, offsets: Tensor, reduce: str) -> Tensor:
    if reduce == "max":
        return reduce_rows(features, members, offsets, reduce)
    return op.pool(features, members, offsets, reduce == "mean")


@graph_breaking("find_rows")
def find_rows(x: Tensor, cells: Tensor) -> Tensor:
    """Each cell's row in `x.values()`, as int64, or −1 where x has no point or the cell is outside the grid.

    Args:
        cells: Integers, `[points, 1 + rank]`: the sample, then a coordinate for each of x's other sparse axes.

    Examples:
        >>> x = paddle_ext.sparse.sparse_coo_tensor([[0, 0], [3, 1], [2, 0]], [[1.0], [2.0]], [1, 4, 4, 1])
        >>> paddle_ext.sparse.find_rows(x, paddle.to_tensor([[0, 1, 0], [0, 1, 1], [0, 3, 2]])).tolist()
        [1, -1, 0]
    """
    sites = _object.split("x", x)[0]
    cells = _checks.index_tensor("cells", cells)
    _checks.shape("cells", cells, ["points", len(sites.grid)], "x")
    return rows_in(sites, op.find_rows(sites.own, sites.grid, cells))


@graph_breaking("pool_points")
def pool_points(features: Tensor, rows: Tensor, like: Tensor, reduce: str = "mean") -> Tensor:
    """Reduces points' features onto the sites of `like`, in their order. A site with no point gets zeros.

    Args:
        features: `[points, channels]`. They get gradients.
        rows: Each point's row in `like`, as `voxelize` or `find_rows` gives it. −1 is skipped.
        reduce: "mean", "max" or "sum". Sums are taken in float64.

    Examples:
        >>> like = paddle_ext.sparse.sparse_coo_tensor([[0, 0], [3, 1], [2, 0]], [[0.0], [0.0]], [1, 4, 4, 1])
        >>> features, rows = paddle.to_tensor([[1.0], [2.0], [9.0]]), paddle.to_tensor([1, 1, -1])
        >>> paddle_ext.sparse.pool_points(features, rows, like).values().tolist()
        [[0.0], [1.5]]
    """
    sites = _object.split("like", like)[0]
    rows = _checked_rows(rows, "like", sites)
    _checks.tensor("features", features, _checks.ALL_FLOATS)
    _checks.shape("features", features, [rows.shape[0], "channels"], "rows")
    _checks.choice("reduce", reduce, REDUCTIONS)
    sites = sites.beside(features)
    return _object.pack(sites, pooled(features, *op.group_points(rows, sites.own), reduce))


@graph_breaking("interpolate")
def interpolate(x: Tensor, positions: Tensor) -> Tensor:
    """x at real positions, `[points, channels]`. The values get a gradient, and the positions none.

    It is multilinear over the surrounding cells that are stored, with their weights scaled to sum to 1, or zeros if
    there are none.

    Args:
        x: An NDHWC or NHWC SparseCooTensor.
        positions: `[points, 1 + rank]`: the sample, then coordinates in cells, in the order of x's axes. Cell i spans
            [i, i + 1), and its value lies at i + 0.5.

    Examples:
        >>> x = paddle_ext.sparse.sparse_coo_tensor([[0, 0], [0, 0], [0, 1]], [[10.0], [20.0]], [1, 1, 4, 1])
        >>> paddle_ext.sparse.interpolate(x, paddle.to_tensor([[0, 0.5, 0.75], [0, 0.5, 2.0], [0, 0.5, 3.0]])).tolist()
        [[12.5], [20.0], [0.0]]
    """
    sites, values = _object.unpack("x", x)
    positions = paddle.to_tensor(positions) if isinstance(positions, np.ndarray) else positions
    _checks.tensor("positions", positions, _checks.ALL_FLOATS)
    _checks.shape("positions", positions, ["points", len(sites.grid)], "x")
    exact = "float64" if "float64" in (dtype_of(positions), dtype_of(values)) else "float32"
    rows, weights = op.corners(sites.own, sites.grid, as_dtype(detach(positions), exact))
    weights = as_dtype(weights, wide_dtype(values))
    return embedding_bag.embedding_bag(values, embedding_bag.Bags(rows, None, weights, "mean", -1, trusted=True))


@graph_breaking("devoxelize")
def devoxelize(x: Tensor, rows: Tensor) -> Tensor:
    """Each point's features, `[points, channels]`, by the rows that `voxelize` or `find_rows` gave. −1 gives zeros.

    In eager mode, rows that were found among other sites than x's are a ValueError.

    Examples:
        >>> points = paddle.to_tensor([[0.25, 0.0, 0.0], [0.75, 0.0, 0.0], [9.0, 0.0, 0.0]])
        >>> x, rows = paddle_ext.sparse.voxelize(points, [1, 1, 1], [0, 0, 0, 4, 2, 1])
        >>> paddle_ext.sparse.devoxelize(x, rows)[:, 0].tolist()
        [0.5, 0.5, 0.0]
    """
    sites, values = _object.unpack("x", x)
    rows = _checked_rows(rows, "x", sites)
    try:
        return reduce_rows(values, rows.unsqueeze(1), None, trusted=False)
    except ArgumentIndexError:
        op.check_rows(rows, values.shape[0])
        raise
