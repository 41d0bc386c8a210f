"""Joining sparse tensors site by site."""

from __future__ import annotations

import numbers
from collections.abc import Sequence

import paddle
from paddle import Tensor

from .. import _checks
from .._entry import graph_breaking
from .._errors import ArgumentTypeError, ArgumentValueError
from .._ops import sparse_tensor as op
from .._paddle.amp import half_dtype
from .._paddle.stock import SPARSE_ARITHMETIC, scalar, widen
from .._paddle.tensors import as_dtype, dtype_of, is_csr, is_dense
from . import _object, _sites
from ._object import DTYPES, Unpacked
from ._sites import Sites


def _join(first: tuple[Sites, Tensor], second: tuple[Sites, Tensor], how: op.How) -> tuple[Sites, Tensor]:
    (sites, x), (other, y) = first, second
    groups, other = None, other.beside(x)
    if not sites.matches(other):
        dtype = max(dtype_of(sites.own), dtype_of(other.own))  # int64, if either is.
        both = paddle.concat([as_dtype(part.own, dtype) for part in (sites, other)], 1)
        groups = op.group_sites(both, sites.grid, "intersection" if how == "multiply" else "union")
        sites = Sites(groups.sites, sites.grid)
    return sites, _sites.from_matrix(op.join(_sites.as_matrix(x), _sites.as_matrix(y), groups, how), x)


def _promoted(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """As Paddle does, between floats or with a complex number."""
    dtypes = dtype_of(x), dtype_of(y)
    if dtypes[0] == dtypes[1]:
        return x, y
    if not (set(dtypes) <= set(_checks.ALL_FLOATS) or "complex" in "".join(dtypes)):
        raise ArgumentTypeError(f"y must be {dtypes[0]}, got {dtypes[1]}")
    wide = not {"float64", "complex128"}.isdisjoint(dtypes)
    common = (
        ("complex128" if wide else "complex64") if "complex" in "".join(dtypes) else "float64" if wide else "float32"
    )
    return as_dtype(x, common), as_dtype(y, common)


def _with_dense(x: Unpacked, y: Tensor, how: op.How) -> Tensor:
    """y is one row of channels for all sites, or one for each sample."""
    sites, values, _ = x
    by_sample = [sites.grid[0], *[1] * (len(sites.grid) - 1), *values.shape[1:]]
    if values.ndim != 2:
        raise ArgumentValueError(f"x must have one dense axis to meet a dense y, got shape {x.shape}")
    if y.ndim != 1:
        _checks.shape("a dense y", y, by_sample, f"x, or else [{values.shape[1]}]")
    else:
        _checks.shape("a dense y", y, values.shape[1:], f"x, or else {by_sample}")
    _checks.tensor("y", y, DTYPES)
    values, y = _promoted(values, y)
    if y.ndim != 1:
        rows, samples = y.reshape([sites.grid[0], values.shape[1]]), sites.own[:1].T
        if dtype_of(y) in _checks.ALL_FLOATS and sites.grid[0]:
            return _object.pack(sites, op.join(values, _sites.reduce_rows(rows, samples, None), None, how))
        y = paddle.gather(rows, samples.flatten())
    combine = getattr(paddle, how)
    if dtype_of(y) in _checks.HALF_PRECISION:  # The CPU has no kernels for them.
        return _object.pack(sites, combine(widen(values), widen(y)).astype(y.dtype))
    return _object.pack(sites, combine(values, y))


def _arithmetic(x: Tensor, y: Tensor, how: op.How) -> Tensor:
    if is_csr(x) and is_csr(y) and list(x.shape) == list(y.shape):
        return SPARSE_ARITHMETIC[how](x, y)
    first = Unpacked(*_object.merged("x", x, DTYPES))
    if is_dense(y) and not isinstance(y, _object.StandIn):
        return _with_dense(first, y, how)
    second = Unpacked(*_object.merged("y", y, DTYPES))
    if first.shape != second.shape or first.sites.grid != second.sites.grid:
        raise ArgumentValueError(
            f"x and y must have the same shape and sparse axes, got {first.shape} and {second.shape}"
        )
    x_values, y_values = _promoted(first.values, second.values)
    return _object.pack(*_join((first.sites, x_values), (second.sites, y_values), how))


@graph_breaking("add")
def add(x: Tensor, y: Tensor, name: str | None = None) -> Tensor:
    """Adds two SparseCooTensors of one shape, on the union of their sites.

    Identical indices keep their order; otherwise the result is sorted. y may also be dense: `[C]` for all sites, or
    `[N, 1, 1, 1, C]` (`[N, 1, 1, C]` in 2-D), with a row for each sample.

    Examples:
        >>> x = paddle_ext.sparse.sparse_coo_tensor([[2, 0]], [1.0, 2.0], [3])
        >>> y = paddle_ext.sparse.sparse_coo_tensor([[2]], [10.0], [3])
        >>> paddle_ext.sparse.add(x, y).values().tolist()
        [2.0, 11.0]
    """
    return _arithmetic(x, y, "add")


@graph_breaking("subtract")
def subtract(x: Tensor, y: Tensor, name: str | None = None) -> Tensor:
    """x − y, on the union of their sites, ordered as in `add`.

    Examples:
        >>> x = paddle_ext.sparse.sparse_coo_tensor([[2]], [10.0], [3])
        >>> y = paddle_ext.sparse.sparse_coo_tensor([[2, 0]], [1.0, 2.0], [3])
        >>> paddle_ext.sparse.subtract(x, y).values().tolist()
        [-2.0, 9.0]
    """
    return _arithmetic(x, y, "subtract")


@graph_breaking("multiply")
def multiply(x: Tensor, y: Tensor | float, name: str | None = None) -> Tensor:
    """x · y, on the sites that both have, ordered as in `add`. y may also be a number, or dense as in `add`.

    Examples:
        >>> x = paddle_ext.sparse.sparse_coo_tensor([[2, 0]], [3.0, 2.0], [3])
        >>> y = paddle_ext.sparse.sparse_coo_tensor([[2]], [10.0], [3])
        >>> paddle_ext.sparse.multiply(x, y).values().tolist()
        [30.0]
    """
    if not isinstance(y, numbers.Real):
        return _arithmetic(x, y, "multiply")
    if is_csr(x):
        return SPARSE_ARITHMETIC["multiply"](x, float(y))
    sites, values = _object.merged("x", x, DTYPES)
    dtype = dtype_of(values)
    wide = values if dtype.startswith(("complex", "float32")) else values.astype("float64")
    return _object.pack(sites, as_dtype(wide * scalar(float(y), wide.dtype), dtype))


@graph_breaking("concat")
def concat(tensors: Sequence[Tensor]) -> Tensor:
    """Joins the channels of NDHWC or NHWC tensors on one grid. A site that a tensor lacks gets zeros in its channels.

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
    joined = _object.unpack("tensors[0]", tensors[0])
    for place, tensor in enumerate(tensors[1:], 1):
        sites, values = _object.unpack(f"tensors[{place}]", tensor)
        if half_dtype("concat"):  # Convolutions then give half types, and other layers may not.
            first, values = _promoted(joined[1], values)
            joined = joined[0], first
        _checks.tensor(f"tensors[{place}]", values, [dtype_of(joined[1])])
        if sites.grid != joined[0].grid:
            raise ArgumentValueError(
                f"tensors[{place}] must have the grid {list(joined[0].grid)}, got {list(sites.grid)}"
            )
        joined = _join(joined, (sites, values), "concat")
    return _object.pack(*joined)
