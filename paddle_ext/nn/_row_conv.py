"""RowConv: a depthwise convolution along time, offline and streaming."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from .. import _checks
from .._entry import graph_breaking, named, traceable
from .._errors import ArgumentValueError
from .._ops import row_conv as op
from .._paddle.amp import auto_cast, auto_cast_is_on, half_dtype
from .._paddle.layers import has_pre_hooks, parameter_of, through_pre_hooks
from .._paddle.stock import size
from .._paddle.tensors import dtype_of, is_eager, is_tensor

_ACTIVATIONS = (None, "relu", "tanh", "sigmoid", "silu")


def _checked_filter(x: Tensor, weight: Tensor, bias: Tensor | None, act: str | None) -> op.Filter:
    """x has been through `auto_cast`, and its channels are its last axis."""
    weight, bias = auto_cast("row_conv", weight), auto_cast("row_conv", bias)
    dtype, shape = _checks.tensor("weight", weight, [dtype_of(x)]), list(x.shape)
    _checks.shape("weight", weight, ["taps", shape[-1]], f"x of shape {shape}")
    if weight.shape[0] == 0:
        raise ArgumentValueError(f"weight must have at least one row, got shape {list(weight.shape)}")
    if bias is not None:
        _checks.tensor("bias", bias, [dtype])
        _checks.shape("bias", bias, [weight.shape[1]], "weight")
    return op.Filter(weight, bias, _checks.choice("act", act, _ACTIVATIONS))


def _checked_lengths(lengths: Any, x: Tensor) -> Tensor | None:
    if lengths is None:
        return None
    lengths, rows = _checks.index_tensor("lengths", lengths), x.shape[0]
    _checks.shape("lengths", lengths, [rows if x.ndim == 3 else "sequences"])
    if lengths.shape[0] == 0 and rows > 0:  # A kernel could not tell it from no lengths.
        raise ArgumentValueError(f"lengths must sum to the {rows} rows of x, got []")
    return lengths


def _plain_push(self: RowConv, chunk: Any, history: Any = None, lengths: Any = None) -> tuple[Tensor, ...] | None:
    if lengths is not None or auto_cast_is_on() or has_pre_hooks(self):
        return None
    outputs = op.try_push(chunk, history, parameter_of(self, "weight"), self.bias, self._act)
    return tuple(outputs) if outputs else None


@traceable("row_conv")
def row_conv(
    x: Tensor,
    weight: Tensor,
    lengths: Tensor | Sequence[int] | None = None,
    act: str | None = None,
    name: str | None = None,
    *,
    bias: Tensor | None = None,
    past_context_size: int = 0,
) -> Tensor:
    """Computes `out[t] = act(bias + Σₖ weight[k] · x[t + k − past])` channel by channel, within each sequence.

    Args:
        x: Padded `[batch, time, channels]`, or packed `[frames, channels]`.
        weight: `[past + future + 1, channels]`, of x's dtype. Under `auto_cast`, all are cast to its type.
        lengths: Each sequence's length. Padding is never read and gives zeros. For packed input they sum to its
            rows; without them it is one sequence.
        act: None, "relu", "tanh", "sigmoid" or "silu".
        bias: `[channels]`.
        past_context_size: How many of the weight's first rows meet earlier frames.

    Examples:
        >>> x = paddle.to_tensor([[1.0], [2.0], [3.0], [4.0]])
        >>> weight = paddle.to_tensor([[1.0], [10.0], [100.0]])
        >>> paddle_ext.nn.functional.row_conv(x, weight, lengths=[3, 1]).tolist()
        [[321.0], [32.0], [3.0], [4.0]]
    """
    x = auto_cast("row_conv", x)
    _checks.tensor("x", x, _checks.ALL_FLOATS)
    if x.ndim not in (2, 3):
        raise ArgumentValueError(
            f"x must have shape [batch, time, channels] or [frames, channels], got {list(x.shape)}"
        )
    filter = _checked_filter(x, weight, bias, act)
    taps = filter.weight.shape[0]
    past = _checks.integer("past_context_size", past_context_size, 0, taps - 1 if taps > 0 else 2**62)
    return op.row_conv(x, filter, _checked_lengths(lengths, x), past)


class RowConv(paddle.nn.Layer):
    """A `row_conv` with its own filter, which can also run on a stream.

    Args:
        num_channels: The width of a frame.
        future_context_size: How many later frames each output sees. It may be 0.
        act: None, "relu", "tanh", "sigmoid" or "silu".
        weight_attr: The filter's `ParamAttr`. The default is uniform within ±1/√taps.
        past_context_size: How many earlier frames each output sees. With no later ones, the layer is causal.
        bias_attr: False for no bias. Otherwise its `ParamAttr`, or None or True for zeros.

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
        *,
        past_context_size: int = 0,
        bias_attr: Any = False,
    ) -> None:
        super().__init__(name)
        self._channels = _checks.integer("num_channels", num_channels, 1)
        self._future = _checks.integer("future_context_size", future_context_size, 0)
        self._past = _checks.integer("past_context_size", past_context_size, 0)
        self._context = self._past + self._future
        self._act = _checks.choice("act", act, _ACTIVATIONS)
        bound = (self._context + 1) ** -0.5
        initializer = paddle.nn.initializer.Uniform(-bound, bound)
        self.weight = _checks.parameter(self, [self._context + 1, self._channels], weight_attr, initializer)
        self.bias = self.create_parameter([self._channels], bias_attr, is_bias=True)

    def forward(self, x: Tensor, lengths: Tensor | Sequence[int] | None = None) -> Tensor:
        """See `row_conv`."""
        return row_conv(x, self.weight, lengths, self._act, bias=self.bias, past_context_size=self._past)

    @graph_breaking("RowConv.initial_state")
    def initial_state(self, batch: int) -> Tensor:
        """The state of `batch` new streams. A state is the past context, at first zeros, and the unanswered frames.

        Examples:
            >>> list(paddle_ext.nn.RowConv(8, 2).initial_state(3).shape)
            [3, 0, 8]
        """
        count = batch if is_tensor(batch) and not is_eager(batch) else _checks.integer("batch", batch, 0)
        return auto_cast("row_conv", paddle.zeros([count, self._past, self._channels], self.weight.dtype))

    def _checked_frames(
        self, name: str, frames: Tensor, batch: int | str = "batch", count: int | str = "frames"
    ) -> Tensor:
        frames, own = auto_cast("row_conv", frames), dtype_of(self.weight)
        _checks.tensor(name, frames, [own if own == "float64" else half_dtype("row_conv") or own])
        _checks.shape(name, frames, [batch, count, self._channels])
        if name == "state" and frames.shape[1] > self._context:
            raise ArgumentValueError(f"state may hold at most {self._context} frames, got shape {list(frames.shape)}")
        if name == "state" and 0 <= frames.shape[1] < self._past:
            raise ArgumentValueError(f"state must hold the {self._past} past frames, got shape {list(frames.shape)}")
        return frames

    def _filter(self, frames: Tensor) -> op.Filter:
        return _checked_filter(frames, self.weight, self.bias, self._act)

    @graph_breaking("RowConv.push", short_cut=_plain_push)
    def push(
        self, chunk: Tensor, history: Tensor | None = None, lengths: Tensor | Sequence[int] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Streaming with fixed shapes, so that any streams can share a call. Returns the output and the next history.

        The output has the chunk's shape, and lags it by `future_context_size` frames. Drop that many of a stream's
        first outputs, and end it with as many frames of zeros: what is left equals `forward` to the bit.

        Args:
            chunk: `[streams, t, channels]`.
            history: Each stream's last frames, `[streams, past + future, channels]`. Zeros, or None, start a stream.
            lengths: How many of the chunk's frames each stream takes. Its other outputs are zeros.

        Examples:
            >>> layer, x = paddle_ext.nn.RowConv(8, 2), paddle.randn([1, 5, 8])
            >>> first, history = layer.push(x)
            >>> last, _ = layer.push(paddle.zeros([1, 2, 8]), history)
            >>> paddle.concat([first[:, 2:], last], 1).tolist() == layer(x).tolist()
            True
        """
        chunk = self._checked_frames("chunk", through_pre_hooks(self, chunk))
        if history is not None:
            history = self._checked_frames("history", history, chunk.shape[0], self._context)
        return op.push(chunk, history, self._filter(chunk), _checked_lengths(lengths, chunk))

    @graph_breaking("RowConv.step")
    def step(self, chunk: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Takes `[batch, t, channels]`, and returns the frames whose lookahead is complete and the next state.

        It changes neither the layer nor `state`. All steps and the flush, concatenated, equal `forward` to the bit.

        Examples:
            >>> out, state = paddle_ext.nn.RowConv(8, 2).step(paddle.randn([1, 5, 8]))
            >>> out.shape[1], state.shape[1]
            (3, 2)
        """
        chunk = self._checked_frames("chunk", through_pre_hooks(self, chunk))
        if state is not None:
            state = self._checked_frames("state", state, chunk.shape[0])
        elif self._past:
            state = self.initial_state(size(chunk))
        out = op.row_conv(op.recent_frames(state, chunk, None), self._filter(chunk), held=self._context)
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
        state = self._checked_frames("state", state)
        through_pre_hooks(self, state)  # They have seen these frames already, and are called for the weight's sake.
        return op.row_conv(state, self._filter(state), held=self._past)

    def extra_repr(self) -> str:
        past, act = f", past_context_size={self._past}" * bool(self._past), f", act={self._act}" * bool(self._act)
        return f"{self._channels}, future_context_size={self._future}{past}{act}"
