"""Finds the ops whose CUDA kernels fail on a card. It tries them in a child process, where a fault costs nothing."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import paddle

from ..._build.library import Library, cache_folder, one_process_at_a_time
from ..._paddle.tensors import eagerly_on, tensor_from

OPS = ("embedding_bag", "row_conv", "kl_div", "batch_norm", "sparse_conv", "sparse_tensor")
_SECONDS = 900  # A card that is newer than the library first compiles its kernels, which can take minutes.
# Failures that may be the moment's, and so are not remembered.
_PASSING = ("MemoryError", "it took more than")
_CHILD = "import sys; from paddle_ext._ops import self_test; self_test.as_child(*sys.argv[1:])"


def _failure_of(op: str, device: str) -> str | None:
    from . import cases  # It calls every op, and each op imports this module.

    try:
        case = cases.first_difference(op, device)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
    return case and f"it gave other results than the CPU for {case}"


def as_child(path: str, device: str, log: str, *ops: str) -> None:
    """Logs a line once it has the card, and one for each op. After a failure, its context may be lost."""
    from .. import devices, kernels

    kernels.library = Library(Path(path))
    kernels.library.functions.paddle_ext_set_num_threads(2)
    kernels.library.functions.paddle_ext_set_float32_by_fma(os.environ.get("PADDLE_EXT_FLOAT32") == "fma")
    with eagerly_on(device), devices.on_trial(device), open(log, "w", buffering=1) as lines:
        tensor_from(np.zeros(1)).numpy()
        print("null", file=lines)
        for op in ops:
            print(json.dumps(failure := _failure_of(op, device)), file=lines)
            if failure:
                break


def _in_a_child(library: Library, device: str, ops: Sequence[str]) -> list[str | None]:
    """For the first ops, up to one that fails. It is empty if the child could not have the card."""
    settings = {
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[3]), *filter(None, sys.path)]),
        "PADDLE_EXT_BACKEND": "composed",  # It loads this very library by itself.
        "FLAGS_allocator_strategy": "auto_growth",
    }
    with tempfile.NamedTemporaryFile("r") as log:
        command = [sys.executable, "-c", _CHILD, str(library.path), device, log.name, *ops]
        try:
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS, env=os.environ | settings
            )
            ending = f"it ended its process with status {done.returncode}"
        except subprocess.TimeoutExpired:
            ending = f"it took more than {_SECONDS} seconds"
        except OSError:
            return []
        if not (lines := list(map(json.loads, log))):
            return []
    return lines[1:] if any(lines) or len(lines) > len(ops) else [*lines[1:], ending]


def _run(library: Library, device: str) -> dict[str, str]:
    found: list[str | None] = []
    while ops := OPS[len(found) :]:
        found += _in_a_child(library, device, ops) or [_failure_of(op, device) for op in ops]
    return {op: failure for op, failure in zip(OPS, found) if failure}


def describe(library: Library, device: str) -> str:
    """The card's model, and its driver."""
    card = library.functions.paddle_ext_describe_card(int(device.partition(":")[2] or 0)).decode()
    driver = Path("/proc/driver/nvidia/version")
    return f"{card}; {driver.read_text().splitlines()[0]}" if driver.is_file() else str(card)


@contextlib.contextmanager
def _record_of(library: Library, device: str) -> Iterator[Path]:
    """Of ranks that start together, one runs the test and the others wait here for its verdict."""
    key = library.checksum, paddle.__version__, describe(library, device), os.environ.get("PADDLE_EXT_FLOAT32")
    name = f"self-test-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.json"
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(one_process_at_a_time(record := cache_folder() / name))
        except OSError:  # The cache cannot be written, so each process runs the test.
            record = Path(stack.enter_context(tempfile.TemporaryDirectory()), name)
        yield record


def failures(library: Library, device: str, afresh: bool = False) -> dict[str, str]:
    """By op, why its kernels must not be used."""
    with _record_of(library, device) as record:
        with contextlib.suppress(OSError, ValueError):
            if not afresh:
                return dict(json.loads(record.read_text()))
        found = _run(library, device)
        with contextlib.suppress(OSError):
            record.unlink(missing_ok=True)
            if not any(cause in failure for failure in found.values() for cause in _PASSING):
                record.write_text(json.dumps(found))
        return found
