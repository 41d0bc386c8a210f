"""The short cut of the twins that take logits, which is five times as fast on a large input.

It is for eager calls with a constant label in which no probability is near underflow. These need no masks, so they can
work in place and outside autograd. Any other call gets None.
"""

from __future__ import annotations

import paddle
from paddle import Tensor

from ..._paddle.stock import scalar
from ..._paddle.tensors import is_eager

_LOWEST_LOG = -60.0  # Of a probability, or of its ratio to its row's largest.
_LARGEST_LOGIT = 1e30


def _dot(a: Tensor, b: Tensor) -> Tensor:
    """Along the last axis. Its backward is a single pass, and refuses a second derivative."""
    return paddle.dot(a.reshape([-1, a.shape[-1]]), b.reshape([-1, a.shape[-1]])).reshape(a.shape[:-1])


def _with_slope(value: Tensor, x: Tensor, slope: Tensor, factor: float) -> Tensor:
    """`value`, whose gradient in each row of `x` is factor · slope."""
    if x.stop_gradient or not paddle.is_grad_enabled():
        return value
    carrier = _dot(x, slope)
    return value + (carrier - carrier.detach()) * scalar(factor, x.dtype)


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
    found = losses_and_slopes(student, teacher, temperature, beta)
    return found and _with_slope(found[0], student, found[1], found[2])


def losses_and_slopes(
    student: Tensor, teacher: Tensor, temperature: float, beta: float
) -> tuple[Tensor, Tensor, float] | None:
    """Each row's loss, and the slopes and the factor whose product is its gradient."""
    if not (is_eager(student) and teacher.stop_gradient) or 0 in student.shape:
        return None
    if not ((first := _softmax(student.detach(), temperature)) and (second := _softmax(teacher, temperature))):
        return None
    (q, log_q), (p, log_p) = first, second
    if beta == 0:
        return _kl(p, q, log_q.subtract_(log_p)), q.subtract_(p), 1 / temperature
    if beta == 1:
        d = log_p.subtract_(log_q)
        loss, log_ratio = _kl(q, p, d), d.neg_()
    elif beta < 0.5:
        loss, log_ratio, _ = _js(q, p, log_p.subtract_(log_q), beta)
    else:
        loss, _, log_ratio = _js(p, q, log_q.subtract_(log_p), 1 - beta)
    # The loss's slope in q is a multiple of this log of a ratio, which then passes through the softmax.
    slope = log_ratio.subtract_((q * log_ratio).sum(-1, keepdim=True)).multiply_(q)
    return loss, slope, (1 if beta == 1 else 1 - beta) / temperature
