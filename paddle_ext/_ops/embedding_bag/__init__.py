"""Looks up bags of a table's rows, and reduces each bag."""

from __future__ import annotations

import math
from dataclasses import dataclass

import paddle
from paddle import Tensor

from ..._paddle.stock import GatheredRows, contents_writer, write_together
from ..._paddle.tensors import is_eager
from ..._paddle.tracing import writing_in_graph
from .. import kernels
from . import kernel, twin
from .bags import MODES, Bags, FusedStep, Layout, RowGradient, TableLookup, TableStep, Use, check_bags
from .kernel import can_descend, descend, try_plain_lookup
from .optimizers import OPTIMIZERS

__all__ = [
    "MODES",
    "OPTIMIZERS",
    "Bags",
    "FusedStep",
    "Layout",
    "RowGradient",
    "TableLookup",
    "TableStep",
    "Use",
    "as_use",
    "can_descend",
    "check_bags",
    "collection",
    "descend",
    "embedding_bag",
    "join_uses",
    "look_up_tables",
    "merge_rows",
    "no_rows",
    "quantized_collection",
    "quantized_embedding_bag",
    "sum_rows",
    "try_plain_lookup",
    "update_rows",
]


def embedding_bag(table: Tensor, bags: Bags) -> Tensor:
    """The table's gradient is dense."""
    if bags.max_norm == math.inf or is_eager(table):
        return _embedding_bag(table, bags)
    same = {"max_norm": kernels.real(bags.max_norm), "norm_type": kernels.real(bags.norm_type)}
    with writing_in_graph(table, lambda attributes: all(attributes.get(key) == same[key] for key in same)):
        return _embedding_bag(table, bags)


def _embedding_bag(table: Tensor, bags: Bags) -> Tensor:
    if kernels.can_run("embedding_bag", table):
        return kernel.embedding_bag(table, bags)
    return twin.collection([table], bags)


def collection(tables: list[Tensor], bags: Bags) -> Tensor:
    """Each feature's columns in turn. The tables' gradients are dense."""
    if kernels.can_run("embedding_bag", tables[0]):
        return kernel.collection(tables, bags)
    return twin.collection(tables, bags)


def quantized_embedding_bag(table: Tensor, bags: Bags, bits: int, dim: int) -> Tensor:
    if kernels.can_run("embedding_bag", table):
        return kernel.quantized_embedding_bag(table, bags, bits, dim)
    return twin.quantized_collection([table], bags, bits, [dim])


def quantized_collection(tables: list[Tensor], bags: Bags, bits: int, dims: list[int]) -> Tensor:
    if kernels.can_run("embedding_bag", tables[0]):
        return kernel.quantized_collection(tables, bags, bits, dims)
    return twin.quantized_collection(tables, bags, bits, dims)


def look_up_tables(tables: list[Tensor], bags: Bags, for_training: bool) -> tuple[Tensor, TableLookup]:
    """Eager and outside autograd. Returns the output, and what gives its gradients later."""
    if kernels.can_run("embedding_bag", tables[0]):
        return kernel.look_up_tables(tables, bags, for_training)
    return twin.look_up_tables(tables, bags)


def join_uses(uses: list[Use]) -> list[Use]:
    """Like lookups of one table become one, so that its ids are sorted once."""
    return kernel.join_uses(uses) if len(uses) > 1 else uses


def no_rows(table: Tensor) -> RowGradient:
    """The gradient of a shard whose table was touched, but only on other ranks. It still counts as a step."""
    return RowGradient(paddle.empty([0], "int64"), paddle.empty([0, table.shape[1]], table.dtype))


@dataclass
class _NoRows:
    tables: list[Tensor]

    def with_own_inputs(self) -> _NoRows:
        return self

    def weights_gradient(self, out_grad: Tensor) -> Tensor:
        return out_grad.flatten()  # There are no ids.

    def row_gradients(self, out_grad: Tensor, scale: float) -> list[RowGradient | None]:
        return [no_rows(self.tables[0])]

    def update(self, out_grad: Tensor, scale: float, step: FusedStep) -> None:
        update_rows(self.tables, [no_rows(self.tables[0])], step)


def as_use(table: Tensor, parts: list[RowGradient], scale: float = 1.0) -> Use:
    """A use whose gradient is the sum of the parts: each listed row is a bag."""
    if not (parts := [part for part in parts if part.rows.shape[0]]):
        return Use(_NoRows([table]), no_rows(table).values, scale)
    rows, values = parts[0] if len(parts) == 1 else (paddle.concat(list(side)) for side in zip(*parts))
    if kernels.can_run("embedding_bag", table):
        return Use(kernel.single_rows(table, rows), values, scale)
    return Use(twin.look_up_tables([table], Bags(rows.unsqueeze(1)))[1], values, scale)


def merge_rows(table: Tensor, parts: list[RowGradient]) -> RowGradient:
    return parts[0] if len(parts) == 1 else sum_rows(table, parts)


def sum_rows(table: Tensor, parts: list[RowGradient], scale: float = 1.0) -> RowGradient:
    """The sum of the parts, times `scale`. Here a part's rows may be in any order, and repeat."""
    lookup, upstream, _ = as_use(table, parts)
    (merged,) = lookup.row_gradients(upstream, scale)
    assert merged is not None
    return merged


def update_rows(tables: list[Tensor], gradients: list[RowGradient], step: FusedStep) -> None:
    """A fused update from the tables' gradients. All of the tables change, or none does."""
    updates = [update for update in zip(tables, gradients, step.tables) if update[1].rows.shape[0]]
    idle = [own.steps for gradient, own in zip(gradients, step.tables) if not gradient.rows.shape[0]]
    writers = [contents_writer(steps, steps + 1) for steps in idle]
    if updates and tables[0].place.is_cpu_place() and kernels.can_run("embedding_bag", tables[0]):
        tables, gradients, steps = map(list, zip(*updates))
        kernel.update_rows(tables, gradients, step._replace(tables=steps))
        return write_together(writers)
    # The kernel for a lookup's gradient updates copies of the rows, each of which is a bag.
    for table, (rows, values), own in updates:
        gathered = GatheredRows(rows)
        own = own._replace(states=list(map(gathered.of, own.states)), steps=gathered.of(own.steps, by_row=False))
        part = gathered.of(table)
        part.stop_gradient = False
        use = as_use(part, [RowGradient(paddle.arange(rows.shape[0]), values)])
        use.lookup.update(values, 1.0, step._replace(tables=[own]))
        writers += gathered.writers()
    write_together(writers)
