"""Sparse convolutions as functions: regular, submanifold and transposed."""

from __future__ import annotations

from typing import Any

from paddle import Tensor

from ... import _checks
from ..._entry import graph_breaking
from .._object import pack
from ._convolution import Convolution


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
    layout = _checks.choice("data_format", data_format, ["NDHWC"])
    return pack(*Convolution.checked(layout, x, weight, bias, groups, stride, padding, dilation).regular().run())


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
    layout = _checks.choice("data_format", data_format, ["NDHWC"])
    return pack(*Convolution.checked(layout, x, weight, bias, groups, stride, padding, dilation).submanifold().run())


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
    layout = _checks.choice("data_format", data_format, ["NDHWC"])
    call = Convolution.checked(layout, x, weight, bias, groups, stride, padding, dilation)
    return pack(*call.transposed(output_padding, like).run())


@graph_breaking("conv2d")
def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    data_format: str = "NHWC",
    name: str | None = None,
) -> Tensor:
    """`conv3d` for an NHWC tensor. `weight` is `[kH, kW, in_channels / groups, out_channels]`.

    Examples:
        >>> x = paddle_ext.sparse.sparse_coo_tensor([[0], [0], [2]], [[1.0]], [1, 1, 5, 1])
        >>> weight = paddle.to_tensor([1.0, 10.0, 100.0]).reshape([1, 3, 1, 1])
        >>> paddle_ext.sparse.nn.functional.conv2d(x, weight).values().tolist()
        [[100.0], [10.0], [1.0]]
    """
    layout = _checks.choice("data_format", data_format, ["NHWC"])
    return pack(*Convolution.checked(layout, x, weight, bias, groups, stride, padding, dilation).regular().run())


@graph_breaking("subm_conv2d")
def subm_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    data_format: str = "NHWC",
    key: str | None = None,
    name: str | None = None,
) -> Tensor:
    """`subm_conv3d` for an NHWC tensor. `weight` is `[kH, kW, in_channels / groups, out_channels]`.

    Examples:
        >>> x = paddle_ext.sparse.sparse_coo_tensor([[0, 0], [0, 0], [3, 2]], [[1.0], [2.0]], [1, 1, 8, 1])
        >>> weight = paddle.to_tensor([1.0, 10.0, 100.0]).reshape([1, 3, 1, 1])
        >>> paddle_ext.sparse.nn.functional.subm_conv2d(x, weight).values().tolist()
        [[12.0], [120.0]]
    """
    layout = _checks.choice("data_format", data_format, ["NHWC"])
    return pack(*Convolution.checked(layout, x, weight, bias, groups, stride, padding, dilation).submanifold().run())
