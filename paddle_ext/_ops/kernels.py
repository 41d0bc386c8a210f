"""Where the kernels can run, and how to call one."""

from __future__ import annotations

import functools
import math
import os
import re
import struct
import warnings
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from .. import _checks
from .._build.library import load
from .._errors import ArgumentIndexError, ArgumentTypeError, ArgumentValueError, OutOfMemoryError
from .._paddle.custom_ops import run_custom_op
from .._paddle.serving import stock_only
from .._paddle.tensors import device_of, is_eager, is_initialized, wide_dtype
from .._paddle.tracing import in_old_static_mode
from . import devices

_requested = os.environ.get("PADDLE_EXT_BACKEND") or "native"
library = load() if _checks.choice("PADDLE_EXT_BACKEND", _requested, ("native", "composed")) == "native" else None

deferring = False

# Paddle wraps a kernel's message as "(InvalidArgument) op: message (at file:line)".
_KERNEL_MESSAGE = re.compile(r"\(\w+\) [\w ]+: (.*?) \(at custom_ops/", re.DOTALL)
_REFUSALS = {
    ValueError: ArgumentValueError,
    TypeError: ArgumentTypeError,
    IndexError: ArgumentIndexError,
    MemoryError: OutOfMemoryError,
}


def can_run(op: str, tensor: Tensor, *, quiet: bool = False) -> bool:
    """Whether an op has kernels for this tensor's device. Unless `quiet`, warns if a GPU could have had one."""
    if library is None or stock_only.get():
        return False
    device = device_of(tensor)
    if device == "cpu":
        return True
    verdict = devices.verdict_for(library, device)
    if not (quiet or library.gpu_type) and device.startswith("gpu") and os.environ.get("PADDLE_EXT_CUDA") != "0":
        warn_of_twins_on_gpus()
    return verdict.backend == "native" and op not in verdict.twins


def warn_of_twins_on_gpus() -> None:
    """Once, if this Paddle has CUDA and we have no kernels for it."""
    if paddle.is_compiled_with_cuda():
        verdict = devices.verdict_for(library, "gpu:0", tries=False)
        if verdict.backend != "native":
            _warn_once(
                f"paddle_ext: GPU tensors get the slower twins, because {verdict.reason}. To get the CUDA kernels, "
                "put nvcc on the path, unset PADDLE_EXT_CUDA and PADDLE_EXT_BACKEND, and install paddle_ext again."
            )


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def defer_errors(enabled: bool) -> None:
    global deferring
    deferring = enabled
    if library and (text := library.functions.paddle_ext_defer_errors(enabled).decode()):
        raise (ArgumentValueError, ArgumentTypeError, ArgumentIndexError)[int(text[0])](text[1:])


def call(op: str, *inputs: Tensor | Sequence[Tensor] | None, **attributes: Any) -> list[Tensor]:
    """Runs a registered op. Its attributes have the names that its op.cc gives them."""
    assert library is not None
    try:
        if library.call_directly and paddle.in_dynamic_mode():
            outputs = library.call_directly(op, inputs, attributes, paddle.is_grad_enabled(), False)
            if outputs is not None:
                return outputs
        if in_old_static_mode():
            raise ArgumentValueError("there are no kernels for the old static programs: unset FLAGS_enable_pir_api=0")
        names = library.attribute_names[op]
        assert len(names) == len(attributes), f"{op} takes {names}"
        return run_custom_op(f"paddle_ext_{op}", *inputs, *[attributes[name] for name in names])
    except tuple(_REFUSALS) as error:
        if message := _KERNEL_MESSAGE.search(str(error)):
            raise _REFUSALS[type(error)](message[1]) from None
        raise


def try_unchecked(op: str, inputs: tuple[Any, ...], attributes: dict[str, Any]) -> list[Tensor] | None:
    """For a short cut. None unless the inputs are CPU tensors that need no gradient, and the binding accepts them."""
    if library is None or library.call_directly is None or stock_only.get():
        return None
    return library.call_directly(op, inputs, attributes, paddle.is_grad_enabled(), True)


def bits(*flags: bool) -> int:
    packed = 0
    for flag in reversed(flags):
        packed = 2 * packed + flag
    return packed


def needs_grad(*inputs: Tensor | None) -> int:
    """A bit for each of an op's first inputs. A graph may be asked for any gradient later, so there all are set."""
    if not paddle.in_dynamic_mode():
        return bits(*[value is not None for value in inputs])
    if not paddle.is_grad_enabled():
        return 0
    return bits(*[value is not None and not value.stop_gradient for value in inputs])


@functools.lru_cache(maxsize=256)
def real(value: float) -> int:
    """Captured graphs have no double attribute, so a real number travels as its bits."""
    return int(struct.unpack("q", struct.pack("d", value + 0.0))[0])  # The cache takes −0 for 0.


def optional(value: Tensor | None, like: Tensor) -> Tensor | None:
    """A captured graph cannot differentiate an op that lacks a differentiable input, so it gets an empty one."""
    return paddle.empty([0], wide_dtype(like)) if value is None and not is_eager(like) else value


def constants(values: list[Tensor]) -> list[Tensor]:
    """Paddle marks every output as differentiable, integers too."""
    for value in values:
        value.stop_gradient = True
    return values


def prefer_huge_pages(table: Tensor) -> None:
    """For a table that one of our layers owns. Huge pages shorten each lookup's page walk."""
    if library and is_eager(table) and is_initialized(table) and table.place.is_cpu_place():
        library.functions.paddle_ext_prefer_huge_pages(table.data_ptr(), math.prod(table.shape) * table.element_size())
