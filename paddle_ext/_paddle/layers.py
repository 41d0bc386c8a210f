"""What our Layers need of the private parts of Paddle's."""

from __future__ import annotations

from typing import Any, NamedTuple

import paddle
from paddle import Tensor
from paddle.nn import Layer
from paddle.nn.layer.norm import _BatchNormBase
from paddle.sparse.nn.layer.norm import BatchNorm

from .tensors import wide_dtype

StockSparseBatchNorm: Any = BatchNorm


def own_parameters(layer: Layer) -> dict[str, Tensor]:
    """The layer's own dict, by `state_dict` key. Unlike `add_parameter`, it takes keys with dots."""
    return layer._parameters


def own_buffers(layer: Layer) -> dict[str, Tensor]:
    """As `own_parameters`."""
    return layer._buffers


def parameter_dtype(layer: Layer) -> str:
    return str(layer._dtype)


def to_param_attr(given: Any) -> Any:
    """A ParamAttr or False, from whatever a `weight_attr` may be."""
    return paddle.ParamAttr._to_attr(given)


class LayerWithState(Layer):
    """Its buffers are an optimizer's state, one for each parameter. `Layer.to` would cast them to a half type."""

    def _apply(self, *args: Any, **kwargs: Any) -> None:
        states = dict(self._buffers)
        self._buffers.clear()
        super()._apply(*args, **kwargs)
        for (key, state), parameter in zip(states.items(), self._parameters.values()):
            moved = state.to(parameter.place, wide_dtype(parameter))
            moved.persistable = True
            moved.no_sync = getattr(state, "no_sync", False)
            self._buffers[key] = moved


class NormState(NamedTuple):
    """What any of Paddle's BatchNorm layers holds."""

    channels: int
    momentum: float
    epsilon: float
    use_global_stats: bool | None
    weight: Tensor | None
    bias: Tensor | None
    mean: Tensor
    variance: Tensor


def norm_state(layer: Layer) -> NormState:
    settings = (layer._num_features, layer._momentum, layer._epsilon, layer._use_global_stats)
    return NormState(*settings, layer.weight, layer.bias, layer._mean, layer._variance)


def share_norm_state(target: Layer, source: Layer) -> None:
    for name in ("weight", "bias", "_mean", "_variance", "_use_global_stats", "training"):
        setattr(target, name, getattr(source, name))


def is_dense_batch_norm(layer: Layer) -> bool:
    return isinstance(layer, _BatchNormBase) and not isinstance(layer, BatchNorm)
