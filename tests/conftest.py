import os

# Default to_static runs tiny graphs eagerly, which would test nothing.
os.environ["MIN_GRAPH_SIZE"] = "0"

import numpy as np
import paddle
import pytest

import paddle_ext
from paddle_ext import _backend


@pytest.fixture(autouse=True)
def _same_start():
    assert paddle_ext.info()["backend"] == "native"
    paddle.seed(0)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["native", "composed"])
def backend(request, monkeypatch):
    if request.param == "composed":
        monkeypatch.setattr(_backend, "loaded", None)
    return request.param


@pytest.fixture
def stock():
    """Paddle as it is without us."""
    paddle_ext.unpatch()
    yield
    paddle_ext.unpatch()
    paddle_ext.patch()
