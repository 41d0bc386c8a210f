"""Sparse convolutions as layers."""

from __future__ import annotations

import math
from typing import Any

import paddle
from paddle import Tensor

from ... import _checks
from ..._entry import graph_breaking, named
from ..._paddle.layers import parameter_of
from .._object import Unpacked, pack
from ._convolution import Convolution, checked_groups
from ._window import Window


class ConvLayer(paddle.nn.Layer):
    """Attributes have stock Paddle's names, which initialisation helpers read."""

    _layout = "NDHWC"
    _subm = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        padding_mode: str = "zeros",
        weight_attr: Any = None,
        bias_attr: Any = None,
        data_format: str = "NDHWC",
    ) -> None:
        super().__init__()
        self._in_channels = _checks.integer("in_channels", in_channels, 1)
        self._out_channels = _checks.integer("out_channels", out_channels, 1)
        self._groups = checked_groups(groups, in_channels=in_channels, out_channels=out_channels)
        self._padding_mode = _checks.choice("padding_mode", padding_mode, ["zeros"])
        self._data_format = _checks.choice("data_format", data_format, [self._layout])
        self._window = Window(self._layout, kernel_size, stride, padding, dilation)
        self._kernel_size, self._stride = list(self._window.kernel), list(self._window.stride)
        self._padding, self._dilation = _checks.plain(padding), list(self._window.dilation)
        initializer = paddle.nn.initializer.Normal(0.0, (2 / (math.prod(self._kernel_size) * in_channels)) ** 0.5)
        self._weight_shape = [*self._kernel_size, self._in_channels // self._groups, self._out_channels]
        self.weight = _checks.parameter(self, self._weight_shape, weight_attr, initializer)
        self.bias = self.create_parameter([self._out_channels], bias_attr, is_bias=True)

    def _checked(self, x: Any) -> Convolution:
        weight, bias = parameter_of(self, "weight"), parameter_of(self, "bias")
        if getattr(weight, "shape", None) == self._weight_shape:
            return Convolution(x, weight, bias, self._groups, self._window)
        return Convolution.checked(
            self._layout, x, weight, bias, self._groups, self._stride, self._padding, self._dilation
        )

    def _plan(self, x: Any) -> Convolution:
        return self._checked(x).submanifold() if self._subm else self._checked(x).regular()

    def _on_unpacked(self, x: Any, *like: Tensor | None) -> Unpacked:
        return self._plan(x, *like).run()

    def extra_repr(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation", "groups")
        return ", ".join(
            [f"{self._in_channels}, {self._out_channels}", *(f"{n}={getattr(self, '_' + n)}" for n in names)]
        )


class Conv3D(ConvLayer):
    """A `conv3d` with its own `weight` and `bias`. Checkpoints are interchangeable with stock Paddle's.

    Examples:
        >>> x = paddle_ext.sparse.sparse_coo_tensor([[0], [2], [2], [2]], [[1.0]], [1, 8, 8, 8, 1])
        >>> list(paddle_ext.sparse.nn.Conv3D(1, 16, 3, stride=2, padding=1)(x).shape)
        [1, 4, 4, 4, 16]
    """

    __init__ = named("Conv3D")(ConvLayer.__init__)

    @graph_breaking("Conv3D")
    def forward(self, x: Tensor) -> Tensor:
        """See `conv3d`."""
        return pack(*self._plan(x).run())


class SubmConv3D(ConvLayer):
    """A `subm_conv3d` with its own `weight` and `bias`. `key` and `backend` are accepted and have no effect.

    Examples:
        >>> x = paddle_ext.sparse.sparse_coo_tensor([[0], [2], [2], [2]], [[1.0]], [1, 8, 8, 8, 1])
        >>> list(paddle_ext.sparse.nn.SubmConv3D(1, 16, 3)(x).values().shape)
        [1, 16]
    """

    _subm = True

    @named("SubmConv3D")
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        padding_mode: str = "zeros",
        key: str | None = None,
        weight_attr: Any = None,
        bias_attr: Any = None,
        data_format: str = "NDHWC",
        backend: str | None = None,
    ) -> None:
        window = (kernel_size, stride, padding, dilation)
        super().__init__(in_channels, out_channels, *window, groups, padding_mode, weight_attr, bias_attr, data_format)
        self._window.centres()
        self._key, self._backend = key, _checks.choice("backend", backend, (None, "igemm"))

    @graph_breaking("SubmConv3D")
    def forward(self, x: Tensor) -> Tensor:
        """See `subm_conv3d`."""
        return pack(*self._plan(x).run())


class _TransposedLayer(ConvLayer):
    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Any, *args: Any, output_padding: Any = 0, **kwargs: Any
    ) -> None:
        if len(args) < 8:  # The eighth is data_format.
            kwargs.setdefault("data_format", self._layout)
        super().__init__(in_channels, out_channels, kernel_size, *args, **kwargs)
        self._output_padding = self._window.checked_output_padding(output_padding)

    def _plan(self, x: Tensor, like: Tensor | None = None) -> Convolution:
        return self._checked(x).transposed(self._output_padding, like)


