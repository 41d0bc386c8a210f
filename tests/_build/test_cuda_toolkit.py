"""Finding nvcc, and choosing what to build for. The toolkits here are scripts."""

import re
import sys
from pathlib import Path

import paddle
import pytest

from paddle_ext._build import cuda, extension, library, toolchain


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
        ("", "", [], [70, 75, 80, 86, 90]),
    ],
)
@pytest.mark.filterwarnings("ignore:paddle_ext. nvcc is too old")
def test_architectures(listed, cards, paddles, expected, monkeypatch, tmp_path):
    script(tmp_path / "path" / "nvcc", "echo sm_52 sm_70 sm_75 sm_80 sm_86 sm_90")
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
    assert "nvcc was not found" in library.reason_against_cuda()
    script(tmp_path / "nvcc", "echo sm_90")
    assert library.reason_against_cuda() is None
    monkeypatch.setenv("PADDLE_EXT_CUDA", "0")
    assert "PADDLE_EXT_CUDA" in library.reason_against_cuda()


@pytest.mark.parametrize(
    ("nvcc", "smi", "listed", "message"),
    [
        ("release 11.2 sm_60 sm_86", "8.6", "", "nvcc 11.2 is too old: install 11.8"),
        ("release 13.0 sm_75 sm_90", "CUDA Version: 12.4", "", "too new for the driver, which runs CUDA 12.4"),
        ("release 13.0 sm_75 sm_90", "7.0", "", "the card is sm_70, and nvcc 13.0 starts at sm_75: use an older"),
        ("release 12.0 sm_60 sm_90", "", "12.0", "has sm_120, .* use a newer nvcc"),
    ],
)
def test_a_toolkit_that_does_not_fit_is_named_with_its_remedy(nvcc, smi, listed, message, monkeypatch, tmp_path):
    script(tmp_path / "path" / "nvcc", f"echo {nvcc}")
    script(tmp_path / "path" / "nvidia-smi", f"[ $# = 0 ] && echo {smi} || echo {'8.0' if 'CUDA' in smi else smi}")
    monkeypatch.setenv("PADDLE_CUDA_ARCH_LIST", listed)
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
    assert re.search(message, library.reason_against_cuda())


def test_an_nvcc_that_is_older_than_the_card_warns(tmp_path):
    script(tmp_path / "path" / "nvcc", "echo release 12.0 sm_60 sm_90")
    script(tmp_path / "path" / "nvidia-smi", "echo 12.0")
    with pytest.warns(UserWarning, match="too old for the card, sm_120"):
        assert cuda.architectures() == [90]


def test_pips_packages_that_lack_nvcc_are_named(monkeypatch, tmp_path):
    script(tmp_path / "site" / "nvidia" / "cuda_nvcc" / "bin" / "ptxas", "")
    monkeypatch.setenv("NVCC", "absent")
    with pytest.raises(toolchain.BuildError, match="hold only ptxas"):
        cuda.architectures()


def test_debians_headers_are_not_put_before_the_standard_ones(monkeypatch, tmp_path):
    script(tmp_path / "path" / "nvcc", "echo '#$ TOP=/usr/bin/..'")
    assert "-isystem/usr/include" not in cuda.include_flags() and cuda.home() == Path("/usr")


@pytest.mark.parametrize("insists", [False, True])
def test_an_install_survives_a_failed_cuda_build_unless_told_not_to(insists, monkeypatch, tmp_path):
    def build(target, objects, gpu):
        if gpu:
            raise toolchain.BuildError("unsupported GNU version")
        target.touch()

    script(tmp_path / "path" / "nvcc", "echo sm_90")
    monkeypatch.setenv("PADDLE_EXT_CUDA", "1" if insists else "")
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
    monkeypatch.setattr(extension, "build_library", build)
    monkeypatch.setattr(library, "_HERE", tmp_path)
    with pytest.raises(toolchain.BuildError) if insists else pytest.warns(UserWarning, match="did not build"):
        library.build_into(tmp_path, tmp_path)
    assert (tmp_path / library.file_name(cuda=False)).exists() != insists
    assert insists or "unsupported GNU version" in library.reason_for_no_cuda.__wrapped__()
