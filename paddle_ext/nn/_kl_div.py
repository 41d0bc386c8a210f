"""KL and Jensen-Shannon divergences, from log-probabilities or straight from logits."""

from __future__ import annotations

import paddle
from paddle import Tensor

from .. import _checks
from .._entry import named, traceable
from .._errors import ArgumentValueError
from .._ops import kl_div as op
from .._paddle.stock import detach
from .._paddle.tensors import as_dtype

_REDUCTIONS = ("mean", "sum", "none", "batchmean")
_LEAST_BETA = 1e-20  # Below it, float32 cannot hold the mixture.


def _reduction(reduction: str | None, choices: tuple[str, ...] = _REDUCTIONS) -> str:
    return str(_checks.choice("reduction", "none" if reduction is None else reduction, choices))


def _pair(input: Tensor, label: Tensor, label_grad: bool) -> tuple[Tensor, Tensor]:
    """Checks and promotes. A half label beside a float32 input stays as it is, since the kernels read it."""
    input_dtype = _checks.tensor("input", input, _checks.ALL_FLOATS)
    label_dtype = _checks.tensor("label", label, _checks.ALL_FLOATS)
    _checks.shape("label", label, input.shape, "input")
    if not _checks.flag("label_grad", label_grad) and not label.stop_gradient:
        label = label.detach()
    if "float64" in (input_dtype, label_dtype):
        return as_dtype(input, "float64"), as_dtype(label, "float64")
    return input if input_dtype == label_dtype else as_dtype(input, "float32"), label


def checked_beta(beta: float) -> float:
    checked = _checks.real("beta", beta, 0, 1)
    if 0 < checked < _LEAST_BETA:
        raise ArgumentValueError(f"beta must be 0 or at least {_LEAST_BETA}, got {beta}")
    return checked


def checked_temperature(temperature: float) -> float:
    return _checks.real("temperature", temperature, 1e-30, 1e30)


def checked_mask(mask: Tensor | None, name: str, rows: Tensor) -> Tensor | None:
    if mask is None:
        return None
    _checks.tensor("mask", mask, ("bool", "uint8", "int8", "int16", *_checks.INDICES, *_checks.ALL_FLOATS))
    _checks.shape("mask", mask, rows.shape[:-1], f"the rows of {name}")
    return mask.detach()


def checked_top_k(ids: Tensor, log_probs: Tensor, name: str, rows: Tensor) -> tuple[Tensor, Tensor]:
    _checks.tensor("ids", ids, _checks.INDICES)
    _checks.shape("ids", ids, [*rows.shape[:-1], "k"], f"the rows of {name}")
    _checks.tensor("log_probs", log_probs, _checks.ALL_FLOATS)
    _checks.shape("log_probs", log_probs, ids.shape, "ids")
    return ids, detach(log_probs)


def _row_options(
    input: Tensor, mask: Tensor | None, reduction: str | None, temperature: float
) -> tuple[Tensor | None, str, float]:
    if input.ndim == 0:
        raise ArgumentValueError("input must have an axis of classes, got shape []")
    mask, reduction = checked_mask(mask, "input", input), _reduction(reduction, ("mean", "sum", "none"))
    return mask, reduction, checked_temperature(temperature)


@traceable("kl_div")
def kl_div(
    input: Tensor,
    label: Tensor,
    reduction: str | None = "mean",
    log_target: bool = False,
    name: str | None = None,
    *,
    label_grad: bool = False,
) -> Tensor:
    """Computes `p · (log p − input)`, which is 0 where `p` is 0. In a captured graph it emits stock ops only.

    Args:
        input: Log-probabilities.
        label: `p`, or `log p` if `log_target`, of the input's shape.
        reduction: "mean" over all elements, "batchmean" (the sum over the first axis's size), "sum" or "none".
        label_grad: Whether the label gets a gradient. As in stock Paddle, by default it does not.

    Examples:
        >>> input, label = paddle.to_tensor([-1.0]), paddle.to_tensor([-0.5])
        >>> round(float(paddle_ext.nn.functional.kl_div(input, label, log_target=True)), 5)
        0.30327
    """
    # Before Paddle 3, the fourth argument was the name.
    logarithmic = not isinstance(log_target, str) and _checks.flag("log_target", log_target)
    input, label = _pair(input, label, label_grad)
    return op.kl_div(input, label, _reduction(reduction), logarithmic)


