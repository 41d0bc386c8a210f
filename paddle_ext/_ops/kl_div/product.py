"""Matrix products outside autograd. Paddle's own are slow on a CPU, and as fast as any on other devices."""

from __future__ import annotations

import math

import paddle
from paddle import Tensor

from ..._paddle.stock import scalar, widen
from ..._paddle.tensors import as_dtype, device_type, is_eager, moved_to, rows_of, wide_dtype
from .. import kernels

_LEAST_SLAB = 2**22  # Elements.


def _has_kernel(value: Tensor) -> bool:
    return is_eager(value) and device_type(value) == "cpu" and kernels.can_run("kl_div", value)


def as_factor(b: Tensor, dtype: str) -> Tensor:
    """`b`, for products with matrices of that type. The kernel widens a half type as it reads it."""
    return b if _has_kernel(b) and wide_dtype(b) == dtype else as_dtype(b, dtype)


def multiply(a: Tensor, b: Tensor, transpose_b: bool, bias: Tensor | None = None, softcap: float = 0) -> Tensor:
    """softcap · tanh((a · b + bias) / softcap). In a graph it has gradients."""
    if _has_kernel(b):
        options = {"transpose_a": False, "transpose_b": transpose_b, "softcap": kernels.real(softcap)}
        return kernels.call("head_product", a, b, bias, None, **options)[0]
    out = paddle.matmul(a, b, transpose_y=transpose_b)
    if bias is not None:
        out = out.add_(bias) if is_eager(out) else out + bias
    if not softcap:
        return out
    cap = scalar(softcap, out.dtype)
    return out.divide_(cap).tanh_().multiply_(cap) if is_eager(out) else (out / cap).tanh() * cap


def plus_product(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """total + aᵀ · b in the wide type, in place. No temporary is much larger than a factor."""
    if _has_kernel(b):
        (out,) = kernels.call("head_product", a, b, None, total, transpose_a=True, transpose_b=False, softcap=0)
        return out if total is None else total
    height, width = a.shape[1], b.shape[1]
    total = paddle.zeros([height, width], wide_dtype(b)) if total is None else total
    step = max(1, max(math.prod(a.shape), math.prod(b.shape), _LEAST_SLAB) // width)
    for first in range(0, height, step):
        last = min(first + step, height)
        slab, product = rows_of(total, first, last), widen(paddle.matmul(a[:, first:last], b, transpose_x=True))
        # Where a device lacks the kernel, `add_` would leave its result on the CPU.
        slab.copy_(moved_to(product.add_(slab), slab.place), True)
    return total
