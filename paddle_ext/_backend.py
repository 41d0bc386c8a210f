"""Chooses between the kernels (`_native.ops`) and their twins (`_composed`), which have the same functions."""

from __future__ import annotations

import math
import os
from typing import Any

import paddle
from paddle import Tensor

from . import _checks, _composed
from ._native import library, ops

_requested = _checks.choice(
    "PADDLE_EXT_BACKEND", os.environ.get("PADDLE_EXT_BACKEND") or "native", ("native", "composed")
)
loaded = library.load() if _requested == "native" else None


def of(tensor: Tensor, has_cuda_kernel: bool = False) -> Any:
    """The back end for a tensor. A graph's values have no device yet, so Paddle's current one decides."""
    if loaded is None:
        return _composed
    if _checks.is_eager(tensor):
        if tensor.is_dist():
            return _composed
        on_cpu, on_gpu = tensor.place.is_cpu_place(), loaded.cuda and tensor.place.is_gpu_place()
    else:
        on_cpu, on_gpu = paddle.get_device() == "cpu", loaded.cuda and paddle.get_device().startswith("gpu")
    return ops if on_cpu or (on_gpu and has_cuda_kernel) else _composed


def for_random_access(table: Tensor) -> None:
    """Moves a table that one of our layers owns onto huge pages, which shortens each lookup's page walk."""
    if loaded and _checks.is_eager(table) and table._is_initialized() and table.place.is_cpu_place():
        loaded.functions.paddle_ext_prefer_huge_pages(table.data_ptr(), math.prod(table.shape) * table.element_size())
