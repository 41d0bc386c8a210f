"""A sparse tensor as `Sites` and values, which is how every layer sees it, and the way back.

Tensors on the same sites share one `Sites`, and so its neighbour maps. Only tensors and autograd graphs hold it,
so the maps are freed with them. They also share its indices, until the user asks one of them for its own, which
it then gets as a copy. Indices that the user can write to are compared before each use.
"""

from __future__ import annotations

import ctypes
import functools
import math
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor

from .. import _checks
from .._errors import ArgumentValueError, NotSparseError, OutOfMemoryError
from .._ops import embedding_bag, sparse_conv, sparse_tensor
from .._ops.sparse_conv import Geometry, NeighbourMap
from .._ops.sparse_tensor import Groups
from .._paddle import coo
from .._paddle.serving import stock_only
from .._paddle.stock import append, size, sum_by
from .._paddle.tensors import device_of, dtype_of, is_coo, is_eager, is_initialized, is_tensor, moved_to, on_same_device
from .._paddle.weak_tensor_map import WeakTensorMap

LAYOUTS = ("NDHWC", "NHWC")
# Those for which Paddle can make a sparse tensor.
DTYPES = (*_checks.ALL_FLOATS, *_checks.INDICES, "uint8", "int16", "complex64", "complex128")

_memcmp = ctypes.CDLL("msvcrt" if os.name == "nt" else None).memcmp
_memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]

# Keyed by the indices' buffer, which stock ops pass on: the Sites that own it, or that it held when last seen.
_by_buffer: weakref.WeakValueDictionary[Any, Sites] = weakref.WeakValueDictionary()
# Each sparse tensor's Sites. Its values are kept too where Paddle cannot differentiate through it: in a graph, and
# for a half type without our library.
_held: WeakTensorMap[tuple[Sites, Tensor | None]] = WeakTensorMap()
# The copies of its indices that a differentiable tensor has given the user.
_given_out: WeakTensorMap[list[Tensor]] = WeakTensorMap()


def _hold(x: Tensor, sites: Sites, values: Tensor | None = None) -> Tensor:
    _held.set(x, (sites, values))
    return x


def _buffer_key(indices: Tensor, grid: tuple[int, ...]) -> Any:
    count = indices.shape[1]
    return indices.data_ptr() if count else 0, count, dtype_of(indices), grid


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
    """Distinct sites inside a grid. Users never get hold of `own`, their indices."""

    def __init__(self, own: Tensor, grid: Sequence[int], given: Tensor | None = None) -> None:
        # What `own` was copied from. Were its memory reused, other indices would be compared with ours in vain.
        self._given = given
        self.grid, self.eager = tuple(grid), is_eager(own)
        self.own = own.contiguous() if self.eager else own
        self._reached: dict[tuple[Geometry, bool], Sites] = {}
        self._maps: dict[Geometry, tuple[weakref.ref[Sites], NeighbourMap]] = {}
        self._elsewhere: dict[str, Sites] = {}
        _intercept_methods()
        if self.eager:
            key = _buffer_key(self.own, self.grid)
            self._address, _by_buffer[key] = key[0], self

    def owns(self, indices: Tensor) -> bool:
        """Whether these are its own indices, which no user can have changed."""
        return bool(self._address and indices.shape == self.own.shape and indices.data_ptr() == self._address)

    def matches(self, other: Sites) -> bool:
        """False where it would take a wait for a GPU to tell."""
        return self is other or (self.eager and self.own.place.is_cpu_place() and same_indices(self.own, other.own))

    def beside(self, tensor: Tensor) -> Sites:
        """These sites on that tensor's device."""
        if not self.eager or on_same_device(self.own, tensor) or 0 in (*self.own.shape, *tensor.shape):
            return self
        device = device_of(tensor)
        if device not in self._elsewhere:
            self._elsewhere[device] = Sites(moved_to(self.own, tensor.place), self.grid)
        return self._elsewhere[device]

    def output_sites(self, geometry: Geometry, transposed: bool) -> Sites:
        known = self._reached.get((geometry, transposed))
        if known is None:
            sites = sparse_conv.output_sites(self.own, geometry, transposed)
            known = self._reached[geometry, transposed] = Sites(sites, geometry.fine if transposed else geometry.coarse)
        return known

    def map_to(self, coarse: Sites, geometry: Geometry) -> NeighbourMap:
        """The neighbour map between these sites, on the fine grid, and `coarse`."""
        known = self._maps.get(geometry)
        if known is None or known[0]() is not coarse or not known[1].can_run():
            known = weakref.ref(coarse), sparse_conv.neighbour_map(self.own, coarse.own, geometry)
            self._maps[geometry] = known
        return known[1]


