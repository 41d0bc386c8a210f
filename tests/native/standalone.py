"""Builds and runs the kernels without Paddle. Usage: standalone.py portability | sanitize | cuda-check | math-error"""

import importlib.util
import platform
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build"
OBJECTS = BUILD / "objects"  # The package's own build keeps its objects here too, so what it compiled is reused.
EMULATOR = HERE.parent / "emulator"
MACHINE = platform.machine()

# Loaded by path, since importing the package needs Paddle.
_spec = importlib.util.spec_from_file_location("toolchain", HERE.parents[1] / "paddle_ext" / "_build" / "toolchain.py")
toolchain = sys.modules["toolchain"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(toolchain)
Unit, CXX = toolchain.Unit, toolchain.default_compiler()
SANITIZE = ("-fno-sanitize-recover=all", "-g1")


UBSAN = ("-lubsan",)
ISAS = ("baseline", "avx2", "avx512", "neon")


def link(target, units, linker, libraries=()):
    toolchain.execute([*linker, *toolchain.compile_units(units, OBJECTS), *libraries, "-o", str(target)])
    return str(target)


def cpu_units():
    return toolchain.kernel_units(toolchain.cxx_command(), MACHINE)


def digests_program(name="digests", compiler=CXX, flags=(), machine=MACHINE):
    command = toolchain.cxx_command(*flags, compiler=compiler)
    units = [Unit(HERE / "digests.cc", (*command, "-O1")), *toolchain.kernel_units(command, machine)]
    return link(BUILD / name, units, [*compiler, *flags, "-pthread"])


def sparse_halves_program():
    units = [Unit(HERE / "sparse_halves.cc", toolchain.cxx_command("-O1")), *cpu_units()]
    return link(BUILD / "sparse_halves", units, [*CXX, "-pthread"])


def math_error_program():
    command = toolchain.cxx_command()
    units = [
        Unit(source, command)
        for source in (HERE / "math_error_main.cc", *sorted(toolchain.SOURCES.glob("core/cpu/*.cc")))
    ]
    units += toolchain.isa_units([HERE / "math_error.cc"], command, MACHINE)
    return link(BUILD / "math_error", units, [*CXX, "-pthread"])


def emulator_units():
    names = ("instrumentation", "log", "memory", "runtime", "threads")
    return [Unit(EMULATOR / f"{name}.cc", toolchain.cxx_command()) for name in names]


def emulated(source):
    """A CUDA source, compiled for the host with each load and store reported to the emulator."""
    checks = ("-fsanitize=thread,undefined", "-fno-sanitize=vptr", "--param=tsan-instrument-func-entry-exit=0")
    command = toolchain.cxx_command(
        *checks, *SANITIZE, "-O1", "-fno-strict-aliasing", f"-iquote{EMULATOR}", "-x", "c++"
    )
    return Unit(source, command)


def emulated_kernel_units():
    return [emulated(source) for source in sorted(toolchain.SOURCES.glob("*/cuda*.cu"))]


def planted_faults_program():
    return link(BUILD / "planted_faults", [emulated(EMULATOR / "planted_faults.cu"), *emulator_units()], CXX, UBSAN)


def emulated_check_program():
    # The linker keeps the first copy of an inline function, which must be the one that reports its accesses.
    units = [*emulated_kernel_units(), emulated(HERE / "warp_calls.cu"), *emulator_units()]
    units += [Unit(HERE / "cuda_check.cc", toolchain.cxx_command("-O1", f"-iquote{EMULATOR}")), *cpu_units()]
    return link(BUILD / "emulated_check", units, [*CXX, "-pthread"], UBSAN)


def cuda_check_program():
    nvcc = tuple(toolchain.nvcc_command())
    units = [
        *toolchain.cuda_units(),
        Unit(HERE / "warp_calls.cu", nvcc),
        Unit(HERE / "cuda_check.cc", (*nvcc, "-x", "cu")),
    ]
    return link(BUILD / "cuda_check", units + cpu_units(), [nvcc[0], "-lpthread"])


def run(*command):
    """The output, or None if the processor lacks the instruction set."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert done.returncode in (0, 2), f"{command} ended with {done.returncode}\n{done.stdout}{done.stderr}"
    return done.stdout if done.returncode == 0 else None


def expect_digests(label, output, family):
    expected = (HERE / f"digests.{family}.txt").read_text()
    assert output == expected, f"{label} differs in\n" + "\n".join(
        sorted(set(output.splitlines()) - set(expected.splitlines()))
    )
    print(f"{label}: the same bits in all {len(expected.splitlines())} results", flush=True)


def host_isas():
    """What this processor has, by the kernel's word and not by that of the code under test."""
    if MACHINE == "aarch64":
        return ["baseline", "neon"]
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {"avx2": {"avx2", "fma"}, "avx512": {"avx2", "fma", "avx512f", "avx512bw", "avx512dq", "avx512vl"}}
    return ["baseline", *(isa for isa, needed in needs.items() if needed <= flags)]


def check_every_isa(label, isas, *program, threads=3):
    """The program must run on `isas`, and refuse the others."""
    for isa in ISAS:
        output = run(*program, isa, threads)
        assert (output is not None) == (isa in isas), f"{label} is wrong about whether it has {isa}"
        if output is not None:
            expect_digests(f"{label}, {isa}, {threads} threads", output, "baseline" if isa == "baseline" else "fma")


def portability():
    assert MACHINE == "x86_64", "this check starts from x86-64"
    native = digests_program()
    check_every_isa("gcc", host_isas(), native)
    check_every_isa("x86 without AVX", ["baseline"], "qemu-x86_64", "-cpu", "Nehalem", native)
    arm = digests_program("digests-arm", ["aarch64-linux-gnu-g++"], machine="aarch64")
    check_every_isa("Arm", ["baseline", "neon"], "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", arm)
    check_every_isa("clang", host_isas(), digests_program("digests-clang", ["clang++"]))


def sanitize():
    for sanitizers in ("address,undefined", "thread"):
        program = digests_program(f"digests-{sanitizers}", flags=(f"-fsanitize={sanitizers}", *SANITIZE, "-O1"))
        # Sanitizers' runtimes cannot cope with the widest address randomisation.
        check_every_isa(f"{sanitizers} sanitizer", host_isas(), "setarch", MACHINE, "-R", program, threads=4)


def cuda_check():
    sys.exit(subprocess.run([cuda_check_program()], check=False).returncode)


def math_error():
    program = math_error_program()
    for isa in host_isas():
        print(isa, *run(program, isa, 7).splitlines(), sep="  ", flush=True)


if __name__ == "__main__":
    {"portability": portability, "sanitize": sanitize, "cuda-check": cuda_check, "math-error": math_error}[
        sys.argv[1]
    ]()
