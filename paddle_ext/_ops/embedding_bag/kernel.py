"""The calls of embedding_bag's kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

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
    return _look_up("embedding_bag", table, bags, kernels.needs_grad(table, bags.weights))[0]


def quantized_embedding_bag(table: Tensor, bags: Bags, bits: int, dim: int) -> Tensor:
    needs_grad = kernels.needs_grad(None, bags.weights)
    return _call("quantized_embedding_bag", table, bags, needs_grad=needs_grad, bits=bits, dim=dim)[0]


@dataclass
class _TableLookup:
    tables: list[Tensor]
    bags: Bags
    winners: Tensor

    def row_gradients(
        self, out_grad: Tensor, scale: float, *, for_tables: bool, for_weights: bool
    ) -> tuple[list[RowGradient | None], Tensor | None]:
        weights_grad, rows, values, counts = _call(
            "embedding_bag_rows",
            self.tables,
            self.bags,
            self.winners,
            out_grad,
            needs_grad=kernels.bits(for_tables, for_weights),
            scale=real(scale),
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
        return gradients, weights_grad if for_weights else None

    def update(self, out_grad: Tensor, scale: float, step: FusedStep, *, for_weights: bool) -> Tensor | None:
        (weights_grad,) = _call(
            "embedding_bag_update",
            self.tables,
            self.bags,
            self.winners,
            out_grad,
            step.accumulators or self.tables,  # A list of tensors cannot be empty.
            needs_grad=kernels.bits(False, for_weights),
            scale=real(scale),
            optimizer=step.optimizer,
            learning_rate=real(step.learning_rate),
            frozen=[place for place, table in enumerate(self.tables) if table.stop_gradient],
        )
        return weights_grad if for_weights else None


def look_up_tables(tables: list[Tensor], bags: Bags, for_training: bool) -> tuple[Tensor, _TableLookup]:
    out, winners = _look_up("embedding_bag_tables", tables, bags, kernels.bits(for_training))
    return out, _TableLookup(tables, bags, winners)


def selected_rows(gradient: RowGradient, height: int) -> Tensor:
    target = _paddle.blank_selected_rows(gradient.values)
    kernels.call("embedding_bag_selected_rows", target, gradient.rows, gradient.values, height=height)
    return target
