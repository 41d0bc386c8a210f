"""Run by test_distributed.py on several gloo ranks. Each plan is compared with one process on the joined batch."""

import itertools
import sys
import warnings
from functools import partial
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import programs
import pytest
from helpers import array, bits, close, recording, scaler_on_any_device, tensor
from paddle import optimizer as optim
from paddle.nn.utils import clip_grad_norm_
from several_ranks import SHAPES, bags, run

import paddle_ext
from paddle_ext import nn
from paddle_ext._parallel import exchange
from paddle_ext._tables.sharding import split_rows

SHARED = {"features": [2, 1, 0, 1, 2], "mode": ["sum", "mean", "sqrtn", "sum", "mean"], "padding_idx": [1, 2, None, 0]}


def plans(shapes):
    mixed = [["table", "rows"][table % 2] for table in range(len(shapes))]
    return [True, "rows", *([mixed] if len(shapes) > 1 else [])]


def share(state, shard):
    """What this rank holds of an unsharded model's state."""

    def is_split(key):
        kind, _, table = key.removeprefix("tables.").partition(".")
        is_by_row = table.isdigit() and kind != "steps"
        return is_by_row and (shard[int(table)] if isinstance(shard, list) else shard) == "rows"

    own = slice(dist.get_rank(), None, dist.get_world_size())
    return {key: tensor(value.numpy()[own]) if is_split(key) else value for key, value in state.items()}


def copy_state(model, single, shard):
    own = model.state_dict()
    assert model.set_state_dict({k: v for k, v in share(single.state_dict(), shard).items() if k in own}) == ([], [])


def compare(model, single, shard, tolerance=2e-5):
    expected = share(single.state_dict(), shard)
    for key, value in model.state_dict().items():
        close(value, expected[key], tolerance)


def join(batches, tables):
    """The joined batch, and the rank that each id came from."""
    ids, lengths, weights, ranks = [], [], [], []
    for table in range(tables):
        for rank, (own_ids, offsets, own_weights) in enumerate(batches):
            size = (len(offsets) - 1) // tables
            own = offsets[table * size : (table + 1) * size + 1]
            ids += own_ids[own[0] : own[-1]].tolist()
            weights += own_weights[own[0] : own[-1]].tolist()
            lengths += np.diff(own).tolist()
            ranks += [rank] * (own[-1] - own[0])
    weights = tensor(np.array(weights, own_weights.dtype), grad=True)
    return (tensor(ids), tensor(np.cumsum([0, *lengths])), weights), np.array(ranks)


def one_layer(shapes, options, shard, weighted=True, dtype="float32"):
    """The state is copied before each step, so that every output can have one process's bits."""
    rank, ranks, features = dist.get_rank(), dist.get_world_size(), len(options.get("features", shapes))
    tolerance = {"bfloat16": 4e-2, "float16": 4e-3}.get(dtype, 2e-5)
    paddle.seed(0)
    single, layer = (nn.EmbeddingBagCollection(shapes, **options, shard=s).to(dtype=dtype) for s in (False, shard))
    held = exchange.all_gather(tensor([0 if weight is None else len(weight) for weight in layer.weights], "int64"))
    assert held.sum(0).tolist() == [rows for rows, _ in shapes]
    parallel = paddle.DataParallel(layer) if dtype == "float32" else layer
    for seed in range(3):
        copy_state(layer, single, shard)
        batches = bags(seed, features, empty=seed == 1)
        batches = [(ids % shapes[0][0], ends, w.astype(dtype) if dtype == "float64" else w) for ids, ends, w in batches]
        own = [tensor(a, grad=a.dtype.kind == "f") for a in batches[rank]]
        joined, places = join(batches, features)
        out, expected = parallel(*own[: 2 + weighted]), single(*joined[: 2 + weighted])
        own_rows = expected[sum(range(3, 3 + rank)) :][: 3 + rank]
        close(out, own_rows, tolerance)
        assert bits(out) == bits(own_rows) or paddle_ext.info()["backend"] != "native"
        out.astype("float32").square().sum().backward()
        (expected.astype("float32").square().sum() / ranks).backward()
        if weighted:
            close(own[2].grad, array(joined[2].grad)[places == rank] * ranks, tolerance)
        compare(layer, single, shard, tolerance)
        if "optimizer" not in options:
            wholes = {f"weights.{t}": tensor(array(w.grad)) for t, w in enumerate(single.weights) if w.grad is not None}
            for key, gradient in share(wholes, shard).items():
                if key in layer.state_dict():
                    close(layer.state_dict()[key].grad, gradient, tolerance)
    ids, offsets = batches[rank][:2]
    out = layer(*map(tensor, (ids, offsets) if rank == 0 else (ids[:0], [0])))
    (0 * out.astype("float32")).sum().backward()
    assert out.shape[0] == (3 if rank == 0 else 0)
    copy_state(layer, single, shard)
    with pytest.raises(IndexError if rank == 1 else ValueError, match=r"the id 99|rank 1"):
        layer(tensor(ids * 0 + 99 * (rank == 1)), tensor(offsets))
    compare(layer, single, shard, 0)


