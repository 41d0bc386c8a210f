"""EmbeddingBag: lookups, training steps, narrow tables and many tables. Stock Paddle composes it from two ops."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from case import Framework, Step, case, noise

RATE = 0.01


class Bags(NamedTuple):
    rows: int = 1_000_000
    dim: int = 64
    length: int = 32
    skew: float = 0
    """0 draws ids uniformly. 1 is Zipf's law; at 4, nearly half of the ids are one row."""
    batch: int = 4096

    def draw(self, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Ids, and offsets with the last one."""
        rng = np.random.default_rng(seed)
        offsets = np.concatenate([[0], rng.integers(1, 2 * self.length, self.batch).cumsum()])
        spots = rng.random(offsets[-1])
        ranks = self.rows ** (spots**self.skew) - 1 if self.skew else spots * self.rows
        return ranks.astype(np.int64) * 2_654_435_761 % self.rows, offsets

    def __str__(self) -> str:
        return f"{self.rows:,} × {self.dim}, {self.batch:,} bags of {self.length}" + (
            f", skew {self.skew}" if self.skew else ""
        )


def _bag_of(offsets: np.ndarray) -> np.ndarray:
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def _stock_bag(paddle: Any, ids: Any, bag_of: Any, weight: Any, mode: str, sparse: bool) -> Any:
    rows = paddle.nn.functional.embedding(ids, weight, sparse=sparse)
    return getattr(paddle.geometric, f"segment_{mode}")(rows, bag_of)


def single(contender: str, bags: Bags, mode: str, task: str) -> Step:
    framework, (ids, offsets) = Framework(contender), bags.draw()
    F, table, sparse = framework.functional, noise(bags.rows, bags.dim), task == "sgd"
    weight, upstream = framework.tensor(table, grad=task != "lookup"), framework.tensor(table[: bags.batch])
    x, starts, bag_of = map(framework.tensor, (ids, offsets[:-1], _bag_of(offsets)))

    def look_up() -> Any:
        if contender == "paddle":
            return _stock_bag(framework.module, x, bag_of, weight, mode, sparse)
        return F.embedding_bag(x, weight, starts, mode=mode, sparse=sparse)

    if task == "lookup":
        return lambda: [look_up()]
    if task == "grad":
        return lambda: framework.gradients(framework.loss(look_up(), upstream), [weight])
    return _sgd_step(framework, weight, lambda: framework.loss(look_up(), upstream))


def padded(contender: str, bags: Bags) -> Step:
    """Bags as the rows of a matrix, filled up with a padding id. Stock Paddle is given them without it."""
    if contender == "paddle":
        return single(contender, bags, "mean", "lookup")
    framework, (ids, offsets) = Framework(contender), bags.draw()
    lengths = np.diff(offsets)
    matrix = np.full((bags.batch, lengths.max()), bags.rows)
    matrix[np.arange(lengths.max()) < lengths[:, None]] = ids
    x, weight = framework.tensor(matrix), framework.tensor(np.pad(noise(bags.rows, bags.dim), ((0, 1), (0, 0))))
    return lambda: [framework.functional.embedding_bag(x, weight, mode="mean", padding_idx=bags.rows)]


def slots(contender: str, count: int, bags: Bags) -> Step:
    """One table looked up once for each slot, as PaddleRec's models do."""
    framework = Framework(contender)
    weight = framework.tensor(noise(bags.rows, bags.dim), grad=True)
    inputs = [
        (framework.tensor(ids), framework.tensor(_bag_of(offsets) if contender == "paddle" else offsets[:-1]))
        for ids, offsets in map(bags.draw, range(count))
    ]

    def look_up(ids: Any, bounds: Any) -> Any:
        if contender == "paddle":
            return _stock_bag(framework.module, ids, bounds, weight, "sum", sparse=True)
        return framework.functional.embedding_bag(ids, weight, bounds, mode="sum", sparse=True)

    return _sgd_step(framework, weight, lambda: reduce(operator.add, (look_up(*pair) for pair in inputs)).sum())


def _sgd_step(framework: Framework, weight: Any, loss: Callable[[], Any]) -> Step:
    module = framework.module
    optimizer = module.optimizer.SGD(RATE, [weight]) if framework.is_paddle else module.optim.SGD([weight], RATE)

    def train() -> list[Any]:
        loss().backward()
        optimizer.step()
        optimizer.clear_grad(False) if framework.is_paddle else optimizer.zero_grad()
        return [weight]

    return train


def narrow(contender: str, bags: Bags, storage: str) -> Step:
    """Each step has new ids, so that its rows are not in the cache."""
    framework, table = Framework(contender), noise(bags.rows, bags.dim)
    batches = [[framework.tensor(array) for array in bags.draw(seed)] for seed in range(16)]
    if contender == "ours":
        from paddle_ext import nn

        weight = framework.tensor(table).astype("float32" if "bit" in storage else storage)
        layer: Any = nn.EmbeddingBag.from_pretrained(weight, mode="sum", include_last_offset=True)
        layer = nn.QuantizedEmbeddingBag.from_float(layer, int(storage[0])) if "bit" in storage else layer
    else:
        ops, name = framework.module.ops.quantized, {"8bit": "byte", "4bit": "4bit"}.get(storage)
        weight = (
            getattr(ops, f"embedding_bag_{name}_prepack")(framework.tensor(table)) if name else framework.tensor(table)
        )

        def layer(ids: Any, offsets: Any) -> Any:
            if name:
                return getattr(ops, f"embedding_bag_{name}_rowwise_offsets")(
                    weight, ids, offsets, include_last_offset=True
                )
            return framework.functional.embedding_bag(ids, weight, offsets, mode="sum", include_last_offset=True)

    def step() -> list[Any]:
        batches.append(batches.pop(0))
        return [layer(*batches[0])]

    return step


def many_tables(contender: str, tables: list[Bags]) -> Step:
    framework = Framework(contender)
    ids, offsets = map(framework.tensor, _features(tables))
    upstream = framework.tensor(noise(tables[0].batch, sum(bags.dim for bags in tables)))
    if contender == "ours":
        from paddle_ext import nn

        layer: Any = nn.EmbeddingBagCollection(
            [bags[:2] for bags in tables], optimizer="rowwise_adagrad", learning_rate=RATE
        )
        weights = layer.weights
    elif contender == "paddle":
        return _stock_tables(framework, tables, upstream)
    else:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

        specs = [(*bags[:2], fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU) for bags in tables]
        layer = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
            specs, optimizer=fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD, learning_rate=RATE
        )
        weights = layer.split_embedding_weights()
    for weight in weights:
        (weight.set_value if framework.is_paddle else weight.copy_)(framework.tensor(noise(*weight.shape)))

    def train() -> list[Any]:
        out = layer(ids, offsets)
        framework.loss(out, upstream).backward()
        return [out, weights[0]]

    return train


