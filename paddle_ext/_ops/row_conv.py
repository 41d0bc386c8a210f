"""RowConv. Its twin is Paddle's depthwise convolution."""

from __future__ import annotations

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from .._errors import ArgumentValueError
from .._paddle import as_dtype, dtype_of, is_eager
from .._paddle.stock import append, concat, keep, positions, size, sum_by, widen
from . import kernels

_ALL_FRAMES = 2**62


def row_conv(x: Tensor, weight: Tensor, lengths: Tensor | None, act: str | None, streaming: bool) -> Tensor:
    """A streaming call leaves out the frames whose lookahead is incomplete."""
    if not kernels.can_run(weight):
        return _row_conv_twin(x, weight, lengths, act, streaming)
    attributes = {"act": act or "none", "streaming": streaming, "needs_grad": kernels.needs_grad(x, weight, lengths)}
    return kernels.call("row_conv", x, weight, lengths, **attributes)[0]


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


def _correlate(frames: Tensor, weight: Tensor) -> Tensor:
    """Along the middle axis of `[batch, time, channels]`, with zeros after the end."""
    taps, channels = weight.shape
    if 0 in frames.shape:
        return frames * weight[0]
    if frames.shape[1] > 0:
        taps = min(taps, frames.shape[1])
    # Gathering makes the weight's gradient contiguous. DataParallel's reducer misreads a transposed one.
    filters = paddle.gather(weight, positions(taps)).T.reshape([channels, 1, 1, taps])
    images = frames.transpose([0, 2, 1]).unsqueeze(2)
    if frames.shape[1] > 0:
        out = F.conv2d(images, filters, padding=[0, 0, 0, taps - 1], groups=channels)
    else:  # One more frame, since there may turn out to be none.
        zeros = paddle.zeros([size(frames), channels, 1, taps], frames.dtype)
        out = F.conv2d(concat([images, zeros], 3), filters, groups=channels)[:, :, :, :-1]
    return out.squeeze(2).transpose([0, 2, 1])


def _correlate_packed(x: Tensor, weight: Tensor, lengths: Tensor) -> Tensor:
    """Lays the sequences out as one, with enough zeros between them."""
    frames, gap = positions(size(x) + 1), weight.shape[0] - 1
    places = frames + gap * paddle.searchsorted(append(lengths.astype("int64"), 1).cumsum(), frames, right=True)
    spread = sum_by(places, append(x, 0), size(x) + 1 + gap * size(lengths))
    return paddle.gather(_correlate(spread.unsqueeze(0), weight).squeeze(0), places)[:-1]


def _row_conv_twin(x: Tensor, weight: Tensor, lengths: Tensor | None, act: str | None, streaming: bool) -> Tensor:
    if lengths is not None and is_eager(lengths):
        _check_lengths(lengths.numpy(), x.shape[-2], x.ndim == 2)
    frames, filters, inside = widen(x), widen(weight), None
    if x.ndim == 3 and lengths is not None:
        inside = (positions(size(x, 1) + 1) < lengths.astype("int64").unsqueeze(1))[:, :-1].unsqueeze(2)
        out = _correlate(keep(inside, frames), filters)
    elif x.ndim == 3:
        out = _correlate(frames, filters)
    elif lengths is not None:
        out = _correlate_packed(frames, filters, lengths)
    else:
        out = _correlate(frames.unsqueeze(0), filters).squeeze(0)
    if act:
        out = keep(~(out <= 0), out) if act == "relu" else getattr(F, act)(out)
    if inside is not None:
        out = keep(inside, out)
    if streaming and weight.shape[0] > 1:
        out = out[:, : 1 - weight.shape[0]]
    return as_dtype(out, dtype_of(x))


def _recent_frames_twin(state: Tensor | None, chunk: Tensor, most: int | None) -> Tensor:
    frames = chunk if state is None else concat([state, chunk], 1)
    return frames if most is None else paddle.assign(frames[:, -most:] if most else frames[:, :0])