def every_plan():
    for shapes, options, more in (
        (SHAPES, {"optimizer": "rowwise_adagrad", "mode": "mean"}, {}),
        (SHAPES, {"optimizer": "adam", "weight_decay": 0.1, **SHARED}, {}),
        (SHAPES, {"optimizer": "adam", "weight_decay": 0.1, "mode": "max", "padding_idx": 3}, {"weighted": False}),
        (SHAPES, SHARED, {}),
        (SHAPES, SHARED, {"dtype": "float64"}),
        (SHAPES, {**SHARED, "optimizer": "sgd"}, {"dtype": "bfloat16"}),
        (SHAPES, {"mode": ["max", "sum", "mean", "sqrtn"]}, {"weighted": False, "dtype": "float16"}),
        (SHAPES[:2], {"optimizer": "sgd", "features": [0, 0]}, {}),
        (SHAPES[:1], {"optimizer": "adagrad"}, {}),
        ([(1, 3), (2, 2)], {"optimizer": "adam"}, {}),  # Some ranks hold no row.
        ([(1, 3), (2, 2)], {}, {}),
    ):
        for shard in plans(shapes):
            one_layer(shapes, options, shard, **more)


def through_alltoall():
    """gloo has none, so this one is made of all_gather. It refuses empty pieces, as some back ends do."""

    def alltoall_single(received, sent, in_sizes, out_sizes):
        assert min(in_sizes) > 0 and sum(in_sizes) == len(sent) and sum(out_sizes) == len(received)
        everything = []
        dist.all_gather_object(everything, np.split(sent.numpy(), np.cumsum(in_sizes)[:-1]))
        own = [pieces[dist.get_rank()] for pieces in everything]
        assert list(map(len, own)) == out_sizes
        received.set_value(np.concatenate(own))

    with (
        mock.patch.object(exchange, "dist", wraps=dist) as used,
        mock.patch.object(used, "get_backend", lambda: "NCCL"),
        mock.patch.object(used, "alltoall_single", alltoall_single),
    ):
        one_layer(SHAPES, {"optimizer": "adam", **SHARED}, plans(SHAPES)[2])
        assert not used.scatter.called


def requests_are_distinct_and_shared():
    layer = nn.EmbeddingBagCollection([(40, 2)] * 5, shard="rows", optimizer="sgd", features=[0, 1, 2, 3, 4, 0])
    with recording(split_rows, "exchange") as calls:
        layer(tensor(np.tile([3, 4, 3, 8], (50, 6, 1)))).sum().backward()
    ranks = dist.get_world_size()
    answers = ranks * 10 * sum(row % ranks == dist.get_rank() for row in (3, 4, 8))
    assert [sum(map(len, outgoing)) for (outgoing, _), _ in calls] == [15, answers, 15, 30]


class Headed(paddle.nn.Layer):
    def __init__(self, shapes, shard, fused=None):
        super().__init__()
        self.tables = nn.EmbeddingBagCollection(shapes, shard=shard, optimizer=fused, learning_rate=0.5)
        self.head = paddle.nn.Linear(sum(dim for _, dim in shapes), 2)

    def forward(self, ids, offsets, weights):
        return self.head(self.tables(ids, offsets, weights))


def squares(model, batch):
    return model(*map(tensor, batch)).square().sum()


def headed_pair(shapes, shard, fused, single_fused=None):
    paddle.seed(0)
    single, model = Headed(shapes, False, single_fused), Headed(shapes, shard, fused)
    copy_state(model, single, shard)
    return model, paddle.DataParallel(model), single


def steps_of(shapes):
    """In the second step, rank 1 has no ids. In the third, all ids are 0, so only one rank's rows are touched."""
    for seed in range(4):
        batches = bags(seed, len(shapes), empty=seed == 1)
        yield [(ids % shapes[0][0] * (seed != 2), *rest) for ids, *rest in batches]


