"""Where a backward pass begins and ends, and where a leaf keeps its gradient."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor
from paddle.base import core

from .tensors import blank

_OVERFLOWED = "_paddle_ext_overflowed"
_SLOT = Tensor.grad_

# `value.grad`, as Paddle holds it, and without the warning about tensors that are not leaves.
held_gradient: Callable[[Tensor], Any] = Tensor._grad_ivar


def set_gradient(leaf: Tensor, gradient: Tensor | None) -> None:
    """Copies nothing, and leaves the old gradient as it is."""
    _SLOT.__set__(leaf, blank() if gradient is None else gradient)
    leaf._unset_fake_empty()  # After clearing, Paddle would replace it rather than add to it.


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` takes the original, then its arguments."""
    if original := getattr(owner, name, None):
        setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))


def surround_passes(backward: Callable[..., None], grad: Callable[..., list[Any]]) -> None:
    """Paddle's hook for a pass's end would not do: it also fires when a nested pass ends, and outlives a failed one."""

    def partial_pass(run: Any, outputs: Any, inputs: Any, *rest: Any) -> list[Any]:
        *before, allow_unused = rest[:5]
        return grad(lambda asked, unused: run(outputs, asked, *before, unused, *rest[5:]), list(inputs), allow_unused)

    _wrap(core.eager, "run_backward", lambda run, *args: backward(lambda: run(*args)))
    _wrap(core.eager, "run_partial_grad", partial_pass)


def intercept_gradients(
    is_ours: Callable[[Tensor], Any],
    getters: dict[str, Callable[[Tensor], Tensor | None]],
    read: Callable[[Tensor], Tensor | None],
    before_assigning: Callable[[Tensor], None],
    before_clearing: Callable[[Tensor], None],
) -> None:
    """Routes each way to a tensor's gradient through these functions, if the tensor is ours."""

    def intercepted(stock: Any, getter: Callable[[Tensor], Tensor | None]) -> property:
        def assign(tensor: Tensor, gradient: Tensor | None) -> None:
            before_assigning(tensor)
            stock.__set__(tensor, gradient)

        def get(tensor: Tensor) -> Tensor | None:
            return getter(tensor) if is_ours(tensor) else stock.__get__(tensor)

        return property(get, assign, doc=stock.__doc__)

    def clear(stock: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> None:
        before_clearing(tensor)
        stock(tensor, *args, **kwargs)

    def read_all(stock: Any, tensors: Any) -> Any:
        for tensor in filter(is_ours, tensors):
            read(tensor)
        return stock(tensors)

    def widen_dense(stock: Any, tensors: Any) -> Any:
        """For `master_grad=True`, whose cast would misread rows."""
        held = [held_gradient(tensor) if is_ours(tensor) else None for tensor in tensors]
        return stock([tensor for tensor, own in zip(tensors, held) if own is None or not own.is_selected_rows()])

    _wrap(core.eager, "set_master_grads", widen_dense)
    for name, getter in getters.items():
        setattr(Tensor, name, intercepted(getattr(Tensor, name), getter))
    _wrap(Tensor, "_grad_ivar", lambda stock, tensor: read(tensor) if is_ours(tensor) else stock(tensor))
    _wrap(Tensor, "clear_gradient", clear)
    for name in ("get_all_grads", "get_grads_lists"):
        _wrap(core.eager, name, read_all)


def intercept_norms(dense_form: Callable[[Any, str], Any]) -> None:
    """For `paddle.norm` and its kin, with which programs watch their gradients."""
    for name in ("p_norm", "frobenius_norm"):
        _wrap(paddle._C_ops, name, lambda stock, x, *args, **kwargs: stock(dense_form(x, "norm"), *args, **kwargs))


def loss_scale(scaler: Any) -> float:
    return float(scaler._scale.item())


def report_overflow(scaler: Any) -> None:
    """For a gradient that the scaler will not see."""
    setattr(scaler, _OVERFLOWED, True)


def take_overflow(scaler: Any) -> bool:
    return bool(vars(scaler).pop(_OVERFLOWED, False))
