"""Builds and runs the kernels without Paddle. Usage: standalone.py portability | sanitize | cuda-check | math-error"""

import importlib.util
import platform
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build"
MACHINE = platform.machine()

# Loaded by path, since importing the package needs Paddle.
_spec = importlib.util.spec_from_file_location("toolchain", HERE.parents[1] / "paddle_ext" / "_native" / "toolchain.py")
toolchain = sys.modules["toolchain"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(toolchain)
Unit, CXX = toolchain.Unit, toolchain.default_compiler()
SANITIZE = ("-fno-sanitize-recover=all", "-g1")


def link(name, units, linker):
    """The package's own build keeps its objects in the same place, so what it compiled is reused."""
    objects = toolchain.compile_units(units, BUILD / "objects")
    toolchain.execute([*linker, *objects, "-o", str(BUILD / name)])
    return str(BUILD / name)


def digests_program(name="digests", compiler=CXX, flags=(), machine=MACHINE):
    command = toolchain.cxx_command(compiler, *flags)
    units = [Unit(HERE / "digests.cc", (*command, "-O1")), *toolchain.kernel_units(command, machine)]
    return link(name, units, [*compiler, *flags, "-pthread"])


def math_error_program():
    command = toolchain.cxx_command(CXX)
    core = [
        Unit(source, command) for source in (HERE / "math_error_main.cc", *sorted(toolchain.SOURCES.glob("core/*.cc")))
    ]
    return link(
        "math_error", core + toolchain.isa_units([HERE / "math_error.cc"], command, MACHINE), [*CXX, "-pthread"]
    )


def cuda_emulation_program():
    flags = ("-fsanitize=address,undefined", *SANITIZE)
    command = toolchain.cxx_command(CXX, *flags, "-O0", "-fno-strict-aliasing", "-x", "c++")
    sources = [unit.source for unit in toolchain.cuda_units() if unit.source.parent.name != "core"]
    units = [Unit(source, command) for source in (*sources, HERE / "cuda_emulation.cc", HERE / "cuda_check.cc")]
    return link(
        "cuda_emulation",
        units + toolchain.kernel_units(toolchain.cxx_command(CXX), MACHINE),
        [*CXX, *flags, "-pthread"],
    )


def cuda_check_program():
    nvcc = toolchain.nvcc_command()
    units = [*toolchain.cuda_units(), Unit(HERE / "cuda_check.cc", (*nvcc, "-x", "cu"))]
    return link(
        "cuda_check", units + toolchain.kernel_units(toolchain.cxx_command(CXX), MACHINE), [nvcc[0], "-lpthread"]
    )


def run(*command):
    """The output, or None if the processor lacks the instruction set."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert done.returncode in (0, 2), f"{command} ended with {done.returncode}\n{done.stdout}{done.stderr}"
    return done.stdout if done.returncode == 0 else None


def expect_digests(label, output, family):
    expected = (HERE / f"digests.{family}.txt").read_text()
    assert output is not None, f"{label}: the instruction set is missing"
    assert output == expected, f"{label} differs in\n" + "\n".join(
        sorted(set(output.splitlines()) - set(expected.splitlines()))
    )
    print(f"{label}: the same bits in all {len(expected.splitlines())} results", flush=True)


def check_every_isa(label, *program, threads=3):
    for isa in ("baseline", "avx2", "avx512", "neon"):
        if (output := run(*program, isa, threads)) is not None:
            expect_digests(f"{label}, {isa}, {threads} threads", output, "baseline" if isa == "baseline" else "fma")


def portability():
    assert MACHINE == "x86_64", "this check starts from x86-64"
    native = digests_program()
    check_every_isa("gcc", native)
    assert run("qemu-x86_64", "-cpu", "Nehalem", native, "avx2", 1) is None
    check_every_isa("x86 without AVX", "qemu-x86_64", "-cpu", "Nehalem", native)
    arm = digests_program("digests-arm", ["aarch64-linux-gnu-g++"], machine="aarch64")
    check_every_isa("Arm", "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", arm)
    check_every_isa("clang", digests_program("digests-clang", ["clang++"]))


def sanitize():
    for sanitizers in ("address,undefined", "thread"):
        program = digests_program(f"digests-{sanitizers}", flags=(f"-fsanitize={sanitizers}", *SANITIZE, "-O1"))
        # Sanitizers' runtimes cannot cope with the widest address randomisation.
        check_every_isa(f"{sanitizers} sanitizer", "setarch", MACHINE, "-R", program, threads=4)


def cuda_check():
    sys.exit(subprocess.run([cuda_check_program()], check=False).returncode)


def math_error():
    program = math_error_program()
    for isa in ("baseline", "avx2", "avx512", "neon"):
        if output := run(program, isa, 7):
            print(isa, *output.splitlines(), sep="  ", flush=True)


if __name__ == "__main__":
    {"portability": portability, "sanitize": sanitize, "cuda-check": cuda_check, "math-error": math_error}[
        sys.argv[1]
    ]()
