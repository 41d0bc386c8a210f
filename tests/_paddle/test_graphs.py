"""Our ops among stock ones, in static programs and in the default predictor."""

import contextlib

import models
import numpy as np
import paddle
import pytest
from helpers import close, tensor, twins
from paddle.static import InputSpec
from samples import SAMPLES

from paddle_ext import nn, sparse, stock_ops
from paddle_ext._paddle.tensors import is_coo
from paddle_ext.nn import functional as F

WIDTH = 16
GRID = [1, 2, 2, 4]


class After(paddle.nn.Layer):
    """Gives one of our ops the output of a stock layer, and its output to a Linear."""

    def __init__(self, before, op):
        super().__init__()
        self.before, self.op, self.head = before, op, paddle.nn.Linear(WIDTH, 3)
        self.lookahead, self.norm = nn.RowConv(WIDTH, 2), sparse.nn.BatchNorm(WIDTH)
        self.conv = sparse.nn.SubmConv3D(WIDTH, WIDTH, 3)
        self.quantized = nn.QuantizedEmbeddingBag.from_float(nn.EmbeddingBag(WIDTH, WIDTH, "sum"))

    def forward(self, x):
        return self.head(self.op(self, self.before(x)))


def on_sites(values):
    return sparse.sparse_coo_tensor(paddle.nonzero(paddle.ones(GRID)).T, values, [*GRID, WIDTH])


def ids():
    return paddle.arange(WIDTH * WIDTH).reshape([1, WIDTH, WIDTH]) % 7


OPS = {
    "row_conv": lambda self, x: self.lookahead(x),
    "step": lambda self, x: self.lookahead.step(x)[0],
    "kl_div": lambda self, x: F.kl_div(x, self.before(x), "none"),
    "kl_div_with_logits": lambda self, x: F.kl_div_with_logits(x, self.before(x), reduction="none"),
    "log_target": lambda self, x: F.kl_div(self.before(x), x, "none", True, label_grad=True),
    "js_div_with_logits": lambda self, x: F.js_div_with_logits(x, self.before(x), 0.3, reduction="none"),
    "kl_div_with_top_k": lambda self, x: F.kl_div_with_top_k(
        x, x.argmin(-1, keepdim=True), -x[..., :1].abs(), reduction="none"
    ),
    "max": lambda self, x: F.embedding_bag(ids(), x[0], mode="max"),
    "table": lambda self, x: F.embedding_bag(ids(), x[0]),
    "sample_weights": lambda self, x: F.embedding_bag(ids(), self.lookahead.weight.tile([3, 1]), None, x, "sum"),
    "quantized": lambda self, x: self.quantized(ids(), None, x),
    "sparse": lambda self, x: self.norm(self.conv(sparse.with_values(on_sites(x[0] * 0), x[0]))).values(),
    "joins": lambda self, x: sparse.add(sparse.nn.functional.relu(on_sites(x[0])), on_sites(x[0])).values(),
    "pruned": lambda self, x: sparse.to_dense(sparse.prune(on_sites(x[0]), x[0, :, 0] > 0)),
    "products": lambda self, x: sparse.multiply(on_sites(x[0]), on_sites(x[0] * 2)).values(),
    "hard_voxelize": lambda self, x: sparse.hard_voxelize(x[0], 4, [-8, -8, -8, 8, 8, 8], 2, 5)[0],
    "voxelize": lambda self, x: sparse.devoxelize(*sparse.voxelize(x[0], 4, [-8, -8, -8, 8, 8, 8])),
}
BEFORE = {
    "NCL": lambda: paddle.nn.Sequential(paddle.nn.Conv1D(WIDTH, WIDTH, 3, padding=1), paddle.nn.ReLU()),
    "linear": lambda: paddle.nn.Linear(WIDTH, WIDTH),
}


def exported(model, specs, tmp_path):
    paddle.jit.save(model, str(tmp_path / "model"), specs)
    return models.predictor(tmp_path / "model")


