"""What our Layers need of the private parts of Paddle's."""

from __future__ import annotations

import copy
import math
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor
from paddle.base.initializer import _global_weight_initializer
from paddle.nn import Layer
from paddle.nn.layer.norm import _BatchNormBase
from paddle.sparse.nn.layer.norm import BatchNorm, SyncBatchNorm

from .._errors import ArgumentTypeError

StockSparseBatchNorm: Any = BatchNorm
StockSparseSyncBatchNorm: Any = SyncBatchNorm
# Their own constructors cannot be chained in a class that derives from both.
init_batch_norm = _BatchNormBase.__init__


def own_parameters(layer: Layer) -> dict[str, Tensor]:
    """The layer's own dict, by `state_dict` key. Unlike `add_parameter`, it takes keys with dots."""
    return layer._parameters


def parameter_of(layer: Layer, name: str) -> Any:
    """`getattr`, which reaches a parameter only after a slow miss."""
    if name in layer._parameters and paddle.in_dynamic_mode():
        return layer._parameters[name]
    return getattr(layer, name)


def own_buffers(layer: Layer) -> dict[str, Tensor]:
    """As `own_parameters`."""
    return layer._buffers


def layers_in_order(sequential: Layer) -> list[Layer]:
    """Unlike `children`, this lists a layer as often as it is held."""
    return list(sequential._sub_layers.values())


def sublayer_at(layer: Layer, path: list[str]) -> Layer:
    """The innermost layer along the parts of a `state_dict` key."""
    for name in path:
        if name not in layer._sub_layers:
            break
        layer = layer._sub_layers[name]
    return layer


def has_hooks(layer: Layer) -> bool:
    """Whether a call of the layer is more than its class's `forward`."""
    return bool(layer._forward_pre_hooks or layer._forward_post_hooks or "forward" in vars(layer))


def has_pre_hooks(layer: Layer) -> bool:
    return bool(layer._forward_pre_hooks)


def through_pre_hooks(layer: Layer, input: Any) -> Any:
    """What a call of the layer would pass to `forward`. Hooks such as `weight_norm`'s set the weight meanwhile."""
    for number, hook in list(layer._forward_pre_hooks.items()):
        takes_keywords = number in getattr(layer, "_forward_pre_hooks_with_kwargs_flag", ())
        result = hook(layer, (input,), {}) if takes_keywords else hook(layer, (input,))
        if result is not None:
            inputs = result[0] if takes_keywords else result
            input = inputs[0] if isinstance(inputs, tuple) else inputs
    return input


def parameter_dtype(layer: Layer) -> str:
    return str(layer._dtype)


def to_param_attr(given: Any) -> Any:
    """A ParamAttr or False, from whatever a `weight_attr` may be."""
    return paddle.ParamAttr._to_attr(given)


def initializer_for_rows(given: Any, shape: tuple[int, int], rows: range) -> Any:
    """One that gives some rows of a table what `given`, or else Paddle's default, would give them in the whole."""
    initializer = copy.copy(given or _global_weight_initializer() or paddle.nn.initializer.XavierUniform())
    for name, size in zip(("_fan_in", "_fan_out"), shape):
        if getattr(initializer, name, size) is None:
            setattr(initializer, name, size)
    if isinstance(values := getattr(initializer, "_value", None), np.ndarray) and values.size == math.prod(shape):
        initializer._value = np.ascontiguousarray(values.reshape(shape)[rows.start :: rows.step])
    return initializer if rows else paddle.nn.initializer.Constant()


def step_settings(parameter: Tensor) -> tuple[float, float, float]:
    """What a parameter's ParamAttr asks of an optimizer: a factor on the learning rate, and L1 and L2 coefficients."""
    factor, regularizer = (
        getattr(parameter, "optimize_attr", {}).get("learning_rate", 1.0),
        getattr(parameter, "regularizer", None),
    )
    if isinstance(regularizer, paddle.regularizer.L1Decay):
        return factor, regularizer._coeff, 0.0
    if isinstance(regularizer, paddle.regularizer.L2Decay):
        return factor, 0.0, regularizer._coeff
    if regularizer is not None:
        raise ArgumentTypeError(f"a table's regularizer must be L1Decay or L2Decay, got {regularizer!r}")
    return factor, 0.0, 0.0


class LayerWithTypedBuffers(Layer):
    """`Layer.to` casts every buffer, bytes and counters too. Here a subclass says what each of its own must be."""

    _non_persistable_buffer_names_set: set[str]

    def _buffer_dtype(self, key: str) -> str | None:
        """None leaves a buffer to Paddle."""
        return None

    def _unsaved_buffers(self) -> set[str]:
        return set()

    def _apply(self, func: Any, device: Any, dtype: Any, blocking: Any, *args: Any, **kwargs: Any) -> None:
        typed = {key: buffer for key, buffer in self._buffers.items() if self._buffer_dtype(key)}
        self._buffers.update(dict.fromkeys(typed))
        super()._apply(func, device, dtype, blocking, *args, **kwargs)
        for key, buffer in typed.items():
            self._buffers[key] = self._transform(buffer, device, self._buffer_dtype(key), blocking)

    def _state_dict_impl(
        self,
        destination: Any = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        include_non_persistable_buffer: bool = False,
        use_hook: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        always = self._non_persistable_buffer_names_set
        self._non_persistable_buffer_names_set = always | self._unsaved_buffers()
        try:
            options = include_sublayers, structured_name_prefix, include_non_persistable_buffer, use_hook
            state = super()._state_dict_impl(destination, *options, *args, **kwargs)
        finally:
            self._non_persistable_buffer_names_set = always
        if not (use_hook or include_non_persistable_buffer) and paddle.in_dynamic_mode():  # `set_state_dict` is asking.
            for key, buffer in self._buffers.items():
                if self._buffer_dtype(key) == "int64" and structured_name_prefix + key in state:
                    state[structured_name_prefix + key] = _Counter(buffer)
        return state


class _Counter:
    """Loads a count from any type of number, since a moving average of checkpoints makes it a real one."""

    def __init__(self, buffer: Tensor) -> None:
        self._buffer, self.name, self.shape = buffer, buffer.name, buffer.shape

    def set_value(self, value: Any) -> None:
        self._buffer.set_value(np.rint(np.array(value, "float64")).astype("int64"))


class NormState(NamedTuple):
    """What any of Paddle's BatchNorm layers holds."""

    channels: int
    momentum: float
    epsilon: float
    measures: bool  # Whether it now takes the batch's statistics.
    weight: Tensor | None
    bias: Tensor | None
    mean: Tensor
    variance: Tensor


def norm_state(layer: Layer) -> NormState:
    measures = layer.training if layer._use_global_stats is None else not layer._use_global_stats
    settings = (layer._num_features, layer._momentum, layer._epsilon, measures)
    own = layer._parameters if paddle.in_dynamic_mode() else {}
    names = ("weight", "bias", "_mean", "_variance")
    return NormState(*settings, *[own[name] if name in own else getattr(layer, name) for name in names])


def share_norm_state(target: Layer, source: Layer) -> None:
    for name in ("weight", "bias", "_mean", "_variance", "_use_global_stats", "training"):
        setattr(target, name, getattr(source, name))


def is_dense_batch_norm(layer: Layer) -> bool:
    return isinstance(layer, _BatchNormBase) and not isinstance(layer, (BatchNorm, SyncBatchNorm))
