"""Builds the op library through paddle.utils.cpp_extension. pyproject.toml holds the static metadata.

The library must be built against the user's own Paddle, which pip's isolated build hides. That build still runs on the
user's interpreter, so we look in its folders, and compile in a process that sees them.
"""

from __future__ import annotations

import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
# The package's own __init__ would look for the library that is not built yet.
BUILD = """
import importlib, pathlib, sys, types
package, target, objects, *build_tools = sys.argv[1:]
sys.path += build_tools
sys.modules["_unbuilt"] = types.ModuleType("_unbuilt")
sys.modules["_unbuilt"].__path__ = [package]
importlib.import_module("_unbuilt._build.library").build_into(pathlib.Path(target), pathlib.Path(objects))
"""


def users_environment() -> dict[str, str]:
    """Without what pip sets to isolate a build."""
    if "pip-build-env" not in os.environ.get("PYTHONPATH", ""):
        return dict(os.environ)
    return {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONNOUSERSITE")}


def users_paddle() -> importlib.metadata.Distribution | None:
    """The CPU and GPU distributions overwrite each other, so a GPU's counts first."""
    ask = [sys.executable, "-c", "import sys; print(*sys.path[1:], sep=chr(10))"]
    path = subprocess.run(ask, env=users_environment(), capture_output=True, text=True, check=True).stdout.splitlines()
    found = [
        each
        for each in importlib.metadata.distributions(path=path)
        if (each.metadata["Name"] or "").startswith("paddlepaddle")
    ]
    return max(found, key=lambda each: len(each.metadata["Name"]), default=None)


PADDLE = users_paddle()


class BuildOps(build_ext):
    """The same build as the package makes at import, under a Paddle that it was not built for."""

    def run(self) -> None:
        target = Path(ROOT if self.inplace or self.editable_mode else self.build_lib, "paddle_ext", "_build").resolve()
        for stale in target.glob("ops-*.so"):
            stale.unlink()
        environment = users_environment() if PADDLE else dict(os.environ)
        tools = [entry for entry in sys.path if os.path.isabs(entry) and Path(entry) != ROOT]
        python = [sys.executable, "-W", "ignore:No ccache found"]
        imports = [*python, "-c", "import sys; sys.path += sys.argv[1:]; import paddle", *tools]
        if subprocess.run(imports, env=environment, check=False).returncode:  # As in an image built without a driver.
            self.warn("Paddle cannot be imported here, so the kernels will be built when paddle_ext is first imported")
            return
        places = map(str, (ROOT / "paddle_ext", target, ROOT / "build" / "objects"))
        subprocess.run([*python, "-c", BUILD, *places, *tools], env=environment, check=True)

    def get_outputs(self) -> list[str]:
        return []

    def get_output_mapping(self) -> dict[str, str]:
        return {}


class BuildPython(build_py):
    """Ships the C++ sources, from which the package rebuilds itself for another Paddle."""

    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            shipped = Path(self.build_lib, "paddle_ext", "_build", "custom_ops")
            shutil.rmtree(shipped, ignore_errors=True)
            shutil.copytree(ROOT / "custom_ops", shipped)


name = PADDLE.metadata["Name"] if PADDLE else "paddlepaddle"
# Paddle's development builds call themselves 0.0.0.
requirement = name if PADDLE and PADDLE.version.startswith("0.0.0") else f"{name}>=2.6"
has_kernels = platform.system() == "Linux"
if not has_kernels:
    print("paddle_ext: the kernels need Linux, so this install has only their slower twins", file=sys.stderr)
setup(
    ext_modules=[Extension("paddle_ext._build.ops", sources=[])] if has_kernels else [],
    cmdclass={"build_ext": BuildOps, "build_py": BuildPython},
    setup_requires=[requirement] if has_kernels and not PADDLE else [],
    install_requires=[requirement, "numpy", "setuptools"],
)
