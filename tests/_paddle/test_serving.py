"""`stock_ops`, and where its exports go: a process without us, ONNX Runtime, and another device."""

import json
import re
import threading

import emulated_gpu
import models
import numpy as np
import onnxruntime
import paddle
import pytest
from helpers import close, on_cpu, recording, run_python, tensor
from paddle.static import InputSpec

import paddle_ext
from paddle_ext import nn, sparse
from paddle_ext._ops import kernels

SIZES = (
    0,
    *filter(None, models.SIZES),
    1500,
)  # The last is large enough for runs of ids, and for ONNX Runtime's threads.


class Backbone(paddle.nn.Layer):
    """On KITTI's grid, whose cells a float32 cannot count."""

    specs = (InputSpec([4, None], "int32"), InputSpec([None, 2]))

    def __init__(self):
        super().__init__()
        S = sparse.nn
        self.layers = S.Sequential(S.SubmConv3D(2, 3, (1, 3, 3)), S.BatchNorm(3), S.ReLU(), S.Conv3D(3, 2, 2, 2))

    def forward(self, cells, features):
        out = self.layers(sparse.sparse_coo_tensor(cells, features, [2, 41, 1600, 1408, 2]))
        return out.indices(), out.values()

    @staticmethod
    def inputs(rng, size):
        cells = np.array([[1], [39], [1599], [1407]]) - rng.integers(0, [[2], [2], [20], [20]], (4, 10 * size))
        return [cells.astype(np.int32), rng.standard_normal((10 * size, 2), np.float32)]


class Bags(paddle.nn.Layer):
    """Every mode on a matrix of ids, long bags in float64, and RowConv on packed sequences."""

    specs = (InputSpec([None, None], "int32"), InputSpec([None, None]), InputSpec([None], "int64"))

    def __init__(self):
        super().__init__()
        self.table, self.filter = self.create_parameter([7, 3]), nn.RowConv(3, 2)

    def forward(self, ids, weights, lengths):
        bag = nn.functional.embedding_bag
        outs = [bag(ids, self.table, None, weights, mode, padding_idx=2) for mode in ("sum", "mean", "sqrtn")]
        outs += [bag(ids, self.table, mode=mode) for mode in ("mean", "max", "min")]
        return *outs, self.filter(outs[0], lengths), bag(ids, self.table.astype("float64"), mode="sqrtn")

    @staticmethod
    def inputs(rng, size):
        shape = (min(size, 3), size)
        return [rng.integers(0, 7, shape, np.int32), rng.random(shape, np.float32), np.array([0, shape[0]])]


MODELS = models.MODELS | {"backbone": Backbone, "bags": Bags}


@pytest.fixture(scope="module", params=MODELS)
def exported(request, tmp_path_factory):
    """The folder of a model's export, and by size its inputs and the kernels' outputs."""
    directory, rng, records = tmp_path_factory.mktemp("stock"), np.random.default_rng(0), {}
    model = MODELS[request.param]()
    model.eval()
    for size in SIZES:
        inputs = model.inputs(rng, size)
        records[size] = inputs, models.run(model, inputs)
        np.savez(directory / f"{size}.npz", *inputs)
    with paddle_ext.stock_ops():
        paddle.jit.save(model, str(directory / "model"), list(model.specs))
    return directory, records


def assert_same(outputs, expected):
    assert [(a.shape, a.dtype) for a in outputs] == [(a.shape, a.dtype) for a in expected]
    for ours, theirs in zip(outputs, expected):
        close(ours, theirs, 2e-5)


@pytest.mark.xdist_group("serving")
@pytest.mark.slow
def test_the_default_predictor_runs_an_export_without_us(exported):
    directory, records = exported
    code = f"""
        import sys, numpy as np, paddle
        engine = paddle.inference.create_predictor(paddle.inference.Config("model.json", "model.pdiparams"))
        loaded = paddle.jit.load("model")
        for size in {SIZES}:
            inputs = list(np.load(f"{{size}}.npz").values())
            for key, value in zip(engine.get_input_names(), inputs):
                engine.get_input_handle(key).copy_from_cpu(value)
            engine.run()
            outputs = [engine.get_output_handle(key).copy_to_cpu() for key in engine.get_output_names()]
            np.savez(f"{{size}}.predictor", *outputs)
            np.savez(f"{{size}}.loaded", *(out.numpy() for out in loaded(*map(paddle.to_tensor, inputs))))
        assert "paddle_ext" not in sys.modules
    """
    run_python(code=code, cwd=directory)
    for size in SIZES:
        for route in ("predictor", "loaded"):
            assert_same(list(np.load(directory / f"{size}.{route}.npz").values()), records[size][1])


@pytest.mark.xdist_group("serving")
@pytest.mark.slow
def test_onnx_runtime_gives_the_kernels_results(exported):
    directory, records = exported
    code = """
        import paddle2onnx
        paddle2onnx.export("model.json", "model.pdiparams", "model.onnx", opset_version=18, optimize_tool=None)
    """
    run_python(code=code, cwd=directory)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 4
    session = onnxruntime.InferenceSession(directory / "model.onnx", options)
    for size in SIZES:
        inputs, expected = records[size]
        assert_same(session.run(None, {each.name: a for each, a in zip(session.get_inputs(), inputs)}), expected)


