"""What the user sees of a row-sparse gradient. Most of Paddle's ops would read one as a dense tensor, and crash."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from paddle import Tensor

from .._paddle.tensors import blank, replace_contents, selected_values
from . import gradients

# Paddle's own methods that read SelectedRows as they are, and those that return new SelectedRows.
_READERS = {
    "rows",
    "numpy",
    "value",
    "dim",
    "ndimension",
    "element_size",
    "data_ptr",
    "register_hook",
    "get_selected_rows",
    "get_tensor",
}
_KEEPERS = {"detach", "clone", "scale", "scale_"}
_OPERATORS = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"]
_DUNDERS = [
    *(f"{side}{name}" for name in _OPERATORS for side in ("", "r")),
    *["neg", "abs", "lt", "le", "gt", "ge", "eq", "ne"],
]
_ALSO_DENSE = {f"__{name}__" for name in [*_DUNDERS, "getitem", "setitem"]}


def _as_view(table: Tensor, gradient: Tensor, rows: Tensor) -> Tensor:
    view = blank(_view_type())
    replace_contents(view, gradient)
    view.table, view.touched = table, rows
    return view


def dense_form(value: Any, user: str) -> Any:
    """A dense copy of a row-sparse gradient. Any other value stays as it is."""
    if not (isinstance(value, _view_type()) and value.is_selected_rows()):
        return value
    gradients.warn_of_dense(user, [value.table])
    rows = gradients.RowGradient(value.touched, selected_values(value))
    return gradients.add_to_dense(value.table, None, rows)


def _on_dense(name: str) -> Any:
    method = getattr(Tensor, name)
    writes = name in ("__setitem__", "set_value") or (name.endswith("_") and not name.endswith("__"))

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        user = f"Tensor.{name}"
        if writes and self.is_selected_rows() and self.is_the_gradient:
            gradients.warn_of_dense(user, [self.table])
            replace_contents(self, gradients.make_dense(self.table))
        elif writes and self.is_selected_rows():
            replace_contents(self, dense_form(self, user))
        return method(dense_form(self, user), *(dense_form(value, user) for value in args), **kwargs)

    return call


def _on_rows(name: str) -> Any:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = getattr(Tensor, name)(self, *args, **kwargs)
        return (
            _as_view(self.table, result, self.touched) if result.is_selected_rows() and result is not self else result
        )

    return call


@functools.cache
def _view_type() -> type[Any]:
    members: dict[str, Any] = {"__hash__": Tensor.__hash__, "is_the_gradient": False}
    for name, member in inspect.getmembers(Tensor, inspect.isroutine):
        if name in _KEEPERS:
            members[name] = _on_rows(name)
        elif name in _ALSO_DENSE or not (name in _READERS or name.startswith(("_", "is_")) or inspect.ismethod(member)):
            members[name] = _on_dense(name)
    return type("RowSparseGradient", (Tensor,), members)


def gradient_of(table: Tensor) -> Tensor | None:
    """`table.grad`."""
    gradient = gradients.read(table)
    if not (rows := gradients.rows_of(gradient)):
        return gradient
    view = _as_view(table, gradient, rows.rows)
    view.is_the_gradient = True
    return view


def writable_gradient_of(table: Tensor) -> Tensor | None:
    """`table.grad_`, which Paddle's `clip_grad_norm_` hands to dense ops."""
    if gradients.rows_of(gradients.read(table)):
        gradients.warn_of_dense("clip_grad_norm_", [table])
    return gradients.make_dense(table)


def returned(table: Tensor, gradient: gradients.RowGradient) -> Tensor:
    """As `paddle.grad` gives it."""
    return _as_view(table, gradients.as_selected_rows(table, gradient), gradient.rows)
