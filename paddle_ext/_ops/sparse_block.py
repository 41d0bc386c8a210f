"""A convolution, BatchNorm by its running statistics and perhaps ReLU, as one op. Its twin is those of the three."""

from __future__ import annotations

from typing import NamedTuple

from paddle import Tensor

from . import batch_norm, kernels, sparse_tensor
from .sparse_conv import KernelMap, Kind, NeighbourMap


class Epilogue(NamedTuple):
    """What follows the convolution."""

    scale: Tensor | None
    shift: Tensor | None
    mean: Tensor
    variance: Tensor
    epsilon: float
    relu: bool


def block(
    neighbours: NeighbourMap, x: Tensor, weight: Tensor, bias: Tensor | None, kind: Kind, groups: int, then: Epilogue
) -> Tensor:
    if not (isinstance(neighbours, KernelMap) and kernels.can_run("batch_norm", x)):
        out = neighbours.convolve(x, weight, bias, kind, groups)
        out = batch_norm.batch_norm(out, then.scale, then.shift, then.mean, then.variance, then.epsilon).out
        return sparse_tensor.relu(out) if then.relu else out
    out, *statistics = kernels.call(
        "sparse_block",
        x,
        neighbours.prepare(x, weight, kind),
        *(kernels.optional(vector, x) for vector in (bias, then.scale, then.shift)),
        then.mean,
        then.variance,
        *neighbours.tensors,
        kind=kind,
        groups=groups,
        needs_grad=kernels.needs_grad(x, weight, bias, then.scale, then.shift),
        epsilon=kernels.real(then.epsilon),
        relu=then.relu,
    )
    kernels.constants(statistics)
    return out
