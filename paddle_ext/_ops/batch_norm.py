"""Batch normalisation of a [rows, channels] matrix, with its statistics in float64."""

from __future__ import annotations

from typing import Any, NamedTuple

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from .._paddle.stock import scalar, size
from .._paddle.tensors import as_dtype, device_type, dtype_of, is_eager, wide_dtype
from . import kernels

# What Paddle's dense kernel is given: the largest epsilon, rows that a CPU sums one by one, and mean over deviation.
_STOCK_EPSILON, _STOCK_ROWS, _STOCK_OFFSET = 1e-3, 2**18, 4
_unbiased: dict[str, bool] = {}


class Normalised(NamedTuple):
    out: Tensor
    next_mean: Tensor
    next_variance: Tensor


def moments(x: Tensor) -> Tensor:
    """[2, channels] in float64: the means and biased variances, or zeros if there are no rows."""
    if not kernels.can_run("batch_norm", x):
        return paddle.stack(_moments_twin(x.detach()))
    return kernels.call("batch_norm_moments", x.detach())[0]


def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    epsilon: float,
    momentum: float = 1.0,
    batch_statistics: bool = False,
) -> Normalised:
    """`mean` and `variance` are the running statistics, which this leaves as they are. Only x may be of a half type."""
    if not kernels.can_run("batch_norm", mean):
        arguments = x, weight, bias, mean, variance, epsilon, momentum, batch_statistics
        return _try_stock_kernel(*arguments) or _batch_norm_twin(*arguments)
    out, *statistics = kernels.call(
        "batch_norm",
        x,
        kernels.optional(weight, x),
        kernels.optional(bias, x),
        mean,
        variance,
        epsilon=kernels.real(epsilon),
        momentum=kernels.real(momentum),
        batch_statistics=batch_statistics,
        needs_grad=kernels.needs_grad(x, weight, bias),
    )
    _, next_mean, next_variance = kernels.constants(statistics)
    return Normalised(out, next_mean, next_variance)


def try_inference(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, epsilon: float) -> Tensor | None:
    """A short cut by the running statistics, for arguments that have not been checked."""
    attributes = {"epsilon": kernels.real(epsilon), "momentum": 0, "batch_statistics": False, "needs_grad": 0}
    outputs = kernels.try_unchecked("batch_norm", (x, weight, bias, mean, variance), attributes)
    return outputs[0] if outputs else None


def _moments_twin(x: Tensor) -> tuple[Tensor, Tensor]:
    wide, rows = as_dtype(x, "float64"), scalar(size(x), "float64").clip(min=1)
    mean = wide.sum(0) / rows
    return mean, (wide - mean).square().sum(0) / rows


def _stock_variance_is_unbiased(like: Tensor) -> bool:
    """Which variance Paddle's kernel records differs from device to device."""
    if (device := str(like.place)) not in _unbiased:
        x, mean, variance = (paddle.to_tensor(each, place=like.place) for each in ([[0.0], [2.0]], [0.0], [0.0]))
        F.batch_norm(x, mean, variance, paddle.ones_like(mean), paddle.zeros_like(mean), training=True, momentum=0.0)
        _unbiased[device] = variance.item() > 1.5
    return _unbiased[device]


def _try_stock_kernel(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    epsilon: float,
    momentum: float,
    batch_statistics: bool,
) -> Normalised | None:
    """Paddle's dense kernel is 45 times as fast as the twin. None where it would refuse, or its rounding would show."""
    if not is_eager(x) or weight is None or bias is None or not 0 < epsilon <= _STOCK_EPSILON or 0 in x.shape:
        return None
    rows = x.shape[0]
    if rows < 2 or x.dtype != mean.dtype or (batch_statistics and rows > _STOCK_ROWS and device_type(x) == "cpu"):
        return None
    used = (paddle.zeros_like(mean), paddle.zeros_like(variance)) if batch_statistics else (mean, variance)
    options = {"training": True, "momentum": 0.0, "epsilon": epsilon, "use_global_stats": not batch_statistics}
    copies = used if batch_statistics else [each.detach().clone() for each in used]  # Backward reads them later.
    out = F.batch_norm(x, *copies, weight, bias, **options)
    if not (used[0].numpy() ** 2 <= _STOCK_OFFSET**2 * used[1].numpy()).all():
        return None
    if not batch_statistics:
        return Normalised(out, mean, variance)
    correction = (rows - 1) / rows if _stock_variance_is_unbiased(x) else 1
    share = scalar(1 - momentum, mean.dtype)
    return Normalised(out, mean.lerp(used[0], share), variance.lerp(used[1] * correction, share))


def _batch_norm_twin(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    epsilon: float,
    momentum: float,
    batch_statistics: bool,
) -> Normalised:
    running = (as_dtype(mean, "float64"), as_dtype(variance, "float64"))
    wide = as_dtype(x, "float64")
    used = _moments_twin(wide) if batch_statistics else running
    out = as_dtype((wide - used[0]) / (used[1] + scalar(epsilon, "float64")).sqrt(), wide_dtype(x))
    out = out if weight is None else out * weight
    share = scalar(1 - momentum, "float64") * scalar(size(x), "float64").clip(max=1)  # Nothing, if there are no rows.
    next_mean, next_variance = (
        as_dtype((1 - share) * old + share * new.detach(), dtype_of(mean)) for old, new in zip(running, used)
    )
    return Normalised(as_dtype(out if bias is None else out + bias, dtype_of(x)), next_mean, next_variance)
