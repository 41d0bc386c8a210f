"""A distillation loss that includes both models' last Linear, so that the logits never exist whole."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor

from .. import _checks
from .._entry import graph_breaking
from .._errors import ArgumentIndexError, ArgumentValueError
from .._ops import kl_div as op
from .._paddle.amp import auto_cast
from .._paddle.py_layer import refuse_second_backward, refuse_second_derivative
from .._paddle.stock import keep, positions, scalar, size, widen
from .._paddle.tensors import as_dtype, device_type, dtype_of, is_eager, moved_to, wide_dtype
from ._kl_div import checked_beta, checked_mask, checked_temperature

# Enough rows for a matrix product to run at full speed, unless there are so few classes that more cost nothing.
_CHUNK_ROWS, _CHUNK_LOGITS = 256, 2**22


@dataclass
class _Objective:
    """Holds all that gets no gradient. Its rows are those of x."""

    teacher_x: Tensor
    teacher_weight: Tensor
    labels: Tensor | None
    beta: float
    temperature: float
    hard_weight: float

    def soft(self, logits: Tensor, rows: slice, mask: Tensor | None = None) -> Tensor:
        teacher = paddle.matmul(self.teacher_x[rows], self.teacher_weight)
        return op.from_logits(logits, teacher, mask, "sum", self.temperature, self.beta)

    def hard(self, logits: Tensor, rows: slice, mask: Tensor | None = None) -> Tensor:
        """Cross-entropy is the KL divergence from a teacher that is certain."""
        assert self.labels is not None
        never = paddle.full_like(logits.detach(), -math.inf)
        certain = paddle.put_along_axis(never, self.labels[rows].unsqueeze(1), 0.0, 1, broadcast=False)
        del never
        return op.from_logits(logits, certain, mask, "sum", 1.0)

    def terms(self) -> list[tuple[float, Any]]:
        shares = ((1 - self.hard_weight, self.soft), (self.hard_weight, self.hard))
        return [(share, term) for share, term in shares if share]

    def loss_and_gradient(self, logits: Tensor, rows: slice, differentiates: bool) -> tuple[Tensor, Tensor | None]:
        """Of the sum over these rows. One term's tensors are freed before the next one's are made."""
        logits.stop_gradient = not differentiates
        total, gradient = scalar(0, "float64"), None
        for share, term in self.terms():
            with paddle.enable_grad():
                loss = term(logits, rows)
                loss = loss * scalar(share, loss.dtype)
            total += loss.detach().astype("float64")
            if differentiates:
                gradient = _added(gradient, paddle.grad(loss, logits)[0])
        return total, gradient


def _added(total: Tensor | None, part: Tensor) -> Tensor:
    return part if total is None else total.add_(part)


def _plus_product(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """total + aᵀ · b in the wide type, in place."""
    if total is None or a.dtype != total.dtype:
        return _added(total, widen(paddle.matmul(a, b, transpose_x=True)))
    return total.addmm_(a.T.contiguous(), b)


class _InChunks(paddle.autograd.PyLayer):
    """The gradients are found with the loss, while each chunk's logits exist."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, objective: _Objective, needs: tuple[bool, bool]) -> Tensor:
        count, step = x.shape[0], max(_CHUNK_ROWS, _CHUNK_LOGITS // weight.shape[1])
        total, x_grads, weight_grad = scalar(0, "float64"), [], None
        for rows in (slice(first, first + step) for first in range(0, count, step)):
            loss, gradient = objective.loss_and_gradient(paddle.matmul(x[rows], weight), rows, any(needs))
            total += loss
            if needs[0]:
                x_grads.append(widen(paddle.matmul(gradient, weight, transpose_y=True)))
            if needs[1]:
                weight_grad = _plus_product(weight_grad, x[rows], gradient)
            del gradient
        ctx.objective, ctx.count, ctx.dtype = objective, count, dtype_of(x)
        ctx.grads = [paddle.concat(x_grads) if needs[0] else None, weight_grad]
        return (total / count).astype(wide_dtype(x))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        refuse_second_derivative("linear_distillation_loss")
        grads, ctx.grads, factor = ctx.grads, None, upstream / scalar(ctx.count, upstream.dtype)
        return tuple(None if grad is None else as_dtype(grad.scale_(factor), ctx.dtype) for grad in grads)


def _checked_operands(x: Tensor, weight: Tensor, teacher_x: Tensor, teacher_weight: Tensor) -> list[Tensor]:
    """In the one type that they are multiplied in."""
    given = {"x": x, "weight": weight, "teacher_x": teacher_x, "teacher_weight": teacher_weight}
    given = {name: auto_cast("linear_distillation_loss", value) for name, value in given.items()}
    dtypes = {_checks.tensor(name, value, _checks.ALL_FLOATS) for name, value in given.items()}
    if x.ndim == 0:
        raise ArgumentValueError("x must have shape [..., hidden], got []")
    _checks.shape("weight", weight, [x.shape[-1], "classes"], "x")
    _checks.shape("teacher_x", teacher_x, [*x.shape[:-1], "hidden"], "the rows of x")
    _checks.shape("teacher_weight", teacher_weight, [teacher_x.shape[-1], weight.shape[1]], "teacher_x and weight")
    if 0 in (*weight.shape, *teacher_weight.shape):
        raise ArgumentValueError(
            f"the weights must not be empty, got {list(weight.shape)} and {list(teacher_weight.shape)}"
        )
    # Only a GPU multiplies half types.
    keeps = len(dtypes) == 1 and device_type(weight) == "gpu"
    common = min(dtypes) if keeps else "float64" if "float64" in dtypes else "float32"
    if is_eager(weight):
        given = {name: moved_to(value, weight.place) for name, value in given.items()}
    return [as_dtype(value, common) for value in given.values()]


def _check_classes(labels: Tensor, classes: int) -> None:
    given = labels.numpy()
    bad = (given < 0) | (given >= classes)
    if bad.any():
        raise ArgumentIndexError(f"hard_labels holds {given[bad][0]} in a kept row, outside [0, {classes})")


def _whole(x: Tensor, weight: Tensor, objective: _Objective, mask: Tensor | None) -> Tensor:
    """For a graph, which would keep every chunk for its backward pass."""
    if mask is not None:
        x, objective.labels = (
            keep(mask.unsqueeze(1), x),
            None if objective.labels is None else keep(mask, objective.labels),
        )
    logits = paddle.matmul(x, weight)
    losses = [(share, term(logits, slice(None), mask)) for share, term in objective.terms()]
    total = sum(loss * scalar(share, loss.dtype) for share, loss in losses)
    dtype = wide_dtype(x)
    return total / (scalar(size(x), dtype) if mask is None else mask.astype(dtype).sum()).clip(min=1)


@graph_breaking("linear_distillation_loss")
def linear_distillation_loss(
    x: Tensor,
    weight: Tensor,
    teacher_x: Tensor,
    teacher_weight: Tensor,
    beta: float = 0.0,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    *,
    hard_labels: Tensor | None = None,
    hard_weight: float = 0.0,
) -> Tensor:
    """`js_div_with_logits(x @ weight, teacher_x @ teacher_weight)`, a chunk of rows at a time.

    The loss is the mean over the kept rows. Only `x` and `weight` get gradients.

    Args:
        x: The student's hidden states, `[..., H]`.
        weight: `[H, classes]`, as in `paddle.nn.Linear`. The teacher's H may differ.
        mask: Boolean or 0/1, of the shape of the rows. Dropped rows cost nothing.
        hard_labels: Each row's class. Those of dropped rows may be anything.
        hard_weight: The loss is (1 − hard_weight) · the divergence + hard_weight · the student's cross-entropy with
            `hard_labels`, at a temperature of 1.

    Examples:
        >>> x, weight = paddle.ones([3, 2]), paddle.zeros([2, 4])
        >>> hard = {"hard_labels": paddle.to_tensor([0, 1, 2]), "hard_weight": 1.0}
        >>> loss = paddle_ext.nn.functional.linear_distillation_loss(x, weight, x, weight, **hard)
        >>> round(float(loss), 4)
        1.3863
    """
    x, weight, teacher_x, teacher_weight = _checked_operands(x, weight, teacher_x, teacher_weight)
    settings = checked_beta(beta), checked_temperature(temperature), _checks.real("hard_weight", hard_weight, 0, 1)
    mask, labels = checked_mask(mask, "x", x), None
    if hard_labels is not None:
        labels = _checks.index_tensor("hard_labels", hard_labels)
        _checks.shape("hard_labels", labels, x.shape[:-1], "the rows of x")
        labels = labels.astype("int64").flatten()
    elif hard_weight:
        raise ArgumentValueError(f"hard_weight = {hard_weight} needs hard_labels, got None")
    mask = None if mask is None else op.as_flags(mask).flatten()
    x, teacher_x = x.reshape([-1, weight.shape[0]]), teacher_x.detach().reshape([-1, teacher_weight.shape[0]])
    if not is_eager(x):
        return _whole(x, weight, _Objective(teacher_x, teacher_weight.detach(), labels, *settings), mask)

    if mask is not None and x.shape[0]:
        kept = paddle.masked_select(positions(x.shape[0]), mask)
        x, teacher_x = paddle.gather(x, kept), paddle.gather(teacher_x, kept)
        labels = None if labels is None else paddle.gather(labels, kept)
    if x.shape[0] == 0:
        return widen(paddle.matmul(x, weight)).sum()
    if labels is not None and hard_weight:
        _check_classes(labels, weight.shape[1])
    objective = _Objective(teacher_x, teacher_weight.detach(), labels, *settings)
    needs = tuple(paddle.is_grad_enabled() and not value.stop_gradient for value in (x, weight))
    return refuse_second_backward("linear_distillation_loss", _InChunks.apply(x, weight, objective, needs), objective)
