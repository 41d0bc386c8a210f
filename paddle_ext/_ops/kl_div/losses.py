"""The KL and Jensen-Shannon losses.

The twins replace infinite entries before any arithmetic, or the gradient would meet 0 · inf.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from ..._errors import ArgumentValueError
from ..._paddle import stock
from ..._paddle.serving import may_meet_onednn, stock_only
from ..._paddle.stock import append, expm1, keep, reshape, scalar, size, widen, without_last
from ..._paddle.tensors import alias, as_dtype, device_type, dtype_of, is_eager, wide_dtype
from ..._paddle.tracing import in_old_static_mode
from .. import kernels
from . import moderate

_FARTHEST = {"float32": 80.0, "float64": 700.0}  # A log of a ratio whose exponential is still finite.


def kl_div(input: Tensor, label: Tensor, reduction: str, log_target: bool) -> Tensor:
    # This replaces a stock function, so it must not tie a captured model to our library.
    if is_eager(input) and kernels.can_run("kl_div", input, quiet=True):
        options = {"reduction": reduction, "log_target": log_target, "needs_grad": kernels.needs_grad(input, label)}
        if options["needs_grad"] == 1:  # The input's own gradient does not read it, so it may be overwritten first.
            input = alias(input.contiguous())
        return kernels.call("kl_div", input, label, **options)[0]
    old = in_old_static_mode()
    portable = stock_only.get() and not (old or is_eager(input))  # paddle2onnx cannot convert Paddle's own kernel.
    if portable or not label.stop_gradient or 0 in input.shape or (old and not stock.KL_DIV_HAS_LOG_TARGET):
        return _kl_div_twin(input, label, reduction, log_target)
    if old:  # Paddle 3 has dropped most ops from the old programs.
        return stock.stock_kl_div(input, label, reduction, log_target)
    return _constant_label_twin(input, label, reduction, log_target)


def from_logits(
    input: Tensor, label: Tensor, mask: Tensor | None, reduction: str, temperature: float, beta: float = 0.0
) -> Tensor:
    """The generalised Jensen-Shannon divergence, which at beta = 0 is the KL divergence."""
    has_kernel = kernels.can_run("kl_div", input)
    mask = mask_for(input, mask, has_kernel)
    if not has_kernel:
        return _logits_twin(input, label, mask, reduction, temperature, beta)
    loss, *saved = kernels.call(
        "js_div_with_logits" if beta else "kl_div_with_logits",
        input,
        label,
        mask,
        reduction=reduction,
        temperature=kernels.real(temperature),
        needs_grad=kernels.needs_grad(input, None if label.stop_gradient else label, mask),
        **({"beta": kernels.real(beta)} if beta else {}),
    )
    kernels.constants(saved)
    return loss


def slopes_from_logits(
    input: Tensor, label: Tensor, temperature: float, beta: float, factor: float
) -> tuple[Tensor, Tensor]:
    """The sum of the rows' losses, and `factor` times its gradient. It does without autograd, which hooks can alter."""
    upstream = scalar(factor, wide_dtype(input))
    if kernels.can_run("kl_div", input):
        options = {"reduction": "sum", "temperature": kernels.real(temperature), "beta": kernels.real(beta)}
        loss, *saved = kernels.call("js_div_with_logits", input, label, None, **options, needs_grad=1)
        inputs = input, label, None, *saved, upstream
        return loss, kernels.call("js_div_with_logits_slopes", *inputs, **options, needs_grad=1)[0]
    if found := moderate.losses_and_slopes(widen(input), widen(label), temperature, beta):
        return found[0].sum(), as_dtype(found[1].multiply_(scalar(factor * found[2], upstream.dtype)), dtype_of(input))
    slopes = _slopes_twin(softmax(widen(input), temperature), softmax(widen(label), temperature), beta)
    slopes = as_dtype(slopes * (upstream / scalar(temperature, upstream.dtype)), dtype_of(input))
    return _logits_twin(input, label, None, "sum", temperature, beta), slopes


