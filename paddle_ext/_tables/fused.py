"""An optimizer that updates the touched rows as a backward pass ends."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from paddle import Tensor

from .._ops import embedding_bag as op
from .._ops.embedding_bag import FusedStep, Use
from .._paddle import autograd
from .._parallel import exchange


@dataclass(frozen=True)
class FusedOptimizer:
    """Equal for every call of one layer."""

    order: int  # Among sharded layers, it is the same on each rank.
    sharded: bool
    tables: Callable[[], list[Tensor]]
    step: Callable[[], FusedStep]

    def apply(self, uses: list[Use], scaler: Any) -> None:
        """One update, however many uses there were. Under a `GradScaler`, none if a gradient is not finite."""
        step, uses = self.step(), op.join_uses(uses)
        updates = [(use, step) for use in uses] if len(uses) < 2 else self._merged(uses, step)
        unscale = 1.0
        if scaler is not None:
            finite = all(bool(use.out_grad.isfinite().all()) for use, _ in updates)
            if not (exchange.holds_on_every_rank(finite) if self.sharded else finite):
                return autograd.report_overflow(scaler)
            unscale = 1 / autograd.loss_scale(scaler)
        for use, own_step in updates:
            use.lookup.update(use.out_grad, use.scale * unscale, own_step)

    def _merged(self, uses: list[Use], step: FusedStep) -> list[tuple[Use, FusedStep]]:
        by_table = zip(*(use.lookup.row_gradients(use.out_grad, use.scale) for use in uses))
        return [
            (op.as_use(table, [part for part in parts if part]), step._replace(tables=[own]))
            for table, parts, own in zip(self.tables(), by_table, step.tables)
            if any(parts)
        ]
