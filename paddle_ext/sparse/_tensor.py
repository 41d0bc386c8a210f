"""Making a sparse tensor, changing its values or rows, and making it dense."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .. import _checks
from .._entry import graph_breaking
from .._errors import ArgumentTypeError, ArgumentValueError
from .._ops import sparse_tensor as op
from .._paddle import coo, stock
from .._paddle.stock import size
from .._paddle.tensors import computing_place, dtype_of, is_eager, is_tensor, moved_to
from . import _object, _sites
from ._object import DTYPES


def _fit_to_shape(shape: Any, indices: Tensor, values: Tensor) -> tuple[tuple[int, ...], Tensor, Tensor]:
    """The sparse axes' sizes. The tensors come back with the sizes that `shape` gives, which a graph may not know."""
    if shape is None and is_eager(indices):
        return tuple(max(0, int(extent) + 1) for extent in indices.numpy().max(1, initial=-1)), indices, values
    sizes = [_checks.integer("each size in shape", extent, 0) for extent in _checks.sequence("shape", shape)]
    if indices.shape[0] < 0 < len(sizes) - values.ndim + 1:
        indices = indices.reshape([len(sizes) - values.ndim + 1, size(indices, 1)])
    axes = indices.shape[0]
    values = _sites.with_row_shape(values, sizes[axes:])
    if not 0 < axes <= len(sizes) or sizes[axes:] != list(values.shape[1:]):
        raise ArgumentValueError(
            f"shape must be {axes} sparse sizes and then the values' {list(values.shape[1:])}, got {sizes}"
        )
    return tuple(sizes[:axes]), indices, values


def _on_ready_sites(
    indices: Any, values: Any, shape: Any = None, dtype: Any = None, place: Any = None, stop_gradient: Any = True
) -> Tensor | None:
    """A short cut for constant CPU matrices, whose sites are known or sorted. The binding checks the indices."""
    if not (type(indices) is type(values) is Tensor and type(shape) is list and dtype is place is None):
        return None
    if not (stop_gradient is True or (stop_gradient is False and values.stop_gradient)):
        return None
    if set(map(type, shape)) != {int} or dtype_of(values) not in _checks.FLOATS or not values.place.is_cpu_place():
        return None
    sites = _sites.try_sites(indices, tuple(shape[:-1]))
    if sites is None or values.shape != [sites.own.shape[1], shape[-1]] or not values.is_dense():
        return None
    out = _object.constant(sites, values.detach())
    out.stop_gradient = stop_gradient
    return out


@graph_breaking("sparse_coo_tensor", short_cut=_on_ready_sites)
def sparse_coo_tensor(
    indices: Any, values: Any, shape: Any = None, dtype: Any = None, place: Any = None, stop_gradient: bool = True
) -> Tensor:
    """Makes a SparseCooTensor. Duplicate sites are summed, in order of first occurrence; it may have no points.

    Args:
        indices: `[sparse axes, points]`, int32 or int64. For the layers, the axes are N, D, H, W or N, H, W.
        values: `[points, ...]`. The caller's tensor is never changed.
        shape: The dense shape. By default, the smallest that holds the sites.
        stop_gradient: True detaches the result. False makes it differentiable, even where `values` is not.

    Examples:
        >>> x = paddle_ext.sparse.sparse_coo_tensor([[3, 1, 3]], [1.0, 2.0, 4.0], [5])
        >>> x.indices().tolist(), x.values().tolist()
        ([[3, 1]], [5.0, 2.0])
    """
    detached = _checks.flag("stop_gradient", stop_gradient)
    dtype = None if dtype is False else dtype  # As in Paddle, whose own tests pass it.
    indices = _checks.index_tensor("indices", indices)
    if not is_tensor(values):
        if not isinstance(values, (list, tuple, np.ndarray)):
            raise ArgumentTypeError(f"values must be a Tensor, an array or a list, got {values!r}")
        values = paddle.to_tensor(values, dtype)
    values = values if dtype is None else values.astype(dtype)
    _checks.tensor("values", values, DTYPES)
    _checks.shape("indices", indices, ["axes", "points"])
    if indices.shape[0] == 0 or indices.shape[0] > 10 - values.ndim:
        raise ArgumentValueError(
            f"indices of shape {list(indices.shape)} must give the tensor a sparse axis, and at most 9 axes"
        )
    _checks.shape("values", values, [indices.shape[1], *values.shape[1:]], "indices")
    grid, indices, values = _fit_to_shape(shape, indices, values)
    if is_eager(values):
        target = computing_place(values) if place is None else place
        indices, values = moved_to(indices, target), moved_to(values, target)
    sites, merge = _sites.find_sites(indices, grid)
    out = _object.pack(sites, merge(stock.detach(values) if detached else values))
    if not detached and sites.eager:
        out.stop_gradient = False
    return out


@graph_breaking("with_values")
def with_values(x: Tensor, values: Tensor) -> Tensor:
    """The same sites with other features, so that any dense op can go between two sparse layers.

    Examples:
        >>> x = paddle_ext.sparse.sparse_coo_tensor([[0], [0], [0], [2]], [[4.0]], [1, 1, 1, 3, 1])
        >>> paddle_ext.sparse.with_values(x, x.values().sqrt()).to_dense().flatten().tolist()
        [0.0, 0.0, 2.0]
    """
    sites, old, merge = _object.split("x", x)
    _checks.tensor("values", values, DTYPES)
    _checks.shape("values", values, [old.shape[0], *["channels"] * (old.ndim - 1)], "the points of x")
    return _object.pack(sites, merge(values))


@graph_breaking("prune")
def prune(x: Tensor, keep: Tensor) -> Tensor:
    """The rows of x where the bool `[points]` mask `keep` is true, in order.

    Examples:
        >>> x = paddle_ext.sparse.sparse_coo_tensor([[4, 0, 2]], [1.0, -2.0, 3.0], [5])
        >>> paddle_ext.sparse.prune(x, x.values() > 0).indices().tolist()
        [[4, 2]]
    """
    sites, values, merge = _object.split("x", x)
    _checks.tensor("x", values, _checks.ALL_FLOATS)
    keep = _checks.mask_tensor("keep", keep)
    _checks.shape("keep", keep, [values.shape[0]], "the points of x")
    if sites.eager and sites.own.shape[1] != values.shape[0]:  # The mask is for the rows as they are stored.
        kept, indices = op.prune(_sites.as_matrix(values), coo.indices_of(x), keep)
        sites, merge = _sites.find_sites(indices, sites.grid)
        return _object.pack(sites, merge(_sites.from_matrix(kept, values)))
    kept, indices = op.prune(_sites.as_matrix(merge(values)), sites.own, keep)
    return _object.pack(_sites.Sites(indices, sites.grid), _sites.from_matrix(kept, values))


@graph_breaking("to_dense")
def to_dense(x: Tensor, channels_first: bool = False) -> Tensor:
    """The dense tensor, with zeros where x has no point. It is written in one pass, and has a gradient.

    Args:
        channels_first: Gives NCDHW for an NDHWC tensor, and NCHW for an NHWC one, as dense convolutions take them.

    Examples:
        >>> x = paddle_ext.sparse.sparse_coo_tensor([[0], [0], [1]], [[1.0, 2.0]], [1, 1, 2, 2])
        >>> paddle_ext.sparse.to_dense(x, channels_first=True).tolist()
        [[[[0.0, 1.0]], [[0.0, 2.0]]]]
    """
    return _object.densify(x, _checks.flag("channels_first", channels_first))
