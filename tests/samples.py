"""One record per op and option. The common tests run each through outputs, gradients, dtypes, back ends, graphs,
instruction sets and thread counts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import emulated_gpu
import numpy as np
import oracles
import paddle
from helpers import cloud, coo

from paddle_ext import nn, sparse
from paddle_ext._entry import graph_breaking
from paddle_ext.nn import functional as F
from paddle_ext.sparse.nn import functional as SF


@dataclass
class Sample:
    op: str
    variant: str
    draw: Callable
    """(rng, large) -> arrays by name. Large inputs are ragged, and big enough for several tasks."""
    call: Callable
    """Tensors by name -> a dense tensor, or a sparse one whose values are checked. If default to_static runs it
    eagerly it must not be a closure, in which tracing cannot resume."""
    oracle: Callable
    differentiable: tuple[str, ...]
    halves: bool = True
    captured: bool = False
    """Whether default to_static puts it in a graph."""

    def __str__(self):
        return f"{self.op}-{self.variant}"


def _row_conv(variant, shape, large_shape, taps, lengths=None, act=None, past=0):
    def draw(rng, large):
        size = large_shape if large else shape
        arrays = {"x": rng.standard_normal(size), "weight": rng.standard_normal((taps, size[-1])) / taps**0.5}
        arrays |= {"bias": rng.standard_normal(size[-1])} if past else {}
        return arrays | ({"lengths": np.array(lengths[large])} if lengths else {})

    calls = (partial(function, act=act, past_context_size=past) for function in (F.row_conv, oracles.row_conv))
    return Sample("row_conv", variant, draw, *calls, ("x", "weight", *["bias"] * bool(past)), captured=True)


@graph_breaking("concat")  # On a plug-in device, Paddle cannot differentiate a graph's concat.
def _joined(out, history):
    return paddle.concat([out, history], 1)


def _call_push(layers, chunk, history, weight, bias, lengths):
    out, history = _holding(layers[weight.shape[1]], weight=weight, bias=bias).push(chunk, history, lengths)
    return _joined(out, history)


def _push():
    layers = {n: nn.RowConv(n, 2, "tanh", past_context_size=3, bias_attr=True) for n in (3, 84)}

    def draw(rng, large):
        streams, time, channels = (23, 11, 84) if large else (3, 4, 3)
        shapes = {"chunk": (streams, time), "history": (streams, 5), "weight": (6,), "bias": ()}
        arrays = {name: rng.standard_normal((*shape, channels)) / 2 for name, shape in shapes.items()}
        return arrays | {"lengths": np.resize([time, 0, 2, time - 1], streams)}

    differentiable, oracle = ("chunk", "history", "weight", "bias"), partial(oracles.push, act="tanh")
    return Sample("RowConv", "push", draw, partial(_call_push, layers), oracle, differentiable, halves=False)


def _kl_div(reduction, log_target):
    def draw(rng, large):
        input, label = oracles.log_softmax(rng.standard_normal((2, *((37, 3001) if large else (3, 7)))))
        return {"input": input, "label": label if log_target else np.exp(label)}

    options = {"reduction": reduction, "log_target": log_target}
    calls = partial(F.kl_div, label_grad=True, **options), partial(oracles.kl_div, **options)
    variant = f"{reduction}-{'log' if log_target else 'prob'}"
    return Sample("kl_div", variant, draw, *calls, ("input", "label"), captured=True)


def _logits(reduction, masked, gap, **beta):
    def draw(rng, large):
        shape = (5, 7, 4999) if large else (2, 3, 5)
        input = 2 * rng.standard_normal(shape)
        arrays = {"input": input, "label": input + gap * rng.standard_normal(shape)}
        return arrays | ({"mask": np.arange(np.prod(shape[:2])).reshape(shape[:2]) % 3 > 0} if masked else {})

    op, options = "js_div_with_logits" if beta else "kl_div_with_logits", {"reduction": reduction, "temperature": 1.7}
    calls = (
        partial(getattr(F, op), label_grad=True, **options, **beta),
        partial(getattr(oracles, op), **options, **beta),
    )
    variant = "-".join([reduction, f"gap{gap}", *map(str, beta.values())])
    return Sample(op, variant, draw, *calls, ("input", "label"), captured=True)


def _bags(rng, bags, longest, rows):
    offsets = np.concatenate([[0], rng.integers(0, longest, bags).cumsum()])
    return (rows ** rng.random(offsets[-1]) - 1).astype(np.int64), offsets


def _embedding_bag(mode, weighted=False, grid=False, **options):
    def draw(rng, large):
        rows, dim = (3000, 147) if large else (7, 3)
        ids, offsets = _bags(rng, *((700, 30) if large else (6, 5)), rows)
        arrays = {
            "x": ids[: len(ids) // 4 * 4].reshape(2, 2, -1) if grid else ids,
            "weight": rng.standard_normal((rows, dim)),
        }
        arrays |= {} if grid else {"offsets": offsets if options.get("include_last_offset") else offsets[:-1]}
        return arrays | ({"per_sample_weights": rng.uniform(0.5, 2, arrays["x"].shape)} if weighted else {})

    calls = (partial(function, mode=mode, **options) for function in (F.embedding_bag, oracles.embedding_bag))
    variant = "-".join([mode, *["weighted"] * weighted, *["grid"] * grid, *options])
    differentiable = ("weight", "per_sample_weights") if weighted else ("weight",)
    return Sample("embedding_bag", variant, draw, *calls, differentiable, captured=True)


def _max_norm(limit):
    """The gradient ignores the rescaling, so it is not the output's slope. It is checked in test_embedding_bag.py."""
    plain = _embedding_bag("sum")

    def draw(rng, large):
        arrays = plain.draw(rng, large)
        norms = np.linalg.norm(arrays["weight"], axis=1, keepdims=True)
        arrays["weight"] *= limit / norms * np.resize([0.5, 2], norms.shape)
        return arrays

    def oracle(x, weight, offsets):
        norms = np.linalg.norm(weight.astype(np.float64), axis=1, keepdims=True)
        return plain.oracle(x, np.where(norms > limit, weight * limit / (norms + 1e-7), weight), offsets)

    return Sample(
        "embedding_bag", "max_norm", draw, partial(plain.call, max_norm=limit), oracle, (), halves=False, captured=True
    )


