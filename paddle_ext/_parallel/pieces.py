"""Cutting flat tensors into what goes to each rank, and joining what comes back."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor


def joined(parts: Sequence[Tensor], dtype: str | paddle.dtype) -> Tensor:
    filled = [part for part in parts if part.shape[0]]
    return paddle.concat(filled) if len(filled) > 1 else filled[0] if filled else paddle.empty([0], dtype)


class Pieces:
    """Sizes of a flat tensor's pieces, `[rows, columns]` in row-major order, and the way to reorder them."""

    def __init__(self, sizes: np.ndarray) -> None:
        self.sizes = sizes

    def by_column(self, rows: Sequence[Tensor]) -> Tensor:
        """Joins flat tensors, one per row, column after column."""
        ends = self.sizes.cumsum(1)
        pieces = [
            rows[r][int(ends[r, c] - size) : int(ends[r, c])] for (c, r), size in np.ndenumerate(self.sizes.T) if size
        ]
        return joined(pieces, rows[0].dtype)

    def by_row(self, whole: Tensor) -> list[Tensor]:
        """The reverse of `by_column`."""
        ends = self.sizes.T.cumsum().reshape(self.sizes.T.shape).T
        return [
            joined([whole[int(end - size) : int(end)] for size, end in zip(sizes, row_ends) if size], whole.dtype)
            for sizes, row_ends in zip(self.sizes, ends)
        ]
