"""Our sparse tensors: subclasses of Paddle's that carry their `Sites`. Layers unpack one, and pack their result."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from .. import _checks
from .._entry import graph_breaking
from .._errors import ArgumentTypeError, ArgumentValueError, OutOfMemoryError
from .._ops import sparse_tensor as op
from .._paddle import coo, stock
from .._paddle.tensors import as_dtype, dtype_of, is_coo, is_eager, is_initialized, is_tensor
from .._paddle.tracing import untraced
from ._sites import Sites, as_matrix, find_sites, same_indices, sum_groups, unchanged, with_row_shape

LAYOUTS = ("NDHWC", "NHWC")
# Those for which Paddle can make a sparse tensor.
DTYPES = (*_checks.ALL_FLOATS, *_checks.INDICES, "uint8", "int16", "complex64", "complex128")
_MOST_DENSIFIED_AXES = 8


class Unpacked(NamedTuple):
    """A sparse tensor as layers see it, and as it passes between those of a `Sequential`."""

    sites: Sites
    values: Tensor
    from_kernel: bool = False  # Whether `values` came straight from one of our ops, and nothing else has them.

    @property
    def shape(self) -> list[int]:
        return [*self.sites.grid, *self.values.shape[1:]]


def _operator(name: str, reflected: bool = False) -> Any:
    @graph_breaking(name)
    def call(x: Any, y: Any) -> Tensor:
        from . import _join  # It imports this module.

        out = getattr(_join, name)(x, y)
        return _join.multiply(out, -1) if reflected and name == "subtract" else out

    return call


class _AsValue:
    """What a sparse tensor does as a value, eagerly and in a graph."""

    __add__ = _operator("add")
    __sub__ = _operator("subtract")
    __mul__ = _operator("multiply")
    __radd__ = _operator("add", reflected=True)
    __rsub__ = _operator("subtract", reflected=True)
    __rmul__ = _operator("multiply", reflected=True)

    def __neg__(self) -> Tensor:
        return self * -1

    def _with(self, change: Callable[[Tensor], Tensor]) -> Tensor:
        sites, values = merged("x", self, DTYPES)
        return pack(sites, change(values))

    @graph_breaking("clone")
    def clone(self) -> Tensor:
        return self._with(lambda values: values.clone())

    @graph_breaking("detach")
    def detach(self) -> Tensor:
        return self._with(stock.detach)

    @graph_breaking("astype")
    def astype(self, dtype: Any) -> Tensor:
        def cast(values: Tensor) -> Tensor:
            _checks.tensor("the result", out := values.astype(dtype), DTYPES)
            return out

        return self._with(cast)

    cast = astype

    @graph_breaking("to_dense")
    def to_dense(self) -> Tensor:
        sites, values = merged("x", self, DTYPES)
        if dtype_of(values) in _checks.ALL_FLOATS and len(sites.grid) <= _MOST_DENSIFIED_AXES:
            return densify(Unpacked(sites, values), channels_first=False)
        return coo.stock_to_dense(self)


class SparseCooTensor(_AsValue, Tensor):
    """Every stock op takes it, since it is one of Paddle's."""

    __hash__ = Tensor.__hash__
    sites: Sites | None  # None once the user has its indices, and may have changed them.
    constant_values: Tensor | None = None  # Those of a tensor that was made outside autograd, which saves an op.
    _half_values: Tensor | None = None  # Kept where Paddle cannot hold them, which is without our library.
    _given_out: list[Tensor] | None = None  # The indices that the user has, for the gradient to be checked against.

    @functools.partial(untraced, captured=False)
    def values(self) -> Tensor:
        return _values_of(self)

    @functools.partial(untraced, captured=False)
    def indices(self) -> Tensor:
        """A copy of its own, so that a write to it moves this tensor's points and no other's."""
        if self.sites is not None:
            copy = op.copy_of_indices(self.sites.own)
            if self._half_values is not None:
                return copy
            with paddle.no_grad():
                coo.share_contents(coo.construct(coo.eager_values(self), self.sites.remember(copy), self.shape), self)
            if self._given_out is not None:
                self._given_out.append(copy)
            self._last_sites, self.sites = self.sites, None  # They keep their maps, in case nothing is written.
        return coo.eager_indices(self)

    @property
    def grad(self) -> Tensor | None:
        gradient = Tensor.grad.__get__(self)
        return pack(*merged("grad", gradient, DTYPES)) if is_coo(gradient) else gradient

    @grad.setter
    def grad(self, gradient: Tensor) -> None:
        Tensor.grad.__set__(self, gradient)

    @functools.partial(untraced, captured=False)
    def numpy(self) -> np.ndarray:
        """The dense array."""
        return self.detach().to_dense().numpy()

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def tolist(self) -> list[Any]:
        return self.detach().to_dense().tolist()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = memo[id(self)] = self.detach().clone()
        copy.stop_gradient = self.stop_gradient
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Files name only the public constructor."""
        from . import sparse_coo_tensor

        sites, values = merged("x", self, DTYPES)
        return sparse_coo_tensor, (sites.own.numpy(), values.numpy(), list(self.shape), None, None, self.stop_gradient)


class SparseValue(_AsValue, coo.GraphValue):
    """The same in a graph. Reading its parts adds no sparse op, none of which paddle2onnx converts."""

    __hash__ = coo.GraphValue.__hash__
    unpacked: Unpacked

    def values(self) -> Tensor:
        return self.unpacked.values

    def indices(self) -> Tensor:
        return self.unpacked.sites.own


class StandIn:
    """A sparse tensor's dense values, which our sparse functions take for the tensor itself.

    `Sequential` gives one to a layer that holds no sparse layer, since it cannot know whether that calls any.
    """

    unpacked: Unpacked
    was_sparse = False

    def as_sparse(self) -> Tensor:
        self.was_sparse = True
        return pack(*self.unpacked)


def _values_of(x: SparseCooTensor) -> Tensor:
    if x.constant_values is not None and x.stop_gradient:
        return x.constant_values.detach()
    return coo.values_of(x) if x._half_values is None else x._half_values


def split(name: str, x: Any) -> tuple[Sites, Tensor, Callable[[Tensor], Tensor]]:
    """The distinct sites, the values as stored, and what sums rows of values to match the sites."""
    if type(x) is SparseCooTensor and x.sites is not None:
        return x.sites, _values_of(x), unchanged
    if isinstance(x, StandIn):
        x.was_sparse = True
    if isinstance(unpacked := x.unpacked if isinstance(x, (SparseValue, StandIn)) else x, Unpacked):
        return unpacked.sites, unpacked.values, unchanged
    if not is_coo(x):
        kind = "a dense or CSR Tensor" if is_tensor(x) else type(x).__name__
        raise ArgumentTypeError(f"{name} must be a SparseCooTensor, got {kind}")
    indices, values = coo.indices_of(x), coo.values_of(x)
    _checks.tensor(f"{name}'s indices", indices, _checks.INDICES)
    _checks.shape(f"{name}'s indices", indices, ["axes", values.shape[0] if values.ndim else 0], "its values")
    sites, merge = find_sites(indices, tuple(x.shape[: indices.shape[0]]))
    if is_eager(x) and hasattr(x, "__dict__"):
        x._last_sites = sites  # Its next use then finds the same maps.
    return sites, with_row_shape(values, x.shape[indices.shape[0] :]), merge


def merged(name: str, x: Any, dtypes: Sequence[str] = _checks.ALL_FLOATS) -> tuple[Sites, Tensor]:
    """The sites and values, with duplicates summed."""
    sites, values, merge = split(name, x)
    if dtype_of(values) not in dtypes:
        _checks.tensor(name, values, dtypes)
    return sites, values if merge is unchanged else merge(values)


def unpack(name: str, x: Any, layouts: Sequence[str] = LAYOUTS, channels: int | None = None) -> tuple[Sites, Tensor]:
    """As `merged`, for a tensor whose only dense axis is the channels."""
    sites, values = merged(name, x)
    if values.ndim != 2 or len(sites.grid) + 1 not in map(len, layouts):
        wanted = " or ".join(f"[{', '.join(layout)}] with {len(layout) - 1} sparse axes" for layout in layouts)
        raise ArgumentValueError(
            f"{name} must be {wanted}, got shape {Unpacked(sites, values).shape} with {len(sites.grid)}"
        )
    if channels is not None and values.shape[1] != channels:
        raise ArgumentValueError(
            f"{name} must have {channels} channels to match the weight, got shape {Unpacked(sites, values).shape}"
        )
    return sites, values


def densify(x: Any, channels_first: bool) -> Tensor:
    sites, values = unpack("x", x) if channels_first else merged("x", x)
    shape = Unpacked(sites, values).shape
    if math.prod(shape) >= 2**56:  # Paddle's own count of bytes would overflow.
        raise OutOfMemoryError(f"a dense tensor of shape {shape} cannot be allocated")
    dense = op.to_dense(as_matrix(values), sites.own, sites.grid, channels_first)
    return dense if values.ndim == 2 else dense.reshape(shape)


def _on_own_sites(sites: Sites, given_out: list[Tensor], grad: Tensor) -> Tensor | None:
    """A stock op may give the gradient other sites, or make it dense. None if it is as it should be."""

    def on_sites(values: Tensor) -> Tensor:
        return coo.construct(values, sites.shown(), [*sites.grid, *values.shape[1:]])

    own = sites.own
    if not grad.is_sparse_coo():
        return on_sites(paddle.gather_nd(grad, own.T)) if is_initialized(grad) else None
    indices = coo.eager_indices(grad)
    if same_indices(indices, sites.shown()) or same_indices(indices, own):
        return None
    if not all(same_indices(copy, own) for copy in given_out):
        raise RuntimeError(
            "a sparse tensor's indices were changed in place, so its gradient cannot be matched to its values"
        )
    # Listing our sites first makes them the first groups.
    values = grad.values()
    groups = op.group_sites(paddle.concat([own, as_dtype(indices, dtype_of(own))], 1), sites.grid)
    zeros = paddle.zeros([own.shape[1], *values.shape[1:]], values.dtype)
    return on_sites(sum_groups(paddle.concat([zeros, values]), groups)[: own.shape[1]].contiguous())


def _with_half_values(indices: Tensor, values: Tensor, shape: list[int]) -> Tensor:
    """Without our library, Paddle can cast to a sparse tensor of a half type, but can neither make nor read one."""
    wide = coo.construct_in_graph(values.detach().astype("float32"), indices, shape)
    return paddle.sparse.cast(wide, value_dtype=values.dtype)


def constant(sites: Sites, values: Tensor) -> SparseCooTensor:
    """An eager tensor outside autograd. The sites must be on the values' device, and nothing else may hold `values`."""
    coo.introduce(SparseCooTensor)
    out = SparseCooTensor.__new__(SparseCooTensor)
    coo.share_contents(coo.construct(values, sites.shown(), [*sites.grid, *values.shape[1:]]), out)
    out.sites, out.constant_values = sites, values
    return out


