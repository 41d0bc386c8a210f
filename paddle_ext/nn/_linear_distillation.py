"""A distillation loss that includes both models' last Linear, so that the logits never exist whole."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from .. import _checks
from .._entry import graph_breaking
from .._errors import ArgumentIndexError, ArgumentTypeError, ArgumentValueError
from .._ops import kl_div as op
from .._paddle.amp import auto_cast
from .._paddle.autograd import with_gradients
from .._paddle.stock import detach, keep, positions, scalar, size, widen
from .._paddle.tensors import as_dtype, device_type, dtype_of, is_eager, moved_to, wide_dtype
from ._kl_div import checked_beta, checked_mask, checked_temperature, checked_top_k

_NAME = "linear_distillation_loss"
# Enough rows for a matrix product to run at full speed, unless there are so few classes that more cost nothing.
_CHUNK_ROWS, _CHUNK_LOGITS = 256, 2**22
# Three tensors of a chunk's size exist at once, and together they should be smaller than the whole logits.
_LEAST_CHUNKS, _LEAST_LOGITS = 4, 2**17


class _Head(NamedTuple):
    """A model's hidden states and its last Linear."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    softcap: float | None
    transposed: bool

    def classes(self) -> Any:
        return size(self.weight, 0 if self.transposed else 1)

    def logits(self) -> Tensor:
        return op.multiply(self.x, self.weight, self.transposed, self.bias, self.softcap or 0)


