"""Sparse convolution. Its twin gathers each output's window into a row, and multiplies that by the weight.

A site is a grid cell that holds a point, and a tap is one position of the kernel. A convolution goes from a fine grid
to a coarse one, and a transposed one goes back. Grids are 2-D or 3-D; the kernels see both as 3-D.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import paddle
from paddle import Tensor

from .._paddle.stock import (
    Ranking,
    append,
    keep,
    placed,
    positions,
    scalar,
    search,
    size,
    sum_by,
    take_rows,
    widen,
    without_last,
)
from .._paddle.tensors import as_dtype, dtype_of, is_eager
from . import kernels
from .grid import cell_count, column, keys_if, keys_of, outside_key, strides_of, with_sentinel

Kind = Literal["regular", "submanifold", "transposed"]


class Geometry(NamedTuple):
    """Along each axis, coarse site o meets fine site o·stride − padding + k·dilation under tap k."""

    fine: tuple[int, ...]
    coarse: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]


class NeighbourMap(Protocol):
    """Which fine site meets which coarse site under each tap. Only the back end that made a map can read it."""

    def can_run(self) -> bool: ...

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, kind: Kind, groups: int) -> Tensor: ...

    def windows(self) -> tuple[Tensor, Tensor]:
        """Rows and offsets, with the last offset, of the fine sites in each sorted coarse site's window. −1 is none."""


def output_sites(indices: Tensor, geometry: Geometry, transposed: bool) -> Tensor:
    """The sorted sites of the other grid that these sites reach."""
    if not kernels.can_run("sparse_conv", indices):
        return _output_sites_twin(indices, geometry, transposed)
    attributes = _attributes(geometry)
    (reached,) = kernels.constants(
        kernels.call("sparse_conv_reach", _lifted(indices, geometry), **attributes, transposed=transposed)
    )
    return reached if len(geometry.kernel) == 3 else paddle.assign(reached[1:])


def neighbour_map(fine: Tensor, coarse: Tensor, geometry: Geometry) -> NeighbourMap:
    if not kernels.can_run("sparse_conv", fine):
        return _neighbour_map_twin(fine, coarse, geometry)
    attributes, sources = _attributes(geometry), _lifted(fine, geometry)
    targets = sources if coarse is fine else _lifted(coarse, geometry)
    parts = kernels.constants(kernels.call("sparse_conv_map", sources, targets, **attributes))
    return KernelMap([sources, *parts], attributes["kernel_size"])


def _lifted(indices: Tensor, geometry: Geometry) -> Tensor:
    """A batch of 2-D grids is one 3-D grid, in which a kernel of depth 1 keeps the samples apart."""
    return indices if len(geometry.kernel) == 3 else paddle.concat([paddle.zeros_like(indices[:1]), indices])


def _attributes(geometry: Geometry) -> dict[str, list[int]]:
    missing = 3 - len(geometry.kernel)
    return {
        "fine_grid": [1] * missing + list(geometry.fine),
        "coarse_grid": [1] * missing + list(geometry.coarse),
        "kernel_size": [1] * missing + list(geometry.kernel),
        "stride": [1] * missing + list(geometry.stride),
        "padding": [0] * missing + list(geometry.padding),
        "dilation": [1] * missing + list(geometry.dilation),
    }


@dataclass
class KernelMap:
    tensors: list[Tensor]  # The fine sites, then the three that binding.h describes.
    kernel: list[int]
    has_lists: bool = False
    has_reversed: bool = False

    def can_run(self) -> bool:
        return kernels.can_run("sparse_conv", self.tensors[0])

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, kind: Kind, groups: int) -> Tensor:
        inputs = (x, self.prepare(x, weight, kind), kernels.optional(bias, x), *self.tensors)
        needs_grad = kernels.needs_grad(x, weight, bias)
        return kernels.call("sparse_conv", *inputs, kind=kind, groups=groups, needs_grad=needs_grad)[0]

    def prepare(self, x: Tensor, weight: Tensor, kind: Kind) -> Tensor:
        """Readies `tensors` for this convolution, and returns its weight as the kernels take it."""
        if is_eager(x) and not self.tensors[2].place.is_cpu_place():
            reverses = kind == "transposed" or (kind == "regular" and kernels.needs_grad(x) > 0)
            self._complete(lists=kernels.needs_grad(weight) > 0, reverse=reverses)
        return weight if weight.ndim == 5 else weight.reshape([1, *weight.shape])

    def _complete(self, lists: bool, reverse: bool) -> None:
        """A GPU's map gains the parts that only some calls need, once for all of them."""
        missing = {"lists": lists and not self.has_lists, "reversed": reverse and not self.has_reversed}
        if any(missing.values()):
            parts = kernels.call("sparse_conv_complete_map", *self.tensors, kernel_size=self.kernel, **missing)
            self.tensors[1:3] = kernels.constants(parts)
            self.has_lists |= lists
            self.has_reversed |= reverse

    def windows(self) -> tuple[Tensor, Tensor]:
        rows, offsets = kernels.constants(
            kernels.call("sparse_conv_windows", *self.tensors, taps=math.prod(self.kernel))
        )
        return rows, offsets


