"""What a graph of stock ops must avoid, for the default CPU predictor, which hands it to oneDNN, and for ONNX."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import paddle
from paddle import Tensor

from .tensors import as_dtype, dtype_of, is_eager

stock_only = ContextVar("stock_only", default=False)  # Whether this thread is inside `stock_ops`.


def _ops(names: str) -> set[str]:
    return {f"pd_op.{name}" for name in names.split()}


_ROUNDING, _WIDE = _ops("scale clip floor_divide full_like"), ("int32", "int64", "float64")
_ARITHMETIC, _FUSING = _ops("add subtract multiply divide"), _ops("matmul transpose squeeze")
_FUSED_INTO_ARITHMETIC = _ops("scale clip abs sqrt unsqueeze tanh sigmoid relu")
_OVERWRITING = _ops("where log log1p pow elementwise_pow cumsum scatter put_along_axis silu")
_COPYING = _ops("full_like gather embedding tile")


def may_meet_onednn(x: Tensor) -> bool:
    if is_eager(x) or dtype_of(x) not in ("float32", "bfloat16"):
        return False
    return paddle.get_device() == "cpu" or stock_only.get()


def rearranged(move: Callable[..., Tensor], *parts: Tensor) -> Tensor:
    """`move(*parts)`, for a concat, slice, reshape or transpose. Only float64 is safe for an empty tensor."""
    if not may_meet_onednn(parts[0]):
        return move(*parts)
    return move(*(part.astype("float64") for part in parts)).astype(parts[0].dtype)


@contextlib.contextmanager
def safe_to_serve() -> Iterator[None]:
    """Rewrites the ops that are built within, where the predictor or paddle2onnx would get them wrong."""
    block = paddle.pir.get_current_insertion_point().block()
    earlier = len(block)
    yield
    here = paddle.pir.get_current_insertion_point()
    for rewrite in (_keep_exact, _keep_unfused, _keep_operand, _keep_detached):
        for op in block.ops[earlier:]:
            rewrite(op)
    paddle.pir.set_insertion_point(here)


def _keep_exact(op: paddle.pir.Operation) -> None:
    """paddle2onnx takes four ops through float32, which rounds float64, and ids and sites' keys above 2²⁴."""
    if op.name() not in _ROUNDING or not stock_only.get() or (dtype := dtype_of(op.result(0))) not in _WIDE:
        return
    paddle.pir.set_insertion_point_after(op)
    x, *arguments = op.operands_source()
    wide = "float64" if dtype == "float64" else "int64"

    def constant(number: float) -> Tensor:
        return paddle.full([], number if wide == "float64" else int(max(-(2**62), min(number, 2**62))), wide)

    if op.name() == "pd_op.floor_divide":  # Exact for a quotient below 2⁵⁰.
        exact = ((x - x % arguments[0]).astype("float64") / arguments[0].astype("float64")).round()
    else:
        numbers = [argument.get_defining_op().attrs()["value"] for argument in arguments]
        if op.name() == "pd_op.full_like":
            if abs(numbers[0]) < 2**24 and numbers[0] == int(numbers[0]):
                return
            exact = paddle.zeros_like(x, wide) + constant(numbers[0])
        elif op.name() == "pd_op.scale":
            exact = as_dtype(x, wide) if numbers[0] == 1 else as_dtype(x, wide) * constant(numbers[0])
            exact = exact + constant(op.attrs()["bias"]) if op.attrs()["bias"] else exact
        else:
            exact = as_dtype(x, wide).maximum(constant(numbers[0])).minimum(constant(numbers[1]))
    op.result(0).replace_all_uses_with(as_dtype(exact, dtype))


def _keep_unfused(op: paddle.pir.Operation) -> None:
    """Puts a copy after an op into which the predictor would fuse a scale, clip, abs, sqrt or unsqueeze.

    For a type that oneDNN lacks, it then runs only that first op, so `(a + b) * 3` silently gives `a + b`.
    """
    if op.name() not in _FUSING | _ARITHMETIC or dtype_of(value := op.result(0)) == "float32":
        return
    readers = [reader for reader in value.all_used_ops() if reader.name() != "pd_op.assign"]
    if readers := [reader for reader in readers if op.name() in _FUSING or reader.name() in _FUSED_INTO_ARITHMETIC]:
        paddle.pir.set_insertion_point_after(op)
        copy = paddle.assign(value)
        copy.stop_gradient = value.stop_gradient
        replace_operands(readers, value, copy)


def _keep_operand(op: paddle.pir.Operation) -> None:
    """Gives its own copy to an op that oneDNN lacks, and that the predictor may run in place.

    The predictor takes the hand-over from oneDNN for a copy, which it is not. So in `x.log() - x`, x is overwritten.
    """
    if op.name() not in _OVERWRITING:
        return
    operand = op.operand(1 if op.name() == "pd_op.where" else 0)
    value = operand.source()
    source = value.get_defining_op()
    if may_meet_onednn(value) and not (source and source.name() in _OVERWRITING | _COPYING):
        paddle.pir.set_insertion_point(op)
        operand.set_source(value.tile([1] * value.ndim))  # An assign would be run in place too.


def _keep_detached(op: paddle.pir.Operation) -> None:
    """A graph's `detach` shares its operand's memory, which the operand's last reader may overwrite meanwhile.

    Paddle never overwrites an input or a parameter, so those are not copied.
    """
    if op.name() != "pd_op.share_data_":
        return
    source = op.operand_source(0).get_defining_op()
    if source is not None and source.name() not in ("builtin.parameter", "pd_op.data"):
        paddle.pir.set_insertion_point(op)
        op.operand(0).set_source(paddle._C_ops.cast(op.operand_source(0), op.operand_source(0).dtype))


def replace_operands(ops: list[paddle.pir.Operation], old: Tensor, new: Tensor) -> None:
    for op in ops:
        for operand in op.operands():
            if operand.source().is_same(old):
                operand.set_source(new)
