"""Batch normalisation over a sparse tensor's stored points, in one process or across ranks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor

from ... import _checks
from ..._entry import graph_breaking, named
from ..._errors import ArgumentTypeError, ArgumentValueError
from ..._ops import batch_norm as op
from ..._paddle.layers import (
    NormState,
    StockSparseBatchNorm,
    StockSparseSyncBatchNorm,
    init_batch_norm,
    is_dense_batch_norm,
    norm_state,
    share_norm_state,
)
from ..._paddle.py_layer import refuse_second_backward, refuse_second_derivative
from ..._paddle.stock import scalar, widen
from ..._paddle.tensors import as_dtype, dtype_of, is_eager, overwrite
from ..._parallel import exchange
from .. import _object


def widened(state: NormState, dtype: str) -> NormState:
    """With its tensors in the type that values of `dtype` are normalised in."""
    if dtype in _checks.FLOATS and all(each is None or dtype_of(each) == dtype for each in state[-4:]):
        return state
    fitting = (dtype, "float32") if dtype in _checks.HALF_PRECISION else (dtype,)
    held = {"weight": state.weight, "bias": state.bias, "_mean": state.mean, "_variance": state.variance}
    dtypes = {_checks.tensor(name, tensor, fitting) for name, tensor in held.items() if tensor is not None}
    if dtypes.isdisjoint(_checks.HALF_PRECISION):
        return state
    weight, bias, mean, variance = (None if tensor is None else widen(tensor) for tensor in held.values())
    return state._replace(weight=weight, bias=bias, mean=mean, variance=variance)


def _by_running_statistics(self: Any, input: Any) -> Tensor | None:
    """A short cut for inference on the CPU. The binding checks the shapes and types."""
    if type(input) is not _object.SparseCooTensor or input.sites is None or not input.stop_gradient:
        return None
    state = norm_state(self)
    if state.measures or state.weight is None or input.constant_values is None:
        return None
    out = op.try_inference(input.constant_values, state.weight, state.bias, state.mean, state.variance, state.epsilon)
    return None if out is None else _object.constant(input.sites, out)


class BatchNorm(StockSparseBatchNorm):
    """Normalises each channel over the stored points. Checkpoints are interchangeable with stock Paddle's.

    Args:
        momentum: `running = momentum · running + (1 − momentum) · batch`. The running variance is biased, and a
            tensor with no points leaves the statistics alone.
        weight_attr: False for no scale, as `bias_attr` for no shift.
        use_global_stats: None follows `training` on every call. True always uses the running statistics, and
            False the batch's.

    Examples:
        >>> x = paddle_ext.sparse.sparse_coo_tensor([[0, 0], [0, 0], [0, 0], [0, 1]], [[1.0], [3.0]], [1, 1, 1, 2, 1])
        >>> paddle_ext.sparse.nn.BatchNorm(1, epsilon=0.0)(x).values().tolist()
        [[-1.0], [1.0]]
    """

    @named("BatchNorm")
    def __init__(
        self,
        num_features: int,
        momentum: float = 0.9,
        epsilon: float = 1e-05,
        weight_attr: Any = None,
        bias_attr: Any = None,
        data_format: str = "NDHWC",
        use_global_stats: bool | None = None,
        name: str | None = None,
    ) -> None:
        init_batch_norm(
            self,
            _checks.integer("num_features", num_features, 1, 2**31),
            _checks.real("momentum", momentum, 0, 1),
            _checks.real("epsilon", epsilon, 0),
            weight_attr,
            bias_attr,
            _checks.choice("data_format", data_format, ("NDHWC", "NHWC")),
            None if use_global_stats is None else _checks.flag("use_global_stats", use_global_stats),
            name,
        )

    @graph_breaking("BatchNorm", short_cut=_by_running_statistics)
    def forward(self, input: Tensor) -> Tensor:
        """Takes a SparseCooTensor whose only dense axis is the channels."""
        return _object.pack(*self._on_unpacked(input))

    def _on_unpacked(self, input: Any) -> _object.Unpacked:
        sites, values = _object.merged("input", input)
        state = norm_state(self)
        if values.shape[1:] != [state.channels]:
            shape = _object.Unpacked(sites, values).shape
            raise ArgumentValueError(f"input must have one dense axis of {state.channels} channels, got shape {shape}")
        measures = state.measures
        out, next_mean, next_variance = self._normalise(values, widened(state, dtype_of(values)), measures)
        if measures and self.training:
            overwrite(state.mean, as_dtype(next_mean, dtype_of(state.mean)))
            overwrite(state.variance, as_dtype(next_variance, dtype_of(state.variance)))
        return _object.Unpacked(sites, out, from_kernel=True)

    def _normalise(self, values: Tensor, state: NormState, measures: bool) -> op.Normalised:
        parameters = (state.weight, state.bias, state.mean, state.variance)
        return op.batch_norm(values, *parameters, state.epsilon, state.momentum, measures)


@dataclass
class _Joint:
    mean: Tensor
    variance: Tensor
    epsilon: float
    divisor: Tensor  # The number of points on all ranks, or 1.


class _ThroughJointStatistics(paddle.autograd.PyLayer):
    """Passes the weight and bias on, to catch their gradients Σ g·x̂ and Σ g. Summed over the ranks, these give the
    part of x's gradient that flows through the statistics: −weight / σ · (Σ g + x̂ · Σ g·x̂) / count."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, joint: _Joint) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, weight)
        ctx.joint, ctx.frozen = joint, (weight.stop_gradient, bias.stop_gradient)
        return weight.clone(), bias.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        refuse_second_derivative("SyncBatchNorm")
        x, weight = ctx.saved_tensor()
        joint: _Joint = ctx.joint
        sums = exchange.all_gather(paddle.stack(grads).astype("float64")).sum(0)
        divisor = (joint.variance + joint.epsilon).sqrt() * joint.divisor
        slope, shift = (-sums * weight.astype("float64") / divisor).astype(weight.dtype)
        x_grad = op.batch_norm(x, slope, shift, joint.mean, joint.variance, joint.epsilon).out
        return x_grad, *(None if frozen else grad for frozen, grad in zip(ctx.frozen, grads))


