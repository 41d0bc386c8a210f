"""What an export of stock ops must get right in each runtime: bad input, exact arithmetic, threads and its size."""

import numpy as np
import onnxruntime
import paddle
import pytest
from helpers import close, run_python
from models import predictor
from paddle.static import InputSpec

import paddle_ext
from paddle_ext import nn, sparse
from paddle_ext.nn import functional as F

KITTI = [0.05, 0.05, 0.1], [0, -40, -3, 70.4, 40, 1]
INTEGERS, SITES = InputSpec([None], "int64"), InputSpec([3, None], "int64")


class Model(paddle.nn.Layer):
    def __init__(self, call, *layers):
        super().__init__()
        self.call, self.layers = paddle.jit.not_to_static(call), paddle.nn.LayerList(layers)
        self.eval()

    def forward(self, a, b=None, c=None):
        return self.call(*self.layers, *[each for each in (a, b, c) if each is not None])


def export(model, specs, folder):
    with paddle_ext.stock_ops():
        paddle.jit.save(model, str(folder / "model"), [InputSpec(spec.shape, spec.dtype) for spec in specs])
    return folder / "model"


def runtimes(model, specs, folder):
    prefix = export(model, specs, folder)
    convert = "paddle2onnx.export('model.json', 'model.pdiparams', 'model.onnx', opset_version=18, optimize_tool=None)"
    run_python(code=f"import paddle2onnx; {convert}", cwd=folder)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 4, 4
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    names = [each.name for each in session.get_inputs()]
    return predictor(prefix), lambda inputs: session.run(None, dict(zip(names, inputs)))


def eagerly(model, inputs):
    outs = model(*map(paddle.to_tensor, inputs))
    return [out.numpy() for out in (outs if isinstance(outs, (tuple, list)) else [outs])]


def on_sites(indices):
    return sparse.sparse_coo_tensor(indices, indices.T.astype("float32"), [2, 4, 4, 3])


def collection():
    return nn.EmbeddingBagCollection([(3, 2), (5, 2)], ["sum", "max"], padding_idx=[None, 4])


