"""The C++ programs in native/, which run the kernels without Paddle, and what the compilers say of the sources."""

import re
import sys
from pathlib import Path

import emulated_gpu
import pytest
from emulated_gpu import binding_units
from native import standalone

from paddle_ext._build import cuda, extension, toolchain

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("compilers")]
every_isa = pytest.mark.parametrize("isa", standalone.host_isas())
needs_nvcc = pytest.mark.skipif(not cuda.find_nvcc(), reason="no nvcc: the CUDA kernels were not compiled")


@pytest.mark.parametrize("threads", [1, 7, 16])
def test_the_kernels_give_the_recorded_bits(threads):
    """`make portability` holds Arm and clang to the same record."""
    standalone.check_every_isa("this processor", standalone.host_isas(), standalone.digests_program(), threads=threads)


def test_a_program_that_skips_every_instruction_set_does_not_pass():
    with pytest.raises(AssertionError, match="has baseline"):
        standalone.check_every_isa("it", standalone.host_isas(), sys.executable, "-c", "exit(2)")


@every_isa
def test_exp_and_log_are_within_their_stated_error(isa):
    errors = dict(map(str.split, standalone.run(standalone.math_error_program(), isa, 499).splitlines()))
    assert len(errors) == 4 and max(map(float, errors.values())) <= 1.5


@every_isa
def test_sparse_kernels_compute_in_float32_over_half_storage(isa):
    lines = standalone.run(standalone.sparse_half_precision_program(), isa).splitlines()
    assert len(lines) > 100 and [line for line in lines if not line.startswith("same")] == []


def test_cuda_kernels_match_the_cpus_on_the_emulator():
    assert re.search(r"cuda: \d{3,} passed, 0 failed", standalone.run(standalone.emulated_program("cuda_check")))


def test_the_speed_check_runs_every_case_beside_pytorch(capsys):
    """Tiny, on the emulator and the CPU: its times mean nothing here."""
    standalone.print_speeds(standalone.emulated_program("cuda_speed"), "cpu", shrink=4096)
    lines = capsys.readouterr().out.splitlines()[1:]
    without_peer = [line.split()[-3] for line in lines if line.rstrip().endswith("%")]
    assert len(lines) > 70 and without_peer == ["GiB", "8-bit", "rowwise_adagrad"]


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "150000 100000"}, 2),
        ({"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_cpu_quotas(tmp_path, files, cores):
    for name, text in {**files, "membership": "0::/pod/app\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    sources = Path(__file__).with_name("allowed_cores.cc"), toolchain.SOURCES / "core" / "cpu" / "cores.cc"
    units = [toolchain.Unit(source, toolchain.cxx_command()) for source in sources]
    standalone.link(tmp_path / "program", units, standalone.CXX)
    assert int(standalone.run(tmp_path / "program", tmp_path, tmp_path / "membership")) == cores


def compiler_output(units, directory=standalone.OBJECTS):
    """Compiling raises if it fails, and reading does if a log is missing."""
    assert units
    return "".join(Path(name).with_suffix(".log").read_text() for name in toolchain.compile_units(units, directory))


def test_the_sources_compile_without_warnings():
    """Every binding as it is with a GPU, and without one too if it asks."""
    asking = [source for source in toolchain.binding_sources() if "PADDLE_EXT_CUDA" in source.read_text()]
    bindings = emulated_gpu.library()[1] + binding_units(None, [*asking, toolchain.SOURCES / "bridge" / "serving.cc"])
    units = standalone.cpu_units() + standalone.emulator_units() + bindings
    assert {unit.source for unit in units} >= set(toolchain.SOURCES.rglob("*.cc"))
    assert compiler_output(units) == ""


def test_a_warning_in_a_binding_would_show(tmp_path):
    (tmp_path / "op.cc").write_text("void binding() { int unused; }")
    assert "warning: unused variable" in compiler_output(binding_units(None, [tmp_path / "op.cc"]), tmp_path)


@needs_nvcc
def test_cuda_kernels_compile_without_warnings_or_spills(monkeypatch):
    monkeypatch.setenv("PADDLE_CUDA_ARCH_LIST", "9.0")
    gpu = extension.cuda_gpu()
    log = compiler_output([*gpu.units, *binding_units(gpu, [gpu.bridge])])
    assert "'sm_90'" in log and "warning" not in log
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}


@needs_nvcc
@pytest.mark.parametrize("name", ["cuda_check", "cuda_speed"])
def test_the_programs_for_a_real_gpu_build(name, monkeypatch):
    monkeypatch.setenv("PADDLE_CUDA_ARCH_LIST", "9.0")
    assert Path(standalone.cuda_program(name)).is_file()
