"""What a bug report needs: the set-up, a fresh self-test of each card, and each op's time beside its twin's."""

from __future__ import annotations

import os
import platform
import re
import time
from collections.abc import Callable, Iterator

import numpy as np
import paddle
from paddle import Tensor

from . import sparse
from ._build import cuda, toolchain
from ._ops import devices, kernels, self_test
from ._paddle.version import build_name
from ._runtime import stock_ops
from .nn import functional as F

_SETTINGS = ("PADDLE_EXT_", "PADDLE_CUDA_", "FLAGS_", "CUDA_VISIBLE_DEVICES", "CUDA_HOME", "NVCC", "CXX")
ROWS = 32768  # Of each timed input.


def _calls() -> dict[str, tuple[Tensor, Callable[[Tensor], Tensor]]]:
    """By op, an input and what to time on it."""
    rng = np.random.default_rng(0)

    def numbers(*shape: int) -> Tensor:
        return paddle.to_tensor(rng.standard_normal(shape, np.float32))

    grid = [1, 4, 128, max(1, ROWS // 128)]
    sites = paddle.to_tensor(np.array(np.unravel_index(rng.choice(np.prod(grid), ROWS, replace=False), grid)))
    ids = paddle.to_tensor(rng.integers(0, ROWS, (ROWS // 8, 32)))
    taps, weight, teacher, norm = (
        numbers(20, 256),
        numbers(3, 3, 3, 32, 32),
        numbers(ROWS // 32, 4096),
        sparse.nn.BatchNorm(32),
    )

    def on_sites(values: Tensor) -> Tensor:
        return sparse.sparse_coo_tensor(sites, values, [*grid, 32], stop_gradient=False)

    return {
        "embedding_bag": (numbers(ROWS, 64), lambda table: F.embedding_bag(ids, table)),
        "row_conv": (numbers(8, ROWS // 16, 256), lambda x: F.row_conv(x, taps)),
        "kl_div": (numbers(*teacher.shape), lambda x: F.kl_div_with_logits(x, teacher)),
        "batch_norm": (numbers(ROWS, 32), lambda x: norm(on_sites(x)).values()),
        "sparse_conv": (numbers(ROWS, 32), lambda x: sparse.nn.functional.subm_conv3d(on_sites(x), weight).values()),
        "sparse_tensor": (numbers(ROWS, 32), lambda x: sparse.to_dense(on_sites(x), channels_first=True)),
    }


def _timed(x: Tensor, call: Callable[[Tensor], Tensor]) -> str:
    """The best of a few forward and backward passes."""
    times, x.stop_gradient = [], False
    try:
        for _ in range(5):
            start = time.perf_counter()
            (gradient,) = paddle.grad(call(x), x)
            gradient[:1].numpy()  # It waits for the device.
            times.append(time.perf_counter() - start)
    except Exception as error:
        return f"FAILED: {type(error).__name__}: {' '.join(str(error).split()):.200}"
    return f"{min(times) * 1e3:.3g} ms"


def _tool_version(*command: str) -> str:
    try:
        return next(line for line in toolchain.execute(command).splitlines() if re.search(r"\d\.\d", line))
    except (toolchain.BuildError, StopIteration):
        return "not found"


def retest_cards() -> None:
    """Each card of a model that has not been tried yet. The others then read its verdict."""
    library, seen = kernels.library, set()
    for device, verdict in devices.describe(library, try_all=False, try_current=False).items():
        if library and device != "cpu" and verdict["backend"] == "native":
            devices.try_kernels(library, device, afresh=(card := self_test.describe(library, device)) not in seen)
            seen.add(card)


def lines() -> Iterator[tuple[str, str]]:
    library, device = kernels.library, paddle.get_device()
    yield "system", f"{platform.platform()}, Python {platform.python_version()}"
    yield "paddle build", build_name()
    yield "library", f"{library.path.name}, {library.checksum.hex()}" if library else "none"
    yield "compiler", _tool_version(*toolchain.default_compiler(), "--version")
    yield "nvcc", _tool_version(cuda.find_nvcc() or "nvcc", "--version")
    yield from (("setting", f"{name}={value}") for name, value in os.environ.items() if name.startswith(_SETTINGS))
    if library and library.gpu_type and device != "cpu":
        yield "card", self_test.describe(library, device)
    yield "times", f"forward and backward on {device}: the kernel's, then the twin's"
    verdict = devices.verdict_for(library, device)
    for op, (x, call) in _calls().items():
        own = _timed(x, call) if verdict.backend == "native" and op not in verdict.twins else "no kernel"
        with stock_ops():
            twin = _timed(x, call)
        yield op, f"{own}, {twin}"
