"""What a GPU adds for the sparse layers: waits and launches, kinds of product, places, and mixed precision."""

import contextlib
import sys
import warnings
from unittest import mock

import numpy as np
import paddle
import pytest
from emulated_gpu import DEVICE, Counts, before_sm_80, take_counts
from helpers import array, bits, close, cloud, coo, on_cpu, recording, tensor, twins
from models import UNet

from paddle_ext import sparse
from paddle_ext._ops import kernels
from paddle_ext.sparse import nn
from paddle_ext.sparse.nn import _batch_norm
from paddle_ext.sparse.nn import functional as F

pytestmark = pytest.mark.gpu_only
GRID = (2, 4, 5, 6)


def drawn(channels=4, points=40, dtype="float32", grad=False, seed=0):
    indices, values = cloud(np.random.default_rng(seed), GRID, points, channels)
    values = tensor(values, dtype, grad)
    return coo(tensor(indices), values, GRID, grad), values


def counts_of(work):
    """Here a stock op runs on the CPU, and so waits where a GPU's would not. Each counts as one launch instead."""
    parts = []

    def as_on_a_gpu(stock):
        def call(*args, **kwargs):
            parts.append(take_counts())
            result = stock(*args, **kwargs)
            take_counts()
            parts.append(Counts(launches=1, waits=0))
            return result

        return call

    with contextlib.ExitStack() as stack:
        stock_ops = [(paddle, name) for name in ("assign", "concat", "zeros_like")]
        for owner, name in (*stock_ops, (paddle.Tensor, "astype"), (_batch_norm, "overwrite")):
            stack.enter_context(mock.patch.object(owner, name, as_on_a_gpu(getattr(owner, name))))
        take_counts()
        work()
    return Counts(*np.sum([*parts, take_counts()], 0))


ON_KNOWN_SITES = {
    "submanifold": lambda: nn.SubmConv3D(4, 4, 3),
    "training norm": lambda: nn.BatchNorm(4),
    "relu": nn.ReLU,
    "residual": lambda: lambda x: sparse.add(x, F.relu(x)),
    "gate": lambda: lambda x: sparse.multiply(x, F.relu(x)),
    "dense": lambda: sparse.to_dense,
    "concat": lambda: lambda x: sparse.concat([x, x]),
    "global average": nn.GlobalAvgPool3D,
    "global maximum": nn.GlobalMaxPool3D,
}


@pytest.mark.parametrize("name", ON_KNOWN_SITES)
def test_a_layer_on_known_sites_never_waits(name):
    layer, (x, _) = ON_KNOWN_SITES[name](), drawn(grad=True)
    counts = counts_of(lambda: layer(x))
    assert counts.launches > 0 and counts.waits == 0


@pytest.mark.parametrize(
    "build", [lambda: nn.Conv3D(4, 4, 3, 2), lambda: nn.Conv3DTranspose(4, 4, 2, 2), lambda: nn.AvgPool3D(2)]
)
def test_a_layer_that_makes_sites_waits_once_and_never_again(build):
    layer, (x, _) = build(), drawn(grad=True)
    assert [counts_of(lambda: layer(x)).waits for _ in range(2)] == [1, 0]


def test_the_functions_that_make_sites_wait_once_and_the_way_back_does_not():
    (x, values), (y, _), points = drawn(), drawn(seed=1), tensor(np.random.default_rng(0).random((30, 3)), "float32")
    indices, coarse, up = x.indices().clone(), nn.Conv3D(4, 4, 2, 2)(y), nn.Conv3DTranspose(4, 4, 2, 2)
    calls = [
        lambda: coo(indices, values, GRID),
        lambda: sparse.voxelize(points, 0.25, [0, 0, 0, 1, 1, 1]),
        lambda: sparse.add(F.relu(y), other),
        lambda: sparse.multiply(y, other),
        lambda: sparse.prune(y, mask),
        lambda: sparse.hard_voxelize(points, 0.25, [0, 0, 0, 1, 1, 1], 2, 9),
        lambda: up(coarse, like=y),
    ]
    other, mask = drawn(seed=2)[0], values[:, 0] > 0
    assert [counts_of(call).waits for call in calls] == [1, 1, 1, 1, 1, 1, 0]


