"""A sharded table's gradient is on one rank. Clipping must see them all, or the ranks' replicas drift apart."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor

from .._errors import ArgumentValueError
from .._paddle.tensors import wide_dtype
from .._parallel import exchange
from . import replication

# Set on each sharded table that gets a gradient: whether every rank holds a table of its layer.
_SHARDED = "_paddle_ext_sharded"
_Pairs = list[tuple[Tensor, Any]]
_in_use = False


def register(tables: Sequence[Tensor], on_every_rank: bool) -> None:
    """Every rank calls it, even with no tables."""
    global _in_use
    _in_use = True
    for table in tables:
        setattr(table, _SHARDED, on_every_rank)


def _is_sharded(parameter: Tensor) -> bool:
    return hasattr(parameter, _SHARDED)


def marker() -> Tensor:
    """A frozen parameter that makes `must_join` true, for a rank whose tables have no gradient."""
    frozen = paddle.create_parameter([1], "float32", default_initializer=paddle.nn.initializer.Constant())
    frozen.stop_gradient = True
    setattr(frozen, _SHARDED, True)
    return frozen


def must_join(parameters: Sequence[Tensor], is_whole_list: bool = False) -> bool:
    """Whether every rank is now clipping or unscaling. A replicated parameter shows it, since every rank steps one."""
    if not _in_use:
        return False
    sharded = [getattr(parameter, _SHARDED) for parameter in parameters if _is_sharded(parameter)]
    if not is_whole_list:
        return bool(sharded)
    if any(map(replication.is_replicated, parameters)):
        return True
    if not all(sharded):
        raise ArgumentValueError(
            "shard=True left a rank without a table, so it cannot join in clipping or unscaling them: "
            "give their optimizer the parameters of the whole DataParallel model"
        )
    return bool(sharded)


def _joint_norm(gradients: Sequence[Tensor], order: float) -> Tensor:
    """Of all ranks' gradients, with the same bits on each."""
    own = [paddle.linalg.norm(gradient.astype(wide_dtype(gradient)).flatten(), order) for gradient in gradients]
    norms = paddle.stack([paddle.zeros([], "float64"), *(norm.astype("float64") for norm in own)])
    by_rank = exchange.all_gather(paddle.linalg.norm(norms, order).reshape([1])).flatten()
    return paddle.linalg.norm(by_rank, order).reshape([1]).astype("float32")


def _factor(before: Tensor, after: Tensor) -> float:
    return float(after.item() / before.item()) if before.item() else 1.0


def clip_by_global_norm(pairs: _Pairs, clip: Callable[[_Pairs], _Pairs]) -> _Pairs:
    """Clips the other gradients beside one that stands for all sharded ones, and scales those as it was scaled."""
    sharded = {id(p): (p, g) for p, g in pairs if _is_sharded(p) and g is not None and getattr(p, "need_clip", True)}
    norm = _joint_norm([gradient for _, gradient in sharded.values()], 2)
    *clipped, (_, after) = clip([*((p, g) for p, g in pairs if id(p) not in sharded), (marker(), norm.clone())])
    by_id = {id(p): g for p, g in clipped} | {key: g * _factor(norm, after) for key, (_, g) in sharded.items()}
    return [(p, by_id[id(p)]) for p, _ in pairs if id(p) in by_id]


def clip_grad_norm(parameters: list[Tensor], order: float, clip: Callable[[list[Tensor]], Tensor]) -> Tensor:
    """The same for the function, which scales gradients in place."""
    if order == 0:
        raise ArgumentValueError("clip_grad_norm_: with shard=True, norm_type must be 1, 2 or inf, got 0")
    sharded = [parameter.grad for parameter in parameters if _is_sharded(parameter) and parameter.grad is not None]
    others = [parameter for parameter in parameters if not _is_sharded(parameter)]
    norm = _joint_norm(sharded, order).astype(others[0].dtype if others else "float32")
    stand_in = paddle.zeros_like(norm)
    stand_in.stop_gradient, stand_in.grad = False, norm
    total = clip([*others, stand_in])
    for gradient in sharded:
        gradient.scale_(_factor(norm, stand_in.grad))
    return total
