"""Our sparse tensor as a value, and among Paddle's own."""

import copy
import io
import pickle

import numpy as np
import paddle
import pytest
from helpers import array, close, cloud, coo, line, run_python, tensor
from paddle.jit.sot.utils import strict_mode_guard

from paddle_ext import sparse
from paddle_ext.sparse import nn

pytestmark = pytest.mark.usefixtures("backend")
GRID = (2, 3, 4, 5)


def drawn(seed=0, dtype="float32", grid=GRID, points=30):
    indices, values = cloud(np.random.default_rng(seed), grid, points, 3)
    dense = np.zeros((*grid, 3))
    dense[tuple(indices)] = array(values := tensor(values, dtype, grad=True))
    return coo(indices, values, grid, grad=True), values, dense


def arithmetic(x, y):
    return -(2 * x - y * 0.5) + x * y


def test_operators_are_our_joins():
    (x, values, first), (y, _, second) = drawn(0), drawn(1)
    out = arithmetic(x, y)
    close(out.numpy(), arithmetic(first, second))
    out.values().sum().backward()
    close(values.grad, second[tuple(x.indices().numpy())] - 2)
    with pytest.raises(TypeError, match="add: y must be a SparseCooTensor, got int"):
        x + 1


def from_parts(indices, values):
    x = nn.ReLU()(coo(indices, values, GRID, grad=True))
    return arithmetic(x.clone(), x.astype("float64").detach().astype("float32")).to_dense() + 1


@pytest.mark.parametrize("full_graph", [False, pytest.param(True, marks=pytest.mark.cpu_only)])
@strict_mode_guard(False)
def test_operators_and_methods_under_to_static(full_graph):
    x, values, _ = drawn()
    outs = [call(x.indices(), values) for call in (from_parts, paddle.jit.to_static(from_parts, full_graph=full_graph))]
    close(*outs)
    close(*(paddle.grad(out.sum(), values)[0] for out in outs))


@pytest.mark.parametrize("grid", [GRID, GRID[:3]])
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
@pytest.mark.parametrize("name", ["add", "subtract", "multiply"])
def test_a_join_with_a_row_for_each_sample(name, dtype, grid):
    x, values, _ = drawn(0, dtype, grid, 20)
    rows = tensor(np.arange(6).reshape(2, *[1] * (len(grid) - 1), 3) - 2.0, dtype, grad=True)
    samples, given = x.indices().numpy()[0], array(values)
    spread = array(rows).reshape(2, 3)[samples]
    out = getattr(sparse, name)(x, rows)
    close(out.values(), getattr(np, name)(given, spread), 4e-3)
    out.values().backward(tensor(np.ones((20, 3)), dtype))
    slopes = {"add": np.ones((20, 3)), "subtract": -np.ones((20, 3)), "multiply": given}[name]
    close(array(rows.grad).reshape(2, 3), [slopes[samples == sample].sum(0) for sample in range(2)], 4e-3)
    close(values.grad, spread if name == "multiply" else np.ones((20, 3)), 0)


def test_a_dense_operand_may_come_first_and_must_fit():
    x, rows = line([(1, 5)])[0], paddle.full([1, 1, 1, 1, 1], 2.0)
    assert [out.values().item() for out in (rows + x, rows - x, rows * x)] == [7, -3, 10]
    with pytest.raises(ValueError, match=r"multiply: a dense y must have shape \[1, 1, 1, 1, 1\] .* got \[1, 1\]"):
        x * paddle.ones([1, 1])


def through_paddle_save(value):
    paddle.save(value, file := io.BytesIO())
    file.seek(0)
    return paddle.load(file)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64"])
@pytest.mark.parametrize("points", [0, 3])
@pytest.mark.parametrize(
    "duplicate",
    [
        lambda x: x.clone(),
        copy.deepcopy,
        lambda x: pickle.loads(pickle.dumps(x)),
        through_paddle_save,
        lambda x: through_paddle_save({"x": x, "weight": paddle.ones([1])})["x"],
        lambda x: through_paddle_save({"epoch": 1, "batch": [x]})["batch"][0],
    ],
)
def test_copies_are_whole_and_apart(duplicate, points, dtype):
    sites = np.array([[0, 1, 0], [2**20, 7, 3], [5, 5, 5]])[:, :points]
    x = coo(sites, tensor(np.arange(1, 1 + points).reshape(-1, 1), dtype), (2, 2**21, 2**21))
    other = duplicate(x)
    assert type(other) is type(x) and other.shape == x.shape and other.dtype == x.dtype
    assert other.indices().tolist() == sites.tolist() and array(other.values()).ravel().tolist() == [1, 2, 3][:points]
    assert not points or other.values().data_ptr() != x.values().data_ptr()


