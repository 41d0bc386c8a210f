"""The emulated GPU as a Paddle device. Running this file builds it; `EMULATED_GPU=1 pytest` then tests on it."""

import contextlib
import ctypes
import functools
import os
from pathlib import Path
from typing import NamedTuple

from native import standalone

DIRECTORY = standalone.BUILD / "emulated_gpu"
PLUGIN, OPS = DIRECTORY / "plugin" / "libemulator.so", DIRECTORY / "ops.so"
DEVICE = "emulated:0"
ACTIVE = os.environ.get("EMULATED_GPU") == "1"


def binding_units(gpu, sources):
    """As Paddle would compile them, but their objects and warnings are kept."""
    from paddle_ext._build import extension, toolchain

    command = (*toolchain.default_compiler(), *extension.extension(gpu).extra_compile_args)
    return [toolchain.Unit(Path(source), command) for source in sources]


def library():
    """Its description, in which only the bridge is left for Paddle to compile, and its other bindings."""
    from paddle_ext._build import extension

    gpu = extension.Gpu([], [], [str(PLUGIN), *standalone.UBSAN], standalone.EMULATOR / "gpu.cc")
    described = extension.extension(gpu)
    *bindings, bridge = described.sources
    described.sources = [bridge]
    return described, binding_units(gpu, bindings)


def build():
    from paddle_ext._build import extension, toolchain

    units = [*standalone.emulator_units(), *binding_units(None, [standalone.EMULATOR / "plugin.cc"])]
    PLUGIN.parent.mkdir(parents=True, exist_ok=True)
    standalone.link(PLUGIN, units, [*standalone.CXX, "-shared"])
    described, bindings = library()
    units = [*bindings, *standalone.emulated_kernel_units(), *standalone.cpu_units()]
    described.extra_objects = toolchain.compile_units(units, standalone.OBJECTS)
    extension.link_library(described, OPS, standalone.OBJECTS)


def start(cache=DIRECTORY / "cache"):
    """Call it before anything imports Paddle."""
    os.environ["CUSTOM_DEVICE_ROOT"] = str(PLUGIN.parent)
    if cache:  # For the self-test's verdict.
        os.environ["XDG_CACHE_HOME"] = str(cache)
    # A plug-in has no kernels for views. Without Paddle's pool, the emulator knows where each tensor begins and ends.
    os.environ.update(FLAGS_use_stride_kernel="0", FLAGS_use_system_allocator="1")
    # A graph takes our outputs to be on its device, but here the stock ops before ours leave their results on the CPU.
    os.environ.update(FLAGS_pir_apply_inplace_pass="0")
    os.environ["PADDLE_EXT_BACKEND"] = "composed"  # So that importing leaves the ops' names to the other library.
    from paddle_ext import _runtime
    from paddle_ext._build.library import Library
    from paddle_ext._ops import kernels

    kernels.library = Library(OPS)
    _runtime._apply_environment()


class Counts(NamedTuple):
    launches: int
    waits: int


class _Counts(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in Counts._fields]


@functools.cache
def _emulator():
    emulator = ctypes.CDLL(str(PLUGIN))
    emulator.emulator_take_faults.restype = ctypes.c_char_p
    emulator.emulator_take_counts.restype = _Counts
    return emulator


def take_faults():
    return _emulator().emulator_take_faults().decode().splitlines()


def take_counts():
    """Launches, and times that the host waited for the device, since the last call."""
    counts = _emulator().emulator_take_counts()
    return Counts(counts.launches, counts.waits)


@contextlib.contextmanager
def capturing_a_graph():
    _emulator().emulator_set_capturing(True)
    try:
        yield
    finally:
        _emulator().emulator_set_capturing(False)


@contextlib.contextmanager
def before_sm_80():
    _emulator().emulator_set_tensor_cores(False)
    try:
        yield
    finally:
        _emulator().emulator_set_tensor_cores(True)


if __name__ == "__main__":
    build()