def test_the_constructor_waits_once_when_memory_is_reused_for_other_sites():
    live = []

    def waits_for_a_new_cloud(seed):
        indices, values = map(tensor, cloud(np.random.default_rng(seed), GRID, 40, 4))
        return counts_of(lambda: live.append(coo(indices, values, GRID))).waits

    assert {waits_for_a_new_cloud(seed) for seed in range(60)} == {1}


def test_a_step_of_a_backbone_launches_fewer_than_400_kernels():
    """SECOND's, on its own grid, whose size sets the number of passes in each sort."""
    convs = [nn.SubmConv3D(4, 16, 3), nn.SubmConv3D(16, 16, 3)]
    for inputs, outputs in ((16, 32), (32, 64), (64, 64)):
        convs += [nn.Conv3D(inputs, outputs, 3, 2, 1), *(nn.SubmConv3D(outputs, outputs, 3) for _ in range(2))]
    for conv in convs:
        conv.bias = None
    net = paddle.nn.Sequential(*(part for c in convs for part in (c, nn.BatchNorm(c.weight.shape[-1]), nn.ReLU())))
    indices, values = map(tensor, cloud(np.random.default_rng(0), (1, 2, 2, 3), 6, 4))
    values, outs = values.astype("float32"), []
    forward = counts_of(lambda: outs.append(net(coo(indices, values, (1, 41, 1600, 1408)))))
    backward = counts_of(lambda: outs[0].values().sum().backward())
    assert forward.waits == 4 and forward.launches + backward.launches < 400
    assert all(conv.weight.grad is not None for conv in convs)


def test_both_directions_of_a_map_are_built_once():
    x, weight = drawn(grad=True)[0], tensor(np.ones((2, 2, 2, 4, 4)), "float32", grad=True)
    with recording(kernels, "call") as calls:
        for _ in range(2):
            F.conv3d_transpose(F.conv3d(x, weight, stride=2), weight, stride=2, like=x).values().sum().backward()
    built = [args[0] for args, _ in calls if args[0].startswith("sparse_conv_")]
    assert built == ["sparse_conv_reach", "sparse_conv_map", "sparse_conv_complete_map"]


def losses_of_a_unet(steps=4):
    paddle.seed(0)
    model, points = UNet(), np.random.default_rng(0).standard_normal((60, 4), np.float32)
    optimizer, losses = paddle.optimizer.Momentum(0.3, parameters=model.parameters()), []
    for _ in range(steps):
        loss = (model(tensor(points))[0] - tensor(points[:, 3:]).tanh()).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(loss.item())
    return losses


def test_a_unet_trains_to_the_cpus_losses():
    losses = losses_of_a_unet()
    with on_cpu():
        close(losses, losses_of_a_unet())
    assert losses[-1] < 0.9 * losses[0]


def convolved(dtype="float32", spoil=lambda values, weight: None):
    """A strided convolution's output and its input's gradient."""
    rng = np.random.default_rng(0)
    (indices, values), weight = cloud(rng, GRID, 40, 20), rng.standard_normal((2, 3, 2, 20, 24))
    spoil(values, weight)
    values = tensor(values, dtype, grad=True)
    out = F.conv3d(
        coo(indices, values, GRID, True), tensor(weight, dtype), tensor(weight[0, 0, 0, 1], dtype), 2
    ).values()
    out.backward(tensor(rng.standard_normal(out.shape), dtype))
    return out, values.grad


@contextlib.contextmanager
def float32_by_fma():
    kernels.library.functions.paddle_ext_set_float32_by_fma(True)
    try:
        yield
    finally:
        kernels.library.functions.paddle_ext_set_float32_by_fma(False)