def _stock_tables(framework: Framework, tables: list[Bags], upstream: Any) -> Step:
    """Paddle has no row-wise Adagrad, so this is its element-wise one."""
    paddle, drawn = framework.module, (bags.draw(seed) for seed, bags in enumerate(tables))
    inputs = [(framework.tensor(ids), framework.tensor(_bag_of(offsets))) for ids, offsets in drawn]
    weights = [framework.tensor(noise(bags.rows, bags.dim), grad=True) for bags in tables]
    optimizer = paddle.optimizer.Adagrad(RATE, parameters=weights)

    def train() -> list[Any]:
        out = paddle.concat([_stock_bag(paddle, *pair, w, "sum", sparse=True) for pair, w in zip(inputs, weights)], 1)
        framework.loss(out, upstream).backward()
        optimizer.step()
        optimizer.clear_grad(False)
        return [out, weights[0]]

    return train


def _features(features: list[Bags]) -> tuple[np.ndarray, np.ndarray]:
    drawn = [bags.draw(seed) for seed, bags in enumerate(features)]
    lengths = np.concatenate([[0], *(np.diff(offsets) for _, offsets in drawn)])
    return np.concatenate([ids for ids, _ in drawn]), lengths.cumsum()


def shared_table(contender: str, features: int, bags: Bags) -> Step:
    """PyTorch looks all of the features up in one call, which is its fastest way."""
    framework = Framework(contender)
    ids, offsets = map(framework.tensor, _features([bags] * features))
    table, upstream = noise(bags.rows, bags.dim), noise(bags.batch, features, bags.dim)
    if contender == "ours":
        from paddle_ext import nn

        layer: Any = nn.EmbeddingBagCollection(
            [bags[:2]], optimizer="adam", learning_rate=RATE, features=[0] * features
        )
        (weight,) = layer.weights
        weight.set_value(table)
        gradient = framework.tensor(upstream.reshape(bags.batch, -1))
    else:
        torch = framework.module
        options = {"mode": "sum", "sparse": True, "include_last_offset": True}
        layer = torch.nn.EmbeddingBag.from_pretrained(torch.tensor(table), freeze=False, **options)
        weight, optimizer = layer.weight, torch.optim.SparseAdam(layer.parameters(), RATE)
        gradient = framework.tensor(upstream.transpose(1, 0, 2).reshape(-1, bags.dim))

    def train() -> list[Any]:
        framework.loss(layer(ids, offsets), gradient).backward()
        if not framework.is_paddle:
            optimizer.step()
            optimizer.zero_grad()
        return [weight]

    return train


