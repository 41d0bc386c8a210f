"""The self-test on the emulated GPU: that it launches every kernel, and what it does about planted faults."""

import functools
import re
import subprocess
import sys
import warnings

import emulated_gpu
import numpy as np
import paddle
import pytest
from emulated_gpu import DEVICE
from helpers import ROOT, close, cloud, coo, recording, tensor

import paddle_ext
from paddle_ext import __main__ as main
from paddle_ext import _report, sparse
from paddle_ext._ops import devices, kernels, self_test
from paddle_ext.nn import functional as F

pytestmark = pytest.mark.gpu_only


@functools.cache
def kernels_by_address():
    symbols = subprocess.run(["nm", "-C", emulated_gpu.OPS], capture_output=True, text=True, check=True).stdout
    symbols = symbols.replace("(anonymous namespace)::", "").replace("paddle_ext::", "")
    found = re.findall(r"^(\w+) [tTW] (?:void )?([\w:]+)\[abi:kernel\]([^()\n]*)\([^{\n]*\)$", symbols, re.MULTILINE)
    return {str(int(address, 16)): name + arguments for address, name, arguments in found}


def address_of(pattern):
    return next(address for address, name in kernels_by_address().items() if re.match(pattern, name))


@pytest.fixture(autouse=True)
def _first_use(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(devices, "_verdicts", {})


def only(monkeypatch, *ops):
    monkeypatch.setattr(self_test, "OPS", ops)


def test_it_launches_every_kernel(monkeypatch, tmp_path):
    monkeypatch.setenv("EMULATOR_LAUNCH_LOG", str(log := tmp_path / "launches"))
    assert self_test.failures(kernels.library, DEVICE) == {}
    only(monkeypatch, "sparse_conv")  # Older cards have other kernels for it.
    monkeypatch.setenv("EMULATOR_BEFORE_SM_80", "1")
    assert self_test.failures(kernels.library, DEVICE, afresh=True) == {}
    launched = {kernels_by_address()[address] for address in log.read_text().split()}
    assert len(launched) > 500 and set(kernels_by_address().values()) - launched == set()


@pytest.mark.parametrize(
    ("op", "kernel"),
    [
        ("row_conv", r"row_conv::backward<.*48.*BFloat16>"),
        ("kl_div", r"kl_div::sum_without_cancellation<256, 2, double"),
        ("embedding_bag", r"embedding_bag::look_up<embedding_bag::Best<float, 4>.*float>"),
        ("sparse_conv", r"sparse_conv::convolve_tiles<.*Float16>, 32, 128"),
        ("sparse_conv", None),
    ],
)
def test_it_finds_a_wrong_kernel(op, kernel, monkeypatch):
    only(monkeypatch, op)
    monkeypatch.setenv(*(("EMULATOR_IDLE_KERNEL", address_of(kernel)) if kernel else ("EMULATOR_LOSES_LOW_PARTS", "1")))
    assert list(self_test.failures(kernels.library, DEVICE)) == [op]


@pytest.mark.parametrize(
    ("op", "kernel"),
    [("batch_norm", "batch_norm::merge_moments<float>"), ("sparse_conv", "sparse_conv::insert_sources")],
)
def test_a_fatal_kernel_costs_one_warning_and_only_its_op(op, kernel, monkeypatch, rng):
    def trained():
        paddle.seed(0)
        layers = sparse.nn.SubmConv3D(2, 3, 3), sparse.nn.BatchNorm(3), sparse.nn.ReLU()
        x = coo(indices, tensor(values, "float32"), (1, 3, 3, 3))
        (out := paddle.nn.Sequential(*layers)(x).values()).square().sum().backward()
        (fused := sparse.nn.Sequential(*layers)).eval()
        return out, layers[0].weight.grad, fused(x).values()

    indices, values = cloud(rng, (1, 3, 3, 3), 9, 2)
    only(monkeypatch, "batch_norm", "sparse_conv", "sparse_tensor")
    monkeypatch.setenv("EMULATOR_FATAL_KERNEL", address_of(kernel))
    with pytest.warns(UserWarning, match=f"{op} failed: it ended") as caught, recording(kernels, "call") as calls:
        results = trained()
    called = {inputs[0] for inputs, _ in calls}
    assert len(caught) == 1 and called & {"batch_norm", "sparse_conv"} == {"batch_norm", "sparse_conv"} - {op}
    assert "sparse_relu" in called and "sparse_block" not in called
    assert paddle_ext.info()["devices"][DEVICE]["twins"] == (op,)
    with paddle_ext.stock_ops():
        for ours, theirs in zip(results, trained()):
            close(ours, theirs, 1e-4)


def test_a_verdict_is_kept_for_its_library_card_and_driver(monkeypatch, tmp_path):
    only(monkeypatch, "batch_norm")

    def runs_a_child(device=DEVICE, **options):
        with recording(self_test, "_in_a_child") as calls:
            assert self_test.failures(kernels.library, device, **options) == {}
        return bool(calls)

    assert [runs_a_child(), runs_a_child(), runs_a_child("emulated:1")] == [True, False, False]
    assert runs_a_child(afresh=True)
    next(tmp_path.rglob("*.json")).write_text('{"row')
    assert runs_a_child()
    monkeypatch.setenv("EMULATOR_DRIVER", "2")
    assert runs_a_child()
    monkeypatch.setattr(kernels.library, "checksum", b"else")
    assert runs_a_child()
    monkeypatch.setenv("XDG_CACHE_HOME", "/proc/no/such/folder")
    assert runs_a_child()


def test_a_lack_of_memory_is_not_remembered(monkeypatch):
    monkeypatch.setattr(self_test, "_run", lambda *_: {"row_conv": "MemoryError: the card is full"})
    assert list(self_test.failures(kernels.library, DEVICE)) == ["row_conv"]
    monkeypatch.setattr(self_test, "_run", lambda *_: {})
    assert self_test.failures(kernels.library, DEVICE) == {}


def test_ranks_that_start_together_share_one_test(monkeypatch, tmp_path):
    monkeypatch.setenv("EMULATOR_LAUNCH_LOG", str(log := tmp_path / "launches"))
    code = """import emulated_gpu; emulated_gpu.start(cache=None)
from paddle_ext._ops import kernels, self_test
self_test.OPS = ("batch_norm",)
assert self_test.failures(kernels.library, "emulated:0") == {}"""
    ranks = [subprocess.Popen([sys.executable, "-c", code], cwd=ROOT / "tests") for _ in range(3)]
    assert [rank.wait() for rank in ranks] == [0] * 3
    assert len(launches := log.read_text().split()) == len(set(launches)) > 0  # A process logs each kernel once.


def test_where_a_child_cannot_have_the_card_it_runs_here_even_while_a_graph_is_built(monkeypatch):
    only(monkeypatch, "row_conv")
    monkeypatch.delenv("CUSTOM_DEVICE_ROOT")
    expected = paddle.rand([1]).item()
    paddle.seed(0)

    def squared(x):
        return F.row_conv(x, x)

    with recording(self_test, "_failure_of") as calls, warnings.catch_warnings():
        warnings.filterwarnings("error", "paddle_ext")
        assert paddle.jit.to_static(squared, full_graph=True)(tensor([[3.0]])).tolist() == [[9]]
    assert len(calls) == 1 and paddle.rand([1]).item() == expected


def test_a_card_that_runs_no_kernel_gets_the_remedy(monkeypatch):
    failures = dict.fromkeys(self_test.OPS, "OSError: no kernel image is available")
    monkeypatch.setattr(self_test, "_run", lambda *_: failures)
    with pytest.warns(UserWarning, match="sparse_tensor failed: .* built for other cards"):
        assert F.row_conv(tensor([[2.0]]), tensor([[3.0]])).tolist() == [[6]]
    found = paddle_ext.info()["devices"]
    assert found[DEVICE]["backend"] == "composed" and "will be tried" in found["emulated:1"]["reason"]


def test_the_report_tests_afresh_and_times_each_op(monkeypatch, capsys):
    only(monkeypatch, "row_conv", "batch_norm")
    assert self_test.failures(kernels.library, DEVICE) == {}
    monkeypatch.setenv("EMULATOR_IDLE_KERNEL", address_of("row_conv::push<4, float>"))
    monkeypatch.setattr(_report, "ROWS", 32)
    monkeypatch.setattr(sys, "argv", ["paddle_ext", "--report"])
    with pytest.warns(UserWarning, match="row_conv failed"):
        assert main._main() == 1
    printed = capsys.readouterr().out
    assert "An emulated card" in printed and re.search(r"row_conv +no kernel, [\d.e+]+ ms", printed)
    assert len(re.findall(r" ms, [\d.e+]+ ms", printed)) == 5 and np.__version__ in printed
