"""Which back end each device has, and why. A GPU gets the kernels only after they have passed a self-test on it."""

from __future__ import annotations

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import paddle

from .._build.cuda import remedy_for
from .._build.library import Library, reason_for_no_cuda
from . import self_test


class Verdict(NamedTuple):
    backend: str  # "native" or "composed"
    reason: str
    twins: tuple[str, ...] = ()  # The ops that failed on a native device.


_verdicts: dict[str, Verdict] = {}
_on_trial: set[str] = set()
_lock = threading.RLock()


@contextlib.contextmanager
def on_trial(device: str) -> Iterator[None]:
    """The device's kernels run untested, for the thread that is testing them."""
    with _lock:
        _on_trial.add(device)
        try:
            yield
        finally:
            _on_trial.remove(device)


def try_kernels(library: Library, device: str, afresh: bool = False) -> None:
    with on_trial(device):
        _verdicts.pop(device, None)
        failures = self_test.failures(library, device, afresh)
        if not failures:
            _verdicts[device] = Verdict("native", "the CUDA kernels gave the CPU's results on it")
            return
        causes = {cause: [op for op in failures if failures[op] == cause] for cause in failures.values()}
        reason = "; ".join(f"{', '.join(ops)} failed: {cause}{remedy_for(cause)}" for cause, ops in causes.items())
        backend = "composed" if len(failures) == len(self_test.OPS) else "native"
        _verdicts[device] = Verdict(backend, reason, tuple(failures))
    warnings.warn(
        f"paddle_ext: on {device}, an op that fails its self-test runs as its slower twin. {reason}. "
        "Please report it, with the output of `python -m paddle_ext --report`.",
        stacklevel=2,
    )


def verdict_for(library: Library | None, device: str, tries: bool = True) -> Verdict:
    """`device` is a name such as "gpu:1"."""
    if library is None:
        return Verdict("composed", "PADDLE_EXT_BACKEND asks for it, or the kernels could not be built here")
    if device == "cpu":
        return Verdict("native", "it has its own kernels")
    kind = device.partition(":")[0]
    if kind not in ("gpu", library.gpu_type):
        return Verdict("composed", "there are kernels only for CPUs and CUDA")
    if known := _verdicts.get(device):
        return known
    if os.environ.get("PADDLE_EXT_CUDA") == "0":
        return Verdict("composed", "PADDLE_EXT_CUDA is 0")
    if not library.gpu_type:
        cause = reason_for_no_cuda()
        return Verdict("composed", f"paddle_ext was built without CUDA kernels{f': {cause}' if cause else ''}")
    with _lock:
        if device in _on_trial or not tries:
            return Verdict("native", "the CUDA kernels will be tried when it is first used")
        if device not in _verdicts:
            try_kernels(library, device)
        return _verdicts[device]


def describe(library: Library | None, try_all: bool, try_current: bool = True) -> dict[str, dict[str, Any]]:
    """Trying a card takes memory on it, so by default only the current one is tried."""
    names = ["cpu", *paddle.device.get_available_device(), *paddle.device.get_available_custom_device()]
    tried = names if try_all else [paddle.get_device()] * try_current
    return {name: verdict_for(library, name, name in tried)._asdict() for name in dict.fromkeys(names)}
