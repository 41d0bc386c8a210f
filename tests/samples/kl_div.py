"""The distillation losses."""

from functools import partial

import numpy as np
import oracles

from paddle_ext.nn import functional as F

from .sample import Sample


def _kl_div(reduction, log_target):
    def draw(rng, large):
        input, label = oracles.log_softmax(rng.standard_normal((2, *((37, 3001) if large else (3, 7)))))
        return {"input": input, "label": label if log_target else np.exp(label)}

    options = {"reduction": reduction, "log_target": log_target}
    calls = partial(F.kl_div, label_grad=True, **options), partial(oracles.kl_div, **options)
    variant = f"{reduction}-{'log' if log_target else 'prob'}"
    return Sample("kl_div", variant, draw, *calls, ("input", "label"), captured=True)


def _logits(reduction, masked, gap, **beta):
    def draw(rng, large):
        shape = (5, 7, 4999) if large else (2, 3, 5)
        input = 2 * rng.standard_normal(shape)
        arrays = {"input": input, "label": input + gap * rng.standard_normal(shape)}
        return arrays | ({"mask": np.arange(np.prod(shape[:2])).reshape(shape[:2]) % 3 > 0} if masked else {})

    op, options = "js_div_with_logits" if beta else "kl_div_with_logits", {"reduction": reduction, "temperature": 1.7}
    calls = (
        partial(getattr(F, op), label_grad=True, **options, **beta),
        partial(getattr(oracles, op), **options, **beta),
    )
    variant = "-".join([reduction, f"gap{gap}", *map(str, beta.values())])
    return Sample(op, variant, draw, *calls, ("input", "label"), captured=True)


def _top_k(reduction, masked):
    def draw(rng, large):
        shape = (5, 7, 4999) if large else (2, 3, 5)
        ids, log_probs = oracles.top_k(2 * rng.standard_normal(shape), 37 if large else 3, 1.7)
        ids[0, 1, 1], log_probs[1, 1, 0] = -1, -np.inf
        arrays = {"input": 2 * rng.standard_normal(shape), "ids": ids, "log_probs": log_probs}
        return arrays | ({"mask": np.arange(np.prod(shape[:2])).reshape(shape[:2]) % 3 > 0} if masked else {})

    calls = (partial(f.kl_div_with_top_k, reduction=reduction, temperature=1.7) for f in (F, oracles))
    return Sample("kl_div_with_top_k", reduction, draw, *calls, ("input",), captured=True)


SAMPLES = [
    _top_k("mean", True),
    _top_k("none", False),
    *(_kl_div(reduction, log) for reduction in ("none", "sum", "mean", "batchmean") for log in (False, True)),
    _logits("mean", True, 2.0),
    _logits("sum", False, 0.1),
    _logits("none", True, 0.5),
    _logits("mean", True, 2.0, beta=0.3),
    _logits("sum", False, 0.3, beta=0.9),
    _logits("none", True, 1.0, beta=1.0),
]
