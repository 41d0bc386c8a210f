"""What embedding_bag takes and gives, whichever back end runs it."""

from __future__ import annotations

import math
from typing import NamedTuple, Protocol

import numpy as np
from paddle import Tensor

from ..._errors import ArgumentIndexError, ArgumentValueError
from ..._paddle.stock import scalar, size


class Bags(NamedTuple):
    ids: Tensor
    offsets: Tensor | None = None
    weights: Tensor | None = None
    mode: str = "sum"
    padding_idx: int | None = None
    include_last_offset: bool = False
    scale_grad_by_freq: bool = False
    max_norm: float = math.inf
    norm_type: float = 2.0
    trusted: bool = False  # Whether an op of ours made the ids and offsets, so that a GPU need not wait to check them.


class RowGradient(NamedTuple):
    """A table's touched rows, each once and in ascending order, and their gradients."""

    rows: Tensor
    values: Tensor


class TableStep(NamedTuple):
    """How one table is updated. Its rows' gradients first gain l2 · w + l1 · sign(w)."""

    learning_rate: float
    l1: float
    l2: float
    accumulator: Tensor | None
    steps: Tensor  # Counts the updates that touched the table. With `number`, it seeds the rounding of half types.
    number: int


class FusedStep(NamedTuple):
    optimizer: str
    tables: list[TableStep]


class TableLookup(Protocol):
    """A forward pass through some tables, kept by the back end that ran it."""

    tables: list[Tensor]

    def weights_gradient(self, out_grad: Tensor) -> Tensor:
        """The gradient of the per-sample weights."""

    def row_gradients(self, out_grad: Tensor, scale: float) -> list[RowGradient | None]:
        """Each table's gradient times `scale`, or None if no row was touched."""

    def update(self, out_grad: Tensor, scale: float, step: FusedStep) -> None:
        """Updates the tables that are not frozen."""


class Use(NamedTuple):
    """A lookup and its upstream gradient, which counts `scale` times."""

    lookup: TableLookup
    out_grad: Tensor
    scale: float = 1.0


def _check_offsets(offsets: np.ndarray, ids: int, include_last: bool) -> None:
    if not offsets.size:
        if ids or include_last:
            raise ArgumentValueError(
                f"offsets is empty, with {ids} ids{' and include_last_offset' if include_last else ''}"
            )
        return
    if offsets[0] != 0:
        raise ArgumentValueError(f"offsets[0] must be 0, got {offsets[0]}")
    decreases = offsets[1:] < offsets[:-1]
    if decreases.any():
        place = decreases.argmax() + 1
        raise ArgumentValueError(
            f"offsets must not decrease, but offsets[{place}] = {offsets[place]} follows {offsets[place - 1]}"
        )
    if offsets[-1] > ids:
        place = (offsets > ids).argmax()
        raise ArgumentValueError(f"offsets[{place}] = {offsets[place]} is past the {ids} ids")
    if include_last and offsets[-1] != ids:
        raise ArgumentValueError(
            f"the last of offsets is {offsets[-1]}, which leaves {ids - offsets[-1]} of {ids} ids in no bag"
        )


def check_bags(bags: Bags, table_rows: list[int]) -> None:
    """Raises what the kernel would."""
    ids, several = bags.ids.numpy().ravel(), len(table_rows) > 1
    bounds = [0, ids.size]
    if bags.offsets is not None:
        offsets = bags.offsets.numpy()
        _check_offsets(offsets, ids.size, bags.include_last_offset)
        if several:
            bounds = offsets[np.arange(len(table_rows) + 1) * (offsets.size // len(table_rows))].tolist()
    for table, (rows, begin, end) in enumerate(zip(table_rows, bounds, bounds[1:])):
        own = ids[begin:end]
        bad = ((own < 0) | (own >= rows)) & (own != bags.padding_idx)
        if bad.any():
            place = begin + bad.argmax()
            name, which = ("ids", f" of table {table}") if several else ("x", "")
            raise ArgumentIndexError(
                f"{name} holds the id {ids[place]} at position {place}, outside [0, {rows}){which}"
            )


def split_tables(bags: Bags, tables: int) -> list[Bags]:
    """A collection's bags, table by table. Together the parts' own checks cover all of the offsets."""
    if tables == 1 or bags.offsets is None:
        return [bags]
    offsets = bags.offsets.astype("int64")
    batch = (size(offsets) - 1) // tables
    parts = []
    for table in range(tables):
        last = table == tables - 1
        own = offsets[table * batch :] if last else offsets[table * batch : (table + 1) * batch + 1]
        begin = own[0] if table else scalar(0)
        span = slice(begin, None if last else own[-1])
        weights = None if bags.weights is None else bags.weights[span]
        parts.append(bags._replace(ids=bags.ids[span], offsets=own - begin, weights=weights))
    return parts
