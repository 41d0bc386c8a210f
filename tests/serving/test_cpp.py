"""The library for C++ servers, in a program that has no interpreter. Paddle's wheel stands in for Paddle Inference."""

import os
import re
import subprocess
import sys
from pathlib import Path

import cpp_server
import models
import numpy as np
import paddle
import pytest
import streets
from cpp_server import Server, ServerError
from helpers import ROOT, run_python

from paddle_ext._build import extension, serving
from paddle_ext._ops import kernels

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("compilers")]
STORED = sorted((ROOT / "tests" / "stored").glob("*/*.npz"))
# What Paddle Inference's version script lets out, of what we might use, and the libcommon that comes with it.
EXPORTED = r"phi::|common::|paddle::(experimental|Tensor|OpMetaInfoBuilder|CustomOpKernelContext)|std::"
# The headers that Paddle Inference's build copies into its package.
PACKAGED = ["common/*.h", "phi/api/ext/*.h", "phi/api/include/*.h", "phi/common/*.h", "phi/core/enforce.h", "utils/*.h"]
EAGER_ONLY = {"batch_norm_moments", "kl_div", "sparse_ascending", "sparse_conv_complete_map", "sparse_pack"}
EAGER_ONLY |= {f"embedding_bag_{name}" for name in ("descend", "step", "step_rows", "touched_rows")}
EAGER_ONLY |= {"head_product", "js_div_with_logits_slopes", "kl_div_with_top_k_slopes"}


def as_bits(arrays):
    return [(a.shape, a.dtype, a.tobytes()) for a in arrays]


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    models.store(folder := tmp_path_factory.mktemp("exports"))
    return folder


def requests(path):
    record = np.load(path)
    for size in models.SIZES:
        yield [[record[key] for key in record if key.startswith(f"{size}.{side}.")] for side in ("in", "out")]


def test_it_needs_no_python_and_only_what_paddle_inference_exports():
    cpp_server.build()
    library = cpp_server.LIBRARY / "libpaddle_ext.so"
    needed = cpp_server.run("nm", "-DC", "--undefined-only", "--format=just-symbols", library).splitlines()
    from_paddle = [name for name in needed if not re.search(r"@(GLIBC|CXXABI|GCC)|^_ITM_|^__gmon", name)]
    assert len(from_paddle) > 40 and [name for name in from_paddle if not re.search(EXPORTED, name)] == []
    assert not [name for name in needed if re.search(r"^_?Py|pybind", name)]
    linked = re.findall(r"NEEDED.*\[(.*)\]", cpp_server.run("readelf", "-d", library))
    assert linked and not [name for name in linked if re.search("paddle|phi|python", name)]


@pytest.mark.parametrize("name", models.MODELS)
def test_a_model_gives_pythons_bits_on_any_thread(exports, name):
    inputs = [inputs for inputs, _ in requests(exports / f"{name}.npz")]
    expected = [as_bits(outputs) for outputs in map(models.predictor(exports / name), inputs)]
    with Server(exports / name) as server:
        assert [as_bits(server(each)) for each in inputs] == expected
        assert list(map(as_bits, server.at_once(inputs, repeats=50))) == expected


def test_a_model_of_only_our_ops_gives_eager_pythons_bits(exports):
    with Server(exports / "server") as server:
        for inputs, outputs in requests(exports / "server.npz"):
            assert as_bits(server(inputs)) == as_bits(outputs)


def test_those_models_hold_every_op_that_can_be_exported(exports):
    texts = [path.read_text() for path in (*exports.glob("*.json"), *(each.with_suffix(".json") for each in STORED))]
    held = {name for text in texts for name in re.findall(r'\d\.(paddle_ext_\w+)"', text)}
    others = {name.removeprefix("paddle_ext_") for name in set(kernels.library.schemas) - held}
    assert {name for name in others if not name.endswith("_grad")} == EAGER_ONLY


@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_stored_model_runs(path):
    predict = models.predictor(path.with_suffix(""))
    with Server(path.with_suffix("")) as server:
        for inputs, expected in requests(path):
            outputs = server(inputs)
            assert as_bits(outputs) == as_bits(predict(inputs))
            for ours, theirs in zip(outputs, expected):
                np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)


def test_the_server_catches_a_bad_id_and_goes_on(exports):
    (ids, offsets), _ = next(requests(exports / "ranker.npz"))
    good, bad = [ids, offsets], [np.full_like(ids, 99), offsets]
    with Server(exports / "ranker") as server:
        before = as_bits(server(good))
        for _ in range(3):
            with pytest.raises(ServerError, match="the id 99"):
                server(bad)
            first, refused, last = server.at_once([good, bad, good])
            assert isinstance(refused, ServerError) and as_bits(first) == as_bits(last) == before


