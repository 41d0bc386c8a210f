"""Layers, named as in `paddle.nn`."""

from . import functional
from ._embedding_bag import EmbeddingBag
from ._embedding_bag_collection import EmbeddingBagCollection
from ._kl_div import KLDivLoss
from ._quantized_embedding_bag import QuantizedEmbeddingBag
from ._quantized_embedding_bag_collection import QuantizedEmbeddingBagCollection
from ._row_conv import RowConv

__all__ = [
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "KLDivLoss",
    "QuantizedEmbeddingBag",
    "QuantizedEmbeddingBagCollection",
    "RowConv",
    "functional",
]
