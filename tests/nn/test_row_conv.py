import models
import numpy as np
import oracles
import paddle
import pytest
from helpers import array, bits, close, tensor
from paddle.static import InputSpec

from paddle_ext import nn
from paddle_ext.nn.functional import row_conv

pytestmark = pytest.mark.usefixtures("backend")
X, WEIGHT = [[1.0], [2.0], [3.0], [4.0]], [[1.0], [10.0], [100.0]]


def biased(channels, future, past, act):
    bias_attr = paddle.nn.initializer.Uniform() if past else False
    return nn.RowConv(channels, future, act, past_context_size=past, bias_attr=bias_attr)


def test_a_past_context_and_a_bias():
    out = row_conv(tensor(X), tensor(WEIGHT), [3, 1], bias=tensor([0.5]), past_context_size=2)
    assert out.flatten().tolist() == [100.5, 210.5, 321.5, 400.5]
    assert list(nn.RowConv(2, 1).state_dict()) == ["weight"]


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
@pytest.mark.parametrize(("act", "past"), [(None, 0), ("silu", 0), ("silu", 3), (None, 150)])
def test_any_cutting_of_a_stream_equals_forward(rng, backend, dtype, context, act, past):
    layer = biased(19, context, past, act).to(dtype=dtype)
    x = tensor(rng.standard_normal((2, 130, 19)), dtype)
    cuts = [0, 0, 1, 2, 2, *sorted(rng.integers(2, 130, 5).tolist()), 130, 130]
    state, outs = layer.initial_state(2) if context % 2 else None, []
    for begin, end in zip(cuts, cuts[1:]):
        before = state is not None and bits(state)
        out, after = layer.step(x[:, begin:end], state)
        assert before == (state is not None and bits(state))
        assert after.shape[1] == past + min(context, end)
        outs.append(out)
        state = after
    streamed = paddle.concat([*outs, layer.flush(state)], 1)
    if backend == "native":
        assert bits(streamed) == bits(layer(x))
    close(streamed, layer(x), 2e-6 if dtype == "float32" else 1e-2)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("past", "future", "channels"), [(0, 0, 3), (3, 0, 64), (0, 19, 19), (30, 9, 8)])
def test_streams_that_start_at_any_time_share_a_push(rng, backend, dtype, past, future, channels):
    layer, chunk_frames = biased(channels, future, past, "tanh").to(dtype=dtype), 6
    inputs = [tensor(rng.standard_normal((frames, channels)), dtype) for frames in (40, 1, 17)]
    waiting = [np.pad(x.numpy(), [(0, future), (0, 0)]) for x in inputs]
    history, outs = None, [[] for _ in inputs]
    while any(map(len, waiting)):
        lengths = [min(len(frames), rng.integers(0, chunk_frames + 1)) for frames in waiting]
        chunk = np.full((len(inputs), chunk_frames, channels), np.nan, dtype)
        for stream, length in enumerate(lengths):
            chunk[stream, :length], waiting[stream] = np.split(waiting[stream], [length])
        out, history = layer.push(tensor(chunk), history, lengths)
        assert list(history.shape) == [3, past + future, channels]
        for stream, length in enumerate(lengths):
            outs[stream].append(out.numpy()[stream, :length])
            assert not out.numpy()[stream, length:].any()
    for x, parts in zip(inputs, outs):
        streamed = np.concatenate(parts)[future:]
        assert backend == "composed" or streamed.tobytes() == bits(layer(x))
        close(streamed, layer(x), 2e-6 if dtype == "float32" else 1e-2)


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)])
def test_gradients_flow_through_either_output_of_a_push(used):
    layer, chunk = nn.RowConv(1, 2), tensor(np.ones((1, 3, 1), "float32"), grad=True)
    layer.weight.set_value(tensor(WEIGHT))
    outputs = layer.push(chunk)
    sum(outputs[place].sum() for place in used).backward()
    close(chunk.grad.flatten(), sum(np.array([[111, 110, 100], [0, 1, 1]])[list(used)]))


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    ("history", "lengths", "error", "message"),
    [
        ((2, 1, 4), None, ValueError, r"history must have shape \[2, 2, 4\], got \[2, 1, 4\]"),
        ((2, 0, 4), None, ValueError, r"history must have shape \[2, 2, 4\]"),
        ((2, 2, 4), [1, 4], ValueError, r"lengths\[1\] = 4 is outside \[0, 3\]"),
    ],
)
def test_a_bad_push(history, lengths, error, message, grad):
    with paddle.set_grad_enabled(grad), pytest.raises(error, match=f"RowConv.push: {message}"):
        nn.RowConv(4, 2).push(paddle.ones([2, 3, 4]), paddle.ones(history), lengths and tensor(lengths))


@pytest.mark.cpu_only(reason="the CPU predictor")
@pytest.mark.parametrize("future", [0, 2])
def test_an_exported_push_serves_from_the_first_chunk(future, rng, tmp_path):
    layer = biased(4, future, 1, "relu")
    specs = [InputSpec([None, None, 4]), InputSpec([None, 1 + future, 4]), InputSpec([None], "int64")]
    paddle.jit.save(Pushes(layer), str(tmp_path / "push"), specs)
    predict, history = models.predictor(tmp_path / "push"), np.zeros((2, 1 + future, 4), "float32")
    for lengths in ([1, 0], [3, 2], [4, 4]):
        inputs = rng.standard_normal((2, max(lengths), 4), np.float32), history, np.array(lengths)
        out, history = predict(inputs)
        close(
            np.concatenate([out, history], 1),
            oracles.push(*inputs[:2], array(layer.weight), array(layer.bias), lengths, "relu"),
        )


class Pushes(paddle.nn.Layer):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, chunk, history, lengths):
        return self.layer.push(chunk, history, lengths)


def test_the_state_does_not_follow_the_chunk():
    chunk = paddle.ones([1, 3, 2])
    _, state = nn.RowConv(2, 3).step(chunk)
    chunk[:] = 7
    assert (array(state) == 1).all()


@pytest.mark.parametrize("past", [0, 3])
def test_gradients_flow_through_steps(rng, past):
    layer, values = biased(3, 4, past, "tanh"), rng.standard_normal((2, 11, 3)).astype("float32")
    whole, cut = tensor(values, grad=True), tensor(values, grad=True)
    first, state = layer.step(cut[:, :2])
    second, state = layer.step(cut[:, 2:], state)
    streamed = paddle.concat([first, second, layer.flush(state)], 1)
    for ours, theirs in zip(
        *(paddle.grad(o.square().sum(), [x, *layer.parameters()]) for o, x in ((streamed, cut), (layer(whole), whole)))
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


@pytest.mark.parametrize("way", ["push", "step", "flush"])
@pytest.mark.parametrize("trains", [False, True])
def test_streams_use_the_weight_that_a_hook_computes(way, trains):
    layer = paddle.nn.utils.weight_norm(
        nn.RowConv(1, int(way == "flush"), past_context_size=int(way != "flush")), dim=1
    )
    layer.set_state_dict({"weight_g": tensor([10.0]), "weight_v": tensor([[3.0], [4.0]])})
    with paddle.set_grad_enabled(trains):
        out = layer.flush(paddle.ones([1, 1, 1])) if way == "flush" else getattr(layer, way)(paddle.ones([1, 2, 1]))[0]
    close(out.flatten(), [6] if way == "flush" else [8, 14])
