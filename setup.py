"""Builds the op library through paddle.utils.cpp_extension. pyproject.toml holds the static metadata."""

import importlib
import shutil
import sys
import types
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

# The package's own __init__ would look for the library that is not built yet.
sys.modules["_unbuilt"] = types.ModuleType("_unbuilt")
sys.modules["_unbuilt"].__path__ = [str(Path(__file__).resolve().parent / "paddle_ext")]
extension = importlib.import_module("_unbuilt._build.extension")
library = importlib.import_module("_unbuilt._build.library")
toolchain = importlib.import_module("_unbuilt._build.toolchain")
version = importlib.import_module("_unbuilt._paddle.version")


class BuildOps(build_ext):
    """The same build as the package makes at import, under a Paddle that it was not built for."""

    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split(".")).with_name(library.file_name(library.wants_cuda())))

    def build_extensions(self) -> None:
        target = Path(self.get_ext_fullpath(self.extensions[0].name))
        for stale in target.parent.glob("ops-*.so"):
            stale.unlink()
        gpu = extension.cuda_gpu() if library.wants_cuda() else None
        extension.build_library(target, Path("build", "objects").resolve(), gpu)


class BuildPython(build_py):
    """Ships the C++ sources, from which the package rebuilds itself for another Paddle."""

    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            shipped = Path(self.build_lib, "paddle_ext", "_build", "custom_ops")
            shutil.rmtree(shipped, ignore_errors=True)
            shutil.copytree(toolchain.SOURCES, shipped)


setup(
    ext_modules=[Extension("paddle_ext._build.ops", sources=[])],
    cmdclass={"build_ext": BuildOps, "build_py": BuildPython},
    # The CPU and GPU distributions overwrite each other, so require the one that is here.
    install_requires=[f"{(version.distributions() or ['paddlepaddle'])[0]}>=2.6", "numpy", "setuptools"],
)
