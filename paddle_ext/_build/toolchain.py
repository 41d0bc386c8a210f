"""Compiles the C++ sources. It knows nothing of Paddle, so the kernels can also be built alone."""

from __future__ import annotations

import hashlib
import os
import shlex
import shutil
import subprocess
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

_HERE = Path(__file__).resolve().parent
# A wheel carries the sources beside this file; a checkout has them at its top.
SOURCES = _HERE / "custom_ops" if (_HERE / "custom_ops").is_dir() else _HERE.parents[1] / "custom_ops"

# Contraction stays off, so that every FMA is one that the source wrote.
FLAGS = [
    "-std=c++17",
    "-O2",
    "-fPIC",
    "-pthread",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-ftree-vectorize",
    "-fno-tree-slp-vectorize",
]
WARNINGS = ["-Wall", "-Wextra", "-Wshadow"]
_AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mpopcnt"]
_ISA_FLAGS: dict[str, dict[str, list[str]]] = {
    "x86_64": {
        "avx2": _AVX2,
        "avx512": [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"],
    },
    "aarch64": {"neon": []},
}


class BuildError(RuntimeError):
    """A compiler is missing or reported an error."""


@dataclass(frozen=True)
class Unit:
    """One run of a compiler."""

    source: Path
    command: tuple[str, ...]


def default_compiler() -> list[str]:
    """Paddle's check of the ABI knows GCC by its name."""
    return shlex.split(os.environ.get("CXX") or ("g++" if shutil.which("g++") else "c++"))


def source_files() -> list[Path]:
    return sorted(path for path in SOURCES.rglob("*") if path.suffix in (".h", ".cc", ".cu", ".cuh", ".map"))


def cxx_flags() -> list[str]:
    return [*FLAGS, *WARNINGS, f"-I{SOURCES}", f"-ffile-prefix-map={SOURCES}=custom_ops"]


def cxx_command(*extra: str, compiler: Sequence[str] = ()) -> tuple[str, ...]:
    return (*(compiler or default_compiler()), *cxx_flags(), *extra)


def binding_sources() -> list[Path]:
    """The files that include Paddle."""
    return sorted({*SOURCES.glob("bridge/*.cc"), *SOURCES.glob("*/op*.cc")})


def isa_units(sources: Sequence[Path], command: Sequence[str], machine: str) -> list[Unit]:
    """Each source once per instruction set, the least demanding set first."""
    targets: dict[str, list[str]] = {"baseline": [], **_ISA_FLAGS.get(machine, {})}
    return [
        Unit(source, (*command, *flags, f"-DPADDLE_EXT_TARGET={isa}", f"-DPADDLE_EXT_{isa.upper()}"))
        for isa, flags in targets.items()
        for source in sources
    ]


def kernel_units(command: Sequence[str], machine: str) -> list[Unit]:
    """Everything that is free of Paddle and CUDA.

    Link these last, in this order. The linker keeps the first copy of a standard-library template, so no
    caller then gets one that was built for a more demanding instruction set than its own.
    """
    per_isa = sorted(SOURCES.glob("*/cpu*.cc"))
    portable = sorted({*SOURCES.rglob("*.cc")} - {*per_isa, *binding_sources()})
    return [Unit(source, tuple(command)) for source in portable] + isa_units(per_isa, command, machine)


def execute(command: Sequence[str]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError as error:
        raise BuildError(f"cannot run {command[0]}: {error}") from error
    if done.returncode != 0:
        raise BuildError(f"{shlex.join(command)}\n{done.stdout}{done.stderr}")
    return done.stdout + done.stderr


def _is_current(target: Path) -> bool:
    try:
        inputs = shlex.split(target.with_suffix(".d").read_text().replace("\\\n", " ").split(":", 1)[1])
        return all(os.stat(name).st_mtime_ns <= target.stat().st_mtime_ns for name in inputs)
    except (OSError, IndexError, ValueError):
        return False


def _compile(unit: Unit, directory: Path) -> Path:
    digest = hashlib.sha256(repr(unit).encode()).hexdigest()[:12]
    target = directory / f"{unit.source.parent.name}-{unit.source.stem}-{digest}.o"
    if not _is_current(target):
        target.unlink(missing_ok=True)
        dependencies = ["-MD", "-MF", str(target.with_suffix(".d"))]
        target.with_suffix(".log").write_text(
            execute([*unit.command, *dependencies, "-c", str(unit.source), "-o", str(target)])
        )
    return target


def compile_units(units: Iterable[Unit], directory: Path) -> list[str]:
    """Compiles what is out of date, in parallel, and returns the objects in order. Warnings go to .log files."""
    directory.mkdir(parents=True, exist_ok=True)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or min(cores, 8))) as workers:
        return [str(target) for target in workers.map(lambda unit: _compile(unit, directory), units)]
