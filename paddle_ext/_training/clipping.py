"""Clipping by norm. A table's rows each appear once, so their values have the gradient's norm.

A sharded table's gradient is on one rank, or spread over all. Clipping must see all of it, or the replicas drift apart.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor

from .._errors import ArgumentValueError
from .._paddle.autograd import leaf_with
from .._paddle.stock import widen
from .._paddle.tensors import as_dtype, dtype_of, replace_contents, wide_dtype
from .._parallel import exchange
from .._tables import gradients, view
from .._tables.parameter import Table
from . import replication

# Set on each sharded table that gets a gradient: whether every rank holds a table of its layer.
_SHARDED = "_paddle_ext_sharded"
_SPLIT = "_paddle_ext_split"  # Set on each table whose rows are spread over the ranks.
_Pairs = list[tuple[Tensor, Any]]
_Stock = Callable[..., Any]
BY_NORM = (paddle.nn.ClipGradByNorm, paddle.nn.ClipGradByGlobalNorm)
_in_use = False


def may_join() -> bool:
    return _in_use


def register_sharded(tables: Sequence[Tensor], split: Sequence[bool], on_every_rank: bool) -> None:
    """Every rank calls it, even with no tables."""
    global _in_use
    _in_use = True
    for table, is_spread in zip(tables, split):
        setattr(table, _SHARDED, on_every_rank)
        setattr(table, _SPLIT, is_spread)


def is_split(parameter: Tensor) -> bool:
    return getattr(parameter, _SPLIT, False)


def _is_sharded(parameter: Tensor) -> bool:
    return hasattr(parameter, _SHARDED)


def _marker() -> Tensor:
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
            "sharding left a rank without a table, so it cannot join in clipping or unscaling them: "
            "give their optimizer the parameters of the whole DataParallel model"
        )
    return bool(sharded)


def _norm(value: Tensor, order: float) -> Tensor:
    if 0 in value.shape:
        return paddle.zeros([], "float64")
    return paddle.linalg.norm(value.astype(wide_dtype(value)).flatten(), order).astype("float64")


def _joint_norm(own: Sequence[Tensor], order: float) -> Tensor:
    """Of all ranks' gradients, with the same bits on each."""
    norms = paddle.stack([paddle.zeros([], "float64"), *(_norm(gradient, order) for gradient in own)])
    by_rank = exchange.all_gather(paddle.linalg.norm(norms, order).reshape([1])).flatten()
    return paddle.linalg.norm(by_rank, order).reshape([1]).astype("float32")


def whole_norms(shards: Sequence[Tensor]) -> list[float]:
    """The 2-norm of each tensor of which every rank has some rows."""
    return list(
        exchange.all_gather(paddle.stack([_norm(shard, 2) for shard in shards])).square().sum(0).sqrt().tolist()
    )


def _scaled(gradient: Tensor, factor: float) -> Tensor:
    return gradient if 0 in gradient.shape else as_dtype(widen(gradient) * factor, dtype_of(gradient))


def _clip_each(pairs: _Pairs, limit: float, clip: Callable[[_Pairs], _Pairs]) -> _Pairs:
    """ClipGradByNorm, by the norm of a split table's whole gradient. Every rank has a gradient for the same ones."""
    split = {id(p): g for p, g in pairs if is_split(p) and g is not None and getattr(p, "need_clip", True)}
    by_id = {id(p): g for p, g in clip([(p, g) for p, g in pairs if id(p) not in split])}
    for (key, gradient), norm in zip(split.items(), whole_norms([*split.values()]) if split else ()):
        by_id[key] = _scaled(gradient, limit / max(norm, limit))
    return [(p, by_id[id(p)]) for p, _ in pairs if id(p) in by_id]


def _factor(before: Tensor, after: Tensor) -> float:
    return float(after.item() / before.item()) if before.item() else 1.0


def _joint_clip(pairs: _Pairs, clip: Callable[[_Pairs], _Pairs]) -> _Pairs:
    """Clips the other gradients beside one that stands for all sharded ones, and scales those as it was scaled."""
    sharded = {id(p): (p, g) for p, g in pairs if _is_sharded(p) and g is not None and getattr(p, "need_clip", True)}
    norm = _joint_norm([gradient for _, gradient in sharded.values()], 2)
    *clipped, (_, after) = clip([*((p, g) for p, g in pairs if id(p) not in sharded), (_marker(), norm.clone())])
    by_id = {id(p): g for p, g in clipped} | {key: _scaled(g, _factor(norm, after)) for key, (_, g) in sharded.items()}
    return [(p, by_id[id(p)]) for p, _ in pairs if id(p) in by_id]


def _joint_clip_in_place(
    parameters: list[Tensor], are_sharded: list[bool], order: float, clip: Callable[[list[Tensor]], Tensor]
) -> Tensor:
    """The same for the function, which scales gradients in place."""
    if order == 0:
        raise ArgumentValueError("clip_grad_norm_: with sharded tables, norm_type must be 1, 2 or inf, got 0")
    sharded = [
        p.grad
        for p, is_sharded in zip(parameters, are_sharded)
        if is_sharded and p.grad is not None and 0 not in p.grad.shape
    ]
    others = [p for p, is_sharded in zip(parameters, are_sharded) if not is_sharded]
    norm = _joint_norm(sharded, order).astype(others[0].dtype if others else "float32")
    stand_in = leaf_with(norm.clone())
    total = clip([*others, stand_in])
    for gradient in sharded:
        gradient.scale_(_factor(norm, stand_in.grad))
    return total


def call(stock: _Stock, self: Any, params_grads: _Pairs) -> _Pairs:
    """The caller of a clip may be a user's optimizer, which would take the rows' values for a dense gradient."""
    pairs = [(p, view.dense_form(g, f"a call of {type(self).__name__}", writes=True)) for p, g in params_grads]
    if isinstance(self, paddle.nn.ClipGradByGlobalNorm) and must_join([p for p, _ in pairs]):
        return _joint_clip(pairs, lambda local: stock(self, local))
    if isinstance(self, paddle.nn.ClipGradByNorm) and _in_use:
        return _clip_each(pairs, self.clip_norm, lambda local: stock(self, local))
    return stock(self, pairs)


def in_step(clip: Any, pairs: _Pairs, parameters: list[Tensor]) -> _Pairs:
    """`parameters` are all of the optimizer's."""
    joins = isinstance(clip, paddle.nn.ClipGradByGlobalNorm) and must_join(parameters, True)
    return clip([*pairs, (_marker(), None)] if joins else pairs)


def clip_grad_norm(
    stock: _Stock, parameters: Any, max_norm: float, norm_type: float = 2.0, *args: Any, **kwargs: Any
) -> Any:
    def clip(local: list[Tensor]) -> Any:
        return stock(local, max_norm, norm_type, *args, **kwargs)

    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    touched = {id(p): rows for p in listed if isinstance(p, Table) and (rows := gradients.rows_of(p))}
    leaves = [leaf_with(touched[id(p)].values) if id(p) in touched else p for p in listed]
    if must_join(listed, True):
        total = _joint_clip_in_place(leaves, list(map(_is_sharded, listed)), norm_type, clip)
    else:
        total = clip(leaves)
    for parameter, leaf in zip(listed, leaves):
        if leaf is not parameter and 0 not in leaf.shape:  # Older Paddles assign a new gradient.
            replace_contents(touched[id(parameter)].values, leaf.grad)
    return total
