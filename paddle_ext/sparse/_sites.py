"""A sparse tensor as `Sites` and values, which is how every layer sees it, and the way back.

Tensors on the same sites share one `Sites`, and so its neighbour maps. Only tensors and autograd graphs hold it,
so the maps are freed with them. The user can write to the indices, so each use first compares them with a copy.
"""

from __future__ import annotations

import ctypes
import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor

from .. import _checks, _paddle
from .._errors import ArgumentTypeError, ArgumentValueError
from .._ops import embedding_bag, sparse_conv, sparse_tensor
from .._ops.sparse_conv import Geometry, NeighbourMap
from .._ops.sparse_tensor import Groups
from .._paddle.stock import append, size, sum_by

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]

# Keyed by the indices' buffer, which stock ops pass on, and which each entry keeps alive.
_by_buffer: weakref.WeakValueDictionary[Any, Sites] = weakref.WeakValueDictionary()
# By a live sparse tensor's id, since graph values take no attributes. A graph value's own values are kept too:
# Paddle cannot differentiate through a sparse one.
_held: dict[int, tuple[Sites, Tensor | None]] = {}


def _hold(x: Tensor, sites: Sites, values: Tensor | None = None) -> Tensor:
    if id(x) not in _held:
        weakref.finalize(x, _held.pop, id(x), None)
    _held[id(x)] = sites, values
    return x


def _buffer_key(indices: Tensor, grid: tuple[int, ...]) -> Any:
    return indices.data_ptr() if indices.shape[1] else 0, indices.shape[1], _paddle.dtype_of(indices), grid