def train(shapes, shard, make, fused=None, by_function=False):
    model, parallel, single = headed_pair(shapes, shard, fused)
    optimizers = [make(parameters=each.parameters()) for each in (model, single)]
    for batches in steps_of(shapes):
        squares(parallel, batches[dist.get_rank()]).backward()
        (sum(squares(single, batch) for batch in batches) / len(batches)).backward()
        if by_function:
            close(*(clip_grad_norm_(each.parameters(), 0.3) for each in (model, single)))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.clear_grad()
    compare(model, single, shard, 1e-4)
    assert not np.ptp(array(exchange.all_gather(model.head.weight.detach())), axis=0).any()


def paddles_optimizers():
    warnings.filterwarnings("ignore", "paddle_ext")
    for number, make in enumerate([*programs.OPTIMIZERS, partial(optim.Adam, lazy_mode=True)]):
        for shapes in (SHAPES, [(1, 3), (2, 2)]) if make is not programs.ByHand else ():
            train(shapes, plans(shapes)[1 + number % 2], partial(make, 0.05))


def clipping():
    clips = [None, paddle.nn.ClipGradByGlobalNorm(0.3), paddle.nn.ClipGradByNorm(0.1), paddle.nn.ClipGradByValue(0.1)]
    for shapes, clip, fused in itertools.product((SHAPES, [(1, 3)]), clips, (None, "sgd")):
        for shard in plans(shapes):
            train(shapes, shard, partial(optim.SGD, 0.5, grad_clip=clip), fused, by_function=clip is None)


def scaling():
    """One rank's overflow skips the step on all, whoever holds the tables."""
    for shapes, (fused, held) in itertools.product((SHAPES, [(1, 3)]), [("sgd", False), ("sgd", True), (None, True)]):
        for shard in plans(shapes):
            (model, parallel, single), scaler = headed_pair(shapes, shard, fused), scaler_on_any_device(32.0)
            ours = optim.SGD(0.5, (model if held else model.head).parameters())
            theirs = optim.SGD(0.5, single.parameters())
            for batches, overflows in zip(steps_of(shapes), [False, False, True, False]):
                out = model.tables(*map(tensor, batches[dist.get_rank()]))
                extra = out.sum() * (np.inf if overflows and dist.get_rank() == 1 else 0)
                scaler.scale(squares(parallel, batches[dist.get_rank()]) / 50 + extra).backward()
                scaler.step(ours)
                ours.clear_grad()
                if not overflows:
                    (sum(squares(single, batch) for batch in batches) / len(batches) / 50).backward()
                    theirs.step()
                    theirs.clear_grad()
            compare(model, single, shard)


def seeds_and_order():
    ranks = dist.get_world_size()
    for shard in (True, "rows"):
        paddle.seed(0)
        layers = [nn.EmbeddingBagCollection([(12, 2)] * ranks, shard=shard) for _ in range(2)]
        own = paddle.concat([weight.detach() for weight in layers[0].parameters()])
        assert len(np.unique(array(exchange.all_gather(own)))) == 24 * ranks
        assert not np.ptp(array(exchange.all_gather(paddle.rand([3]))), axis=0).any()
        with pytest.raises(ValueError, match="in one order"):
            layers[dist.get_rank() % 2](*map(tensor, bags(0, ranks)[dist.get_rank()]))


def initializers_see_the_whole_table():
    values, rank, ranks = np.arange(14.0, dtype="float32").reshape(7, 2), dist.get_rank(), dist.get_world_size()
    given = [paddle.nn.initializer.Assign(values), None]
    layer = nn.EmbeddingBagCollection([(7, 2), (6000, 2)], shard="rows", weight_attr=given, padding_idx=[5, None])
    values[5] = 0
    close(layer.weights[0], values[rank::ranks])
    close(layer.weights[1].abs().max() / np.sqrt(6 / 6002), 1, 5e-3)


CHECKS = [
    every_plan,
    through_alltoall,
    requests_are_distinct_and_shared,
    paddles_optimizers,
    clipping,
    scaling,
    seeds_and_order,
    initializers_see_the_whole_table,
]

if __name__ == "__main__":
    chosen = [check for check in CHECKS if check.__name__ in sys.argv[2:]] or CHECKS
    dist.spawn(run, (chosen,), nprocs=int(sys.argv[1]), backend="gloo")
