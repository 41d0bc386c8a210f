"""Pooling, over stored points only."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from ... import _checks
from ..._entry import graph_breaking, named
from ..._ops import sparse_tensor
from .. import _object, _sites
from ._window import Window, window_of


def _pool_window(layout: str, kernel_size: Any, stride: Any, padding: Any) -> Window:
    return window_of(layout, kernel_size, kernel_size if stride is None else stride, padding)


def _pool(x: Tensor, window: Window, ceil_mode: bool, mode: str) -> Tensor:
    sites, values = _object.unpack("x", x, [window.layout])
    geometry = window.from_fine(sites.grid, _checks.flag("ceil_mode", ceil_mode))
    coarse = sites.output_sites(geometry, transposed=False)
    rows, offsets = sites.map_to(coarse, geometry).windows()
    return _object.pack(coarse, _sites.reduce_rows(values, rows, offsets, mode))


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
    layout = _checks.choice("data_format", data_format, ["NDHWC"])
    return _pool(x, _pool_window(layout, kernel_size, stride, padding), ceil_mode, "max")


class _PoolLayer(paddle.nn.Layer):
    _layout = "NDHWC"
    _mode: str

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
        _checks.choice("data_format", data_format, [self._layout])
        _pool_window(self._layout, kernel_size, stride, padding)
        _checks.choice("return_mask", return_mask, [False])
        self.ksize, self.stride, self.padding = _checks.plain((kernel_size, stride, padding))
        self.ceil_mode = _checks.flag("ceil_mode", ceil_mode)

    def forward(self, x: Tensor) -> Tensor:
        """Takes a SparseCooTensor. The output's sites are those whose window holds a point, sorted."""
        return _pool(x, _pool_window(self._layout, self.ksize, self.stride, self.padding), self.ceil_mode, self._mode)

    def extra_repr(self) -> str:
        return f"kernel_size={self.ksize}, stride={self.stride}, padding={self.padding}"


class _PoolLayer2D(_PoolLayer):
    _layout = "NHWC"

    def __init__(
        self,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        return_mask: bool = False,
        ceil_mode: bool = False,
        data_format: str = "NHWC",
        name: str | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, return_mask, ceil_mode, data_format, name)


class MaxPool3D(_PoolLayer):
    """`max_pool3d` as a layer. `return_mask` must be False.

    Examples:
        >>> x = paddle_ext.sparse.sparse_coo_tensor([[0], [5], [5], [5]], [[1.0]], [1, 8, 8, 8, 1])
        >>> paddle_ext.sparse.nn.MaxPool3D(2)(x).indices().tolist()
        [[0], [2], [2], [2]]
    """

    _mode = "max"
    __init__ = named("MaxPool3D")(_PoolLayer.__init__)
    forward = graph_breaking("MaxPool3D")(_PoolLayer.forward)


class MaxPool2D(_PoolLayer2D):
    """`MaxPool3D` for an NHWC tensor.

    Examples:
        >>> x = paddle_ext.sparse.sparse_coo_tensor([[0, 0], [0, 1], [0, 1]], [[-3.0], [-2.0]], [1, 2, 2, 1])
        >>> paddle_ext.sparse.nn.MaxPool2D(2)(x).values().tolist()
        [[-2.0]]
    """

    _mode = "max"
    __init__ = named("MaxPool2D")(_PoolLayer2D.__init__)
    forward = graph_breaking("MaxPool2D")(_PoolLayer.forward)


class AvgPool3D(_PoolLayer):
    """The mean of the stored points in each window that holds one. It takes `MaxPool3D`'s arguments.

    Examples:
        >>> x = paddle_ext.sparse.sparse_coo_tensor([[0, 0], [0, 0], [0, 1], [0, 1]], [[1.0], [4.0]], [1, 2, 2, 2, 1])
        >>> paddle_ext.sparse.nn.AvgPool3D(2)(x).values().tolist()
        [[2.5]]
    """

    _mode = "mean"
    __init__ = named("AvgPool3D")(_PoolLayer.__init__)
    forward = graph_breaking("AvgPool3D")(_PoolLayer.forward)


class AvgPool2D(_PoolLayer2D):
    """`AvgPool3D` for an NHWC tensor.

    Examples:
        >>> x = paddle_ext.sparse.sparse_coo_tensor([[0, 0], [0, 1], [0, 1]], [[1.0], [4.0]], [1, 2, 2, 1])
        >>> paddle_ext.sparse.nn.AvgPool2D(2)(x).values().tolist()
        [[2.5]]
    """

    _mode = "mean"
    __init__ = named("AvgPool2D")(_PoolLayer2D.__init__)
    forward = graph_breaking("AvgPool2D")(_PoolLayer.forward)


def _pool_samples(x: Tensor, mode: str) -> Tensor:
    sites, values = _object.unpack("x", x)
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
        """Takes an NDHWC or NHWC SparseCooTensor."""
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
        """Takes an NDHWC or NHWC SparseCooTensor."""
        return _pool_samples(x, "max")
