"""For the sparse ops' twins: sites as 64-bit keys, whose order is that of their coordinates."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from .._paddle.stock import keep


def column(values: Sequence[float] | np.ndarray, dtype: str = "int64") -> Tensor:
    return paddle.to_tensor(np.array(values, dtype).reshape(-1, 1))


def strides_of(grid: Sequence[int]) -> list[int]:
    return [math.prod(max(1, extent) for extent in grid[axis + 1 :]) for axis in range(len(grid))]


def cell_count(grid: Sequence[int]) -> int:
    return strides_of(grid)[0] * max(1, grid[0])


def outside_key(grid: Sequence[int]) -> Tensor:
    """Of shape [1]. `paddle.full` would take the number through float64."""
    return paddle.to_tensor(np.array([cell_count(grid)]))


def keys_if(inside: Tensor, keys: Tensor, grid: Sequence[int]) -> Tensor:
    """The others get `outside_key`. A `where` that broadcasts would be a dozen ops."""
    outside = outside_key(grid)
    return keep(inside, keys - outside) + outside


def with_sentinel(indices: Tensor) -> Tensor:
    """As int64, with one more site, which is outside every grid."""
    return paddle.concat([indices.astype("int64"), column([-(2**62)] * indices.shape[0])], 1)


def keys_of(sites: Tensor, grid: Sequence[int]) -> Tensor:
    """Keys in the order of the coordinates. A site outside the grid gets `outside_key`."""
    inside = (sites >= 0) & (sites < column(grid))
    return keys_if(inside.all(0), (keep(inside, sites) * column(strides_of(grid))).sum(0), grid)
