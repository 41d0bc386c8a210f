"""Builds the op library through paddle.utils.cpp_extension. pyproject.toml holds the static metadata."""

import importlib
import shutil
import sys
import types
from pathlib import Path

from paddle.utils.cpp_extension import BuildExtension
from setuptools import setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

# Importing paddle_ext itself would look for the library that is not built yet.
sys.modules["_native"] = types.ModuleType("_native")
sys.modules["_native"].__path__ = [str(Path(__file__).resolve().parent / "paddle_ext" / "_native")]
build, identity, toolchain = (importlib.import_module(f"_native.{name}") for name in ("build", "identity", "toolchain"))


class BuildOps(BuildExtension):
    """Paddle's own steps carry on after a compile error, take one set of flags, and ship their leftovers."""

    def run(self) -> None:
        build_ext.run(self)

    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split(".")).with_name(identity.library_name(identity.wants_cuda())))

    def build_extensions(self) -> None:
        target = Path(self.get_ext_fullpath(self.extensions[0].name))
        for stale in target.parent.glob("ops-*.so"):
            stale.unlink()
        build.build_library(target, Path("build", "objects").resolve(), identity.wants_cuda())


class BuildPython(build_py):
    """Ships the C++ sources, from which the package rebuilds itself for another Paddle."""

    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            shipped = Path(self.build_lib, "paddle_ext", "_native", "custom_ops")
            shutil.rmtree(shipped, ignore_errors=True)
            shutil.copytree(toolchain.SOURCES, shipped)


setup(
    ext_modules=[build.extension()],
    cmdclass={"build_ext": BuildOps, "build_py": BuildPython},
    # The CPU and GPU distributions overwrite each other, so require the one that is here.
    install_requires=[f"{(identity.paddle_distributions() or ['paddlepaddle'])[0]}>=2.6", "numpy", "setuptools"],
)
