"""Every name that `patch(sparse=True)` replaces gives what stock Paddle's does, eagerly and in a graph."""

import inspect

import numpy as np
import paddle
import pytest
from helpers import close, cloud, tensor
from paddle import sparse

import paddle_ext
from paddle_ext import _patch

pytestmark = [pytest.mark.usefixtures("stock"), pytest.mark.filterwarnings("ignore:When training")]
GRID, PLANE = [2, 5, 6, 7], [2, 9, 11]


def make(indices, values, *more):
    grid = GRID if indices.shape[0] == 4 else PLANE
    return sparse.sparse_coo_tensor(indices, values, [*grid, *(values.shape[1:] or [1])], *more)


def layer_of(name, *arguments, **options):
    def build():
        layer = getattr(sparse.nn, name)(*arguments, **options)
        for place, weight in enumerate(layer.parameters()):
            weight.set_value(np.random.default_rng(place).uniform(0.5, 1, weight.shape).astype("float32"))
        layer.eval()
        return lambda indices, values: layer(make(indices, values))

    return build


def function_of(name, *arguments, weighted=False):
    def call(indices, values):
        shape = [3] * indices.shape[0] + [2]
        weights = [paddle.arange(float(np.prod(shape))).reshape(shape).sin(), paddle.ones([2])] if weighted else []
        return getattr(sparse.nn.functional, name)(make(indices, values), *weights, *arguments)

    return lambda: call


# By the name that is replaced. Each builds a function of indices and values.
CASES = {
    "sparse_coo_tensor": lambda: make,
    "sparse_coo_tensor-false": lambda: lambda i, v: make(i, v, False),
    "sparse_coo_tensor-complex": lambda: lambda i, v: make(i, paddle.complex(v, v * 2)),
    "sparse_coo_tensor-integers": lambda: lambda i, v: make(i, (v * 9).astype("int64")),
    "add": lambda: lambda i, v: sparse.add(make(i, v), make(i[:, 3:], v[3:] * 2)),
    "add-bias": lambda: lambda i, v: sparse.add(make(i, v), v[0]),
    "add-promoted": lambda: lambda i, v: sparse.add(make(i, v), make(i, v.astype("float64"))),
    "subtract": lambda: lambda i, v: sparse.subtract(make(i, v), make(i[:, 3:], v[3:] * 2)),
    "multiply": lambda: lambda i, v: sparse.multiply(make(i[:, :-1], v[:-1]), make(i[:, 3:], v[3:] * 2)),
    "multiply-number": lambda: lambda i, v: sparse.multiply(make(i, v), 0.3),
    "Conv2D": layer_of("Conv2D", 3, 2, 3, 2, 1),
    "SubmConv2D": layer_of("SubmConv2D", 3, 2, 3, padding=1, key="a"),
    "conv2d": function_of("conv2d", 2, 1, weighted=True),
    "subm_conv2d": function_of("subm_conv2d", 1, 1, weighted=True),
    "Conv3D": layer_of("Conv3D", 3, 2, 3, 2, 1),
    "SubmConv3D": layer_of("SubmConv3D", 3, 2, 3, padding=1, key="a"),
    "BatchNorm": layer_of("BatchNorm", 3),
    "MaxPool3D": layer_of("MaxPool3D", 2),
    "ReLU": layer_of("ReLU"),
    "conv3d": function_of("conv3d", 2, 1, weighted=True),
    "subm_conv3d": function_of("subm_conv3d", 1, 1, weighted=True),
    "max_pool3d": function_of("max_pool3d", 3, 2),
    "relu": function_of("relu"),
}


@paddle.no_grad()
def run(build, arrays, in_a_graph):
    function = build()
    if not in_a_graph:
        return function(*map(tensor, arrays)).to_dense().numpy()
    return paddle.jit.to_static(paddle.jit.not_to_static(lambda i, v: function(i, v).to_dense()), full_graph=True)(
        *map(tensor, arrays)
    ).numpy()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("in_a_graph", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_a_replaced_name_gives_what_stock_paddle_does(name, in_a_graph, seed):
    rng = np.random.default_rng(seed)
    indices, values = cloud(rng, PLANE if "2d" in name.lower() else GRID, rng.integers(5, 60), 3)
    # Stock Paddle needs sorted sites, and its pool takes the maximum with 0.
    arrays = indices[:, np.lexsort(indices[::-1])].astype(["int32", "int64"][seed % 2]), values.astype("float32")
    arrays = arrays[0], np.abs(arrays[1]) if "pool" in name.lower() else arrays[1]
    expected = run(CASES[name], arrays, in_a_graph=False)
    paddle_ext.patch(sparse=True)
    actual = run(CASES[name], arrays, in_a_graph)
    assert actual.dtype == expected.dtype
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def test_every_replaced_sparse_name_has_a_case():
    paddle_ext.patch(sparse=True)
    replaced = {
        name
        for (owner, name), stock in _patch._originals.items()
        if "sparse" in owner.__name__ and stock is not _patch._ABSENT
    }
    assert replaced - set(CASES) == {"SyncBatchNorm"}  # Stock's has no CPU kernel.


def test_every_replaced_sparse_name_takes_stock_paddles_arguments():
    paddle_ext.patch(sparse=True)
    for (owner, name), stock in _patch._originals.items():
        if "sparse" in owner.__name__ and stock is not _patch._ABSENT:
            ours, theirs = (inspect.signature(given).parameters.values() for given in (getattr(owner, name), stock))
            assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in theirs], name


def test_one_channel_may_be_left_out_of_the_values():
    indices, values = tensor([[0, 0], [0, 1], [0, 1], [0, 1]]), tensor([1.0, 2.0])
    stock = paddle.base.core.eager.sparse_coo_tensor(indices, values, [1, 2, 2, 2, 1], False)
    paddle_ext.patch(sparse=True)
    for x in (stock, sparse.sparse_coo_tensor(indices, values, [1, 2, 2, 2, 1], False)):
        assert sparse.nn.functional.conv3d(x, paddle.ones([2, 2, 2, 1, 1])).values().tolist() == [[3]]


@pytest.mark.parametrize("convert", [lambda: paddle.nn.SyncBatchNorm, lambda: sparse.nn.SyncBatchNorm])
def test_converting_to_sync_batch_norm(convert, rng):
    paddle_ext.patch(sparse=True)
    model = paddle.nn.Sequential(paddle.nn.Sequential(sparse.nn.BatchNorm(3)))
    indices, values = cloud(rng, GRID, 9, 3)
    x = make(tensor(indices), tensor(values, "float32"))
    expected, converted = model(x).values(), convert().convert_sync_batchnorm(model)
    assert isinstance(converted[0][0], paddle.nn.SyncBatchNorm)
    close(converted(x).values(), expected)
