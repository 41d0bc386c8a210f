"""Throws wrong ranks, dtypes, sizes, ids, offsets, lengths and coordinates at everything public.

A call gives the oracle's result or a clear error.
"""

import inspect
import re
from functools import partial

import numpy as np
import oracles
import paddle
import pytest
from fuzzing import damage, fuzz
from helpers import close, cloud, coo, tensor
from hypothesis import given
from hypothesis import strategies as st
from samples import SAMPLES

import paddle_ext
from paddle_ext import nn, sparse
from paddle_ext._errors import Refusal
from paddle_ext._ops import kernels


def attempt(call):
    """The result, or None after a refusal that starts with an op's name."""
    try:
        return call()
    except Refusal as refusal:
        assert re.fullmatch(rf"[\w.]+: {re.escape(refusal.reason)}", str(refusal))
        return None


def test_an_internal_error_is_no_refusal(monkeypatch):
    monkeypatch.setattr(kernels, "call", lambda *inputs, **attributes: [])
    with pytest.raises(IndexError, match=r"^list index"):
        attempt(lambda: nn.functional.row_conv(paddle.ones([1, 1]), paddle.ones([1, 1])))


@pytest.mark.parametrize(
    "sample", [s for s in SAMPLES if not s.op.startswith(("BatchNorm", "Sequential", "Quantized", "RowConv"))], ids=str
)
def test_damaged_samples(sample):
    whole, refusals = sample.draw(np.random.default_rng(0), False), []

    def is_accepted(arrays):
        inputs = {n: tensor(a, grad=n in sample.differentiable and a.dtype.kind == "f") for n, a in arrays.items()}
        if (out := attempt(lambda: sample.call(**inputs))) is None:
            return False
        out = out.values() if out.is_sparse() else out
        close(out, sample.oracle(**arrays), 1e-5)
        if not out.stop_gradient:
            out.backward(paddle.ones_like(out))
        return True

    @fuzz()
    @given(data=st.data())
    def check(data):
        name = data.draw(st.sampled_from(sorted(whole)))
        refusals.append(not is_accepted(whole | {name: damage(data, whole[name])}))

    check()
    assert any(refusals) and is_accepted(whole)


def junk():
    grid = (2, 4, 4, 4)
    indices, values = cloud(np.random.default_rng(0), grid, 9, 2)
    return [
        *(
            None,
            True,
            -1,
            0,
            1,
            2,
            3,
            2**70,
            0.5,
            float("nan"),
            "sum",
            "SAME",
            "",
            [],
            [1, 1, 1],
            [0, 0, 0, 2, 2, 2],
            [(2, 2)],
            {},
        ),
        *(
            tensor(np.ones(shape, dtype))
            for shape in ((), (2,), (0, 2), (2, 2), (9, 3))
            for dtype in ("float32", "int64")
        ),
        tensor(np.ones((1, 3, 1, 2, 2), "float32")),
        np.ones((2, 2)),
        coo(indices, values.astype("float32"), grid),
        coo(indices[:2], values.astype("float32"), grid[:2]),
        paddle.eye(2).to_sparse_csr(),
    ]


def valid_calls():
    """Every public callable and method, with arguments that it accepts."""
    *_, weight, _, x, _, _ = junk()
    ids, table, frames = tensor([[0, 1]]), paddle.ones([2, 2]), paddle.ones([1, 2, 2])
    flat = coo(np.array([[0], [1], [2]]), np.ones((1, 2), "float32"), (2, 4, 4))
    F, SF, S = nn.functional, sparse.nn.functional, sparse.nn
    functions = [
        (F.embedding_bag, ids, table),
        (F.row_conv, frames, table),
        (F.kl_div, table, table),
        (F.kl_div_with_logits, table, table),
        (F.js_div_with_logits, table, table),
        (F.kl_div_with_top_k, table, table[:, :1].astype("int64") * 0, table[:, :1] * 0),
        (F.linear_distillation_loss, table, table, table, table),
        *((f, x, weight) for f in (SF.conv3d, SF.subm_conv3d, SF.conv3d_transpose)),
        *((f, flat, weight[:, :, 0]) for f in (SF.conv2d, SF.subm_conv2d)),
        (SF.max_pool3d, x, 2),
        (SF.relu, x),
        (sparse.sparse_coo_tensor, ids, table),
        *((f, x, x) for f in (sparse.add, sparse.subtract, sparse.multiply)),
        (sparse.prune, x, x.values()[:, 0] > 0),
        (sparse.to_dense, x),
        (sparse.hard_voxelize, paddle.ones([9, 3]), 1, [0, 0, 0, 2, 2, 2], 2, 2),
        (sparse.load_spconv, S.ReLU(), {}),
        (sparse.concat, [x, x]),
        (sparse.with_values, x, x.values()),
        (sparse.voxelize, paddle.ones([9, 3]), 1, [0, 0, 0, 2, 2, 2]),
        (sparse.devoxelize, x, ids[0]),
        (sparse.find_rows, x, tensor([[0, 1, 1, 1]])),
        (sparse.pool_points, table, ids[0], x),
        (sparse.interpolate, x, paddle.ones([1, 4])),
        (nn.EmbeddingBag.from_pretrained, table),
        (nn.QuantizedEmbeddingBag.from_float, nn.EmbeddingBag(2, 2)),
        (nn.QuantizedEmbeddingBagCollection.from_float, nn.EmbeddingBagCollection([(2, 2)])),
        (nn.RowConv(2, 2).step, frames),
        (nn.RowConv(2, 2).push, frames),
        (nn.RowConv(2, 2).flush, frames),
        (nn.RowConv(2, 2).initial_state, 1),
    ]
    layers = [
        (nn.EmbeddingBag, (2, 2), (ids,)),
        (nn.QuantizedEmbeddingBag, (2, 2), (ids,)),
        (nn.EmbeddingBagCollection, ([(2, 2)],), (ids[0], tensor([0, 2]))),
        (nn.QuantizedEmbeddingBagCollection, ([(2, 2)],), (ids[0], tensor([0, 2]))),
        (nn.RowConv, (2, 1), (frames,)),
        (nn.KLDivLoss, (), (table, table)),
        *((layer, (2, 2, 3), (x,)) for layer in (S.Conv3D, S.SubmConv3D, S.Conv3DTranspose)),
        *((layer, (2,), (x,)) for layer in (S.BatchNorm, S.SyncBatchNorm, S.MaxPool3D, S.AvgPool3D)),
        *((layer, (2, 2, 3), (flat,)) for layer in (S.Conv2D, S.SubmConv2D, S.Conv2DTranspose)),
        *((layer, (2,), (flat,)) for layer in (S.MaxPool2D, S.AvgPool2D)),
        *((layer, (), (x,)) for layer in (S.ReLU, S.GlobalAvgPool3D, S.GlobalMaxPool3D)),
    ]
    calls = [(function, arguments, None) for function, *arguments in functions] + layers
    return calls + [(layer(*arguments).forward, inputs, None) for layer, arguments, inputs in layers]


