import warnings

import numpy as np
import oracles
import paddle
import pytest
from helpers import array, close, cloud, coo, line, tensor

from paddle_ext import sparse

pytestmark = pytest.mark.usefixtures("backend")


def test_the_constructor_leaves_the_callers_values_alone():
    live, constant = tensor([1.0, 2.0], grad=True), tensor([1.0, 2.0])
    assert sparse.sparse_coo_tensor([[0, 2]], live).stop_gradient and not live.stop_gradient
    x = sparse.sparse_coo_tensor([[0, 2]], constant, stop_gradient=False)
    (sparse.nn.ReLU()(x).values() * 3).sum().backward()
    assert constant.stop_gradient and list(x.shape) == [3] and x.grad.values().tolist() == [3, 3]


@pytest.mark.parametrize("dtype", ["int32", "int64", "float64", "complex64", "uint8"])
def test_other_dtypes_and_ranks(dtype):
    x = sparse.sparse_coo_tensor([[1, 0, 1], [2, 0, 2]], np.arange(12).reshape(3, 2, 2), [2, 3, 2, 2], dtype)
    assert x.dtype == getattr(paddle, dtype)
    assert x.values().numpy().tolist() == [[[8, 10], [12, 14]], [[4, 5], [6, 7]]]


@pytest.mark.parametrize("dtype", ["int64", "float32"])
def test_add_takes_what_stock_paddle_does(dtype):
    first, second = (paddle.to_tensor(values, dtype) for values in ([[0, 1], [2, 0]], [[3, 1], [0, 0]]))
    for convert in (lambda t: t.to_sparse_coo(2), lambda t: t.to_sparse_coo(1), lambda t: t.to_sparse_csr()):
        assert sparse.add(convert(first), convert(second)).to_dense().tolist() == [[3, 2], [2, 0]]


def test_the_same_sites_in_another_order_come_out_sorted():
    out = sparse.add(line([(3, 1), (2, 2)])[0], line([(2, 10), (3, 20)])[0])
    assert (out.indices()[3].tolist(), out.values().flatten().tolist()) == ([2, 3], [12, 21])


def test_concat_of_three_with_an_empty_one():
    out = sparse.concat([line([(3, 1)])[0], line([])[0], line([(1, 5), (3, 7)])[0]])
    assert out.values().tolist() == [[0, 0, 5], [1, 0, 7]]


def test_a_gradient_on_other_sites_is_matched_by_site():
    x, values = line([(3, 1), (2, 2)], grad=True)
    x.backward(line([(2, 10), (5, 99), (3, 20)])[0])
    assert values.grad.flatten().tolist() == [20, 10]


def test_the_gradients_of_several_uses_add_up_in_every_pass():
    leaf = sparse.sparse_coo_tensor([[0, 2]], [-1.0, 2.0], [3], stop_gradient=False)
    for x in (sparse.add(leaf, leaf), leaf, leaf):
        (sparse.nn.ReLU()(x).values().sum() + 10 * x.values().sum() + 100 * x.to_dense().sum()).backward()
    assert leaf.grad.values().tolist() == [440, 444]


def test_voxelize_edges():
    nan, inf = float("nan"), float("inf")
    points = [
        [0, 0, 0],
        [1.99, 0.5, 2.5],
        [2, 0, 0],
        [-1e-6, 0, 0],
        [nan, 0, 0],
        [0, inf, 0],
        [0, 0, -inf],
        [0.5, 0.5, 0.5],
    ]
    x, rows = sparse.voxelize(
        [tensor(points), paddle.zeros([0, 3]), tensor(points[:1], "float32")], [1, 1, 1], [0, 0, 0, 2, 1, 3]
    )
    assert list(x.shape) == [3, 3, 1, 2, 3] and rows.tolist() == [0, 1, -1, -1, -1, -1, -1, 0, 2]
    assert x.indices().T.tolist() == [[0, 0, 0, 0], [0, 2, 0, 1], [2, 0, 0, 0]]
    close(sparse.devoxelize(x, rows)[[0, 4]], [[0.25] * 3, [0] * 3])


def test_voxelize_with_every_point_outside():
    points = tensor([[9.0, 9.0, 9.0]], grad=True)
    x, rows = sparse.voxelize(points, 1, [0, 0, 0, 2, 2, 2])
    out = sparse.devoxelize(x, rows)
    out.sum().backward()
    assert out.tolist() == points.grad.tolist() == [[0, 0, 0]]


def test_a_float32_point_on_a_bound_lies_on_it():
    points = tensor([[-51.2, 0, 0], [0.7, 0, 0], [0.69, 0, 0]])
    x, rows = sparse.voxelize(points, np.float32(0.1), [-51.2, 0, 0, 0.7, 1, 1])
    assert rows.tolist() == [0, -1, 1] and x.indices()[3].tolist() == [0, 518]


