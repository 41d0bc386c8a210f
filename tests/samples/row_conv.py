"""RowConv, whole and in chunks."""

from functools import partial

import numpy as np
import oracles
import paddle

from paddle_ext import nn
from paddle_ext._entry import graph_breaking
from paddle_ext.nn import functional as F

from .sample import Sample, holding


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
    out, history = holding(layers[weight.shape[1]], weight=weight, bias=bias).push(chunk, history, lengths)
    return _joined(out, history)


def _push():
    layers = {n: nn.RowConv(n, 2, "tanh", past_context_size=3, bias_attr=True) for n in (3, 84)}

    def draw(rng, large):
        streams, time, channels = (23, 11, 84) if large else (3, 4, 3)
        shapes = {"chunk": (streams, time), "history": (streams, 5), "weight": (6,), "bias": ()}
        arrays = {name: rng.standard_normal((*shape, channels)) / 2 for name, shape in shapes.items()}
        return arrays | {"lengths": np.resize([time, 0, 2, time - 1], streams)}

    differentiable, oracle = ("chunk", "history", "weight", "bias"), partial(oracles.push, act="tanh")
    return Sample("RowConv", "push", draw, partial(_call_push, layers), oracle, differentiable, half_precision=False)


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
]