@pytest.mark.parametrize(("setting", "threads"), [("5", 5), ("five", None)])
def test_the_threads_follow_the_setting_or_the_cores(exports, rng, setting, threads, tmp_path):
    counts, inputs = [], models.UNet.inputs(rng, 2000)
    for value in ("1", setting):
        with (tmp_path / "log").open("w") as log:
            environment = os.environ | {"PADDLE_EXT_NUM_THREADS": value}
            with Server(exports / "unet", env=environment, stderr=log) as server:
                server(inputs)
                counts.append(len(os.listdir(f"/proc/{server.process.pid}/task")))
    assert 1 + counts[1] - counts[0] == (threads or kernels.library.functions.paddle_ext_allowed_cores())
    assert ("ignoring PADDLE_EXT_NUM_THREADS=five" in (tmp_path / "log").read_text()) == (setting == "five")


def package(root, notes):
    wheel = Path(paddle.__file__).parent / "include"
    for header in (header for pattern in PACKAGED for header in (wheel / "paddle").glob(pattern)):
        (copy := root / "paddle" / "include" / header.relative_to(wheel)).parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(header.read_bytes())
    (root / "version.txt").write_text(notes)
    return root


def test_a_packages_headers_come_first(tmp_path, monkeypatch):
    def compile_the_bridge(target, objects, gpu, described):
        bridge = [source for source in described.sources if source.endswith("bridge/tensor.cc")]
        used.append(cpp_server.run("g++", *described.extra_compile_args, "-fsyntax-only", "-MD", "-MF-", *bridge))

    used, root = [], package(tmp_path / "root", f"Paddle version: {paddle.__version__}\nWITH_GPU: OFF\n")
    monkeypatch.setattr(extension, "build_library", compile_the_bridge)
    serving.write_library(tmp_path / "out", root)
    assert f"{root}/paddle/include/paddle/phi/api/include/tensor.h" in used[0]


def test_a_package_for_a_gpu_gets_cuda_kernels(tmp_path, monkeypatch):
    built = []
    monkeypatch.setattr(extension, "cuda_gpu", lambda: extension.Gpu([], [], []))
    monkeypatch.setattr(extension, "build_library", lambda *arguments: built.append(arguments[3].extra_compile_args))
    for flag in ("ON", "OFF"):
        serving.write_library(tmp_path / "out", package(tmp_path / flag, f"WITH_MKL: ON\nWITH_GPU: {flag}\n"))
    assert ["-DPADDLE_EXT_CUDA" in flags for flags in built] == [True, False]


@pytest.mark.parametrize(
    ("notes", "environment", "message"),
    [
        (None, {}, "is no Paddle Inference package"),
        ("Paddle version: 3.0.0\n", {}, "paddlepaddle==3.0.0"),
        ("WITH_GPU: ON\n", {"NVCC": "absent"}, "nvcc was not found"),
        ("", {"CXX": "absent"}, "there is no C++ compiler"),
    ],
)
def test_what_stops_the_build_is_named(tmp_path, notes, environment, message):
    root = tmp_path if notes is None else package(tmp_path, notes)
    command = [sys.executable, "-m", "paddle_ext", "library", tmp_path / "out", "--paddle-inference", root]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr


def test_the_detector_finds_the_same_cars_in_python_and_in_cpp(tmp_path):
    street = streets.scan(np.random.default_rng(5))
    np.save(tmp_path / "scan.npy", street.points - [0, 0, 1.7])
    report = run_python(ROOT / "examples" / "detect_cars.py", "scan.npy", "--steps", "250", cwd=tmp_path).stdout
    stem = tmp_path / "output" / "detect_cars"
    found = np.loadtxt(stem.with_suffix(".csv"), delimiter=",", skiprows=1, ndmin=2)
    assert min(map(float, re.findall(r"([\d.]+)%", report))) > 25 and stem.with_suffix(".png").exists()
    assert (np.linalg.norm(street.cars[:, None, :2] - found[:, :2], axis=2) < 1).any()

    program, scan = cpp_server.build() / "example" / "detect_cars", stem.with_suffix(".bin")
    served = np.loadtxt(cpp_server.run(program, stem, scan, 3, 0).splitlines(), delimiter=",", skiprows=1, ndmin=2)
    np.testing.assert_allclose(served, found, atol=0.011)
    scan.write_bytes(scan.read_bytes()[:-1])
    with pytest.raises(AssertionError, match="truncated"):
        cpp_server.run(program, stem, scan, 3, 0)
