"""Settings: threads, the back end, the instruction set and the memory cache."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import paddle

from . import _checks
from ._entry import named
from ._errors import ArgumentValueError
from ._ops import devices, kernels
from ._paddle.serving import stock_only
from ._paddle.tracing import forget_partial_graphs, keep_full_graphs_apart
from ._version import __version__

_MAX_THREADS = 1024
_threads = 1


@named("set_num_threads")
def set_num_threads(n: int) -> None:
    """Sets how many threads the CPU kernels use. Results do not depend on it.

    The default is `PADDLE_EXT_NUM_THREADS`, or else every core that the affinity mask and CPU quota allow.

    Examples:
        >>> before = paddle_ext.get_num_threads()
        >>> paddle_ext.set_num_threads(3)
        >>> paddle_ext.get_num_threads()
        3
        >>> paddle_ext.set_num_threads(before)
    """
    global _threads
    _threads = _checks.integer("n", n, 1, _MAX_THREADS)
    if kernels.library:
        kernels.library.functions.paddle_ext_set_num_threads(_threads)


def get_num_threads() -> int:
    """How many threads the CPU kernels use.

    Examples:
        >>> paddle_ext.get_num_threads() >= 1
        True
    """
    return _threads


def empty_cache() -> None:
    """Returns to the system the memory kept for reuse as outputs, which is at most 1 GiB.

    Examples:
        >>> paddle_ext.empty_cache()
        >>> paddle_ext.info()["cached_bytes"]
        0
    """
    if kernels.library:
        kernels.library.functions.paddle_ext_empty_cache()


@named("defer_errors")
def defer_errors(enabled: bool = True) -> None:
    """Stops GPU calls from waiting to report bad ids, offsets, lengths and masks.

    Bad values are still never used and change no weight, but the error comes from a later call. `defer_errors(False)`
    waits, and raises one that is still to come. The CPU and the twins always raise at once.

    Examples:
        >>> paddle_ext.defer_errors()
        >>> paddle_ext.defer_errors(False)
    """
    kernels.defer_errors(_checks.flag("enabled", enabled))


@contextlib.contextmanager
def stock_ops() -> Iterator[None]:
    """A context in which each of our ops is its twin: the same maths, composed of Paddle's own ops.

    A model exported in it loads without this package, on any device, and can be converted to ONNX. It holds for the
    calling thread. `to_static` functions are traced again, so that no graph crosses into or out of it.

    Examples:
        >>> import tempfile
        >>> layer, specs = paddle_ext.nn.RowConv(8, 2), [paddle.static.InputSpec([None, None, 8])]
        >>> with tempfile.TemporaryDirectory() as directory, paddle_ext.stock_ops():
        ...     paddle.jit.save(layer, f"{directory}/model", specs)
    """
    keep_full_graphs_apart(stock_only.get)
    forget_partial_graphs()
    before = stock_only.set(True)
    try:
        yield
    finally:
        stock_only.reset(before)
        forget_partial_graphs()


def info() -> dict[str, Any]:
    """Versions, the back end (`native` or `composed`), the instruction set, threads and cached memory.

    `devices` gives each device's own back end, and the reason for it.

    Examples:
        >>> sorted(paddle_ext.info())
        ['backend', 'cached_bytes', 'cuda', 'devices', 'isa', 'paddle', 'threads', 'version']
    """
    loaded = kernels.library
    return {
        "version": __version__,
        "paddle": paddle.__version__,
        "backend": "native" if loaded else "composed",
        "isa": loaded.functions.paddle_ext_isa().decode() if loaded else None,
        "cuda": bool(loaded and loaded.gpu_type),
        "devices": devices.describe(loaded, try_all=False),
        "threads": _threads,
        "cached_bytes": loaded.functions.paddle_ext_cached_bytes() if loaded else 0,
    }


@named("paddle_ext")
def _apply_environment() -> None:
    if text := os.environ.get("PADDLE_EXT_NUM_THREADS", "").strip():
        set_num_threads(
            _checks.integer("PADDLE_EXT_NUM_THREADS", int(text) if text.isdecimal() else text, 1, _MAX_THREADS)
        )
    elif kernels.library:
        set_num_threads(kernels.library.functions.paddle_ext_allowed_cores())
    float32 = _checks.choice("PADDLE_EXT_FLOAT32", os.environ.get("PADDLE_EXT_FLOAT32") or "tf32x3", ("tf32x3", "fma"))
    if kernels.library:
        kernels.library.functions.paddle_ext_set_float32_by_fma(float32 == "fma")
    if isa := os.environ.get("PADDLE_EXT_ISA"):
        _checks.choice("PADDLE_EXT_ISA", isa, ("baseline", "avx2", "avx512", "neon"))
        if kernels.library and not kernels.library.functions.paddle_ext_select_isa(isa.encode()):
            raise ArgumentValueError(f"PADDLE_EXT_ISA is {isa!r}, which this processor does not have")


_apply_environment()