def pack(sites: Sites, values: Tensor, from_kernel: bool = False) -> Tensor:
    """The sparse tensor. `from_kernel` is as in `Unpacked`, and `values` must then not be used again."""
    is_held_apart = not coo.holds_half_precision and dtype_of(values) in _checks.HALF_PRECISION
    if not sites.eager:
        unpacked = Unpacked(sites, values)
        make = _with_half_values if is_held_apart else lambda i, v, shape: coo.construct_in_graph(v, i, shape)
        value = SparseValue(make(sites.own, values, unpacked.shape))
        value.unpacked = unpacked
        return value
    if not (sites.on_cpu and values.place.is_cpu_place()):
        sites = sites.beside(values)
    if is_held_apart:
        out = SparseCooTensor.__new__(SparseCooTensor)
        coo.share_contents(_with_half_values(sites.shown(), values, Unpacked(sites, values).shape), out)
        out.sites, out._half_values, out.stop_gradient = sites, values, values.stop_gradient
        return out
    out = constant(sites, values.detach())
    if not values.stop_gradient and paddle.is_grad_enabled():
        # The backward pass of stock's constructor is slow, and wrong for int32 indices on large grids.
        given_out: list[Tensor] = []
        out = op.link_to_values(out, values, functools.partial(_on_own_sites, sites, given_out), from_kernel)
        out.sites, out._given_out = sites, given_out
    return out
