"""RowConv. Its twin is a sum of shifted copies."""

from __future__ import annotations

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from .._errors import ArgumentValueError
from .._paddle import as_dtype, dtype_of, is_eager
from .._paddle.stock import append, concat, keep, positions, scalar, size, widen
from . import kernels

_ALL_FRAMES = 2**62


def row_conv(x: Tensor, weight: Tensor, lengths: Tensor | None, act: str | None, streaming: bool) -> Tensor:
    """A streaming call leaves out the frames whose lookahead is incomplete."""
    if not kernels.can_run(weight, has_cuda_kernel=True):
        return _row_conv_twin(x, weight, lengths, act, streaming)
    needs_grad = kernels.needs_grad(x, weight)
    return kernels.call("row_conv", x, weight, lengths, act=act or "none", streaming=streaming, needs_grad=needs_grad)[
        0
    ]


def recent_frames(state: Tensor | None, chunk: Tensor, most: int | None) -> Tensor:
    """A copy of the last `most` frames, or of all, of the state followed by the chunk."""
    if not kernels.can_run(chunk):
        return _recent_frames_twin(state, chunk, most)
    state = kernels.optional(state, chunk)
    return kernels.call("row_conv_recent_frames", state, chunk, most=_ALL_FRAMES if most is None else most)[0]


def _check_lengths(lengths: np.ndarray, time: int, packed: bool) -> None:
    bad = (lengths < 0) | (lengths > time)
    if bad.any():
        place = bad.argmax()
        raise ArgumentValueError(f"lengths[{place}] = {lengths[place]} is outside [0, {time}]")
    if packed and lengths.sum() != time:
        raise ArgumentValueError(f"lengths must sum to the {time} rows of x, got {lengths.sum()}")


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


def _row_conv_twin(x: Tensor, weight: Tensor, lengths: Tensor | None, act: str | None, streaming: bool) -> Tensor:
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


def _recent_frames_twin(state: Tensor | None, chunk: Tensor, most: int | None) -> Tensor:
    frames = chunk if state is None else concat([state, chunk], 1)
    return frames if most is None else paddle.assign(frames[:, -most:] if most else frames[:, :0])