ONE, SITE = np.ones((2, 3, 2), "float32"), [[1], [3], [3]]
BAD_BAGS = [([-1, 0], [0, 1]), ([3, 0], [0, 1]), ([0, 0], [0, 2, 1]), ([0, 0], [1, 2]), ([0, 0], [0, 3]), ([0], [])]
BAD_FEATURES = [([-1, 0], [0, 1, 2]), ([4, 0], [0, 1, 2]), ([0, 5], [0, 1, 2]), ([0, 0], [0, 1, 1]), ([0], [0, 1])]
# Each has a model, its inputs' specs, good inputs and then bad ones.
REFUSALS = {
    "bag": (lambda: nn.EmbeddingBag(3, 2), [INTEGERS] * 2, ([2, 0], [0, 2]), *BAD_BAGS),
    "matrix": (lambda: nn.EmbeddingBag(3, 2, "max"), [InputSpec([None, 2], "int32")], ([[2, 0]],), ([[-1, 0]],)),
    "collection": (collection, [INTEGERS] * 2, ([2, 4], [0, 1, 2]), *BAD_FEATURES),
    "quantized": (
        lambda: nn.QuantizedEmbeddingBagCollection.from_float(collection()),
        [INTEGERS] * 2,
        ([2, 3], [0, 1, 2]),
        *BAD_FEATURES,
    ),
    "lengths": (
        lambda: nn.RowConv(2, 1),
        [InputSpec([None, None, 2]), INTEGERS],
        (ONE, [3, 0]),
        (ONE, [4, 0]),
        (ONE, [1, -1]),
    ),
    "packed": (
        lambda: nn.RowConv(2, 1),
        [InputSpec([None, 2]), INTEGERS],
        (ONE[0], [1, 2]),
        (ONE[0], [1, 1]),
        (ONE[0], [4, -1]),
    ),
    "push": (
        lambda: Model(lambda layer, x, lengths: layer.push(x, None, lengths), nn.RowConv(2, 1)),
        [InputSpec([None, None, 2]), INTEGERS],
        (ONE, [3, 0]),
        (ONE, [4, 0]),
        (ONE, [-1, 0]),
    ),
    "sites": (
        lambda: Model(lambda i: on_sites(i).to_dense()),
        [SITES],
        (SITE,),
        ([[1], [4], [3]],),
        ([[-1], [0], [0]],),
    ),
    "devoxelize": (
        lambda: Model(lambda i, rows: sparse.devoxelize(on_sites(i), rows)),
        [SITES, INTEGERS],
        (SITE, [0, -1]),
        (SITE, [1]),
        (SITE, [-2]),
    ),
    "pool_points": (
        lambda: Model(lambda i, rows: sparse.pool_points(rows[:, None].astype("float32"), rows, on_sites(i)).values()),
        [SITES, INTEGERS],
        (SITE, [0, -1]),
        (SITE, [1]),
        (SITE, [-2]),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", REFUSALS)
def test_bad_input_fails_the_run_and_the_next_one_works(name, tmp_path):
    build, specs, *cases = REFUSALS[name]
    model = build()
    model.eval()
    good, *bad = ([np.array(a, spec.dtype.name.lower()) for a, spec in zip(case, specs)] for case in cases)
    for run in runtimes(model, specs, tmp_path):
        for inputs in bad:
            with pytest.raises((ValueError, IndexError)):
                eagerly(model, inputs)
            with pytest.raises(Exception, match=r"(?i)index|indices|out of|expected|range"):
                run(inputs)
            close(run(good)[0], eagerly(model, good)[0])


@pytest.mark.slow
def test_points_on_the_edges_of_cells_get_the_kernels_voxels(tmp_path, rng):
    def voxels(points):
        x, rows = sparse.voxelize(points, *KITTI)
        return x.indices(), rows, sparse.hard_voxelize(points, *KITTI, 3, 9000)[1], x.values()

    # As in a real scan, whose coordinates have few digits.
    points = rng.uniform([0, -40, -3, 0], [70.4, 40, 1, 1], (20000, 4)).round(2).astype("float32")
    *exact, values = eagerly(Model(voxels), [points])
    for run in runtimes(Model(voxels), [InputSpec([None, 4])], tmp_path):
        outs = run([points])
        assert all(np.array_equal(*pair) for pair in zip(outs, exact))
        close(outs[-1], values, 1e-7)


@pytest.mark.slow
def test_ids_and_offsets_above_what_float32_counts(tmp_path):
    rows = 2**24 + 4
    model = nn.EmbeddingBag(rows, 1, "sum", padding_idx=rows - 3)
    model.weight.set_value((np.arange(rows) % 7).astype("float32")[:, None])
    ids = np.arange(rows - 4, rows)
    for run in runtimes(model, [INTEGERS] * 2, tmp_path):
        assert run([ids, np.arange(4)])[0].ravel().tolist() == (ids % 7 * (ids != rows - 3)).tolist()


@pytest.mark.slow
def test_onnx_runtimes_threads_lose_no_part_of_a_sum(tmp_path, rng):
    def sums(table, ids, offsets, features):
        like = sparse.sparse_coo_tensor(paddle.zeros([3, 1], "int64"), features[:1], [1, 1, 1, 64])
        return table(ids, offsets), sparse.pool_points(features, ids * 0, like, "sum").values()

    table = nn.EmbeddingBag(2, 64, "sum", weight_attr=paddle.nn.initializer.Constant(1))
    offsets = np.array([*range(500), 9000])
    inputs = [rng.integers(0, 2, 20000), offsets, np.ones((20000, 64), "float32")]
    run = runtimes(Model(sums, table), [INTEGERS, INTEGERS, InputSpec([None, 64])], tmp_path)[1]
    for _ in range(20):
        bags, pooled = run(inputs)
        assert (bags == np.diff(offsets, append=20000)[:, None]).all() and (pooled == 20000).all()


@pytest.mark.slow
def test_a_push_with_one_tap_exports(tmp_path, rng):
    model = Model(lambda layer, chunk, history: layer.push(chunk, history), nn.RowConv(3, 0))
    inputs = [rng.standard_normal((2, frames, 3), np.float32) for frames in (4, 0)]
    specs = [InputSpec([None, None, 3]), InputSpec([None, 0, 3])]
    paddle.jit.save(model, str(tmp_path / "kernels"), specs)
    for run in (*runtimes(model, specs, tmp_path), predictor(tmp_path / "kernels")):
        for ours, theirs in zip(run(inputs), eagerly(model, inputs)):
            close(ours, theirs)


def count_ops(model, specs, folder):
    loaded = paddle.jit.load(str(export(model, specs, folder)))
    return len(loaded.program().global_block().ops)


def test_a_graph_does_not_grow_with_the_taps(tmp_path):
    def build(taps):
        layers = sparse.nn.SubmConv2D(3, 2, taps), sparse.nn.Conv2D(2, 2, taps, 2, taps // 2), nn.RowConv(2, taps)
        return Model(lambda a, b, c, indices: c(b(a(on_sites(indices))).values()), *layers)

    assert count_ops(build(3), [SITES], tmp_path) == count_ops(build(7), [SITES], tmp_path)


@pytest.mark.parametrize("bits", [None, 8, 4])
def test_a_table_costs_tens_of_ops(tmp_path, bits):
    def count(tables):
        model = nn.EmbeddingBagCollection([(9, 2 + table) for table in range(tables)], "mean")
        model = nn.QuantizedEmbeddingBagCollection.from_float(model, bits) if bits else model
        return count_ops(model, [INTEGERS] * 2, tmp_path)

    assert (count(6) - count(2)) / 4 < 100


def test_float64_keeps_its_digits_in_the_rewritten_ops(tmp_path, rng):
    model = Model(lambda x, y: F.js_div_with_logits(x, y, 0.3, 0.7, "none"))
    loaded = paddle.jit.load(str(export(model, [InputSpec([None, 5], "float64")] * 2, tmp_path)))
    inputs = [rng.standard_normal((3, 5)) for _ in range(2)]
    close(eagerly(loaded, inputs)[0], eagerly(model, inputs)[0], 1e-13)