@pytest.mark.xdist_group("serving")
def test_an_export_has_no_op_that_onnx_would_round_or_race_in(exported):
    """Inputs large enough to show each rounding would be slow."""
    program = paddle.jit.load(str(exported[0] / "model")).program()  # It owns the ops.
    ops = program.global_block().ops
    rounding = [op for op in ops if op.name() in ("pd_op.scale", "pd_op.clip", "pd_op.floor_divide")]
    assert ops and not [op.name() for op in rounding if op.result(0).dtype.name != "FLOAT32"]
    assert "pd_op.scatter_nd_add" not in {op.name() for op in ops}


def our_ops(prefix):
    return set(re.findall(r"paddle_ext_\w+", json.dumps(json.loads(prefix.with_suffix(".json").read_text()))))


@pytest.mark.parametrize("decorated", [False, True])
def test_one_model_exports_both_ways_in_any_order(tmp_path, decorated):
    specs = [InputSpec([None, None, 4])]
    layer = paddle.jit.to_static(nn.RowConv(4, 2), specs, full_graph=True) if decorated else nn.RowConv(4, 2)

    def export(name):
        paddle.jit.save(layer, str(tmp_path / name), None if decorated else specs)
        return our_ops(tmp_path / name)

    assert export("before")
    with paddle_ext.stock_ops():
        assert not export("inside")
    assert export("after")


@pytest.mark.parametrize("full_graph", [False, True])
def test_no_graph_crosses_into_or_out_of_it(full_graph):
    """The kernel names a bad id, and Paddle's embedding does not."""
    layer = paddle.jit.to_static(nn.EmbeddingBag(3, 2), full_graph=full_graph)

    def runs_our_kernel():
        layer(tensor([[1]]))
        with pytest.raises((IndexError, ValueError)) as caught:
            layer(tensor([[7]]))
        return "the id 7" in str(caught.value)

    assert runs_our_kernel()
    with paddle_ext.stock_ops():
        assert not runs_our_kernel()
    assert runs_our_kernel()


def test_it_nests_ends_on_an_error_and_holds_for_one_thread(device):
    x, elsewhere = paddle.ones([1]), []
    with pytest.raises(ZeroDivisionError), paddle_ext.stock_ops():
        with paddle_ext.stock_ops():
            assert not kernels.can_run("row_conv", x)
        assert not kernels.can_run("row_conv", x)
        thread = threading.Thread(target=lambda: elsewhere.append(kernels.can_run("row_conv", x)))
        thread.start()
        thread.join()
        raise ZeroDivisionError
    assert elsewhere == [True] and kernels.can_run("row_conv", x)


@pytest.mark.parametrize("name", models.MODELS)
@pytest.mark.parametrize("inside", ["forward", "backward"])
def test_a_step_may_straddle_it(device, name, inside, rng):
    inputs, results = [tensor(a) for a in models.MODELS[name].inputs(rng, 6)], []
    for straddles in (False, True):
        paddle.seed(0)
        model = models.MODELS[name]()

        def run(stage, function, straddles=straddles):
            if not (straddles and stage == inside):
                return function()
            with paddle_ext.stock_ops(), recording(kernels, "call") as calls:
                result = function()
            assert stage == "backward" or not calls
            return result

        loss = run("forward", lambda model=model: sum(out.square().sum() for out in model(*inputs)))
        run("backward", loss.backward)
        results.append([loss, *(each for p in model.parameters() for each in (p, p.grad) if each is not None)])
    assert len(results[0]) == len(results[1])
    for plain, straddled in zip(*results):
        close(straddled, plain, 1e-4)


@pytest.mark.gpu_only
@pytest.mark.parametrize("name", models.MODELS)
@pytest.mark.parametrize("exports_on_cpu", [False, True])
def test_an_export_runs_on_the_other_device(tmp_path, name, exports_on_cpu, rng):
    batches = [models.MODELS[name].inputs(rng, size) for size in (4, 9)]

    def export():
        model = models.MODELS[name]()
        model.eval()
        paddle.jit.save(model, str(tmp_path / name), list(model.specs))
        return [models.run(model, inputs) for inputs in batches]

    def load():
        loaded = paddle.jit.load(str(tmp_path / name))
        emulated_gpu.take_counts()
        outputs = [models.run(loaded, inputs) for inputs in batches]
        # An output's place would not tell, as the emulated device leaves stock ops to the CPU.
        assert (emulated_gpu.take_counts().launches > 0) == exports_on_cpu
        return outputs

    expected = on_cpu()(export)() if exports_on_cpu else export()
    assert our_ops(tmp_path / name)
    for outputs, wanted in zip(load() if exports_on_cpu else on_cpu()(load)(), expected):
        assert_same(outputs, wanted)
