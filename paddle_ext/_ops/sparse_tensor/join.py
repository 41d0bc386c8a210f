"""Combining the values of two sparse tensors, site by site."""

from __future__ import annotations

from typing import Literal

import paddle
from paddle import Tensor

from ... import _checks
from ..._paddle import stock
from ..._paddle.stock import append, placed, size, widen, without_last
from ..._paddle.tensors import as_dtype, dtype_of
from .. import kernels
from .groups import Groups

How = Literal["add", "subtract", "multiply", "concat"]


def join(x: Tensor, y: Tensor, groups: Groups | None, how: How) -> Tensor:
    """Takes matrices. `groups` counts through x's rows and then y's; None pairs them in order.

    Integers and complex numbers, which Paddle's sparse tensors may hold, are left to stock ops.
    """
    dtype = dtype_of(x)
    if dtype.startswith("complex"):
        return _join_twin(x, y, groups, how)
    if dtype not in _checks.ALL_FLOATS:
        return as_dtype(_join_twin(as_dtype(x, "int64"), as_dtype(y, "int64"), groups, how), dtype)
    if not kernels.can_run("sparse_tensor", x):
        return as_dtype(_join_twin(widen(x), widen(y), groups, how), dtype)
    op = "sparse_join" if how in ("add", "concat") else f"sparse_{how}"
    members, offsets = (groups.members, groups.offsets) if groups else (None, None)
    return kernels.call(op, x, y, members, offsets, concat=how == "concat", needs_grad=kernels.needs_grad(x, y))[0]


def _in_groups(values: Tensor, places: Tensor, groups: Groups) -> Tensor:
    """Each row at its group's place, and zeros for the other groups. Place −1 is dropped."""
    if dtype_of(values).startswith("complex"):
        return paddle.complex(_in_groups(values.real(), places, groups), _in_groups(values.imag(), places, groups))
    count = size(groups.offsets)
    return without_last(placed(append(places, -1) % count, append(values, 0), count))


def _join_twin(x: Tensor, y: Tensor, groups: Groups | None, how: How) -> Tensor:
    if groups is not None:
        x, y = _in_groups(x, groups.group_of[: size(x)], groups), _in_groups(y, groups.group_of[size(x) :], groups)
    if how == "concat":
        return stock.concat([x, y], 1)
    return {"add": paddle.add, "subtract": paddle.subtract, "multiply": paddle.multiply}[how](x, y)
