"""Making sparse tensors, and joining them site by site."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .. import _checks, _paddle
from .._entry import graph_breaking
from .._errors import ArgumentTypeError, ArgumentValueError
from .._ops import sparse_tensor as op
from .._paddle import stock
from .._paddle.stock import size, sparse_add, widen
from . import _sites
from ._sites import Sites

# Those for which Paddle can make a sparse tensor.
_DTYPES = (*_checks.FLOATS_AND_HALVES, *_checks.INDICES, "uint8", "int16", "complex64", "complex128")


def _fit_to_shape(shape: Any, indices: Tensor, values: Tensor) -> tuple[tuple[int, ...], Tensor, Tensor]:
    """The sparse axes' sizes. The tensors come back with the sizes that `shape` gives, which a graph may not know."""
    if shape is None and _paddle.is_eager(indices):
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


@graph_breaking("sparse_coo_tensor")
def sparse_coo_tensor(
    indices: Any, values: Any, shape: Any = None, dtype: Any = None, place: Any = None, stop_gradient: bool = True
) -> Tensor:
    """Makes a SparseCooTensor. Duplicate sites are summed, in order of first occurrence; it may have no points.

    Args:
        indices: `[sparse axes, points]`, int32 or int64. For the layers, the axes are N, D, H, W.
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
    if not _paddle.is_tensor(values):
        if not isinstance(values, (list, tuple, np.ndarray)):
            raise ArgumentTypeError(f"values must be a Tensor, an array or a list, got {values!r}")
        values = paddle.to_tensor(values, dtype)
    values = values if dtype is None else values.astype(dtype)
    _checks.tensor("values", values, _DTYPES)
    _checks.shape("indices", indices, ["axes", "points"])
    if indices.shape[0] == 0 or indices.shape[0] > 10 - values.ndim:
        raise ArgumentValueError(
            f"indices of shape {list(indices.shape)} must give the tensor a sparse axis, and at most 9 axes"
        )
    _checks.shape("values", values, [indices.shape[1], *values.shape[1:]], "indices")
    grid, indices, values = _fit_to_shape(shape, indices, values)
    if _paddle.is_eager(values):
        target = values.place if place is None else place
        indices, values = _paddle.moved_to(indices, target), _paddle.moved_to(values, target)
    sites, merge = _sites.find_sites(indices, grid)
    out = _sites.pack(sites, merge(stock.detach(values) if detached else values))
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
    sites, old, merge = _sites.split("x", x)
    _checks.tensor("values", values, _DTYPES)
    _checks.shape("values", values, [old.shape[0], *["channels"] * (old.ndim - 1)], "the points of x")
    return _sites.pack(sites, merge(values))


def _join(first: tuple[Sites, Tensor], second: tuple[Sites, Tensor], concat: bool) -> tuple[Sites, Tensor]:
    (sites, x), (other, y) = first, second
    groups, other = None, other.beside(x)
    if not sites.matches(other):
        dtype = max(_paddle.dtype_of(sites.own), _paddle.dtype_of(other.own))  # int64, if either is.
        both = paddle.concat([_paddle.as_dtype(part.own, dtype) for part in (sites, other)], 1)
        groups = op.group_sites(both, sites.grid, "union")
        sites = Sites(groups.sites, sites.grid)
    if _paddle.dtype_of(x) not in _checks.FLOATS_AND_HALVES:
        return sites, x + y if groups is None else _sites.sum_groups(paddle.concat([x, y]), groups)
    joined = op.join(_sites.as_matrix(x), _sites.as_matrix(y), groups, concat)
    return sites, joined if x.ndim == 2 else joined.reshape([size(joined), *x.shape[1:]])


def _promoted(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """As Paddle does, between floats or with a complex number."""
    dtypes = _paddle.dtype_of(x), _paddle.dtype_of(y)
    if dtypes[0] == dtypes[1]:
        return x, y
    if not (set(dtypes) <= set(_checks.FLOATS_AND_HALVES) or "complex" in "".join(dtypes)):
        raise ArgumentTypeError(f"y must be {dtypes[0]}, got {dtypes[1]}")
    wide = not {"float64", "complex128"}.isdisjoint(dtypes)
    common = (
        ("complex128" if wide else "complex64") if "complex" in "".join(dtypes) else "float64" if wide else "float32"
    )
    return _paddle.as_dtype(x, common), _paddle.as_dtype(y, common)


@graph_breaking("add")
def add(x: Tensor, y: Tensor, name: str | None = None) -> Tensor:
    """Adds two SparseCooTensors of one shape, on the union of their sites. A dense `[channels]` y is a bias.

    Identical indices keep their order; otherwise the result is sorted.

    Examples:
        >>> x = paddle_ext.sparse.sparse_coo_tensor([[2, 0]], [1.0, 2.0], [3])
        >>> y = paddle_ext.sparse.sparse_coo_tensor([[2]], [10.0], [3])
        >>> paddle_ext.sparse.add(x, y).values().tolist()
        [2.0, 11.0]
    """
    if _paddle.is_csr(x) and _paddle.is_csr(y) and list(x.shape) == list(y.shape):
        return sparse_add(x, y)
    if _paddle.is_coo(x) and _paddle.is_dense(y) and list(y.shape) == [x.shape[-1]]:
        sites, values, merge = _sites.split("x", x)
        if values.ndim == 2:
            values, y = _promoted(values, y)
            if _paddle.dtype_of(y) in _checks.HALVES:  # The CPU has no kernel to add them.
                return _sites.pack(sites, (widen(merge(values)) + widen(y)).astype(y.dtype))
            return _sites.pack(sites, merge(values) + y)
    (x_sites, x_values, x_merge), (y_sites, y_values, y_merge) = _sites.split("x", x), _sites.split("y", y)
    if list(x.shape) != list(y.shape) or x_sites.grid != y_sites.grid:
        raise ArgumentValueError(
            f"x and y must have the same shape and sparse axes, got {list(x.shape)} and {list(y.shape)}"
        )
    x_values, y_values = _promoted(x_values, y_values)
    _checks.tensor("x", x_values, _DTYPES)
    return _sites.pack(*_join((x_sites, x_merge(x_values)), (y_sites, y_merge(y_values)), concat=False))


@graph_breaking("concat")
def concat(tensors: Sequence[Tensor]) -> Tensor:
    """Joins the channels of NDHWC tensors on one grid. A site that a tensor lacks gets zeros in its channels.

    Identical indices keep their order; otherwise the result is sorted.

    Examples:
        >>> x = paddle_ext.sparse.sparse_coo_tensor([[0], [0], [0], [1]], [[1.0]], [1, 1, 1, 2, 1])
        >>> y = paddle_ext.sparse.sparse_coo_tensor([[0], [0], [0], [0]], [[2.0]], [1, 1, 1, 2, 1])
        >>> paddle_ext.sparse.concat([x, y]).values().tolist()
        [[0.0, 2.0], [1.0, 0.0]]
    """
    if not isinstance(tensors, (list, tuple)):
        raise ArgumentTypeError(f"tensors must be a list of SparseCooTensors, got {type(tensors).__name__}")
    if not tensors:
        raise ArgumentValueError(f"tensors must not be empty, got {tensors!r}")
    joined = _sites.unpack("tensors[0]", tensors[0])
    for place, tensor in enumerate(tensors[1:], 1):
        sites, values = _sites.unpack(f"tensors[{place}]", tensor)
        if _paddle.half_dtype("concat"):  # Convolutions then give half types, and other layers may not.
            first, values = _promoted(joined[1], values)
            joined = joined[0], first
        _checks.tensor(f"tensors[{place}]", values, [_paddle.dtype_of(joined[1])])
        if sites.grid != joined[0].grid:
            raise ArgumentValueError(
                f"tensors[{place}] must have the grid {list(joined[0].grid)}, got {list(sites.grid)}"
            )
        joined = _join(joined, (sites, values), concat=True)
    return _sites.pack(*joined)
