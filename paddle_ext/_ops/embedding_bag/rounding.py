"""The twin of update.h's rounding. Few devices can multiply unsigned integers, so it runs on the host."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ..._paddle.tensors import moved_to

# The spacing of the numbers just above 1, and the least normal number.
_FORMATS = {"float16": (2.0**-10, 2.0**-14), "bfloat16": (2.0**-7, 2.0**-126)}


def _mix(state: np.ndarray, value: Any) -> np.ndarray:
    state = (state ^ np.asarray(value).astype(np.uint32)) * np.uint32(0x2C1B3C6D)
    state = (state ^ state >> 15) * np.uint32(0x297A2D39)
    return np.asarray(state ^ state >> 15)


def round_stochastically(values: Tensor, dtype: str, step: int, table: int, rows: Tensor) -> Tensor:
    """float32 `[rows, dim]` values, each moved to one of the two numbers of `dtype` round it."""
    x, hashes = values.numpy().astype(np.float64), np.ones((1, 1), np.uint32)
    for part in (step, table, rows.numpy()[:, None], np.arange(x.shape[1])):
        hashes = _mix(hashes, part)
    epsilon, least_normal = _FORMATS[dtype]
    spacing = np.maximum(2.0 ** (np.frexp(x)[1] - 1), least_normal) * epsilon
    below = np.floor(x / spacing)
    with np.errstate(invalid="ignore", over="ignore"):
        rounded = ((below + (x / spacing - below > (hashes >> 8) * 2.0**-24)) * spacing).astype(np.float32)
    return moved_to(paddle.to_tensor(rounded), values.place)
