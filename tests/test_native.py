"""The C++ programs in native/, which run the kernels without Paddle."""

import re
import shutil
from pathlib import Path

import pytest
from native import standalone

from paddle_ext._native import build, toolchain

pytestmark = pytest.mark.xdist_group("compilers")
needs_nvcc = pytest.mark.skipif(
    not shutil.which(toolchain.nvcc_command()[0]), reason="no nvcc: the CUDA kernels were not compiled"
)


@pytest.mark.parametrize("threads", [1, 7, 16])
def test_the_kernels_give_the_recorded_bits(threads):
    """`make portability` holds Arm and clang to the same record."""
    standalone.check_every_isa("this processor", standalone.digests_program(), threads=threads)


@pytest.mark.parametrize("isa", ["baseline", "avx2", "avx512", "neon"])
def test_exp_and_log_are_within_their_stated_error(isa):
    if (output := standalone.run(standalone.math_error_program(), isa, 499)) is None:
        pytest.skip(f"this processor has no {isa}")
    errors = dict(map(str.split, output.splitlines()))
    assert len(errors) == 4 and max(map(float, errors.values())) <= 1.5


def test_cuda_kernels_on_the_host():
    assert re.search(
        r"cuda: \d{3,} passed, 0 failed",
        standalone.run("setarch", standalone.MACHINE, "-R", standalone.cuda_emulation_program()),
    )


@needs_nvcc
def test_cuda_kernels_and_bindings_compile_without_warnings_or_spills():
    command = (*build.binding_command(cuda=True), "-O0")
    ops = {unit.source.parent.name for unit in toolchain.cuda_units()} | {"bridge"}
    bindings = [toolchain.Unit(source, command) for source in toolchain.binding_sources() if source.parent.name in ops]
    objects = toolchain.compile_units(toolchain.cuda_units() + bindings, standalone.BUILD / "objects")
    log = "".join(Path(name).with_suffix(".log").read_text() for name in objects)
    assert "'sm_80'" in log and "'sm_90'" in log and "warning" not in log
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}
