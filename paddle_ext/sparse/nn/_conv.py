"""Sparse convolution: regular, submanifold and transposed."""

from __future__ import annotations

import math
from typing import Any

import paddle
from paddle import Tensor

from ... import _checks, _paddle
from ..._entry import graph_breaking, named
from ..._errors import ArgumentValueError
from ..._ops.sparse_conv import Kind, NeighbourMap
from .. import _sites
from ._window import Window


def _checked_groups(groups: Any, **channels: int) -> int:
    count = _checks.integer("groups", groups, 1)
    for name, size in channels.items():
        if size % count:
            raise ArgumentValueError(f"groups must divide {name}, got groups = {groups} and {name} = {size}")
    return count


class _Convolution:
    """One call's checked arguments."""

    def __init__(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, data_format: str, *window: Any
    ) -> None:
        _checks.choice("data_format", data_format, ["NDHWC"])
        _checks.tensor("weight", weight, _checks.FLOATS_AND_HALVES)
        _checks.shape("weight", weight, ["kD", "kH", "kW", "in_channels / groups", "out_channels"])
        *kernel, depth, channels = weight.shape
        if min(weight.shape) < 1:
            raise ArgumentValueError(f"weight must not be empty, got shape {list(weight.shape)}")
        self.groups = _checked_groups(groups, out_channels=channels)
        self.window = Window(kernel, *window)
        sites, values = _sites.unpack("x", x, depth * self.groups)
        self.sites = sites.beside(weight)
        self.values, weight, bias = (_paddle.auto_cast("sparse_conv", value) for value in (values, weight, bias))
        dtypes = [_paddle.dtype_of(self.values)]
        _checks.tensor("weight", weight, dtypes)
        if bias is not None:
            _checks.tensor("bias", bias, dtypes)
            _checks.shape("bias", bias, [channels], "weight")
        self.weight, self.bias = weight, bias

    def onto(self, sites: _sites.Sites, neighbours: NeighbourMap, kind: Kind) -> Tensor:
        return _sites.pack(sites, neighbours.convolve(self.values, self.weight, self.bias, kind, self.groups))


@graph_breaking("conv3d")
def conv3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    data_format: str = "NDHWC",
    name: str | None = None,
) -> Tensor:
    """A cross-correlation, with an output wherever the window holds a point. The output's sites are sorted.

    Args:
        x: An NDHWC SparseCooTensor.
        weight: `[kD, kH, kW, in_channels / groups, out_channels]`.
        bias: `[out_channels]`, added at the output's sites only.
        stride: One integer or three, as is `dilation`.
        padding: "SAME", "VALID", one integer, three, six (before and after, by axis), or five pairs.

    Examples:
        >>> x = paddle_ext.sparse.sparse_coo_tensor([[0], [0], [0], [2]], [[1.0]], [1, 1, 1, 5, 1])
        >>> weight = paddle.to_tensor([1.0, 10.0, 100.0]).reshape([1, 1, 3, 1, 1])
        >>> paddle_ext.sparse.nn.functional.conv3d(x, weight).values().tolist()
        [[100.0], [10.0], [1.0]]
    """
    call = _Convolution(x, weight, bias, groups, data_format, stride, padding, dilation)
    geometry = call.window.from_fine(call.sites.grid)
    coarse = call.sites.reach(geometry, transposed=False)
    return call.onto(coarse, call.sites.map_to(coarse, geometry), "regular")


@graph_breaking("subm_conv3d")
def subm_conv3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    data_format: str = "NDHWC",
    key: str | None = None,
    name: str | None = None,
) -> Tensor:
    """A `conv3d` with outputs at the input's sites only, in their order. The kernel is odd and always centred.

    `stride` and `padding` have no effect. Nor has `key`: layers on the same sites always share their map.

    Examples:
        >>> x = paddle_ext.sparse.sparse_coo_tensor([[0, 0], [0, 0], [0, 0], [3, 2]], [[1.0], [2.0]], [1, 1, 1, 8, 1])
        >>> weight = paddle.to_tensor([1.0, 10.0, 100.0]).reshape([1, 1, 3, 1, 1])
        >>> paddle_ext.sparse.nn.functional.subm_conv3d(x, weight).values().tolist()
        [[12.0], [120.0]]
    """
    call = _Convolution(x, weight, bias, groups, data_format, stride, padding, dilation)
    return call.onto(call.sites, call.sites.map_to(call.sites, call.window.centred(call.sites.grid)), "submanifold")


