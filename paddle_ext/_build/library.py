"""Finds and loads the op library. If none fits the installed Paddle, builds one into the user's cache."""

from __future__ import annotations

import ctypes
import hashlib
import json
import os
import platform
import sys
import tempfile
import warnings
from pathlib import Path

import paddle
from .. import _paddle
from .._paddle import version
from . import seal, toolchain

_HERE = Path(__file__).resolve().parent


def wants_cuda() -> bool:
    return os.environ.get("PADDLE_EXT_CUDA") == "1"


def file_name(cuda: bool) -> str:
    """A library is only ever loaded into the Paddle that it was built against."""
    return f"ops-{version.build_name()}{'-cuda' if cuda else ''}.so"


class Library:
    def __init__(self, path: Path) -> None:
        self.functions = ctypes.CDLL(str(path))
        for name in ("isa", "gpu_type", "schemas"):
            getattr(self.functions, f"paddle_ext_{name}").restype = ctypes.c_char_p
        self.functions.paddle_ext_cached_bytes.restype = ctypes.c_size_t
        self.functions.paddle_ext_prefer_huge_pages.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
        self.gpu_type: str = self.functions.paddle_ext_gpu_type().decode()
        self.schemas: dict[str, dict[str, list[str]]] = json.loads(self.functions.paddle_ext_schemas())
        self.attribute_names = {
            op.removeprefix("paddle_ext_"): [declared.partition(":")[0] for declared in schema["attributes"]]
            for op, schema in self.schemas.items()
        }
        _paddle.register_ops(str(path))


def _try_loading(*paths: Path) -> Library | None:
    for path in paths:
        try:
            if seal.is_intact(path):
                return Library(path)
        except OSError:  # Absent, or in need of a symbol that this system lacks.
            continue
    return None


def _cached_path(cuda: bool) -> Path:
    digest = hashlib.sha256(repr((platform.machine(), platform.libc_ver())).encode())
    for source in (*toolchain.source_files(), _HERE / "toolchain.py", _HERE / "extension.py"):
        digest.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return cache / "paddle_ext" / digest.hexdigest()[:16] / file_name(cuda)


def _rebuild(target: Path, cuda: bool) -> Library:
    import fcntl

    from . import extension

    toolchain.execute([*toolchain.default_compiler(), "--version"])
    target.parent.mkdir(parents=True, exist_ok=True)
    message = f"paddle_ext: building the kernels for Paddle {paddle.__version__}, once, in {target.parent}"
    print(f"{message} (about two minutes)", file=sys.stderr, flush=True)
    # Of several processes that start together, one builds and the others wait for it here.
    with target.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if library := _try_loading(target):
            return library
        with tempfile.TemporaryDirectory() as directory:
            extension.build_library(target, Path(directory), extension.cuda_gpu() if cuda else None)
    return Library(target)


def load() -> Library | None:
    """None, after a warning, if there is no library and none can be built."""
    if {"paddlepaddle", "paddlepaddle-gpu"} <= set(version.distributions()):
        warnings.warn(
            "paddle_ext: paddlepaddle and paddlepaddle-gpu are both installed, and overwrite each other's files. "
            "Uninstall both, install the one you want, then install paddle_ext with pip's --no-build-isolation.",
            stacklevel=2,
        )
    if library := _try_loading(*(_HERE / file_name(cuda) for cuda in (True, False))):
        return library
    try:
        cuda = wants_cuda()
        target = _cached_path(cuda)
        return _try_loading(target) or _rebuild(target, cuda)
    except (toolchain.BuildError, OSError, ImportError) as error:
        warnings.warn(
            f"paddle_ext: there are no kernels for Paddle {paddle.__version__} and building them failed, so the slower "
            "composed path is in use. Install a C++17 compiler (g++, or set CXX) and import paddle_ext again, or set "
            f"PADDLE_EXT_BACKEND=composed to keep this path. The cause: {str(error)[-600:]}",
            stacklevel=2,
        )
        return None
