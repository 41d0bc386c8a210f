"""Builds the op library against the installed Paddle, for setup.py and for a rebuild at import."""

from __future__ import annotations

import os
import platform
import shutil
from pathlib import Path

import paddle
from setuptools import Extension

from . import toolchain
from .identity import PADDLE_VERSION
from .toolchain import Unit


def extension() -> Extension:
    """Paddle's own description of a custom-op library: its headers, definitions and link arguments."""
    from paddle.utils.cpp_extension import CppExtension

    sources = [os.path.relpath(path) for path in toolchain.source_files()]
    described: Extension = CppExtension([name for name in sources if name.endswith(".cc")], depends=sources)
    described.name = "paddle_ext._native.ops"
    return described


def binding_command(cuda: bool) -> tuple[str, ...]:
    described = extension()
    flags = [
        # Paddle's -w would hide our warnings too; as system headers, its own stay quiet.
        *(flag for flag in described.extra_compile_args if flag != "-w"),
        *(f"-isystem{directory}" for directory in described.include_dirs),
        f"-ffile-prefix-map={Path(paddle.__file__).parent}=paddle",
        f"-DPADDLE_EXT_PADDLE_VERSION={100 * PADDLE_VERSION[0] + PADDLE_VERSION[1]}",
        "-DPADDLE_NO_PYTHON",
        "-D_GLIBCXX_USE_CXX11_ABI=1",
        "-O1",
    ]
    if cuda:
        headers = toolchain.cuda_home() / "include"  # CUDA 13 moved Thrust, which Paddle includes, into cccl.
        flags += ["-DPADDLE_EXT_CUDA", f"-isystem{headers}", f"-isystem{headers / 'cccl'}"]
    return toolchain.cxx_command(toolchain.default_compiler(), *flags)


def build_library(target: Path, directory: Path, cuda: bool) -> None:
    """Leaves object files in `directory`. `target` appears whole or not at all."""
    compiler, described = toolchain.default_compiler(), extension()
    units = [Unit(source, binding_command(cuda)) for source in toolchain.binding_sources()]
    units += toolchain.kernel_units(toolchain.cxx_command(compiler), platform.machine())
    libraries = [*(f"-L{path}" for path in described.library_dirs), *described.extra_link_args]
    if cuda:
        units += toolchain.cuda_units()
        libraries += [f"-L{toolchain.cuda_home() / 'lib64'}", "-lcudart_static", "-ldl", "-lrt"]
    objects = toolchain.compile_units(units, directory)

    # Private symbols cannot be swapped with another library's. Binding at once (-z now) turns a missing
    # Paddle symbol into an error at load, where it would otherwise kill the process at the first call.
    exports, linked = directory / "exports.map", directory / target.name
    exports.write_text("{ global: paddle_ext_*; local: *; };\n")
    options = ["-shared", "-pthread", "-Wl,-z,now", f"-Wl,--version-script={exports}"]
    toolchain.execute([*compiler, *options, *objects, *libraries, "-o", str(linked)])
    target.parent.mkdir(parents=True, exist_ok=True)
    staged = target.with_suffix(f".{os.getpid()}.tmp")
    shutil.copy(linked, staged)
    staged.replace(target)