def mask_for(input: Tensor, mask: Tensor | None, has_kernel: bool) -> Tensor | None:
    """A GPU's kernel checks a mask of numbers itself, which saves a wait."""
    on_gpu = has_kernel and device_type(input) != "cpu"
    if mask is None or (on_gpu and is_eager(mask) and dtype_of(mask) not in ("int8", "int16")):
        return mask
    return as_flags(mask)


def as_flags(mask: Tensor) -> Tensor:
    if dtype_of(mask) != "bool" and is_eager(mask):
        values = mask.astype("float64").numpy()
        others = values[(values != 0) & (values != 1)]
        if others.size:
            raise ArgumentValueError(f"mask must hold only 0 and 1, got {others[0]:g}")
    return as_dtype(mask, "bool")


def _plus_infinity(condition: Tensor, loss: Tensor) -> Tensor:
    return loss + keep(~condition, paddle.zeros_like(loss), math.inf)


def _constant_label_twin(input: Tensor, label: Tensor, reduction: str, log_target: bool) -> Tensor:
    """As cheap as stock Paddle, whose kernel is right for probabilities."""
    log_q, target = widen(input), widen(label)
    p = target.exp() if log_target else target
    if log_target and device_type(input) == "cpu":  # Elsewhere it is not worth four more kernels.
        tiny = scalar(float(np.finfo("float32").tiny), p.dtype)  # A tensor, as oneDNN's scale fails on no elements.
        p = p + target.isfinite().astype(p.dtype) * tiny  # An underflow is not a 0.
    if reduction == "none":
        return as_dtype(stock.kldiv_loss(log_q, p, "none"), dtype_of(input))
    if reduction != "mean" and -1 in input.shape:
        # The kernel sums no elements to NaN, and CINN fails where it divides by an unknown size.
        total = stock.kldiv_loss(log_q, p, "none").sum()
        return total if reduction == "sum" else total / scalar(size(input), log_q.dtype)
    return stock.kldiv_loss(log_q, p, reduction if input.ndim else "sum")


def _kl_div_twin(input: Tensor, label: Tensor, reduction: str, log_target: bool) -> Tensor:
    log_q, target = widen(input), widen(label)
    present = ~(target <= (-math.inf if log_target else 0))
    target = keep(present, target, 1)
    p, log_p = (target.exp(), target) if log_target else (target, target.log())
    infinite = (log_q == -math.inf) & (p == 0)  # Where p has underflowed, the product would be NaN.
    loss = _plus_infinity(infinite & present, keep(present, p * (log_p - keep(present & ~infinite, log_q))))
    if reduction == "none":
        return as_dtype(loss, dtype_of(input))
    if reduction == "batchmean" and loss.ndim > 0:
        return _as_scalar(loss.sum() / scalar(size(loss), loss.dtype))
    return _as_scalar(loss.mean() if reduction == "mean" else loss.sum())


class Distribution(NamedTuple):
    present: Tensor  # Where the probability is not exactly 0.
    probability: Tensor
    log: Tensor  # Finite everywhere.


def softmax(logits: Tensor, temperature: float) -> Distribution:
    top = logits.detach().max(-1, keepdim=True)
    present, limits = logits != -math.inf, np.finfo(dtype_of(logits))
    lowest = float(limits.min)
    shifted = keep(present, (logits - keep(top > -math.inf, top)) / scalar(temperature, logits.dtype))
    shifted = paddle.where(shifted < lowest, scalar(lowest, logits.dtype), shifted)  # An overflow is not a mask.
    weights = keep(present & ~(shifted < math.log(limits.tiny)), shifted.exp())  # Paddle's exp stops short of 0.
    total = weights.sum(-1, keepdim=True)
    total = keep(total != 0, total, 1)
    return Distribution(present, weights / total, shifted - total.log())