@pytest.mark.parametrize(
    ("dtype", "card"), [("float32", float32_by_fma), *((d, before_sm_80) for d in ("float32", "float16", "bfloat16"))]
)
def test_plain_fmas_give_the_cpus_bits(dtype, card):
    with on_cpu():
        expected = list(map(bits, convolved(dtype)))
    with card():
        assert list(map(bits, convolved(dtype))) == expected
    assert dtype != "float32" or bits(convolved()[0]) != expected[0]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("spoilt", [0, 1])
def test_an_infinite_feature_or_weight_gives_what_it_gives_on_the_cpu(dtype, spoilt):
    def spoil(*arrays):
        arrays[spoilt].flat[27] = np.inf

    with on_cpu():
        expected = list(map(array, convolved(dtype, spoil)))
    assert np.isinf(expected[0]).any() and np.isfinite(expected[0]).any()
    for ours, theirs in zip(convolved(dtype, spoil), expected):
        close(ours, theirs, 1e-5 if dtype == "float32" else 2e-3)


@pytest.mark.parametrize(("layers", "inputs"), [(DEVICE, "cpu"), ("cpu", DEVICE), ("emulated:1", DEVICE)])
def test_a_layer_runs_where_its_weight_is_and_gradients_go_back(layers, inputs):
    def train(layers, inputs):
        paddle.seed(0)
        net = paddle.nn.Sequential(nn.SubmConv3D(4, 3, 3), nn.BatchNorm(3), nn.ReLU(), nn.Conv3D(3, 2, 2, 2)).to(layers)
        indices, values = cloud(np.random.default_rng(0), GRID, 40, 4)
        values = paddle.to_tensor(values, "float32", paddle.device._convert_to_place(inputs), stop_gradient=False)
        with recording(kernels, "call") as calls:
            out = net(coo(indices, values, GRID, grad=True)).values()
        out.square().sum().backward()
        assert str(calls[-1][0][1].place) == f"Place({layers})" and str(values.grad.place) == f"Place({inputs})"
        return out.numpy(), values.grad.numpy(), net[0].weight.grad.numpy()

    for ours, theirs in zip(train(layers, inputs), train("cpu", "cpu")):
        close(ours, theirs, 1e-4)


@pytest.mark.parametrize("twin", [False, True])
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_auto_cast_and_a_grad_scaler(half, level, twin, monkeypatch):
    monkeypatch.setattr(sys.modules["paddle.amp.auto_cast"], "_is_custom_device_bfloat16_supported", lambda: True)

    def step(enabled):
        paddle.seed(0)
        net = paddle.nn.Sequential(nn.SubmConv3D(4, 8, 3), nn.BatchNorm(8), nn.Conv3D(8, 8, 1))
        scaler, (x, _) = paddle.amp.GradScaler(enabled, 64.0), drawn()
        if enabled:
            net = paddle.amp.decorate(net, level=level, dtype=half)
        with paddle.amp.auto_cast(enabled, level=level, dtype=half):
            out = net(x)
            joined = sparse.concat([out, x])
            pooled = nn.GlobalAvgPool3D()(sparse.add(joined, joined))
        assert out.dtype == getattr(paddle, half if enabled else "float32")
        assert net[1].weight.dtype == net[1]._mean.dtype == paddle.float32
        scaler.scale(pooled.astype("float32").square().sum()).backward()
        weights = [weight for weight in net.parameters() if weight.trainable]
        assert all(weight.grad.dtype == weight.dtype for weight in weights)
        return [
            array(pooled),
            array(net[1]._mean),
            *(array(w.grad) / (64 if scaler.is_enable() else 1) for w in weights),
        ]

    with twins() if twin else warnings.catch_warnings():
        for ours, theirs in zip(step(True), step(False), strict=True):
            close(ours, theirs, 5e-3 if half == "float16" else 4e-2)


def test_auto_cast_heeds_the_black_list():
    layer, (x, _) = nn.SubmConv3D(4, 4, 3), drawn()
    with paddle.amp.auto_cast(custom_black_list={"sparse_conv"}):
        out = layer(x)
    assert bits(out.values()) == bits(layer(x).values())
