"""The KL divergence over a teacher's listed classes and one more, the rest. top_k.h gives the method."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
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
    p, q = merged.teacher.probability, merged.whole.probability
    target = _spread(merged.places, p[:, :-1], q) + merged.shares_of_rest * p[:, -1:]
    slopes = (q * p.sum(-1, keepdim=True) - target) * (upstream / scalar(temperature, q.dtype))
    return kl_by_row(merged.teacher, merged.student).sum(), as_dtype(slopes, dtype_of(input))


class _Merged(NamedTuple):
    teacher: Distribution  # [rows, k + 1], as is the student's.
    student: Distribution
    whole: Distribution  # The student's, over all classes.
    shares_of_rest: Tensor
    places: Tensor  # Of the slots among all the logits. An unused slot has place 0, and must add nothing there.


def _spread(places: Tensor, values: Tensor, like: Tensor) -> Tensor:
    shape = [size(like, 0), size(like, 1)]
    return reshape(sum_by(reshape(places, [-1]), reshape(values, [-1]), math.prod(shape)), shape)


def _refusing(value: Tensor, bad: Tensor, shown: Tensor, error: type[Exception], message: str) -> Tensor:
    """`value`, unless anything is `bad`."""
    if not is_eager(value):
        return checked(value, ~bad.any())
    if bad.any():
        raise error(message.format(shown.numpy()[bad.numpy()][0]))
    return value


def _merge_rest(student: Tensor, ids: Tensor, log_probs: Tensor, temperature: float) -> _Merged:
    """For matrices that are not empty."""
    used, classes = (ids != -1) & (log_probs != -math.inf), size(student, 1)
    outside = f"ids holds {{}}, outside [-1, {classes if is_eager(ids) else 'classes'})"
    ids = _refusing(ids, used & ((ids < 0) | (ids >= classes)), ids, ArgumentIndexError, outside)
    places = keep(used, ids + (positions(size(ids)) * classes).unsqueeze(1))

    def listed(values: Tensor) -> Tensor:
        return keep(used, reshape(paddle.gather(reshape(values, [-1]), reshape(places, [-1])), [-1, size(ids, 1)]))

    counts = _spread(places, used.astype(student.dtype), student)
    log_p = _refusing(
        keep(used, log_probs), listed(counts) > 1, ids, ArgumentValueError, "ids holds {} twice in one row"
    )
    p = keep(used, log_p.exp())
    mass, rounding = p.sum(-1, keepdim=True), 1e-4 - (p * log_p.clip(max=0)).sum(-1, keepdim=True) / 256
    excess = "log_probs has a row whose probabilities sum to {:f}, which is more than 1"
    mass = _refusing(mass, (mass > 1 + rounding) | (mass > 2), mass, ArgumentValueError, excess)

    whole = softmax(student, temperature)
    in_rest = whole.present & (counts < 1)
    has_rest = in_rest.any(-1, keepdim=True)
    top = keep(
        has_rest, keep(in_rest, whole.log.detach(), float(np.finfo(dtype_of(student)).min)).max(-1, keepdim=True)
    )
    weights = keep(in_rest, keep(in_rest, whole.log - top).exp())
    total = keep(has_rest, weights.sum(-1, keepdim=True), 1)
    log_rest = top + total.log()
    leaves_some = 1 - mass > keep(~has_rest | (log_rest < _LOG_OF_NOTHING), rounding)
    log_left = keep(leaves_some, 1 - mass, 1).log()

    def joined(present: tuple[Tensor, Tensor], logs: tuple[Tensor, Tensor]) -> Distribution:
        either, log = concat([each.astype(student.dtype) for each in present], 1) > 0, concat(logs, 1)
        return Distribution(either, keep(either, log.exp()), log)

    teacher = joined((used, leaves_some), (log_p, log_left))
    merged = joined((listed(whole.present.astype(student.dtype)), has_rest), (listed(whole.log), log_rest))
    return _Merged(teacher, merged, whole, weights / total, places)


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
