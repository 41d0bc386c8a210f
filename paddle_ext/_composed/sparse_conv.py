"""Sparse convolution as a gather, a matrix product and a scatter for each tap."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from .._records import Geometry
from .common import append, distinct, keep, positions, size, stable_order, strides_of, sum_by
from .sparse_tensor import cell_count, column, keys_of, with_sentinel


class _Map(NamedTuple):
    """Each tap's fine and coarse rows. Every tap has a last pair, which joins the two sentinel rows."""

    taps: list[tuple[Tensor, Tensor]]
    fine_rows: Any
    coarse_rows: Any


def _keys_by_tap(indices: Tensor, geometry: Geometry, to_fine: bool) -> Iterator[Tensor]:
    """For each tap, the key on the other grid that each site meets, and then the sentinel's."""
    sites, stride = with_sentinel(indices), column([1, *geometry.stride])
    for tap in itertools.product(*map(range, geometry.kernel)):
        shift = column([0, *(k * d - p for k, d, p in zip(tap, geometry.dilation, geometry.padding))])
        if to_fine:
            yield keys_of(sites * stride + shift, geometry.fine)
        else:
            exact = sites - shift
            yield keys_of(keep((exact >= 0) & (exact % stride == 0), exact // stride, -1), geometry.coarse)


def reach(indices: Tensor, geometry: Geometry, transposed: bool) -> Tensor:
    grid = geometry.fine if transposed else geometry.coarse
    keys, _ = distinct(paddle.concat([distinct(keys)[0] for keys in _keys_by_tap(indices, geometry, transposed)]))
    sites = keys.unsqueeze(0) // column(strides_of(grid)) % column([max(1, extent) for extent in grid])
    return sites[:, :-1].astype(indices.dtype)


def neighbour_map(fine: Tensor, coarse: Tensor, geometry: Geometry) -> Any:
    keys = keys_of(with_sentinel(fine), geometry.fine)
    order = paddle.argsort(keys)
    ordered, outside = paddle.gather(keys, order), column([cell_count(geometry.fine)])[0]
    is_sentinel = positions(size(coarse, 1) + 1) == size(coarse, 1)
    taps = []
    for wanted in _keys_by_tap(coarse, geometry, to_fine=True):
        places = paddle.searchsorted(ordered, wanted)
        targets = paddle.nonzero(
            ((paddle.gather(ordered, places) == wanted) & (wanted != outside)) | is_sentinel
        ).flatten()
        taps.append((paddle.gather(order, paddle.gather(places, targets)), targets))
    return _Map(taps, size(fine, 1), size(coarse, 1))


def windows(neighbours: _Map, geometry: Geometry) -> Sequence[Tensor]:
    sources, targets = (paddle.concat(list(side)) for side in zip(*neighbours.taps))
    order = stable_order(targets)
    offsets = paddle.searchsorted(paddle.gather(targets, order), positions(neighbours.coarse_rows + 1))
    return paddle.gather(sources, order)[: -len(neighbours.taps)], offsets


def sparse_conv(x: Tensor, weight: Tensor, bias: Tensor | None, neighbours: _Map, kind: str, groups: int) -> Tensor:
    transposed, (depth, channels) = kind == "transposed", weight.shape[3:]
    rows = (neighbours.fine_rows if transposed else neighbours.coarse_rows) + 1
    matrices = weight.reshape([-1, depth, groups, channels // groups]).transpose([0, 2, 1, 3])
    padded, out = append(x, 0), None
    for pair, matrix in zip(neighbours.taps, paddle.unbind(matrices)):
        sources, targets = pair[::-1] if transposed else pair
        products = paddle.matmul(
            paddle.gather(padded, sources).reshape([-1, groups, depth]).transpose([1, 0, 2]), matrix
        )
        products = products.transpose([1, 0, 2]).reshape([-1, channels])
        out = sum_by(targets, products, rows) if out is None else paddle.index_add(out, targets, 0, products)
    assert out is not None
    return (out if bias is None else out + bias)[:-1]
