"""What the examples share: the digits, a training loop that shows progress, the predictor and pictures."""

from __future__ import annotations

import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "No ccache found")  # Importing Paddle looks for it, though nothing is compiled.
    import paddle

# Chinese and Japanese are written without spaces, so each of their characters counts as a word.
WORD = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]|[^\W\u3040-\u30ff\u4e00-\u9fff]+")


class InputError(Exception):
    """A file that cannot be used. The message names the cause."""


def read_text(path: Path, encoding: str) -> str:
    try:
        return path.read_text(encoding)
    except (UnicodeError, LookupError) as error:
        raise InputError(
            f"{path} cannot be read as {encoding} text ({error}): pass its --encoding, such as gbk, cp1252 or utf-16. "
            "A spreadsheet or an archive must first be saved as plain text or CSV"
        ) from None


def run(main: Callable[[], None]) -> None:
    paddle.seed(0)
    try:
        main()
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")


class Digits(NamedTuple):
    images: np.ndarray  # [n, 8, 8], with ink from 0 to 16
    labels: np.ndarray


def digits() -> tuple[Digits, Digits]:
    """The training and held-out parts of the UCI handwritten digits (Alpaydin and Kaynak), from scikit-learn."""
    from sklearn.datasets import load_digits

    data = load_digits()
    images, labels = data.images.astype("float32"), data.target.astype("int64")
    return Digits(images[:1347], labels[:1347]), Digits(images[1347:], labels[1347:])


def batches(count: int, size: int) -> Iterator[np.ndarray]:
    """Seeded, shuffled batches of indices, without end."""
    rng = np.random.default_rng(0)
    while True:
        yield from np.array_split(rng.permutation(count), max(1, count // size))


def train(title: str, optimizer: Any, steps: int, loss_of: Callable[[], paddle.Tensor]) -> list[float]:
    """Returns each step's loss. An empty title shows no progress."""
    losses, start, every = [], time.perf_counter(), max(1, steps // 5)
    for step in range(1, steps + 1):
        loss = loss_of()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad(False)
        if isinstance(optimizer._learning_rate, paddle.optimizer.lr.LRScheduler):
            optimizer._learning_rate.step()
        losses.append(loss.item())
        if title and step % every == 0:
            elapsed = time.perf_counter() - start
            print(f"  {title}: step {step}/{steps}, loss {np.mean(losses[-every:]):.3f}, {elapsed:.0f} s", flush=True)
    return losses


def adam(model: paddle.nn.Layer, rate: float, steps: int, **options: Any) -> Any:
    schedule = paddle.optimizer.lr.CosineAnnealingDecay(rate, steps)
    return paddle.optimizer.Adam(schedule, parameters=model.parameters(), **options)


def accuracy(logits: paddle.Tensor, labels: np.ndarray) -> float:
    return float((logits.numpy().argmax(-1) == labels).mean())


def commonest_class_accuracy(known: np.ndarray, held_out: np.ndarray) -> float:
    return float((held_out == np.bincount(known).argmax()).mean())


def predictor(prefix: Path) -> Callable[..., list[np.ndarray]]:
    """An exported model in Paddle's default predictor, from arrays to arrays."""
    config = paddle.inference.Config(f"{prefix}.json", f"{prefix}.pdiparams")
    config.disable_glog_info()
    engine = paddle.inference.create_predictor(config)

    def predict(*inputs: np.ndarray) -> list[np.ndarray]:
        for name, value in zip(engine.get_input_names(), inputs):
            engine.get_input_handle(name).copy_from_cpu(np.ascontiguousarray(value))
        engine.run()
        return [engine.get_output_handle(name).copy_to_cpu() for name in engine.get_output_names()]

    return predict


def new_figure(**options: Any) -> Any:
    from matplotlib.figure import Figure

    return Figure(layout="constrained", **options)


def save_figure(figure: Any, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
    print(f"Wrote {path}")
