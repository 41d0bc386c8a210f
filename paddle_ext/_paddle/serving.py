"""What a graph of stock ops must avoid, since the default CPU predictor hands it to oneDNN."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import paddle
from paddle import Tensor

from .tensors import dtype_of, is_eager

stock_only = ContextVar("stock_only", default=False)  # Whether this thread is inside `stock_ops`.

_FUSING = {f"pd_op.{name}" for name in ("add", "subtract", "multiply", "divide", "matmul", "transpose", "squeeze")}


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
def unfused() -> Iterator[None]:
    """Puts a copy after each op that is built within, and that the predictor would fuse wrongly.

    It fuses a scale, clip, abs, sqrt or unsqueeze into the op before it. For a type that oneDNN lacks, it then runs
    only that first op, so `(a + b) * 3` silently gives `a + b`.
    """
    block = paddle.pir.get_current_insertion_point().block()
    earlier = len(block)
    yield
    here = paddle.pir.get_current_insertion_point()
    for op in block.ops[earlier:]:
        if op.name() not in _FUSING or dtype_of(value := op.result(0)) == "float32":
            continue
        if readers := [reader for reader in value.all_used_ops() if reader.name() != "pd_op.assign"]:
            paddle.pir.set_insertion_point_after(op)
            copy = paddle.assign(value)
            copy.stop_gradient = value.stop_gradient
            replace_operands(readers, value, copy)
    paddle.pir.set_insertion_point(here)


def replace_operands(ops: list[paddle.pir.Operation], old: Tensor, new: Tensor) -> None:
    for op in ops:
        for operand in op.operands():
            if operand.source().is_same(old):
                operand.set_source(new)