@traceable("kl_div_with_logits")
def kl_div_with_logits(
    input: Tensor,
    label: Tensor,
    temperature: float = 1.0,
    reduction: str | None = "mean",
    mask: Tensor | None = None,
    name: str | None = None,
    *,
    label_grad: bool = False,
) -> Tensor:
    """Computes KL(softmax(label / T) ‖ softmax(input / T)) over the last axis, with no T² factor.

    Args:
        input: The student's logits. −inf where the label is finite gives +inf.
        label: The teacher's logits, of the input's shape. −inf marks a class that has no probability.
        temperature: T.
        reduction: "mean" over the kept rows (0 if there are none), "sum", or "none" for a value per row.
        mask: Boolean or 0/1, of the shape of the rows. Dropped rows are never read.
        label_grad: Whether the label gets a gradient.

    Examples:
        >>> student, teacher = paddle.to_tensor([[0.0, 0.0]]), paddle.to_tensor([[0.0, -float("inf")]])
        >>> round(float(paddle_ext.nn.functional.kl_div_with_logits(student, teacher)), 5)
        0.69315
    """
    input, label = _pair(input, label, label_grad)
    return op.from_logits(input, label, *_row_options(input, mask, reduction, temperature))


@traceable("js_div_with_logits")
def js_div_with_logits(
    input: Tensor,
    label: Tensor,
    beta: float = 0.5,
    temperature: float = 1.0,
    reduction: str | None = "mean",
    mask: Tensor | None = None,
    name: str | None = None,
    *,
    label_grad: bool = False,
) -> Tensor:
    """The generalised Jensen-Shannon divergence, β·KL(p‖m) + (1 − β)·KL(q‖m), where m = β·p + (1 − β)·q.

    p = softmax(label / T) is the teacher's distribution, and q = softmax(input / T) the student's. The other arguments
    are those of `kl_div_with_logits`.

    Args:
        beta: In [0, 1]. As in TRL and Liger, 0 means KL(p‖q), and 1 means the reverse, KL(q‖p).

    Examples:
        >>> student, teacher = paddle.to_tensor([[0.0, -float("inf")]]), paddle.to_tensor([[-float("inf"), 0.0]])
        >>> round(float(paddle_ext.nn.functional.js_div_with_logits(student, teacher)), 5)
        0.69315
    """
    input, label = _pair(input, label, label_grad)
    return op.from_logits(input, label, *_row_options(input, mask, reduction, temperature), checked_beta(beta))


@traceable("kl_div_with_top_k")
def kl_div_with_top_k(
    input: Tensor,
    ids: Tensor,
    log_probs: Tensor,
    temperature: float = 1.0,
    reduction: str | None = "mean",
    mask: Tensor | None = None,
    name: str | None = None,
) -> Tensor:
    """The KL divergence from a teacher of which only k classes are known, as when it is stored or remote.

    It is taken over those classes and one more, which holds the rest of each distribution. So it is 0 when
    softmax(input / T) agrees with the teacher. The other arguments are those of `kl_div_with_logits`.

    Args:
        ids: `[..., k]`, distinct within a row. −1 marks an unused slot.
        log_probs: The teacher's for those classes, already at the temperature. −inf also marks an unused slot.
            They get no gradient.

    Examples:
        >>> ids, log_probs = paddle.to_tensor([[2, -1]]), paddle.to_tensor([[0.0, 0.0]])
        >>> round(float(paddle_ext.nn.functional.kl_div_with_top_k(paddle.zeros([1, 4]), ids, log_probs)), 4)
        1.3863
    """
    _checks.tensor("input", input, _checks.ALL_FLOATS)
    options = _row_options(input, mask, reduction, temperature)
    ids, log_probs = checked_top_k(ids, log_probs, "input", input)
    return op.with_top_k(input, ids, log_probs, *options)


class KLDivLoss(paddle.nn.Layer):
    """`kl_div` as a layer.

    Examples:
        >>> loss = paddle_ext.nn.KLDivLoss("sum", log_target=True)
        >>> float(loss(paddle.to_tensor([-1.0, -2.0]), paddle.to_tensor([0.0, -float("inf")])))
        1.0
    """

    @named("KLDivLoss")
    def __init__(self, reduction: str | None = "mean", log_target: bool = False, *, label_grad: bool = False) -> None:
        super().__init__()
        self.reduction = _reduction(reduction)
        self.log_target = _checks.flag("log_target", log_target)
        self.label_grad = _checks.flag("label_grad", label_grad)

    def forward(self, input: Tensor, label: Tensor) -> Tensor:
        """See `kl_div`."""
        return kl_div(input, label, self.reduction, self.log_target, label_grad=self.label_grad)

    def extra_repr(self) -> str:
        return f"reduction={self.reduction}, log_target={self.log_target}"
