"""Batch normalisation of a [rows, channels] matrix, with its statistics in float64."""

from __future__ import annotations

from typing import NamedTuple

import paddle
from paddle import Tensor

from .._paddle import as_dtype, dtype_of, wide_dtype
from .._paddle.stock import scalar, size
from . import kernels


class Normalised(NamedTuple):
    out: Tensor
    next_mean: Tensor
    next_variance: Tensor


def moments(x: Tensor) -> Tensor:
    """[2, channels] in float64: the means and biased variances, or zeros if there are no rows."""
    if not kernels.can_run(x):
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
    if not kernels.can_run(mean):
        return _batch_norm_twin(x, weight, bias, mean, variance, epsilon, momentum, batch_statistics)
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


def _moments_twin(x: Tensor) -> tuple[Tensor, Tensor]:
    wide, rows = as_dtype(x, "float64"), scalar(size(x), "float64").clip(min=1)
    mean = wide.sum(0) / rows
    return mean, (wide - mean).square().sum(0) / rows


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
