"""Finds and loads the op library. If none fits the installed Paddle, builds one into the user's cache."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import json
import os
import platform
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import paddle

from .._paddle import coo, version
from .._paddle.custom_ops import register_ops
from . import cuda as cuda_toolkit
from . import seal, toolchain

_HERE = Path(__file__).resolve().parent
_CUDA_FAILURE = "cuda-failure.txt"


def reason_against_cuda() -> str | None:
    """Why a library built now would have no CUDA kernels. PADDLE_EXT_CUDA=1 insists on them."""
    asked = os.environ.get("PADDLE_EXT_CUDA")
    if asked in ("0", "1"):
        return "PADDLE_EXT_CUDA is 0" if asked == "0" else None
    if not paddle.is_compiled_with_cuda() or paddle.is_compiled_with_rocm():
        return "this Paddle has no CUDA"
    try:
        cuda_toolkit.architectures(version.paddle_architectures())
    except toolchain.BuildError as error:
        return str(error)
    return None


@functools.cache
def reason_for_no_cuda() -> str | None:
    """Why the installed library has no CUDA kernels, if that is known."""
    failure = _HERE / _CUDA_FAILURE
    return failure.read_text() if failure.is_file() else reason_against_cuda()


def build_into(directory: Path, objects: Path) -> None:
    """For setup.py."""
    from . import extension

    (directory / _CUDA_FAILURE).unlink(missing_ok=True)
    if not (reason := reason_against_cuda()):
        print("paddle_ext: building with CUDA kernels", file=sys.stderr)
        try:
            return extension.build_library(directory / file_name(True), objects, extension.cuda_gpu())
        except toolchain.BuildError as error:
            if os.environ.get("PADDLE_EXT_CUDA") == "1":
                raise
            reason = f"they did not build, which PADDLE_EXT_CUDA=1 would make an error: {str(error)[-1500:]}"
            # pip hides a build's output, so the first GPU tensor's warning repeats this.
            directory.mkdir(parents=True, exist_ok=True)
            (directory / _CUDA_FAILURE).write_text(reason)
            warnings.warn("paddle_ext: the CUDA kernels did not build, so GPUs will get the slower twins", stacklevel=2)
    print(f"paddle_ext: building without CUDA kernels: {reason}", file=sys.stderr)
    extension.build_library(directory / file_name(False), objects, None)


def file_name(cuda: bool) -> str:
    """A library is only ever loaded into the Paddle that it was built against."""
    return f"ops-{version.build_name()}{'-cuda' if cuda else ''}.so"


class Library:
    def __init__(self, path: Path) -> None:
        self.path, self.checksum, self.functions = path, seal.read(path), ctypes.CDLL(str(path))
        for name in ("isa", "gpu_type", "schemas", "defer_errors", "describe_card"):
            getattr(self.functions, f"paddle_ext_{name}").restype = ctypes.c_char_p
        self.functions.paddle_ext_cached_bytes.restype = ctypes.c_size_t
        self.functions.paddle_ext_prefer_huge_pages.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
        self.gpu_type: str = self.functions.paddle_ext_gpu_type().decode()
        self.schemas: dict[str, dict[str, list[str]]] = json.loads(self.functions.paddle_ext_schemas())
        self.attribute_names = {
            op.removeprefix("paddle_ext_"): [declared.partition(":")[0] for declared in schema["attributes"]]
            for op, schema in self.schemas.items()
        }
        caller = ctypes.PYFUNCTYPE(ctypes.py_object)(("paddle_ext_direct_caller", self.functions))
        self.call_directly: Callable[..., list[paddle.Tensor] | None] | None = caller()
        two_addresses = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
        self.assign_tensor = two_addresses(("paddle_ext_assign_tensor", self.functions))
        register_ops(str(path))
        self.functions.paddle_ext_admit_sparse_half_precision()
        coo.holds_half_precision = True


def _try_loading(*paths: Path) -> Library | None:
    for path in paths:
        try:
            if seal.is_intact(path):
                return Library(path)
        except OSError:  # Absent, or in need of a symbol that this system lacks.
            continue
    return None


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "paddle_ext")


@contextlib.contextmanager
def one_process_at_a_time(target: Path) -> Iterator[None]:
    """Of several processes that start together, one makes a file and the others wait for it here."""
    import fcntl

    target.parent.mkdir(parents=True, exist_ok=True)
    with target.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _cached_path(cuda: bool) -> Path:
    digest = hashlib.sha256(repr((platform.machine(), platform.libc_ver())).encode())
    if cuda:  # Machines that share a home folder may have other cards.
        digest.update(repr(cuda_toolkit.architectures(version.paddle_architectures())).encode())
    for source in (*toolchain.source_files(), *sorted(_HERE.glob("*.py"))):
        digest.update(source.read_bytes())
    return cache_folder() / digest.hexdigest()[:16] / file_name(cuda)


def _rebuild(target: Path, cuda: bool) -> Library:
    from . import extension

    toolchain.execute([*toolchain.default_compiler(), "--version"])
    message = f"paddle_ext: building the kernels for Paddle {paddle.__version__}, once, in {target.parent}"
    print(f"{message} (about {'ten' if cuda else 'two'} minutes)", file=sys.stderr, flush=True)
    with one_process_at_a_time(target):
        if library := _try_loading(target):
            return library
        with tempfile.TemporaryDirectory() as directory:
            extension.build_library(target, Path(directory), extension.cuda_gpu() if cuda else None)
    return Library(target)


def _cached_or_rebuilt(cuda: bool) -> Library:
    target = _cached_path(cuda)
    return _try_loading(target) or _rebuild(target, cuda)


def load() -> Library | None:
    """None, after a warning, if there is no library and none can be built."""
    if {"paddlepaddle", "paddlepaddle-gpu"} <= set(version.distributions()):
        warnings.warn(
            "paddle_ext: paddlepaddle and paddlepaddle-gpu are both installed, and overwrite each other's files. "
            "Uninstall both, install the one you want, then install paddle_ext again.",
            stacklevel=2,
        )
    if platform.system() != "Linux":
        warnings.warn(
            "paddle_ext: the kernels need Linux (WSL2 will do), so every op runs as its slower twin, made of Paddle's "
            "own ops. Set PADDLE_EXT_BACKEND=composed to accept that without this warning.",
            stacklevel=2,
        )
        return None
    if library := _try_loading(*(_HERE / file_name(cuda) for cuda in (True, False))):
        return library
    try:
        try:
            return _cached_or_rebuilt(cuda=not reason_against_cuda())
        except toolchain.BuildError as error:
            if reason_against_cuda():
                raise
            warnings.warn(
                f"paddle_ext: the CUDA kernels did not build; PADDLE_EXT_CUDA=0 stops it trying. "
                f"The cause: {str(error)[-600:]}",
                stacklevel=2,
            )
            return _cached_or_rebuilt(cuda=False)
    except (toolchain.BuildError, OSError, ImportError) as error:
        warnings.warn(
            f"paddle_ext: there are no kernels for Paddle {paddle.__version__} and building them failed, so every op "
            "runs as its slower twin. Install a C++17 compiler (g++, or set CXX) and import paddle_ext again, or set "
            f"PADDLE_EXT_BACKEND=composed to keep the twins. The cause: {str(error)[-600:]}",
            stacklevel=2,
        )
        return None
