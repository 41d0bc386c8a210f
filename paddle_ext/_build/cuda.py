"""Finds the CUDA toolkit, and chooses the architectures to build for. It knows nothing of Paddle."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from .toolchain import SOURCES, BuildError, Unit, execute

_FLAGS = [
    "-std=c++17",
    "-O3",
    "--expt-relaxed-constexpr",
    "--fmad=false",
    "--resource-usage",
    "-Xcompiler=-fPIC,-ffp-contract=off",
]
# The names that Paddle allows in PADDLE_CUDA_ARCH_LIST.
_FAMILIES = {
    "Pascal": "6.0 6.1",
    "Volta": "7.0",
    "Turing": "7.5",
    "Ampere": "8.0 8.6",
    "Ada": "8.9",
    "Hopper": "9.0",
    "Blackwell": "10.0 12.0",
}
_OLDEST = 60


def find_nvcc() -> str | None:
    """`NVCC`, or else the first in `CUDA_HOME`, on the path, in a conda environment, or from pip."""
    if named := os.environ.get("NVCC"):
        return shutil.which(named)
    homes = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH")]
    later = [
        sys.prefix,
        os.environ.get("CONDA_PREFIX"),
        *(home for entry in sys.path for home in sorted(Path(entry).glob("nvidia/*"))),
        "/usr/local/cuda",
    ]
    folders = [
        *(f"{home}/bin" for home in homes if home),
        os.environ.get("PATH", os.defpath),
        *(f"{home}/bin" for home in later if home),
    ]
    return shutil.which("nvcc", path=os.pathsep.join(folders))


def _nvcc() -> str:
    if not (nvcc := find_nvcc()):
        raise BuildError("nvcc was not found: put it on the path, or set CUDA_HOME")
    return nvcc


def home() -> Path:
    """nvcc may be a link or a script, but it knows where it really is."""
    plan = execute([_nvcc(), "--dryrun", "-E", "-x", "cu", os.devnull])
    found = re.search(r"^#\$ TOP=(.+)", plan, re.MULTILINE)
    return Path(found[1]).resolve() if found else Path(_nvcc()).resolve().parents[1]


def library_flags() -> list[str]:
    """pip's and conda's toolkits have `lib`."""
    return [f"-L{folder}" for folder in (home() / "lib64", home() / "lib") if folder.is_dir()]


def _parse(text: str) -> list[int]:
    """From "8.0;8.6+PTX" or "Ampere", to 80 and 86."""
    words = " ".join(_FAMILIES.get(word, word) for word in re.split(r"[;,\s]+", text.replace("+PTX", ""))).split()
    if bad := [word for word in words if not re.fullmatch(r"\d+\.?\da?", word)]:
        raise BuildError(f"PADDLE_CUDA_ARCH_LIST must hold numbers such as 8.6, got {bad[0]!r}")
    return sorted({int(re.sub(r"\D", "", word)) for word in words})


def _cards() -> list[int]:
    try:
        return _parse(execute(["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]))
    except BuildError:
        return []


def architectures(paddles: Sequence[int] = ()) -> list[int]:
    """Those of PADDLE_CUDA_ARCH_LIST; or else of the cards present; or else all that nvcc and Paddle both have."""
    if listed := _parse(os.environ.get("PADDLE_CUDA_ARCH_LIST", "")):
        return listed
    known = sorted({int(number) for number in re.findall(r"sm_(\d+)", execute([_nvcc(), "--list-gpu-code"]))})
    known = [architecture for architecture in known if architecture >= _OLDEST]
    # A card that is newer than nvcc compiles the PTX of an older one. One that is too old gets the twins.
    for_cards = {max(each for each in known if each <= card) for card in _cards() if card >= known[0]}
    return sorted(for_cards) or [each for each in known if each in paddles] or known


def nvcc_command(paddles: Sequence[int] = ()) -> list[str]:
    chosen = architectures(paddles)
    targets = [f"-gencode=arch=compute_{each},code=sm_{each}" for each in chosen]
    return [_nvcc(), *_FLAGS, *targets, f"-gencode=arch=compute_{chosen[-1]},code=compute_{chosen[-1]}", f"-I{SOURCES}"]


def units(paddles: Sequence[int] = ()) -> list[Unit]:
    command = tuple(nvcc_command(paddles))
    return [Unit(source, command) for source in sorted(SOURCES.rglob("*.cu"))]
