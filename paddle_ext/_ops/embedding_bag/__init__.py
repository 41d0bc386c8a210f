"""Looks up bags of a table's rows, and reduces each bag."""

from __future__ import annotations

import math

from paddle import Tensor

from ... import _paddle
from .. import kernels
from . import kernel, twin
from .bags import Bags, FusedStep, RowGradient, TableLookup, check_bags, split_tables

__all__ = [
    "Bags",
    "FusedStep",
    "RowGradient",
    "TableLookup",
    "check_bags",
    "embedding_bag",
    "look_up_tables",
    "quantized_embedding_bag",
    "selected_rows",
    "split_tables",
]


def embedding_bag(table: Tensor, bags: Bags) -> Tensor:
    """The table's gradient is dense."""
    if kernels.can_run(table, has_cuda_kernel=bags.max_norm == math.inf):
        return kernel.embedding_bag(table, bags)
    return twin.embedding_bag(table, bags)


def quantized_embedding_bag(table: Tensor, bags: Bags, bits: int, dim: int) -> Tensor:
    if kernels.can_run(table):
        return kernel.quantized_embedding_bag(table, bags, bits, dim)
    return twin.quantized_embedding_bag(table, bags, bits, dim)


def look_up_tables(tables: list[Tensor], bags: Bags, for_training: bool) -> tuple[Tensor, TableLookup]:
    """Eager and outside autograd. Returns the output, and what gives its gradients later."""
    if kernels.can_run(tables[0]):
        return kernel.look_up_tables(tables, bags, for_training)
    return twin.look_up_tables(tables, bags)


def selected_rows(gradient: RowGradient, height: int) -> Tensor:
    """The gradient as Paddle's optimizers take it."""
    if kernels.can_run(gradient.values):
        return kernel.selected_rows(gradient, height)
    return _paddle.selected_rows(gradient.rows, gradient.values, height)