def _indices_for_the_user(x: Tensor) -> Tensor:
    """`x.indices()`."""
    if packed := _in_stock_graph(x):
        return packed[0].own
    indices = coo.indices_of(x)
    if not is_eager(x):
        return indices
    if _half_values(x) is not None:  # Without our library, Paddle cannot put other indices into it.
        return indices.clone()
    grid = tuple(x.shape[: indices.shape[0]])
    sites = _by_buffer.get(_buffer_key(indices, grid))
    if sites is not None and indices.shape[1] and indices.data_ptr() == sites.own.data_ptr():
        indices = indices.clone()
        coo.replace_indices(x, indices)
        _by_buffer[_buffer_key(indices, grid)] = sites
        if (copies := _given_out.get(x)) is not None:
            copies.append(indices)
    return indices


def _is_half(x: Tensor) -> bool:
    return dtype_of(x) in _checks.HALF_PRECISION


def _half_values(x: Tensor) -> Tensor | None:
    held = _held.get(x)
    return held[1] if held and held[1] is not None and _is_half(held[1]) else None


def _in_stock_graph(x: Tensor) -> tuple[Sites, Tensor | None] | None:
    """What was packed into `x`. Reading that leaves no sparse op in the graph, and paddle2onnx converts none."""
    held = _held.get(x) if stock_only.get() and not is_eager(x) else None
    return held if held and held[1] is not None else None


def _values(x: Tensor) -> Tensor | None:
    if packed := _in_stock_graph(x):
        return packed[1]
    held = _half_values(x)
    return coo.shared_values(x) if held is None else held


def _to_dense(x: Tensor) -> Tensor | None:
    """Paddle's has no kernel for bfloat16, on the CPU no gradient for float16, and does not read shared values."""
    dtype = dtype_of(x)
    is_held = coo.shared_values(x) is not None or _in_stock_graph(x)
    ours = dtype == "float16" or (dtype in _checks.ALL_FLOATS and is_held)
    return densify(x, channels_first=False) if dtype == "bfloat16" or (ours and _held.get(x)) else None


@functools.cache
def _intercept_methods() -> None:
    coo.intercept("indices", _indices_for_the_user)
    coo.intercept("values", _values)
    coo.intercept("to_dense", _to_dense)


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


def _unchanged(values: Tensor) -> Tensor:
    return values


def find_sites(indices: Tensor, grid: tuple[int, ...]) -> tuple[Sites, Callable[[Tensor], Tensor]]:
    """The distinct sites, in order of first occurrence, and what sums rows of values to match them."""
    checked_grid("shape", grid)
    if not is_eager(indices):
        groups = sparse_tensor.group_sites(indices, grid)
        return Sites(groups.sites, grid), functools.partial(sum_groups, groups=groups)
    indices = indices.contiguous()
    key = _buffer_key(indices, grid)
    known = _by_buffer.get(key)
    if known is not None and same_indices(indices, known.own):
        return known, _unchanged
    own = sparse_tensor.copy_if_ascending(indices, grid)
    if own is None:
        groups = sparse_tensor.group_sites(indices, grid)
        if groups.sites.shape != indices.shape:
            return Sites(groups.sites, grid), functools.partial(sum_groups, groups=groups)
        own = groups.sites
    sites = _by_buffer[key] = Sites(own, grid, indices)
    return sites, _unchanged