class SyncBatchNorm(BatchNorm, StockSparseSyncBatchNorm):
    """A `BatchNorm` whose statistics cover every rank's points. Ranks may hold different numbers of them, or none.

    Tensors are NDHWC, whatever `data_format` says. In a single process it is a `BatchNorm`.

    Examples:
        >>> x = paddle_ext.sparse.sparse_coo_tensor([[0, 0], [0, 0], [0, 0], [0, 1]], [[1.0], [3.0]], [1, 1, 1, 2, 1])
        >>> paddle_ext.sparse.nn.SyncBatchNorm(1, epsilon=0.0)(x).values().tolist()
        [[-1.0], [1.0]]
    """

    @named("SyncBatchNorm")
    def __init__(
        self,
        num_features: int,
        momentum: float = 0.9,
        epsilon: float = 1e-05,
        weight_attr: Any = None,
        bias_attr: Any = None,
        data_format: str = "NCHW",
        name: str | None = None,
    ) -> None:
        super().__init__(num_features, momentum, epsilon, weight_attr, bias_attr, name=name)

    def _normalise(self, values: Tensor, state: NormState, measures: bool) -> op.Normalised:
        if not measures or exchange.world_size() == 1:
            return super()._normalise(values, state, measures)
        if not is_eager(values):
            raise ArgumentValueError(
                "SyncBatchNorm cannot train across ranks inside a full graph: call eval() before exporting"
            )
        channels = state.channels
        local = paddle.concat([paddle.full([1, channels], values.shape[0], "float64"), op.moments(values)])
        counts, means, variances = exchange.all_gather(local).unbind(1)
        count = counts[:, 0].sum()
        divisor = count.clip(min=1)
        mean = (counts * means).sum(0) / divisor
        variance = (counts * (variances + (means - mean).square())).sum(0) / divisor

        weight = paddle.ones([channels], state.mean.dtype) if state.weight is None else state.weight
        bias = paddle.zeros([channels], state.mean.dtype) if state.bias is None else state.bias
        if not values.stop_gradient:
            joint = _Joint(mean, variance, state.epsilon, divisor)
            weight, bias = _ThroughJointStatistics.apply(values, weight, bias, joint)
            refuse_second_backward("SyncBatchNorm", weight, joint)
        out = op.batch_norm(values, weight, bias, mean, variance, state.epsilon).out
        kept = paddle.where(count > 0, scalar(state.momentum, "float64"), scalar(1, "float64"))
        next_mean, next_variance = (
            (kept * old.astype("float64") + (1 - kept) * new).astype(old.dtype)
            for old, new in ((state.mean, mean), (state.variance, variance))
        )
        return op.Normalised(out, next_mean, next_variance)

    @classmethod
    def convert_sync_batchnorm(cls, layer: paddle.nn.Layer) -> paddle.nn.Layer:
        """Replaces each sparse BatchNorm in `layer`, keeping its parameters and mode. Dense ones go to Paddle's.

        Examples:
            >>> model = paddle.nn.Sequential(paddle_ext.sparse.nn.BatchNorm(4))
            >>> type(paddle_ext.sparse.nn.SyncBatchNorm.convert_sync_batchnorm(model)[0]).__name__
            'SyncBatchNorm'
        """
        if not isinstance(layer, paddle.nn.Layer):
            raise ArgumentTypeError(f"convert_sync_batchnorm: layer must be a Layer, got {type(layer).__name__}")
        if isinstance(layer, SyncBatchNorm):
            return layer
        if isinstance(layer, (StockSparseBatchNorm, StockSparseSyncBatchNorm)):
            state = norm_state(layer)
            converted = cls(state.channels, state.momentum, state.epsilon, weight_attr=False, bias_attr=False)
            share_norm_state(converted, layer)
            return converted
        # Paddle's dense SyncBatchNorm has no CPU kernel, so there a dense layer keeps working as it is.
        if is_dense_batch_norm(layer) and paddle.get_device() != "cpu":
            return paddle.nn.SyncBatchNorm.convert_sync_batchnorm(layer)
        for name, child in layer.named_children():
            layer.add_sublayer(name, cls.convert_sync_batchnorm(child))
        return layer
