"""EmbeddingBag over rows of 8 or 4 bits, for serving."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .. import _checks
from .._entry import named, traceable
from .._errors import ArgumentTypeError, ArgumentValueError, OutOfMemoryError
from .._ops import embedding_bag as op
from .._ops import kernels
from .._paddle.layers import LayerWithTypedBuffers, own_parameters, through_pre_hooks
from ._embedding_bag import MAX_ROWS, EmbeddingBag, checked_bags, checked_options

WIDEST = 2**24
_CHUNK_ELEMENTS = 1 << 20


def _quantize(rows: np.ndarray, bits: int) -> np.ndarray:
    """Each row as its codes, then its scale and offset as little-endian float32."""
    offset = rows.min(1, keepdims=True).astype("<f4")
    scale = ((rows.max(1, keepdims=True) - offset) / (2**bits - 1)).astype("<f4")
    codes = np.rint((rows - offset) / np.where(scale > 0, scale, 1)).clip(0, 2**bits - 1).astype(np.uint8)
    if bits == 4:
        codes = np.pad(codes, ((0, 0), (0, codes.shape[1] % 2)))
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    return np.concatenate([codes, scale.view(np.uint8), offset.view(np.uint8)], 1)


def blank_table(rows: int, dim: int, bits: int) -> Tensor:
    width = (dim * bits + 7) // 8 + 8
    try:
        table = paddle.zeros([rows, width], "uint8")
    except MemoryError as error:
        raise OutOfMemoryError(f"a table of {rows} × {width} bytes cannot be allocated") from error
    kernels.prefer_huge_pages(table)
    return table


def packed_rows(
    name: str, table: Tensor, bits: int, max_norm: float | None = None, norm_type: float = 2.0
) -> np.ndarray:
    rows, dim = table.shape
    packed, chunk = np.empty((rows, (dim * bits + 7) // 8 + 8), np.uint8), max(1, _CHUNK_ELEMENTS // dim)
    for first in range(0, rows, chunk):
        part = table.detach()[first : first + chunk].astype("float64")
        if max_norm is not None:
            each_row = op.Bags(paddle.arange(len(part)).unsqueeze(1), max_norm=float(max_norm), norm_type=norm_type)
            part = op.embedding_bag(part.clone(), each_row)
        values = part.numpy()
        fits = np.abs(values) <= np.finfo(np.float32).max
        if not fits.all():
            row, column = np.argwhere(~fits)[0]
            raise ArgumentValueError(f"{name}[{first + row}, {column}] = {values[row, column]} cannot be quantised")
        packed[first : first + chunk] = _quantize(values, bits)
    return packed


@traceable("QuantizedEmbeddingBag")
def _look_up(
    x: Tensor, table: Tensor, offsets: Any, weights: Any, options: dict[str, Any], bits: int, dim: int
) -> Tensor:
    _checks.tensor("weight", table, ["uint8"])
    bags = checked_bags(x, offsets, weights, "float32", options)
    return op.quantized_embedding_bag(table, bags, bits, dim)


class QuantizedEmbeddingBag(LayerWithTypedBuffers):
    """An `EmbeddingBag` whose rows are stored as `code · scale + offset`, and looked up as they are.

    The buffer `weight` is uint8, `[rows, ⌈dim · bits / 8⌉ + 8]`. Fill it with `from_float` or `set_state_dict`.
    Outputs are float32.

    Examples:
        >>> trained = paddle_ext.nn.EmbeddingBag(1000, 64)
        >>> small = paddle_ext.nn.QuantizedEmbeddingBag.from_float(trained, bits=4)
        >>> list(small.weight.shape), list(small(paddle.to_tensor([[1, 2, 3]])).shape)
        ([1000, 40], [1, 64])
    """

    @named("QuantizedEmbeddingBag")
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        mode: str = "mean",
        *,
        bits: int = 8,
        padding_idx: int | None = None,
        include_last_offset: bool = False,
    ) -> None:
        super().__init__()
        rows = _checks.integer("num_embeddings", num_embeddings, 1, MAX_ROWS)
        self._dim = _checks.integer("embedding_dim", embedding_dim, 1, WIDEST)
        self._bits = _checks.choice("bits", bits, (8, 4))
        self._options = checked_options(rows, mode, padding_idx, include_last_offset)
        self.register_buffer("weight", blank_table(rows, self._dim, self._bits))

    @classmethod
    @named("QuantizedEmbeddingBag.from_float")
    def from_float(cls, layer: EmbeddingBag, bits: int = 8) -> QuantizedEmbeddingBag:
        """Quantises a layer's table, keeping its mode and options. Its `max_norm` is applied to every row first.

        Each value is off by at most half of its row's step, `(max − min) / (2^bits − 1)`, plus float32 rounding.

        Examples:
            >>> layer = paddle_ext.nn.EmbeddingBag.from_pretrained(paddle.to_tensor([[0.0, 7.2, 15.0]]))
            >>> paddle_ext.nn.QuantizedEmbeddingBag.from_float(layer, bits=4)(paddle.to_tensor([[0]])).tolist()
            [[0.0, 7.0, 15.0]]
        """
        if not isinstance(layer, EmbeddingBag):
            raise ArgumentTypeError(f"layer must be an EmbeddingBag, got {type(layer).__name__}")
        if "weight" not in own_parameters(layer):  # A hook computes it, as under `weight_norm`.
            through_pre_hooks(layer, paddle.zeros([0, 1], "int64"))
        table, options = layer.weight, layer._options
        rows, dim = table.shape
        kept = {key: options[key] for key in ("mode", "padding_idx", "include_last_offset")}
        quantized = cls(rows, dim, bits=bits, **kept)
        quantized.weight.set_value(
            packed_rows("layer.weight", table, quantized._bits, options["max_norm"], options["norm_type"])
        )
        return quantized

    def forward(self, x: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        """See `embedding_bag`."""
        return _look_up(x, self.weight, offsets, per_sample_weights, self._options, self._bits, self._dim)

    def _buffer_dtype(self, key: str) -> str | None:
        return "uint8" if key == "weight" else None

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, {self._dim}, mode={self._options['mode']}, bits={self._bits}"
