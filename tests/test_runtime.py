"""Threads, forks, memory, the environment, and finding the library."""

import ctypes
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest
from helpers import ROOT, bits, cloud, coo, recording, run_python, tensor, threads

import paddle_ext
from paddle_ext import _runtime, nn, sparse
from paddle_ext._build import extension, library, toolchain
from paddle_ext._ops import kernels
from paddle_ext._paddle import version


def workload():
    rng, grid = np.random.default_rng(0), (1, 20, 20, 20)
    indices, values = cloud(rng, grid, 3000, 32)
    weight = tensor(rng.standard_normal((3, 3, 3, 32, 32)))
    return lambda: bits(
        nn.functional.row_conv(
            sparse.nn.functional.conv3d(coo(indices, values, grid), weight).values(), weight[0, 0, 0]
        )
    )


def test_eight_python_threads_at_once():
    work = workload()
    with threads(4), ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: work(), range(48))) == {work()}


def test_forks_during_and_after_parallel_work():
    code = """
        import os, signal, threading
        import paddle_ext, test_runtime
        paddle_ext.set_num_threads(4)
        work, stop = test_runtime.workload(), threading.Event()
        expected = work()

        def keep_busy():
            while not stop.is_set():
                work()

        busy = threading.Thread(target=keep_busy)
        for child in range(12):
            if child == 2:
                busy.start()
            if (pid := os.fork()) == 0:
                signal.alarm(30)
                os._exit(work() != expected or len(os.listdir("/proc/self/task")) < 4)
            print(os.waitpid(pid, 0)[1], end="")
        stop.set()
    """
    assert run_python(code=code).stdout == "0" * 12


@pytest.mark.slow
def test_many_forks_while_another_thread_frees_outputs():
    code = """
        import os, signal, threading
        import paddle, paddle_ext
        layer, x, stop = paddle_ext.nn.RowConv(256, 2), paddle.ones([64, 256]), threading.Event()

        def train():
            while not stop.is_set():
                layer(x).sum().backward()

        threading.Thread(target=train).start()
        for child in range(300):
            if (pid := os.fork()) == 0:
                signal.alarm(10)
                with paddle.no_grad():
                    os._exit(layer(x).shape != x.shape)
            print(os.waitpid(pid, 0)[1], end="")
        stop.set()
    """
    assert run_python(code=code).stdout == "0" * 300


def test_live_outputs_of_varying_sizes_keep_their_values():
    run_python(ROOT / "tests" / "varying_shapes.py")


@pytest.mark.parametrize("order", ["torch, paddle_ext", "paddle_ext, torch"])
@pytest.mark.slow
def test_torch_before_or_after_us(order):
    code = f"""
        import {order}, test_runtime
        print(len(test_runtime.workload()()), int((torch.ones(300, 300) @ torch.ones(300)).max()))
    """
    assert run_python(code=code).stdout.split() == [str(len(workload()())), "300"]


def test_the_callers_rounding_mode_does_not_reach_the_kernels():
    x, libm = tensor(np.random.default_rng(0).random((50, 7)), "float32"), ctypes.CDLL("libm.so.6")
    expected = bits(nn.functional.row_conv(x, x))
    toward_zero = next(mode for mode in (0xC00, 0xC00000) if libm.fesetround(mode) == 0)
    try:
        assert bits(nn.functional.row_conv(x, x)) == expected and libm.fegetround() == toward_zero
    finally:
        libm.fesetround(0)


def test_large_outputs_are_recycled_under_a_cap():
    paddle_ext.empty_cache()
    ids, table = paddle.zeros([2**12, 0], "int64"), paddle.ones([1, 2**14])
    address = nn.functional.embedding_bag(ids, table).data_ptr()
    assert paddle_ext.info()["cached_bytes"] >= 2**28
    outs = [nn.functional.embedding_bag(ids, table) for _ in range(5)]
    assert outs[0].data_ptr() == address and len({out.data_ptr() for out in outs}) == 5
    del outs
    assert 2**29 < paddle_ext.info()["cached_bytes"] <= 2**30
    paddle_ext.empty_cache()
    assert paddle_ext.info()["cached_bytes"] == 0


def test_a_gradient_that_nobody_needs_is_not_allocated():
    table, weights = paddle.ones([2**18, 64]), tensor([[1.0]], grad=True)
    paddle_ext.empty_cache()
    nn.functional.embedding_bag(tensor([[3]]), table, None, weights, "sum").sum().backward()
    assert weights.grad.tolist() == [[64]] and paddle_ext.info()["cached_bytes"] == 0


def test_the_default_is_every_allowed_core(monkeypatch):
    monkeypatch.delenv("PADDLE_EXT_NUM_THREADS", raising=False)
    cores = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, [min(cores)])
        with threads(7):
            _runtime._apply_environment()
            assert paddle_ext.get_num_threads() == 1
    finally:
        os.sched_setaffinity(0, cores)


@pytest.mark.parametrize(("name", "value"), [("PADDLE_EXT_NUM_THREADS", "0"), ("PADDLE_EXT_ISA", "sse9")])
def test_a_bad_variable_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with threads(1), pytest.raises(ValueError, match=f"{name} .*{value}"):
        _runtime._apply_environment()


@pytest.mark.parametrize(
    ("environment", "lines"),
    [
        (
            {"PADDLE_EXT_ISA": "baseline", "PADDLE_EXT_NUM_THREADS": "5"},
            {"backend native", "isa baseline", "threads 5"},
        ),
        ({"PADDLE_EXT_BACKEND": "composed"}, {"backend composed"}),
    ],
)
def test_the_self_check(environment, lines):
    printed = {" ".join(line.split()) for line in run_python("-m", "paddle_ext", **environment).stdout.splitlines()}
    assert lines | {"row_conv ok", "sparse_conv ok"} <= printed


