"""Random training programs, which must give the same tables with sparse=True as without, on any number of ranks."""

import warnings
from functools import partial

import numpy as np
import paddle
from helpers import close, tensor
from paddle import optimizer as optim

from paddle_ext import nn

ROWS, DIM = 12, 3
DECAYING = [optim.SGD, optim.Momentum, optim.Adagrad, optim.RMSProp, optim.Adam, optim.AdamW, optim.Adamax]
OPTIMIZERS = [
    *DECAYING,
    *(partial(make, weight_decay=0.05) for make in DECAYING),
    *(optim.Adadelta, optim.Lamb, optim.NAdam, optim.RAdam, optim.ASGD),
    partial(optim.Momentum, use_nesterov=True, use_multi_tensor=True),
    partial(optim.RMSProp, centered=True, momentum=0.5),
    lambda rate, **options: paddle.incubate.LookAhead(optim.SGD(rate, **options), k=2),
]
CLIPS = [None, None, paddle.nn.ClipGradByNorm(0.5), paddle.nn.ClipGradByGlobalNorm(0.5), paddle.nn.ClipGradByValue(0.2)]


def draw_terms(rng):
    """Each table is looked up at least once: one that has no gradient is skipped, and a dense one has zeros."""
    tables = rng.permutation([0, 1, *rng.integers(0, 2, rng.integers(3))])
    terms = [(table, rng.choice(["sum", "mean", "max"]), rng.integers(0, ROWS, (2, 3))) for table in tables]
    # Within a pass, Paddle adds its own Embedding's rows to a transposed gradient wrongly, so the two never meet.
    others = rng.choice(["transposed", "stock"]), "plain"
    terms += [(rng.integers(2), use, None) for use in others if rng.random() < 0.25]
    return [terms[place] for place in rng.permutation(len(terms))]


class Model(paddle.nn.Layer):
    def __init__(self, seed, sparse):
        super().__init__()
        values = np.random.default_rng(seed).standard_normal((2, ROWS, DIM)).astype("float32")
        self.tables = paddle.nn.LayerList([nn.EmbeddingBag.from_pretrained(v, False, sparse=sparse) for v in values])
        self.head = self.create_parameter([DIM], default_initializer=paddle.nn.initializer.Constant(0.5))
        self.sparse = sparse

    def forward(self, terms):
        x = paddle.ones([2, DIM])
        for table, use, ids in terms:
            weight = self.tables[int(table)].weight
            if use == "transposed":
                x = x + (x @ weight.T)[:, :DIM].sin()
            elif use == "plain":
                x = x + weight[:2]
            elif use == "stock":
                on_rows = self.sparse and paddle.get_device() == "cpu"
                x = x + paddle.nn.functional.embedding(tensor([7, 2]), weight, sparse=on_rows)
            else:
                x = (x + nn.functional.embedding_bag(tensor(ids), weight, mode=str(use), sparse=self.sparse)).sin()
        return (x * self.head).square().sum()


def train(seed, model, loss_of, ranks):
    rng = np.random.default_rng(seed)
    make, clip = OPTIMIZERS[seed % len(OPTIMIZERS)], CLIPS[rng.integers(len(CLIPS))]
    if getattr(make, "func", make) is optim.RMSProp and paddle.get_device() != "cpu":
        make = optim.Momentum  # Paddle's RMSProp fails on a plug-in device.
    groups = [{"params": [weight]} for weight in model.parameters()]
    grouped = rng.random() < 0.25 and make in DECAYING
    optimizer = make(0.05, parameters=groups if grouped else model.parameters(), grad_clip=clip)
    for _ in range(3):
        for _ in range(rng.integers(1, 4)):
            loss = loss_of([draw_terms(rng) for _ in range(ranks)])
            loss.backward()
        if rng.random() < 0.2:
            paddle.nn.utils.clip_grad_norm_(model.parameters(), 2.0)
        if rng.random() < 0.25 and not grouped and not isinstance(optimizer, paddle.incubate.LookAhead):
            optimizer.minimize(loss)
        else:
            optimizer.step()
        optimizer.clear_grad(bool(rng.integers(2)))


def check(seed, rank=0, ranks=1):
    ours, dense = Model(seed, sparse=True), Model(seed, sparse=False)
    called = paddle.DataParallel(ours) if ranks > 1 else ours
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "paddle_ext")
        train(seed, ours, lambda by_rank: called(by_rank[rank]), ranks)
    train(seed, dense, lambda by_rank: sum(map(dense, by_rank)) / ranks, ranks)
    for actual, expected in zip(ours.parameters(), dense.parameters()):
        close(actual, expected, 2e-4)
