"""Calls that between them launch every CUDA kernel, in every type and tiling. They use no stock kernel."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ..._checks import ALL_FLOATS, HALF_PRECISION
from ..._paddle.tensors import dtype_of, eagerly_on, is_tensor, tensor_from
from .. import batch_norm, kl_div, row_conv, sparse_block, sparse_conv, sparse_tensor
from .. import embedding_bag as bag

# A case's name, and its results on the current device.
Cases = Iterator[tuple[str, list[Any]]]
_WIDTHS = (8, 3)  # One allows wide loads, and one does not.


def _wide(dtype: str) -> str:
    return "float64" if dtype == "float64" else "float32"


def _stored(array: np.ndarray, dtype: str) -> Tensor:
    if dtype == "bfloat16":  # Paddle takes uint16 for it.
        return tensor_from(np.array(np.array(array, np.float32).view(np.uint32) >> 16, np.uint16))
    return tensor_from(np.array(array, dtype, order="C"))


def _numbers(dtype: str, *shape: int, low: float = -1, seed: int = 0) -> Tensor:
    return _stored(np.random.default_rng([seed, *shape]).uniform(low, low + 2, shape), dtype)


def _integers(values: Any, dtype: str = "int64") -> Tensor:
    return _stored(np.asarray(values), dtype)


def _with_gradients(function: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
    leaves = [value.detach() for value in inputs]
    for leaf in leaves:
        leaf.stop_gradient = False
    out = function(*leaves)
    out.backward(_numbers(dtype_of(out), *out.shape, seed=9))
    return [out, *(leaf.grad for leaf in leaves)]


def _row_conv(dtype: str) -> Cases:
    def push(chunk: Tensor, history: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return row_conv.push(chunk, history, row_conv.Filter(weight), _integers([5, 2]))

    lengths = _integers([52, 35], "int32")
    for (channels, taps), act in itertools.product([(8, 4), (6, 7), (3, 7), (3, 25), (8, 49), (3, 49)], (None, "tanh")):

        def convolve(x: Tensor, weight: Tensor, bias: Tensor, act: str | None = act) -> Tensor:
            return row_conv.row_conv(x, row_conv.Filter(weight, bias, act), lengths, past=1)

        inputs = [_numbers(dtype, *shape) for shape in ((2, 52, channels), (taps, channels), (channels,))]
        yield f"{taps} taps of {channels} channels, {act}", _with_gradients(convolve, *inputs)
    for width in _WIDTHS:
        chunk, history, weight = (_numbers(dtype, *shape, width) for shape in ((2, 5), (2, 2), (3,)))
        yield (
            "a push",
            [*_with_gradients(lambda *each: push(*each)[0], chunk, history, weight), push(chunk, history, weight)[1]],
        )
        yield "a step", _with_gradients(lambda *parts: row_conv.recent_frames(parts[0], parts[1], 6), history, chunk)


def _kl_div(dtype: str) -> Cases:
    label_dtypes = (dtype, *HALF_PRECISION) if dtype == "float32" else (dtype,)
    for label_dtype, classes in itertools.product(label_dtypes, (8, 3, 2056, 2049)):
        name, mask = f"{classes} classes of {label_dtype}", _stored(np.array([1, 0, 1]), "bool")
        x, y = _numbers(dtype, 3, classes), _numbers(label_dtype, 3, classes, seed=1)
        yield name, _with_gradients(lambda x, y: kl_div.kl_div(x, y, "sum", True), x, y)
        # At this temperature the distributions nearly agree, which takes a second pass.
        for reduction, temperature, beta in (("mean", 0.5, 0), ("none", 4, 0), ("none", 0.5, 0.3)):
            loss = functools.partial(
                kl_div.from_logits, mask=mask, reduction=reduction, temperature=temperature, beta=beta
            )
            yield f"the logits of {name}", _with_gradients(loss, x, y)
        fixed = functools.partial(kl_div.from_logits, label=y, mask=None, reduction="sum", temperature=0.5)
        yield f"the logits of {name}", _with_gradients(fixed, x)
    for classes in (8, 3, 65544):  # The last takes two segments.
        ids, log_probs = _integers([[classes - 1, -1, 1]] * 3), _numbers(_wide(dtype), 3, 3, low=-3)
        top_k = functools.partial(
            kl_div.with_top_k, ids=ids, log_probs=log_probs, mask=mask, reduction="mean", temperature=0.5
        )
        yield f"the top of {classes} classes", _with_gradients(top_k, _numbers(dtype, 3, classes))
    for kind in (dtype, "uint8", "int32", "int64"):
        x, y = _numbers(dtype, 3, 8), _numbers(dtype, 3, 8, seed=1)
        yield f"a mask of {kind}", [kl_div.from_logits(x, y, _integers([1, 0, 1], kind), "none", 0.5)]


def _bags(mode: str, dtype: str, features: int = 1) -> bag.Bags:
    """One bag has several runs."""
    offsets = np.cumsum([0, *[3, 0, 1030, 2] * features])
    ids = np.random.default_rng(0).integers(0, 40, offsets[-1])
    weights = _numbers(_wide(dtype), len(ids), low=1) if mode == "mean" else None
    return bag.Bags(_integers(ids), _integers(offsets), weights, mode, padding_idx=3, include_last_offset=True)


def _large_lookups(look_up: Callable[[bag.Bags], Tensor], dtype: str, packets: int) -> list[Tensor]:
    """With enough bags for the kernels of large calls."""
    bags = bag.Bags(_integers(np.arange(2**17 // packets + 1)[:, None] % 40))
    return [look_up(bags._replace(weights=weights)) for weights in (None, _numbers(_wide(dtype), *bags.ids.shape))]


def _embedding_bag(dtype: str) -> Cases:
    for width, mode in itertools.product(_WIDTHS, ("sum", "mean", "max")):
        bags, table = _bags(mode, dtype), _numbers(dtype, 40, width)

        def look_up(table: Tensor, weights: Tensor | None = None, bags: bag.Bags = bags) -> Tensor:
            return bag.embedding_bag(table, bags._replace(weights=weights))

        yield f"{mode} of width {width}", _with_gradients(look_up, table, *filter(is_tensor, [bags.weights]))
        yield "max_norm", [bag.embedding_bag(table, bags._replace(max_norm=1.0)), table]
    for width, (name, optimizer) in itertools.product(_WIDTHS, bag.OPTIMIZERS.items()):
        tables, steps = [_numbers(dtype, 40, width, seed=seed) for seed in range(2)], []
        for number in range(2):
            shape = (40,) if optimizer.row_wise else (40, width)
            states = [_numbers(_wide(dtype), *shape, low=1) for _ in optimizer.states]
            steps.append(bag.TableStep(0.01, 0, 0, states, _integers([0]), number))
        layout = bag.Layout((0, 1, 0), ("sum", "max", "sqrtn"), (None, 3))
        out, lookup = bag.look_up_tables(tables, _bags("sum", dtype, 3)._replace(features=layout), for_training=True)
        upstream = _numbers(dtype, *out.shape)
        rows = [part for gradient in lookup.row_gradients(upstream, 0.5) for part in gradient or ()]
        lookup.update(upstream, 0.01, bag.FusedStep(name, steps))
        yield (
            f"{name} on tables of width {width}",
            [out, *rows, *tables, *(each for own in steps for each in own.states)],
        )
    table = _numbers(dtype, 40, 64)
    packets = 64 * table.element_size() // 16
    yield "many bags", _large_lookups(functools.partial(bag.embedding_bag, table), dtype, packets)
    yield from _quantized_embedding_bag() if dtype == "float32" else ()


def _quantized_embedding_bag() -> Cases:
    def table_of(bits: int, width: int) -> Callable[[bag.Bags], Tensor]:
        # Any four of these bytes make a modest float.
        table = _integers(np.random.default_rng(0).integers(48, 64, (40, (width * bits + 7) // 8 + 8)), "uint8")
        return lambda bags: bag.quantized_embedding_bag(table, bags, bits, width)

    for bits in (8, 4):
        for width in _WIDTHS:
            look_up, weighted = table_of(bits, width), _bags("mean", "float32")
            yield f"{bits} bits", [look_up(_bags("max", "float32"))]
            of_weights = functools.partial(
                lambda f, bags, weights: f(bags._replace(weights=weights)), look_up, weighted
            )
            yield f"{bits} bits", _with_gradients(of_weights, weighted.weights)
        yield f"many bags in {bits} bits", _large_lookups(table_of(bits, 64), "float32", 16)[:1]


def _batch_norm(dtype: str) -> Cases:
    for width, measures in itertools.product(_WIDTHS, (True, False)):
        weight, bias, mean, variance = (_numbers(_wide(dtype), width, low=1, seed=seed) for seed in range(4))
        norm = functools.partial(
            batch_norm.batch_norm, mean=mean, variance=variance, epsilon=1e-5, momentum=0.5, batch_statistics=measures
        )
        x = _numbers(dtype, 600, width)
        gradients = _with_gradients(functools.partial(lambda f, *each: f(*each).out, norm), x, weight, bias)
        yield f"{width} channels", [*gradients, *norm(x, weight, bias), batch_norm.moments(x)]


def _sites(grid: tuple[int, ...], count: int, repeats: bool = False) -> Tensor:
    keys = np.random.default_rng(count).choice(math.prod(grid), count, replace=repeats)
    return _integers(np.unravel_index(keys, grid), "int32")


def _sparse_conv(dtype: str) -> Cases:
    geometry = sparse_conv.Geometry((1, 2, 5, 9), (1, 2, 5, 4), (1, 1, 3), (1, 1, 2), (0, 0, 0), (1, 1, 1))
    fine = _sites(geometry.fine, 40)
    coarse = sparse_conv.output_sites(fine, geometry, transposed=False)
    neighbours = sparse_conv.neighbour_map(fine, coarse, geometry)
    # Each class of width, one that is padded, and narrow groups.
    shapes = [(16, 16, 1), (32, 32, 1), (64, 64, 1), (128, 128, 1), (9, 11, 1), (4, 6, 2)]
    kinds: tuple[sparse_conv.Kind, ...] = ("regular", "transposed")
    for (inputs, outputs, groups), kind in zip(shapes, itertools.cycle(kinds)):
        x = _numbers(dtype, (fine if kind == "regular" else coarse).shape[1], inputs)
        weight, bias = _numbers(dtype, *geometry.kernel, inputs // groups, outputs), _numbers(dtype, outputs)
        convolve = functools.partial(neighbours.convolve, kind=kind, groups=groups)
        scale, shift, mean, variance = (_numbers(_wide(dtype), outputs, low=1, seed=seed) for seed in range(4))
        then = sparse_block.Epilogue(scale, shift, mean, variance, 1e-5, relu=True)
        fused = sparse_block.block(neighbours, x, weight, bias, kind, groups, then)
        yield f"{inputs} to {outputs} channels", [*_with_gradients(convolve, x, weight, bias), fused]
    rows, offsets = (each.numpy() for each in neighbours.windows())
    windows = [np.sort(window[window >= 0]) for window in np.split(rows, offsets[1:])]  # A GPU's list −1 for none.
    yield "the map", [coarse, *windows]
    line = geometry._replace(coarse=geometry.fine, kernel=(1, 5, 9), stride=(1, 1, 1), padding=(0, 2, 4))
    convolve = functools.partial(
        sparse_conv.neighbour_map(fine, fine, line).convolve, bias=None, kind="submanifold", groups=1
    )
    yield "many taps", _with_gradients(convolve, _numbers(dtype, 40, 2), _numbers(dtype, *line.kernel, 2, 2))


def _sparse_tensor(dtype: str) -> Cases:
    op, grid = sparse_tensor, (2, 3, 4, 4)
    given, points = _sites(grid, 60, repeats=True), _numbers(dtype, 60, 3)
    groups, keep = op.group_sites(given, grid), _stored(np.arange(60) % 3, "bool")
    sites, bounds = groups.sites, ([0.5, 0.5, 0.75], [-1, -1, -1, 1, 1, 1])
    by_site = op.group_points(groups.group_of, sites)
    yield (
        "sites",
        [*groups, *op.group_samples(sites, 2), *by_site, op.find_rows(sites, grid, _integers(given.numpy().T))],
    )
    positions = _stored(given.numpy().T + np.array([0, 0.25, 0.5, 0.75]), _wide(dtype))
    yield "points", [op.cells(points, 0, *bounds), op.hard_cells(points, *bounds), *op.corners(sites, grid, positions)]
    for width in _WIDTHS:
        x, y, values = (_numbers(dtype, rows, width, seed=rows + n) for n, rows in enumerate((60, 60, sites.shape[1])))
        calls: list[tuple[Callable[..., Tensor], ...]] = [
            (op.relu, _numbers(dtype, 61, width)),
            (lambda x: op.prune(x, given, keep)[0], x),
            (lambda x: op.fill_voxels(x, groups, 2, 30)[0], x),
            (lambda x: op.pool(x, *by_site, mean=True), x),
            (lambda x, y: op.join(x, y, None, "concat"), x, y),
            (lambda x, y: op.join(x, y, None, "subtract"), x, y),
            (lambda x, y: op.join(x, y, None, "multiply"), x, y),
            (lambda x: op.to_dense(x, sites, grid, channels_first=True), values),
            (lambda x: op.to_dense(x, sites, grid, channels_first=False), values),
        ]
        for number, call in enumerate(calls):
            yield f"call {number} on {width} channels", _with_gradients(*call)
    yield "voxels", list(op.fill_voxels(points, groups, 2, 30))


_BY_OP = {
    "embedding_bag": _embedding_bag,
    "row_conv": _row_conv,
    "kl_div": _kl_div,
    "batch_norm": _batch_norm,
    "sparse_conv": _sparse_conv,
    "sparse_tensor": _sparse_tensor,
}
# Of the largest value. A float32 product that lost TF32's low parts would be off by 5e-4.
_TOLERANCES = {"float64": 1e-11, "float32": 1e-4, "float16": 3e-3, "bfloat16": 2e-2}


def _as_array(value: Any) -> np.ndarray:
    array = value.numpy() if is_tensor(value) else value
    return (array.astype(np.uint32) << 16).view(np.float32) if array.dtype == np.uint16 else array


def first_difference(op: str, device: str) -> str | None:
    """The first case in which the device's results are not the CPU's."""
    for dtype in ALL_FLOATS:
        results = []
        for place in (device, "cpu"):
            with eagerly_on(place), paddle.enable_grad():
                results.append([(name, _as_array(each)) for name, outs in _BY_OP[op](dtype) for each in outs])
        for (name, actual), (_, expected) in zip(*results):
            # A label of a half type gets a gradient of that type, which has only its precision.
            coarsest = max([dtype, *(half for half in HALF_PRECISION if half in name)], key=_TOLERANCES.__getitem__)
            allowed = _TOLERANCES[coarsest] * np.abs(expected).max(initial=0) * (expected.dtype.kind == "f")
            if actual.shape != expected.shape or not (np.abs(actual - expected.astype(float)) <= allowed).all():
                return f"{name}, in {dtype}"
    return None
