"""Finds the CUDA toolkit, and chooses the architectures to build for. It knows nothing of Paddle."""

from __future__ import annotations

import os
import re
import shutil
import sys
import warnings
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
        stub = any(Path(entry, "nvidia", "cuda_nvcc").is_dir() for entry in sys.path)
        note = ". pip's nvidia-cuda-nvcc-cu11 and -cu12 hold only ptxas: use conda's cuda-nvcc or NVIDIA's toolkit"
        raise BuildError(f"nvcc was not found: put it on the path, or set CUDA_HOME{note if stub else ''}")
    return nvcc


def home() -> Path:
    """nvcc may be a link or a script, but it knows where it really is."""
    plan = execute([_nvcc(), "--dryrun", "-E", "-x", "cu", os.devnull])
    found = re.search(r"^#\$ TOP=(.+)", plan, re.MULTILINE)
    return Path(found[1]).resolve() if found else Path(_nvcc()).resolve().parents[1]


def include_flags() -> list[str]:
    """CUDA 13 moved Thrust, which Paddle includes, into cccl. Debian's headers are in /usr/include, which is searched
    anyway, and would hide the C++ library's own headers if it came first."""
    folders = home() / "include", home() / "include" / "cccl"
    return [f"-isystem{folder}" for folder in folders if folder.resolve() != Path("/usr/include")]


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


def _version_in(command: list[str], pattern: str) -> tuple[int, ...]:
    """Empty if it cannot be told."""
    try:
        found = re.search(pattern + r"(\d+)\.(\d+)", execute(command))
    except BuildError:
        return ()
    return tuple(map(int, found.groups())) if found else ()


def _check_fit(known: list[int], cards: list[int]) -> None:
    """A driver runs machine code from any nvcc of its major version, but PTX only from one no newer than itself."""
    nvcc, driver = _version_in([_nvcc(), "--version"], "release "), _version_in(["nvidia-smi"], "CUDA Version: ")
    named, allowed = ".".join(map(str, nvcc)), ".".join(map(str, driver))
    if nvcc and nvcc < (11, 8):
        raise BuildError(f"nvcc {named} is too old: install 11.8 or later")
    if nvcc and driver and nvcc[0] > driver[0]:
        raise BuildError(
            f"nvcc {named} is too new for the driver, which runs CUDA {allowed}: "
            f"update the driver, or set NVCC to one of version {driver[0]}"
        )
    if cards and max(cards) < known[0]:
        raise BuildError(f"the card is sm_{max(cards)}, and nvcc {named} starts at sm_{known[0]}: use an older nvcc")


def known_architectures() -> list[int]:
    """Those that both nvcc and the kernels have."""
    listed = {int(number) for number in re.findall(r"sm_(\d+)", execute([_nvcc(), "--list-gpu-code"]))}
    if not (known := sorted(each for each in listed if each >= _OLDEST)):
        raise BuildError(f"{_nvcc()} lists no architecture from sm_{_OLDEST} on: install nvcc 11.8 or later")
    return known


def architectures(paddles: Sequence[int] = ()) -> list[int]:
    """Those of PADDLE_CUDA_ARCH_LIST; or else of the cards present; or else all that nvcc and Paddle both have."""
    listed = _parse(os.environ.get("PADDLE_CUDA_ARCH_LIST", ""))
    known = known_architectures()
    if unknown := [each for each in listed if each not in known]:
        raise BuildError(
            f"PADDLE_CUDA_ARCH_LIST has sm_{unknown[0]}, and this nvcc knows sm_{known[0]} to sm_{known[-1]}: "
            f"use {'an older' if unknown[0] < known[0] else 'a newer'} nvcc, or leave it out"
        )
    if listed:  # The library may be for another machine.
        return listed
    _check_fit(known, cards := _cards())
    if cards and max(cards) > known[-1]:
        warnings.warn(
            f"paddle_ext: nvcc is too old for the card, sm_{max(cards)}, whose driver will first have to compile the "
            f"kernels from those for sm_{known[-1]}. A newer nvcc avoids that.",
            stacklevel=2,
        )
    # One that is too old, beside others, gets the twins.
    for_cards = {max(each for each in known if each <= card) for card in cards if card >= known[0]}
    return sorted(for_cards) or [each for each in known if each in paddles] or known


def remedy_for(failure: str) -> str:
    """For a CUDA error that means that the library does not fit this card or driver."""
    if "no kernel image" in failure:
        return " (it was built for other cards: install paddle_ext again here, with an nvcc that knows this one)"
    if "driver version is insufficient" in failure or "unsupported toolchain" in failure:
        return " (its nvcc was too new for this driver: update the driver, or install again with an older nvcc)"
    return ""


def nvcc_command(paddles: Sequence[int] = ()) -> list[str]:
    chosen = architectures(paddles)
    targets = [f"-gencode=arch=compute_{each},code=sm_{each}" for each in chosen]
    return [_nvcc(), *_FLAGS, *targets, f"-gencode=arch=compute_{chosen[-1]},code=compute_{chosen[-1]}", f"-I{SOURCES}"]


def units(paddles: Sequence[int] = ()) -> list[Unit]:
    command = tuple(nvcc_command(paddles))
    return [Unit(source, command) for source in sorted(SOURCES.rglob("*.cu"))]
