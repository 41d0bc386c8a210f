"""Where a leaf keeps its gradient, and how to run our own code within a backward pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor
from paddle.base.framework import EagerParamBase

from .tensors import blank, replace_contents

Parameter: Any = EagerParamBase

# `value.grad`, as Paddle holds it, and without the warning about tensors that are not leaves.
held_gradient: Callable[[Tensor], Any] = Tensor._grad_ivar
add_hook: Callable[[Tensor, Callable[[Tensor], Any]], int] = Tensor._register_grad_hook


def set_gradient(leaf: Tensor, gradient: Tensor | None) -> None:
    """Copies nothing, and leaves the old gradient as it is."""
    if gradient is None:
        gradient = blank()
        gradient.get_tensor()._clear()  # Or Paddle would take its empty block of memory for a gradient.
    Tensor.grad_.__set__(leaf, gradient)
    leaf._unset_fake_empty()  # After clearing, Paddle would replace it rather than add to it.


def leaf_with(gradient: Tensor) -> Tensor:
    """A stand-in for a parameter, for code that only measures and scales gradients."""
    leaf = gradient.detach()
    leaf.stop_gradient = False
    set_gradient(leaf, gradient)
    return leaf


def earlier_hooks(leaf: Tensor) -> set[int]:
    """The ids of the hooks that a leaf has ever had. Paddle does not list them, but numbers them from 0."""
    count = add_hook(leaf, lambda _: None)
    leaf._remove_grad_hook(count)
    return set(range(count))


def view_of(value: Tensor) -> Tensor:
    """The same memory, one step later in autograd. The public `reshape` would return `value` itself."""
    return paddle._C_ops.reshape(value, value.shape)


def detour(source: Tensor, contents: Tensor, backward: Callable[[Tensor], Tensor]) -> Tensor:
    """A tensor that holds `contents`. `backward` turns its gradient into that of `source`.

    A PyLayer would ignore its output's hooks, crash in a second backward pass, and leak its inputs when it raises.
    """
    if 0 in source.shape:  # Paddle would ignore an empty result from `backward`.
        link = source.sum()
    else:
        add_hook(link := view_of(source), backward)
    replace_contents(link, contents)
    return link
