"""A sliding window's arguments, in every form that Paddle's dense layers take, and the grids that they give."""

from __future__ import annotations

import functools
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


def _per_axis(name: str, value: Any, axes: int, least: int = 1) -> tuple[int, ...]:
    value = _checks.plain(value)
    values = value if isinstance(value, (list, tuple)) else [value] * axes
    if len(values) != axes:
        raise ArgumentValueError(f"{name} must be one integer or {axes}, got {value!r}")
    return tuple(_checks.integer(name, number, least, _LARGEST) for number in values)


def _padding_pairs(padding: Any, axes: int) -> list[tuple[int, int]] | None:
    """Before and after, by axis. None means "SAME"."""
    if isinstance(padding, str):
        return None if _checks.choice("padding", padding.upper(), ("SAME", "VALID")) == "SAME" else [(0, 0)] * axes
    padding = _checks.plain(padding)
    flat = list(padding) if isinstance(padding, (list, tuple)) else [padding] * axes
    if len(flat) in (axes, axes + 2) and all(isinstance(pair, (list, tuple)) and len(pair) == 2 for pair in flat):
        if len(flat) == axes + 2:
            batch, *flat, channel = flat
            if any(_checks.integer("padding", number, 0) for number in (*batch, *channel)):
                raise ArgumentValueError(f"padding must be 0 for the batch and channel axes, got {padding!r}")
        flat = [number for pair in flat for number in pair]
    if len(flat) not in (axes, 2 * axes):
        raise ArgumentValueError(
            f"padding must be 'SAME', 'VALID', or 1, {axes} or {2 * axes} integers, or {axes + 2} pairs, "
            f"got {padding!r}"
        )
    numbers = [_checks.integer("padding", number, 0, _LARGEST) for number in flat]
    return list(zip(numbers, numbers) if len(numbers) == axes else zip(numbers[::2], numbers[1::2]))


class Window:
    """`layout` is "NDHWC" or "NHWC"."""

    def __init__(self, layout: str, kernel: Any, stride: Any, padding: Any, dilation: Any = 1) -> None:
        self.layout, self.axes = layout, len(layout) - 2
        self.kernel = _per_axis("kernel_size", kernel, self.axes)
        self.stride, self.dilation = _per_axis("stride", stride, self.axes), _per_axis("dilation", dilation, self.axes)
        if math.prod(self.kernel) > _MAX_TAPS:
            raise ArgumentValueError(f"kernel_size {list(self.kernel)} has more than {_MAX_TAPS} taps")
        self.spans = [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation)]
        self._padding = _padding_pairs(padding, self.axes)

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

    @functools.lru_cache(maxsize=256)  # noqa: B019
    def centred(self, grid: tuple[int, ...]) -> Geometry:
        return self._geometry(grid[0], grid[1:], grid[1:], self.centres())._replace(stride=(1,) * self.axes)

    @functools.lru_cache(maxsize=256)  # noqa: B019
    def from_fine(self, grid: tuple[int, ...], ceil_mode: bool = False) -> Geometry:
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
        extra = _per_axis("output_padding", output_padding, self.axes, 0)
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


_windows: dict[str, Window] = {}


def window_of(layout: str, *arguments: Any) -> Window:
    """A `Window`, checked only once for the same arguments. Their text tells 1 from True and from 1.0."""
    key = repr((layout, _checks.plain(arguments)))
    if key not in _windows:
        _windows[key] = Window(layout, *arguments)
    return _windows[key]