def _holding(layer, **tensors):
    """Makes a layer compute with these tensors in place of its own."""
    for name, value in tensors.items():
        layer._parameters[name] = value
    return layer


def _call_collection(layer, ids, offsets, first, second, weights=None):
    return _holding(layer, **{"weights.0": first, "weights.1": second})(ids, offsets, weights)


def _collection(mode, weighted, **options):
    call = partial(_call_collection, nn.EmbeddingBagCollection([(5, 1)] * 2, mode, **options))

    def draw(rng, large):
        rows = 2000 if large else 5
        ids, offsets = _bags(rng, *((900, 20) if large else (6, 4)), rows)
        tables = {
            "first": rng.standard_normal((rows, 3)),
            "second": rng.standard_normal((rows + 1, 70 if large else 2)),
        }
        return {"ids": ids, "offsets": offsets, **tables} | (
            {"weights": rng.uniform(0.5, 2, len(ids))} if weighted else {}
        )

    def oracle(ids, offsets, first, second, weights=None):
        return oracles.collection(ids, offsets, [first, second], weights, mode, **options)

    return Sample(
        "EmbeddingBagCollection",
        mode if isinstance(mode, str) else "-".join(mode),
        draw,
        call,
        oracle,
        ("first", "second", *["weights"] * weighted),
    )


# Every sample has one of these grids, so that a graph can hold it.
GRID, PLANE = (3, 9, 16, 21), (3, 40, 45)


def _cloud(rng, large, channels, grid=GRID):
    """With duplicates."""
    corner, points = ((2, 3, 3, 4) if grid == GRID else (2, 4, 5)), 14
    if large:  # On the emulator, several warps are enough.
        corner, points = ((2, 4, 5, 9) if grid == GRID else (2, 12, 15), 110) if emulated_gpu.ACTIVE else (grid, 2500)
    indices, values = cloud(rng, corner, points, channels, duplicates=True)
    return {"indices": indices, "values": values}


def _coo(indices, values, grid=None):
    return coo(indices, values, grid or GRID, grad=not values.stop_gradient)


def _flat(oracle, indices, values, **parameters):
    """A 3-D oracle, for a 2-D tensor."""
    if "weight" in parameters:
        parameters["weight"] = parameters["weight"][None]
    return oracle(oracles.at_depth_one(indices), values, **parameters)


