"""EmbeddingBag: a lookup and a reduction in one step."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .. import _checks
from .._entry import named, traceable
from .._errors import ArgumentValueError
from .._ops import embedding_bag as op
from .._ops import kernels
from .._ops.embedding_bag import Bags
from .._paddle.tensors import as_dtype, dtype_of, is_eager, is_initialized, wide_dtype
from .._tables import lookup
from .._training import replication, wrappers

MAX_ROWS = 2**32 - 1


def checked_padding(name: str, padding_idx: Any, rows: int) -> int | None:
    if padding_idx is None:
        return None
    least, most = (-rows, rows - 1) if rows >= 0 else (0, MAX_ROWS)  # A graph may not know the rows.
    padding = _checks.integer(name, padding_idx, least, most)
    return padding + rows if padding < 0 else padding


@_checks.remembered
def checked_options(
    rows: int,
    mode: str,
    padding_idx: int | None = None,
    include_last_offset: bool = False,
    scale_grad_by_freq: bool = False,
    max_norm: float | None = None,
    norm_type: float = 2.0,
) -> dict[str, Any]:
    """The fields of `Bags` that are not tensors."""
    return {
        "mode": _checks.choice("mode", mode, op.MODES),
        "padding_idx": checked_padding("padding_idx", padding_idx, rows),
        "include_last_offset": _checks.flag("include_last_offset", include_last_offset),
        "scale_grad_by_freq": _checks.flag("scale_grad_by_freq", scale_grad_by_freq),
        "max_norm": math.inf if max_norm is None else _checks.real("max_norm", max_norm, 1e-30),
        "norm_type": _checks.real("norm_type", norm_type, 1e-3),
    }


def checked_bags(ids: Any, offsets: Any, weights: Any, dtype: str, options: dict[str, Any], name: str = "x") -> Bags:
    """`dtype` is that of the output."""
    _checks.tensor(name, ids, _checks.INDICES)
    if offsets is not None:
        offsets = _checks.index_tensor("offsets", offsets)
        if len(offsets.shape) != 1 or len(ids.shape) != 1:
            _checks.shape("offsets", offsets, ["bags"])
            _checks.shape(name, ids, ["ids"], "offsets")
    elif ids.ndim < 2:
        raise ArgumentValueError(f"{name} must have shape [..., bag] when there are no offsets, got {list(ids.shape)}")
    if weights is not None:
        for mode in options["features"].modes if "features" in options else [options["mode"]]:
            if mode in ("max", "min"):
                raise ArgumentValueError(f"per_sample_weights cannot be used with mode {mode!r}")
        _checks.tensor(
            "per_sample_weights", weights, [dtype] if dtype == "float64" else ["float32", *_checks.HALF_PRECISION]
        )
        _checks.shape("per_sample_weights", weights, ids.shape, name)
        weights = as_dtype(weights, wide_dtype(weights))
    return Bags(ids, offsets, weights, **options)


def _plain_lookup(
    x: Any,
    weight: Any,
    offsets: Any = None,
    per_sample_weights: Any = None,
    mode: Any = "mean",
    *,
    max_norm: Any = None,
    norm_type: Any = 2.0,
    scale_grad_by_freq: Any = False,
    sparse: Any = False,
    padding_idx: Any = None,
    include_last_offset: Any = False,
    name: Any = None,
) -> Tensor | None:
    is_plain = max_norm is None and scale_grad_by_freq is False
    is_typed = type(mode) is str and type(norm_type) is float and type(sparse) is type(include_last_offset) is bool
    if is_plain and is_typed and norm_type == 2:
        return op.try_plain_lookup((weight, per_sample_weights, x, offsets), mode, padding_idx, include_last_offset)
    return None


@traceable("embedding_bag", short_cut=_plain_lookup)
def embedding_bag(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    per_sample_weights: Tensor | None = None,
    mode: str = "mean",
    *,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
    padding_idx: int | None = None,
    include_last_offset: bool = False,
    name: str | None = None,
) -> Tensor:
    """Reduces bags of a table's rows, without building the looked-up rows. An empty bag gives zeros.

    Args:
        x: Ids, of shape `[..., bag]`, or flat with `offsets`.
        weight: The table, `[rows, dim]`.
        offsets: Where each bag starts in x.
        per_sample_weights: A factor for each id, of x's shape. Not for "max" or "min".
        mode: "sum"; "mean" (÷ the count, or the weights' sum); "sqrtn" (÷ the root of the count, or of the sum of
            the weights' squares); "max" or "min" (the first of tied values takes the gradient).
        max_norm: Looked-up rows whose `norm_type`-norm exceeds this are first rescaled, in place.
        scale_grad_by_freq: Divide each row's gradient by how often the batch uses it.
        sparse: Give the table a row-sparse gradient. In a captured graph, or if the table is computed from
            other tensors, the gradient is dense.
        padding_idx: An id that is left out of every bag and gets no gradient.
        include_last_offset: `offsets` ends with the number of ids.

    Examples:
        >>> table = paddle.to_tensor([[1.0], [2.0], [4.0], [8.0]])
        >>> ids, offsets = paddle.to_tensor([1, 2, 3]), paddle.to_tensor([0, 2, 2])
        >>> paddle_ext.nn.functional.embedding_bag(ids, table, offsets).tolist()
        [[3.0], [0.0], [8.0]]
    """
    dtype = _checks.tensor("weight", weight, _checks.ALL_FLOATS)
    _checks.shape("weight", weight, ["rows", "dim"])
    options = checked_options(
        weight.shape[0], mode, padding_idx, include_last_offset, scale_grad_by_freq, max_norm, norm_type
    )
    bags = checked_bags(x, offsets, per_sample_weights, dtype, options)
    if max_norm is not None and is_eager(weight):
        wrappers.watch_data_parallel()
        if replication.is_replicated(weight):
            raise replication.drift_error("max_norm")
        if not weight.is_contiguous():
            raise ArgumentValueError(
                "max_norm rescales weight in place, so weight must be contiguous, got a strided view"
            )
    if _checks.flag("sparse", sparse) and is_eager(weight) and wrappers.can_take_rows([weight]):
        return lookup.run(lookup.Lookup([weight], bags, trains=True))
    if max_norm is not None and is_eager(weight):
        return lookup.look_up_and_rescale(weight, bags)
    return op.embedding_bag(weight, bags)


def clear_padding_row(table: Tensor, padding_idx: int | None) -> None:
    if padding_idx is not None and paddle.in_dynamic_mode() and is_initialized(table):
        with paddle.no_grad():
            table[padding_idx] = 0


class EmbeddingBag(paddle.nn.Layer):
    """An `embedding_bag` with its own table, `weight`. The row at `padding_idx` starts as zeros.

    Examples:
        >>> layer = paddle_ext.nn.EmbeddingBag(1000, 16, mode="sum", padding_idx=0)
        >>> list(layer(paddle.to_tensor([[5, 7, 0], [9, 0, 0]])).shape)
        [2, 16]
    """

    @named("EmbeddingBag")
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        mode: str = "mean",
        *,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        padding_idx: int | None = None,
        include_last_offset: bool = False,
        weight_attr: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        rows = _checks.integer("num_embeddings", num_embeddings, 1, MAX_ROWS)
        options = checked_options(rows, mode, padding_idx, include_last_offset, scale_grad_by_freq, max_norm, norm_type)
        self._options = {**options, "max_norm": max_norm, "sparse": _checks.flag("sparse", sparse)}
        self.weight = _checks.parameter(self, [rows, _checks.integer("embedding_dim", embedding_dim, 1)], weight_attr)
        kernels.prefer_huge_pages(self.weight)
        if sparse:
            wrappers.install()
        elif max_norm is not None:
            wrappers.watch_data_parallel()
        clear_padding_row(self.weight, options["padding_idx"])

    @classmethod
    @named("EmbeddingBag.from_pretrained")
    def from_pretrained(cls, embeddings: Tensor | np.ndarray, freeze: bool = True, **options: Any) -> EmbeddingBag:
        """A layer that holds a copy of `embeddings`, in their dtype. `options` are the constructor's.

        Examples:
            >>> layer = paddle_ext.nn.EmbeddingBag.from_pretrained(paddle.to_tensor([[1.0], [3.0]]), mode="max")
            >>> layer(paddle.to_tensor([[0, 1]])).tolist(), layer.weight.trainable
            ([[3.0]], False)
        """
        table = paddle.to_tensor(embeddings) if isinstance(embeddings, np.ndarray) else embeddings
        dtype = _checks.tensor("embeddings", table, _checks.ALL_FLOATS)
        _checks.shape("embeddings", table, ["rows", "dim"])
        options.setdefault("weight_attr", paddle.nn.initializer.Constant())
        layer = cls(*table.shape, **options)
        if dtype != dtype_of(layer.weight):
            kernels.prefer_huge_pages(layer.to(dtype=dtype).weight)
        layer.weight.set_value(table.detach().contiguous())
        layer.weight.trainable = not _checks.flag("freeze", freeze)
        return layer

    def forward(self, x: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        """See `embedding_bag`."""
        return embedding_bag(x, self.weight, offsets, per_sample_weights, **self._options)

    @named("EmbeddingBag")
    def _self_synchronised_tables(self) -> list[Tensor]:
        """Asked by DataParallel."""
        if self._options["max_norm"] is not None:
            raise replication.drift_error("max_norm")
        return [self.weight] if self._options["sparse"] else []

    def extra_repr(self) -> str:
        chosen = (f"{key}={value}" for key, value in self._options.items() if value is not None and value is not False)
        return ", ".join([*map(str, self.weight.shape), *chosen])