@pytest.mark.parametrize("before", BEFORE)
@pytest.mark.parametrize("op", OPS)
def test_after_a_stock_layer_in_the_default_predictor(op, before, rng, tmp_path):
    """As many frames as channels, so that a misread layout has the right shape."""
    model, x = After(BEFORE[before](), OPS[op]), rng.standard_normal((1, WIDTH, WIDTH), np.float32)
    model.eval()
    expected = model(tensor(x))
    close(exported(model, [InputSpec([1, WIDTH, WIDTH])], tmp_path)([x])[0], expected, 1e-4)


class Reusing(After):
    def forward(self, x):
        x = self.before(x)
        out = self.op(self, x)
        return self.head(out), x * x + out.sum()


@pytest.mark.parametrize("op", OPS)
@pytest.mark.slow
def test_a_twin_in_the_default_predictor_leaves_its_input_alone(op, rng, tmp_path):
    model, x = Reusing(BEFORE["NCL"]()[0], OPS[op]), rng.standard_normal((1, WIDTH, WIDTH), np.float32)
    model.eval()
    expected = model(tensor(x))
    with stock_ops():
        predict = exported(model, [InputSpec([1, WIDTH, WIDTH])], tmp_path)
    for ours, theirs in zip(predict([x]), expected):
        close(ours, theirs, 1e-4)


class Exported(paddle.nn.Layer):
    def __init__(self, call, names):
        super().__init__()
        self.call, self.names = call, names

    def forward(self, inputs):
        out = self.call(**dict(zip(self.names, inputs)))
        return out.values() if is_coo(out) else out


@pytest.mark.parametrize(
    "sample", [s for s in SAMPLES if hasattr(sparse, s.op) or "2" in s.op or "Pool" in s.op], ids=str
)
@pytest.mark.parametrize("twin", [False, True])
@pytest.mark.slow
def test_a_sparse_op_is_exported_for_any_number_of_points(sample, twin, rng, tmp_path):
    def drawn(seed):
        arrays = sample.draw(np.random.default_rng(seed), False)
        return {name: a.astype("float32") if a.dtype.kind == "f" else a for name, a in arrays.items()}

    def spec(name, array):
        by_points = [len(array), None] if "indices" in name else [None, *array.shape[1:]]
        return InputSpec(array.shape if name in ("weight", "bias") else by_points, array.dtype)

    with twins() if twin else contextlib.nullcontext():
        predict = exported(
            Exported(sample.call, list(drawn(0))), [[spec(*item) for item in drawn(0).items()]], tmp_path
        )
    for arrays in map(drawn, range(2)):
        close(predict(list(arrays.values()))[0], sample.oracle(**arrays))


@pytest.mark.parametrize("op", ["row_conv", "step", "kl_div", "kl_div_with_logits", "sample_weights", "quantized"])
def test_after_a_convolution_with_channels_last(op, rng, tmp_path):
    """After one, Paddle's own slices and Linear are wrong under oneDNN, so these ops take its output as it is."""
    model = After(paddle.nn.Conv1D(WIDTH, WIDTH, 3, padding=1, data_format="NLC"), OPS[op])
    model.head = paddle.nn.Identity()
    sizes = [WIDTH] if op in ("sample_weights", "quantized") else [5, WIDTH, 40]
    xs = [rng.standard_normal((1, frames, WIDTH), np.float32) for frames in sizes]
    expected = [model(tensor(x)) for x in xs]
    predict = exported(model, [InputSpec([1, None, WIDTH])], tmp_path)
    for x, out in zip(xs, expected):
        close(predict([x])[0], out, 1e-4)


def test_a_step_that_answers_no_frames_before_a_linear_without_onednn(tmp_path):
    model, x = After(paddle.nn.Identity(), OPS["step"]), np.ones((1, 1, WIDTH), "float32")
    paddle.jit.save(model, str(tmp_path / "model"), [InputSpec([1, None, WIDTH])])
    assert models.predictor(tmp_path / "model", onednn=False)([x])[0].shape == (1, 0, 3)


