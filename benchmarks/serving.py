"""Exported models: with the kernels in C++, beside eager Python, and of stock ops, beside a model written for stock."""

from __future__ import annotations

import importlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import sparse_conv
from case import median_seconds, noise

TABLES, ROWS = 26, 20_000


class Served(NamedTuple):
    title: str
    model: Any
    inputs: list[np.ndarray]

    def export(self, prefix: Path) -> Path:
        """The first axis of each input may vary, or the second for sites."""
        import paddle

        shapes = [[4, None] if a.dtype == np.int32 else [None, *a.shape[1:]] for a in self.inputs]
        self.model.eval()
        specs = [paddle.static.InputSpec(shape, str(a.dtype)) for shape, a in zip(shapes, self.inputs)]
        paddle.jit.save(self.model, str(prefix), specs)
        return prefix


def _of_two_inputs(layer: Any, call: Callable[[Any, Any, Any], Any]) -> Any:
    import paddle

    class Model(paddle.nn.Layer):
        def forward(self, first: Any, second: Any) -> Any:
            return self.call(self.layer, first, second)

    model = Model()
    model.layer, model.call = layer, paddle.jit.not_to_static(call)
    return model


def backbone() -> Served:
    from paddle_ext import sparse

    sites, grid = sparse_conv.street(400)
    layers = sparse.nn.Sequential(*(sparse_conv.paddle_layer(sparse.nn, spec) for spec in sparse_conv.BACKBONE))
    model = _of_two_inputs(layers, lambda net, i, x: net(sparse.sparse_coo_tensor(i.clone(), x, [*grid, 4])).values())
    inputs = [np.ascontiguousarray(sites.T, np.int32), noise(len(sites), 4)]
    return Served(f"8 convolutions on {len(sites):,} points", model, inputs)


def collection(bags: int, length: int, width: int, bits: int | None = None) -> Served:
    from paddle_ext import nn

    rng, model = np.random.default_rng(0), nn.EmbeddingBagCollection([(ROWS, width)] * TABLES, "sum")
    offsets = np.append(0, rng.integers(1, 2 * length, TABLES * bags).cumsum())
    title = f"{TABLES} {f'{bits}-bit ' if bits else ''}tables of width {width}, {bags:,} bags of about {length}"
    served = nn.QuantizedEmbeddingBagCollection.from_float(model, bits) if bits else model
    return Served(title, served, [rng.integers(0, ROWS, offsets[-1]), offsets])


def push(streams: int, frames: int) -> Served:
    from paddle_ext import nn

    model = _of_two_inputs(nn.RowConv(1024, 19), lambda layer, chunk, history: layer.push(chunk, history))
    inputs = [noise(streams, frames, 1024), noise(streams, 19, 1024)]
    return Served(f"`push` of [{streams}, {frames}, 1024], 20 taps", model, inputs)


def in_stock_paddle(tables: Any) -> Any:
    """The shortest model of ragged bags that converts to ONNX."""
    import paddle

    def look_up(layer: Any, ids: Any, offsets: Any) -> Any:
        bags, outs = (paddle.shape(offsets)[0] - 1) // TABLES, []
        marks = paddle.zeros([paddle.shape(ids)[0] + 1], "int64")
        bag_of = paddle.scatter_nd_add(marks, offsets[1:].unsqueeze(1), paddle.ones_like(offsets[1:])).cumsum(0) % bags
        for feature, table in enumerate(layer.parameters()):
            part = slice(offsets[feature * bags], offsets[(feature + 1) * bags])
            rows = paddle.nn.functional.embedding(ids[part], table)
            outs.append(paddle.scatter_nd_add(paddle.zeros([bags, table.shape[1]]), bag_of[part].unsqueeze(1), rows))
        return paddle.concat(outs, 1)

    return _of_two_inputs(tables, look_up)


def in_cpp() -> Iterator[str]:
    """The inputs are in place for both."""
    import paddle

    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "serving"))
    server_type = importlib.import_module("cpp_server").Server
    for served in (backbone(), collection(512, 5, 16), collection(32, 2, 16), push(128, 4), push(1, 1)):
        with tempfile.TemporaryDirectory() as folder, server_type(served.export(Path(folder, "model"))) as server:
            step, rounds = partial(served.model, *map(paddle.to_tensor, served.inputs)), []
            for _ in range(3):
                with paddle.no_grad():
                    eager = median_seconds(step)
                server(served.inputs, repeats=3 + int(0.25 / eager))
                rounds.append((eager, server.seconds))
        eager, in_server = np.median(rounds, 0) * 1e3
        yield f"{served.title}: eager Python, then C++ | {eager:.3g} → {in_server:.3g} ms"


def _in_both_runtimes(served: Served) -> np.ndarray:
    """For the predictor and ONNX Runtime, the seconds to load and to run."""
    import onnxruntime
    import paddle

    import paddle_ext

    onnxruntime.set_default_logger_severity(3)
    with tempfile.TemporaryDirectory() as folder:
        with paddle_ext.stock_ops():
            prefix = served.export(Path(folder, "model"))
        files = [f"{prefix}.{suffix}" for suffix in ("json", "pdiparams", "onnx")]
        convert = f"import paddle2onnx; paddle2onnx.export(*{files}, opset_version=18, optimize_tool=None)"
        subprocess.run([sys.executable, "-c", convert], check=True, capture_output=True)
        config, times = paddle.inference.Config(*files[:2]), [time.perf_counter()]
        config.disable_glog_info()
        predictor = paddle.inference.create_predictor(config)
        times.append(time.perf_counter())
        session = onnxruntime.InferenceSession(files[2])
        times.append(time.perf_counter())
    for name, array in zip(predictor.get_input_names(), served.inputs):
        predictor.get_input_handle(name).copy_from_cpu(array)
    feeds = {each.name: array for each, array in zip(session.get_inputs(), served.inputs)}
    runs = [predictor.run, partial(session.run, None, feeds)]
    for run in runs:
        run()
    return np.array([np.diff(times), [median_seconds(run, 1.5) for run in runs]])


def portable() -> Iterator[str]:
    def row(served: Served, stock: np.ndarray | None = None) -> str:
        loads, runs = _in_both_runtimes(served)
        ratios = "" if stock is None else ", {:.1f}× and {:.1f}× stock's".format(*runs / stock)
        times = "Loads in {:.1f} and {:.1f} s; runs in {:,g} and {:,g} ms"
        times = times.format(*loads, *(float(f"{run * 1e3:.3g}") for run in runs))
        return f"{served.title}, in the predictor and in ONNX Runtime | {times}{ratios}"

    yield row(backbone())
    for shape in ((512, 5, 16), (2048, 10, 64)):
        exact = collection(*shape)
        stock = _in_both_runtimes(exact._replace(model=in_stock_paddle(exact.model)))[1]
        yield row(exact, stock)
        yield row(collection(*shape, bits=8), stock)


CHECKS = [in_cpp, portable]
