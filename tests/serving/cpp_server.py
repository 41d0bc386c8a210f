"""Builds the library for C++ as a user would, and talks to a server that links it."""

import functools
import math
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build"
LIBRARY, PROGRAMS = BUILD / "library", BUILD / "serving"
DTYPES = {0: "float32", 1: "int64", 2: "int32", 7: "float64"}
CODES = {name: code for code, name in DTYPES.items()}


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@functools.cache
def build():
    """The server and the example."""
    run(sys.executable, "-m", "paddle_ext", "library", LIBRARY, "--objects", BUILD / "objects")
    cmake = shutil.which("cmake", path=sysconfig.get_path("scripts")) or "cmake"
    run(cmake, "-S", HERE, "-B", PROGRAMS, f"-Dpaddle_ext_DIR={LIBRARY}", f"-DPython3_EXECUTABLE={sys.executable}")
    run(cmake, "--build", PROGRAMS, "-j2")
    return PROGRAMS


class ServerError(Exception):
    """What the server caught."""


class Server:
    def __init__(self, prefix, **options):
        command = [build() / "server", prefix]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options)
        assert b"ready\n" in iter(self.process.stdout.readline, b"")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.stdin.close()
        assert self.process.wait() == 0

    def __call__(self, inputs, repeats=1):
        (outputs,) = self.at_once([inputs], repeats)
        if isinstance(outputs, ServerError):
            raise outputs
        return outputs

    def at_once(self, requests, repeats=1):
        """Each request's outputs or error, from a thread of its own."""
        send = self.process.stdin.write
        send(f"{len(requests)} {len(requests[0])} {repeats}\n".encode())
        for array in (array for inputs in requests for array in inputs):
            send(" ".join(map(str, [CODES[array.dtype.name], array.ndim, *array.shape])).encode() + b"\n")
            send(array.tobytes())
        self.process.stdin.flush()
        return [self._answer() for _ in requests]

    def _answer(self):
        source, arrays = self.process.stdout, []
        count, number = source.readline().split()
        if int(count) < 0:
            return ServerError(source.read(int(number)).decode())
        self.seconds = float(number)
        for _ in range(int(count)):
            code, *shape = map(int, source.readline().split())
            dtype = np.dtype(DTYPES[code])
            arrays.append(np.frombuffer(source.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape))
        return arrays
