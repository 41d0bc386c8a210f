"""Where a leaf keeps its gradient, and how to run our own code within a backward pass."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor
from paddle.base.framework import EagerParamBase

from .tensors import as_dtype, copy_of, dtype_of, replace_contents, sharing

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


def with_gradients(
    op: str, value: Tensor, divisor: int, small: list[tuple[Tensor, Tensor]], large: tuple[Tensor, Tensor] | None
) -> Tensor:
    """value / divisor, for a number whose gradients are known. Each pair is a source and its gradient.

    Paddle keeps the small ones as it does any op's inputs. The large one is never copied, and so serves only once.
    """

    def refuse_second_derivative(gradient: Tensor) -> None:
        if gradient.grad_fn is not None:  # The division's gradient has a history under `create_graph` alone.
            raise NotImplementedError(f"{op}: there is no second derivative, so create_graph must be False")

    links = [paddle.dot(as_dtype(source, dtype_of(value)).flatten(), known.flatten()) for source, known in small]
    links += [_handing_over(op, value, *large)] if large else []
    if links:
        value = detour(functools.reduce(paddle.add, links), value, lambda upstream: upstream)
        add_hook(value, refuse_second_derivative)
    return value / paddle.full([], divisor, value.dtype)


def _handing_over(op: str, value: Tensor, source: Tensor, known: Tensor) -> Tensor:
    waiting, dtype, upstreams = [known], dtype_of(source), []

    def note(upstream: Tensor) -> Tensor:
        upstreams.append(upstream)
        return upstream

    def hand_over(_: Tensor) -> Tensor:
        if not waiting:
            raise RuntimeError(f"{op}: backward can reach the weight only once, so add the losses and call it once")
        return as_dtype(waiting.pop().scale_(upstreams.pop()), dtype)

    # There are two steps because Paddle casts a gradient to its source's type, before any hook sees it.
    return detour(detour(source, value, hand_over), value, note)