@pytest.mark.parametrize(
    ("function", "arguments", "inputs"), valid_calls(), ids=lambda v: getattr(v, "__qualname__", "")
)
def test_every_argument_meets_every_kind_of_junk(function, arguments, inputs):
    signature, values = inspect.signature(function), junk()
    valid = signature.bind(*arguments).arguments
    assert function(**valid) is not None
    passed_to_paddle = {"name", "weight_attr", "bias_attr", "dtype", "place", "name_scope", "options", "args", "kwargs"}
    for name in set(signature.parameters) - passed_to_paddle:
        results = [attempt(partial(function, **{**valid, name: value})) for value in values]
        if inputs:
            results = [None if layer is None else attempt(partial(layer, *inputs)) for layer in results]
        has_no_effect = name == "key" or (function, name) == (sparse.nn.SyncBatchNorm, "data_format")
        assert has_no_effect or any(result is None for result in results), f"{name} takes anything"


@fuzz(5)
@given(data=st.data())
def test_random_convolutions(data):
    def axes(low, high):
        return data.draw(st.lists(st.integers(low, high), min_size=3, max_size=3))

    rng, grid = np.random.default_rng(data.draw(st.integers(0, 99))), (2, *axes(1, 9))
    kernel, stride, dilation, pairs = axes(1, 7), axes(1, 4), axes(1, 2), list(zip(axes(0, 6), axes(0, 6)))
    (indices, values), weight = (
        cloud(rng, grid, data.draw(st.integers(0, 300)), 2, True),
        rng.standard_normal((*kernel, 2, 3)),
    )
    x = coo(indices, values, grid)
    out = attempt(lambda: paddle_ext.sparse.nn.functional.conv3d(x, tensor(weight), None, stride, pairs, dilation))
    assert (out is None) == any(n + sum(p) <= (k - 1) * d for n, p, k, d in zip(grid[1:], pairs, kernel, dilation))
    if out is not None:
        sites, expected, _ = oracles.conv3d(indices, values, grid, weight, 0, stride, pairs, dilation)
        assert out.indices().tolist() == sites.tolist()
        close(out.values(), expected, 1e-10)


@fuzz(5)
@given(st.lists(st.integers(0, 120), max_size=4), st.integers(1, 130), st.sampled_from([1, 17, 300]), st.floats(0, 1))
def test_random_sequences(lengths, taps, channels, share_of_past):
    """The output is linear in x and in the weight, so each gradient's product with its input is Σ out·r."""
    rng = np.random.default_rng(0)
    x, weight, r = (rng.standard_normal((rows, channels)) for rows in (sum(lengths), taps, sum(lengths)))
    past = {"past_context_size": round(share_of_past * (taps - 1))}
    leaves, expected = [tensor(x, grad=True), tensor(weight, grad=True)], oracles.row_conv(x, weight, lengths, **past)
    out = nn.functional.row_conv(*leaves, lengths, **past)
    out.backward(tensor(r))
    close(out, expected, 1e-10)
    for leaf, values in zip(leaves, (x, weight)):
        close((leaf.grad.numpy() * values).sum(0), (expected * r).sum(0), 1e-9)
