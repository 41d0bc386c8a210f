"""The calls of embedding_bag's kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor

from ... import _paddle
from .. import kernels
from ..kernels import real
from .bags import Bags, FusedStep, RowGradient

_NO_PADDING = -(2**63)


def _call(
    op: str, table: Tensor | list[Tensor], bags: Bags, *inputs: Tensor | Sequence[Tensor], **attributes: Any
) -> list[Tensor]:
    """Adds the inputs and attributes that all of the ops share."""
    weights = bags.weights if isinstance(table, list) else kernels.optional(bags.weights, table)
    return kernels.call(
        op,
        table,
        weights,
        bags.ids,
        bags.offsets,
        *inputs,
        mode=bags.mode,
        padding_idx=_NO_PADDING if bags.padding_idx is None else bags.padding_idx,
        include_last_offset=bags.include_last_offset,
        scale_grad_by_freq=bags.scale_grad_by_freq,
        **attributes,
    )


def _look_up(op: str, table: Tensor | list[Tensor], bags: Bags, needs_grad: int) -> tuple[Tensor, Tensor]:
    out, winners = _call(
        op, table, bags, needs_grad=needs_grad, max_norm=real(bags.max_norm), norm_type=real(bags.norm_type)
    )
    winners.stop_gradient = True
    return out, winners


def embedding_bag(table: Tensor, bags: Bags) -> Tensor:
    if bags.max_norm < math.inf and _paddle.is_eager(table):
        table = _paddle.alias(table)  # Or autograd would refuse it after a second lookup like this.
    # A frozen table's gradient would cost as much as the table. to_static traces again if it is unfrozen.
    trained = None if table.stop_gradient and _paddle.in_to_static_mode() else table
    return _look_up("embedding_bag", table, bags, kernels.needs_grad(trained, bags.weights))[0]


def quantized_embedding_bag(table: Tensor, bags: Bags, bits: int, dim: int) -> Tensor:
    needs_grad = kernels.needs_grad(None, bags.weights)
    return _call("quantized_embedding_bag", table, bags, needs_grad=needs_grad, bits=bits, dim=dim)[0]


@dataclass
class _TableLookup:
    tables: list[Tensor]
    bags: Bags
    winners: Tensor

    def _call(self, op: str, out_grad: Tensor, *states: list[Tensor], **attributes: Any) -> list[Tensor]:
        return _call(op, self.tables, self.bags, self.winners, out_grad, *states, **attributes)

    def weights_gradient(self, out_grad: Tensor) -> Tensor:
        return self._call("embedding_bag_rows", out_grad, needs_grad=kernels.bits(False, True), scale=real(1))[0]

    def row_gradients(self, out_grad: Tensor, scale: float) -> list[RowGradient | None]:
        _, rows, values, counts = self._call(
            "embedding_bag_rows", out_grad, needs_grad=kernels.bits(True), scale=real(scale)
        )
        gradients: list[RowGradient | None] = []
        first_row = first_value = 0
        for table, count in zip(self.tables, counts.tolist()):
            size = count * table.shape[1]
            if size:
                own = values[first_value : first_value + size].reshape([count, table.shape[1]])
                gradients.append(RowGradient(rows[first_row : first_row + count], own))
            else:
                gradients.append(None)
            first_row += count
            first_value += size
        return gradients

    def update(self, out_grad: Tensor, scale: float, step: FusedStep) -> None:
        self._call(
            "embedding_bag_step",
            out_grad,
            [own.steps if own.accumulator is None else own.accumulator for own in step.tables],  # A list has no gaps.
            [own.steps for own in step.tables],
            needs_grad=0,
            scale=real(scale),
            optimizer=step.optimizer,
            learning_rates=[real(own.learning_rate) for own in step.tables],
            l1=[real(own.l1) for own in step.tables],
            l2=[real(own.l2) for own in step.tables],
            numbers=[own.number for own in step.tables],
            frozen=[place for place, table in enumerate(self.tables) if table.stop_gradient],
        )


def single_rows(table: Tensor, rows: Tensor) -> _TableLookup:
    return _TableLookup([table], Bags(rows.unsqueeze(1)), winners=paddle.empty([1], "int32"))


def look_up_tables(tables: list[Tensor], bags: Bags, for_training: bool) -> tuple[Tensor, _TableLookup]:
    out, winners = _look_up("embedding_bag_tables", tables, bags, kernels.bits(for_training))
    return out, _TableLookup(tables, bags, winners)


def selected_rows(gradient: RowGradient, height: int) -> Tensor:
    target = _paddle.blank_selected_rows(gradient.values)
    kernels.call(
        "embedding_bag_selected_rows", target, _paddle.moved_to(gradient.rows, "cpu"), gradient.values, height=height
    )
    return target
