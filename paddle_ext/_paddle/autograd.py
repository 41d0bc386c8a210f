"""Where a leaf keeps its gradient, and how to run our own code within a backward pass."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor
from paddle.base.framework import EagerParamBase

from .tensors import copy_of, replace_contents, sharing

Parameter: Any = EagerParamBase

add_hook: Callable[[Tensor, Callable[[Tensor], Any]], int] = Tensor._register_grad_hook


def held_gradient(leaf: Tensor) -> Any:
    """`leaf.grad` as Paddle holds it. A mark is no gradient."""
    held = Tensor._grad_ivar(leaf)
    return None if held is None or held.dtype == paddle.bool else held


def mark(leaf: Tensor) -> None:
    """Puts a flag where the gradient would be. However Paddle's C++ is asked to clear that, it lowers the flag."""
    if not is_marked(leaf):
        set_gradient(leaf, copy_of(_raised_flag()))


def is_marked(leaf: Tensor) -> bool:
    held = Tensor._grad_ivar(leaf)
    return held is not None and held.dtype == paddle.bool and bool(held.item())


@functools.cache
def _raised_flag() -> Tensor:
    return paddle.to_tensor([True], place=paddle.CPUPlace())


def set_gradient(leaf: Tensor, gradient: Tensor | None) -> None:
    """Copies nothing, and leaves the old gradient as it is."""
    if gradient is not None:
        Tensor.grad_.__set__(leaf, gradient)
    elif Tensor._grad_ivar(leaf) is not None:
        mark(leaf)
        Tensor.clear_gradient(leaf, False)
    leaf._unset_fake_empty()  # After clearing, Paddle would replace it rather than add to it.


def leaf_with(gradient: Tensor) -> Tensor:
    """A stand-in for a parameter, for code that only measures and scales gradients."""
    leaf = gradient.detach()
    leaf.stop_gradient = False
    set_gradient(leaf, gradient)
    return leaf


def view_of(value: Tensor) -> Tensor:
    """The same memory, one step later in autograd. On a plug-in device, a reshape's gradient can change cards."""
    return paddle._C_ops.flatten(value, 0, 0) if value.ndim else paddle._C_ops.reshape(value, [])


def detour(source: Tensor, contents: Tensor, backward: Callable[[Tensor], Tensor]) -> Tensor:
    """A tensor that holds `contents`. `backward` turns its gradient into that of `source`.

    A PyLayer would ignore its output's hooks, crash in a second backward pass, and leak its inputs when it raises.
    """

    def hook(gradient: Tensor) -> None:
        result = backward(sharing(gradient.get_tensor()))
        # Paddle would refuse a returned gradient that is on another device, and ignore an empty one.
        gradient.get_tensor()._share_data_with(result.get_tensor())

    add_hook(link := view_of(source), hook)
    replace_contents(link, contents)
    return link
