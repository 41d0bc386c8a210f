"""Which rank holds which rows."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import paddle

from ..._parallel import exchange


class Plan(NamedTuple):
    shapes: Sequence[tuple[int, int]]  # Of the whole tables.
    owners: Sequence[int | None]  # A whole table's rank. None puts row i on rank i mod `ranks`.
    rank: int = 0
    ranks: int = 1

    @classmethod
    def of(cls, shapes: Sequence[tuple[int, int]], kinds: Sequence[str] | None) -> Plan:
        """Whole tables go largest first, each to the rank that holds least. None keeps all here."""
        if kinds is None or (ranks := exchange.world_size()) == 1:
            return cls(shapes, [0] * len(shapes))
        loads = [0] * ranks
        owners: list[int | None] = [None] * len(shapes)
        for table in sorted(range(len(shapes)), key=lambda t: -shapes[t][0] * shapes[t][1]):
            if kinds[table] == "table":
                owners[table] = owner = loads.index(min(loads))
                loads[owner] += shapes[table][0] * shapes[table][1]
        return cls(shapes, owners, exchange.rank(), ranks)

    def rows(self, table: int) -> range | None:
        """Those on this rank, in order. None for a whole table that is elsewhere."""
        height, owner = self.shapes[table][0], self.owners[table]
        if owner is None:
            return range(self.rank, height, self.ranks)
        return range(height) if owner == self.rank else None

    def held(self) -> list[int]:
        return [table for table, owner in enumerate(self.owners) if owner in (None, self.rank)]

    @contextlib.contextmanager
    def seeded(self, table: int) -> Iterator[None]:
        """Ranks often share a seed. Every rank enters this for every table, so their generators stay in step."""
        if self.ranks == 1:
            yield
            return
        seed = paddle.randint(2**30, shape=[1]).item() + table
        states = {device: paddle.get_rng_state(device) for device in ("cpu", paddle.get_device())}
        paddle.seed(seed + len(self.shapes) * self.rank * (self.owners[table] is None))
        try:
            yield
        finally:
            for device, state in states.items():
                paddle.set_rng_state(state, device)