class _Objective(NamedTuple):
    """Holds all that gets no gradient. Its rows are those of x."""

    teacher: _Head | None
    top_k: tuple[Tensor, Tensor] | None
    labels: Tensor | None  # [rows, 1]
    beta: float
    temperature: float
    hard_weight: float

    def with_rows(self, choose: Callable[[Tensor], Tensor]) -> _Objective:
        return self._replace(
            teacher=self.teacher and self.teacher._replace(x=choose(self.teacher.x)),
            top_k=self.top_k and (choose(self.top_k[0]), choose(self.top_k[1])),
            labels=None if self.labels is None else choose(self.labels),
        )

    def _lists(self) -> Iterator[tuple[float, Tensor, Tensor, float]]:
        """Each term's share, ids, log-probabilities and temperature. A hard label lists one class, as certain."""
        if self.top_k and self.hard_weight < 1:
            yield 1 - self.hard_weight, *self.top_k, self.temperature
        if self.labels is not None and self.hard_weight:
            yield self.hard_weight, self.labels, paddle.zeros_like(self.labels, "float32"), 1.0

    def loss(self, logits: Tensor, mask: Tensor | None = None) -> Tensor:
        """Summed over the rows."""
        terms = [
            (share, op.with_top_k(logits, ids, log_probs, mask, "sum", temperature))
            for share, ids, log_probs, temperature in self._lists()
        ]
        if self.teacher and self.hard_weight < 1:
            soft = op.from_logits(logits, self.teacher.logits(), mask, "sum", self.temperature, self.beta)
            terms.insert(0, (1 - self.hard_weight, soft))
        return _weighted_sum(terms)

    def loss_and_slopes(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """`loss`, and its gradient. The teacher's logits are freed before a second gradient is made."""
        terms, total = [], None
        if self.teacher and (share := 1 - self.hard_weight):
            loss, total = op.slopes_from_logits(logits, self.teacher.logits(), self.temperature, self.beta, share)
            terms.append((share, loss))
        for share, ids, log_probs, temperature in self._lists():
            loss, slopes = op.slopes_with_top_k(logits, ids, log_probs, temperature, share)
            terms.append((share, loss))
            total = slopes if total is None else total.add_(slopes)
        return _weighted_sum(terms), total


def _weighted_sum(terms: list[tuple[float, Tensor]]) -> Tensor:
    return functools.reduce(paddle.add, [loss * scalar(share, loss.dtype) for share, loss in terms])


class _Gradients:
    """Those of a head that are wanted, summed chunk by chunk while each chunk's logits exist."""

    def __init__(self, head: _Head) -> None:
        self.wanted = [paddle.is_grad_enabled() and v is not None and not v.stop_gradient for v in head[:3]]
        self.x_parts: list[Tensor] = []
        self.weight: Tensor | None = None
        self.bias: Tensor | None = None

    def add(self, head: _Head, objective: _Objective) -> Tensor:
        """Returns the chunk's loss."""
        logits = head.logits()
        if not any(self.wanted):
            return objective.loss(logits)
        loss, slopes = objective.loss_and_slopes(logits)
        if head.softcap:  # The slope of c · tanh(z / c) is 1 − tanh².
            tanh = logits.divide_(scalar(head.softcap, logits.dtype))
            slopes.multiply_(tanh.multiply_(tanh).scale_(-1, 1))
        if self.wanted[0]:
            self.x_parts.append(widen(op.multiply(slopes, head.weight, not head.transposed)))
        if self.wanted[1]:
            self.weight = op.plus_product(self.weight, *((slopes, head.x) if head.transposed else (head.x, slopes)))
        if self.wanted[2]:
            self.bias = op.plus_product(self.bias, paddle.ones([len(slopes), 1], slopes.dtype), slopes)
        return loss


def _in_chunks(student: _Head, objective: _Objective, divisor: int) -> Tensor:
    count, classes = len(student.x), student.classes()
    least = min(_LEAST_CHUNKS, count, count * classes // _LEAST_LOGITS)
    chunks = max(least, -(-count // max(_CHUNK_ROWS, _CHUNK_LOGITS // classes)))
    gradients, total = _Gradients(student), scalar(0, "float64")
    with paddle.no_grad():
        for chunk in range(chunks):  # Of nearly one size, so that each takes over the last one's memory.
            part = operator.itemgetter(slice(count * chunk // chunks, count * (chunk + 1) // chunks))
            total += gradients.add(student._replace(x=part(student.x)), objective.with_rows(part)).astype("float64")
    small = [(student.x, paddle.concat(gradients.x_parts))] if gradients.x_parts else []
    small += [] if gradients.bias is None else [(student.bias, gradients.bias)]
    large = None if gradients.weight is None else (student.weight, gradients.weight)
    return with_gradients(_NAME, total.astype(wide_dtype(student.x)), divisor, small, large)


def _whole(student: _Head, objective: _Objective, mask: Tensor | None, reduction: str) -> Tensor:
    """For a graph, which would keep every chunk for its backward pass."""
    if mask is not None:
        student = student._replace(x=keep(mask.unsqueeze(1), student.x))
    if objective.labels is not None:  # The top-k loss would pass over a label of −1, which is as wrong as −2.
        objective = objective._replace(labels=keep(objective.labels != -1, objective.labels, -2))
    total = objective.loss(student.logits(), mask)
    if reduction == "sum":
        return total
    kept = scalar(size(student.x)) if mask is None else mask.astype("int64").sum()
    return total / kept.clip(min=1).astype(total.dtype)


def _checked_head(prefix: str, head: _Head, like: _Head | None = None) -> _Head:
    """`like` is the student's, where this is the teacher's."""
    x, weight, bias = (auto_cast(_NAME, value) for value in head[:3])
    for name, value in {"x": x, "weight": weight, **({} if bias is None else {"bias": bias})}.items():
        _checks.tensor(prefix + name, value, _checks.ALL_FLOATS)
    if like:
        _checks.shape("teacher_x", x, [*like.x.shape[:-1], "hidden"], "the rows of x")
    elif x.ndim == 0:
        raise ArgumentValueError("x must have shape [..., hidden], got []")
    order = -1 if head.transposed else 1
    sizes = [x.shape[-1], like.weight.shape[::order][1] if like else "classes"]
    _checks.shape(f"{prefix}weight", weight, sizes[::order], "teacher_x and weight" if like else "x")
    if 0 in weight.shape:
        raise ArgumentValueError(f"{prefix}weight must not be empty, got shape {list(weight.shape)}")
    if bias is not None:
        _checks.shape(f"{prefix}bias", bias, weight.shape[::order][1:], f"the classes of {prefix}weight")
    softcap = None if head.softcap is None else _checks.real(f"{prefix}softcap", head.softcap, 1e-30, 1e30)
    return _Head(x, weight, bias, softcap, head.transposed)


def _checked_teacher(teacher: _Head, student: _Head, top_k: Any, beta: float, hard_weight: float) -> _Head | None:
    names = ("teacher_x", "teacher_weight", "teacher_bias", "teacher_softcap")
    given = [name for name, value in zip(names, teacher) if value is not None]
    if top_k is not None and given:
        raise ArgumentValueError(f"top_k takes the teacher's place, but {given[0]} was given too")
    if top_k is not None and beta:
        raise ArgumentValueError(f"top_k needs beta = 0, got {beta}")
    if top_k is None and not given and hard_weight < 1:
        raise ArgumentValueError(f"hard_weight = {hard_weight} needs top_k, or teacher_x and teacher_weight, got None")
    if not given:
        return None
    if missing := [name for name in names[:2] if name not in given]:
        raise ArgumentValueError(f"{given[0]} needs {missing[0]}, got None")
    teacher = _checked_head("teacher_", teacher, student)
    x, weight, bias = (None if value is None else detach(value) for value in teacher[:3])
    return teacher._replace(x=x, weight=weight, bias=bias)


def _ready_to_multiply(student: _Head, teacher: _Head | None) -> tuple[_Head, _Head | None]:
    """In one type, on the device of the student's weight, and with x as a matrix."""
    dtypes = {dtype_of(value) for head in (student, teacher) if head for value in head[:3] if value is not None}
    keeps = len(dtypes) == 1 and device_type(student.weight) == "gpu"  # Only a GPU multiplies half types.
    dtype = min(dtypes) if keeps else "float64" if "float64" in dtypes else "float32"

    def here(value: Tensor) -> Tensor:
        return moved_to(value, student.weight.place).contiguous() if is_eager(value) else value

    def ready(head: _Head) -> _Head:
        return head._replace(
            x=as_dtype(here(head.x), dtype).reshape([-1, head.weight.shape[head.transposed]]),
            weight=op.as_factor(here(head.weight), dtype),
            bias=None if head.bias is None else as_dtype(here(head.bias), dtype),
        )

    return ready(student), teacher and ready(teacher)


def _checked_pair(top_k: Any, x: Tensor) -> tuple[Tensor, Tensor] | None:
    if top_k is None:
        return None
    if not isinstance(top_k, (tuple, list)) or len(top_k) != 2:
        raise ArgumentTypeError(f"top_k must be a pair (ids, log_probs), got {type(top_k).__name__}")
    ids, log_probs = checked_top_k(top_k[0], top_k[1], "x", x)
    shape = [math.prod(size(x, axis) for axis in range(x.ndim - 1)), size(ids, ids.ndim - 1)]
    return ids.reshape(shape), log_probs.reshape(shape)


def _check_classes(labels: Tensor, classes: int) -> None:
    given = labels.numpy()
    bad = (given < 0) | (given >= classes)
    if bad.any():
        raise ArgumentIndexError(f"hard_labels holds {given[bad][0]} in a kept row, outside [0, {classes})")


@graph_breaking(_NAME)
def linear_distillation_loss(
    x: Tensor,
    weight: Tensor,
    teacher_x: Tensor | None = None,
    teacher_weight: Tensor | None = None,
    beta: float = 0.0,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    *,
    hard_labels: Tensor | None = None,
    hard_weight: float = 0.0,
    top_k: tuple[Tensor, Tensor] | None = None,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    transpose_weight: bool = False,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """`js_div_with_logits(x @ weight, teacher_x @ teacher_weight)`, a chunk of rows at a time.

    Only `x`, `weight` and `bias` get gradients.

    Args:
        x: The student's hidden states, `[..., H]`.
        weight: `[H, classes]`, as in `paddle.nn.Linear`. The teacher's H may differ.
        mask: Boolean or 0/1, of the shape of the rows. Dropped rows cost nothing.
        hard_labels: Each row's class. Those of dropped rows may be anything.
        hard_weight: The loss is (1 − hard_weight) · the divergence + hard_weight · the student's cross-entropy with
            `hard_labels`, at a temperature of 1. At 1, no teacher is needed.
        top_k: In the teacher's place, its `(ids, log_probs)` as `kl_div_with_top_k` takes them. `beta` must be 0.
        bias: `[classes]`.
        softcap: With c, the logits are c · tanh((x · weight + bias) / c), before the temperature.
        transpose_weight: Both weights are `[classes, H]`, as tied embeddings are.
        ignore_index: A row with this hard label is dropped from both terms.
        reduction: "mean" over the kept rows, or "sum".

    Examples:
        >>> x, weight = paddle.ones([3, 2]), paddle.zeros([2, 4])
        >>> hard = {"hard_labels": paddle.to_tensor([0, -100, 2]), "hard_weight": 1.0}
        >>> round(float(paddle_ext.nn.functional.linear_distillation_loss(x, weight, **hard)), 4)
        1.3863
    """
    settings = checked_beta(beta), checked_temperature(temperature), _checks.real("hard_weight", hard_weight, 0, 1)
    transposed = _checks.flag("transpose_weight", transpose_weight)
    reduction = _checks.choice("reduction", reduction, ("mean", "sum"))
    ignore_index = _checks.integer("ignore_index", ignore_index, -(2**53), 2**53)
    student = _checked_head("", _Head(x, weight, bias, softcap, transposed))
    given = _Head(teacher_x, teacher_weight, teacher_bias, teacher_softcap, transposed)
    teacher, top_k = _checked_teacher(given, student, top_k, settings[0], settings[2]), _checked_pair(top_k, x)
    mask, labels = checked_mask(mask, "x", x), None
    mask = None if mask is None else op.as_flags(mask).flatten()
    if hard_labels is not None:
        labels = _checks.index_tensor("hard_labels", hard_labels)
        _checks.shape("hard_labels", labels, x.shape[:-1], "the rows of x")
        labels = labels.astype("int64").reshape([-1, 1])
        counted = labels.flatten() != ignore_index
        mask = counted if mask is None else mask & counted
    elif hard_weight:
        raise ArgumentValueError(f"hard_weight = {hard_weight} needs hard_labels, got None")
    student, teacher = _ready_to_multiply(student, teacher)
    objective = _Objective(teacher, top_k, labels, *settings)
    if not is_eager(x):
        return _whole(student, objective, mask, reduction)

    if mask is not None and len(mask) and not mask.all():
        kept = functools.partial(paddle.gather, index=paddle.masked_select(positions(len(mask)), mask))
        student, objective = student._replace(x=kept(student.x)), objective.with_rows(kept)
    if len(student.x) == 0:
        return sum(widen(value.flatten()[:0]).sum() for value in student[:3] if value is not None)
    if objective.labels is not None and hard_weight:
        _check_classes(objective.labels, student.classes())
    return _in_chunks(student, objective, len(student.x) if reduction == "mean" else 1)