@dataclass
class _TwinMap:
    sources: Tensor  # [coarse sites + 1, taps]: the fine row, or the one past them for none. The last is a sentinel.
    fine_rows: Any

    def can_run(self) -> bool:
        return not kernels.can_run("sparse_conv", self.sources)

    @functools.cached_property
    def _reversed(self) -> Tensor:
        """The same by fine site. Under one tap, a site meets at most one other."""
        rows, taps = size(self.sources), self.sources.shape[1]
        slots = (self.sources * taps + positions(taps)).flatten()
        from_last = (rows - 1 - positions(rows)).unsqueeze(1).expand([-1, taps]).flatten()
        return rows - 1 - placed(slots, from_last, (self.fine_rows + 1) * taps).reshape([-1, taps])

    @functools.cached_property
    def _pairs_by_tap(self) -> list[tuple[Tensor, Tensor]]:
        """Fine rows and coarse rows. The two sentinels are every tap's last pair."""
        by_tap = self.sources.transpose([1, 0]).contiguous()
        is_pair = (by_tap < self.fine_rows) | (positions(size(self.sources)) == size(self.sources) - 1)
        targets = [paddle.nonzero(each).flatten() for each in paddle.unbind(is_pair.astype("int32"))]
        return [(paddle.gather(fine, coarse), coarse) for fine, coarse in zip(paddle.unbind(by_tap), targets)]

    def _tap_by_tap(self, padded: Tensor, weight: Tensor, transposed: bool, groups: int) -> Tensor:
        """Skipping the empty cells halves the time and the memory, but a graph would grow with the taps."""
        count = self.fine_rows + 1 if transposed else size(self.sources)
        out = None
        for pair, matrix in zip(self._pairs_by_tap, paddle.unbind(weight.reshape([-1, *weight.shape[-2:]]))):
            sources, targets = pair[::-1] if transposed else pair
            out = sum_by(targets, _products(take_rows(padded, sources.unsqueeze(1)), matrix, groups), count, onto=out)
        assert out is not None
        return out

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, kind: Kind, groups: int) -> Tensor:
        padded, transposed = append(widen(x), 0), kind == "transposed"
        if is_eager(x):
            out = self._tap_by_tap(padded, widen(weight), transposed, groups)
        else:
            out = _products(take_rows(padded, self._reversed if transposed else self.sources), widen(weight), groups)
        return as_dtype(without_last(out if bias is None else out + widen(bias)), dtype_of(x))

    def windows(self) -> tuple[Tensor, Tensor]:
        taps = self.sources.shape[1]
        rows = keep(self.sources < self.fine_rows, self.sources, -1).flatten()[:-taps]
        return rows, positions(size(self.sources)) * taps


def _products(windows: Tensor, weight: Tensor, groups: int) -> Tensor:
    """`windows` is [sites, taps, input channels], and `weight` has those taps."""
    depth, channels = weight.shape[-2:]
    if groups == 1:  # The predictor would take a weight of two axes for a constant, and keep its first value.
        rows = windows.reshape([1, -1, windows.shape[1] * depth])
        return paddle.matmul(rows, weight.reshape([1, -1, channels])).reshape([-1, channels])
    by_group = windows.reshape([-1, windows.shape[1], groups, depth]).transpose([2, 0, 1, 3]).flatten(2)
    matrices = weight.reshape([-1, groups, channels // groups]).transpose([1, 0, 2])
    return paddle.matmul(by_group, matrices).transpose([1, 0, 2]).flatten(1)


def _keys_by_tap(indices: Tensor, geometry: Geometry, to_fine: bool) -> Tensor:
    """A row for each tap: the key on the other grid that each site meets, and then the sentinel's.

    It goes an axis at a time, not a tap at a time: Paddle's time to load a graph is quadratic in its ops.
    """
    grid = geometry.fine if to_fine else geometry.coarse
    sites, strides = with_sentinel(indices), strides_of(grid)
    samples, *coordinates = paddle.split(sites, len(grid))
    inside = (samples >= 0) & (samples < column(grid[:1]))
    keys = keep(inside, samples) * column(strides[:1])
    steps = zip(geometry.kernel, geometry.stride, geometry.padding, geometry.dilation)
    for axis, (kernel, stride, padding, dilation) in enumerate(steps, 1):
        own, shifts = coordinates[axis - 1], column([k * dilation - padding for k in range(kernel)])
        if to_fine:
            met = (own if stride == 1 else own * scalar(stride)) + shifts
        else:
            exact = own - shifts
            met = keep((exact >= 0) & (exact % scalar(stride) == 0), exact // scalar(stride), -1)
        within, by_tap = (met >= 0) & (met < column([grid[axis]])), [math.prod(geometry.kernel[:axis]), -1]
        keys = (keys.unsqueeze(1) + keep(within, met) * column([strides[axis]])).reshape(by_tap)
        inside = (inside.unsqueeze(1) & within).reshape(by_tap)
    return keys_if(inside, keys, grid)


def _output_sites_twin(indices: Tensor, geometry: Geometry, transposed: bool) -> Tensor:
    grid = geometry.fine if transposed else geometry.coarse
    keys, outside = _keys_by_tap(indices, geometry, transposed).flatten(), outside_key(grid)
    keys = Ranking.of(paddle.concat([paddle.masked_select(keys, keys != outside), outside])).distinct
    strides = strides_of(grid)
    sites = keys.unsqueeze(0) % column([cell_count(grid), *strides[:-1]]) // column(strides)
    return sites[:, :-1].astype(indices.dtype)


def _neighbour_map_twin(fine: Tensor, coarse: Tensor, geometry: Geometry) -> _TwinMap:
    keys = keys_of(with_sentinel(fine), geometry.fine)
    order = paddle.argsort(keys)
    ordered = paddle.gather(keys, order)
    wanted = _keys_by_tap(coarse, geometry, to_fine=True)
    taps, wanted = wanted.shape[0], wanted.flatten()
    places = search(ordered, wanted)
    # The sentinel sorts last, and has the key of all that is outside.
    found = keep(paddle.gather(ordered, places) == wanted, places - size(fine, 1)) + size(fine, 1)
    return _TwinMap(paddle.gather(order, found).reshape([taps, -1]).transpose([1, 0]), size(fine, 1))