@pytest.mark.parametrize("convert", [list, np.float32, tensor])
def test_half_a_voxel_rounds_up_and_less_warns(convert):
    points = tensor([[99.9, 0, 0], [100.1, 0, 0]])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        x, rows = sparse.voxelize(points, convert([0.32, 0.1, 0.05]), convert([0, 0, 0, 100, 70.4, 4]))
    assert list(x.shape[1:4]) == [80, 704, 313] and rows.tolist() == [0, -1]
    with pytest.warns(UserWarning, match="312.4 voxels along x and the grid has 312"):
        sparse.voxelize(points, 1, [0, 0, 0, 312.4, 1, 1])


def test_a_voxels_mean_far_from_the_origin(rng):
    points = (rng.random((400, 3)) * 0.9 + [206_494, 0, 0]).astype("float32")
    x, _ = sparse.voxelize(tensor(points), 1, [206_490, 0, 0, 206_500, 1, 1])
    assert x.values().numpy()[0].tolist() == points.mean(0, float).astype("float32").tolist()


@pytest.mark.parametrize("convert", [np.array, tensor, lambda sizes: tuple(np.int32(sizes))])
def test_windows_may_be_arrays(convert):
    x, sizes = line([(1, 1), (2, 2)])[0], (convert([1, 1, 3]), convert([1, 1, 2]), convert([0, 0, 1]))
    for layer in (sparse.nn.Conv3D(1, 1, *sizes), sparse.nn.MaxPool3D(*sizes)):
        assert layer(x).indices()[3].tolist() == [0, 1]


@pytest.mark.cpu_only(reason="a plug-in device cannot write to a tensor's elements")
@pytest.mark.parametrize("constructor", [sparse.sparse_coo_tensor, paddle.sparse.creation.sparse_coo_tensor])
def test_refilled_indices_change_neither_earlier_outputs_nor_gradients(constructor):
    indices, weight = tensor([[0, 0], [0, 0], [0, 0], [1, 2]]), tensor(np.ones((1, 1, 3, 1, 1), "float32"), grad=True)
    first = sparse.nn.functional.subm_conv3d(constructor(indices, tensor([[1.0], [2.0]]), [1, 1, 1, 8, 1]), weight)
    second = sparse.nn.ReLU()(first)
    loss = second.values().sum()
    indices[3] = tensor([5, 7])
    assert first.indices()[3].tolist() == [1, 2]
    first.indices()[3] = tensor([4, 6])
    assert second.indices()[3].tolist() == [1, 2]
    loss.backward()
    assert weight.grad.flatten().tolist() == [1, 3, 2]


@pytest.mark.cpu_only(reason="a plug-in device cannot write to a tensor's elements")
def test_a_gradient_on_rewritten_sites_raises():
    x, _ = line([(1, 1), (2, 2)], grad=True)
    x.indices()[3] = tensor([4, 6])
    with pytest.raises((RuntimeError, OSError), match="indices were changed in place"):
        x.values().sum().backward()


def norm_of(values, layer):
    return array(layer(line(list(enumerate(values)))[0]).values()).ravel()


def test_batch_norm_follows_the_mode():
    layer = sparse.nn.BatchNorm(1)
    close(norm_of([1, 3], layer), [-1, 1])
    layer.eval()
    close(norm_of([1, 3], layer), [0.8, 2.8], 1e-4)
    layer.train()
    close(norm_of([1, 3], layer), [-1, 1])


def test_batch_norm_running_variance_is_biased():
    layer = sparse.nn.BatchNorm(1)
    norm_of([1, 5], layer)
    close([layer._mean.item(), layer._variance.item()], [0.3, 1.3])


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("use_global_stats", [False, True])
def test_batch_norm_use_global_stats(training, use_global_stats):
    layer = sparse.nn.BatchNorm(1, use_global_stats=use_global_stats)
    layer.training = training
    close(norm_of([1, 3], layer), [1, 3] if use_global_stats else [-1, 1], 1e-4)
    close(layer._mean, [0.2 if training and not use_global_stats else 0])


@pytest.mark.parametrize("values", [[7.0], [1000.1] * 5000])
def test_batch_norm_of_a_constant_is_the_bias(values):
    layer = sparse.nn.BatchNorm(1, bias_attr=paddle.nn.initializer.Constant(0.5))
    close(layer(line(list(enumerate(values)), len(values))[0]).values(), [[0.5]] * len(values), 1e-6)


def test_batch_norm_with_a_large_mean(rng):
    indices, values = cloud(rng, (1, 64, 64, 64), 200_000, 3)
    values = (values + 1e4).astype("float32")
    close(sparse.nn.BatchNorm(3)(coo(indices, values, (1, 64, 64, 64))).values(), oracles.batch_norm(values))


