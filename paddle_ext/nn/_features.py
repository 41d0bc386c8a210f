"""The arguments that both kinds of collection take: tables, the features that read them, and a batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from paddle import Tensor

from .. import _checks
from .._errors import ArgumentTypeError, ArgumentValueError
from .._ops.embedding_bag import MODES, Bags, Layout
from .._paddle.serving import rearranged
from .._paddle.stock import positions, size
from ._embedding_bag import MAX_ROWS, checked_bags, checked_padding


class Tables(list[Any]):
    """A layer's `weights`. The layer does not read this list, so a change to it would be lost."""

    def _refuse(self, *_: Any) -> Any:
        raise ArgumentTypeError("a collection's weights cannot be replaced: use weights[t].set_value(...)")

    __setitem__ = __delitem__ = _refuse


def checked_shapes(tables: Any, widest: int = 2**62) -> list[tuple[int, int]]:
    tables = _checks.plain(tables)
    if not isinstance(tables, Sequence) or not all(isinstance(t, Sequence) and len(t) == 2 for t in tables):
        raise ArgumentTypeError(f"tables must be a list of (rows, dim), got {tables!r:.80}")
    if not tables:
        raise ArgumentValueError(f"tables must not be empty, got {tables!r}")
    return [
        (
            _checks.integer(f"tables[{t}]'s rows", rows, 1, MAX_ROWS),
            _checks.integer(f"tables[{t}]'s dim", dim, 1, widest),
        )
        for t, (rows, dim) in enumerate(tables)
    ]


def one_each(name: str, given: Any, count: int, owner: str) -> list[tuple[str, Any]]:
    """One value for all, or a list of them. Each comes with the name that an error should give it."""
    if not isinstance(given, (list, tuple)):
        return [(name, given)] * count
    if len(given) != count:
        raise ArgumentValueError(f"{name} must have an item for each of the {count} {owner}s, got {given!r:.80}")
    return [(f"{name}[{place}]", item) for place, item in enumerate(given)]


def checked_layout(shapes: list[tuple[int, int]], features: Any, mode: Any, padding_idx: Any) -> Layout:
    listed = range(len(shapes)) if features is None else _checks.sequence("features", features)
    if not listed:
        raise ArgumentValueError(f"features must not be empty, got {features!r}")
    tables = tuple(_checks.integer(f"features[{f}]", table, 0, len(shapes) - 1) for f, table in enumerate(listed))
    modes = [_checks.choice(*item, MODES) for item in one_each("mode", _checks.plain(mode), len(tables), "feature")]
    paddings = one_each("padding_idx", _checks.plain(padding_idx), len(shapes), "table")
    return Layout(
        tables, tuple(modes), tuple(checked_padding(*item, rows) for item, (rows, _) in zip(paddings, shapes))
    )


def _by_feature(ids: Tensor, weights: Tensor | None, features: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """From `[batch, features]` or `[batch, features, bag]`, to ids, offsets and weights."""
    _checks.tensor("ids", ids, _checks.INDICES)
    sizes: list[int | str] = ["batch", features] if ids.ndim == 2 else ["batch", features, "bag"]
    _checks.shape("ids", ids, sizes, "the features, without offsets")
    if weights is not None:
        _checks.tensor("per_sample_weights", weights, _checks.ALL_FLOATS)
        _checks.shape("per_sample_weights", weights, ids.shape, "ids")

    def flat(by_sample: Tensor) -> Tensor:
        return rearranged(lambda each: each.transpose([1, 0, *range(2, ids.ndim)]).flatten(), by_sample)

    offsets = positions(features * size(ids) + 1)
    return flat(ids), offsets if ids.ndim == 2 else offsets * size(ids, 2), None if weights is None else flat(weights)


def checked_plan(shard: Any, tables: int) -> list[str] | None:
    """Each table's kind of sharding, or None."""
    if not isinstance(shard := _checks.plain(shard), (str, list, tuple)):
        return ["table"] * tables if _checks.flag("shard", shard) else None
    return [_checks.choice(*item, ("table", "rows")) for item in one_each("shard", shard, tables, "table")]


def checked_batch(layout: Layout, ids: Tensor, offsets: Tensor | None, weights: Tensor | None, dtype: str) -> Bags:
    if offsets is None:
        ids, offsets, weights = _by_feature(ids, weights, len(layout.tables))
    bags = checked_bags(ids, offsets, weights, dtype, {"features": layout, "include_last_offset": True}, "ids")
    assert bags.offsets is not None
    entries, features = bags.offsets.shape[0], len(layout.tables)
    if entries == 0 or (entries > 0 and (entries - 1) % features):
        raise ArgumentValueError(
            f"offsets must have {features} × batch + 1 entries, one run for each feature, got {entries}"
        )
    return bags


def describe(shapes: list[tuple[int, int]], layout: Layout) -> str:
    features = "" if layout.tables == tuple(range(len(shapes))) else f", features={list(layout.tables)}"
    return f"{shapes}{features}, mode={layout.modes[0] if len(set(layout.modes)) == 1 else list(layout.modes)}"