@graph_breaking("conv3d_transpose")
def conv3d_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    data_format: str = "NDHWC",
    name: str | None = None,
    *,
    output_padding: Any = 0,
    like: Tensor | None = None,
) -> Tensor:
    """Site i feeds site `i · stride − padding + k · dilation` through `weight[k]`, laid out as for `conv3d`.

    Args:
        output_padding: Cells added at the end of each axis.
        like: A tensor whose grid, sites and row order the output takes, as in spconv's inverse convolution. Sites
            that nothing reaches get the bias. Without it, the output is every site reached, sorted.

    Examples:
        >>> x = paddle_ext.sparse.sparse_coo_tensor([[0], [0], [0], [1]], [[1.0]], [1, 1, 1, 2, 1])
        >>> weight = paddle.to_tensor([1.0, 10.0]).reshape([1, 1, 2, 1, 1])
        >>> paddle_ext.sparse.nn.functional.conv3d_transpose(x, weight, stride=[1, 1, 2]).to_dense().flatten().tolist()
        [0.0, 0.0, 1.0, 10.0]
    """
    call = _Convolution(x, weight, bias, groups, data_format, stride, padding, dilation)
    coarse, extra = call.sites, call.window.checked_output_padding(output_padding)
    if like is None:
        geometry = call.window.from_coarse(coarse.grid, extra)
        fine = coarse.reach(geometry, transposed=True)
    else:
        fine = _sites.unpack("like", like)[0].beside(weight)
        geometry = call.window.from_fine(fine.grid)
        if geometry.coarse != coarse.grid:
            grids = f"{list(fine.grid)}, which convolves to {list(geometry.coarse)}"
            raise ArgumentValueError(f"like has the grid {grids} and not to x's {list(coarse.grid)}")
    return call.onto(fine, fine.map_to(coarse, geometry), "transposed")


class _ConvLayer(paddle.nn.Layer):
    """Attributes have stock Paddle's names, which initialisation helpers read."""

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
        self._groups = _checked_groups(groups, in_channels=in_channels, out_channels=out_channels)
        self._padding_mode = _checks.choice("padding_mode", padding_mode, ["zeros"])
        self._data_format = _checks.choice("data_format", data_format, ["NDHWC"])
        self._window = Window(kernel_size, stride, padding, dilation)
        self._kernel_size, self._stride = list(self._window.kernel), list(self._window.stride)
        self._padding, self._dilation = _checks.plain(padding), list(self._window.dilation)
        initializer = paddle.nn.initializer.Normal(0.0, (2 / (math.prod(self._kernel_size) * in_channels)) ** 0.5)
        sizes = [*self._kernel_size, self._in_channels // self._groups, self._out_channels]
        self.weight = _checks.parameter(self, sizes, weight_attr, initializer)
        self.bias = self.create_parameter([self._out_channels], bias_attr, is_bias=True)

    def extra_repr(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation", "groups")
        return ", ".join(
            [f"{self._in_channels}, {self._out_channels}", *(f"{n}={getattr(self, '_' + n)}" for n in names)]
        )


class Conv3D(_ConvLayer):
    """A `conv3d` with its own `weight` and `bias`. Checkpoints are interchangeable with stock Paddle's.

    Examples:
        >>> x = paddle_ext.sparse.sparse_coo_tensor([[0], [2], [2], [2]], [[1.0]], [1, 8, 8, 8, 1])
        >>> list(paddle_ext.sparse.nn.Conv3D(1, 16, 3, stride=2, padding=1)(x).shape)
        [1, 4, 4, 4, 16]
    """

    __init__ = named("Conv3D")(_ConvLayer.__init__)

    @graph_breaking("Conv3D")
    def forward(self, x: Tensor) -> Tensor:
        """See `conv3d`."""
        return conv3d(x, self.weight, self.bias, self._stride, self._padding, self._dilation, self._groups)


class SubmConv3D(_ConvLayer):
    """A `subm_conv3d` with its own `weight` and `bias`. `key` and `backend` are accepted and have no effect.

    Examples:
        >>> x = paddle_ext.sparse.sparse_coo_tensor([[0], [2], [2], [2]], [[1.0]], [1, 8, 8, 8, 1])
        >>> list(paddle_ext.sparse.nn.SubmConv3D(1, 16, 3)(x).values().shape)
        [1, 16]
    """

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
        return subm_conv3d(x, self.weight, self.bias, dilation=self._dilation, groups=self._groups)


class Conv3DTranspose(_ConvLayer):
    """A `conv3d_transpose` with its own `weight` and `bias`. It takes `Conv3D`'s arguments, and `output_padding`.

    Examples:
        >>> x = paddle_ext.sparse.sparse_coo_tensor([[0], [2], [2], [2]], [[1.0]], [1, 8, 8, 8, 1])
        >>> coarse = paddle_ext.sparse.nn.Conv3D(1, 16, 2, stride=2)(x)
        >>> paddle_ext.sparse.nn.Conv3DTranspose(16, 4, 2, stride=2)(coarse, like=x).indices().tolist()
        [[0], [2], [2], [2]]
    """

    @named("Conv3DTranspose")
    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Any, *args: Any, output_padding: Any = 0, **kwargs: Any
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, *args, **kwargs)
        self._output_padding = self._window.checked_output_padding(output_padding)

    @graph_breaking("Conv3DTranspose")
    def forward(self, x: Tensor, like: Tensor | None = None) -> Tensor:
        """See `conv3d_transpose`."""
        options = (self._stride, self._padding, self._dilation, self._groups)
        return conv3d_transpose(x, self.weight, self.bias, *options, output_padding=self._output_padding, like=like)
