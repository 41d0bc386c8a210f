"""A collection's own optimizer. One pass's gradient can wait here as it came, so that the kernel still fuses it."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from paddle import Tensor

from .._ops import embedding_bag as op
from .._ops.embedding_bag import FusedStep, RowGradient, Use
from .._paddle.autograd import held_gradient, mark
from . import gradients
from .state import lock, state_of


class FusedOptimizer:
    """The layer owns it. `order` is the same on each rank for a sharded layer, and -1 for any other."""

    def __init__(self, layer: Any, order: int) -> None:
        self._layer, self.order = weakref.ref(layer), order
        for table in layer._tables():
            state_of(table).fused = weakref.ref(self)
        self._waiting: Use | None = None
        self._waits_for: set[int] = set()  # The `id` of each table whose gradient that use is part of.

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the layer gets None, and makes its own."""
        return type(None), ()

    def trained_tables(self) -> list[Tensor]:
        layer = self._layer()
        return [table for table in layer._tables() if not table.stop_gradient] if layer is not None else []

    def update(self, uses: list[Use]) -> None:
        """One update, however many uses there were."""
        uses = op.join_uses(uses)
        if (use := self._only(uses)) and (layer := self._layer()) is not None:
            use.lookup.update(use.out_grad, use.scale, layer._fused_step())
        else:
            self._update_rows(gradients.rows_by_table(uses))

    def _only(self, uses: list[Use]) -> Use | None:
        layer = self._layer()
        is_whole = len(uses) == 1 and layer is not None and len(uses[0].lookup.tables) == len(layer._tables())
        return uses[0] if is_whole else None

    def _update_rows(self, touched: Sequence[tuple[Tensor, RowGradient]]) -> None:
        if touched and (layer := self._layer()) is not None:
            step: FusedStep = layer._fused_step()
            own = dict(zip(map(id, layer._tables()), step.tables))
            tables, rows = map(list, zip(*touched))
            op.update_rows(tables, rows, step._replace(tables=[own[id(table)] for table in tables]))

    def keep(self, uses: list[Use]) -> None:
        """Adds to the tables' gradients."""
        with lock:
            if (use := self._only(uses)) and all(map(gradients.is_row_sparse, self.trained_tables())):
                self.deliver()
                self._waiting = use._replace(lookup=use.lookup.with_own_inputs())
                for table in self.trained_tables():
                    mark(table)
                    self._waits_for.add(id(table))
            else:
                for table, rows in gradients.rows_by_table(uses):
                    gradients.add(table, rows)

    def deliver(self) -> None:
        """Turns what waits here into the tables' rows."""
        waiting, waits_for = self._waiting, self._waits_for
        for table, rows in gradients.rows_by_table([waiting] if waiting else []):
            if gradients.is_row_sparse(table) and id(table) in waits_for:
                gradients.add(table, rows)
        self._waiting, self._waits_for = None, set()

    def drop(self, table: Tensor) -> None:
        self._waits_for.discard(id(table))
        if not self._waits_for:
            self._waiting = None

    def is_all_of(self, tables: Sequence[Tensor]) -> bool:
        """Whether what waits here is the whole gradient of exactly these tables, and they are all that are trained."""
        only_waits = all(gradients.is_row_sparse(table) and not state_of(table).parts for table in tables)
        return only_waits and set(map(id, tables)) == self._waits_for == set(map(id, self.trained_tables()))

    def unscale(self, factor: float) -> bool:
        """Multiplies what waits here, and says whether it is finite."""
        assert self._waiting
        self._waiting = self._waiting._replace(scale=self._waiting.scale * factor)
        return bool(self._waiting.out_grad.isfinite().all())

    def use_up(self, tables: Sequence[Tensor], given: Sequence[RowGradient | None] | None = None) -> None:
        """Updates some tables by their gradients, or by `given` in their place, and clears them."""
        if given is None and self.is_all_of(tables):
            self.update(list(filter(None, [self._waiting])))
        else:
            if given is None:
                given = [gradients.rows_of(t) or gradients.as_rows(t, held_gradient(t)) for t in tables]
            self._update_rows([(table, rows) for table, rows in zip(tables, given) if rows])
        for table in tables:
            gradients.clear(table)


def by_optimizer(tables: Sequence[Tensor]) -> dict[FusedOptimizer, list[Tensor]]:
    """The fused ones among some tables."""
    grouped: dict[FusedOptimizer, list[Tensor]] = {}
    for table in tables:
        if fused := state_of(table).fused():
            grouped.setdefault(fused, []).append(table)
    return grouped
