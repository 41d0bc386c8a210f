"""Builds the op library for C++ servers. It has no Python in it, and comes with a CMake package."""

from __future__ import annotations

import os
import platform
import re
import tempfile
from pathlib import Path

import paddle

from . import extension, toolchain
from .toolchain import BuildError

_CMAKE_PACKAGE = """\
# Written by `python -m paddle_ext library`, for Paddle {version}.
if(NOT TARGET paddle_ext::ops)
  set(_paddle_ext_library "${{CMAKE_CURRENT_LIST_DIR}}/libpaddle_ext.so")
  add_library(paddle_ext::ops SHARED IMPORTED)
  # The ops register themselves. A server calls nothing in the library, so the linker would otherwise drop it.
  set_target_properties(paddle_ext::ops PROPERTIES
    IMPORTED_LOCATION "${{_paddle_ext_library}}"
    IMPORTED_SONAME libpaddle_ext.so
    INTERFACE_LINK_OPTIONS "LINKER:--push-state,--no-as-needed,${{_paddle_ext_library}},--pop-state")
endif()
"""


def _read_package(root: Path) -> tuple[Path, bool]:
    """The headers of a Paddle Inference package, and whether it is for a GPU."""
    headers, notes = root / "paddle" / "include", root / "version.txt"
    if not (headers / "paddle/phi/api/ext/op_meta_info.h").is_file():
        raise BuildError(
            f"{root} is no Paddle Inference package of version 3: it has no "
            "paddle/include/paddle/phi/api/ext/op_meta_info.h. Give the folder that holds paddle/ and version.txt"
        )
    facts = dict(re.findall(r"^(.+?): *(\S+)", notes.read_text() if notes.is_file() else "", re.MULTILINE))
    # A package leaves out some headers that the bindings need, such as DenseTensor's. The wheel has them.
    if (version := facts.get("Paddle version", paddle.__version__)) not in (paddle.__version__, "0.0.0"):
        raise BuildError(
            f"{root} is Paddle Inference {version}, and the installed Paddle, which supplies some of the headers, is "
            f"{paddle.__version__}. Run this beside paddlepaddle=={version}; its CPU build will do"
        )
    return headers, facts.get("WITH_GPU") == "ON"


def write_library(folder: Path, root: Path | None = None, objects: Path | None = None) -> Path:
    """Against the installed Paddle, or the Paddle Inference package at `root`. Returns the library's path."""
    if platform.system() != "Linux":
        raise BuildError(f"the kernels need Linux, and this is {platform.system()}")
    headers, for_gpu = _read_package(root.resolve()) if root else (None, False)
    for_gpu = for_gpu if root else paddle.is_compiled_with_cuda() and not paddle.is_compiled_with_rocm()
    try:
        toolchain.execute([*toolchain.default_compiler(), "--version"])
    except BuildError as error:
        raise BuildError(f"there is no C++ compiler: install g++, or set CXX ({error})") from None
    folder.mkdir(parents=True, exist_ok=True)
    gpu = extension.cuda_gpu() if for_gpu and os.environ.get("PADDLE_EXT_CUDA") != "0" else None
    described = extension.extension(gpu, for_python=False)
    described.extra_compile_args[:0] = [f"-isystem{headers}"] if headers else []
    # Paddle's symbols come from whichever of its libraries the server links.
    described.extra_link_args = [flag for flag in described.extra_link_args if not flag.startswith("-l:lib")]
    described.extra_link_args.append("-Wl,-soname,libpaddle_ext.so")
    with tempfile.TemporaryDirectory() as scratch:
        extension.build_library(target := folder / "libpaddle_ext.so", objects or Path(scratch), gpu, described)
    (folder / "paddle_ext-config.cmake").write_text(_CMAKE_PACKAGE.format(version=paddle.__version__))
    return target
