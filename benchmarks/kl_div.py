"""The KL losses, forward and backward. PyTorch runs them through torch.compile, its fastest way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from case import Framework, Step, case, noise


def loss_step(contender: str, shape: tuple[int, int], target: str, beta: float = 0) -> Step:
    """The target is given as "logits", "log" probabilities or "probabilities"."""
    framework, from_logits = Framework(contender), target == "logits"
    F, arrays = framework.functional, [2 * noise(*shape, seed=seed) for seed in (0, 1)]
    if not from_logits:
        arrays = [logits - np.log(np.exp(logits).sum(1, keepdims=True)) for logits in arrays]
    student = framework.tensor(arrays[0], grad=True)
    teacher = framework.tensor(np.exp(arrays[1]) if target == "probabilities" else arrays[1])

    def loss(input: Any, label: Any) -> Any:
        if from_logits and contender == "ours":
            return F.js_div_with_logits(input, label, beta, 2.0)
        if from_logits:  # Paddle's log_softmax takes quadratic time on long rows.
            input, label = (
                F.softmax(z / 2, -1).log() if framework.is_paddle else F.log_softmax(z / 2, -1) for z in (input, label)
            )
        if beta:
            p, q = label.exp(), input.exp()
            log_m = (beta * p + (1 - beta) * q).log()
            return (beta * p * (label - log_m) + (1 - beta) * q * (input - log_m)).sum() / shape[0]
        return F.kl_div(input, label, reduction="batchmean", log_target=target != "probabilities")

    compiled = loss
    if not framework.is_paddle:
        framework.module.compiler.reset()  # After eight versions of one function, it would silently run eagerly.
        compiled = framework.module.compile(loss, dynamic=False)

    def step() -> list[Any]:
        value = compiled(student, teacher)
        return [value, *framework.gradients(value, [student])]

    return step


def linear_step(fused: bool, rows: int = 4096, classes: int = 128_000, hidden: int = 256) -> Step:
    """Our own loss, on chunks of rows or after two whole matrix products."""
    framework = Framework("ours")
    x, teacher_x = (framework.tensor(noise(rows, hidden, seed=seed), grad=not seed) for seed in (0, 1))
    weight, teacher = (framework.tensor(noise(hidden, classes, seed=seed) / hidden**0.5, not seed) for seed in (0, 1))

    def step() -> Sequence[Any]:
        if fused:
            loss = framework.functional.linear_distillation_loss(x, weight, teacher_x, teacher)
        else:
            loss = framework.functional.kl_div_with_logits(x @ weight, teacher_x @ teacher)
        return framework.gradients(loss, [x, weight])

    return step


PEERS = ("paddle", "torch")
CASES = [
    case("kl_div.probabilities", "[512, 32000]", loss_step, PEERS, (512, 32000), "probabilities"),
    case("kl_div.log_target", "[512, 32000]", loss_step, PEERS, (512, 32000), "log"),
    *(
        case(f"kl_div.logits.{shape[1]}", str(list(shape)), loss_step, PEERS, shape, "logits")
        for shape in ((512, 32000), (8192, 1000), (4, 150_000))
    ),
    case("kl_div.js", "[512, 32000]", loss_step, PEERS, (512, 32000), "logits", 0.3),
]