def _groups(values, weight):
    return max(1, values.shape[-1] // max(1, weight.shape[-2]))


def _call_conv(call, grid, indices, values, weight, bias):
    return call(_coo(indices, values, grid), weight, bias, groups=_groups(values, weight))


def _conv(op, variant, kernel, small, large_channels, call, oracle):
    """Channels are (in, out, groups)."""
    grid = GRID if len(kernel) == 3 else PLANE

    def draw(rng, large):
        cin, cout, groups = large_channels if large else small
        weight = rng.standard_normal((*kernel, cin // groups, cout)) / cin**0.5
        return _cloud(rng, large, cin, grid) | {"weight": weight, "bias": rng.standard_normal(cout)}

    def expected(indices, values, weight, bias):
        return oracle(indices, values, weight=weight, bias=bias, groups=_groups(values, weight))[1]

    return Sample(op, variant, draw, partial(_call_conv, call, grid), expected, ("values", "weight", "bias"))


def _transpose_like(x, weight, bias, groups):
    coarse = SF.max_pool3d(x, 3, 2, 1)
    return SF.conv3d_transpose(coarse, weight, bias, 2, 1, groups=groups, like=x)


def _transpose_like_oracle(indices, values, **parameters):
    coarse = oracles.max_pool3d(indices, values, GRID, 3, 2, [(1, 1)] * 3)[:2]
    sites = oracles.merge_duplicates(indices, values)[0]
    return oracles.conv3d_transpose(*coarse, GRID, stride=2, before=1, sites=sites, **parameters)


_UP = sparse.nn.Conv2DTranspose(1, 1, 1, stride=[2, 3], padding=[0, 1])


def _transpose_2d(x, weight, bias, groups):
    return _holding(_UP, weight=weight, bias=bias)(x)


def _call_block(models, indices, values, weight, bias, scale, shift, mean, variance):
    model = models[weight.shape[-1]]
    _holding(model[0], weight=weight, bias=bias)
    _holding(model[1], weight=scale, bias=shift, _mean=mean, _variance=variance)
    return model(_coo(indices, values))


def _block(relu):
    """Convolution, BatchNorm and perhaps ReLU, as the one kernel of `eval()`."""
    conv = partial(sparse.nn.SubmConv3D, 1, 1, 1) if relu else partial(sparse.nn.Conv3D, 1, 1, 1, stride=2)
    models = {n: sparse.nn.Sequential(conv(), sparse.nn.BatchNorm(n), *[sparse.nn.ReLU()] * relu) for n in (3, 75)}
    for model in models.values():
        model.eval()

    def draw(rng, large):
        cin, cout = (19, 75) if large else (2, 3)
        vectors = dict(zip(["scale", "shift", "mean", "variance"], rng.uniform(0.5, 2, (4, cout))))
        weight = rng.standard_normal((1, 3, 3, cin, cout)) / cin**0.5
        return _cloud(rng, large, cin) | {"weight": weight, "bias": rng.standard_normal(cout)} | vectors

    def oracle(indices, values, weight, bias, scale, shift, mean, variance):
        convolve = oracles.subm_conv3d if relu else partial(oracles.conv3d, stride=2)
        out = oracles.batch_norm(convolve(indices, values, GRID, weight, bias)[1], scale, shift, mean, variance)
        return np.maximum(out, 0) if relu else out

    # Half types round between the three; test_sparse_networks.py holds them to the bits of the three apart.
    differentiable, call = ("values", "weight", "bias", "scale", "shift"), partial(_call_block, models)
    return Sample("Sequential", "relu" if relu else "strided", draw, call, oracle, differentiable, halves=False)


def _call_batch_norm(layers, training, indices, values, weight, bias, mean, variance):
    layer = _holding(layers[values.shape[1]], weight=weight, bias=bias, _mean=mean * 1, _variance=variance * 1)
    layer.training = training
    return layer(_coo(indices, values))


def _batch_norm(training):
    call = partial(_call_batch_norm, {channels: sparse.nn.BatchNorm(channels) for channels in (3, 75)}, training)

    def draw(rng, large):
        channels = 75 if large else 3
        parameters = dict(zip(["weight", "bias", "mean", "variance"], rng.uniform(0.5, 2, (4, channels))))
        return _cloud(rng, large, channels) | parameters

    def oracle(indices, values, weight, bias, mean, variance):
        statistics = () if training else (mean, variance)
        return oracles.batch_norm(oracles.merge_duplicates(indices, values)[1], weight, bias, *statistics)

    return Sample("BatchNorm", "train" if training else "eval", draw, call, oracle, ("values", "weight", "bias"))


def _call_unary(call, grid, indices, values):
    return call(_coo(indices, values, grid))


def _unary(op, call, oracle, grid=GRID, variant="plain"):
    def draw(rng, large):
        return _cloud(rng, large, 37 if large else 2, grid)

    return Sample(op, variant, draw, partial(_call_unary, call, grid), oracle, ("values",))


def _pool(op, oracle):
    layer = getattr(sparse.nn, op)(3, 2, 1)
    if op.endswith("3D"):
        return _unary(op, layer, lambda **x: oracle(**x, grid=GRID, kernel=3, stride=2, pairs=[(1, 1)] * 3)[1])
    window = {"grid": _SLAB, "kernel": [1, 3, 3], "stride": 2, "pairs": [(0, 0), (1, 1), (1, 1)]}
    return _unary(op, layer, lambda **x: _flat(oracle, **x, **window)[1], PLANE)


def _to_dense(channels_first, grid):
    def oracle(indices, values):
        dense = oracles.densify(indices, values, grid)[0]
        return np.moveaxis(dense, -1, 1) if channels_first else dense

    call = partial(sparse.to_dense, channels_first=channels_first)
    return _unary("to_dense", call, oracle, grid, "first" if channels_first else "last")


def _call_prune(indices, values):
    x = _coo(indices, values)
    return sparse.prune(x, x.indices()[3].astype("int64") % 3 > 0)


def _prune():
    def oracle(indices, values):
        sites, values = _merged(indices, values)
        return values[sites[3] % 3 > 0]

    return replace(_unary("prune", None, oracle), call=_call_prune)


def _call_join(how, grid, indices, values, other_indices, other):
    x, y = _coo(indices, values, grid), _coo(other_indices, other, grid)
    return sparse.concat([x, y]) if how == "concat" else getattr(sparse, how)(x, y)


def _join(how, same_sites):
    grid = GRID if same_sites or how == "add" else PLANE

    def draw(rng, large):
        first, second = (_cloud(rng, large, 37 if large else 2, grid) for _ in range(2))
        return first | {"other_indices": (first if same_sites else second)["indices"], "other": second["values"]}

    def oracle(indices, values, other_indices, other):
        return oracles.join((indices, values), (other_indices, other), grid, how)[1]

    variant = "same" if same_sites else "apart"
    return Sample(how, variant, draw, partial(_call_join, how, grid), oracle, ("values", "other"))


def _call_hard_voxelize(limits, points):
    return sparse.hard_voxelize(points, *limits)[0]


def _hard_voxelize():
    limits = [0.5, 0.25, 1.0], [-1, -1, -1, 1, 2, 1], 3, 50

    def draw(rng, large):
        return {"points": (rng.integers(-18, 18, (6000, 7) if large else (16, 4)) + 0.5) / 16}

    def oracle(points):
        return oracles.hard_voxelize(points, *limits)[0]

    return Sample("hard_voxelize", "plain", draw, partial(_call_hard_voxelize, limits), oracle, ("points",))


def _call_voxelize(size, bounds, reduce, back, points, features):
    x, rows = sparse.voxelize([points[:5], points[5:]], size, bounds, features, reduce)
    return sparse.devoxelize(x, rows) if back else x


def _voxelize(reduce, back):
    size, bounds = [0.5, 0.5, 1.0], [-1, -1, -1, 1, 2, 1]
    call = partial(_call_voxelize, size, bounds, reduce, back)

    def draw(rng, large):
        count = 6000 if large else 16
        return {
            "points": rng.integers(-70, 70, (count, 4)) / 64,
            "features": rng.standard_normal((count, 37 if large else 2)),
        }

    def oracle(points, features):
        _, values, rows = oracles.voxelize([points[:5], points[5:]], size, bounds, features, reduce)
        return values[rows] * (rows >= 0)[:, None] if back else values

    return Sample("devoxelize" if back else "voxelize", reduce, draw, call, oracle, ("features",))


def _quantized(bits, mode):
    layers = {}
    for rows, dim in ((7, 3), (3000, 147)):
        table = paddle.to_tensor(np.random.default_rng(1).standard_normal((rows, dim), np.float32))
        layers[dim == 147] = nn.QuantizedEmbeddingBag.from_float(
            nn.EmbeddingBag.from_pretrained(table, mode=mode), bits
        )
    by_width = {layer.weight.shape[1]: layer for layer in layers.values()}

    def draw(rng, large):
        ids, offsets = _bags(rng, *((700, 30) if large else (6, 5)), 3000 if large else 7)
        arrays = {"x": ids, "offsets": offsets[:-1], "packed": layers[large].weight.numpy()}
        return arrays | ({} if mode == "max" else {"weights": rng.uniform(0.5, 2, len(ids))})

    def call(x, offsets, packed, weights=None):
        # Tracing takes `weights is None` for a branch on a tensor's value.
        given = weights.astype("float32") if mode != "max" else None
        return by_width[packed.shape[1]](x, offsets, given)

    def oracle(x, offsets, packed, weights=None):
        table = oracles.dequantize(packed, by_width[packed.shape[1]]._dim, bits)
        return oracles.embedding_bag(x, table, offsets, weights, mode)

    return Sample(
        "QuantizedEmbeddingBag",
        f"{bits}-{mode}",
        draw,
        call,
        oracle,
        () if mode == "max" else ("weights",),
        halves=False,
        captured=True,
    )


def _call_quantized_collection(layers, ids, offsets, packed, weights):
    return layers[packed.shape[1]](ids, offsets, weights.astype("float32"))


def _quantized_collection(bits):
    options, layers = {"mode": ["sum", "mean", "sqrtn"], "features": [1, 0, 1], "padding_idx": [2, None]}, []
    for shapes in ([(7, 3), (8, 2)], [(2000, 147), (2001, 24)]):
        trained = nn.EmbeddingBagCollection(shapes, **options)
        for seed, table in enumerate(trained.weights):
            table.set_value(np.random.default_rng(seed).standard_normal(table.shape, np.float32))
        layers.append(nn.QuantizedEmbeddingBagCollection.from_float(trained, bits))
    by_width = {layer.weights[0].shape[1]: layer for layer in layers}

    def draw(rng, large):
        ids, offsets = _bags(rng, *((900, 20, 2000) if large else (6, 4, 7)))
        packed = layers[large].weights[0].numpy()
        return {"ids": ids, "offsets": offsets, "packed": packed, "weights": rng.uniform(0.5, 2, len(ids))}

    def oracle(ids, offsets, packed, weights):
        layer = by_width[packed.shape[1]]
        tables = [oracles.dequantize(table.numpy(), dim, bits) for table, dim in zip(layer.weights, layer._dims)]
        return oracles.collection(ids, offsets, tables, weights, **options)

    call = partial(_call_quantized_collection, by_width)
    return Sample("QuantizedEmbeddingBagCollection", str(bits), draw, call, oracle, ("weights",), halves=False)


_subm = partial(oracles.subm_conv3d, grid=GRID)
_merged = oracles.merge_duplicates
_SLAB = (PLANE[0], 1, *PLANE[1:])

SAMPLES = [
    _row_conv("padded", (2, 6, 3), (3, 131, 301), 3),
    _row_conv("long-context", (1, 4, 2), (2, 110, 19), 70),
    _row_conv("no-context", (2, 3, 2), (2, 100, 40), 1),
    _row_conv("packed", (7, 3), (400, 161), 5, lengths=([3, 0, 4], [1, 199, 0, 200])),
    *(_row_conv(act, (2, 5, 3), (3, 131, 301), 9, ([5, 2], [131, 0, 77]), act) for act in oracles.ACTIVATIONS if act),
    _row_conv("causal", (2, 5, 3), (3, 131, 44), 4, ([5, 2], [131, 0, 77]), "silu", past=3),
    _row_conv("both-sides", (7, 3), (400, 70), 21, ([3, 0, 4], [1, 199, 0, 200]), past=13),
    _row_conv("long-past", (1, 4, 2), (2, 210, 19), 70, act="tanh", past=60),
    _push(),
    *(_kl_div(reduction, log) for reduction in ("none", "sum", "mean", "batchmean") for log in (False, True)),
    _logits("mean", True, 2.0),
    _logits("sum", False, 0.1),
    _logits("none", True, 0.5),
    _logits("mean", True, 2.0, beta=0.3),
    _logits("sum", False, 0.3, beta=0.9),
    _logits("none", True, 1.0, beta=1.0),
    *(_embedding_bag(mode) for mode in ("sum", "mean", "sqrtn", "max", "min")),
    *(_embedding_bag(mode, sparse=True, padding_idx=1) for mode in ("sum", "mean", "sqrtn", "max", "min")),
    *(
        _embedding_bag(mode, weighted=True, padding_idx=0, include_last_offset=True)
        for mode in ("sum", "mean", "sqrtn")
    ),
    _embedding_bag("mean", weighted=True, grid=True, sparse=True),
    _embedding_bag("max", grid=True, padding_idx=-1),
    _max_norm(1.5),
    _collection("sqrtn", True),
    _collection("max", False),
    _collection(["mean", "sum", "sqrtn"], True, features=[1, 0, 1], padding_idx=[None, 1]),
    _collection(["max", "mean", "sum"], False, features=[0, 1, 0], padding_idx=[0, None]),
    *(_quantized_collection(bits) for bits in (8, 4)),
    *(_quantized(bits, mode) for bits in (8, 4) for mode in ("mean", "max")),
    _batch_norm(True),
    _batch_norm(False),
    _conv("subm_conv3d", "plain", (3, 3, 3), (2, 1, 1), (19, 75, 1), SF.subm_conv3d, _subm),
    _conv("subm_conv3d", "depthwise", (1, 3, 5), (2, 2, 2), (37, 37, 37), SF.subm_conv3d, _subm),
    _conv(
        "subm_conv3d",
        "dilated",
        (3, 1, 3),
        (1, 2, 1),
        (5, 24, 1),
        partial(SF.subm_conv3d, dilation=2),
        partial(_subm, dilation=2),
    ),
    _conv(
        "conv3d",
        "strided-groups",
        (3, 2, 2),
        (2, 4, 2),
        (18, 57, 3),
        partial(SF.conv3d, stride=[2, 1, 3], padding=[1, 0, 0, 1, 2, 1]),
        partial(oracles.conv3d, grid=GRID, stride=[2, 1, 3], pairs=[(1, 0), (0, 1), (2, 1)]),
    ),
    _conv(
        "conv3d_transpose",
        "reached",
        (1, 2, 3),
        (2, 2, 1),
        (20, 10, 2),
        partial(SF.conv3d_transpose, stride=2, padding=[0, 0, 1], output_padding=1),
        partial(oracles.conv3d_transpose, fine=(3, 18, 33, 42), stride=2, before=np.array([0, 0, 1])),
    ),
    # In a half type, the pool would sum gradients that the convolution has rounded.
    replace(
        _conv("conv3d_transpose", "like", (3, 3, 3), (2, 1, 1), (6, 17, 1), _transpose_like, _transpose_like_oracle),
        halves=False,
    ),
    _conv(
        "subm_conv2d",
        "plain",
        (3, 5),
        (2, 1, 1),
        (19, 40, 1),
        SF.subm_conv2d,
        partial(_flat, partial(_subm, grid=_SLAB)),
    ),
    _conv(
        "conv2d",
        "strided-groups",
        (3, 2),
        (2, 4, 2),
        (18, 24, 3),
        partial(SF.conv2d, stride=[2, 3], padding=[1, 0, 2, 1]),
        partial(_flat, partial(oracles.conv3d, grid=_SLAB, stride=[1, 2, 3], pairs=[(0, 0), (1, 0), (2, 1)])),
    ),
    _conv(
        "Conv2DTranspose",
        "reached",
        (2, 3),
        (2, 2, 1),
        (20, 10, 1),
        _transpose_2d,
        partial(_flat, partial(oracles.conv3d_transpose, fine=(3, 1, 80, 133), stride=[1, 2, 3], before=[0, 0, 1])),
    ),
    _block(relu=True),
    _block(relu=False),
    _to_dense(True, GRID),
    _to_dense(False, PLANE),
    _prune(),
    _hard_voxelize(),
    _unary("sparse_coo_tensor", lambda x: x, lambda **x: _merged(**x)[1]),
    _unary("ReLU", sparse.nn.ReLU(), lambda **x: np.maximum(_merged(**x)[1], 0)),
    _unary("with_values", lambda x: sparse.with_values(x, x.values() * 2), lambda **x: 2 * _merged(**x)[1]),
    *(_pool(f"MaxPool{rank}D", oracles.max_pool3d) for rank in (2, 3)),
    *(_pool(f"AvgPool{rank}D", oracles.avg_pool3d) for rank in (2, 3)),
    _unary("GlobalAvgPool3D", sparse.nn.GlobalAvgPool3D(), partial(oracles.global_pool, batch=GRID[0], reduce=np.mean)),
    _unary("GlobalMaxPool3D", sparse.nn.GlobalMaxPool3D(), partial(oracles.global_pool, batch=GRID[0], reduce=np.max)),
    *(_join(how, same) for how in ("add", "subtract", "multiply", "concat") for same in (False, True)),
    *(_voxelize(reduce, back=False) for reduce in ("mean", "max", "sum")),
    _voxelize("mean", back=True),
]