def test_a_pickle_names_only_the_public_constructor():
    stored = pickle.dumps(line([(1, 5)])[0])
    assert b"paddle_ext.sparse" in stored and b"paddle_ext.sparse._" not in stored


def test_clone_and_astype_keep_the_gradient_and_detach_drops_it():
    x, values, dense = drawn()
    assert x.detach().stop_gradient and x.astype("float64").dtype == paddle.float64
    (x.clone().astype("float64").values() * x.detach().cast("float64").values()).sum().backward()
    close(values.grad, values)
    for seen in (x.numpy(), np.asarray(x), x.tolist()):
        close(seen, dense)


def test_a_leafs_gradient_is_a_value_too():
    x = sparse.sparse_coo_tensor([[2, 0]], [1.0, 2.0], [3], stop_gradient=False)
    (x * x).values().sum().backward()
    assert x.grad.numpy().tolist() == [4, 0, 2]


@pytest.mark.cpu_only(reason="Paddle's own kernels")
def test_stock_ops_take_it_and_give_gradients_and_our_layers_take_theirs(backend):
    (x, values, _), norm, seen = drawn(), nn.BatchNorm(3), []
    middle = norm(x)
    middle.register_hook(lambda gradient: seen.append(gradient.is_sparse_coo()))
    out = nn.ReLU()(paddle.sparse.tanh(middle)).values().sum() + paddle.sparse.square(middle).values().sum()
    (of_middle,) = paddle.grad(out, middle, retain_graph=True) if backend == "native" else (None,)
    out.backward()
    twin = tensor(values.numpy(), grad=True)
    normalised = (twin - twin.mean(0)) / (twin.var(0, unbiased=False) + 1e-5).sqrt()
    (normalised.tanh().clip(min=0).sum() + normalised.square().sum()).backward()
    close(values.grad, twin.grad, 1e-4)
    assert all(seen) and seen and (of_middle is None or of_middle.is_sparse_coo())


@pytest.mark.cpu_only(reason="Paddle's own kernels")
def test_a_write_to_the_indices_of_a_stock_ops_output_does_not_reach_our_layers():
    x, weight = line([(1, 1), (2, 2)])[0], paddle.ones([1, 1, 3, 1, 1])
    theirs = paddle.sparse.tanh(x)
    theirs.indices()[3, 1] = 6
    assert nn.functional.subm_conv3d(x, weight).values().flatten().tolist() == [3, 3]
    close(nn.functional.subm_conv3d(theirs, weight).values().flatten(), np.tanh([1, 2]))
    assert x.indices()[3].tolist() == [1, 2]


@pytest.mark.cpu_only(reason="one process is enough")
def test_the_first_sparse_tensor_changes_nothing_on_paddles_tensors(backend):
    code = """
        from paddles_names import changed_since, located, snapshot
        import paddle_ext
        before = snapshot()
        x = paddle_ext.sparse.sparse_coo_tensor([[1]], [1.0], [2], stop_gradient=False)
        (x + x).to_dense().sum().backward()
        assert changed_since(before) == located(["framework.io._is_state_dict"]), changed_since(before)
    """
    run_python(code=code, PADDLE_EXT_BACKEND=backend)


def test_paddles_sparse_conversion_gives_our_sync_batch_norm():
    model = paddle.nn.Sequential(nn.BatchNorm(3), paddle.nn.Sequential(nn.SyncBatchNorm(3)))
    weight, converted = model[0].weight, paddle.sparse.nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert type(converted[0]) is type(converted[1][0]) is nn.SyncBatchNorm and converted[0].weight is weight
    close(converted(drawn()[0]).values().mean(0), [0, 0, 0])
