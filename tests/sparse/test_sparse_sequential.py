"""Sequential: dense layers among sparse ones, and the fused kernel of `eval()`."""

import sys
from functools import partial

import numpy as np
import paddle
import pytest
from helpers import bits, close, cloud, coo, recording, tensor

from paddle_ext import sparse
from paddle_ext._ops import kernels
from paddle_ext.sparse import nn

GRID = (2, 4, 5, 6)


def drawn(grid=GRID, dtype="float32", points=40):
    indices, values = cloud(np.random.default_rng(0), grid, points, 4)
    values = tensor(values, dtype, grad=True)
    return coo(indices, values, grid, grad=True), values


def trained(*layers):
    model = nn.Sequential(*layers)
    for place, weight in enumerate(model.parameters()):
        low = 0.2 if weight is getattr(model[1], "_variance", None) else -1
        weight.set_value(np.random.default_rng(place).uniform(low, 1, weight.shape).astype("float32"))
    model.eval()
    return model


def ops_of(model, x):
    with recording(kernels, "call") as calls:
        model(x)
    return [args[0] for args, _ in calls if args[0] in ("sparse_block", "sparse_conv", "batch_norm", "sparse_relu")]


CONVOLUTIONS = {
    "submanifold": partial(nn.SubmConv3D, 4, 18, 3),
    "depthwise": partial(nn.SubmConv2D, 4, 4, 3, groups=4),
    "groups": partial(nn.Conv3D, 4, 18, 3, 2, groups=2, bias_attr=False),
    "transposed": partial(nn.Conv2DTranspose, 4, 16, 2, 2),
}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_fused_block_has_the_bits_of_its_layers(name, relu, dtype, device):
    conv = CONVOLUTIONS[name]()
    norm = nn.BatchNorm(conv.weight.shape[-1], bias_attr=None if relu else False)
    model, grid = trained(conv, norm, *[nn.ReLU()] * relu), GRID[: conv.weight.ndim - 1]
    (model if dtype == "float64" else conv).to(dtype=dtype)

    def run(layers):
        x, values = drawn(grid, dtype)
        out = layers(x).values()
        wanted = [values, *(weight for weight in model.parameters() if not weight.stop_gradient)]
        upstream = tensor(np.random.default_rng(1).standard_normal(out.shape), dtype)
        return list(map(bits, [out, *paddle.grad(out, wanted, upstream)]))

    assert ops_of(model, drawn(grid, dtype)[0]) == ["sparse_block"]
    assert run(model) == run(paddle.nn.Sequential(*model))


class Louder(nn.ReLU):
    def forward(self, x):
        return sparse.multiply(super().forward(x), 2)


def test_only_what_would_act_the_same_is_fused():
    def ops(change=lambda model: None, last=nn.ReLU, **options):
        model = trained(nn.SubmConv3D(4, 4, 3), nn.BatchNorm(4, **options), last())
        change(model)
        return ops_of(model, drawn()[0])

    apart = ["sparse_conv", "batch_norm", "sparse_relu"]
    assert ops(nn.Sequential.train) == ops(lambda model: model[1].train()) == ops(use_global_stats=False) == apart
    assert ops(lambda model: model[0].register_forward_post_hook(lambda *_: None)) == apart
    assert ops(lambda model: paddle.nn.utils.weight_norm(model[0])) == apart
    assert ops(last=Louder) == ["sparse_block", "sparse_relu"]


def test_a_fused_block_follows_its_parameters(backend):
    model, (x, _) = trained(nn.SubmConv3D(4, 4, 3), nn.BatchNorm(4)), drawn()
    before = model(x).values()
    model[1].bias.set_value(model[1].bias + 1)
    close(model(x).values(), before + 1)


def test_a_norm_of_other_channels_is_refused():
    with pytest.raises(ValueError, match=r"BatchNorm: input must have one dense axis of 5 channels"):
        trained(nn.SubmConv3D(4, 4, 3), nn.BatchNorm(5))(drawn()[0])


