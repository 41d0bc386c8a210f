"""Builds the op library through `paddle.utils.cpp_extension`, for setup.py and for a rebuild at import."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import paddle
from paddle.utils.cpp_extension import BuildExtension, CppExtension
from setuptools import Distribution, Extension
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError

from .._paddle.version import VERSION_FLAG, paddle_architectures
from . import cuda, seal, toolchain
from .toolchain import BuildError, Unit


@dataclass(frozen=True)
class Gpu:
    """What CUDA kernels add to a build."""

    units: Sequence[Unit]
    binding_flags: Sequence[str]
    link_flags: Sequence[str]
    bridge: Path = toolchain.SOURCES / "bridge" / "gpu.cc"


def cuda_gpu() -> Gpu:
    link_flags = [*cuda.library_flags(), "-lcudart_static", "-ldl", "-lrt"]
    return Gpu(cuda.units(paddle_architectures()), cuda.include_flags(), link_flags)


@contextlib.contextmanager
def _without_arch_list() -> Iterator[None]:
    """With it, Paddle would take the bindings for CUDA sources, and fail."""
    arch_list = os.environ.pop("PADDLE_CUDA_ARCH_LIST", None)
    try:
        yield
    finally:
        if arch_list is not None:
            os.environ["PADDLE_CUDA_ARCH_LIST"] = arch_list


@_without_arch_list()
def extension(gpu: Gpu | None, for_python: bool = True) -> Extension:
    """Its sources are the bindings. The kernels need flags of their own, so they come in as objects."""
    left_out = Gpu.bridge, Gpu.bridge.with_name("serving.cc" if for_python else "direct.cc")
    sources = [source for source in toolchain.binding_sources() if source not in left_out]
    sources.append(gpu.bridge if gpu else Gpu.bridge)
    described: Extension = CppExtension([str(source) for source in sources])
    described.name = "paddle_ext._build.ops"
    described.extra_compile_args = [
        # Paddle's -w would hide our warnings too; as system headers, its own stay quiet.
        *(flag for flag in described.extra_compile_args if flag != "-w"),
        *(f"-isystem{directory}" for directory in described.include_dirs),
        *toolchain.cxx_flags(),
        *(["-DPADDLE_EXT_CUDA", *gpu.binding_flags] if gpu else []),
        f"-ffile-prefix-map={Path(paddle.__file__).parent}=paddle",
        VERSION_FLAG,
        "-DPADDLE_NO_PYTHON",
        "-O1",
    ]
    described.include_dirs = []
    described.runtime_library_dirs = []  # Paddle is loaded first, and its folder is not the user's.
    # Private symbols cannot be swapped with another library's. Binding at once (-z now) turns a missing
    # Paddle symbol into an error at load, where it would otherwise kill the process at the first call.
    exports = toolchain.SOURCES / "bridge" / "exports.map"
    described.extra_link_args += ["-pthread", "-Wl,-z,now", f"-Wl,--version-script={exports}"]
    described.extra_link_args += gpu.link_flags if gpu else []
    return described


class _BuildBindings(BuildExtension):
    """Paddle checks the compiler's ABI, compiles the bindings and links."""

    objects: Path  # The folder in which object files are kept from one build to the next.

    def run(self) -> None:
        build_ext.run(self)  # Paddle's would go on to write a Python stub for the library.

    def build_extensions(self) -> None:
        # Python's own flags would put this machine's paths into the library.
        compiler = toolchain.default_compiler()
        for role in self.compiler.executables:
            if role.startswith(("compiler", "linker")):
                self.compiler.set_executable(role, [*compiler, "-shared"] if "linker_so" in role else compiler)
        self.compiler._compile = self._compile_if_changed
        super().build_extensions()

    def _compile_if_changed(
        self, target: str, source: str, _: str, first: list[str], last: list[str], *__: Any
    ) -> None:
        """Runs the command that Paddle chose, unless the object file from the last build is up to date."""
        unit = Unit(Path(source), (*toolchain.default_compiler(), *first, *last))
        try:
            shutil.copy(toolchain.compile_units([unit], self.objects)[0], target)
        except BuildError as error:
            print(error, file=sys.stderr)
            raise CCompilerError(source) from error

    def build_extension(self, described: Extension) -> None:
        # Older Paddles put all objects in one folder, where each op.cc would overwrite the last.
        self.compiler.__dict__.pop("object_filenames", None)
        super().build_extension(described)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hides Paddle's and setuptools' progress. The compiler's own messages still reach standard error."""
    disabled = logging.root.manager.disable
    logging.disable(logging.INFO)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)


@_without_arch_list()
def link_library(described: Extension, target: Path, objects: Path) -> None:
    """`target` appears whole or not at all.

    Paddle carries on after a compile error. Here it starts in an empty folder, so the link then fails for lack of
    that object, where it might have found a stale one.
    """
    with tempfile.TemporaryDirectory() as directory:
        command = _BuildBindings(Distribution({"ext_modules": [described]}))
        command.build_lib = command.build_temp = directory
        command.objects = objects
        command.ensure_finalized()
        try:
            with _quiet():
                command.run()
        except (CCompilerError, subprocess.CalledProcessError) as error:
            raise BuildError("the bindings did not compile or link; the compiler's messages are above") from error
        target.parent.mkdir(parents=True, exist_ok=True)
        staged = target.with_suffix(f".{os.getpid()}.tmp")
        shutil.copy(command.get_ext_fullpath(described.name), staged)
        seal.append(staged)
        staged.replace(target)


def build_library(target: Path, objects: Path, gpu: Gpu | None, described: Extension | None = None) -> None:
    """Leaves the object files in the folder `objects`, for the next build."""
    units = [*(gpu.units if gpu else []), *toolchain.kernel_units(toolchain.cxx_command(), platform.machine())]
    described = described or extension(gpu)
    described.extra_objects = toolchain.compile_units(units, objects)
    link_library(described, target, objects)
