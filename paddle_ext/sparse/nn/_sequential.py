"""A chain of sparse and dense layers, which fuses what it can in `eval()`."""

from __future__ import annotations

import functools
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import Layer

from ... import _checks
from ..._entry import named
from ..._errors import ArgumentValueError
from ..._ops import sparse_tensor as op
from ..._ops.sparse_block import Epilogue
from ..._paddle.coo import GraphValue
from ..._paddle.layers import has_hooks, layers_in_order, norm_state
from ..._paddle.tensors import is_coo, is_eager
from ..._paddle.tracing import traced, untraced
from .. import _object
from .._object import StandIn, Unpacked
from ._batch_norm import BatchNorm, SyncBatchNorm, widened
from ._conv_layers import Conv2D, Conv2DTranspose, Conv3D, Conv3DTranspose, ConvLayer, SubmConv2D, SubmConv3D
from ._relu import ReLU

_TRANSPOSED = (Conv2DTranspose, Conv3DTranspose)
_FUSED = ((Conv2D, Conv3D, SubmConv2D, SubmConv3D, *_TRANSPOSED), (BatchNorm, SyncBatchNorm), (ReLU,))
# These take and give an `Unpacked`, so no sparse tensor is made between them.
_DIRECT = {kind: named(kind.__name__)(kind._on_unpacked) for kinds in _FUSED for kind in kinds}


def _stand_in_type(base: type) -> Any:
    def as_sparse(name: str, always: bool) -> Any:
        def call(self: Any, *args: Any) -> Any:
            is_sparse = always or self.was_sparse or any(map(is_coo, args))
            return getattr(self.as_sparse(), name)(*args) if is_sparse else getattr(base, name)(self, *args)

        return untraced(call, captured=False)

    methods = {name: as_sparse(name, True) for name in ("values", "indices", "to_dense", "nnz")}
    methods |= {
        f"__{side}{name}__": as_sparse(f"__{side}{name}__", False)
        for name in ("add", "sub", "mul")
        for side in ("", "r")
    }
    return type("Values", (StandIn, base), {**methods, "__hash__": base.__hash__})


_EagerStandIn, _GraphStandIn = _stand_in_type(Tensor), _stand_in_type(GraphValue)


def _is_sparse(layer: Layer) -> bool:
    """Whether it is a sparse layer, or holds one."""
    derived = any(base.__module__.startswith(("paddle.sparse.", "paddle_ext.sparse.")) for base in type(layer).__mro__)
    return derived or any(map(_is_sparse, layer.children()))


def _takes_like(layer: Layer) -> bool:
    return isinstance(layer, _TRANSPOSED) or (isinstance(layer, Sequential) and any(map(_takes_like, layer.children())))


def _fusable(layers: list[Layer]) -> int:
    """How many of the first layers one kernel can stand for. A subclass or a hook must see what passes between them."""
    count = 0
    for layer, kinds in zip(layers, _FUSED):
        if type(layer) not in kinds or layer.training or has_hooks(layer):
            break
        count += 1
    if count < 2:
        return 0
    norm = norm_state(layers[1])
    return count if not norm.measures and norm.channels == layers[0].weight.shape[-1] else 0


@named("Sequential")
def _run_fused(
    x: Any, like: tuple[Tensor, ...], conv: ConvLayer, norm: BatchNorm, relu: ReLU | None = None
) -> Unpacked:
    call = conv._plan(x, *like)
    state = widened(norm_state(norm), call.dtype)
    return call.run(Epilogue(state.weight, state.bias, state.mean, state.variance, state.epsilon, relu is not None))


@named("Sequential")
def _stand_in(x: Any) -> Any:
    sites, values = _object.merged("input", x, _object.DTYPES)
    given = op.as_subclass(_EagerStandIn, values) if is_eager(values) else _GraphStandIn(values)
    given.unpacked = Unpacked(sites, values)
    return given


@named("Sequential")
def _on_same_sites(layer: Layer, before: Unpacked, after: Any) -> Unpacked:
    name = f"the output of {type(layer).__name__}, a dense layer,"
    _checks.tensor(name, after, _object.DTYPES)
    _checks.shape(name, after, [before.values.shape[0], *["channels"] * (after.ndim - 1)], "the input's points")
    return Unpacked(before.sites, after)


def _run_dense(layer: Layer, x: Any) -> Any:
    given = _stand_in(x)
    out = traced(layer)(given)
    if out is given:
        return Unpacked(given.unpacked.sites, op.as_subclass(Tensor, out) if is_eager(out) else GraphValue(out))
    return out if given.was_sparse or is_coo(out) else _on_same_sites(layer, given.unpacked, out)


def _packed(x: Any) -> Any:
    return named("Sequential")(_object.pack)(*x) if isinstance(x, Unpacked) else x


@named("Sequential")
def _taker_of(like: Tensor | None, layers: list[Layer]) -> int | None:
    place = None if like is None else next((place for place, layer in enumerate(layers) if _takes_like(layer)), None)
    if like is not None and place is None:
        raise ArgumentValueError(
            f"like needs a transposed convolution to go to, got {[type(a).__name__ for a in layers]}"
        )
    return place


def _run(layers: list[Layer], x: Any, like: Tensor | None) -> Any:
    place, taker = 0, _taker_of(like, layers)
    while place < len(layers):
        layer, count, extra = layers[place], _fusable(layers[place : place + 3]), (like,) * (place == taker)
        if count:
            x = _run_fused(x, extra, *layers[place : place + count])
        elif type(layer) in _DIRECT and not has_hooks(layer) and (isinstance(x, Unpacked) or is_coo(x)):
            x = _DIRECT[type(layer)](layer, x, *extra)
        elif (isinstance(x, (Unpacked, StandIn)) or is_coo(x)) and not _is_sparse(layer):
            x = _run_dense(layer, x)
        else:
            x = traced(layer)(_packed(x), **({"like": like} if extra else {}))
        place += max(1, count)
    return _packed(x)


class Sequential(paddle.nn.Sequential):
    """A `paddle.nn.Sequential`, with its keys, in which a dense layer acts on a sparse tensor's values.

    In `eval()`, a convolution with the sparse `BatchNorm` and `ReLU` after it is one kernel, with the bits that the
    three give apart.

    Examples:
        >>> nn = paddle_ext.sparse.nn
        >>> model = nn.Sequential(nn.SubmConv2D(1, 8, 3), nn.BatchNorm(8), nn.ReLU(), paddle.nn.Linear(8, 2))
        >>> list(model(paddle_ext.sparse.sparse_coo_tensor([[0], [2], [2]], [[1.0]], [1, 4, 4, 1])).shape)
        [1, 4, 4, 2]
    """

    # Unlike our other entries it leaves `auto_cast` and errors alone, which are its layers' own.
    @functools.partial(untraced, captured=False)
    def forward(self, input: Any, like: Tensor | None = None) -> Any:
        """Calls each layer once. After one has returned something that is not sparse, the later ones get that as it is.

        Args:
            like: Goes to the first transposed convolution, here or in a nested `Sequential`.
        """
        return _run(layers_in_order(self), input, like)
