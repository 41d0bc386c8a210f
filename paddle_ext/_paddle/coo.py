"""Making sparse COO tensors, and reading their indices."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor

from .._errors import ArgumentValueError, NotSparseError
from .tensors import is_coo, is_eager, replace_contents
from .tracing import in_old_static_mode, untraced
from .weak_tensor_map import WeakTensorMap

_stock_indices, _stock_values = Tensor.indices, Tensor.values
_shared_values: WeakTensorMap[Tensor] = WeakTensorMap()
# Dense tensors that stand in for sparse ones. A sparse tensor's method raises NotSparseError on them.
stand_ins: WeakTensorMap[bool] = WeakTensorMap()

# Whether our library has entered the kernels that Paddle lacks for sparse tensors of half types.
holds_half_precision = False


def make(indices: Tensor, values: Tensor, shape: Sequence[int]) -> Tensor:
    """Unlike the public constructor, this checks nothing, copies nothing and takes zero points."""
    if in_old_static_mode():
        raise ArgumentValueError("sparse tensors cannot be made in the old static programs")
    return paddle._C_ops.sparse_sparse_coo_tensor(values, indices, shape)


def _constructors_indices(x: Any) -> Any:
    """Those that a graph's sparse value descends from, if it was made in the graph."""
    while is_coo(x):
        op = x.get_defining_op()
        if op.name() == "pd_op.sparse_coo_tensor_sp":
            return op.operand_source(1)
        x = op.operand_source(0) if op.num_operands() else None
    return None


def indices_of(x: Tensor) -> Tensor:
    """Paddle declares a graph's indices int32 whatever they are, and the next op misreads them."""
    if is_eager(x):
        return _stock_indices(x)
    indices, first = paddle._C_ops.sparse_indices(x), _constructors_indices(x)
    if first is not None:
        indices.set_type(paddle.pir.create_shaped_type(first.type(), [first.shape[0], -1]))
    return indices


def values_of(x: Tensor) -> Tensor:
    """`x.values()`, by a shorter way where there is nothing to intercept."""
    return paddle._C_ops.sparse_values(x) if x.stop_gradient else x.values()


def shared_values(x: Tensor) -> Tensor | None:
    """On a plug-in device, Paddle keeps only the first of the gradients that reach a sparse tensor. There, all reads
    of its values until the next backward pass are one read, so that they are summed while they are dense."""
    if not (is_eager(x) and x.place.is_custom_place() and paddle.is_grad_enabled()) or x.stop_gradient:
        return None
    values = _shared_values.get(x)
    if values is None or values.stop_gradient:
        values, owner = _shared_values.set(x, _stock_values(x)), weakref.ref(x)
        values.register_hook(lambda _: _shared_values.discard(owner()))
    return values


def replace_indices(x: Tensor, indices: Tensor) -> None:
    """Other tensors that share them, and what autograd has saved, keep the old ones."""
    replace_contents(x, make(indices, x.detach().values(), x.shape))


def intercept(method: str, ours: Callable[[Tensor], Tensor | None]) -> None:
    """Offers each call of a COO tensor's method to `ours` first, which returns None to leave it to Paddle."""

    def wrapped(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @functools.wraps(stock)
        def call(x: Tensor) -> Tensor:
            if stand_ins.get(x):
                raise NotSparseError(f"{method}() needs a SparseCooTensor")
            result = ours(x) if is_coo(x) else None
            return stock(x) if result is None else result

        return untraced(call, captured=False)

    for owner in (Tensor, getattr(paddle.pir, "Value", object)):
        if stock := getattr(owner, method, None):
            setattr(owner, method, wrapped(stock))