@pytest.mark.parametrize("weight_attr", [False, paddle.ParamAttr(trainable=False), None])
@pytest.mark.parametrize("bias_attr", [False, None])
def test_batch_norm_without_parameters(weight_attr, bias_attr):
    x, values = line([(0, 1), (1, 2), (2, 6)], grad=True)
    out = sparse.nn.BatchNorm(1, weight_attr=weight_attr, bias_attr=bias_attr)(x).values()
    out[0].sum().backward()
    close(out, oracles.batch_norm(array(values)))
    close(values.grad.flatten(), [0.17636, -0.22043, 0.04409], 1e-4)


@pytest.mark.parametrize("dtype", ["int64", "int16", "float32", "complex64"])
@pytest.mark.parametrize("how", ["subtract", "multiply"])
def test_subtract_and_multiply_take_what_add_does(how, dtype):
    first, second = np.array([[0, 5], [2, 0]], dtype), np.array([[3, 2], [0, 0]], dtype)
    for axes in (1, 2):
        x, y = (
            coo(np.array(np.nonzero(a if axes == 2 else a.any(1))), a[a != 0] if axes == 2 else a[a.any(1)], [2] * axes)
            for a in (first, second)
        )
        out = getattr(sparse, how)(x, y)
        assert out.dtype == x.dtype
        assert out.values().tolist() == getattr(np, how)(first, second)[tuple(out.indices().numpy())].tolist()


@pytest.mark.cpu_only(reason="Paddle's own kernels")
def test_csr_tensors_go_to_paddle():
    x, y = (tensor(rows).to_sparse_csr() for rows in ([[0.0, 5.0]], [[3.0, 2.0]]))
    outs = sparse.subtract(x, y), sparse.multiply(x, y), sparse.multiply(x, 2)
    assert [out.to_dense().tolist() for out in outs] == [[[-3, 3]], [[0, 10]], [[0, 10]]]


def test_multiply_on_a_large_grid_and_with_no_site_in_common():
    x, y = (coo(np.array([[0], [79], [1023], [last]]), np.float32([[3]]), (1, 80, 1024, 1024), True) for last in (5, 6))
    assert sparse.multiply(x, x).values().tolist() == [[9]]
    nothing = sparse.multiply(x, y).values()
    nothing.sum().backward()
    assert list(nothing.shape) == [0, 1] and x.grad.values().tolist() == [[0]]


def test_multiply_does_not_read_what_it_drops():
    (x, values), (y, _) = line([(3, float("nan")), (2, 2)], grad=True), line([(2, 10), (5, float("inf"))])
    out = sparse.multiply(x, y).values()
    out.sum().backward()
    assert out.tolist() == [[20]] and values.grad.tolist() == [[0], [10]]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_multiply_by_a_number_or_by_channels(dtype):
    x = coo(np.array([[2, 0]]), tensor([[1.0, 2.0], [3.0, 4.0]], dtype), [3])
    assert sparse.multiply(x, 0.1).values().numpy()[0, 0] == np.array(0.1, dtype)
    assert sparse.multiply(x, tensor([2.0, 10.0], dtype)).values().tolist() == [[2, 20], [6, 40]]


@pytest.mark.parametrize("convert", [list, np.array, tensor])
@pytest.mark.parametrize("keep", [[True, False, True], [False] * 3])
def test_prune_keeps_the_order(keep, convert):
    x, values = line([(5, 1), (0, 2), (2, 3)], grad=True)
    out = sparse.prune(x, convert(keep))
    out.values().sum().backward()
    assert out.indices()[3].tolist() == [5, 2] * keep[0] and values.grad.flatten().tolist() == keep


@pytest.mark.cpu_only(reason="stock's constructor")
def test_prune_takes_a_mask_for_the_rows_as_they_are_stored():
    x = paddle.sparse.creation.sparse_coo_tensor([[4, 1, 4, 4]], [1.0, 2.0, 4.0, 8.0], [5])
    out = sparse.prune(x, x.values() < 5)
    assert (out.indices().tolist(), out.values().tolist()) == ([[4, 1]], [5, 2])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("max_voxels", [0, 7, 10**9])
def test_hard_voxelize_lists_cells_and_counts(dtype, max_voxels, rng):
    points = (rng.integers(-3, 12, (300, 4)) * 0.1).astype(dtype)  # On the cells' edges, where rounding decides.
    points[[0, 5], [1, 2]] = np.nan, np.inf
    limits = [0.1, 0.3, 0.7], [-0.2, 0, 0, 0.9, 0.9, 0.7], 3, max_voxels
    outs = sparse.hard_voxelize(tensor(points), *limits)
    assert [out.dtype for out in outs] == [getattr(paddle, dtype), paddle.int32, paddle.int32]
    for out, expected in zip(outs, oracles.hard_voxelize(points, *limits)):
        close(out, expected, 0)
