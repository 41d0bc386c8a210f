"""RowConv as a sum of shifted copies."""

from __future__ import annotations

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from .._checks import as_dtype, dtype_of, is_eager
from .common import append, concat, keep, positions, scalar, size, widen


def _check_lengths(lengths: np.ndarray, time: int, packed: bool) -> None:
    for place in np.flatnonzero((lengths < 0) | (lengths > time))[:1]:
        raise ValueError(f"lengths[{place}] = {lengths[place]} is outside [0, {time}]")
    if packed and lengths.sum() != time:
        raise ValueError(f"lengths must sum to the {time} rows of x, got {lengths.sum()}")


def _frames_left(x: Tensor, lengths: Tensor | None) -> Tensor:
    """For each frame, how many its sequence has from there on: [batch or 1, time, 1]."""
    time = size(x, -2)
    frames = positions(time + 1).unsqueeze(0)
    if lengths is None:
        ends = scalar(time)
    elif x.ndim == 3:
        ends = lengths.astype("int64").unsqueeze(1)
    else:
        bounds = append(lengths.astype("int64"), 1).cumsum()
        ends = paddle.gather(bounds, paddle.searchsorted(bounds, frames[0], right=True))
    return (ends - frames)[:, :-1].unsqueeze(2)


def row_conv(x: Tensor, weight: Tensor, lengths: Tensor | None, act: str | None, streaming: bool) -> Tensor:
    if lengths is not None and is_eager(lengths):
        _check_lengths(lengths.numpy(), x.shape[-2], x.ndim == 2)
    taps, channels = weight.shape
    left, filters = _frames_left(x, lengths), widen(weight)
    frames = widen(x) if x.ndim == 3 else widen(x).unsqueeze(0)
    padded = concat([frames, paddle.zeros([size(frames), taps, channels], frames.dtype)], 1)
    out = keep(left > 0, frames) * filters[0]
    for k in range(1, taps if frames.shape[1] < 0 else min(taps, frames.shape[1])):
        out = out + keep(left > k, padded[:, k : k - taps]) * filters[k]
    if act:
        out = keep(~(out <= 0), out) if act == "relu" else getattr(F, act)(out)
    out = keep(left > 0, out)
    if streaming and taps > 1:
        out = out[:, : 1 - taps]
    return as_dtype(out if x.ndim == 3 else out.squeeze(0), dtype_of(x))


def recent_frames(state: Tensor | None, chunk: Tensor, most: int | None) -> Tensor:
    frames = chunk if state is None else concat([state, chunk], 1)
    return frames if most is None else paddle.assign(frames[:, -most:] if most else frames[:, :0])
