"""Run by test_distributed.py on several gloo ranks. Each check compares with one process on the joined batch."""

import copy
import sys

import numpy as np
import paddle
import paddle.distributed as dist
import programs
import pytest
from helpers import array, close, cloud, coo, tensor
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients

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


CHECKS = [
    a_plain_parameter_in_a_model_that_is_older_than_the_wrappers,
    data_parallel,
    no_sync,
    tables_used_differently,
    random_programs,
    sync_batch_norm,
]


def run(checks):
    dist.init_parallel_env()
    for check in checks:
        paddle.seed(dist.get_rank())
        check()
        sys.stdout.write(f"{check.__name__} passed\n")
    sys.stdout.flush()
    dist.barrier()


if __name__ == "__main__":
    dist.spawn(run, (CHECKS,), nprocs=int(sys.argv[1]), backend="gloo")
