"""What the user sees of a row-sparse gradient: a tensor of the touched rows' values, whose methods see all rows."""

from __future__ import annotations

import inspect
import sys
import weakref
from typing import Any

import paddle
from paddle import Tensor

from .._ops.embedding_bag import RowGradient
from .._paddle.autograd import held_gradient
from .._paddle.tensors import blank, replace_contents, shares_memory
from . import gradients
from .state import state_of

_ON_VALUES = {"numpy", "value", "dim", "ndimension", "element_size", "data_ptr", "register_hook", "get_tensor"}
_ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"]
_OTHER_OPERATORS = ["neg", "abs", "lt", "le", "gt", "ge", "eq", "ne", "getitem", "setitem"]
_OPERATORS = {f"__{name}__" for name in [*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), *_OTHER_OPERATORS]}


def _is_called_by(*packages: str) -> bool:
    """Whether the caller's caller is in one of these."""
    return str(sys._getframe(2).f_globals.get("__name__")).startswith(packages)


class RowSparseGradient(Tensor):
    """`table` owns the gradient. `gradient` is None once it has become dense, and this is then an ordinary tensor."""

    __hash__ = Tensor.__hash__
    table: Tensor
    gradient: RowGradient | None

    T = property(lambda self: self.transpose([1, 0]))
    data = property(lambda self: self)

    def rows(self) -> list[int]:
        return self.gradient.rows.tolist() if self.gradient else list(range(self.shape[0]))

    def is_selected_rows(self) -> bool:
        """Paddle's own code would go on to call a kernel for SelectedRows, and crash."""
        return self.gradient is not None and not _is_called_by("paddle.")

    def detach(self) -> Tensor:
        return self

    def clone(self) -> Tensor:
        if self.gradient is None or _is_called_by("paddle."):
            return Tensor.clone(self)
        return on_its_own(self.table, self.gradient._replace(values=self.gradient.values.clone()))

    def show(self, table: Tensor, gradient: RowGradient) -> RowSparseGradient:
        replace_contents(self, gradient.values)
        self.table, self.gradient, state_of(table).view = table, gradient, weakref.ref(self)
        return self

    def become(self, dense: Tensor) -> None:
        replace_contents(self, dense)
        self.gradient = None

    def leave_table(self) -> None:
        """Keeps its values, for a user who holds it while the table's gradient is cleared."""
        if self.gradient:
            holder = self.table.detach()
            holder.name, holder.stop_gradient = self.table.name, False
            state_of(holder).warned = state_of(self.table).warned
            gradients.add(holder, self.gradient)
            self.show(holder, self.gradient)


def on_its_own(table: Tensor, gradient: RowGradient) -> Tensor:
    """A gradient that is not the table's `.grad`."""
    view = blank(RowSparseGradient)
    view.table, view.gradient = table, gradient
    view.leave_table()
    return view


def gradient_of(table: Tensor) -> Tensor | None:
    """`table.grad`."""
    if not (rows := gradients.rows_of(table)):
        return held_gradient(table)
    view = state_of(table).view()
    return (blank(RowSparseGradient) if view is None else view).show(table, rows)


def dense_form(value: Any, user: str, writes: bool = False) -> Any:
    """A row-sparse gradient as a dense one, which is a copy unless `writes`. Any other value stays as it is."""
    if not (isinstance(value, RowSparseGradient) and value.gradient):
        return value
    rows = gradients.rows_of(value.table)
    if writes or not rows:
        return gradients.make_dense(value.table, user)
    gradients.warn_of_dense(user, [value.table])
    return gradients.dense_copy(value.table, rows)


def _on_dense(name: str) -> Any:
    method, user = getattr(Tensor, name), f"Tensor.{name}"
    writes = name in ("__setitem__", "set_value") or (name.endswith("_") and not name.endswith("__"))

    def call(self: RowSparseGradient, *args: Any, **kwargs: Any) -> Any:
        # Paddle's functions mix methods with kernels, which can see only the values.
        if _is_called_by("paddle.tensor", "paddle.nn.functional", "paddle.base"):
            return method(self, *args, **kwargs)
        dense = dense_form(self, user, writes)
        result = method(dense, *(dense_form(value, user) for value in args), **kwargs)
        state, results = state_of(self.table), result if isinstance(result, (list, tuple)) else [result]
        if self.gradient and not state.lent and any(shares_memory(each, dense) for each in results):
            state.lent = dense, paddle.assign(dense)
        return result

    return call


for _name, _member in inspect.getmembers(Tensor, inspect.isroutine):
    _is_plain = _name in _ON_VALUES or _name.startswith(("_", "is_")) or inspect.ismethod(_member)
    if _name not in vars(RowSparseGradient) and (_name in _OPERATORS or not _is_plain):
        setattr(RowSparseGradient, _name, _on_dense(_name))
