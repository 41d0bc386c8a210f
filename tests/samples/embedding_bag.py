"""Bags and collections, in floats and quantised."""

from functools import partial

import numpy as np
import oracles
import paddle

from paddle_ext import nn
from paddle_ext.nn import functional as F

from .sample import Sample, holding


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
        "embedding_bag",
        "max_norm",
        draw,
        partial(plain.call, max_norm=limit),
        oracle,
        (),
        half_precision=False,
        captured=True,
    )


def _call_collection(layer, ids, offsets, first, second, weights=None):
    return holding(layer, **{"weights.0": first, "weights.1": second})(ids, offsets, weights)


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
        half_precision=False,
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
    return Sample("QuantizedEmbeddingBagCollection", str(bits), draw, call, oracle, ("weights",), half_precision=False)


SAMPLES = [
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
]
