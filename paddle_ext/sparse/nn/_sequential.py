"""A chain of sparse and dense layers, which fuses what it can in `eval()`."""

from __future__ import annotations

import functools
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import Layer

from ... import _checks
from ..._entry import named
from ..._errors import NotSparseError
from ..._ops.sparse_block import Epilogue
from ..._paddle import coo
from ..._paddle.layers import has_hooks, layers_in_order, norm_state
from ..._paddle.tensors import is_coo
from ..._paddle.tracing import traced, untraced
from .. import _sites
from ._batch_norm import BatchNorm, SyncBatchNorm, widened
from ._conv_layers import Conv2D, Conv2DTranspose, Conv3D, Conv3DTranspose, ConvLayer, SubmConv2D, SubmConv3D
from ._relu import ReLU

_CONVOLUTIONS = (Conv2D, Conv2DTranspose, Conv3D, Conv3DTranspose, SubmConv2D, SubmConv3D)
_FUSED = (_CONVOLUTIONS, (BatchNorm, SyncBatchNorm), (ReLU,))


def _is_sparse(layer: Layer) -> bool:
    """Whether it is a sparse layer, or holds one."""
    derived = any(base.__module__.startswith(("paddle.sparse.", "paddle_ext.sparse.")) for base in type(layer).__mro__)
    return derived or any(map(_is_sparse, layer.children()))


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
def _run_fused(x: Tensor, conv: ConvLayer, norm: BatchNorm, relu: ReLU | None = None) -> Tensor:
    call = conv._plan(x)
    state = widened(norm_state(norm), call.dtype)
    return call.run(Epilogue(state.weight, state.bias, state.mean, state.variance, state.epsilon, relu is not None))


@named("Sequential")
def _unpacked(x: Tensor) -> tuple[_sites.Sites, Tensor]:
    return _sites.merged("input", x, _sites.DTYPES)


@named("Sequential")
def _repacked(layer: Layer, sites: _sites.Sites, before: Tensor, after: Any) -> Tensor:
    name = f"the output of {type(layer).__name__}, a dense layer,"
    _checks.tensor(name, after, _sites.DTYPES)
    _checks.shape(name, after, [before.shape[0], *["channels"] * (after.ndim - 1)], "the input's points")
    return _sites.pack(sites, after)


def _run_dense(layer: Layer, x: Tensor) -> Tensor:
    sites, values = _unpacked(x)
    coo.stand_ins.set(values, True)
    try:
        out = traced(layer)(values)
    except NotSparseError:  # It holds no sparse layer, but calls sparse functions.
        out = None
    finally:
        coo.stand_ins.discard(values)
    return traced(layer)(x) if out is None else _repacked(layer, sites, values, out)


def _run(layers: list[Layer], x: Any) -> Any:
    while layers:
        count = _fusable(layers)
        if count:
            x = _run_fused(x, *layers[:count])
        elif is_coo(x) and not _is_sparse(layers[0]):
            x = _run_dense(layers[0], x)
        else:
            x = traced(layers[0])(x)
        layers = layers[max(1, count) :]
    return x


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
    def forward(self, input: Any) -> Any:
        """Once a layer has returned something that is not sparse, the later ones get that as it is."""
        return _run(layers_in_order(self), input)