SINGLE = {
    "sum": (Bags(), "sum", "lookup"),
    "mean": (Bags(skew=1), "mean", "lookup"),
    "sum.16": (Bags(dim=16), "sum", "lookup"),
    "sum.100": (Bags(dim=100), "sum", "lookup"),
    "mean.300": (Bags(200_000, 300, skew=1), "mean", "lookup"),
    "sum.short": (Bags(length=2, batch=65536), "sum", "lookup"),
    "sum.small": (Bags(batch=32), "sum", "lookup"),
    "max": (Bags(), "max", "lookup"),
    "train.dense": (Bags(100_000, skew=1), "mean", "grad"),
    "train.sgd": (Bags(skew=1), "sum", "sgd"),
    "train.sgd.skewed": (Bags(dim=100, skew=4), "sum", "sgd"),
}
LARGE, SLOT = Bags(4_000_000), Bags(dim=16, length=20, batch=512)
CASES = [
    *(case(f"embedding_bag.{name}", str(task[0]), single, ("paddle", "torch"), *task) for name, task in SINGLE.items()),
    case("embedding_bag.padded", str(Bags(skew=1)), padded, ("paddle", "torch"), Bags(skew=1)),
    case("embedding_bag.train.slots", f"26 lookups of {SLOT}", slots, ("paddle", "torch"), 26, SLOT),
    *(
        case(
            f"embedding_bag.cold.{storage}",
            str(LARGE),
            narrow,
            [] if storage == "bfloat16" else ["torch"],
            LARGE,
            storage,
        )
        for storage in ("float32", "bfloat16", "8bit", "4bit")
    ),
    case(
        "embedding_bag.collection",
        "26 tables of 200,000 × 64, 2,048 bags each, row-wise Adagrad",
        many_tables,
        ["paddle", "fbgemm"],
        [Bags(200_000, 64, (1, 4, 20)[table % 3], 1, 2048) for table in range(26)],
    ),
    case(
        "embedding_bag.shared.adam",
        "26 features of one 1,000,000 × 16 table, 2,048 bags of 2 each, Adam",
        shared_table,
        ["torch"],
        26,
        Bags(1_000_000, 16, 2, 1, 2048),
    ),
]
