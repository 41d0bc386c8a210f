"""What `patch()` changes inside Paddle. The guards act on our tables only."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import paddle

from .._errors import ArgumentValueError
from .._parallel import replication
from ..nn import _row_sparse, functional
from .version import PADDLE_VERSION

_Method = Callable[..., Any]


def _refuse(user: str, parameters: Iterable[Any]) -> None:
    for parameter in parameters:
        if _row_sparse.has_row_sparse_gradient(parameter):
            raise ArgumentValueError(
                f"{user} cannot take the row-sparse gradient of {parameter.name}, from sparse=True or a collection. "
                "Use sparse=False, or train the table with SGD, Momentum, Adagrad or Adam, and ClipGradByGlobalNorm."
            )


def _guard_optimizer(method: _Method) -> _Method:
    """Optimizers that have no row-sparse kernel read such a gradient as a dense one, and may crash."""
    optim = paddle.optimizer
    able = (optim.SGD, optim.Momentum, optim.Adagrad, optim.RMSProp, optim.Adam, optim.Lamb)

    @functools.wraps(method)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        merged = getattr(self, "_use_multi_tensor", False)
        if merged or not isinstance(self, able):
            user = type(self).__name__ + (" with use_multi_tensor" if merged else "")
            for entry in self._parameter_list or ():
                _refuse(user, entry["params"] if isinstance(entry, dict) else [entry])
        return method(self, *args, **kwargs)

    return guarded


def _guard_clip_function(clip: _Method) -> _Method:
    @functools.wraps(clip)
    def guarded(parameters: Any, *args: Any, **kwargs: Any) -> Any:
        listed = [parameters] if isinstance(parameters, paddle.Tensor) else list(parameters)
        _refuse(clip.__name__, listed)
        return clip(listed, *args, **kwargs)

    return guarded


def _guard_clip_by_value(clip: _Method) -> _Method:
    @functools.wraps(clip)
    def guarded(self: Any, params_grads: Any) -> Any:
        _refuse("ClipGradByValue", (weight for weight, _ in params_grads if getattr(weight, "need_clip", True)))
        return clip(self, params_grads)

    return guarded


class _NoReducer:
    """DataParallel insists on a parameter to reduce, and a model may have only tables."""

    def prepare_for_backward(self, outputs: Any) -> None:
        pass


def _guard_data_parallel(init_reducer: _Method) -> _Method:
    """`init_reducer` runs after the first broadcast, which `no_sync` would have skipped if set earlier."""

    @functools.wraps(init_reducer)
    def guarded(self: Any) -> None:
        ours = [layer for layer in self.sublayers() if hasattr(layer, "_self_synchronised_tables")]
        tables = [table for layer in ours for table in layer._self_synchronised_tables()]
        replication.replicate(self.parameters(), tables, self.group)
        if ours and all(getattr(weight, "no_sync", False) or not weight.trainable for weight in self.parameters()):
            self._reducer = _NoReducer()
        else:
            init_reducer(self)

    return guarded


_GUARDS = [
    (paddle.optimizer.Optimizer, "_apply_optimize", _guard_optimizer),
    (paddle.optimizer.LBFGS, "_gather_flat_grad", _guard_optimizer),
    (paddle.nn.utils, "clip_grad_norm_", _guard_clip_function),
    (paddle.nn.utils, "clip_grad_value_", _guard_clip_function),
    (paddle.nn.ClipGradByValue, "_dygraph_clip", _guard_clip_by_value),
    (paddle.DataParallel, "init_reducer", _guard_data_parallel),
]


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


def replacements() -> Iterator[tuple[Any, str, Any]]:
    """An owner, the name of its attribute, and what to put there. Paddle must be unpatched."""
    if "log_target" not in inspect.signature(paddle.nn.KLDivLoss.__init__).parameters:
        yield from _loss_with_log_target()
    for owner, name, guard in _GUARDS:
        yield owner, name, guard(getattr(owner, name))
    if PADDLE_VERSION >= (3, 1):
        from paddle.jit.sot.utils import paddle_api_config as tracing

        # Default to_static fails on these methods of a sparse tensor, unless it runs them eagerly.
        eager = tracing.break_graph_tensor_method | {"values", "indices", "to_dense", "nnz"}
        yield tracing, "break_graph_tensor_method", eager
