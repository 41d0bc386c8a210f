"""What tables need of Paddle. It is wrapped once, when the first one appears, and `unpatch()` leaves it."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor

from .._paddle.replacing import find, inner_cell, wrap, wrapped
from .._parallel import exchange
from .._tables import gradients
from .._tables.parameter import adopt
from .._tables.state import lock, state_of
from . import clipping, optimizers, passes, replication, scaling

# By name within `paddle`. Each takes the original, and then its arguments.
_WRAPPERS: dict[str, Callable[..., Any]] = {
    "base.core.eager.run_backward": passes.backward,
    "base.core.eager.run_partial_grad": passes.grad,
    "base.core.eager.get_all_grads": optimizers.all_gradients,
    "optimizer.Optimizer.__new__": optimizers.new,
    "optimizer.Optimizer.step": optimizers.step,
    "optimizer.Adam.step": optimizers.step,
    "optimizer.AdamW.step": optimizers.step,
    "optimizer.Optimizer.minimize": optimizers.minimize,
    "optimizer.Optimizer._apply_optimize": optimizers.apply_optimize,
    "optimizer.Optimizer.set_state_dict": optimizers.set_state_dict,
    "nn.clip.ClipGradBase.__call__": clipping.call,
    "amp.AmpScaler.scale": scaling.scale,
    "amp.AmpScaler._unscale": scaling.unscale,
    "amp.AmpScaler.minimize": scaling.step,
    "amp.GradScaler.step": scaling.step,
    "DataParallel.__init__": replication.init,
    "DataParallel.init_reducer": replication.init_reducer,
}
_CLIP_GRAD_NORM = "nn.utils.clip_grad_norm_"


@functools.cache
def _install() -> str | None:
    # Programs import this function by name, so it is changed from within.
    cell = inner_cell(_CLIP_GRAD_NORM)
    if missing := [path for path in _WRAPPERS if find(path)[0] is None] + [_CLIP_GRAD_NORM] * (cell is None):
        return missing[0]
    cell.cell_contents = wrapped(cell.cell_contents, clipping.clip_grad_norm)
    for path, wrapper in _WRAPPERS.items():
        wrap(path, wrapper)
    for value in gc.get_objects():  # The wrappers did not see these being made.
        if issubclass(type(value), paddle.optimizer.Optimizer):
            optimizers.alive.add(value)
        elif issubclass(type(value), paddle.DataParallel) and hasattr(value, "_reducer"):
            replication.mark_replicated(value)
    return None


def install() -> str | None:
    """Wraps all or nothing. Returns a name that this Paddle lacks, if any."""
    with lock:
        return _install()


def watch_data_parallel() -> None:
    """For a dense table with `max_norm`, which must know if it is replicated."""
    if exchange.world_size() > 1:
        install()


def can_take_rows(tables: Sequence[Tensor]) -> bool:
    """Rows cannot flow on through another op or through DataParallel's reducer, and only a parameter can keep them."""
    missing = install()  # Even under `no_grad`, in case this is the first run of a block that will be recomputed.
    trained = [table for table in tables if not table.stop_gradient] if paddle.is_grad_enabled() else []
    if missing:
        gradients.warn_of_dense(f"a Paddle without paddle.{missing}", trained)
    if missing or not trained or not all(map(adopt, trained)):
        return False
    return all(state.replicas or not state.under_data_parallel for state in map(state_of, trained))
