"""For the sparse ops' twins: sites as 64-bit keys, whose order is that of their coordinates."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from .._paddle.stock import keep


def column(values: Sequence[float], dtype: str = "int64") -> Tensor:
    return paddle.to_tensor(np.array(values, dtype).reshape(-1, 1))


def strides_of(grid: Sequence[int]) -> list[int]:
    return [math.prod(max(1, extent) for extent in grid[axis + 1 :]) for axis in range(len(grid))]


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
