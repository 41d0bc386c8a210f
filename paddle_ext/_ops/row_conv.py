"""RowConv. Its twin is Paddle's depthwise convolution."""

from __future__ import annotations

from typing import Any, NamedTuple

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from .._errors import ArgumentValueError
from .._paddle.serving import rearranged
from .._paddle.stock import (
    append,
    checked,
    concat,
    count_up_to,
    keep,
    placed,
    positions,
    size,
    span,
    take_rows,
    widen,
    without_last,
)
from .._paddle.tensors import as_dtype, dtype_of, is_eager
from . import kernels

_ALL_FRAMES = 2**62
_FEW_FRAMES = 16  # Up to this many, a product and a sum for each frame beat the twin's convolution.


class Filter(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None
    act: str | None = None


def row_conv(x: Tensor, filter: Filter, lengths: Tensor | None = None, past: int = 0, held: int = 0) -> Tensor:
    """Each sequence's last `held` frames go unanswered."""
    weight, bias, act = filter
    if not kernels.can_run("row_conv", weight):
        return _row_conv_twin(x, filter, lengths, past, held)
    attributes = {"act": act or "none", "past": past, "held": held}
    needs_grad = kernels.needs_grad(x, weight, lengths, bias)
    inputs = x, weight, lengths, kernels.optional(bias, x)
    return kernels.call("row_conv_general", *inputs, **attributes, needs_grad=needs_grad)[0]


def push(chunk: Tensor, history: Tensor | None, filter: Filter, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
    """The outputs whose last frame is in the chunk, and the next history. None stands for a history of zeros."""
    weight, bias, act = filter
    if not kernels.can_run("row_conv", weight):
        return _push_twin(chunk, history, filter, lengths)
    inputs = chunk, kernels.optional(history, chunk), weight, kernels.optional(bias, chunk), lengths
    needs_grad = kernels.needs_grad(chunk, history, weight, bias, lengths)
    out, next_history = kernels.call("row_conv_push", *inputs, act=act or "none", needs_grad=needs_grad)
    return out, next_history


def try_push(chunk: Any, history: Any, weight: Any, bias: Any, act: str | None) -> list[Tensor] | None:
    """A short cut, for arguments that have not been checked."""
    inputs = chunk, history, weight, bias, None
    return kernels.try_unchecked("row_conv_push", inputs, {"act": act or "none", "needs_grad": 0})


def recent_frames(state: Tensor | None, chunk: Tensor, most: int | None) -> Tensor:
    """A copy of the last `most` frames, or of all, of the state followed by the chunk."""
    if not kernels.can_run("row_conv", chunk):
        return _recent_frames_twin(state, chunk, most)
    state = kernels.optional(state, chunk)
    return kernels.call("row_conv_recent_frames", state, chunk, most=_ALL_FRAMES if most is None else most)[0]


def _checked_lengths(lengths: Tensor, time: Any, packed: bool) -> Tensor:
    """As int64."""
    if not is_eager(lengths):
        some = append(lengths.astype("int64"), 0)
        in_range = (some.min() >= 0) & (some.max() <= time)
        return checked(some, in_range & (some.sum() == time) if packed else in_range)[:-1]
    given = lengths.numpy()
    if (bad := (given < 0) | (given > time)).any():
        raise ArgumentValueError(f"lengths[{bad.argmax()}] = {given[bad.argmax()]} is outside [0, {time}]")
    if packed and given.sum() != time:
        raise ArgumentValueError(f"lengths must sum to the {time} rows of x, got {given.sum()}")
    return as_dtype(lengths, "int64")


def _correlate(frames: Tensor, weight: Tensor, past: int) -> Tensor:
    """Along the middle axis of `[batch, time, channels]`, with zeros on both sides."""
    taps, channels = weight.shape
    if 0 in frames.shape:
        return frames * weight[0]
    if frames.shape[1] > 0:
        taps = min(taps, frames.shape[1] + past)
    # Gathering makes the weight's gradient contiguous. DataParallel's reducer misreads a transposed one.
    filters = paddle.gather(weight, positions(taps)).T.reshape([channels, 1, 1, taps])
    options = {"padding": [0, 0, past, taps - 1 - past], "groups": channels}
    if is_eager(frames):  # The CPU predictor would misread channels that come last.
        return F.conv2d(frames.unsqueeze(1), filters, **options, data_format="NHWC").squeeze(1)
    out = F.conv2d(frames.transpose([0, 2, 1]).unsqueeze(2), filters, **options)
    return out.transpose([0, 2, 3, 1]).squeeze(1)  # It would fuse the other order, and then break a Linear after it.


def _correlate_packed(x: Tensor, weight: Tensor, lengths: Tensor, past: int) -> Tensor:
    """Lays the sequences out as one, with enough zeros between them. The last row of x is a sentinel."""
    frames, gap = positions(size(x)), weight.shape[0] - 1
    places = frames + gap * count_up_to(append(lengths, 1).cumsum(0), size(frames))
    spread = placed(places, x, size(x) + gap * size(lengths))
    return paddle.gather(_correlate(spread.unsqueeze(0), weight, past).squeeze(0), places)


def _within(lengths: Tensor, frames: Tensor) -> Tensor:
    """[batch, time, 1]."""
    return (positions(size(frames, 1) + 1) < lengths.unsqueeze(1))[:, :-1].unsqueeze(2)


def _finish(sums: Tensor, filter: Filter) -> Tensor:
    out = sums if filter.bias is None else sums + widen(filter.bias)
    if not filter.act:
        return out
    return keep(~(out <= 0), out) if filter.act == "relu" else getattr(F, filter.act)(out)


def _sequence_twin(x: Tensor, filter: Filter, lengths: Tensor | None, past: int) -> Tensor:
    """For a matrix, which is one sequence or several packed."""
    frames, weight = append(widen(x), 0), widen(filter.weight)
    if lengths is None:
        return without_last(_finish(_correlate(frames.unsqueeze(0), weight, past).squeeze(0), filter))
    return without_last(_finish(_correlate_packed(frames, weight, lengths, past), filter))


def _batch_twin(x: Tensor, filter: Filter, lengths: Tensor | None, past: int, held: int) -> Tensor:
    """`lengths` counts the frames that are answered."""
    frames, weight = widen(x), widen(filter.weight)
    # Where a graph's size may turn out to be 0, it gets one more sequence, or frame.
    more_sequences, more_frames = x.shape[0] < 0, x.shape[1] < 0
    frames = append(frames, 0, axis=1) if more_frames else frames
    frames = append(frames, 0) if more_sequences else frames
    if lengths is not None:
        lengths = append(lengths, 0) if more_sequences else lengths
        frames = keep(_within(lengths + held, frames), frames)
    unanswered = held + more_frames
    if held == weight.shape[0] - 1 and not past and 0 < x.shape[1] - held <= _FEW_FRAMES:
        windows = (frames[:, t : t + held + 1] for t in range(x.shape[1] - held))
        out, unanswered = paddle.stack([(window * weight).sum(1) for window in windows], 1), 0
    else:
        out = _correlate(frames, weight, past)
    out = _finish(out, filter)
    out = out if lengths is None else keep(_within(lengths, out), out)
    if unanswered or more_sequences:
        return rearranged(lambda each: each[: -1 if more_sequences else None, : -unanswered or None], out)
    return out


def _row_conv_twin(x: Tensor, filter: Filter, lengths: Tensor | None, past: int, held: int) -> Tensor:
    lengths = None if lengths is None else _checked_lengths(lengths, size(x, x.ndim - 2), x.ndim == 2)
    out = _batch_twin(x, filter, lengths, past, held) if x.ndim == 3 else _sequence_twin(x, filter, lengths, past)
    return as_dtype(out, dtype_of(x))


def _push_twin(chunk: Tensor, history: Tensor | None, filter: Filter, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
    held, channels = filter.weight.shape[0] - 1, filter.weight.shape[1]
    frames = widen(chunk)
    lengths = None if lengths is None else _checked_lengths(lengths, size(chunk, 1), packed=False)
    if held:
        before = paddle.zeros([size(chunk), held, channels], frames.dtype) if history is None else widen(history)
        frames = concat([before, frames], 1)
    if not held and history is not None:
        next_history = paddle.assign(history)  # An export may have no input that it does not use.
    elif lengths is None or not held:
        next_history = _recent_frames_twin(None, frames, held)
    else:
        first_rows = append(positions(size(chunk)) * size(frames, 1) + lengths, 0)
        rows = append(frames, 0).reshape([-1, channels])
        next_history = without_last(take_rows(rows, first_rows.unsqueeze(1) + positions(held)))
    out = _batch_twin(frames, filter, lengths, 0, held)
    return as_dtype(out, dtype_of(chunk)), as_dtype(next_history, dtype_of(chunk))


def _recent_frames_twin(state: Tensor | None, chunk: Tensor, most: int | None) -> Tensor:
    frames = chunk if state is None else concat([state, chunk], 1)
    if most is None:
        return frames
    return paddle.assign(span(frames, -most, None, 1) if most else span(frames, 0, 0, 1))
