"""What embedding_bag takes and gives, whichever back end runs it."""

from __future__ import annotations

import math
from typing import NamedTuple, Protocol

import numpy as np
from paddle import Tensor

from ..._errors import ArgumentIndexError, ArgumentValueError

MODES = ("sum", "mean", "sqrtn", "max", "min")  # Exported models hold a mode's place in this list.


class Layout(NamedTuple):
    """A feature is a batch of bags that read one table. `ids` and `offsets` run feature after feature."""

    tables: tuple[int, ...]  # By feature, as are the modes.
    modes: tuple[str, ...]
    paddings: tuple[int | None, ...]  # By table.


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
    features: Layout | None = None  # For a collection, in place of `mode` and `padding_idx`.

    def layout(self) -> Layout:
        return self.features or Layout((0,), (self.mode,), (self.padding_idx,))


class RowGradient(NamedTuple):
    """A table's touched rows, each once and in ascending order, and their gradients."""

    rows: Tensor
    values: Tensor


class TableStep(NamedTuple):
    """How one table is updated. Its rows' gradients first gain l2 · w + l1 · sign(w)."""

    learning_rate: float
    l1: float
    l2: float
    states: list[Tensor]  # As its optimizer lists them.
    steps: Tensor  # Counts the updates that touched the table. With `number`, it seeds the rounding of half types.
    number: int


class FusedStep(NamedTuple):
    optimizer: str
    tables: list[TableStep]
    weight_decay: float = 0.0
    betas: tuple[float, float] = (0.9, 0.999)


class TableLookup(Protocol):
    """A forward pass through some tables, kept by the back end that ran it."""

    tables: list[Tensor]

    def with_own_inputs(self) -> TableLookup:
        """One whose tables' gradients stay the same if the user now overwrites the ids, offsets or weights."""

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
    ids, layout = bags.ids.numpy().ravel(), bags.layout()
    bounds, several = [0, ids.size], len(layout.tables) > 1
    if bags.offsets is not None:
        offsets = bags.offsets.numpy()
        _check_offsets(offsets, ids.size, bags.include_last_offset)
        if several:
            bounds = offsets[np.arange(len(layout.tables) + 1) * (offsets.size // len(layout.tables))].tolist()
    for table, begin, end in zip(layout.tables, bounds, bounds[1:]):
        own, rows = ids[begin:end], table_rows[table]
        bad = (own < 0) | (own >= rows)
        if layout.paddings[table] is not None:
            bad &= own != layout.paddings[table]
        if bad.any():
            place = begin + bad.argmax()
            name, which = ("ids", f" of table {table}") if several else ("x", "")
            raise ArgumentIndexError(
                f"{name} holds the id {ids[place]} at position {place}, outside [0, {rows}){which}"
            )
