"""Pooling, over stored points only."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from ... import _checks
from ..._entry import graph_breaking, named
from ..._ops import sparse_tensor
from .. import _sites
from ._window import Window


def _pool_window(kernel_size: Any, stride: Any, padding: Any, data_format: str) -> Window:
    _checks.choice("data_format", data_format, ["NDHWC"])
    return Window(kernel_size, kernel_size if stride is None else stride, padding)


@graph_breaking("max_pool3d")
def max_pool3d(
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    data_format: str = "NDHWC",
    name: str | None = None,
) -> Tensor:
    """The largest stored value in each window that holds a point. The window's first tie takes the gradient.

    Examples:
        >>> x = paddle_ext.sparse.sparse_coo_tensor([[0, 0], [0, 0], [0, 1], [0, 1]], [[-3.0], [-2.0]], [1, 2, 2, 2, 1])
        >>> paddle_ext.sparse.nn.functional.max_pool3d(x, 2).values().tolist()
        [[-2.0]]
    """
    window = _pool_window(kernel_size, stride, padding, data_format)
    sites, values = _sites.unpack("x", x)
    geometry = window.from_fine(sites.grid, _checks.flag("ceil_mode", ceil_mode))
    coarse = sites.reach(geometry, transposed=False)
    rows, offsets = sites.map_to(coarse, geometry).windows()
    return _sites.pack(coarse, _sites.reduce_rows(values, rows, offsets, "max"))


class MaxPool3D(paddle.nn.Layer):
    """`max_pool3d` as a layer. `return_mask` must be False.

    Examples:
        >>> x = paddle_ext.sparse.sparse_coo_tensor([[0], [5], [5], [5]], [[1.0]], [1, 8, 8, 8, 1])
        >>> paddle_ext.sparse.nn.MaxPool3D(2)(x).indices().tolist()
        [[0], [2], [2], [2]]
    """

    @named("MaxPool3D")
    def __init__(
        self,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        return_mask: bool = False,
        ceil_mode: bool = False,
        data_format: str = "NDHWC",
        name: str | None = None,
    ) -> None:
        super().__init__()
        _pool_window(kernel_size, stride, padding, data_format)
        _checks.choice("return_mask", return_mask, [False])
        self.ksize, self.stride, self.padding = _checks.plain((kernel_size, stride, padding))
        self.ceil_mode = _checks.flag("ceil_mode", ceil_mode)

    @graph_breaking("MaxPool3D")
    def forward(self, x: Tensor) -> Tensor:
        """See `max_pool3d`."""
        return max_pool3d(x, self.ksize, self.stride, self.padding, self.ceil_mode)

    def extra_repr(self) -> str:
        return f"kernel_size={self.ksize}, stride={self.stride}, padding={self.padding}"


def _pool_samples(x: Tensor, mode: str) -> Tensor:
    sites, values = _sites.unpack("x", x)
    batch = _checks.integer("x's batch size", sites.grid[0], 0, 2**30)
    pooled = _sites.reduce_rows(values, *sparse_tensor.group_samples(sites.own, batch), mode)
    return pooled if sites.eager else pooled.reshape([batch, values.shape[1]])


class GlobalAvgPool3D(paddle.nn.Layer):
    """The mean of each sample's stored points, as a dense `[N, C]`. An empty sample gives zeros.

    Examples:
        >>> x = paddle_ext.sparse.sparse_coo_tensor([[0, 0], [0, 0], [0, 1], [0, 1]], [[1.0], [3.0]], [2, 2, 2, 2, 1])
        >>> paddle_ext.sparse.nn.GlobalAvgPool3D()(x).tolist()
        [[2.0], [0.0]]
    """

    @graph_breaking("GlobalAvgPool3D")
    def forward(self, x: Tensor) -> Tensor:
        """Takes an NDHWC SparseCooTensor."""
        return _pool_samples(x, "mean")


class GlobalMaxPool3D(paddle.nn.Layer):
    """The maximum of each sample's stored points, as a dense `[N, C]`. An empty sample gives zeros.

    Examples:
        >>> x = paddle_ext.sparse.sparse_coo_tensor([[0, 0], [0, 0], [0, 1], [0, 1]], [[-1.0], [-3.0]], [2, 2, 2, 2, 1])
        >>> paddle_ext.sparse.nn.GlobalMaxPool3D()(x).tolist()
        [[-1.0], [0.0]]
    """

    @graph_breaking("GlobalMaxPool3D")
    def forward(self, x: Tensor) -> Tensor:
        """Takes an NDHWC SparseCooTensor."""
        return _pool_samples(x, "max")
