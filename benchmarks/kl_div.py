"""The KL losses, forward and backward. PyTorch runs them through torch.compile, its fastest way."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from case import Framework, Step, case, noise


def _training(framework: Framework, loss: Callable[..., Any], trained: list[Any], fixed: Sequence[Any]) -> Step:
    if not framework.is_paddle:
        framework.module.compiler.reset()  # After eight versions of one function, it would silently run eagerly.
        loss = framework.module.compile(loss, dynamic=False)

    def step() -> list[Any]:
        value = loss(*trained, *fixed)
        return [value, *framework.gradients(value, trained)]

    return step


def _log_softmax(framework: Framework, logits: Any) -> Any:
    """Paddle's own takes quadratic time on long rows."""
    F = framework.functional
    return F.softmax(logits, -1).log() if framework.is_paddle else F.log_softmax(logits, -1)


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
        if from_logits:
            input, label = (_log_softmax(framework, z / 2) for z in (input, label))
        if beta:
            p, q = label.exp(), input.exp()
            log_m = (beta * p + (1 - beta) * q).log()
            return (beta * p * (label - log_m) + (1 - beta) * q * (input - log_m)).sum() / shape[0]
        return F.kl_div(input, label, reduction="batchmean", log_target=target != "probabilities")

    return _training(framework, loss, [student], [teacher])


def top_k_step(contender: str, shape: tuple[int, int], k: int) -> Step:
    framework = Framework(contender)
    student, log_p = framework.tensor(2 * noise(*shape), grad=True), -np.log(2 * k) - noise(shape[0], k) ** 2
    ids = np.random.default_rng(0).integers(0, shape[1] // k, (shape[0], k)) + np.arange(k) * (shape[1] // k)
    top = framework.tensor(ids), framework.tensor(log_p.astype("float32"))

    def loss(input: Any, ids: Any, log_p: Any) -> Any:
        if contender == "ours":
            return framework.functional.kl_div_with_top_k(input, ids, log_p)
        q = framework.functional.softmax(input, -1)
        p, q = log_p.exp(), q.take_along_axis(ids, 1) if framework.is_paddle else q.gather(1, ids)
        rest = 1 - p.sum(1)
        return ((p * (log_p - q.log())).sum(1) + rest * (rest / (1 - q.sum(1))).log()).mean()

    return _training(framework, loss, [student], top)


def linear_step(contender: str, rows: int, hidden: int, classes: int) -> Step:
    """The contender "unfused" is our loss after two whole matrix products."""
    framework = Framework("ours" if contender == "unfused" else contender)
    x, teacher_x = (framework.tensor(noise(rows, hidden, seed=seed), grad=not seed) for seed in (0, 1))
    weight, teacher = (framework.tensor(noise(hidden, classes, seed=seed) / hidden**0.5, not seed) for seed in (0, 1))

    def loss(x: Any, weight: Any, teacher_x: Any, teacher: Any) -> Any:
        F = framework.functional
        if contender == "ours":
            return F.linear_distillation_loss(x, weight, teacher_x, teacher)
        if contender == "unfused":
            return F.kl_div_with_logits(x @ weight, teacher_x @ teacher)
        log_q, log_p = (_log_softmax(framework, z) for z in (x @ weight, teacher_x @ teacher))
        return F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)

    return _training(framework, loss, [x, weight], [teacher_x, teacher])


PEERS = ("paddle", "torch")
CASES = [
    case("kl_div.probabilities", "[512, 32000]", loss_step, PEERS, (512, 32000), "probabilities"),
    case("kl_div.log_target", "[512, 32000]", loss_step, PEERS, (512, 32000), "log"),
    *(
        case(f"kl_div.logits.{shape[1]}", str(list(shape)), loss_step, PEERS, shape, "logits")
        for shape in ((512, 32000), (8192, 1000), (4, 150_000))
    ),
    case("kl_div.js", "[512, 32000]", loss_step, PEERS, (512, 32000), "logits", 0.3),
    case("kl_div.top_k", "[512, 32000], k = 64", top_k_step, PEERS, (512, 32000), 64),
    case("kl_div.linear", "[1024, 256] by 32,000 classes", linear_step, PEERS, 1024, 256, 32000),
]
