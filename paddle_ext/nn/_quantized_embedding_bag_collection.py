"""Many tables of 8 or 4 bits in one call, for serving."""

from __future__ import annotations

from collections.abc import Sequence

from paddle import Tensor

from .. import _checks
from .._entry import graph_breaking, named
from .._errors import ArgumentTypeError, ArgumentValueError
from .._ops import embedding_bag as op
from .._paddle.layers import LayerWithTypedBuffers, own_buffers
from .._paddle.tensors import is_eager
from .._paddle.tracing import in_graph
from . import _features
from ._embedding_bag_collection import EmbeddingBagCollection
from ._quantized_embedding_bag import WIDEST, blank_table, packed_rows


class QuantizedEmbeddingBagCollection(LayerWithTypedBuffers):
    """An `EmbeddingBagCollection` whose tables are stored as `QuantizedEmbeddingBag`'s is. Outputs are float32.

    Fill it with `from_float` or `set_state_dict`. It takes the collection's arguments, and `bits`: 8 or 4.

    Examples:
        >>> small = paddle_ext.nn.QuantizedEmbeddingBagCollection([(100, 8)], features=[0, 0], bits=4)
        >>> list(small(paddle.to_tensor([3, 99, 7]), paddle.to_tensor([0, 2, 3])).shape)
        [1, 16]
    """

    @named("QuantizedEmbeddingBagCollection")
    def __init__(
        self,
        tables: Sequence[tuple[int, int]],
        mode: str | Sequence[str] = "sum",
        *,
        bits: int = 8,
        features: Sequence[int] | None = None,
        padding_idx: int | Sequence[int | None] | None = None,
    ) -> None:
        super().__init__()
        self._shapes = _features.checked_shapes(tables, WIDEST)
        self._layout = _features.checked_layout(self._shapes, features, mode, padding_idx)
        self._bits = _checks.choice("bits", bits, (8, 4))
        self._dims = [dim for _, dim in self._shapes]
        self._keys = [f"weights.{table}" for table in range(len(self._shapes))]
        for key, shape in zip(self._keys, self._shapes):
            own_buffers(self)[key] = blank_table(*shape, self._bits)
            own_buffers(self)[key].persistable = True

    @property
    def weights(self) -> list[Tensor]:
        """The tables' bytes, in order.

        Examples:
            >>> [list(table.shape) for table in paddle_ext.nn.QuantizedEmbeddingBagCollection([(100, 4)]).weights]
            [[100, 12]]
        """
        return _features.Tables(map(own_buffers(self).__getitem__, self._keys))

    @classmethod
    @named("QuantizedEmbeddingBagCollection.from_float")
    def from_float(cls, collection: EmbeddingBagCollection, bits: int = 8) -> QuantizedEmbeddingBagCollection:
        """Quantises a collection's tables, keeping its features, modes and paddings.

        Examples:
            >>> trained = paddle_ext.nn.EmbeddingBagCollection([(100, 16), (50, 8)], optimizer="adam")
            >>> list(paddle_ext.nn.QuantizedEmbeddingBagCollection.from_float(trained).state_dict())
            ['weights.0', 'weights.1']
        """
        if not isinstance(collection, EmbeddingBagCollection):
            raise ArgumentTypeError(f"collection must be an EmbeddingBagCollection, got {type(collection).__name__}")
        if collection._sharded:
            raise ArgumentValueError("collection is sharded: save_shards, and load them into an unsharded one first")
        tables, modes, paddings = collection._layout
        quantized = cls(collection._shapes, modes, bits=bits, features=tables, padding_idx=paddings)
        for place, (table, target) in enumerate(zip(collection.weights, quantized.weights)):
            target.set_value(packed_rows(f"collection.weights[{place}]", table, quantized._bits))
        return quantized

    @graph_breaking("QuantizedEmbeddingBagCollection")
    def forward(self, ids: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        """See `EmbeddingBagCollection`."""
        bags = _features.checked_batch(self._layout, ids, offsets, per_sample_weights, "float32")
        tables = list(self.weights) if is_eager(bags.ids) else in_graph(list(self.weights))
        return op.quantized_collection(tables, bags, self._bits, self._dims)

    def _buffer_dtype(self, key: str) -> str | None:
        return "uint8" if key in self._keys else None

    def extra_repr(self) -> str:
        return f"{_features.describe(self._shapes, self._layout)}, bits={self._bits}"
