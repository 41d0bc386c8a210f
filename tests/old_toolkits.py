"""Older CUDA toolkits, unpacked into a folder, and a compile of every kernel with each."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DEBIAN = "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://deb.debian.org/debian bookworm"
COMPILE = """
import pathlib, sys
from native.standalone import cuda, toolchain
oldest = cuda.known_architectures()[0]
cuda.os.environ["PADDLE_CUDA_ARCH_LIST"] = str(oldest)
print(f"sm_{oldest}", len(toolchain.compile_units(cuda.units(), pathlib.Path(sys.argv[1]))), "files")
"""


def call(*command, **options):
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL, **options)


def from_debian(folder):
    """11.8. Installing it would put its headers into /usr/include, where every other nvcc would find them."""
    nvcc = folder / "usr" / "lib" / "nvidia-cuda-toolkit" / "bin" / "nvcc"
    if not nvcc.exists():
        (folder / "lists" / "partial").mkdir(parents=True, exist_ok=True)
        (folder / "sources.list").write_text(f"{DEBIAN} main non-free\n")
        places = {"Etc::sourcelist": "sources.list", "Etc::sourceparts": "none", "State::lists": "lists", "Cache": ""}
        apt = ["apt-get", "-qq", *(f"-oDir::{name}={folder / place}" for name, place in places.items())]
        call(*apt, "update")
        call(
            *apt,
            "download",
            "nvidia-cuda-toolkit",
            "nvidia-cuda-dev",
            "libcub-dev",
            "libthrust-dev",
            "libcu++-dev",
            cwd=folder,
        )
        for package in folder.glob("*.deb"):
            call("dpkg", "-x", package, folder)
            package.unlink()
        profile = nvcc.with_name("nvcc.profile")
        profile.unlink()
        profile.write_text(
            f"NVVMIR_LIBRARY_DIR = {nvcc.parents[1]}/libdevice\n"
            f"PATH += {nvcc.parent}:{folder}/usr/bin:\n"
            f'INCLUDES += "-I{folder}/usr/include"\n'
        )
    return nvcc


def from_conda_forge(folder):
    """12.0."""
    if not (nvcc := folder / "bin" / "nvcc").exists():
        assert shutil.which("micromamba"), "install micromamba, or set NVCC_12_0 to that version's nvcc"
        packages = [f"cuda-{name}=12.0" for name in ("nvcc-impl", "cudart-dev", "cccl")]
        call("micromamba", "create", "-y", "-q", "-p", folder, "--override-channels", "-c", "conda-forge", *packages)
    return nvcc


def compile_with(version, directory):
    """For the oldest architecture that it has and we support. "newest" is the nvcc that is installed."""
    environment = dict(os.environ)
    if version != "newest":
        fetch = {"11.8": from_debian, "12.0": from_conda_forge}[version]
        nvcc = os.environ.get(f"NVCC_{version.replace('.', '_')}") or fetch(directory / f"cuda-{version}")
        environment |= {"NVCC": str(nvcc), "NVCC_PREPEND_FLAGS": "-ccbin g++-11"}  # They refuse a newer one.
    subprocess.run(
        [sys.executable, "-c", COMPILE, directory / "objects"], cwd=ROOT / "tests", env=environment, check=True
    )