def kl_by_row(first: Distribution, second: Distribution) -> Tensor:
    """Σ p (e^d − 1 − d) equals the divergence and has no negative terms, so nothing cancels."""
    (in_p, p, log_p), (in_q, q, log_q) = first, second
    d = log_q - log_p
    near = in_p & in_q & (d.abs() < 1)
    terms = paddle.where(near, p * (expm1(keep(near, d)) - d), q - p - p * d)
    return _plus_infinity((in_p & ~in_q).any(-1), terms.sum(-1))


def _js_by_row(a: Distribution, b: Distribution, share: float) -> Tensor:
    """b has this share of the mixture, which is at most a half. mixture.h gives the method."""
    farthest, c = _FARTHEST[dtype_of(a.log)], scalar(share, a.log.dtype)
    d = keep(b.present, keep(a.present, b.log - a.log, farthest), -farthest)
    near = keep(~(d > farthest), d, farthest)
    log_m_over_a = (c * expm1(near)).log1p()
    of_a, of_b = a.probability * (near - d - log_m_over_a), b.probability * (near - log_m_over_a)
    return ((1 - c) * of_a + c * of_b).sum(-1)


def _slopes_twin(q: Distribution, p: Distribution, beta: float) -> Tensor:
    """Where beta > 0, the loss's slope in q is a multiple of log(q / m), which then passes through the softmax."""
    if beta == 0:
        return keep(p.present.any(-1, keepdim=True), q.probability - p.probability)
    farthest, c = _FARTHEST[dtype_of(q.log)], scalar(beta, q.log.dtype)
    d = keep(p.present, p.log - q.log, -farthest)
    near = keep(~(d > farthest), d, farthest)
    log_ratio = -d if beta == 1 else (near - d - (c * expm1(near)).log1p()) * (1 - c)
    slopes = q.probability * (log_ratio - (q.probability * log_ratio).sum(-1, keepdim=True))
    return keep(p.present.any(-1, keepdim=True), slopes)


def _logits_twin(
    input: Tensor, label: Tensor, mask: Tensor | None, reduction: str, temperature: float, beta: float
) -> Tensor:
    student, teacher = widen(input), widen(label)
    if mask is not None:
        student, teacher = keep(mask.unsqueeze(-1), student), keep(mask.unsqueeze(-1), teacher)
    shape = [size(input, axis) for axis in range(input.ndim)]
    has_sentinel = -1 in input.shape[:-1] and may_meet_onednn(student)
    if has_sentinel:
        student, teacher = (append(reshape(x, [math.prod(shape[:-1]), shape[-1]]), 0) for x in (student, teacher))
    if input.shape[-1] == 0:
        loss = student.sum(-1) + teacher.sum(-1)
    elif (by_short_cut := moderate.by_row_from_logits(student, teacher, temperature, beta)) is not None:
        loss = by_short_cut
    else:
        q, p = softmax(student, temperature), softmax(teacher, temperature)
        if beta in (0, 1):
            loss = kl_by_row(q, p) if beta else kl_by_row(p, q)
        else:
            loss = _js_by_row(q, p, beta) if beta < 0.5 else _js_by_row(p, q, 1 - beta)
        loss = keep(p.present.any(-1), loss)
    if has_sentinel and reduction == "none":
        loss = reshape(without_last(loss), shape[:-1])
    return reduced(loss, input, mask, reduction)


def reduced(by_row: Tensor, input: Tensor, mask: Tensor | None, reduction: str) -> Tensor:
    if reduction == "none":
        return as_dtype(by_row, dtype_of(input))
    if reduction == "sum":
        return _as_scalar(by_row.sum())
    rows = math.prod(size(input, axis) for axis in range(input.ndim - 1))
    kept = scalar(rows) if mask is None else mask.astype("int64").sum()
    return _as_scalar(by_row.sum() / kept.clip(min=1).astype(by_row.dtype))


def _as_scalar(total: Tensor) -> Tensor:
    """paddle2onnx gives a whole sum the shape [1]."""
    return total if is_eager(total) else reshape(total, [])
