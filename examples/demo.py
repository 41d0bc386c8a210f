"""Trains three small digit classifiers that between them use all five operators, and times stock Paddle's way."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable
from typing import Any

import common
import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor, nn
from paddle.nn.functional.loss import kl_div as stock_kl_div

import paddle_ext


class BagOfPixels(nn.Layer):
    """An image as a bag of words, one for each pixel's place and shade."""

    def __init__(self, ours: bool) -> None:
        super().__init__()
        self.ours = ours
        self.table = (paddle_ext.nn.EmbeddingBag if ours else nn.Embedding)(64 * 4, 128)
        self.head = nn.Sequential(nn.LayerNorm(128), nn.ReLU(), nn.Linear(128, 10))

    def forward(self, images: np.ndarray) -> Tensor:
        ids = paddle.to_tensor(np.arange(64) * 4 + images.reshape(-1, 64).astype("int64") // 5)
        return self.head(self.table(ids) if self.ours else self.table(ids).mean(1))


class RowReader(nn.Layer):
    """An image as a sequence of rows, each of which looks ahead at the next five."""

    def __init__(self, ours: bool) -> None:
        super().__init__()
        self.ours = ours
        self.embed, self.head = nn.Sequential(nn.Linear(8, 192), nn.ReLU()), nn.Linear(8 * 192, 10)
        self.lookahead = (
            paddle_ext.nn.RowConv(192, 5, "relu") if ours else nn.Conv1D(192, 192, 6, padding=[0, 5], groups=192)
        )

    def forward(self, images: np.ndarray) -> Tensor:
        rows = self.embed(paddle.to_tensor(images / 16))
        rows = self.lookahead(rows) if self.ours else F.relu(self.lookahead(rows.transpose([0, 2, 1])))
        return self.head(rows.flatten(1))


class Relief(nn.Layer):
    """An image as a 3-D surface: each inked pixel is a point, raised by its shade."""

    def __init__(self, ours: bool) -> None:
        super().__init__()
        self.sparse: Any = paddle_ext.sparse if ours else paddle.sparse
        layers = self.sparse.nn
        first = (layers.SubmConv3D(1, 16, 3, padding=1), layers.BatchNorm(16), layers.ReLU())
        self.body = nn.Sequential(
            *first, layers.Conv3D(16, 32, 3, stride=2, padding=1), layers.BatchNorm(32), layers.ReLU()
        )
        self.head = nn.Linear(4 * 4 * 2 * 32, 10)

    def forward(self, images: np.ndarray) -> Tensor:
        shades = images[images > 0]
        sites = np.stack([*np.nonzero(images), shades // 5]).astype("int32")
        x = self.sparse.sparse_coo_tensor(sites, shades[:, None] / 16, [len(images), 8, 8, 4, 1], stop_gradient=False)
        return self.head(self.body(x).to_dense().flatten(1))


def step_time(model: nn.Layer, loss_of: Callable[[nn.Layer], Tensor]) -> float:
    optimizer, times = paddle.optimizer.Adam(parameters=model.parameters()), []
    for _ in range(15):
        start = time.perf_counter()
        common.train("", optimizer, 1, lambda: loss_of(model))
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def main() -> None:
    known, held_out = common.digits()
    batches, teacher = common.batches(len(known.labels), 128), Relief(True)

    def supervised(model: nn.Layer) -> Tensor:
        batch = next(batches)
        return F.cross_entropy(model(known.images[batch]), paddle.to_tensor(known.labels[batch]))

    def distilled(model: nn.Layer) -> Tensor:
        batch = next(batches)
        kl_div = paddle_ext.nn.functional.kl_div if model.ours else stock_kl_div
        return kl_div(
            F.log_softmax(model(known.images[batch])), paddle.to_tensor(taught[batch]), "batchmean", log_target=True
        )

    def fit(title: str, model: nn.Layer, loss_of: Callable[[nn.Layer], Tensor]) -> None:
        print(title)
        common.train(type(model).__name__, common.adam(model, 0.01, 300), 300, lambda: loss_of(model))
        model.eval()
        results.append((title, type(model), loss_of, common.accuracy(model(held_out.images), held_out.labels)))

    results: list[tuple[str, Any, Any, float]] = []
    fit("EmbeddingBag", BagOfPixels(True), supervised)
    fit("Sparse conv3d and BatchNorm", teacher, supervised)
    taught = F.log_softmax(teacher(known.images) / 2).numpy()
    fit("RowConv, taught through kl_div", RowReader(True), distilled)

    print("Timing a training step of each")
    ours = [step_time(build(True), loss_of) for _, build, loss_of, _ in results]
    # Stock Paddle gets the better of one thread, its default, and all.
    stock = []
    warnings.filterwarnings("ignore", "When training")  # Stock's sparse BatchNorm warns at every training step.
    for threads in (1, paddle_ext.get_num_threads()):
        paddle.base.core.set_num_threads(threads)
        stock.append([step_time(build(False), loss_of) for _, build, loss_of, _ in results])
    baseline = common.commonest_class_accuracy(known.labels, held_out.labels)
    print(f"\n{'':32}{'held out':>9}{'commonest class':>17}{'step':>11}{'stock Paddle':>14}")
    for (title, _, _, score), seconds, theirs in zip(results, ours, np.min(stock, 0)):
        print(
            f"{title:32}{score:9.1%}{baseline:17.1%}"
            f"{seconds * 1e3:8.1f} ms{theirs * 1e3:11.1f} ms  ({theirs / seconds:.1f}x)"
        )


if __name__ == "__main__":
    common.run(main)
