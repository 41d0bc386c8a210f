"""The KL divergence over a teacher's listed classes and one more, the rest. top_k.h gives the method."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from ..._errors import ArgumentIndexError, ArgumentValueError
from ..._paddle.stock import (
    append,
    checked,
    concat,
    keep,
    positions,
    reshape,
    scalar,
    size,
    span,
    sum_by,
    widen,
    without_last,
)
from ..._paddle.tensors import as_dtype, dtype_of, is_eager, wide_dtype
from .. import kernels
from .losses import Distribution, kl_by_row, mask_for, reduced, softmax

_LOG_OF_NOTHING = -745


def with_top_k(
    input: Tensor, ids: Tensor, log_probs: Tensor, mask: Tensor | None, reduction: str, temperature: float
) -> Tensor:
    has_kernel, log_probs = kernels.can_run("kl_div", input), as_dtype(log_probs, wide_dtype(input))
    mask = mask_for(input, mask, has_kernel)
    if not has_kernel:
        return _top_k_twin(input, ids, log_probs, mask, reduction, temperature)
    needs_grad = kernels.needs_grad(input, None, None, mask)
    options = {"reduction": reduction, "temperature": kernels.real(temperature), "needs_grad": needs_grad}
    loss, *saved = kernels.call("kl_div_with_top_k", input, ids, log_probs, mask, **options)
    kernels.constants(saved)
    return loss


def slopes_with_top_k(
    input: Tensor, ids: Tensor, log_probs: Tensor, temperature: float, factor: float
) -> tuple[Tensor, Tensor]:
    """As `slopes_from_logits`."""
    log_probs, upstream = as_dtype(log_probs, wide_dtype(input)), scalar(factor, wide_dtype(input))
    if kernels.can_run("kl_div", input):
        options = {"reduction": "sum", "temperature": kernels.real(temperature), "needs_grad": 1}
        loss, summaries = kernels.call("kl_div_with_top_k", input, ids, log_probs, None, **options)
        inputs = input, ids, log_probs, None, summaries, upstream
        return loss, kernels.call("kl_div_with_top_k_slopes", *inputs, **options)[0]
    merged = _merge_rest(widen(input), ids.astype("int64"), log_probs, temperature)
    p, q = merged.teacher.probability, merged.student.probability
    by_class = (q * p.sum(-1, keepdim=True) - p) * (upstream / scalar(temperature, q.dtype))
    slopes = _plus_listed(merged.weights * (by_class[:, -1:] / merged.total), merged.places, by_class[:, :-1])
    return kl_by_row(merged.teacher, merged.student).sum(), as_dtype(slopes, dtype_of(input))


class _Merged(NamedTuple):
    teacher: Distribution  # [rows, k + 1], as is the student's.
    student: Distribution
    weights: Tensor  # Of the classes in the rest. Their sum is `total`.
    total: Tensor
    places: Tensor  # Of the slots among all the logits. An unused slot has place 0, and must add nothing there.


def _plus_listed(matrix: Tensor, places: Tensor, values: Tensor) -> Tensor:
    flat = sum_by(places, reshape(values, [-1]), None, onto=reshape(matrix, [-1]))
    return reshape(flat, [size(matrix, 0), size(matrix, 1)])


def _refusing(value: Tensor, bad: Tensor, shown: Tensor, error: type[Exception], message: str) -> Tensor:
    """`value`, unless anything is `bad`."""
    if not is_eager(value):
        return checked(value, ~bad.any())
    if bad.any():
        raise error(message.format(shown.numpy()[bad.numpy()][0]))
    return value


def _checked_teacher(ids: Tensor, log_probs: Tensor, used: Tensor, classes: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The log-probabilities with 0 for unused slots, their probabilities' sum, and how far rounding can move that."""
    outside = f"ids holds {{}}, outside [-1, {classes if is_eager(ids) else 'classes'})"
    log_p = _refusing(keep(used, log_probs), used & ((ids < 0) | (ids >= classes)), ids, ArgumentIndexError, outside)
    ordered = concat([paddle.sort(keep(used, ids, -1)), paddle.full_like(span(ids, 0, 1, 1), -1)], 1)
    earlier, later = span(ordered, 0, -1, 1), span(ordered, 1, None, 1)
    repeats = (earlier == later) & (later >= 0)
    log_p = _refusing(log_p, repeats, later, ArgumentValueError, "ids holds {} twice in one row")
    p = keep(used, log_p.exp())
    mass, rounding = p.sum(-1, keepdim=True), 1e-4 - (p * log_p.clip(max=0)).sum(-1, keepdim=True) / 256
    excess = "log_probs has a row whose probabilities sum to {:f}, which is more than 1"
    return log_p, _refusing(mass, (mass > 1 + rounding) | (mass > 2), mass, ArgumentValueError, excess), rounding


def _merge_rest(student: Tensor, ids: Tensor, log_probs: Tensor, temperature: float) -> _Merged:
    """For matrices that are not empty."""
    used, classes, heat = (ids != -1) & (log_probs != -math.inf), size(student, 1), scalar(temperature, student.dtype)
    log_p, mass, rounding = _checked_teacher(ids, log_probs, used, classes)
    places = reshape(keep(used, ids + (positions(size(ids)) * classes).unsqueeze(1)), [-1])
    listed = keep(used, reshape(paddle.gather(reshape(student, [-1]), places), [-1, size(ids, 1)]), -math.inf)

    rest = _plus_listed(student, places, keep(~used, paddle.zeros_like(log_p), -math.inf))
    rest_max = rest.detach().max(-1, keepdim=True)
    has_rest = rest_max != -math.inf
    weights = ((rest - keep(has_rest, rest_max)) / heat).exp()
    total = keep(has_rest, weights.sum(-1, keepdim=True), 1)
    largest = paddle.maximum(listed.detach().max(-1, keepdim=True), rest_max)
    largest = keep(largest > -math.inf, largest)
    merged = softmax(concat([listed - largest, rest_max - largest + heat * total.log()], 1), temperature)

    leaves_some = 1 - mass > keep(~has_rest | (span(merged.log, -1, None, 1) < _LOG_OF_NOTHING), rounding)
    present = concat([each.astype(student.dtype) for each in (used, leaves_some)], 1) > 0
    log = concat([log_p, keep(leaves_some, 1 - mass, 1).log()], 1)
    teacher = Distribution(present, keep(present, log.exp()), log)
    return _Merged(teacher, merged, weights, keep(has_rest, total, math.inf), places)


def _top_k_twin(
    input: Tensor, ids: Tensor, log_probs: Tensor, mask: Tensor | None, reduction: str, temperature: float
) -> Tensor:
    student, ids = widen(input), ids.astype("int64")
    if mask is not None:
        student, ids = keep(mask.unsqueeze(-1), student), keep(mask.unsqueeze(-1), ids, -1)
    shape = [size(input, axis) for axis in range(input.ndim - 1)]
    rows = math.prod(shape)

    def with_spare_row(value: Tensor, fill: float) -> Tensor:
        """Many stock ops fail on empty tensors."""
        matrix = reshape(value, [rows, size(value, value.ndim - 1)])
        return append(append(matrix, fill, 1) if value.shape[-1] == 0 else matrix, fill)

    parts = with_spare_row(student, 0), with_spare_row(ids, -1), with_spare_row(log_probs, 0)
    merged = _merge_rest(*parts, temperature)
    return reduced(reshape(without_last(kl_by_row(merged.teacher, merged.student)), shape), input, mask, reduction)
