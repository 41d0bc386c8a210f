"""A fastText-style classifier on hashed words and n-grams, then the same with its table in 8 and 4 bits.

By default it sorts WordNet's noun definitions (Princeton University) into their 26 classes; `make example-data`
installs them. It also takes a CSV or TSV file of label and text.
"""

from __future__ import annotations

import argparse
import time
import zlib
from pathlib import Path

import common
import numpy as np
import paddle
from common import InputError
from paddle import Tensor, nn
from text_files import read_labelled_text

import paddle_ext

WORDNET = Path("/usr/share/wordnet/data.noun")
BUCKETS, WIDTH, BATCH = 2**19, 64, 128


def wordnet() -> list[tuple[str, str]]:
    if not WORDNET.exists():
        raise InputError(f"{WORDNET} is missing: run `make example-data`, or pass your own file")
    return [(line.split()[1], line.split("|", 1)[1]) for line in WORDNET.read_text().splitlines() if line[0] != " "]


def features(text: str) -> np.ndarray:
    words = ["<start>", *common.WORD.findall(text.casefold())]
    grams = [
        *words[1:],
        *map(" ".join, zip(words, words[1:])),
        *(f"{word[:5]}-" for word in words[1:] if len(word) > 5),
    ]
    return np.array([zlib.crc32(gram.encode()) % BUCKETS for gram in grams], np.int64)


def as_bags(texts: list[np.ndarray]) -> tuple[Tensor, Tensor]:
    return paddle.to_tensor(np.concatenate(texts)), paddle.to_tensor(np.cumsum([0, *map(len, texts[:-1])]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--encoding", default="utf-8-sig", help="by default UTF-8; for example gbk, cp1252 or utf-16")
    parser.add_argument("--label-column", help="its name in the header, or its number from 1")
    parser.add_argument("--text-column", help="likewise")
    parser.add_argument("--header", choices=["yes", "no"], help="whether the first row names columns given by number")
    parser.add_argument("--quotes", choices=["yes", "no"], help="whether a TSV's quotation marks enclose cells")
    parser.add_argument("--quote-char", default='"', help="the character that encloses cells, if not a quotation mark")
    parser.add_argument("--epochs", type=int, default=4)
    options = parser.parse_args()
    layout = options.label_column, options.text_column, options.header, options.quotes, options.quote_char
    records = read_labelled_text(options.file, options.encoding, *layout) if options.file else wordnet()
    classes, labels = np.unique([label for label, _ in records], return_inverse=True)
    if len(classes) < 2 or len(records) < 5:
        raise InputError(f"training needs two labels and five rows; there are {len(classes)} and {len(records)}")
    print(f"{len(records):,} texts in {len(classes)} classes")
    texts = [features(text) for _, text in records]
    held_out, known = np.split(np.random.default_rng(0).permutation(len(texts)), [max(1, len(texts) // 10)])

    table = paddle_ext.nn.EmbeddingBag(
        BUCKETS, WIDTH, "sqrtn", sparse=True, weight_attr=nn.initializer.Uniform(-0.01, 0.01)
    )
    head, batches = nn.Linear(WIDTH, len(classes)), common.batches(len(known), BATCH)

    def loss() -> Tensor:
        batch = known[next(batches)]
        return nn.functional.cross_entropy(
            head(table(*as_bags([texts[i] for i in batch]))), paddle.to_tensor(labels[batch])
        )

    steps = max(100, options.epochs * len(known) // BATCH)
    schedule = paddle.optimizer.lr.PolynomialDecay(1.0, steps, 0.0)
    groups = [
        {"params": table.parameters(), "learning_rate": 40.0},
        {"params": head.parameters(), "learning_rate": 0.1},
    ]
    common.train("training", paddle.optimizer.SGD(schedule, groups), steps, loss)

    baseline = common.commonest_class_accuracy(labels[known], labels[held_out])
    print(f"\nThe commonest class is right {baseline:.1%} of the time")
    print(f"{'table':10}{'size':>10}{'lookup':>12}{'held out':>10}")
    bags = as_bags([texts[i] for i in held_out])
    layers: dict[str, nn.Layer] = {"float32": table}
    layers |= {f"{bits}-bit": paddle_ext.nn.QuantizedEmbeddingBag.from_float(table, bits) for bits in (8, 4)}
    with paddle.no_grad():
        for name, layer in layers.items():
            times = []
            for _ in range(30):
                start, pooled = time.perf_counter(), layer(*bags)
                times.append(time.perf_counter() - start)
            size, score = (
                int(layer.weight.size) * layer.weight.element_size(),
                common.accuracy(head(pooled), labels[held_out]),
            )
            print(f"{name:10}{size / 1e6:7.0f} MB{np.median(times) * 1e3:9.2f} ms{score:10.1%}")


if __name__ == "__main__":
    common.run(main)
