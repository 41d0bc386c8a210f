"""Which back end each device has, and why. A GPU gets the kernels only after they have passed a self-test on it."""

from __future__ import annotations

import os
import threading
import warnings
from typing import Any, NamedTuple

import paddle

from .._build.library import Library, reason_against_cuda


class Verdict(NamedTuple):
    backend: str  # "native" or "composed"
    reason: str


_PASSED = Verdict("native", "the CUDA kernels gave the CPU's results on it")
_verdicts: dict[str, Verdict] = {}
_being_tested: set[str] = set()
_lock = threading.RLock()


def _try(device: str) -> Verdict:
    from . import _self_test  # It calls every op, and each op imports this module.

    _being_tested.add(device)
    try:
        _self_test.run(device)
    except Exception as error:
        verdict = Verdict("composed", f"the CUDA kernels failed on it: {str(error).strip():.300}")
        warnings.warn(f"paddle_ext: {device} gets the slower twins, because {verdict.reason}", stacklevel=2)
        return verdict
    finally:
        _being_tested.remove(device)
    return _PASSED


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
        cause = reason_against_cuda()
        return Verdict("composed", f"paddle_ext was built without CUDA kernels{f': {cause}' if cause else ''}")
    with _lock:
        if device in _being_tested or not tries:
            return Verdict("native", "the CUDA kernels will be tried when it is first used")
        if device not in _verdicts:
            _verdicts[device] = _try(device)
        return _verdicts[device]


def describe(library: Library | None, try_all: bool) -> dict[str, dict[str, Any]]:
    """Trying a card takes memory on it, so by default only the current one is tried."""
    names = ["cpu", *paddle.device.get_available_device(), *paddle.device.get_available_custom_device()]
    tried = names if try_all else [paddle.get_device()]
    return {name: verdict_for(library, name, name in tried)._asdict() for name in dict.fromkeys(names)}
