import numpy as np
import oracles
import paddle
import pytest
from helpers import array, bits, close, tensor

from paddle_ext import nn
from paddle_ext.nn.functional import row_conv

pytestmark = pytest.mark.usefixtures("backend")
X, WEIGHT = [[1.0], [2.0], [3.0], [4.0]], [[1.0], [10.0], [100.0]]


def test_one_sequence():
    x, weight = tensor(X, grad=True), tensor(WEIGHT, grad=True)
    out = row_conv(x, weight)
    out.sum().backward()
    assert [t.flatten().tolist() for t in (out, x.grad, weight.grad)] == [
        [321, 432, 43, 4],
        [1, 11, 111, 111],
        [10, 9, 7],
    ]


@pytest.mark.parametrize("convert", [list, tuple, np.array, tensor])
def test_packed(convert):
    assert row_conv(tensor(X), tensor(WEIGHT), convert([3, 1])).flatten().tolist() == [321, 32, 3, 4]


def test_the_layer_keeps_its_filter_which_scales_with_the_taps():
    layer, x = nn.RowConv(500, 15), paddle.randn([1, 20, 500])
    assert bits(layer(x)) == bits(layer(x))
    assert 0.24 < float(layer.weight.abs().max()) <= 0.25


@pytest.mark.parametrize("act", oracles.ACTIVATIONS)
def test_padding_is_never_read(rng, act):
    values, lengths = rng.standard_normal((3, 9, 4)), [9, 4, 0]
    padding = np.arange(9) >= np.array(lengths)[:, None]
    values[padding] = np.nan
    x, weight = tensor(values, grad=True), tensor(rng.standard_normal((3, 4)), grad=True)
    out = row_conv(x, weight, lengths, act)
    out.backward(tensor(values))
    close(out, oracles.row_conv(values, weight.numpy(), lengths, act), 1e-12)
    assert not array(x.grad)[padding].any()
    assert np.isfinite(array(x.grad)).all() and np.isfinite(array(weight.grad)).all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("context", [0, 1, 4, 40, 200])
@pytest.mark.parametrize("act", [None, "silu"])
def test_any_cutting_of_a_stream_equals_forward(rng, backend, dtype, context, act):
    layer = nn.RowConv(19, context, act).to(dtype=dtype)
    x = tensor(rng.standard_normal((2, 130, 19)), dtype)
    cuts = [0, 0, 1, 2, 2, *sorted(rng.integers(2, 130, 5).tolist()), 130, 130]
    state, outs = layer.initial_state(2) if context % 2 else None, []
    for begin, end in zip(cuts, cuts[1:]):
        before = state is not None and bits(state)
        out, after = layer.step(x[:, begin:end], state)
        assert before == (state is not None and bits(state))
        assert after.shape[1] == min(context, end)
        outs.append(out)
        state = after
    streamed = paddle.concat([*outs, layer.flush(state)], 1)
    if backend == "native":
        assert bits(streamed) == bits(layer(x))
    close(streamed, layer(x), 1e-6 if dtype == "float32" else 1e-2)


def test_the_state_does_not_follow_the_chunk():
    chunk = paddle.ones([1, 3, 2])
    _, state = nn.RowConv(2, 3).step(chunk)
    chunk[:] = 7
    assert (array(state) == 1).all()


def test_gradients_flow_through_steps(rng):
    layer, values = nn.RowConv(3, 4, "tanh"), rng.standard_normal((2, 11, 3)).astype("float32")
    whole, cut = tensor(values, grad=True), tensor(values, grad=True)
    first, state = layer.step(cut[:, :2])
    second, state = layer.step(cut[:, 2:], state)
    streamed = paddle.concat([first, second, layer.flush(state)], 1)
    for ours, theirs in zip(
        *(paddle.grad(o.square().sum(), [x, layer.weight]) for o, x in ((streamed, cut), (layer(whole), whole)))
    ):
        close(ours, theirs)


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 0, 3), (0, 3)])
def test_empty_input(shape):
    x, weight = tensor(np.zeros(shape), grad=True), tensor(np.ones((2, 3)), grad=True)
    out = row_conv(x, weight)
    out.sum().backward()
    assert tuple(out.shape) == shape
    close(weight.grad, np.zeros((2, 3)))


def test_a_sequence_does_not_depend_on_its_batch(rng, backend):
    x, weight = (tensor(rng.standard_normal(shape), "float32") for shape in ((3, 150, 70), (21, 70)))
    close(row_conv(x, weight, [150, 97, 3])[1, :97], row_conv(x[1, :97], weight), 1e-5 * (backend == "composed"))
