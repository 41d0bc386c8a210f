"""Runs each CUDA kernel on a tiny input, and compares it with the CPU's. It uses no stock kernel."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import paddle
from paddle import Tensor

from .._paddle.tensors import eagerly_on, tensor_from
from . import batch_norm, kl_div, row_conv, sparse_conv, sparse_tensor
from . import embedding_bag as bag

_Put = Callable[..., Tensor]


def _numbers(*shape: int) -> np.ndarray:
    return np.sin(np.arange(np.prod(shape), dtype=np.float32)).reshape(shape)


def _with_gradients(put: _Put, function: Callable[..., Tensor], *arrays: np.ndarray) -> list[Tensor]:
    inputs = [put(array, stop_gradient=False) for array in arrays]
    out = function(*inputs)
    out.backward(put(_numbers(*out.shape)))
    return [out, *(value.grad for value in inputs)]


def _row_conv(put: _Put) -> list[Tensor]:
    lengths, bias = put(np.array([4, 2], np.int32)), put(_numbers(4))

    def convolve(x: Tensor, weight: Tensor) -> Tensor:
        return row_conv.row_conv(row_conv.recent_frames(None, x, 4), row_conv.Filter(weight, bias, "tanh"), lengths, 1)

    results = [
        value for taps in (2, 5) for value in _with_gradients(put, convolve, _numbers(2, 5, 4), _numbers(taps, 4))
    ]
    return [*results, *row_conv.push(put(_numbers(2, 5, 4)), None, row_conv.Filter(put(_numbers(3, 4))), lengths)]


def _losses(put: _Put) -> list[Tensor]:
    pair, mask = (_numbers(2, 4), _numbers(2, 4) ** 2), put(np.array([True, False]))
    return [
        *_with_gradients(put, lambda x, y: kl_div.kl_div(x, y, "none", True), *pair),
        *_with_gradients(put, lambda x, y: kl_div.from_logits(x, y, mask, "none", 2.0), *pair),
        *_with_gradients(put, lambda x, y: kl_div.from_logits(x, y, mask, "none", 2.0, 0.3), *pair),
    ]


def _tables(put: _Put) -> list[Tensor]:
    bags, upstream = (
        bag.Bags(put(np.array([2, 0, 2], np.int64)), put(np.array([0, 1], np.int64)), mode="mean"),
        put(_numbers(2, 4)),
    )
    results = _with_gradients(
        put,
        lambda table, weights: bag.embedding_bag(table, bags._replace(weights=weights)),
        _numbers(3, 4),
        _numbers(3) + 2,
    )
    table, state = put(_numbers(3, 4)), put(np.ones(3, np.float32))
    out, lookup = bag.look_up_tables([table], bags._replace(max_norm=1.0), for_training=True)
    (rows,) = lookup.row_gradients(upstream, 1.0)
    step = bag.TableStep(0.5, 0, 0, [state], put(np.array([0], np.int64)), 0)
    lookup.update(upstream, 1.0, bag.FusedStep("rowwise_adagrad", [step]))
    quantized = bag.quantized_embedding_bag(put(np.full((3, 12), 60, np.uint8)), bags, 8, 4)
    return [*results, out, *(rows or ()), table, state, quantized]


def _sparse(put: _Put) -> list[Tensor]:
    grid = (1, 2, 2, 4)
    points = put(_numbers(9, 3))
    cells = sparse_tensor.cells(points, 0, [0.5, 1, 1], [-1, -1, -1, 1, 1, 1])
    groups = sparse_tensor.group_sites(cells, grid)
    geometry = sparse_conv.Geometry(grid, (1, 1, 1, 2), (2, 2, 2), (2, 2, 2), (0, 0, 0), (1, 1, 1))
    coarse = sparse_conv.output_sites(groups.sites, geometry, transposed=False)
    neighbours, rows = sparse_conv.neighbour_map(groups.sites, coarse, geometry), groups.sites.shape[1]

    by_site = sparse_tensor.group_points(groups.group_of, groups.sites)

    def block(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        out = sparse_tensor.relu(neighbours.convolve(x, weight, bias, "regular", 1))
        return sparse_tensor.to_dense(sparse_tensor.join(out, out, None, "concat"), coarse, geometry.coarse, True)

    def normalise(x: Tensor) -> Tensor:
        ones = put(np.ones(4, np.float32))
        return batch_norm.batch_norm(x, None, None, ones, ones, 1e-5, batch_statistics=True).out

    # Small whole numbers, whose sums are exact in float16 too.
    whole = [np.round(2 * _numbers(*shape)) for shape in ((rows, 4), (2, 2, 2, 4, 3), (3,))]
    halves = [put(array.astype(np.float16)) for array in whole]
    return [
        *groups,
        *sparse_tensor.group_samples(coarse, 1),
        *sparse_tensor.fill_voxels(points, groups, 2, 5),
        *sparse_tensor.prune(points, cells, put(_numbers(9) > 0)),
        sparse_tensor.join(points, points, None, "multiply"),
        sparse_tensor.find_rows(groups.sites, grid, put(np.array([[0, 1, 1, 2], [0, 0, 0, 9]]))),
        *sparse_tensor.corners(groups.sites, grid, put(np.array([[0, 1.25, 0.75, 2.5]], np.float32))),
        *_with_gradients(put, lambda x: sparse_tensor.pool(x, *by_site, mean=True), _numbers(9, 3)),
        *_with_gradients(put, block, *whole),
        block(*halves),
        *_with_gradients(put, normalise, _numbers(5, 4) ** 2),
    ]


def run(device: str) -> None:
    for family in (_row_conv, _losses, _tables, _sparse):
        results = []
        for name in (device, "cpu"):
            with eagerly_on(name), paddle.enable_grad():
                results.append([value.numpy() for value in family(tensor_from)])
        for actual, expected in zip(*results):
            if actual.shape != expected.shape or not np.allclose(actual, expected, rtol=1e-4, atol=1e-5):
                raise RuntimeError(f"{family.__name__.lstrip('_')} gave other results than on the CPU")