def split(name: str, x: Any) -> tuple[Sites, Tensor, Callable[[Tensor], Tensor]]:
    """The distinct sites, the values as stored, and what sums rows of values to match the sites."""
    if not is_coo(x):
        kind = "a dense or CSR Tensor" if is_tensor(x) else type(x).__name__
        raise NotSparseError(f"{name} must be a SparseCooTensor, got {kind}")
    if (held := _held.get(x)) and held[1] is not None:
        return held[0], held[1], _unchanged
    indices, values = coo.indices_of(x), coo.values_of(x)
    if held and is_eager(x) and held[0].owns(indices) and len(values.shape) > 1:
        return held[0], values, _unchanged
    _checks.tensor(f"{name}'s indices", indices, _checks.INDICES)
    _checks.shape(f"{name}'s indices", indices, ["axes", values.shape[0] if values.ndim else 0], "its values")
    sites, merge = find_sites(indices, tuple(x.shape[: indices.shape[0]]))
    _hold(x, sites)
    return sites, with_row_shape(values, x.shape[indices.shape[0] :]), merge


def merged(name: str, x: Any, dtypes: Sequence[str] = _checks.ALL_FLOATS) -> tuple[Sites, Tensor]:
    """The sites and values, with duplicates summed."""
    sites, values, merge = split(name, x)
    _checks.tensor(name, values, dtypes)
    return sites, merge(values)


def unpack(name: str, x: Any, layouts: Sequence[str] = LAYOUTS, channels: int | None = None) -> tuple[Sites, Tensor]:
    """As `merged`, for a tensor whose only dense axis is the channels."""
    sites, values = merged(name, x)
    if values.ndim != 2 or len(sites.grid) + 1 not in map(len, layouts):
        wanted = " or ".join(f"[{', '.join(layout)}] with {len(layout) - 1} sparse axes" for layout in layouts)
        raise ArgumentValueError(f"{name} must be {wanted}, got shape {list(x.shape)} with {len(sites.grid)}")
    if channels is not None and values.shape[1] != channels:
        raise ArgumentValueError(f"{name} must have {channels} channels to match the weight, got shape {list(x.shape)}")
    return sites, values


def densify(x: Tensor, channels_first: bool) -> Tensor:
    sites, values = unpack("x", x) if channels_first else merged("x", x)
    if math.prod([*sites.grid, *values.shape[1:]]) >= 2**56:  # Paddle's own count of bytes would overflow.
        raise OutOfMemoryError(f"a dense tensor of shape {list(x.shape)} cannot be allocated")
    dense = sparse_tensor.to_dense(as_matrix(values), sites.own, sites.grid, channels_first)
    return dense if values.ndim == 2 else dense.reshape([*sites.grid, *values.shape[1:]])


def _construct(sites: Sites, values: Tensor) -> Tensor:
    return coo.make(sites.own, values, [*sites.grid, *values.shape[1:]])


def _on_own_sites(sites: Sites, given_out: list[Tensor], grad: Tensor) -> Tensor:
    """A stock op may give the gradient other sites, or make it dense."""
    own = sites.own
    if not grad.is_sparse_coo():
        return _construct(sites, paddle.gather_nd(grad, own.T)) if is_initialized(grad) else grad
    indices = coo.indices_of(grad)
    if same_indices(indices, own):
        return grad
    if not all(same_indices(copy, own) for copy in given_out):
        raise RuntimeError(
            "a sparse tensor's indices were changed in place, so its gradient cannot be matched to its values"
        )
    # Listing our sites first makes them the first groups.
    values = grad.values()
    groups = sparse_tensor.group_sites(paddle.concat([own, indices.astype(own.dtype)], 1), sites.grid)
    zeros = paddle.zeros([own.shape[1], *values.shape[1:]], values.dtype)
    return _construct(sites, sum_groups(paddle.concat([zeros, values]), groups)[: own.shape[1]].contiguous())


def pack(sites: Sites, values: Tensor) -> Tensor:
    sites = sites.beside(values)
    if not coo.holds_half_precision and _is_half(values):
        out = paddle.sparse.cast(_construct(sites, values.detach().astype("float32")), value_dtype=values.dtype)
        out.stop_gradient = values.stop_gradient
        return _hold(out, sites, values)
    if not sites.eager:
        return _hold(_construct(sites, values), sites, values)
    # The backward pass of stock's constructor is slow, and wrong for int32 indices on large grids.
    out = _construct(sites, values.detach())
    if paddle.is_grad_enabled() and not values.stop_gradient:
        given_out: list[Tensor] = []
        out = sparse_tensor.link_to_values(out, values, functools.partial(_on_own_sites, sites, given_out))
        _given_out.set(out, given_out)
    return _hold(out, sites)
