"""The class that a parameter gets once it is trained by rows. Paddle's Python reaches a gradient only through it."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from .._paddle.amp import without_auto_cast
from .._paddle.autograd import Parameter, add_hook, held_gradient, set_gradient
from .._paddle.tensors import plain_parameter
from . import gradients, view
from .state import PerThread, lock, running, state_of

# While one of our wrappers runs Paddle's code, this answers that code's requests for a table's gradient.
reader: PerThread[Callable[[Tensor], Any]] = PerThread()
_UNKNOWN_READER = "the code that asked for it"


def _assign(table: Tensor, gradient: Tensor | None) -> None:
    dense = view.dense_form(gradient, "assignment")
    if dense is not None:
        gradients.make_dense(table, None)
        Tensor.grad.__set__(table, dense)
    else:
        gradients.clear(table)


class Table(Parameter):
    """Whatever asks for the gradient, other than `grad` and our wrappers, gets a dense one."""

    def _grad_ivar(self) -> Any:
        if reader.current:
            return reader.current(self)
        replicas = state_of(self).replicas
        if gradients.make_dense(self, _UNKNOWN_READER) is None and replicas and replicas.differ:
            set_gradient(self, gradients.as_dense(self, None))  # Another rank may have one, and expect this to join.
        return held_gradient(self)

    grad = property(view.gradient_of, _assign)
    grad_ = property(_grad_ivar, _assign)

    def clear_gradient(self, set_to_zero: bool = True) -> None:
        if state_of(self).hooks and gradients.make_dense(self, None) is not None:
            super().clear_gradient(set_to_zero)  # Code that hooks a gradient may also have given it its memory.
            state_of(self).touched = []
        else:
            gradients.clear(self)

    def _register_grad_hook(self, hook: Callable[[Tensor], Any]) -> int:
        state_of(self).hooks.add(number := add_hook(self, hook))
        return number

    def _remove_grad_hook(self, number: int) -> bool:
        state_of(self).hooks.discard(number)
        return bool(super()._remove_grad_hook(number))

    def _register_backward_hook(self, hook: Callable[[], Any]) -> None:
        state_of(self).hooks.add(-1)  # This kind has no number, and cannot be removed.
        super()._register_backward_hook(hook)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Stored files must not name this class, and `paddle.save` knows a parameter by its exact type."""
        return operator.getitem, ([plain_parameter(self)], 0)


def _on_dense_gradient(name: str) -> Callable[..., Any]:
    def call(self: Table, *args: Any, **kwargs: Any) -> Any:
        gradients.make_dense(self, f"Tensor.{name}")
        return getattr(Tensor, name)(self, *args, **kwargs)

    return call


def _with_dense_operand(name: str) -> Callable[..., Any]:
    """For a hand-written step such as `table.subtract_(table.grad)`."""
    method = getattr(Tensor, name)
    return lambda self, *args, **kwargs: method(self, *(view.dense_form(a, name) for a in args), **kwargs)


for _name in ("_copy_gradient_from", "_grad_name", "_grad_value", "_set_grad_ivar", "_zero_grads"):
    setattr(Table, _name, _on_dense_gradient(_name))
for _name in ("__add__", "__sub__", "add", "add_", "subtract", "subtract_"):
    setattr(Table, _name, _with_dense_operand(_name))


def _before_another_op_adds(reference: Callable[[], Any], gradient: Tensor | None) -> None:
    table, current = reference(), running.current
    if table is None or gradient is None or (current and current.asked is not None):
        return
    with paddle.no_grad():
        if (held := without_auto_cast(gradients.make_dense, table, None)) is not None and not held.is_contiguous():
            set_gradient(table, held.contiguous())  # Paddle adds SelectedRows to a strided one wrongly.
    if current and (replicas := state_of(table).replicas):
        current.replicas.add(replicas)


def adopt(parameter: Tensor) -> bool:
    """Makes a parameter a `Table`, if it can be one."""
    with lock:
        if type(parameter) is Parameter and not parameter.is_dist():
            # Paddle does not list a tensor's hooks, but numbers them from 0.
            ours = add_hook(parameter, functools.partial(_before_another_op_adds, weakref.ref(parameter)))
            state_of(parameter).hooks, parameter.__class__ = set(range(ours)), Table
    return isinstance(parameter, Table)
