"""The twins' short cut, for eager calls with a constant label in which no probability is near underflow.

These need no masks, so they can work in place and outside autograd. Each function gives None for any other call.
"""

from __future__ import annotations

import math

import paddle
from paddle import Tensor

from .._paddle.stock import scalar
from .._paddle.tensors import device_type, is_eager

_LOWEST_LOG = -60.0  # Of a probability, or of its ratio to its row's largest.
_LARGEST_LOGIT = 1e30


def _applies(input: Tensor, label: Tensor) -> bool:
    return is_eager(input) and label.stop_gradient and input.ndim > 0 and 0 not in input.shape


def _dot(a: Tensor, b: Tensor) -> Tensor:
    """Along the last axis. Its backward is a single pass, and refuses a second derivative."""
    return paddle.dot(a.reshape([-1, a.shape[-1]]), b.reshape([-1, a.shape[-1]])).reshape(a.shape[:-1])


def _with_slope(value: Tensor, x: Tensor, slope: Tensor, factor: float) -> Tensor:
    """`value`, whose gradient in each row of `x` is factor · slope."""
    if x.stop_gradient or not paddle.is_grad_enabled():
        return value
    carrier = _dot(x, slope)
    return value + (carrier - carrier.detach()) * scalar(factor, x.dtype)


def total_from_logs(log_q: Tensor, log_p: Tensor) -> Tensor | None:
    """Only on the CPU: elsewhere the check's wait would cost more than it saves."""
    if not (_applies(log_q, log_p) and device_type(log_q) == "cpu" and log_q.dtype == log_p.dtype):
        return None
    if log_q.shape != log_p.shape or not float(log_p.min()) > _LOWEST_LOG:
        return None
    p = log_p.exp()
    rows = (log_p - log_q.detach()).multiply_(p).sum(-1)
    total = _with_slope(rows, log_q, p, -1).sum()
    return total if math.isfinite(total) else None


def _softmax(logits: Tensor, temperature: float) -> tuple[Tensor, Tensor] | None:
    """The probabilities and their logs."""
    top = logits.max(-1, keepdim=True)
    log = logits - top
    if temperature != 1:
        log.divide_(scalar(temperature, log.dtype))
    if not (float(log.min()) > _LOWEST_LOG and float(top.abs().max()) < _LARGEST_LOGIT):
        return None
    weights = log.exp()
    total = weights.sum(-1, keepdim=True)
    return weights.divide_(total), log.subtract_(total.log())


def _kl(p: Tensor, q: Tensor, d: Tensor) -> Tensor:
    """For d = log q − log p. Each term is q − p − p d, whose q − p is (p + q) tanh(d / 2), so little cancels."""
    terms = (d * 0.5).tanh_()
    return terms.multiply_(p + q).subtract_(p * d).sum(-1)


def _js(a: Tensor, b: Tensor, d: Tensor, share: float) -> tuple[Tensor, Tensor, Tensor]:
    """For d = log b − log a, where b has the lesser share of the mixture m. Also gives log(a / m) and log(b / m)."""
    c = scalar(share, d.dtype)
    of_a = d.expm1().multiply_(c).log1p_().neg_()
    of_b = d.add_(of_a)
    return (a * of_a).multiply_(1 - c).add_((b * of_b).multiply_(c)).sum(-1), of_a, of_b


def by_row_from_logits(student: Tensor, teacher: Tensor, temperature: float, beta: float) -> Tensor | None:
    if not _applies(student, teacher):
        return None
    if not ((first := _softmax(student.detach(), temperature)) and (second := _softmax(teacher, temperature))):
        return None
    (q, log_q), (p, log_p) = first, second
    if beta == 0:
        return _with_slope(_kl(p, q, log_q.subtract_(log_p)), student, q.subtract_(p), 1 / temperature)
    if beta == 1:
        d = log_p.subtract_(log_q)
        loss, log_ratio = _kl(q, p, d), d.neg_()
    elif beta < 0.5:
        loss, log_ratio, _ = _js(q, p, log_p.subtract_(log_q), beta)
    else:
        loss, _, log_ratio = _js(p, q, log_q.subtract_(log_p), 1 - beta)
    # The loss's slope in q is a multiple of this log of a ratio, which then passes through the softmax.
    slope = log_ratio.subtract_((q * log_ratio).sum(-1, keepdim=True)).multiply_(q)
    return _with_slope(loss, student, slope, (1 if beta == 1 else 1 - beta) / temperature)
