"""Builds and runs the kernels without Paddle. Its argument is the name of a target in the Makefile."""

import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build"
OBJECTS = BUILD / "objects"  # The package's own build keeps its objects here too, so what it compiled is reused.
EMULATOR = HERE.parent / "emulator"
MACHINE = platform.machine()

# Loaded apart from the package, since importing that needs Paddle.
sys.modules["_build"] = types.ModuleType("_build")
sys.modules["_build"].__path__ = [str(HERE.parents[1] / "paddle_ext" / "_build")]
sys.path.append(str(HERE.parent))
toolchain, cuda = (importlib.import_module(f"_build.{name}") for name in ("toolchain", "cuda"))
Unit, CXX = toolchain.Unit, toolchain.default_compiler()
SANITIZE = ("-fno-sanitize-recover=all", "-g1")


WITHOUT_A_CARD = [90]  # The architecture to build for.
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


def sparse_half_precision_program():
    units = [Unit(HERE / "sparse_half_precision.cc", toolchain.cxx_command("-O1")), *cpu_units()]
    return link(BUILD / "sparse_half_precision", units, [*CXX, "-pthread"])


def math_error_program():
    command = toolchain.cxx_command()
    units = [
        Unit(source, command)
        for source in (HERE / "math_error_main.cc", *sorted(toolchain.SOURCES.glob("core/cpu/*.cc")))
    ]
    units += toolchain.isa_units([HERE / "math_error.cc"], command, MACHINE)
    return link(BUILD / "math_error", units, [*CXX, "-pthread"])


def emulator_units():
    names = ("instrumentation", "log", "memory", "runtime", "threads", "warps")
    # Each of a kernel's loads and stores passes through three of these files.
    command = toolchain.cxx_command("-flto", "-fno-semantic-interposition")
    return [Unit(EMULATOR / f"{name}.cc", command) for name in names]


def emulated(source):
    """A CUDA source, compiled for the host with each load and store reported to the emulator."""
    checks = ("-fsanitize=thread,undefined", "-fno-sanitize=vptr", "--param=tsan-instrument-func-entry-exit=0")
    command = toolchain.cxx_command(
        *checks, *SANITIZE, "-O1", "-fno-plt", "-fno-strict-aliasing", f"-iquote{EMULATOR}", "-x", "c++"
    )
    return Unit(source, command)


def emulated_kernel_units():
    return [emulated(source) for source in sorted(toolchain.SOURCES.rglob("*.cu")) if source.name != "runtime.cu"]


def planted_faults_program():
    return link(BUILD / "planted_faults", [emulated(EMULATOR / "planted_faults.cu"), *emulator_units()], CXX, UBSAN)


def emulated_program(name):
    # The linker keeps the first copy of an inline function, which must be the one that reports its accesses.
    units = [*emulated_kernel_units(), emulated(HERE / "warp_calls.cu"), *emulator_units()]
    units += [Unit(HERE / f"{name}.cc", toolchain.cxx_command("-O1", f"-iquote{EMULATOR}")), *cpu_units()]
    return link(BUILD / f"emulated_{name}", units, [*CXX, "-pthread"], UBSAN)


def cuda_program(name):
    nvcc = tuple(cuda.nvcc_command(WITHOUT_A_CARD))
    units = [
        *cuda.units(WITHOUT_A_CARD),
        Unit(HERE / "warp_calls.cu", nvcc),
        Unit(HERE / f"{name}.cc", (*(flag for flag in nvcc if flag != "-O3"), "-O1", "-x", "cu")),
    ]
    return link(BUILD / name, units + cpu_units(), [nvcc[0], "-lpthread", *cuda.library_flags()])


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


def print_speeds(program, device="cuda", shrink=1):
    has_torch = importlib.util.find_spec("torch") and (
        device == "cpu" or importlib.import_module("torch").cuda.is_available()
    )
    peer = importlib.import_module("native.torch_speed") if has_torch else None
    print(f"{'':72}{'µs':>8}{'of a copy':>11}{'peer':>9}")
    cloud = importlib.import_module("native.clouds").write(BUILD / "cloud.bin", shrink)
    for line in run(program, cloud, shrink).splitlines():
        name, microseconds, share = line.split("\t")
        theirs = peer and peer.microseconds(name, device, shrink)
        print(f"{name:72}{microseconds:>8}{share:>11}{f'{theirs:.0f}' if theirs else '':>9}", flush=True)


def print_resources():
    """The most registers that each kernel takes, over its types and the architectures."""
    most = {}
    for name in toolchain.compile_units(cuda.units(WITHOUT_A_CARD), OBJECTS):
        log = Path(name).with_suffix(".log").read_text()
        for symbol, spilled, registers in re.findall(
            r"entry function '(\w+)'.*?(\d+) bytes spill stores.*?Used (\d+) reg", log, re.DOTALL
        ):
            plain = toolchain.execute(["c++filt", symbol]).replace("(anonymous namespace)::", "")
            if found := re.search(
                r"paddle_ext::(\w+::\w+)(<[\w:]*Tiling<[^>]*>)?", plain if "cub::" not in plain else ""
            ):
                key = found[1] + (found[2] or "").partition("Tiling")[2]
                most[key] = tuple(map(max, most.get(key, (0, 0)), (int(registers), int(spilled))))
    for key, (registers, spilled) in sorted(most.items()):
        print(f"{key:48}{registers:4} registers, {spilled} bytes spilled")


def cuda_check():
    check, speed = cuda_program("cuda_check"), cuda_program("cuda_speed")
    print_resources()
    if subprocess.run([check], check=False).returncode:
        sys.exit(1)
    print_speeds(speed)
    sanitizer = shutil.which("compute-sanitizer") or shutil.which(cuda.home() / "bin" / "compute-sanitizer")
    for tool in ("memcheck", "racecheck", "initcheck", "synccheck") if sanitizer else ():
        subprocess.run([sanitizer, "--tool", tool, "--error-exitcode", "1", check], check=True)
    if not sanitizer:
        print("compute-sanitizer is not installed, so it was not run")


def math_error():
    program = math_error_program()
    for isa in host_isas():
        print(isa, *run(program, isa, 7).splitlines(), sep="  ", flush=True)


def gpu_objects():
    """Compiles ahead what the tests would."""
    os.environ["PADDLE_CUDA_ARCH_LIST"] = "9.0"
    toolchain.compile_units([*(cuda.units() if cuda.find_nvcc() else []), *emulated_kernel_units()], OBJECTS)


if __name__ == "__main__":
    targets = (portability, sanitize, cuda_check, math_error, gpu_objects)
    {target.__name__.replace("_", "-"): target for target in targets}[sys.argv[1]]()
