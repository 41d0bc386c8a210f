"""Run by test_distributed.py on several gloo ranks. Each check compares with one process on the joined batch."""

import copy
import itertools
import sys

import numpy as np
import paddle
import paddle.distributed as dist
import programs
import pytest
from helpers import array, close, cloud, coo, scaler_on_any_device, tensor
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients
from paddle.nn.utils import clip_grad_norm_

from paddle_ext import nn, sparse
from paddle_ext._parallel import exchange

SHAPES = [(9, 3), (30, 5), (7, 2), (8, 4)]
GRID = (2, 5, 5, 5)


def bags(seed, tables=1, empty=False):
    """Each rank's ids, offsets and weights. Their batch sizes differ."""
    rng, batches = np.random.default_rng(seed), []
    for rank in range(dist.get_world_size()):
        lengths = rng.integers(0, 4, tables * (3 + rank)) * (not (empty and rank == 1))
        batches.append(
            (
                rng.integers(0, 7, lengths.sum()),
                np.concatenate([[0], lengths.cumsum()]),
                rng.random(lengths.sum(), np.float32) + 1,
            )
        )
    return batches


def compare(parallel, single):
    for name, value in parallel.state_dict().items():
        close(value, single.state_dict()[name], 2e-5)


def train(model, batches_by_step, loss):
    parallel = paddle.DataParallel(model)
    single = copy.deepcopy(model)
    optimizers = [paddle.optimizer.SGD(0.1, parameters=each.parameters()) for each in (model, single)]
    for batches in batches_by_step:
        loss(parallel, batches[dist.get_rank()]).backward()
        (sum(loss(single, batch) for batch in batches) / len(batches)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.clear_grad(False)
    compare(model, single)


def squares(model, batch):
    return model(*map(tensor, batch)).square().sum()


class Mixed(paddle.nn.Layer):
    """A sparse table that a dense op also uses, a dense one, and a plain parameter used with sparse=True."""

    def __init__(self):
        super().__init__()
        self.tied = nn.EmbeddingBag(7, 4, sparse=True, include_last_offset=True)
        self.dense, self.lookahead = nn.EmbeddingBag(7, 4, "max", include_last_offset=True), nn.RowConv(4, 1)
        self.plain = self.create_parameter([7, 4])

    def forward(self, ids, offsets, weights):
        plain = nn.functional.embedding_bag(ids, self.plain, offsets, sparse=True, include_last_offset=True)
        return self.lookahead(self.tied(ids, offsets, weights) + self.dense(ids, offsets) + plain) @ self.tied.weight.T


def data_parallel():
    for build in (Mixed, lambda: nn.EmbeddingBag(7, 4, "sqrtn", sparse=True, include_last_offset=True)):
        train(build(), [bags(0), bags(1, empty=True), bags(2)], squares)
    train(nn.EmbeddingBagCollection(SHAPES), [bags(0, 4), bags(1, 4, empty=True)], squares)
    for layer in (nn.EmbeddingBag(3, 2, max_norm=1.0), nn.EmbeddingBagCollection(SHAPES, optimizer="sgd")):
        with pytest.raises(ValueError, match="drift"):
            paddle.DataParallel(layer)


def sync_batch_norm():
    rank, ranks = dist.get_rank(), dist.get_world_size()
    layers = [sparse.nn.SubmConv3D(2, 3, 3), sparse.nn.BatchNorm(3), sparse.nn.ReLU(), sparse.nn.Conv3D(3, 2, 2)]
    model = paddle.nn.Sequential(*layers, sparse.nn.BatchNorm(2, weight_attr=False, bias_attr=False))
    parallel = paddle.DataParallel(sparse.nn.SyncBatchNorm.convert_sync_batchnorm(model))
    single = copy.deepcopy(model)
    for place in (1, 4):
        single[place].__class__ = sparse.nn.BatchNorm
    for seed, counts in enumerate([(40, 9, 3), (25, 0, 0), (0, 0, 0)]):
        clouds = [cloud(np.random.default_rng([seed, r]), GRID, counts[r], 2) for r in range(ranks)]
        indices = np.hstack([sites + np.array([[2 * r], [0], [0], [0]]) for r, (sites, _) in enumerate(clouds)])
        joined = coo(indices, np.vstack([values for _, values in clouds]).astype("float32"), (2 * ranks, *GRID[1:]))
        parallel(coo(clouds[rank][0], clouds[rank][1].astype("float32"), GRID)).values().sin().sum().backward()
        (single(joined).values().sin().sum() / ranks).backward()
        for ours, theirs in zip(model.parameters(), single.parameters()):
            close(*((ours, theirs) if ours.stop_gradient else (ours.grad, theirs.grad)), 1e-4)


def sharding():
    rank = dist.get_rank()
    shared = {
        "features": [2, 1, 0, 1, 2],
        "mode": ["sum", "mean", "sqrtn", "sum", "mean"],
        "padding_idx": [1, 2, None, 0],
    }
    for shapes, options in (
        (SHAPES, {"optimizer": "rowwise_adagrad", "mode": "mean"}),
        (SHAPES, {"optimizer": "adam", "weight_decay": 0.1, **shared}),
        (SHAPES, shared),
        (SHAPES[:2], {"optimizer": "sgd", "features": [0, 0]}),
        (SHAPES[:1], {"optimizer": "adagrad"}),
    ):
        paddle.seed(0)
        single, layer = (nn.EmbeddingBagCollection(shapes, **options, shard=shard) for shard in (False, True))
        features = len(options.get("features", shapes))
        assert layer.set_state_dict(single.state_dict())[0] == []
        held = exchange.all_gather(tensor([weight is not None for weight in layer.weights], "int64"))
        assert held.sum(0).tolist() == [1] * len(shapes)
        parallel = paddle.DataParallel(layer)
        for seed in range(3):
            batches = bags(seed, features, empty=seed == 1)
            own = [tensor(a, grad=a.dtype.kind == "f") for a in batches[rank]]
            out = parallel(*own)
            out.square().sum().backward()
            joined, places = join(batches, features)
            expected = single(*joined)
            (expected.square().sum() / len(batches)).backward()
            first = sum(range(3, 3 + rank))
            close(out, expected[first : first + 3 + rank])
            close(own[2].grad, array(joined[2].grad)[places == rank] * len(batches))
            compare(layer, single)
            for ours, theirs in zip(layer.weights, single.weights):
                if ours is not None and theirs.grad is not None:
                    close(ours.grad, theirs.grad)
        none = tensor(np.zeros(0, "int64")), tensor([0])
        out = layer(*(map(tensor, bags(0, features)[0][:2]) if rank == 0 else none))
        (0 * out).sum().backward()
        layer.set_state_dict(single.state_dict())
        assert out.shape[0] == (3 if rank == 0 else 0)
        ids, offsets, _ = bags(0, features)[rank]
        with pytest.raises(IndexError if rank == 1 else ValueError, match=r"the id 99|rank 1"):
            layer(tensor(ids * 0 + 99 * (rank == 1)), tensor(offsets))
        compare(layer, single)


class Either(paddle.nn.Layer):
    """Calls the tables that it is told to, in that order."""

    def __init__(self):
        super().__init__()
        self.tables = paddle.nn.LayerList([nn.EmbeddingBag(7, 2, "sum", sparse=True) for _ in range(2)])

    def forward(self, chosen, x):
        for table in chosen:
            x = (
                (x + self.tables[table](tensor([[table, 3, len(chosen) + 4]]))).sin()
                if table >= 0
                else x @ self.tables[0].weight[:2]
            )
        return x * 2


def tables_used_differently():
    ranks, model = dist.get_world_size(), Either()
    plans = [[(0, 1), (1, 0)], [(0,), (1,)], [(), (1, 1)], [(0,), (-1,)], [(0, 0), ()]]
    steps = [[plan[rank % 2] for rank in range(ranks)] for plan in plans]
    for each in (model, model, copy.deepcopy(model)):  # Wrapped again, and as a copy.
        with paddle.no_grad():
            each.tables[0].weight.scale_(1 + dist.get_rank())
        train(each, steps, lambda called, chosen: called(chosen, tensor([[1.0, 2.0]], grad=True)).sum())
        for table in each.tables:
            assert not np.ptp(array(exchange.all_gather(table.weight.detach())), axis=0).any()


def random_programs():
    for seed in range(len(programs.OPTIMIZERS)):
        programs.check(seed, dist.get_rank(), dist.get_world_size())


class Headed(paddle.nn.Layer):
    def __init__(self, shapes, shard, fused=None):
        super().__init__()
        self.tables = nn.EmbeddingBagCollection(shapes, shard=shard, optimizer=fused, learning_rate=0.5)
        self.head = paddle.nn.Linear(sum(dim for _, dim in shapes), 2)

    def forward(self, ids, offsets, weights):
        return self.head(self.tables(ids, offsets, weights))


def sharded_clipping():
    for shapes, by_function, fused in itertools.product((SHAPES, SHAPES[:1]), (False, True), (None, "sgd")):
        paddle.seed(0)
        single, model = Headed(shapes, False), Headed(shapes, True, fused)
        model.set_state_dict(single.state_dict())
        parallel = paddle.DataParallel(model)
        clip = None if by_function else paddle.nn.ClipGradByGlobalNorm(0.3)
        optimizers = [paddle.optimizer.SGD(0.5, each.parameters(), grad_clip=clip) for each in (model, single)]
        for seed in range(5):
            batches = bags(seed, len(shapes), empty=seed == 1)
            squares(parallel, batches[dist.get_rank()]).backward()
            (sum(squares(single, batch) for batch in batches) / len(batches)).backward()
            if by_function:
                close(*(clip_grad_norm_(each.parameters(), 0.3) for each in (model, single)))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.clear_grad()
        compare(model, single)
        assert not np.ptp(array(exchange.all_gather(model.head.weight.detach())), axis=0).any()


def sharded_scaling():
    """One rank's overflow skips the step on all, whoever holds the tables."""
    for shapes, held in itertools.product((SHAPES, SHAPES[:1]), (False, True)):
        paddle.seed(0)
        single, model = Headed(shapes, False), Headed(shapes, True, "sgd")
        model.set_state_dict(single.state_dict())
        parallel, scaler = paddle.DataParallel(model), scaler_on_any_device(32.0)
        ours = paddle.optimizer.SGD(0.5, (model if held else model.head).parameters())
        theirs = paddle.optimizer.SGD(0.5, single.parameters())
        for seed, overflows in enumerate([False, True, False]):
            batches = bags(seed, len(shapes))
            out = model.tables(*map(tensor, batches[dist.get_rank()]))
            extra = out.sum() * (np.inf if overflows and dist.get_rank() == 1 else 0)
            scaler.scale(squares(parallel, batches[dist.get_rank()]) / 50 + extra).backward()
            scaler.step(ours)
            ours.clear_grad()
            if not overflows:
                (sum(squares(single, batch) for batch in batches) / len(batches) / 50).backward()
                theirs.step()
                theirs.clear_grad()
        compare(model, single)


def no_sync():
    """Rank r makes r + 1 passes that are not exchanged. In the last round, rank 0 touches no row."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    layer = nn.EmbeddingBag(7, 1, "sum", sparse=True, padding_idx=6)
    parallel = paddle.DataParallel(layer)
    for by_fleet, first in ((False, 0), (True, 0), (True, 1)):
        with parallel.no_sync():
            for _ in range(rank + 1):
                parallel(tensor([[rank if rank >= first else 6]])).sum().backward()
        if by_fleet:
            fused_allreduce_gradients(layer.parameters(), None)
        else:
            parallel(tensor([[6]])).sum().backward()
            assert layer.weight.grad.rows() == list(range(ranks))
        close(array(layer.weight.grad)[:, 0], [(row + 1) / ranks * (first <= row < ranks) for row in range(7)])
        layer.clear_gradients()


def a_plain_parameter_in_a_model_that_is_older_than_the_wrappers():
    class Plain(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.table = self.create_parameter([3, 1])

        def forward(self, ids):
            return nn.functional.embedding_bag(ids, self.table, sparse=True)

    model, ranks = Plain(), dist.get_world_size()
    parallel = paddle.DataParallel(model)
    parallel(tensor([[dist.get_rank()]])).sum().backward()
    close(model.table.grad[:, 0], [(row < ranks) / ranks for row in range(3)])


def sharded_seeds_and_order():
    paddle.seed(0)
    ranks = dist.get_world_size()
    layers = [nn.EmbeddingBagCollection([(7, 2)] * ranks, shard=True) for _ in range(2)]
    (own,) = layers[0].parameters()
    assert len(np.unique(array(exchange.all_gather(own.detach())))) == 14 * ranks
    assert not np.ptp(array(exchange.all_gather(paddle.rand([3]))), axis=0).any()
    with pytest.raises(ValueError, match="in one order"):
        layers[dist.get_rank() % 2](*map(tensor, bags(0, ranks)[dist.get_rank()]))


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
    return (tensor(ids), tensor(np.cumsum([0, *lengths])), tensor(weights, grad=True)), np.array(ranks)


def main():
    dist.init_parallel_env()
    for check in (
        a_plain_parameter_in_a_model_that_is_older_than_the_wrappers,
        data_parallel,
        no_sync,
        tables_used_differently,
        random_programs,
        sync_batch_norm,
        sharding,
        sharded_clipping,
        sharded_scaling,
        sharded_seeds_and_order,
    ):
        paddle.seed(dist.get_rank())
        check()
        sys.stdout.write(f"{check.__name__} passed\n")
    sys.stdout.flush()
    dist.barrier()


if __name__ == "__main__":
    dist.spawn(main, nprocs=int(sys.argv[1]), backend="gloo")
