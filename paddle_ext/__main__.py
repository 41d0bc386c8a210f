"""`python -m paddle_ext` prints the set-up, then trains a step of each op and checks it against a known answer."""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import paddle
from paddle import Tensor

from . import _report, info, sparse
from ._build.toolchain import BuildError
from ._ops import devices, kernels
from .nn import functional as F


def _line(values: Tensor) -> Tensor:
    return sparse.sparse_coo_tensor([[0, 0], [0, 0], [0, 0], [3, 2]], values, [1, 1, 1, 8, 1], stop_gradient=False)


def _taps() -> Tensor:
    return paddle.to_tensor([[1.0], [10.0], [100.0]])


_ROOT = math.exp(-0.5)
_LOW = 1 / (1 + math.e)
# Each op is given the column [1, 2]. Then come its output, and the gradient of its first element.
_CHECKS: dict[str, tuple[Callable[[Tensor], Tensor], list[float], list[float]]] = {
    "embedding_bag": (lambda x: F.embedding_bag(paddle.to_tensor([[0, 1, 1, 1]]), x), [1.75], [0.25, 0.75]),
    "row_conv": (lambda x: F.row_conv(x, _taps()), [21, 2], [1, 10]),
    "batch_norm": (lambda x: sparse.nn.BatchNorm(1, epsilon=0.75)(_line(x)).values(), [-0.5, 0.5], [0.375, -0.375]),
    "sparse_conv": (
        lambda x: sparse.nn.functional.subm_conv3d(
            _line(x), _taps().reshape([1, 1, 3, 1, 1]), paddle.ones([1])
        ).values(),
        [13, 121],
        [10, 1],
    ),
    "kl_div": (
        lambda x: paddle.nn.KLDivLoss("sum", log_target=True)(-x, paddle.full([2, 1], -0.5)),
        [2 * _ROOT],
        [_ROOT, _ROOT],
    ),
    "kl_div_with_logits": (
        lambda x: F.kl_div_with_logits(x.flatten(), paddle.zeros([2])),
        [-math.log(4 * _LOW * (1 - _LOW)) / 2],
        [_LOW - 0.5, 0.5 - _LOW],
    ),
}


def _verdict(op: Callable[[Tensor], Tensor], output: list[float], gradient: list[float]) -> str:
    x = paddle.create_parameter([2, 1], "float32")
    x.set_value(np.array([[1], [2]], "float32"))
    try:
        out = op(x)
        out.flatten()[0].backward()
        paddle.optimizer.SGD(1.0, parameters=[x]).step()
    except Exception as error:
        return f"FAILED: {type(error).__name__}: {error}"
    found, expected = [*out.numpy().ravel(), *([1, 2] - x.numpy().ravel())], [*output, *gradient]
    return "ok" if np.allclose(found, expected, atol=1e-5) else f"FAILED: got {found}, expected {expected}"


def _check() -> int:
    facts = {**info(), "numpy": np.__version__, "device": paddle.get_device()}
    del facts["devices"]
    for name, value in facts.items():
        print(f"{name:20}{value}")
    for name, chosen in devices.describe(kernels.library, try_all=True).items():
        print(f"{name:20}{chosen['backend']}: {chosen['reason']}")
    verdicts = {name: _verdict(*check) for name, check in _CHECKS.items()}
    for name, verdict in verdicts.items():
        print(f"{name:20}{verdict}")
    return int(set(verdicts.values()) != {"ok"})


def _full_report() -> int:
    _report.retest_cards()
    failed = _check() or any(device["twins"] for device in info()["devices"].values())
    for name, value in _report.lines():
        print(f"{name:20}{value}", flush=True)
        failed = failed or "FAILED" in value
    return int(failed)


def _library(options: argparse.Namespace) -> int | str:
    from ._build.serving import write_library

    print("Compiling, which takes a few minutes", file=sys.stderr, flush=True)
    try:
        print("Wrote", write_library(options.folder, options.paddle_inference, options.objects))
    except (BuildError, OSError) as error:
        return f"error: {error}"
    return 0


def _main() -> int | str:
    parser = argparse.ArgumentParser("python -m paddle_ext", description=__doc__)
    parser.add_argument("--report", action="store_true", help="also test each GPU afresh, and time each op")
    library = parser.add_subparsers(dest="command").add_parser("library", help="build the ops for a C++ server")
    library.add_argument("folder", type=Path, help="gets libpaddle_ext.so and a CMake package")
    library.add_argument("--paddle-inference", type=Path, metavar="ROOT", help="the package that the server links")
    library.add_argument("--objects", type=Path, help="a folder that keeps the object files for the next build")
    options = parser.parse_args()
    if options.command:
        return _library(options)
    return _full_report() if options.report else _check()


if __name__ == "__main__":
    sys.exit(_main())
