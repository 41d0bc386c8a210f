"""Distils a small language model into a tiny one, without ever holding a batch's logits.

The text is WordNet's definitions (Princeton University), which `make example-data` installs, or your own. The students
see the same few of its words. One learns from the next word alone, one also from the teacher, and one from a file of
the teacher's likeliest words. `--taught-by FILE` trains that last student alone, with no teacher in memory.
"""

from __future__ import annotations

import argparse
import collections
import re
import unicodedata
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import common
import numpy as np
import paddle
from common import InputError
from paddle import Tensor, nn

import paddle_ext
from paddle_ext.nn.functional import linear_distillation_loss

WORDNET = Path("/usr/share/wordnet/data.noun")
VOCABULARY, LENGTH, BATCH = 2000, 32, 24
TEACHER, STUDENT = (96, 2), (24, 1)  # Width and depth.


def wordnet() -> str:
    if not WORDNET.exists():
        raise InputError(f"{WORDNET} is missing: run `make example-data`, or pass your own file")
    return "\n".join(re.findall(r"\| (.*)", WORDNET.read_text()))


def as_passages(text: str) -> np.ndarray:
    """Shuffled runs of word numbers, `[passages, LENGTH + 1]`. All rarer words share the number 0."""
    words = re.findall(rf"{common.WORD.pattern}|[^\w ]", unicodedata.normalize("NFKC", text).casefold())
    if len(words) < 40 * LENGTH:
        raise InputError(f"the text has {len(words)} words, and training needs {40 * LENGTH}")
    numbers = {word: n for n, (word, _) in enumerate(collections.Counter(words).most_common(VOCABULARY - 1), 1)}
    ids = np.array([numbers.get(word, 0) for word in words[: len(words) // (LENGTH + 1) * (LENGTH + 1)]])
    return np.random.default_rng(0).permutation(ids.reshape(-1, LENGTH + 1))


class Block(nn.Layer):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = paddle_ext.nn.RowConv(2 * width, 0, "silu", past_context_size=3, bias_attr=True)
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(self.mix(self.up(self.norm(x))))


class LanguageModel(nn.Layer):
    """Its `forward` stops before the last Linear, whose weight the loss takes."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Embedding(VOCABULARY, width), *(Block(width) for _ in range(depth)), nn.LayerNorm(width)
        )
        self.head = nn.Linear(width, VOCABULARY, bias_attr=False)

    def forward(self, words: Tensor) -> Tensor:
        return self.body(words)


def loss_of(model: LanguageModel, passages: np.ndarray, **teaching: Any) -> Tensor:
    """Without a teacher, it is the cross-entropy."""
    words, next_words = paddle.to_tensor(passages[:, :-1]), paddle.to_tensor(passages[:, 1:])
    return linear_distillation_loss(
        model(words), model.head.weight, hard_labels=next_words, hard_weight=0.1 if teaching else 1.0, **teaching
    )


@paddle.no_grad()
def live_teaching(teacher: LanguageModel, passages: np.ndarray, beta: float) -> dict[str, Any]:
    return {
        "teacher_x": teacher(paddle.to_tensor(passages[:, :-1])),
        "teacher_weight": teacher.head.weight,
        "beta": beta,
    }


class Stored(NamedTuple):
    """A teacher's k likeliest words at each place in some passages."""

    passages: np.ndarray
    ids: np.ndarray  # [passages, LENGTH, k], as are the log-probabilities.
    log_probs: np.ndarray

    def teaching(self, batch: np.ndarray) -> dict[str, Any]:
        return {"top_k": (paddle.to_tensor(self.ids[batch].astype("int64")), paddle.to_tensor(self.log_probs[batch]))}


@paddle.no_grad()
def store(teacher: LanguageModel, passages: np.ndarray, k: int, path: Path) -> None:
    ids, log_probs = [], []
    for first in range(0, len(passages), BATCH):
        logits = teacher.head(teacher(paddle.to_tensor(passages[first : first + BATCH, :-1])))
        top, classes = logits.topk(k)
        ids.append(classes.numpy().astype("int16"))
        log_probs.append((top - logits.logsumexp(-1, keepdim=True)).numpy().astype("float16"))
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        np.savez(file, passages=passages, ids=np.concatenate(ids), log_probs=np.concatenate(log_probs))
    print(f"Wrote {path}, of {path.stat().st_size / 1e6:.1f} MB")


def read_stored(path: Path, known: np.ndarray) -> Stored:
    try:
        with np.load(path) as arrays:
            stored = Stored(*(arrays[name] for name in Stored._fields))
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is damaged, or is no file that this example stored: {error}") from None
    if not np.array_equal(stored.passages, known[: len(stored.passages)]):
        raise InputError(f"{path} was stored for another text: pass the same one")
    return stored


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path)
    parser.add_argument("--encoding", default="utf-8-sig", help="by default UTF-8; for example gbk, cp1252 or utf-16")
    parser.add_argument("--beta", type=float, default=0.1, help="0 is the KL divergence, and 1 its reverse")
    parser.add_argument("--share", type=float, default=0.03, help="of the text, that the students see")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--top-k", type=int, default=32, help="how many words to store for each place")
    parser.add_argument("--store", type=Path, default=Path("output/distil.npz"), metavar="FILE", help="where to")
    parser.add_argument("--taught-by", type=Path, metavar="FILE", help="one that an earlier run stored")
    options = parser.parse_args()
    if not 1 <= options.top_k <= VOCABULARY:
        parser.error(f"--top-k must be from 1 to {VOCABULARY}")
    passages = as_passages(common.read_text(options.text, options.encoding) if options.text else wordnet())
    held_out, known = np.split(passages, [min(1000, len(passages) // 10)])
    few, perplexities = known[: max(1, int(options.share * len(known)))], {}

    def fit(
        title: str, size: tuple[int, int], seen: np.ndarray, teaching: Callable[[Any], dict[str, Any]] = lambda _: {}
    ) -> LanguageModel:
        paddle.seed(0)
        model, batches = LanguageModel(*size), common.batches(len(seen), BATCH)
        losses = (loss_of(model, seen[batch], **teaching(batch)) for batch in batches)
        common.train(title, common.adam(model, 1e-2, options.steps), options.steps, lambda: next(losses))
        with paddle.no_grad():
            perplexities[title] = sum(int(p.size) for p in model.parameters()), np.exp(loss_of(model, held_out).item())
        return model

    def with_a_live_teacher() -> Path:
        teacher = fit("teacher", TEACHER, known)
        fit("student alone", STUDENT, few)
        fit("student taught", STUDENT, few, lambda batch: live_teaching(teacher, few[batch], options.beta))
        store(teacher, few, options.top_k, options.store)
        return options.store

    stored = read_stored(options.taught_by or with_a_live_teacher(), known)
    fit(f"from the top {stored.ids.shape[-1]}", STUDENT, stored.passages, stored.teaching)
    print(f"\n{'':16}{'parameters':>10}{'held-out perplexity':>22}")
    for title, (size, perplexity) in perplexities.items():
        print(f"{title:16}{size:10,}{perplexity:22.1f}")


if __name__ == "__main__":
    common.run(main)
