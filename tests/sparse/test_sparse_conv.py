import gc
import weakref

import numpy as np
import oracles
import paddle
import pytest
from helpers import array, bits, close, cloud, coo, line, tensor, twins

from paddle_ext import sparse
from paddle_ext._ops import sparse_conv
from paddle_ext.sparse import nn
from paddle_ext.sparse.nn import functional as F

pytestmark = pytest.mark.usefixtures("backend")
GRID = (2, 7, 8, 9)


def kernel(grad=False):
    return tensor(np.array([1, 10, 100], "float32").reshape(1, 1, 3, 1, 1), grad=grad)


def points(x):
    return list(zip(x.indices()[3].tolist(), x.values().flatten().tolist()))


def check(out, expected, tolerance=1e-10):
    sites, values, grid = expected
    assert (out.indices().tolist(), tuple(out.shape[:4])) == (sites.tolist(), grid)
    close(out.values(), values, tolerance)


@pytest.mark.parametrize("frozen_input", [False, True])
def test_one_side_frozen(frozen_input):
    (x, values), weight = line([(2, 1), (3, 2)], grad=not frozen_input), kernel(grad=frozen_input)
    F.conv3d(x, weight).values().sum().backward()
    assert (weight if frozen_input else values).grad.flatten().tolist() == ([3, 3, 3] if frozen_input else [111, 111])


def test_submanifold_keeps_the_row_order():
    x, values = line([(3, 1), (2, 2)], grad=True)
    out = F.subm_conv3d(x, kernel())
    out.values()[1].sum().backward()
    assert points(out) == [(3, 12), (2, 120)] and values.grad.flatten().tolist() == [100, 10]


def test_duplicates_are_summed_by_the_constructor_and_by_layers():
    ours = line([(2, 1), (2, 2), (3, 4)])[0]
    stock = paddle.sparse.sparse_coo_tensor([[0] * 3] * 3 + [[2, 2, 3]], [[1.0], [2.0], [4.0]], [1, 1, 1, 8, 1])
    assert points(F.subm_conv3d(ours, kernel())) == points(F.subm_conv3d(stock, kernel())) == [(2, 430), (3, 43)]


@pytest.mark.parametrize("padding", [0, 1, "SAME"])
def test_submanifold_is_centred_with_dilation(padding):
    out = F.subm_conv3d(line([(1, 1), (3, 2), (5, 3)])[0], kernel(), stride=2, padding=padding, dilation=2)
    assert points(out) == [(1, 210), (3, 321), (5, 32)] and out.shape[3] == 8


@pytest.mark.parametrize(("grid", "dtype"), [([2, 2048, 2048, 1024], "int32"), ([4, 2**20, 2**20, 2**20], "int64")])
def test_huge_grids(grid, dtype):
    values = tensor([[1.0], [2.0]], grad=True)
    x = coo(np.array([[0, 1], [0, 0], [0, 0], [1, 2]], dtype), values, grid, grad=True)
    out = F.subm_conv3d(x, kernel())
    (out.values().flatten() * tensor([1.0, 3.0])).sum().backward()
    assert out.values().flatten().tolist() == [10, 20] and values.grad.flatten().tolist() == [10, 30]
    strided = F.conv3d(x, kernel(), stride=2)
    assert points(strided) == [(0, 10), (0, 200), (1, 2)] and strided.indices().dtype == getattr(paddle, dtype)


def test_edges_do_not_wrap():
    indices = np.argwhere(np.ones((2, 2, 2, 2))).T
    out = F.subm_conv3d(coo(indices, np.ones((16, 1)), [2] * 4), tensor(np.ones((3, 3, 3, 1, 1))))
    assert set(out.values().flatten().tolist()) == {8}


@pytest.mark.parametrize(
    ("size", "stride", "padding", "dilation", "pairs"),
    [
        ((3, 1, 1), (2, 1, 1), [0, 1, 1], 1, [(0, 0), (1, 1), (1, 1)]),
        ((2, 3, 4), 2, "SAME", 1, [(0, 1), (0, 1), (1, 2)]),
        ((2, 3, 2), (1, 3, 1), "same", (3, 2, 1), [(1, 2), (1, 2), (0, 1)]),
        ((7, 5, 6), 1, "VALID", 1, [(0, 0)] * 3),
        ((3, 3, 3), (1, 2, 3), [0, 1, 2, 0, 1, 3], (1, 1, 2), [(0, 1), (2, 0), (1, 3)]),
        ((1, 2, 3), 5, [[0, 0], [1, 0], [0, 2], [4, 4], [0, 0]], 1, [(1, 0), (0, 2), (4, 4)]),
    ],
)
def test_every_padding_form_equals_a_dense_convolution(rng, size, stride, padding, dilation, pairs):
    (indices, values), weight = cloud(rng, GRID, 150, 3, duplicates=True), rng.standard_normal((*size, 3, 5))
    bias = rng.standard_normal(5)
    out = F.conv3d(coo(indices, values, GRID), tensor(weight), tensor(bias), stride, padding, dilation)
    check(out, oracles.conv3d(indices, values, GRID, weight, bias, stride, pairs, dilation))


