"""Ops on one sparse tensor's values: linking them to autograd, ReLU, pruning and densifying."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor

from ..._paddle.autograd import add_hook
from ..._paddle.custom_ops import CUSTOM_OPS_TAKE_SPARSE
from ..._paddle.py_layer import refuse_second_backward, refuse_second_derivative
from ..._paddle.stock import append, keep, placed, widen, without_last
from ..._paddle.tensors import as_dtype, blank, dtype_of, is_initialized, replace_contents
from .. import kernels
from ..grid import cell_count, keys_of, with_sentinel


def as_subclass(kind: Any, value: Tensor) -> Any:
    """An eager tensor in another class, with its gradient. `kind(value)` would cut it from autograd."""
    out = kind.__new__(kind)
    if kernels.library is not None:  # Paddle's tensor comes straight after the header of its Python object.
        kernels.library.assign_tensor(id(out) + object.__basicsize__, id(value) + object.__basicsize__)
    elif value.stop_gradient or not paddle.is_grad_enabled():
        replace_contents(out, value)
    else:
        paddle.assign(value, out := blank(kind))
    return out


def copy_of_indices(indices: Tensor) -> Tensor:
    return indices.clone() if indices.place.is_cpu_place() and is_initialized(indices) else paddle.assign(indices)


def link_to_values(sparse: Tensor, values: Tensor, align: Callable[[Tensor], Any], from_kernel: bool) -> Any:
    """`sparse`, such that the values of its gradient, or of what `align` returns for it, become that of `values`.

    Our kernels take a sparse gradient as it is, so values that are `from_kernel` need no op in between.
    """
    if not (CUSTOM_OPS_TAKE_SPARSE and kernels.can_run("sparse_tensor", values)):
        return _link_twin(sparse, values, align)
    # Another op that failed its self-test is a twin, and takes no sparse gradient.
    from_kernel = from_kernel and kernels.can_run("batch_norm", values) and kernels.can_run("sparse_conv", values)
    out = as_subclass(type(sparse), values if from_kernel else kernels.call("sparse_pack", values)[0])
    replace_contents(out, sparse)
    add_hook(out, align)
    return out


def relu(x: Tensor) -> Tensor:
    if not kernels.can_run("sparse_tensor", x):
        wide = widen(x)
        return as_dtype(keep(~(wide <= 0), wide), dtype_of(x))
    return kernels.call("sparse_relu", x)[0]


def prune(values: Tensor, indices: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of a matrix where `kept` holds, and their sites."""
    if not kernels.can_run("sparse_tensor", values):
        return _prune_twin(values, indices, kept)
    out, *lists = kernels.call("sparse_prune", values, indices, kept)
    return out, kernels.constants(lists)[0]


def to_dense(values: Tensor, indices: Tensor, grid: Sequence[int], channels_first: bool) -> Tensor:
    """`values` is a matrix, on distinct sites. Its columns become the last axis, or the second."""
    if not kernels.can_run("sparse_tensor", values):
        return _to_dense_twin(values, indices, grid, channels_first)
    return kernels.call("sparse_to_dense", values, indices, shape=list(grid), channels_first=channels_first)[0]


class _Link(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, values: Tensor, result: Callable[[], Tensor], align: Callable[[Tensor], Any]) -> Tensor:
        ctx.result, ctx.align = result, align
        return result()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        refuse_second_derivative("sparse_coo_tensor")
        aligned = ctx.align(grad)
        return (grad if aligned is None else aligned).values()


def _link_twin(sparse: Tensor, values: Tensor, align: Callable[[Tensor], Any]) -> Tensor:
    result = [sparse].pop  # Hides the tensor from autograd, and does not keep it alive.
    return refuse_second_backward("sparse_coo_tensor", _Link.apply(values, result, align), result)


def _prune_twin(values: Tensor, indices: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    rows = paddle.nonzero(append(kept.astype("int64"), 1)).flatten()
    out = as_dtype(without_last(paddle.gather(append(widen(values), 0), rows)), dtype_of(values))
    return out, paddle.gather(with_sentinel(indices), rows, 1)[:, :-1].astype(indices.dtype)


def _to_dense_twin(values: Tensor, indices: Tensor, grid: Sequence[int], channels_first: bool) -> Tensor:
    rows = placed(keys_of(with_sentinel(indices), grid), append(widen(values), 0), cell_count(grid) + 1)
    dense = rows[: math.prod(grid)].reshape([*grid, values.shape[1]])
    if channels_first:
        dense = dense.transpose([0, len(grid), *range(1, len(grid))])
    return as_dtype(dense, dtype_of(values))
