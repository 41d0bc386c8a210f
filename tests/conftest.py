"""The suite runs twice. With EMULATED_GPU=1, it is the tests that use `backend` or `device`, on the emulated GPU."""

import gc
import os
import sys

import emulated_gpu

# Default to_static runs tiny graphs eagerly, and falls back in silence. Either would test nothing.
os.environ["MIN_GRAPH_SIZE"] = "0"
os.environ["STRICT_MODE"] = "1"
# Paddle records the call stack for each op of a graph, and most of ours is pytest. Its own reports ignore this.
sys.tracebacklimit = 6
ON_GPU = emulated_gpu.ACTIVE
if ON_GPU:
    emulated_gpu.start()

import numpy as np
import paddle
import pytest
from helpers import twins

import paddle_ext


def pytest_collection_modifyitems(config, items):
    def belongs(item):
        if item.get_closest_marker("gpu_only"):
            return ON_GPU
        if item.get_closest_marker("cpu_only"):
            return not ON_GPU
        return not ON_GPU or not {"backend", "device"}.isdisjoint(item.fixturenames)

    config.hook.pytest_deselected(items=[item for item in items if not belongs(item)])
    items[:] = filter(belongs, items)


def pytest_runtest_setup():
    """to_static collects garbage at each trace, and would spend seconds on all that earlier tests have kept."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _self_tested():
    """Runs the self-test now, so that no test counts its launches, or meets the twins because it failed."""
    verdict = paddle_ext.info()["devices"][paddle.get_device()]
    assert verdict["backend"] == "native" and not verdict["twins"], verdict["reason"]


@pytest.fixture(autouse=True)
def _same_start():
    assert paddle_ext.info()["backend"] == "native"
    assert paddle.get_device() == (emulated_gpu.DEVICE if ON_GPU else "cpu")
    paddle.seed(0)
    yield
    if ON_GPU:
        assert emulated_gpu.take_faults() == []


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["gpu"] if ON_GPU else ["cpu"])
def device(request):
    """For a test of each device's own kernels."""
    return request.param


@pytest.fixture(params=["gpu"] if ON_GPU else ["native", "composed"])
def backend(request):
    """As `device`, and also with the twins on the CPU."""
    if request.param == "composed":
        with twins():
            yield request.param
    else:
        yield request.param


@pytest.fixture
def stock():
    """Paddle as it is without us."""
    paddle_ext.unpatch()
    yield
    paddle_ext.unpatch()
    paddle_ext.patch()