@pytest.mark.parametrize(
    "channels", [(1, 1, 1), (3, 24, 1), (96, 96, 1), (33, 130, 1), (8, 8, 4), (4, 12, 4), (20, 20, 20)]
)
def test_channel_counts(rng, channels):
    cin, cout, groups = channels
    (indices, values), weight = cloud(rng, GRID, 600, cin), rng.standard_normal((3, 3, 3, cin // groups, cout))
    out = F.subm_conv3d(coo(indices, values, GRID), tensor(weight), groups=groups)
    check(out, oracles.subm_conv3d(indices, values, GRID, weight, groups=groups))


def test_transpose_is_the_adjoint_and_gives_unreached_sites_the_bias(rng):
    (indices, values), weight = cloud(rng, GRID, 200, 2), rng.standard_normal((2, 2, 2, 2, 3))
    x = coo(indices, values, GRID)
    down = F.conv3d(x, tensor(weight), stride=2)
    up = F.conv3d_transpose(down, tensor(weight.swapaxes(3, 4)), tensor(np.full(2, 5.0)), stride=2, like=x)
    assert up.indices().tolist() == indices.tolist() and up.shape == x.shape
    close(((array(up.values()) - 5) * values).sum(), (array(down.values()) ** 2).sum())
    assert (array(up.values())[(indices[1] == 6) | (indices[3] == 8)] == 5).all()


def test_transpose_same_padding_multiplies_the_grid(rng):
    (indices, values), weight = cloud(rng, (1, 2, 3, 4), 9, 1), rng.standard_normal((3, 4, 1, 1, 1))
    out = F.conv3d_transpose(coo(indices, values, (1, 2, 3, 4)), tensor(weight), stride=2, padding="SAME")
    check(out, oracles.conv3d_transpose(indices, values, (1, 4, 6, 8), weight, stride=2, before=np.array([0, 1, 0])))


def test_pooling_with_ceil_mode(rng):
    indices, values = cloud(rng, GRID, 200, 2)
    out = nn.MaxPool3D(2, ceil_mode=True)(coo(indices, values, GRID))
    check(out, oracles.max_pool3d(indices, values, GRID, 2, 2, [(0, 1), (0, 0), (0, 1)]))


def test_a_residual_block_on_shuffled_rows(rng):
    indices, values = cloud(rng, GRID, 600, 4)
    conv, norm, order = nn.SubmConv3D(4, 4, 3), nn.BatchNorm(4), np.lexsort(indices[::-1])

    def block(rows):
        leaf = tensor(values[rows], "float32", grad=True)
        x = coo(indices[:, rows], leaf, GRID, grad=True)
        out = nn.ReLU()(sparse.add(norm(conv(x)), x))
        out.to_dense().square().sum().backward()
        return array(out.values()), array(leaf.grad)

    for shuffled, ordered in zip(block(np.arange(600)), block(order)):
        close(shuffled[order], ordered, 1e-4)


@pytest.mark.cpu_only(reason="Paddle leaves a plug-in's empty tensors on the CPU")
def test_no_points_through_every_layer():
    x, values = line([], grad=True)
    layers = [
        nn.SubmConv3D(1, 2, 3),
        nn.BatchNorm(2),
        nn.ReLU(),
        nn.Conv3D(2, 2, 1),
        nn.MaxPool3D(1),
        nn.Conv3DTranspose(2, 2, 2),
    ]
    net = paddle.nn.Sequential(*layers)
    out = net(x)
    out = sparse.concat([sparse.add(out, out), out])
    assert list(out.values().shape) == [0, 4]
    pooled = nn.GlobalAvgPool3D()(out) + nn.GlobalMaxPool3D()(out)
    pooled.sum().backward()
    assert pooled.tolist() == [[0] * 4] and list(values.grad.shape) == [0, 1]
    assert not any(array(p.grad).any() for p in net.parameters() if p.trainable)
    assert layers[1]._variance.tolist() == [1, 1]


def test_a_sample_does_not_depend_on_its_batch(backend, rng):
    indices, values = cloud(rng, GRID, 700, 20)
    net, own = paddle.nn.Sequential(nn.SubmConv3D(20, 40, 3), nn.Conv3D(40, 8, 3, 2)), indices[0] == 1
    both, alone = (net(coo(indices[:, rows], values[rows].astype("float32"), GRID)) for rows in (slice(None), own))
    tail = both.values()[-alone.values().shape[0] :]
    assert (
        bits(tail) == bits(alone.values())
        if backend != "composed"
        else np.allclose(array(tail), array(alone.values()), atol=1e-5)
    )


@pytest.fixture
def maps(monkeypatch):
    """The neighbour maps that were built."""
    built, build = [], sparse_conv.neighbour_map
    monkeypatch.setattr(sparse_conv, "neighbour_map", lambda *args: built.append(build(*args)) or built[-1])
    return built


def test_layers_share_maps_even_across_stock_ops(rng, maps):
    x = coo(*cloud(rng, GRID, 50, 2), GRID)
    weight = tensor(np.ones((3, 3, 3, 2, 2)))
    y = F.subm_conv3d(paddle.sparse.nn.functional.relu(F.subm_conv3d(x, weight, key="a")), weight)
    F.subm_conv3d(F.conv3d_transpose(F.conv3d(y, weight, stride=2), weight, stride=2, like=y), weight, key="b")
    assert len(maps) == 2


def test_a_map_is_read_only_by_the_back_end_that_made_it(backend, maps):
    x = line([(1, 1), (2, 2)])[0]
    with twins():
        first = points(F.subm_conv3d(x, kernel()))
    assert points(F.subm_conv3d(x, kernel())) == first
    assert len(maps) == (1 if backend == "composed" else 2)


def test_a_full_map_is_small(backend, maps):
    indices = np.argwhere(np.ones((1, 20, 20, 20))).T
    nn.SubmConv3D(1, 1, 3)(coo(indices, np.ones((8000, 1), "float32"), (1, 20, 20, 20)))
    parts = maps[0].tensors if backend != "composed" else [maps[0].sources]
    assert sum(np.prod(part.shape) * part.element_size() for part in parts) / 8000 <= (
        300 if backend == "native" else 450
    )


@pytest.mark.cpu_only(reason="it would take the emulator minutes")
def test_a_map_that_is_too_large_to_hold_twice():
    """Its sites are found in several rounds, and its pairs in two searches."""
    indices = np.argwhere(np.ones((1, 30, 30, 30))).T[:, ::-1].copy()
    out = F.conv3d(
        coo(indices, np.ones((27000, 1), "float32"), (1, 30, 30, 30)), paddle.ones([7, 7, 7, 1, 1]), padding=3
    )
    along = np.convolve(np.ones(30), np.ones(7), "same")
    close(out.values().flatten(), np.einsum("i,j,k->ijk", along, along, along).ravel(), 0)


@pytest.mark.cpu_only(reason="on a plug-in device, assigning to an item makes a new buffer")
def test_writing_to_indices_or_reusing_a_key_stays_right():
    x = line([(1, 1), (2, 2)])[0]
    assert points(F.subm_conv3d(x, kernel(), key="k")) == [(1, 210), (2, 21)]
    assert points(F.subm_conv3d(line([(1, 1), (5, 2)])[0], kernel(), key="k")) == [(1, 10), (5, 20)]
    F.conv3d(x, kernel()).indices()[3] = 0
    assert points(F.conv3d(x, kernel())) == [(0, 210), (1, 21), (2, 2)]
    x.indices()[3, 1] = 0
    assert points(F.subm_conv3d(x, kernel(), key="k")) == [(1, 12), (0, 120)]
    x.indices()[3, 1] = 8
    with pytest.raises(IndexError, match=r"subm_conv3d: indices\[3, 1\] = 8"):
        F.subm_conv3d(x, kernel())


def test_maps_die_with_their_tensors_without_the_collector():
    gc.disable()
    try:
        x = line([(1, 1), (2, 2)], grad=True)[0]
        out = F.subm_conv3d(F.conv3d_transpose(F.conv3d(x, kernel(True)), kernel(), like=x), kernel())
        sites = weakref.ref(sparse._object.split("x", x)[0])
        del x, out
        assert sites() is None
    finally:
        gc.enable()
