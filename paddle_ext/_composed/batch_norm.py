"""Batch normalisation of a [rows, channels] matrix, with its statistics in float64."""

from __future__ import annotations

import paddle
from paddle import Tensor

from .._checks import as_dtype, dtype_of
from .common import scalar, size


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    wide, rows = as_dtype(x, "float64"), scalar(size(x), "float64").clip(min=1)
    mean = wide.sum(0) / rows
    return mean, (wide - mean).square().sum(0) / rows


def batch_norm_moments(x: Tensor) -> Tensor:
    return paddle.stack(_moments(x.detach()))


def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    epsilon: float,
    momentum: float = 1.0,
    batch_statistics: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    running = (as_dtype(mean, "float64"), as_dtype(variance, "float64"))
    used = _moments(x) if batch_statistics else running
    out = as_dtype((as_dtype(x, "float64") - used[0]) / (used[1] + scalar(epsilon, "float64")).sqrt(), dtype_of(x))
    out = out if weight is None else out * weight
    share = scalar(1 - momentum, "float64") * scalar(size(x), "float64").clip(max=1)
    next_mean, next_variance = (
        as_dtype((1 - share) * old + share * new.detach(), dtype_of(mean)) for old, new in zip(running, used)
    )
    return out if bias is None else out + bias, next_mean, next_variance
