"""What `patch()` changes inside Paddle. The wrappers change no result but those of our tables and layers."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from typing import Any

import paddle

from .._parallel import replication
from ..nn import functional
from ..sparse.nn import BatchNorm, SyncBatchNorm
from . import optimizers


class _NoReducer:
    """DataParallel insists on a parameter to reduce, and a model may have only tables."""

    def prepare_for_backward(self, outputs: Any) -> None:
        pass


def _init_reducer(stock: Callable[..., None], self: Any) -> None:
    """It runs after the first broadcast, which `no_sync` would have skipped if set earlier."""
    ours = [layer for layer in self.sublayers() if hasattr(layer, "_self_synchronised_tables")]
    replication.replicate(self, [table for layer in ours for table in layer._self_synchronised_tables()], self.group)
    if ours and all(getattr(weight, "no_sync", False) or not weight.trainable for weight in self.parameters()):
        self._reducer = _NoReducer()
    else:
        stock(self)


def _convert_sync_batchnorm(stock: Callable[..., Any], cls: type, layer: Any) -> Any:
    """Paddle's calls itself for each sublayer, and would make a dense layer of ours."""
    return SyncBatchNorm.convert_sync_batchnorm(layer) if isinstance(layer, BatchNorm) else stock(cls, layer)


def _own_kwargs(stock: Callable[..., Any], block: Any) -> dict[str, Any]:
    """Paddle's point into the block, and `to_static` keeps them after it is freed. pybind11 then hands one out in
    place of any new value at that address, which now and then crashes a later `to_static` call."""
    return {name: paddle.pir.Value(value) for name, value in stock(block).items()}


# By name within `paddle`. Each takes the original, and then its arguments.
_WRAPPERS: dict[str, Callable[..., Any]] = {
    "optimizer.Optimizer._apply_optimize": optimizers.apply_optimize,
    **{f"optimizer.{name}._append_optimize_op": optimizers.step_table for name in optimizers.TAKE_ROWS},
    "optimizer.Adam.step": optimizers.adam_step,
    "nn.ClipGradByNorm._dygraph_clip": optimizers.clip_by_norm,
    "nn.ClipGradByGlobalNorm._dygraph_clip": optimizers.clip_by_norm,
    "nn.utils.clip_grad_norm_": optimizers.clip_grad_norm,
    "amp.AmpScaler.scale": optimizers.scale_loss,
    "amp.AmpScaler._unscale": optimizers.unscale,
    "DataParallel.init_reducer": _init_reducer,
    "nn.SyncBatchNorm.convert_sync_batchnorm": _convert_sync_batchnorm,
    "pir.Block.kwargs": _own_kwargs,
}


def _wrapped(original: Any, wrapper: Callable[..., Any]) -> Any:
    if isinstance(original, classmethod):
        return classmethod(_wrapped(original.__func__, wrapper))

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return paddle.jit.not_to_static(call)


def _loss_with_log_target() -> Iterator[tuple[Any, str, Any]]:
    """For Paddle 2.6. The class is changed in place, since programs may have imported it already."""
    stock_init = paddle.nn.KLDivLoss.__init__

    def init(self: Any, reduction: str = "mean", log_target: bool = False) -> None:
        stock_init(self, reduction)
        self.log_target = log_target

    def forward(self: Any, input: paddle.Tensor, label: paddle.Tensor) -> paddle.Tensor:
        return functional.kl_div(input, label, self.reduction, getattr(self, "log_target", False))

    yield paddle.nn.KLDivLoss, "__init__", init
    yield paddle.nn.KLDivLoss, "forward", forward


def _find(path: str) -> tuple[Any, str]:
    """The owner of a name within `paddle`, or None if this Paddle lacks it, and so has no use for our change to it."""
    owner, _, name = path.rpartition(".")
    try:
        operator.attrgetter(path)(paddle)
    except AttributeError:
        return None, name
    return operator.attrgetter(owner)(paddle), name


def replacements() -> Iterator[tuple[Any, str, Any]]:
    """An owner, the name of its attribute, and what to put there. Paddle must be unpatched."""
    if "log_target" not in inspect.signature(paddle.nn.KLDivLoss.__init__).parameters:
        yield from _loss_with_log_target()
    for path, wrapper in _WRAPPERS.items():
        owner, name = _find(path)
        if owner is not None:
            yield owner, name, _wrapped(inspect.getattr_static(owner, name), wrapper)
    # Default to_static fails on these methods of a sparse tensor, unless it runs them eagerly.
    tracing, name = _find("jit.sot.utils.paddle_api_config.break_graph_tensor_method")
    if tracing is not None:
        yield tracing, name, getattr(tracing, name) | {"values", "indices", "to_dense", "nnz"}
