"""`make package-check`: installs the package in every way, beside every supported Paddle, trains a step of each op, and
runs a loop of varying shapes. It also compiles the CUDA kernels with old and new toolkits.

Arguments choose checks by name. Environments go in a temporary folder, or in PACKAGE_CHECK_DIR to keep them.
"""

import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import old_toolkits

ROOT = Path(__file__).resolve().parent.parent
OLDER = ("2.6.2", "3.0.0", "3.2.2")
TOOLKITS = ("11.8", "12.0", "newest")


def run(*command, cwd, **environment):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env={**os.environ, **environment}, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, f"{command}\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
    return done.stdout + done.stderr


class Checks:
    def __init__(self, directory):
        self.directory = directory
        self.checkout, self.dist = directory / "checkout", directory / "dist"
        if not self.checkout.exists():
            run("git", "clone", ROOT, self.checkout, cwd=directory)

    def python(self, name, *requirements):
        path = self.directory / name / "bin" / "python"
        if not path.exists():
            run(sys.executable, "-m", "venv", name, cwd=self.directory)
        if requirements:
            run(path, "-m", "pip", "install", *requirements, cwd=self.directory)
        return path

    def beside(self, version):
        numpy = ["numpy<2"] if version.startswith("2.") else []
        python = self.python(f"p{version}", f"paddlepaddle=={version}", "setuptools>=70.1", *numpy)
        run(python, "-m", "pip", "uninstall", "-y", "paddle_ext", cwd=self.directory)
        return python

    def self_check(self, python, backend="native", **environment):
        output = run(
            python, "-m", "paddle_ext", cwd=self.directory, XDG_CACHE_HOME=str(self.directory / "cache"), **environment
        )
        assert f" {backend}\n" in output and output.count(" ok\n") == 6, output
        cache = str(self.directory / "cache")
        run(
            python,
            self.checkout / "tests" / "varying_shapes.py",
            cwd=self.directory,
            XDG_CACHE_HOME=cache,
            **environment,
        )
        return output

    def wheel_path(self):
        """Built from the sdist, which this checks too."""
        if not self.dist.exists():
            run(
                sys.executable,
                "-m",
                "build",
                "--no-isolation",
                "--outdir",
                self.dist,
                self.checkout,
                cwd=self.directory,
            )
        return next(self.dist.glob("*.whl"))

    def wheel(self):
        with zipfile.ZipFile(self.wheel_path()) as wheel:
            names = wheel.namelist()
            assert {"paddle_ext/py.typed", "paddle_ext/_build/custom_ops/row_conv/cpu.cc"} <= set(names)
            assert all(
                ".dist-info/" in name or name.endswith((".py", ".typed", ".so", ".h", ".cc", ".cu", ".cuh", ".map"))
                for name in names
            )
            for path in (self.directory, sys.prefix, tempfile.gettempdir() + "/"):
                assert not [name for name in names if str(path).encode() in wheel.read(name)], path
            assert b"Requires-Dist: paddlepaddle>=2.6\n" in wheel.read(
                next(name for name in names if name.endswith("METADATA"))
            )
        self.beside("3.3.1")
        assert "building" not in self.self_check(self.python("p3.3.1", self.wheel_path()))

    def git(self):
        self.self_check(self.python("fresh", f"git+file://{self.checkout}"))

    def editable(self):
        self.beside("3.3.1")
        self.self_check(self.python("p3.3.1", "--no-build-isolation", "-e", self.checkout))

    def gpu(self):
        """A plain install beside the real GPU wheel keeps it, and builds, links and loads the CUDA kernels."""
        python = self.python("gpu", "paddlepaddle-gpu==2.6.2", "numpy<2")
        run(python, "-m", "pip", "install", self.checkout, cwd=self.directory, PADDLE_CUDA_ARCH_LIST="7.5")
        installed = run(python, "-m", "pip", "list", "--format=freeze", cwd=self.directory).split()
        assert [name for name in installed if name.startswith("paddlepaddle")] == ["paddlepaddle-gpu==2.6.2"]
        output = self.self_check(python)
        assert "building" not in output and ["cuda", "True"] in map(str.split, output.splitlines()), output

    def older(self, version):
        """The wheel is for 3.3.1. Without a compiler the twins run; with one, three processes share one rebuild."""
        self.beside(version)
        python = self.python(f"p{version}", self.wheel_path())
        assert self.self_check(python, "composed", CXX="no-such-compiler").count("Install a C++17 compiler") == 1
        environment = {**os.environ, "XDG_CACHE_HOME": str(self.directory / "cache")}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        together = [
            subprocess.Popen([python, "-m", "paddle_ext"], cwd=self.directory, env=environment, **pipes)
            for _ in range(3)
        ]
        for process in together:
            output = process.communicate()[0]
            assert process.returncode == 0 and " native\n" in output and "building the kernels" in output, output
        assert "building" not in self.self_check(python)


def main():
    with tempfile.TemporaryDirectory() as temporary:
        checks = Checks(Path(os.environ.get("PACKAGE_CHECK_DIR", temporary)))
        for name in sys.argv[1:] or ("wheel", *OLDER, "git", "editable", "gpu", *(f"nvcc-{each}" for each in TOOLKITS)):
            print(f"{name}: ", end="", flush=True)
            if name.startswith("nvcc-"):
                old_toolkits.compile_with(name.removeprefix("nvcc-"), checks.directory)
            else:
                checks.older(name) if name in OLDER else getattr(checks, name)()
            print("ok", flush=True)


if __name__ == "__main__":
    main()