class Conv3DTranspose(_TransposedLayer):
    """A `conv3d_transpose` with its own `weight` and `bias`. It takes `Conv3D`'s arguments, and `output_padding`.

    Examples:
        >>> x = paddle_ext.sparse.sparse_coo_tensor([[0], [2], [2], [2]], [[1.0]], [1, 8, 8, 8, 1])
        >>> coarse = paddle_ext.sparse.nn.Conv3D(1, 16, 2, stride=2)(x)
        >>> paddle_ext.sparse.nn.Conv3DTranspose(16, 4, 2, stride=2)(coarse, like=x).indices().tolist()
        [[0], [2], [2], [2]]
    """

    __init__ = named("Conv3DTranspose")(_TransposedLayer.__init__)

    @graph_breaking("Conv3DTranspose")
    def forward(self, x: Tensor, like: Tensor | None = None) -> Tensor:
        """See `conv3d_transpose`."""
        return pack(*self._plan(x, like).run())


class Conv2D(ConvLayer):
    """A `conv2d` with its own `weight` and `bias`. Checkpoints are interchangeable with stock Paddle's.

    Examples:
        >>> x = paddle_ext.sparse.sparse_coo_tensor([[0], [2], [2]], [[1.0]], [1, 8, 8, 1])
        >>> list(paddle_ext.sparse.nn.Conv2D(1, 16, 3, stride=2, padding=1)(x).shape)
        [1, 4, 4, 16]
    """

    _layout = "NHWC"

    @named("Conv2D")
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        padding_mode: str = "zeros",
        weight_attr: Any = None,
        bias_attr: Any = None,
        data_format: str = "NHWC",
    ) -> None:
        window = (kernel_size, stride, padding, dilation)
        super().__init__(in_channels, out_channels, *window, groups, padding_mode, weight_attr, bias_attr, data_format)

    @graph_breaking("Conv2D")
    def forward(self, x: Tensor) -> Tensor:
        """See `conv2d`."""
        return pack(*self._plan(x).run())


class SubmConv2D(ConvLayer):
    """A `subm_conv2d` with its own `weight` and `bias`. `key` and `backend` are accepted and have no effect.

    Examples:
        >>> x = paddle_ext.sparse.sparse_coo_tensor([[0], [2], [2]], [[1.0]], [1, 8, 8, 1])
        >>> list(paddle_ext.sparse.nn.SubmConv2D(1, 16, 3)(x).values().shape)
        [1, 16]
    """

    _layout = "NHWC"
    _subm = True

    @named("SubmConv2D")
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        padding_mode: str = "zeros",
        key: str | None = None,
        weight_attr: Any = None,
        bias_attr: Any = None,
        data_format: str = "NHWC",
        backend: str | None = None,
    ) -> None:
        window = (kernel_size, stride, padding, dilation)
        super().__init__(in_channels, out_channels, *window, groups, padding_mode, weight_attr, bias_attr, data_format)
        self._window.centres()
        self._key, self._backend = key, _checks.choice("backend", backend, (None, "igemm"))

    @graph_breaking("SubmConv2D")
    def forward(self, x: Tensor) -> Tensor:
        """See `subm_conv2d`."""
        return pack(*self._plan(x).run())


class Conv2DTranspose(_TransposedLayer):
    """`Conv3DTranspose` for an NHWC tensor. It takes `Conv2D`'s arguments, and `output_padding`.

    Examples:
        >>> x = paddle_ext.sparse.sparse_coo_tensor([[0], [2], [3]], [[1.0]], [1, 8, 8, 1])
        >>> coarse = paddle_ext.sparse.nn.Conv2D(1, 16, 2, stride=2)(x)
        >>> paddle_ext.sparse.nn.Conv2DTranspose(16, 4, 2, stride=2)(coarse, like=x).indices().tolist()
        [[0], [2], [3]]
    """

    _layout = "NHWC"
    __init__ = named("Conv2DTranspose")(_TransposedLayer.__init__)

    @graph_breaking("Conv2DTranspose")
    def forward(self, x: Tensor, like: Tensor | None = None) -> Tensor:
        """See `conv3d_transpose`."""
        return pack(*self._plan(x, like).run())
