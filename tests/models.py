"""Small models that between them hold every exportable op. `python tests/models.py DIRECTORY` stores them."""

import json
import sys
from pathlib import Path

import numpy as np
import paddle
from paddle.static import InputSpec

from paddle_ext import nn, sparse
from paddle_ext._ops import kernels


class UNet(paddle.nn.Layer):
    specs = (InputSpec([None, 4], "float32"),)

    def __init__(self):
        super().__init__()
        self.stem = paddle.nn.Sequential(sparse.nn.SubmConv3D(4, 3, 3), sparse.nn.BatchNorm(3), sparse.nn.ReLU())
        self.down, self.pool = sparse.nn.Conv3D(3, 3, 2, 2, groups=3, bias_attr=False), sparse.nn.MaxPool3D(2)
        self.up, self.spread = sparse.nn.Conv3DTranspose(3, 2, 2, 2), sparse.nn.Conv3DTranspose(3, 1, 2, 2)
        self.average, self.largest = sparse.nn.GlobalAvgPool3D(), sparse.nn.GlobalMaxPool3D()

    def forward(self, points):
        x, rows = sparse.voxelize(points, 0.5, [-2, -2, -2, 2, 2, 2])
        fine = self.stem(x)
        coarse = sparse.add(self.down(fine), self.pool(fine))
        out = sparse.concat([fine, self.up(coarse, like=fine)])
        out = sparse.with_values(out, out.values().tanh())
        return sparse.devoxelize(out, rows), self.average(out), self.largest(out), self.spread(coarse).to_dense()

    @staticmethod
    def inputs(rng, size):
        return [rng.standard_normal((10 * size, 4), np.float32)]


class Pillars(paddle.nn.Layer):
    specs = (InputSpec([None, 4], "float32"),)

    def __init__(self):
        super().__init__()
        S = sparse.nn
        self.stem = S.Sequential(paddle.nn.Tanh(), S.SubmConv2D(4, 3, 3), S.BatchNorm(3), S.ReLU())
        self.down = S.Sequential(S.Conv2D(3, 3, 2, 2, bias_attr=False), S.BatchNorm(3))
        self.average, self.largest, self.up = S.AvgPool2D(2), S.MaxPool2D(2), S.Conv2DTranspose(3, 2, 2, 2)

    def forward(self, points):
        voxels, cells, counts = sparse.hard_voxelize(points, [0.5, 0.5, 4], [-2, -2, -2, 2, 2, 2], 3, 40)
        x = sparse.sparse_coo_tensor(cells.transpose([1, 0]), voxels.sum(1), [1, 8, 8, 4], stop_gradient=False)
        fine = self.stem(x)
        kept = sparse.prune(fine, counts < 2)
        coarse = sparse.multiply(sparse.subtract(self.down(fine), self.average(kept)), self.largest(kept))
        return sparse.to_dense(self.up(coarse, like=fine), channels_first=True), voxels

    inputs = staticmethod(UNet.inputs)


class PointVoxel(paddle.nn.Layer):
    specs = UNet.specs

    def __init__(self):
        super().__init__()
        self.down, self.gate = sparse.nn.Conv3D(4, 4, 2, 2), sparse.nn.GlobalAvgPool3D()

    def forward(self, points):
        coarse = self.down(sparse.voxelize(points, 0.5, [-2, -2, -2, 2, 2, 2])[0])
        # The predictor's float32 product fails on an empty tensor.
        places = points.astype("float64") @ paddle.to_tensor(np.eye(4)[::-1] * [0, 1, 1, 1])
        places = places + paddle.to_tensor(np.array([0.0, 2, 2, 2]))
        at_points = sparse.interpolate(coarse * self.gate(coarse).reshape([1, 1, 1, 1, 4]), places)
        rows = sparse.find_rows(coarse, places.floor().astype("int64"))
        return at_points, rows, (coarse + sparse.pool_points(at_points, rows, coarse)).to_dense()

    inputs = staticmethod(UNet.inputs)


class Stream(paddle.nn.Layer):
    specs = (InputSpec([None, None, 5], "float32"), InputSpec([None, None, 5], "float32"))

    def __init__(self):
        super().__init__()
        self.lookahead = nn.RowConv(5, 3, "silu")

    def forward(self, chunk, state):
        out, state = self.lookahead.step(chunk, state)
        return out, state, self.lookahead.flush(state)

    @staticmethod
    def inputs(rng, size):
        """Size 1 is a stream's first chunk, of one frame."""
        return [rng.standard_normal((2, frames, 5), np.float32) for frames in (size, min(3, max(0, size - 1)))]


class Recommender(paddle.nn.Layer):
    specs = (InputSpec([None], "int64"), InputSpec([None], "int64"), InputSpec([None], "float32"))

    def __init__(self):
        super().__init__()
        self.tables = nn.EmbeddingBagCollection([(9, 2), (11, 3)], "mean", optimizer="rowwise_adagrad")
        self.bag = nn.EmbeddingBag(9, 5, "max", sparse=True, padding_idx=1, include_last_offset=True)
        trained = nn.EmbeddingBag(9, 5, include_last_offset=True)
        self.eight, self.four = (nn.QuantizedEmbeddingBag.from_float(trained, bits) for bits in (8, 4))

    def forward(self, ids, offsets, weights):
        student, teacher = self.four(ids, offsets, weights), self.eight(ids, offsets)
        loss = nn.functional.kl_div_with_logits(student, teacher, 0.1, "none", offsets[1:] > 2)
        return self.tables(ids, offsets, weights), self.bag(ids, offsets), student, loss

    @staticmethod
    def inputs(rng, size):
        offsets = np.concatenate([[0], rng.integers(0, 5, 2 * size).cumsum()]).astype(np.int64)
        return [rng.integers(0, 9, offsets[-1]), offsets, rng.uniform(0.5, 1, offsets[-1]).astype(np.float32)]


