import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import numpy as np
import paddle

import paddle_ext
from paddle_ext._ops import kernels

ROOT = Path(__file__).resolve().parent.parent
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "POD_IP": "127.0.0.1"}


def tensor(value, dtype=None, grad=False):
    """Python floats become float32, as in Paddle."""
    value = paddle.to_tensor(value)
    value = value if dtype is None else value.astype(dtype)
    value.stop_gradient = not grad
    return value


def leaf(value, dtype=None, grad=False):
    """As `tensor`, but a parameter if it gets a gradient, since only a parameter's can be row-sparse."""
    return paddle.nn.Parameter(tensor(value, dtype)) if grad else tensor(value, dtype)


def array(value):
    """Any tensor, dense, row-sparse or of a half type, as a float64 array."""
    if value.is_selected_rows():
        height = value.table.shape[0] if hasattr(value, "table") else value.value().get_selected_rows().height()
        dense = np.zeros((height, value.shape[1]))
        np.add.at(dense, value.rows(), array(paddle.to_tensor(value.numpy())))
        return dense
    return value.astype("float64").numpy()


def close(actual, expected, tolerance=1e-5):
    actual, expected = (array(v) if isinstance(v, paddle.Tensor) else np.asarray(v, float) for v in (actual, expected))
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def bits(value):
    return value.numpy().tobytes()


def cloud(rng, grid, points, channels, duplicates=False):
    """Shuffled indices, and float64 values."""
    cells = rng.choice(int(np.prod(grid)), points, replace=duplicates)
    return np.array(np.unravel_index(cells, grid)).reshape(len(grid), points), rng.standard_normal((points, channels))


def coo(indices, values, grid, grad=False):
    return paddle_ext.sparse.sparse_coo_tensor(indices, values, [*grid, *values.shape[1:]], stop_gradient=not grad)


def line(points, width=8, grad=False):
    """One channel along the width, from (site, value) pairs. Returns the sparse tensor and its values' leaf."""
    values = tensor(np.array([[value] for _, value in points], np.float32).reshape(-1, 1), grad=grad)
    indices = np.array([[0, 0, 0, site] for site, _ in points], np.int64).reshape(-1, 4).T
    return coo(indices, values, [1, 1, 1, width], grad), values


def ones_table(rows, dim=2, **options):
    ones = paddle.nn.initializer.Constant(1)
    return paddle_ext.nn.EmbeddingBag(rows, dim, "sum", weight_attr=ones, **{"sparse": True, **options})


def ones_collection(tables=1, rows=3, **options):
    ones = paddle.nn.initializer.Constant(1)
    return paddle_ext.nn.EmbeddingBagCollection([(rows, 1)] * tables, weight_attr=ones, learning_rate=1.0, **options)


def scaler_on_any_device(scale, enable=True):
    """Paddle turns a GradScaler off on the CPU, though its kernels run there."""
    place = mock.Mock(**{"is_gpu_place.return_value": True})
    tracer = mock.Mock(_expected_place=place)
    with mock.patch.object(sys.modules["paddle.amp.grad_scaler"], "_dygraph_tracer", lambda: tracer):
        scaler = paddle.amp.GradScaler(enable, scale, use_dynamic_loss_scaling=False)
    assert scaler.is_enable() == enable
    return scaler


def twins():
    """A context in which every op is its twin."""
    return mock.patch.object(kernels, "library", None)


@contextlib.contextmanager
def on_cpu():
    before = paddle.get_device()
    paddle.set_device("cpu")
    try:
        yield
    finally:
        paddle.set_device(before)


@contextlib.contextmanager
def recording(owner, name):
    """Yields a list that gets each call's arguments and keywords."""
    calls, original = [], getattr(owner, name)

    def record(*args, **kwargs):
        calls.append((args, kwargs))
        return original(*args, **kwargs)

    with mock.patch.object(owner, name, record):
        yield calls


@contextlib.contextmanager
def threads(count):
    before = paddle_ext.get_num_threads()
    paddle_ext.set_num_threads(count)
    try:
        yield
    finally:
        paddle_ext.set_num_threads(before)


@contextlib.contextmanager
def isa(name):
    before, select = paddle_ext.info()["isa"], kernels.library.functions.paddle_ext_select_isa
    try:
        assert select(name.encode())
        yield
    finally:
        select(before.encode())


def run_python(*arguments, code=None, succeeds=True, cwd=None, timeout=400, **environment):
    """Runs a fresh interpreter that can import the tests' modules."""
    command = [sys.executable, *map(str, arguments)] + (["-c", textwrap.dedent(code)] if code else [])
    env = {**os.environ, "PYTHONPATH": str(ROOT / "tests"), **environment}
    done = subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, timeout=timeout, check=False)
    assert (done.returncode == 0) == succeeds, done.stdout[-3000:] + done.stderr[-5000:]
    return done
