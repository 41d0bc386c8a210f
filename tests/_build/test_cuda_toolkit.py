"""Finding nvcc, and choosing what to build for. The toolkits here are scripts."""

import sys

import paddle
import pytest

from paddle_ext._build import cuda, library, toolchain


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture(autouse=True)
def _no_toolkit(monkeypatch, tmp_path):
    for name in ("NVCC", "CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX", "PADDLE_CUDA_ARCH_LIST", "PADDLE_EXT_CUDA"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    monkeypatch.setattr(
        sys, "path", [str(tmp_path / "site"), *(entry for entry in sys.path if "packages" not in entry)]
    )


@pytest.mark.parametrize(
    ("folder", "variable"),
    [("path", None), ("home/bin", "CUDA_HOME"), ("conda/bin", "CONDA_PREFIX"), ("site/nvidia/cu13/bin", None)],
)
def test_nvcc_is_found_wherever_it_was_installed(folder, variable, monkeypatch, tmp_path):
    nvcc = script(tmp_path / folder / "nvcc", f"echo '#$ TOP={tmp_path / folder}/..'")
    (tmp_path / folder).with_name("lib").mkdir()
    if variable:
        monkeypatch.setenv(variable, str((tmp_path / folder).parent))
    assert cuda.find_nvcc() == nvcc and cuda.library_flags() == [f"-L{(tmp_path / folder).with_name('lib')}"]


@pytest.mark.parametrize(
    ("listed", "cards", "paddles", "expected"),
    [
        ("7.0;8.6+PTX", "9.0", [], [70, 86]),
        ("Turing 9.0a", "", [], [75, 90]),
        ("", "7.5 9.0 7.5", [80], [75, 90]),
        ("", "12.0", [], [90]),
        ("", "", [61, 70, 80, 120], [70, 80]),
        ("", "", [], [70, 75, 80, 90]),
    ],
)
def test_architectures(listed, cards, paddles, expected, monkeypatch, tmp_path):
    script(tmp_path / "path" / "nvcc", "echo sm_52 sm_70 sm_75 sm_80 sm_90")
    script(tmp_path / "path" / "nvidia-smi", f"echo {cards}" if cards else "exit 9")
    monkeypatch.setenv("PADDLE_CUDA_ARCH_LIST", listed)
    assert cuda.architectures(paddles) == expected
    assert f"-gencode=arch=compute_{expected[-1]},code=compute_{expected[-1]}" in cuda.nvcc_command(paddles)


def test_a_bad_list_is_named(monkeypatch):
    monkeypatch.setenv("PADDLE_CUDA_ARCH_LIST", "8.0 fast")
    with pytest.raises(toolchain.BuildError, match=r"PADDLE_CUDA_ARCH_LIST .* 'fast'"):
        cuda.architectures()


def test_cuda_is_built_beside_a_gpu_paddle_unless_it_is_turned_off(monkeypatch, tmp_path):
    monkeypatch.setenv("NVCC", str(tmp_path / "nvcc"))
    assert "no CUDA" in library.reason_against_cuda()
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
    assert "nvcc is not" in library.reason_against_cuda()
    script(tmp_path / "nvcc", "")
    assert library.reason_against_cuda() is None
    monkeypatch.setenv("PADDLE_EXT_CUDA", "0")
    assert "PADDLE_EXT_CUDA" in library.reason_against_cuda()