def same_indices(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape:
        return False
    if a.shape[1] == 0:
        return True
    if a.dtype == b.dtype and all(t.place.is_cpu_place() and t.is_contiguous() for t in (a, b)):
        length = math.prod(a.shape) * a.element_size()
        return a.data_ptr() == b.data_ptr() or _memcmp(a.data_ptr(), b.data_ptr(), length) == 0
    return bool(paddle.equal_all(a.astype("int64"), b.astype("int64")))


class Sites:
    """Distinct sites inside a grid. `indices` is what users see; `own` is an equal tensor that they cannot reach."""

    def __init__(self, own: Tensor, grid: Sequence[int], indices: Tensor | None = None) -> None:
        self.own, self.grid, self.eager = own, tuple(grid), _paddle.is_eager(own)
        if indices is None:
            indices = own.clone() if self.eager else own
        self.indices = indices
        self._reached: dict[tuple[Geometry, bool], Sites] = {}
        self._maps: dict[Geometry, tuple[weakref.ref[Sites], NeighbourMap]] = {}
        if self.eager:
            _by_buffer[_buffer_key(self.indices, self.grid)] = self

    def intact(self) -> bool:
        return not self.eager or same_indices(self.indices, self.own)

    def matches(self, other: Sites) -> bool:
        return self is other or (self.eager and same_indices(self.own, other.own))

    def reach(self, geometry: Geometry, transposed: bool) -> Sites:
        known = self._reached.get((geometry, transposed))
        if known is None or not known.intact():
            sites = sparse_conv.reach(self.own, geometry, transposed)
            known = self._reached[geometry, transposed] = Sites(sites, geometry.fine if transposed else geometry.coarse)
        return known

    def map_to(self, coarse: Sites, geometry: Geometry) -> NeighbourMap:
        """The neighbour map between these sites, on the fine grid, and `coarse`."""
        known = self._maps.get(geometry)
        if known is None or known[0]() is not coarse:
            known = weakref.ref(coarse), sparse_conv.neighbour_map(self.own, coarse.own, geometry)
            self._maps[geometry] = known
        return known[1]


def checked_grid(name: str, grid: Sequence[int]) -> tuple[int, ...]:
    if math.prod(max(1, extent) for extent in grid) > 2**62:
        raise ArgumentValueError(f"{name} {list(grid)} has more than 2^62 cells")
    return tuple(grid)


def reduce_rows(values: Tensor, rows: Tensor, offsets: Tensor | None, mode: str = "sum") -> Tensor:
    """Reduces each run of `rows` of a matrix, skipping −1. Pools and merges are all bags of rows."""
    bags = embedding_bag.Bags(rows, offsets, mode=mode, padding_idx=-1, include_last_offset=True)
    return embedding_bag.embedding_bag(values, bags)


def as_matrix(values: Tensor) -> Tensor:
    return values if values.ndim == 2 else values.reshape([size(values), math.prod(values.shape[1:])])


def sum_groups(values: Tensor, groups: Groups) -> Tensor:
    """Takes values of any shape and dtype, as Paddle's constructor does."""
    dtype = _paddle.dtype_of(values)
    if dtype in _checks.FLOATS_AND_HALVES:
        sums = reduce_rows(as_matrix(values), groups.members, groups.offsets)
        return sums if values.ndim == 2 else sums.reshape([size(sums), *values.shape[1:]])
    if dtype.startswith("complex"):
        return paddle.complex(sum_groups(values.real(), groups), sum_groups(values.imag(), groups))
    count = size(groups.offsets)
    return sum_by(append(groups.group_of, count - 1), append(values.astype("int64"), 0), count)[:-1].astype(dtype)


def find_sites(indices: Tensor, grid: tuple[int, ...]) -> tuple[Sites, Callable[[Tensor], Tensor]]:
    """The distinct sites, in order of first occurrence, and what sums rows of values to match them."""
    eager = _paddle.is_eager(indices)
    if eager:
        indices = indices.contiguous()
        known = _by_buffer.get(_buffer_key(indices, grid))
        if known is not None and known.intact():
            return known, lambda values: values
    groups = sparse_tensor.group_sites(indices, checked_grid("shape", grid))
    if eager and groups.sites.shape == indices.shape:
        return Sites(groups.sites, grid, indices.detach()), lambda values: values
    return Sites(groups.sites, grid), lambda values: sum_groups(values, groups)


def split(name: str, x: Any) -> tuple[Sites, Tensor, Callable[[Tensor], Tensor]]:
    """The distinct sites, the values as stored, and what sums rows of values to match the sites."""
    if not _paddle.is_coo(x):
        kind = "a dense or CSR Tensor" if _paddle.is_tensor(x) else type(x).__name__
        raise ArgumentTypeError(f"{name} must be a SparseCooTensor, got {kind}")
    if (held := _held.get(id(x))) and held[1] is not None:
        return held[0], held[1], lambda values: values
    indices, values = x.indices(), x.values()
    _checks.tensor(f"{name}'s indices", indices, _checks.INDICES)
    _checks.shape(f"{name}'s indices", indices, ["axes", values.shape[0] if values.ndim else 0], "its values")
    sites, merge = find_sites(indices, tuple(x.shape[: indices.shape[0]]))
    _hold(x, sites)
    return sites, values, merge


def unpack(name: str, x: Any, channels: int | None = None) -> tuple[Sites, Tensor]:
    """The sites and `[points, channels]` values of a float NDHWC tensor, with duplicates summed."""
    sites, values, merge = split(name, x)
    _checks.tensor(name, values, _checks.FLOATS)
    if len(sites.grid) != 4 or values.ndim != 2:
        raise ArgumentValueError(
            f"{name} must be [N, D, H, W, C] with 4 sparse axes, got shape {list(x.shape)} with {len(sites.grid)}"
        )
    if channels is not None and values.shape[1] != channels:
        raise ArgumentValueError(f"{name} must have {channels} channels to match the weight, got shape {list(x.shape)}")
    return sites, merge(values)


def _construct(sites: Sites, values: Tensor) -> Tensor:
    return _paddle.make_coo(sites.indices, values, [*sites.grid, *values.shape[1:]])


def _on_own_sites(sites: Sites, grad: Tensor) -> Tensor:
    """A stock op may give the gradient other sites, or make it dense."""
    own = sites.own
    if not grad.is_sparse_coo():
        return _construct(sites, paddle.gather_nd(grad, own.T)) if _paddle.is_initialized(grad) else grad
    if same_indices(grad.indices(), own):
        return grad
    # Listing our sites first makes them the first groups.
    values = grad.values()
    groups = sparse_tensor.group_sites(paddle.concat([own, grad.indices().astype(own.dtype)], 1), sites.grid)
    zeros = paddle.zeros([own.shape[1], *values.shape[1:]], values.dtype)
    return _construct(sites, sum_groups(paddle.concat([zeros, values]), groups)[: own.shape[1]].contiguous())


def pack(sites: Sites, values: Tensor) -> Tensor:
    if not sites.eager:
        return _hold(_construct(sites, values), sites, values)
    # The backward pass of stock's constructor is slow, and wrong for int32 indices on large grids.
    out = _construct(sites, values.detach())
    if paddle.is_grad_enabled() and not values.stop_gradient:
        out = sparse_tensor.link_to_values(out, values, functools.partial(_on_own_sites, sites))
    return _hold(out, sites)
