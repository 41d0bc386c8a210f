"""A sliding window's arguments, in every form that Paddle's dense layers take, and the grids that they give."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ... import _checks
from ..._errors import ArgumentValueError
from ..._ops.sparse_conv import Geometry
from .._sites import checked_grid

_MAX_TAPS = 2**15
_LARGEST = 2**31 - 1


def _ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def triple(name: str, value: Any, least: int = 1) -> tuple[int, ...]:
    value = _checks.plain(value)
    values = value if isinstance(value, (list, tuple)) else [value] * 3
    if len(values) != 3:
        raise ArgumentValueError(f"{name} must be one integer or three, got {value!r}")
    return tuple(_checks.integer(name, number, least, _LARGEST) for number in values)


def _padding_pairs(padding: Any) -> list[tuple[int, int]] | None:
    """Before and after, by axis. None means "SAME"."""
    if isinstance(padding, str):
        return None if _checks.choice("padding", padding.upper(), ("SAME", "VALID")) == "SAME" else [(0, 0)] * 3
    padding = _checks.plain(padding)
    flat = list(padding) if isinstance(padding, (list, tuple)) else [padding] * 3
    if len(flat) in (3, 5) and all(isinstance(pair, (list, tuple)) and len(pair) == 2 for pair in flat):
        if len(flat) == 5:
            batch, *flat, channel = flat
            if any(_checks.integer("padding", number, 0) for number in (*batch, *channel)):
                raise ArgumentValueError(f"padding must be 0 for the batch and channel axes, got {padding!r}")
        flat = [number for pair in flat for number in pair]
    if len(flat) not in (3, 6):
        raise ArgumentValueError(f"padding must be 'SAME', 'VALID', or 1, 3 or 6 integers, or 5 pairs, got {padding!r}")
    numbers = [_checks.integer("padding", number, 0, _LARGEST) for number in flat]
    return list(zip(numbers, numbers) if len(numbers) == 3 else zip(numbers[::2], numbers[1::2]))


class Window:
    def __init__(self, kernel: Any, stride: Any, padding: Any, dilation: Any = 1) -> None:
        self.kernel = triple("kernel_size", kernel)
        self.stride, self.dilation = triple("stride", stride), triple("dilation", dilation)
        if math.prod(self.kernel) > _MAX_TAPS:
            raise ArgumentValueError(f"kernel_size {list(self.kernel)} has more than {_MAX_TAPS} taps")
        self.spans = [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation)]
        self._padding = _padding_pairs(padding)

    def _pairs(self, fine: Sequence[int]) -> list[tuple[int, int]]:
        if self._padding is not None:
            return self._padding
        totals = [max(0, (_ceil_div(n, s) - 1) * s + span - n) for n, s, span in zip(fine, self.stride, self.spans)]
        return [(total // 2, total - total // 2) for total in totals]

    def _geometry(self, batch: int, fine: Sequence[int], coarse: Sequence[int], before: Sequence[int]) -> Geometry:
        fine_grid, coarse_grid = checked_grid("the grid", [batch, *fine]), checked_grid("the grid", [batch, *coarse])
        return Geometry(fine_grid, coarse_grid, self.kernel, self.stride, tuple(before), self.dilation)

    def centres(self) -> list[int]:
        if not all(k % 2 for k in self.kernel):
            raise ArgumentValueError(
                f"a submanifold kernel must be odd to have a centre, got kernel_size {list(self.kernel)}"
            )
        return [span // 2 for span in self.spans]

    def centred(self, grid: Sequence[int]) -> Geometry:
        return self._geometry(grid[0], grid[1:], grid[1:], self.centres())._replace(stride=(1, 1, 1))

    def from_fine(self, grid: Sequence[int], ceil_mode: bool = False) -> Geometry:
        pairs = self._pairs(grid[1:])
        room = [n + sum(pair) - span for n, pair, span in zip(grid[1:], pairs, self.spans)]
        if min(room) < 0:
            raise ArgumentValueError(
                f"kernel_size {list(self.kernel)} with dilation {list(self.dilation)} is larger than the grid "
                f"{list(grid[1:])} with padding {pairs}"
            )
        coarse = [(_ceil_div(n, s) if ceil_mode else n // s) + 1 for n, s in zip(room, self.stride)]
        return self._geometry(grid[0], grid[1:], coarse, [before for before, _ in pairs])

    def checked_output_padding(self, output_padding: Any) -> tuple[int, ...]:
        extra = triple("output_padding", output_padding, 0)
        if any(e >= max(s, d) for e, s, d in zip(extra, self.stride, self.dilation)):
            raise ArgumentValueError(
                f"output_padding must be smaller than the stride or the dilation, got {output_padding!r}"
            )
        return extra

    def from_coarse(self, grid: Sequence[int], extra: Sequence[int]) -> Geometry:
        """ "SAME" gives size × stride, the grid that convolves back to this one."""
        same = [n * s for n, s in zip(grid[1:], self.stride)]
        pairs = self._pairs(same)
        reached = [(n - 1) * s + span - sum(pair) for n, s, span, pair in zip(grid[1:], self.stride, self.spans, pairs)]
        fine = [n + e for n, e in zip(same if self._padding is None else reached, extra)]
        if min(fine) < 1:
            raise ArgumentValueError(
                f"padding {pairs} leaves nothing of the grid {list(grid[1:])}: its output would be {fine}"
            )
        return self._geometry(grid[0], fine, grid[1:], [before for before, _ in pairs])
