"""The calls of embedding_bag's kernels."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ..._paddle.tensors import alias, as_dtype, copy_of, dtype_of, is_eager, moved_to, stretch, wide_dtype
from ..._paddle.tracing import in_to_static_mode
from .. import kernels
from ..kernels import real
from .bags import MODES, Bags, FusedStep, Layout, RowGradient, Use

_NO_PADDING = -(2**63)


def _call(op: str, table: Tensor, bags: Bags, **attributes: Any) -> list[Tensor]:
    """Adds the inputs and attributes that the ops on one table share."""
    return kernels.call(
        op,
        table,
        kernels.optional(bags.weights, table),
        bags.ids,
        bags.offsets,
        mode=bags.mode,
        padding_idx=_NO_PADDING if bags.padding_idx is None else bags.padding_idx,
        include_last_offset=bags.include_last_offset,
        scale_grad_by_freq=bags.scale_grad_by_freq,
        **attributes,
    )


@functools.lru_cache(maxsize=256)
def _listed(layout: Layout) -> dict[str, list[int]]:
    paddings = [_NO_PADDING if padding is None else padding for padding in layout.paddings]
    return {"features": list(layout.tables), "modes": list(map(MODES.index, layout.modes)), "paddings": paddings}


def _call_collection(op: str, bags: Bags, *inputs: Tensor | Sequence[Tensor] | None, **attributes: Any) -> list[Tensor]:
    flags = {"include_last_offset": bags.include_last_offset, "scale_grad_by_freq": bags.scale_grad_by_freq}
    return kernels.call(op, *inputs, **_listed(bags.layout()), **flags, **attributes)


def _look_up(op: str, table: Tensor, bags: Bags, needs_grad: int) -> list[Tensor]:
    """The output and the winners."""
    norms = {"max_norm": real(bags.max_norm), "norm_type": real(bags.norm_type)}
    return _call(op, table, bags, needs_grad=needs_grad, **norms)


def _look_up_collection(tables: list[Tensor], bags: Bags, needs_grad: int, frozen: list[int]) -> list[Tensor]:
    inputs = tables if bags.weights is None else [*tables, bags.weights], bags.ids, bags.offsets
    return _call_collection("embedding_bag_collection", bags, *inputs, needs_grad=needs_grad, frozen=frozen)


def embedding_bag(table: Tensor, bags: Bags) -> Tensor:
    if bags.max_norm < math.inf and is_eager(table):
        table = alias(table)  # Or autograd would refuse it after a second lookup like this.
    # A frozen table's gradient would cost as much as the table. to_static traces again if it is unfrozen.
    trained = None if table.stop_gradient and in_to_static_mode() else table
    op = "embedding_bag_trusted" if bags.trusted else "embedding_bag"
    out, winners = _look_up(op, table, bags, kernels.needs_grad(trained, bags.weights))
    winners.stop_gradient = True
    return out


_PLAIN_OPTIONS = {"padding_idx": _NO_PADDING, "scale_grad_by_freq": False, "needs_grad": 0}
_PLAIN = {
    (mode, last): dict(_PLAIN_OPTIONS, mode=mode, include_last_offset=last, max_norm=real(math.inf), norm_type=real(2))
    for mode in MODES
    for last in (False, True)
}


def try_plain_lookup(inputs: tuple[Any, ...], mode: str, padding: Any, include_last_offset: bool) -> Tensor | None:
    """A short cut, for a table, weights, ids and offsets that have not been checked."""
    attributes = _PLAIN.get((mode, include_last_offset))
    if attributes and padding is not None:
        is_row = type(padding) is int and is_eager(inputs[0]) and 0 <= padding < (inputs[0].shape or [0])[0]
        attributes = dict(attributes, padding_idx=padding) if is_row else None
    outputs = attributes and kernels.try_unchecked("embedding_bag", inputs, attributes)
    return outputs[0] if outputs else None


def collection(tables: list[Tensor], bags: Bags) -> Tensor:
    may_thaw = not (paddle.in_dynamic_mode() or in_to_static_mode())
    frozen = [int(table.stop_gradient and not may_thaw) for table in tables]
    trained = tables[frozen.index(0)] if 0 in frozen else None
    out, winners = _look_up_collection(tables, bags, kernels.needs_grad(trained, bags.weights), frozen)
    winners.stop_gradient = True
    return out


def quantized_embedding_bag(table: Tensor, bags: Bags, bits: int, dim: int) -> Tensor:
    needs_grad = kernels.needs_grad(None, bags.weights)
    return _call("quantized_embedding_bag", table, bags, needs_grad=needs_grad, bits=bits, dim=dim)[0]


def quantized_collection(tables: list[Tensor], bags: Bags, bits: int, dims: list[int]) -> Tensor:
    inputs = tables, bags.weights, bags.ids, bags.offsets
    attributes = {"needs_grad": kernels.needs_grad(None, bags.weights), "bits": bits, "dims": dims}
    (out,) = _call_collection("quantized_embedding_bag_collection", bags, *inputs, **attributes)
    if bags.weights is None:
        out.stop_gradient = True
    return out


@dataclass
class _TableLookup:
    tables: list[Tensor]
    bags: Bags
    winners: Tensor

    def _call(self, op: str, out_grad: Tensor, *states: list[Tensor], **attributes: Any) -> list[Tensor]:
        inputs = self.tables, self.bags.weights, self.bags.ids, self.bags.offsets, self.winners, out_grad
        return _call_collection(op, self.bags, *inputs, *states, **attributes)

    def with_own_inputs(self) -> _TableLookup:
        inputs = {name: getattr(self.bags, name) for name in ("ids", "offsets", "weights")}
        copies = {name: copy_of(value.detach()) for name, value in inputs.items() if value is not None}
        return _TableLookup(self.tables, self.bags._replace(**copies), self.winners)

    def weights_gradient(self, out_grad: Tensor) -> Tensor:
        needs_grad = kernels.bits(False, True)
        return self._call("embedding_bag_touched_rows", out_grad, needs_grad=needs_grad, scale=real(1))[0]

    def row_gradients(self, out_grad: Tensor, scale: float) -> list[RowGradient | None]:
        _, rows, values, counts = self._call(
            "embedding_bag_touched_rows", out_grad, needs_grad=kernels.bits(True), scale=real(scale)
        )
        gradients: list[RowGradient | None] = []
        first_row = first_value = 0
        for table, count in zip(self.tables, counts.tolist()):
            size = count * table.shape[1]
            if size:
                own = stretch(values, first_value, [count, table.shape[1]])
                gradients.append(RowGradient(stretch(rows, first_row, [count]), own))
            else:
                gradients.append(None)
            first_row += count
            first_value += size
        return gradients

    def update(self, out_grad: Tensor, scale: float, step: FusedStep) -> None:
        states, rule = _states_and_rule(self.tables, step)
        self._call("embedding_bag_step", out_grad, states, needs_grad=0, scale=real(scale), **rule)


def _states_and_rule(tables: list[Tensor], step: FusedStep) -> tuple[list[Tensor], dict[str, Any]]:
    return [state for own in step.tables for state in (own.steps, *own.states)], {
        "optimizer": step.optimizer,
        "weight_decay": real(step.weight_decay),
        "first_beta": real(step.betas[0]),
        "second_beta": real(step.betas[1]),
        "learning_rates": [real(own.learning_rate) for own in step.tables],
        "l1": [real(own.l1) for own in step.tables],
        "l2": [real(own.l2) for own in step.tables],
        "numbers": [own.number for own in step.tables],
        "frozen": [int(table.stop_gradient) for table in tables],
    }


def update_rows(tables: list[Tensor], gradients: list[RowGradient], step: FusedStep) -> None:
    """On the CPU."""
    states, rule = _states_and_rule(tables, step)
    kernels.call("embedding_bag_step_rows", tables, *map(list, zip(*gradients)), states, **rule)


def _joined(lookups: list[_TableLookup], uses: list[Use]) -> Use:
    all_bags = [lookup.bags for lookup in lookups]
    grads = [use.out_grad.reshape([-1, use.out_grad.shape[-1]]) for use in uses]
    counts, sizes = [grad.shape[0] for grad in grads], [math.prod(bags.ids.shape) for bags in all_bags]
    starts = paddle.concat(
        [
            paddle.arange(count) * bags.ids.shape[-1]
            if bags.offsets is None
            else as_dtype(bags.offsets, "int64")[:count]
            for bags, count in zip(all_bags, counts)
        ]
    )
    starts += paddle.to_tensor(np.repeat(np.cumsum([0, *sizes[:-1]]), counts))
    ids = paddle.concat([as_dtype(bags.ids, "int64").flatten() for bags in all_bags])
    weights = [bags.weights.flatten() for bags in all_bags if bags.weights is not None]
    joined = all_bags[0]._replace(
        ids=ids, offsets=starts, weights=paddle.concat(weights) if weights else None, include_last_offset=False
    )
    return Use(_TableLookup(lookups[0].tables, joined, lookups[0].winners), paddle.concat(grads), uses[0].scale)


def join_uses(uses: list[Use]) -> list[Use]:
    alike: dict[object, list[Any]] = {}
    for place, use in enumerate(uses):
        key: object = place
        # Bad offsets whose error was deferred could pass for good ones once they are joined.
        unchecked = kernels.deferring and not use.lookup.tables[0].place.is_cpu_place()
        if isinstance(use.lookup, _TableLookup) and len(use.lookup.tables) == 1 and not unchecked:
            bags, layout = use.lookup.bags, use.lookup.bags.layout()
            # Winners and frequencies belong to one call.
            joins = len(layout.modes) == 1 and layout.modes[0] not in ("max", "min") and not bags.scale_grad_by_freq
            if joins and 0 not in (*bags.ids.shape, *use.out_grad.shape):
                key = id(use.lookup.tables[0]), layout, bags.weights is None, use.scale
        alike.setdefault(key, []).append(use)
    return [group[0] if len(group) == 1 else _joined([use.lookup for use in group], group) for group in alike.values()]


def single_rows(table: Tensor, rows: Tensor) -> _TableLookup:
    return _TableLookup([table], Bags(rows.unsqueeze(1)), winners=paddle.empty([1], "int32"))


def look_up_tables(tables: list[Tensor], bags: Bags, for_training: bool) -> tuple[Tensor, _TableLookup]:
    if bags.max_norm < math.inf:
        out, winners = _look_up("embedding_bag", tables[0], bags, kernels.bits(for_training))
    else:
        out, winners = _look_up_collection(tables, bags, kernels.bits(for_training), [0] * len(tables))
    return out, _TableLookup(tables, bags, winners)


def can_descend(table: Tensor) -> bool:
    is_wide = dtype_of(table) == wide_dtype(table)
    return is_wide and table.place.is_cpu_place() and table.is_contiguous() and kernels.can_run("embedding_bag", table)


def descend(table: Tensor, gradient: RowGradient, learning_rate: float) -> None:
    """A step of SGD, in place. It has no twin and no CUDA kernel, since Paddle's own serves there."""
    rows = moved_to(gradient.rows, "cpu")
    kernels.call("embedding_bag_descend", table, rows, gradient.values, learning_rate=real(learning_rate))