class Calls(paddle.nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize("points", [40, 0])
def test_dense_layers_act_on_the_values(points, backend):
    shared = paddle.nn.GELU()
    dense = [paddle.nn.Linear(4, 6), shared, paddle.nn.Sequential(paddle.nn.LayerNorm(6)), Calls(paddle.sin), shared]
    conv, (x, _) = nn.SubmConv3D(4, 4, 3), drawn(points=points)
    out, expected = nn.Sequential(conv, *dense)(x), paddle.nn.Sequential(*dense)(conv(x).values())
    assert out.indices().tolist() == x.indices().tolist() and list(out.shape) == [*GRID, 6]
    close(out.values(), expected, 0)
    if points:
        close(*(paddle.grad(y.square().sum(), conv.weight)[0] for y in (out.values(), expected)))


def test_a_dense_norm_keeps_its_statistics_when_there_are_no_points():
    model = nn.Sequential(paddle.nn.BatchNorm1D(4))
    assert list(model(drawn(points=0)[0]).values().shape) == [0, 4]
    assert model[0]._mean.tolist() == [0] * 4 and model[0]._variance.tolist() == [1] * 4


@pytest.mark.parametrize("densify", [sparse.to_dense, lambda x: x.to_dense(), lambda x: x.values()])
def test_a_layer_that_calls_sparse_functions_gets_the_sparse_tensor(densify):
    head, (x, _) = paddle.nn.Linear(4, 2), drawn()
    model = nn.Sequential(paddle.sparse.nn.LeakyReLU(), Calls(densify), head)
    close(model(x), head(densify(model[0](x))), 0)


@pytest.mark.parametrize(
    "double", [lambda x: sparse.add(x, x), lambda x: x + sparse.multiply(x, 1), lambda x: x + x, lambda x: x.scale_(2)]
)
@pytest.mark.parametrize("full_graph", [False, pytest.param(True, marks=pytest.mark.cpu_only)])
def test_each_layer_is_called_once(double, full_graph, backend):
    calls, (x, values) = [], drawn()
    model = nn.Sequential(nn.ReLU(), Calls(lambda given: calls.append(1) or double(given)), nn.ReLU())

    def run(indices, values):
        return model(coo(indices, values, GRID, grad=True)).values()

    out = (paddle.jit.to_static(run, full_graph=True) if full_graph else run)(x.indices(), values)
    out.sum().backward()
    assert calls == [1]
    close(out, 2 * values.clip(min=0))
    close(values.grad, 2 * (values > 0).astype("float32"))


@pytest.mark.parametrize("training", [False, True])
def test_like_goes_to_the_first_transposed_convolution(training, backend):
    up, norm, further = nn.Conv3DTranspose(4, 4, 2, 2), nn.BatchNorm(4), nn.Conv3DTranspose(4, 2, 2, 2)
    x = drawn((2, 4, 6, 6))[0]
    model, coarse = nn.Sequential(nn.ReLU(), nn.Sequential(up, norm), further), nn.MaxPool3D(2)(x)
    model.train() if training else model.eval()
    expected = further(norm(up(nn.ReLU()(coarse), like=x)))
    assert bits(model(coarse, like=x).to_dense()) == bits(expected.to_dense())
    with pytest.raises(ValueError, match=r"Sequential: like needs a transposed convolution .* \['ReLU'\]"):
        nn.Sequential(nn.ReLU())(coarse, like=x)


def test_a_dense_layer_that_changes_the_rows_is_named():
    with pytest.raises(ValueError, match=r"Sequential: the output of Flatten, a dense layer, must have shape \[40\]"):
        nn.Sequential(paddle.nn.Flatten(0))(drawn()[0])


def test_it_has_the_keys_and_methods_of_paddles():
    layers = [("conv", nn.SubmConv3D(4, 4, 3)), ("head", paddle.nn.Linear(4, 2))]
    model = nn.Sequential(*layers)
    assert list(model.state_dict()) == list(paddle.nn.Sequential(*layers).state_dict())
    assert isinstance(model, paddle.nn.Sequential) and type(model[1:]) is nn.Sequential


def flipped(values):
    if values.sum() > 0:
        values = -values
    return values


def test_a_full_graph_rewrites_the_control_flow_of_its_layers():
    model, (x, values) = nn.Sequential(Calls(flipped)), drawn()

    @paddle.jit.to_static(full_graph=True)
    def static(indices, values):
        return model(coo(indices, values, GRID)).values()

    for given in (values.abs(), -values.abs()):
        close(static(x.indices(), given.detach()), -values.abs())


@pytest.mark.gpu_only
def test_auto_cast_reaches_its_layers(monkeypatch):
    monkeypatch.setattr(sys.modules["paddle.amp.auto_cast"], "_is_custom_device_bfloat16_supported", lambda: True)
    levels = []
    spy = Calls(lambda values: levels.append(paddle.base.core._get_amp_attrs()._amp_level) or values)
    model, (x, _) = trained(nn.SubmConv3D(4, 8, 3), nn.BatchNorm(8), nn.ReLU(), spy), drawn()
    with paddle.amp.auto_cast():
        out, apart = model(x), paddle.nn.Sequential(*model[:3])(x)
    assert out.dtype == paddle.float16 and bits(out.values()) == bits(apart.values())
    assert levels == [paddle.base.core.AmpLevel.O1]
