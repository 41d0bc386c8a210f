"""Every op again, out of stock Paddle ops, for devices that have no kernel. `_native.ops` documents the functions."""

from .batch_norm import batch_norm, batch_norm_moments
from .embedding_bag import (
    embedding_bag,
    look_up_tables,
    quantized_embedding_bag,
    row_gradients,
    selected_rows,
    update_tables,
)
from .kl_div import kl_div, kl_div_with_logits
from .row_conv import recent_frames, row_conv
from .sparse_conv import neighbour_map, reach, sparse_conv, windows
from .sparse_tensor import cells, group_sites, join, link_to_values, relu

__all__ = [
    "batch_norm",
    "batch_norm_moments",
    "cells",
    "embedding_bag",
    "group_sites",
    "join",
    "kl_div",
    "kl_div_with_logits",
    "link_to_values",
    "look_up_tables",
    "neighbour_map",
    "quantized_embedding_bag",
    "reach",
    "recent_frames",
    "relu",
    "row_conv",
    "row_gradients",
    "selected_rows",
    "sparse_conv",
    "update_tables",
    "windows",
]
