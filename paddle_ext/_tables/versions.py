"""In-place writes between a lookup and its backward pass."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

from paddle import Tensor

from .._ops.embedding_bag import Bags
from .._paddle.tensors import declare_write
from .state import state_of


@contextlib.contextmanager
def rescaling(table: Tensor, bags: Bags) -> Iterator[None]:
    """Declares the write of `max_norm`. Repeating it leaves earlier lookups' rows alone, so they do not count it."""
    if bags.max_norm == math.inf:
        yield
        return
    before = table.inplace_version
    yield
    declare_write(table)
    state, settings = state_of(table), (bags.max_norm, bags.norm_type)
    if state.rescaled_by == settings:
        state.extra_writes -= table.inplace_version - before
    state.rescaled_by = settings


def guard(tables: Sequence[Tensor], bags: Bags) -> Callable[[], None]:
    """A check that nothing which the gradients depend on has changed. Only the weights' depends on the tables."""
    inputs = [value for value in (bags.ids, bags.offsets, bags.weights) if value is not None]
    read = [] if bags.weights is None or bags.weights.stop_gradient else tables

    def versions() -> list[int]:
        of_tables = [table.inplace_version + state_of(table).extra_writes for table in read]
        return [value.inplace_version for value in inputs] + of_tables

    expected = versions()

    def check() -> None:
        if versions() != expected:
            raise RuntimeError(
                "embedding_bag: the table, ids, offsets or weights were changed in place (inplace) before backward"
            )

    return check
