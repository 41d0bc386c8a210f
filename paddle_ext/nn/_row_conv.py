"""RowConv: the lookahead convolution of DeepSpeech2, offline and streaming."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from .. import _checks, _paddle
from .._entry import graph_breaking, named, traceable
from .._errors import ArgumentValueError
from .._ops import row_conv as op

_ACTIVATIONS = (None, "relu", "tanh", "sigmoid", "silu")


def _convolve(x: Tensor, weight: Tensor, lengths: Any, act: str | None, streaming: bool = False) -> Tensor:
    x, weight = _paddle.auto_cast("row_conv", x), _paddle.auto_cast("row_conv", weight)
    _checks.tensor("weight", weight, [_checks.tensor("x", x, _checks.FLOATS_AND_HALVES)])
    shape = list(x.shape)
    if len(shape) not in (2, 3):
        raise ArgumentValueError(f"x must have shape [batch, time, channels] or [frames, channels], got {shape}")
    _checks.shape("weight", weight, ["taps", shape[-1]], f"x of shape {shape}")
    if weight.shape[0] == 0:
        raise ArgumentValueError(f"weight must have at least one row, got shape {list(weight.shape)}")
    if lengths is not None:
        lengths = _checks.index_tensor("lengths", lengths)
        _checks.shape("lengths", lengths, [shape[0] if len(shape) == 3 else "sequences"])
        if lengths.shape[0] == 0 and shape[0] > 0:  # A kernel could not tell it from no lengths.
            raise ArgumentValueError(f"lengths must sum to the {shape[0]} rows of x, got []")
    _checks.choice("act", act, _ACTIVATIONS)
    return op.row_conv(x, weight, lengths, act, streaming)


@traceable("row_conv")
def row_conv(
    x: Tensor,
    weight: Tensor,
    lengths: Tensor | Sequence[int] | None = None,
    act: str | None = None,
    name: str | None = None,
) -> Tensor:
    """Computes `out[t] = act(Σₖ weight[k] · x[t + k])` channel by channel, stopping at each sequence's end.

    Args:
        x: Padded `[batch, time, channels]`, or packed `[frames, channels]`.
        weight: `[future_context_size + 1, channels]`, of x's dtype. Under `auto_cast`, both are cast to its type.
        lengths: Each sequence's length. Padding is never read and gives zeros. For packed input they sum to its
            rows; without them it is one sequence.
        act: None, "relu", "tanh", "sigmoid" or "silu".

    Examples:
        >>> x = paddle.to_tensor([[1.0], [2.0], [3.0], [4.0]])
        >>> weight = paddle.to_tensor([[1.0], [10.0], [100.0]])
        >>> paddle_ext.nn.functional.row_conv(x, weight, lengths=[3, 1]).tolist()
        [[321.0], [32.0], [3.0], [4.0]]
    """
    return _convolve(x, weight, lengths, act)


class RowConv(paddle.nn.Layer):
    """A `row_conv` with its own filter, which can also run on a stream.

    Args:
        num_channels: The width of a frame.
        future_context_size: How many later frames each output sees. It may be 0.
        act: None, "relu", "tanh", "sigmoid" or "silu".
        weight_attr: The filter's `ParamAttr`. The default is uniform within ±1/√taps.

    Examples:
        >>> layer = paddle_ext.nn.RowConv(8, future_context_size=2)
        >>> x = paddle.randn([1, 5, 8])
        >>> first, state = layer.step(x[:, :4])
        >>> second, state = layer.step(x[:, 4:], state)
        >>> paddle.concat([first, second, layer.flush(state)], 1).tolist() == layer(x).tolist()
        True
    """

    @named("RowConv")
    def __init__(
        self,
        num_channels: int,
        future_context_size: int,
        act: str | None = None,
        weight_attr: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self._channels = _checks.integer("num_channels", num_channels, 1)
        self._context = _checks.integer("future_context_size", future_context_size, 0)
        self._act = _checks.choice("act", act, _ACTIVATIONS)
        bound = (self._context + 1) ** -0.5
        initializer = paddle.nn.initializer.Uniform(-bound, bound)
        self.weight = _checks.parameter(self, [self._context + 1, self._channels], weight_attr, initializer)

    def forward(self, x: Tensor, lengths: Tensor | Sequence[int] | None = None) -> Tensor:
        """See `row_conv`."""
        return row_conv(x, self.weight, lengths, self._act)

    @graph_breaking("RowConv.initial_state")
    def initial_state(self, batch: int) -> Tensor:
        """The state of `batch` new streams. A state is the frames not yet answered, so this holds none.

        Examples:
            >>> list(paddle_ext.nn.RowConv(8, 2).initial_state(3).shape)
            [3, 0, 8]
        """
        size = batch if _paddle.is_tensor(batch) and not _paddle.is_eager(batch) else _checks.integer("batch", batch, 0)
        return _paddle.auto_cast("row_conv", paddle.zeros([size, 0, self._channels], self.weight.dtype))

    def _checked_frames(self, name: str, frames: Tensor, batch: int | str = "batch") -> Tensor:
        frames, own = _paddle.auto_cast("row_conv", frames), _paddle.dtype_of(self.weight)
        _checks.tensor(name, frames, [own if own == "float64" else _paddle.half_dtype("row_conv") or own])
        _checks.shape(name, frames, [batch, "frames", self._channels])
        if name == "state" and frames.shape[1] > self._context:
            raise ArgumentValueError(f"state may hold at most {self._context} frames, got shape {list(frames.shape)}")
        return frames

    @graph_breaking("RowConv.step")
    def step(self, chunk: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Takes `[batch, t, channels]`, and returns the frames whose lookahead is complete and the next state.

        It changes neither the layer nor `state`. All steps and the flush, concatenated, equal `forward` to the bit.

        Examples:
            >>> out, state = paddle_ext.nn.RowConv(8, 2).step(paddle.randn([1, 5, 8]))
            >>> out.shape[1], state.shape[1]
            (3, 2)
        """
        chunk = self._checked_frames("chunk", chunk)
        if state is not None:
            state = self._checked_frames("state", state, chunk.shape[0])
        out = _convolve(op.recent_frames(state, chunk, None), self.weight, None, self._act, streaming=True)
        return out, op.recent_frames(state, chunk, self._context)

    @graph_breaking("RowConv.flush")
    def flush(self, state: Tensor) -> Tensor:
        """Ends the streams, and returns their last frames.

        Examples:
            >>> layer = paddle_ext.nn.RowConv(8, 2)
            >>> _, state = layer.step(paddle.randn([1, 5, 8]))
            >>> layer.flush(state).shape[1]
            2
        """
        return _convolve(self._checked_frames("state", state), self.weight, None, self._act)

    def extra_repr(self) -> str:
        return f"{self._channels}, future_context_size={self._context}" + (f", act={self._act}" if self._act else "")