@pytest.fixture
def other_paddle(monkeypatch, tmp_path):
    """As if Paddle had been upgraded. Loading is recorded rather than done, since the ops are registered already."""
    built, loaded = library._HERE / library.file_name(cuda=False), []
    monkeypatch.setattr(paddle.version, "commit", "0123456789")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(library, "Library", lambda path: loaded.append(path.read_bytes()[:4]) or path)
    return built, loaded


def test_a_library_for_another_paddle_is_rebuilt_once(other_paddle, monkeypatch, tmp_path, capsys):
    (built, loaded), builds = other_paddle, []
    monkeypatch.setattr(extension, "build_library", lambda target, *_: builds.append(shutil.copy(built, target)))
    with ThreadPoolExecutor(4) as pool:
        (path,) = set(pool.map(lambda _: library.load(), range(4)))
    assert builds == [path] and tmp_path in path.parents and loaded == [b"\x7fELF"] * 4
    assert "building the kernels" in capsys.readouterr().err


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:9000] + bytes(4096) + b[13096:]]
)
def test_a_damaged_library_is_rebuilt(other_paddle, monkeypatch, damage):
    built, loaded = other_paddle
    monkeypatch.setattr(extension, "build_library", lambda target, *_: shutil.copy(built, target))
    path = library.load()
    path.write_bytes(damage(path.read_bytes()))
    assert library.load().read_bytes() == built.read_bytes() and len(loaded) == 2


def test_without_a_compiler_there_is_one_warning(other_paddle, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.warns(UserWarning, match=r"slower twin. Install a C\+\+17 compiler") as caught:
        assert library.load() is None
    assert len(caught) == 1


@pytest.mark.parametrize("system", ["Darwin", "Windows"])
@pytest.mark.slow
def test_another_system_installs_with_no_compiler_and_runs_the_twins(system, tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "tests", "*.so", "*.egg-info"))
    pretend = f"import platform; platform.system = lambda: {system!r}"
    build = f"from setuptools import build_meta; {pretend}; build_meta.build_wheel('..')"
    assert "need Linux" in run_python(code=build, cwd=source, CXX="no-such-compiler").stderr
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    shutil.unpack_archive(wheel, tmp_path, "zip")
    check = f"import paddle, runpy; {pretend}; runpy.run_module('paddle_ext', run_name='__main__')"
    done = run_python(code=check, cwd=tmp_path)
    assert done.stderr.count("UserWarning: paddle_ext: the kernels need Linux") == 1
    assert " composed\n" in done.stdout and done.stdout.count(" ok\n") == 6


@pytest.fixture
def gpu_paddle(monkeypatch):
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
    kernels._warn_once.cache_clear()


def test_patching_the_sparse_layers_without_cuda_kernels_warns_once(gpu_paddle, stock):
    with pytest.warns(UserWarning, match="slower twins, because .* put nvcc on the path") as caught:
        paddle_ext.patch()
        assert not caught
        paddle_ext.patch(sparse=True)
        paddle_ext.patch(sparse=True)
    assert len(caught) == 1


def test_a_gpu_without_kernels_is_told_once(gpu_paddle, monkeypatch):
    monkeypatch.setattr(kernels, "device_of", lambda _: "gpu:0")
    x = tensor([[0.5]])
    with pytest.warns(UserWarning, match="slower twins, because .* without CUDA kernels") as caught:
        paddle.nn.functional.kl_div(x, x)
        assert not caught
        assert [nn.functional.row_conv(x, x).item() for _ in range(2)] == [0.25] * 2
    assert len(caught) == 1


def test_two_paddle_distributions_get_a_warning(monkeypatch):
    monkeypatch.setattr(version, "distributions", lambda: ["paddlepaddle", "paddlepaddle-gpu"])
    monkeypatch.setattr(library, "Library", lambda path: path)
    with pytest.warns(UserWarning, match="both installed"):
        library.load()


def test_a_compile_error_fails_the_build_and_leaves_no_stale_object(tmp_path):
    source = tmp_path / "unit.cc"
    units = [toolchain.Unit(source, toolchain.cxx_command())]
    source.write_text("int one() { return 1; }")
    (stale,) = toolchain.compile_units(units, tmp_path)
    source.write_text("not C++")
    with pytest.raises(toolchain.BuildError, match="error"):
        toolchain.compile_units(units, tmp_path)
    assert not os.path.exists(stale)


def test_paddle_checks_the_abi_and_a_bindings_compile_error_fails_the_build(tmp_path, capfd):
    source, target = tmp_path / "op.cc", tmp_path / "out" / "ops.so"

    def build(text):
        source.write_text(text)
        described = extension.extension(None)
        described.sources = [str(source)]
        extension.link_library(described, target, tmp_path / "objects")

    with recording(paddle.utils.cpp_extension.cpp_extension, "check_abi_compatibility") as checks:
        build('extern "C" int paddle_ext_one() { return 1; }')
    assert len(checks) == 1 and list(target.parent.iterdir()) == [target]
    assert ctypes.CDLL(str(target)).paddle_ext_one() == 1
    target.unlink()
    with pytest.raises(toolchain.BuildError, match="did not compile"):
        build("not C++")
    assert not target.exists() and "op.cc:1:1: error" in capfd.readouterr().err