class Server(paddle.nn.Layer):
    specs = (InputSpec([None, None, 5], "float32"), InputSpec([None, 4, 5], "float32"), InputSpec([None], "int64"))

    def __init__(self):
        super().__init__()
        self.filter = nn.RowConv(5, 3, "relu", bias_attr=paddle.nn.initializer.Uniform(), past_context_size=1)

    def forward(self, chunk, history, lengths):
        return (
            *self.filter.push(chunk, history),
            *self.filter.push(chunk, history, lengths),
            self.filter(chunk, lengths),
        )

    @staticmethod
    def inputs(rng, size):
        return [*(rng.standard_normal((3, t, 5), np.float32) for t in (size, 4)), rng.integers(0, size + 1, 3)]


class Ranker(paddle.nn.Layer):
    specs = Recommender.specs[:2]

    def __init__(self):
        super().__init__()
        options = {"mode": ["sum", "max", "sqrtn"], "padding_idx": [None, 2], "features": [0, 1, 0]}
        self.tables = nn.EmbeddingBagCollection([(9, 3), (11, 5)], optimizer="adam", **options)
        self.served = nn.QuantizedEmbeddingBagCollection.from_float(self.tables, 4)

    def forward(self, ids, offsets):
        exact, served = self.tables(ids, offsets), self.served(ids, offsets)
        return exact, served, nn.functional.js_div_with_logits(exact, served.tanh(), 0.3, 0.1, "none")

    @staticmethod
    def inputs(rng, size):
        offsets = np.concatenate([[0], rng.integers(0, 5, 3 * size).cumsum()]).astype(np.int64)
        return [rng.integers(0, 9, offsets[-1]), offsets]


class Student(paddle.nn.Layer):
    specs = (InputSpec([None, 7]), InputSpec([None, 3], "int64"), InputSpec([None, 3]))

    def __init__(self):
        super().__init__()
        self.bias = self.create_parameter([7])

    def forward(self, logits, ids, log_probs):
        loss, biased = nn.functional.kl_div_with_top_k, logits + self.bias
        return (
            loss(biased, ids, log_probs, 2.0, "none"),
            loss(logits, ids, log_probs, mask=ids[:, 0] > 1),
            nn.functional.kl_div(biased, logits, "sum", log_target=True),
        )

    @staticmethod
    def inputs(rng, size):
        ids = np.argsort(rng.random((size, 8)))[:, :3] - 1
        return [rng.standard_normal((size, 7), np.float32), ids, -2 - rng.random((size, 3), np.float32)]


BUILDS = (UNet, Pillars, Stream, Recommender, Server, Ranker, PointVoxel, Student)
MODELS = {build.__name__.lower(): build for build in BUILDS}
SIZES = (4, 1, 0, 9)


def run(model, inputs):
    return [out.numpy() for out in model(*map(paddle.to_tensor, inputs))]


def store(directory):
    """The ops' schemas, and for each model a checkpoint after a step, an export, and inputs with their outputs."""
    Path(directory, "schemas.json").write_text(json.dumps(kernels.library.schemas, indent=1, sort_keys=True))
    rng = np.random.default_rng(0)
    for name, build in MODELS.items():
        model, prefix = build(), str(Path(directory) / name)
        model(*map(paddle.to_tensor, build.inputs(rng, 5)))[0].sum().backward()
        model.eval()
        record = {}
        for size in SIZES:
            inputs = build.inputs(rng, size)
            record |= {f"{size}.in.{i}": a for i, a in enumerate(inputs)}
            record |= {f"{size}.out.{i}": a for i, a in enumerate(run(model, inputs))}
        paddle.save(model.state_dict(), f"{prefix}.pdparams")
        paddle.jit.save(model, prefix, list(build.specs))
        np.savez_compressed(f"{prefix}.npz", **record)


def predictor(prefix, onednn=True):
    config = paddle.inference.Config(f"{prefix}.json", f"{prefix}.pdiparams")
    config.disable_glog_info()
    if not onednn:
        config.disable_onednn()
    engine = paddle.inference.create_predictor(config)

    def predict(inputs):
        for name, value in zip(engine.get_input_names(), inputs):
            engine.get_input_handle(name).copy_from_cpu(value)
        engine.run()
        return [engine.get_output_handle(name).copy_to_cpu() for name in engine.get_output_names()]

    return predict


def verify(directory):
    """Returns how many outputs the checkpoint, `jit.load` and the predictor reproduced."""
    checked = 0
    for name in sorted(path.stem for path in Path(directory).glob("*.npz")):
        prefix, restored = str(Path(directory) / name), MODELS[name]()
        assert restored.set_state_dict(paddle.load(f"{prefix}.pdparams")) == ([], [])
        restored.eval()
        record, loaded, predict = np.load(f"{prefix}.npz"), paddle.jit.load(prefix), predictor(prefix)
        for size in SIZES:
            inputs, expected = (
                [record[key] for key in record if key.startswith(f"{size}.{side}.")] for side in ("in", "out")
            )
            for outputs in (run(restored, inputs), run(loaded, inputs), predict(inputs)):
                assert [a.shape for a in outputs] == [a.shape for a in expected], (name, size)
                for ours, theirs in zip(outputs, expected):
                    np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6, err_msg=f"{name}, size {size}")
                    checked += 1
    return checked


if __name__ == "__main__":
    store(sys.argv[1])