class Calls(paddle.nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, self.create_parameter([3, 2])

    def forward(self, first, second):
        return self.function(self.weight, first, second)


@pytest.mark.parametrize(
    ("function", "first", "second", "name"),
    [
        (lambda w, ids, given: F.embedding_bag(ids, w, [0], given), np.array([0, 1]), "float32", "per_sample_weights"),
        (lambda w, x, given: F.row_conv(x, w, given), np.ones((1, 4, 2), "float32"), "int64", "lengths"),
        (lambda w, x, given: F.row_conv(x, w, given), np.ones((4, 2), "float32"), "int64", "lengths"),
        (lambda w, x, given: F.kl_div_with_logits(x, w, mask=given), np.ones((3, 2), "float32"), "bool", "mask"),
    ],
)
def test_an_empty_optional_input_is_not_an_absent_one(function, first, second, name, tmp_path):
    specs = [InputSpec([None, *first.shape[1:]], first.dtype), InputSpec([None], second)]
    predict, inputs = exported(Calls(function), specs, tmp_path), [first, np.zeros(0, second)]
    for run in (predict, lambda given: models.run(paddle.jit.load(str(tmp_path / "model")), given)):
        with pytest.raises(ValueError, match=name):
            run(inputs)


@pytest.mark.parametrize("through_stock", [False, True])
def test_a_graphs_indices_have_their_true_dtype(through_stock, tmp_path):
    def doubled(_, points, features):
        x = sparse.voxelize(points, 1, [0, 0, 0, 4, 4, 4], features)[0]
        x = sparse.nn.ReLU()(paddle.sparse.abs(x)) if through_stock else x
        return x.indices() * 2, x.values()

    predict = exported(Calls(doubled), [InputSpec([None, 3]), InputSpec([None, 3])], tmp_path)
    assert predict([np.float32([[1, 2, 3], [3, 3, 3]])] * 2)[0].tolist() == [[0, 0], [6, 6], [4, 6], [2, 6]]


@pytest.mark.parametrize("axes", [4, None])
def test_a_constructor_given_sizes_that_the_graph_does_not_know(axes, rng, tmp_path):
    def convolved(weight, indices, values):
        x = sparse.sparse_coo_tensor(indices, values, [1, 2, 2, 2, 3])
        return sparse.nn.functional.subm_conv3d(x, weight.reshape([1, 1, 1, 3, 2])).to_dense()

    model, inputs = Calls(convolved), [np.int32([[0, 0], [1, 0], [0, 1], [1, 1]]), rng.random((2, 3), np.float32)]
    expected = model(*map(tensor, inputs))
    close(exported(model, [InputSpec([axes, None], "int32"), InputSpec([None, None])], tmp_path)(inputs)[0], expected)


def test_a_gradient_that_is_asked_for_after_the_op_was_added():
    with paddle.static.program_guard(program := paddle.static.Program()), paddle.base.framework._dygraph_guard(None):
        x, weight = paddle.static.data("x", [3, 1]), paddle.static.data("weight", [2, 1])
        out = F.row_conv(x, weight)
        for value in (x, weight, out):
            value.stop_gradient = False
        feed = {"x": np.float32([[1], [2], [3]]), "weight": np.float32([[1], [10]])}
        gradients = paddle.static.Executor().run(program, feed, paddle.static.gradients(out.sum(), [x, weight]))
    assert [gradient.ravel().tolist() for gradient in gradients] == [[1, 11, 11], [6, 5]]


def test_a_blocks_arguments_do_not_point_into_it():
    """One that does is the same Python object each time, and crashes to_static if it outlives the block."""
    program = paddle.pir.Program()
    with paddle.pir_utils.IrGuard(), paddle.static.program_guard(program):
        program.global_block().add_kwarg("x", paddle.static.data("y", [1]).type())
    first, second = (program.global_block().kwargs()["x"] for _ in range(2))
    assert first is not second and first.is_same(second)


def test_a_detached_input_survives_a_later_op_that_paddle_runs_in_place(tmp_path):
    def model(x):
        doubled = x * 2
        return on_sites(doubled).values() - doubled.floor()

    paddle.jit.save(paddle.jit.to_static(model, [InputSpec([WIDTH, WIDTH])], full_graph=True), str(tmp_path / "a"))
    x = paddle.rand([WIDTH, WIDTH])
    close(paddle.jit.load(str(tmp_path / "a"))(x), x.numpy() * 2 % 1)
    close(models.predictor(tmp_path / "a")([x.numpy()])[0], x.numpy() * 2 % 1)
