"""Distils a small language model into a tiny one, without ever holding a batch's logits.

The text is WordNet's definitions (Princeton University), which `make example-data` installs, or your own. Both students
see the same few of its words. One learns from the next word alone, and the other also from the teacher.
"""

from __future__ import annotations

import argparse
import collections
import re
import unicodedata
from pathlib import Path

import common
import numpy as np
import paddle
from common import InputError
from paddle import Tensor, nn

import paddle_ext
from paddle_ext.nn.functional import linear_distillation_loss

WORDNET = Path("/usr/share/wordnet/data.noun")
VOCABULARY, LENGTH, BATCH = 2000, 32, 24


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


def loss_of(
    model: LanguageModel, passages: np.ndarray, teacher: LanguageModel | None = None, beta: float = 0
) -> Tensor:
    """Without a teacher, it is the cross-entropy."""
    words, next_words = paddle.to_tensor(passages[:, :-1]), paddle.to_tensor(passages[:, 1:])
    hidden = model(words)
    with paddle.no_grad():
        taught = (teacher(words), teacher.head.weight) if teacher else (hidden, model.head.weight)
    hard_weight = 0.1 if teacher else 1.0
    return linear_distillation_loss(
        hidden, model.head.weight, *taught, beta, hard_labels=next_words, hard_weight=hard_weight
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path)
    parser.add_argument("--encoding", default="utf-8-sig", help="by default UTF-8; for example gbk, cp1252 or utf-16")
    parser.add_argument("--beta", type=float, default=0.1, help="0 is the KL divergence, and 1 its reverse")
    parser.add_argument("--share", type=float, default=0.03, help="of the text, that the students see")
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    passages = as_passages(common.read_text(options.text, options.encoding) if options.text else wordnet())
    held_out, known = np.split(passages, [min(1000, len(passages) // 10)])
    few, perplexities = known[: max(1, int(options.share * len(known)))], {}

    def fit(title: str, model: LanguageModel, seen: np.ndarray, teacher: LanguageModel | None = None) -> LanguageModel:
        batches, optimizer = common.batches(len(seen), BATCH), common.adam(model, 1e-2, options.steps)
        common.train(
            title, optimizer, options.steps, lambda: loss_of(model, seen[next(batches)], teacher, options.beta)
        )
        with paddle.no_grad():
            perplexities[title] = sum(int(p.size) for p in model.parameters()), np.exp(loss_of(model, held_out).item())
        return model

    teacher = fit("teacher", LanguageModel(96, 2), known)
    fit("student alone", LanguageModel(24, 1), few)
    fit("student taught", LanguageModel(24, 1), few, teacher)
    print(f"\n{'':16}{'parameters':>10}{'held-out perplexity':>22}")
    for title, (size, perplexity) in perplexities.items():
        print(f"{title:16}{size:10,}{perplexity:22.1f}")


if __name__ == "__main__":
    common.run(main)
