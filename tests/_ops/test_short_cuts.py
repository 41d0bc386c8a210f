"""A call that skips Paddle's entry, or our checks, gives what the usual way gives: the same bits, or the same error."""

from unittest import mock

import numpy as np
import paddle
import pytest
from helpers import bits, recording, tensor, twins
from samples import SAMPLES

from paddle_ext import nn
from paddle_ext._ops import kernels
from paddle_ext._paddle.tensors import is_coo
from paddle_ext.nn import functional as F


def usual_way():
    return mock.patch.object(kernels.library, "call_directly", None)


def outcome(call):
    try:
        outs = call()
    except (ValueError, TypeError, IndexError) as error:
        return type(error), str(error)
    outs = outs if isinstance(outs, tuple) else (outs,)
    return [(out.shape, out.stop_gradient, bits(out.values() if is_coo(out) else out)) for out in outs]


@pytest.mark.parametrize("sample", SAMPLES, ids=str)
def test_a_call_without_gradients_has_the_usual_bits(sample, rng):
    arrays = sample.draw(rng, False)

    @paddle.no_grad()
    def call():
        paddle.seed(0)
        return sample.call(**{name: tensor(a) for name, a in arrays.items()})

    with recording(kernels, "run_custom_op") as entries:
        direct = outcome(call)
    with usual_way():
        assert isinstance(direct, list) and direct == outcome(call) and not entries


def lookup(ids=((0, 1), (2, 2)), dtype="int64", table=lambda table: table, offsets=None, **options):
    weight = table(tensor(np.arange(12.0).reshape(3, 4), "float32"))
    return F.embedding_bag(tensor(np.array(ids), dtype), weight, offsets and tensor(offsets), **options)


def push(chunk=(2, 1, 3), history=(2, 2, 3), dtype="float32", view=lambda frames: frames, trains=False):
    paddle.seed(0)
    layer = nn.RowConv(3, 2)
    layer.weight.trainable = trains
    return layer.push(view(paddle.randn(chunk).astype(dtype)), paddle.randn(history))


CALLS = {
    "plain lookup": lookup,
    "plain padding": lambda: lookup(padding_idx=2),
    "padding from the end": lambda: lookup(padding_idx=-1),
    "padding past the table": lambda: lookup([[3]], padding_idx=3),
    "a bool for padding": lambda: lookup(padding_idx=True),
    "padding in a scalar table": lambda: lookup(table=lambda table: table.sum(), padding_idx=0),
    "plain weights": lambda: lookup(per_sample_weights=paddle.full([2, 2], 3.0), mode="sum"),
    "flat weights": lambda: lookup(per_sample_weights=paddle.ones([4])),
    "no weights at all": lambda: lookup(per_sample_weights=paddle.ones([0])),
    "half weights": lambda: lookup(per_sample_weights=paddle.ones([2, 2]).astype("float16")),
    "double weights": lambda: lookup(per_sample_weights=paddle.ones([2, 2], "float64")),
    "weights that train": lambda: lookup(per_sample_weights=tensor(np.ones([2, 2]), "float32", grad=True)),
    "weights with a maximum": lambda: lookup(per_sample_weights=paddle.ones([2, 2]), mode="max"),
    "int32 ids": lambda: lookup(dtype="int32"),
    "float ids": lambda: lookup(dtype="float32"),
    "bool ids": lambda: lookup(dtype="bool"),
    "an id too large": lambda: lookup([[3]]),
    "a negative id": lambda: lookup([[-1]]),
    "a scalar id": lambda: lookup(1),
    "flat ids": lambda: lookup([0, 1]),
    "offsets": lambda: lookup([0, 1], offsets=[0, 1]),
    "offsets that start late": lambda: lookup([0, 1], offsets=[1]),
    "offsets with a matrix": lambda: lookup(offsets=[0, 1]),
    "a matrix of offsets": lambda: lookup([0, 1], offsets=[[0, 1]]),
    "a last offset with a matrix": lambda: lookup(include_last_offset=True),
    "an unknown mode": lambda: lookup(mode="median"),
    "a transposed table": lambda: lookup(table=lambda table: table.T),
    "a sliced table": lambda: lookup([[0, 1]], table=lambda table: table[1:]),
    "a table of integers": lambda: lookup(table=lambda table: table.astype("int32")),
    "a table of rank 3": lambda: lookup(table=lambda table: table.unsqueeze(2)),
    "an array for a table": lambda: lookup(table=lambda table: table.numpy()),
    "plain push": push,
    "a filter that trains": lambda: push(trains=True),
    "a strided chunk": lambda: push((2, 4, 3), view=lambda frames: frames[:, ::2]),
    "a chunk of rank 2": lambda: push((2, 3)),
    "other channels": lambda: push((2, 1, 4), (2, 2, 4)),
    "another dtype": lambda: push(dtype="float64"),
    "a short history": lambda: push(history=(2, 1, 3)),
    "a history of other streams": lambda: push(history=(1, 2, 3)),
    "an empty history": lambda: push(history=(2, 0, 3)),
}


@pytest.mark.parametrize("name", CALLS)
def test_skipping_the_checks_changes_nothing(name):
    with recording(kernels, "call") as checked_calls:
        unchecked = outcome(CALLS[name])
    assert not (name.startswith("plain") and checked_calls)
    with usual_way():
        assert unchecked == outcome(CALLS[name])


def test_the_twins_short_cut_gives_no_second_derivative(rng):
    """Its gradient is a constant to autograd, so a second one would silently be 0."""
    student, teacher = tensor(rng.standard_normal((2, 5)), grad=True), tensor(rng.standard_normal((2, 5)))
    with twins(), pytest.raises((NotImplementedError, OSError, RuntimeError), match="grad op"):
        (grad,) = paddle.grad(F.kl_div_with_logits(student, teacher), student, create_graph=True)
        (grad.square().sum() + student.sum()).backward()
