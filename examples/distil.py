"""Distillation on handwritten digits: a teacher, a student alone, and the student taught through the KL loss.

The students have labels for only a few images. The taught one also sees the teacher's logits on all of them.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path

import common
import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor, nn

from paddle_ext.nn.functional import kl_div_with_logits

TEMPERATURE = 4.0


def network(width: int) -> nn.Layer:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--labels", type=int, default=100, help="how many labelled images the students have")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--plot", type=Path, default=Path("output/distil.png"))
    options = parser.parse_args()
    (known, held_out), rng = common.digits(), np.random.default_rng(0)

    def draw(count: int) -> tuple[Tensor, Tensor]:
        """Noisy copies of some of the first `count` images."""
        batch = rng.integers(0, min(count, len(known.labels)), 128)
        images = known.images[batch] / 16 + 0.2 * rng.standard_normal((128, 8, 8), "float32")
        return paddle.to_tensor(images), paddle.to_tensor(known.labels[batch])

    def supervised(model: nn.Layer, count: int) -> Tensor:
        images, labels = draw(count)
        return F.cross_entropy(model(images), labels)

    def taught(model: nn.Layer) -> Tensor:
        images, _ = draw(len(known.labels))
        with paddle.no_grad():
            targets = teacher(images)
        # T² keeps the soft term's gradient at the size of the hard one's.
        return supervised(model, options.labels) + TEMPERATURE**2 * kl_div_with_logits(
            model(images), targets, TEMPERATURE
        )

    def fit(title: str, model: nn.Layer, loss_of: Callable[[nn.Layer], Tensor]) -> None:
        scores = []

        def scored_loss() -> Tensor:
            scores.append(common.accuracy(model(paddle.to_tensor(held_out.images / 16)), held_out.labels))
            return loss_of(model)

        common.train(title, common.adam(model, 3e-3, options.steps), options.steps, scored_loss)
        print(
            f"{title}: {sum(int(p.size) for p in model.parameters()):,} parameters, held-out accuracy {scores[-1]:.1%}"
        )
        axes.plot(scores, label=title)

    figure, teacher = common.new_figure(), network(256)
    axes = figure.subplots()
    fit("teacher", teacher, lambda model: supervised(model, len(known.labels)))
    fit("student alone", network(24), lambda model: supervised(model, options.labels))
    fit("student taught", network(24), taught)
    axes.set(xlabel="step", ylabel="held-out accuracy", ylim=(0.6, 1))
    axes.legend()
    common.save_figure(figure, options.plot)


if __name__ == "__main__":
    common.run(main)
