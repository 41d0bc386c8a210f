"""The sites of a sparse tensor, and the neighbour maps that are built on them.

Tensors on the same sites share one `Sites`. Only tensors and autograd graphs hold it, so the maps are freed with them.
"""

from __future__ import annotations

import ctypes
import functools
import math
import os
import weakref
from collections.abc import Callable, Sequence

import paddle
from paddle import Tensor

from .. import _checks
from .._errors import ArgumentValueError
from .._ops import embedding_bag, sparse_conv, sparse_tensor
from .._ops.sparse_conv import Geometry, NeighbourMap
from .._ops.sparse_tensor import Groups
from .._paddle.stock import append, size, sum_by
from .._paddle.tensors import device_of, dtype_of, is_eager, moved_to, on_same_device

_memcmp = ctypes.CDLL("msvcrt" if os.name == "nt" else None).memcmp
_memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]

# By the address of some indices: the sites that they held when last seen. Stock ops pass that memory on, so their
# outputs find the same maps. It is only a guess, since users can write to it, and is checked before each use.
_by_address: weakref.WeakValueDictionary[int, Sites] = weakref.WeakValueDictionary()


def same_indices(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape:
        return False
    if a.shape[1] == 0:
        return True
    if a.dtype == b.dtype and a.is_contiguous() and b.is_contiguous():
        if a.data_ptr() == b.data_ptr():
            return True
        if a.place.is_cpu_place() and b.place.is_cpu_place():
            return bool(_memcmp(a.data_ptr(), b.data_ptr(), math.prod(a.shape) * a.element_size()) == 0)
    return bool(paddle.equal_all(a.astype("int64"), b.astype("int64")))


class Sites:
    """Distinct sites inside a grid. Users never get hold of `own`, their indices, which are contiguous."""

    def __init__(self, own: Tensor, grid: Sequence[int], given: Tensor | None = None) -> None:
        """`given` is what `own` was copied from. Keeping it stops new indices from taking its address, and so from
        being compared with these, which on a GPU is a wait."""
        self.own, self.grid, self.eager = own, tuple(grid), is_eager(own)
        self.on_cpu = self.eager and own.place.is_cpu_place()
        self._given = None if given is None else self.remember(given)
        self._shown: Tensor | None = None
        self._output_sites: dict[tuple[Geometry, bool], Sites] = {}
        self._maps: dict[Geometry, tuple[weakref.ref[Sites], NeighbourMap]] = {}
        self._elsewhere: dict[str, Sites] = {}

    def remember(self, copy: Tensor) -> Tensor:
        """Notes that these indices hold the sites."""
        if copy.shape[1]:
            _by_address[copy.data_ptr()] = self
        return copy

    def shown(self) -> Tensor:
        """The copy of `own` that Paddle's sparse tensors hold, and that stock ops therefore see and hand out."""
        if self._shown is None:
            self._shown = self.remember(sparse_tensor.copy_of_indices(self.own))
        return self._shown

    def matches(self, other: Sites) -> bool:
        """False where it would take a wait for a GPU to tell."""
        return self is other or (self.on_cpu and same_indices(self.own, other.own))

    def beside(self, tensor: Tensor) -> Sites:
        """These sites on that tensor's device."""
        if not self.eager or on_same_device(self.own, tensor) or 0 in (*self.own.shape, *tensor.shape):
            return self
        device = device_of(tensor)
        if device not in self._elsewhere:
            self._elsewhere[device] = Sites(moved_to(self.own, tensor.place), self.grid)
        return self._elsewhere[device]

    def output_sites(self, geometry: Geometry, transposed: bool) -> Sites:
        known = self._output_sites.get((geometry, transposed))
        if known is None:
            own = sparse_conv.output_sites(self.own, geometry, transposed)
            known = Sites(own.contiguous() if self.eager else own, geometry.fine if transposed else geometry.coarse)
            self._output_sites[geometry, transposed] = known
        return known

    def map_to(self, coarse: Sites, geometry: Geometry) -> NeighbourMap:
        """The neighbour map between these sites, on the fine grid, and `coarse`."""
        known = self._maps.get(geometry)
        if known is None or known[0]() is not coarse or not known[1].can_run():
            known = weakref.ref(coarse), sparse_conv.neighbour_map(self.own, coarse.own, geometry)
            self._maps[geometry] = known
        return known[1]


def checked_grid(name: str, grid: Sequence[int]) -> tuple[int, ...]:
    if math.prod(max(1, extent) for extent in grid) > 2**62:
        raise ArgumentValueError(f"{name} {list(grid)} has more than 2^62 cells")
    return tuple(grid)


def reduce_rows(
    values: Tensor, rows: Tensor, offsets: Tensor | None, mode: str = "sum", trusted: bool = True
) -> Tensor:
    """Reduces each run of `rows` of a matrix, skipping −1. Pools and merges are all bags of rows."""
    bags = embedding_bag.Bags(rows, offsets, mode=mode, padding_idx=-1, include_last_offset=True, trusted=trusted)
    return embedding_bag.embedding_bag(values, bags)


def with_row_shape(values: Tensor, row: Sequence[int]) -> Tensor:
    """Fills in sizes that a graph does not know, and a single channel, which Paddle lets values leave out."""
    own = list(values.shape[1:])
    fits = len(own) == len(row) and all(given in (-1, wanted) for given, wanted in zip(own, row))
    if own != list(row) and (fits or (values.ndim == 1 and list(row) == [1])):
        return values.reshape([size(values), *row])
    return values


def as_matrix(values: Tensor) -> Tensor:
    return values if values.ndim == 2 else values.reshape([size(values), math.prod(values.shape[1:])])


def from_matrix(matrix: Tensor, like: Tensor) -> Tensor:
    """Undoes `as_matrix`, for any number of rows."""
    return matrix if like.ndim == 2 else matrix.reshape([size(matrix), *like.shape[1:]])


def sum_groups(values: Tensor, groups: Groups) -> Tensor:
    """Takes values of any shape and dtype, as Paddle's constructor does."""
    dtype = dtype_of(values)
    if dtype in _checks.ALL_FLOATS:
        return from_matrix(reduce_rows(as_matrix(values), groups.members, groups.offsets), values)
    if dtype.startswith("complex"):
        return paddle.complex(sum_groups(values.real(), groups), sum_groups(values.imag(), groups))
    count = size(groups.offsets)
    return sum_by(append(groups.group_of, count - 1), append(values.astype("int64"), 0), count)[:-1].astype(dtype)


def unchanged(values: Tensor) -> Tensor:
    return values


def _known(indices: Tensor, grid: tuple[int, ...]) -> Sites | None:
    known = _by_address.get(indices.data_ptr())
    fits = known is not None and known.grid == grid and known.own.dtype == indices.dtype
    return known if known is not None and fits and same_indices(indices, known.own) else None


def try_sites(indices: Tensor, grid: tuple[int, ...]) -> Sites | None:
    """A short cut for eager CPU indices that have not been checked, but are often known, or ascending."""
    if not (indices.is_dense() and indices.place.is_cpu_place() and grid):
        return None
    if (sites := _known(indices, grid)) is None and (copies := sparse_tensor.try_copies_if_ascending(indices, grid)):
        sites = Sites(copies[0], grid, indices)
        sites._shown = sites.remember(copies[1])
    return sites


def find_sites(indices: Tensor, grid: tuple[int, ...]) -> tuple[Sites, Callable[[Tensor], Tensor]]:
    """The distinct sites, in order of first occurrence, and what sums rows of values to match them."""
    checked_grid("shape", grid)
    eager = is_eager(indices)
    if eager:
        indices = indices.contiguous()
        if known := try_sites(indices, grid) if indices.place.is_cpu_place() else _known(indices, grid):
            return known, unchanged
    groups = sparse_tensor.group_sites(indices, grid)
    if eager and groups.sites.shape == indices.shape:
        return Sites(groups.sites, grid, indices), unchanged
    return Sites(groups.sites, grid), functools.partial(sum_groups, groups=groups)
