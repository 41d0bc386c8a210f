"""Sparse tensors and layers, named as in `paddle.sparse`. They take and return Paddle's own SparseCooTensor."""

from . import nn
from ._join import add, concat, multiply, subtract
from ._spconv import load_spconv
from ._tensor import prune, sparse_coo_tensor, to_dense, with_values
from ._voxelize import devoxelize, hard_voxelize, voxelize

__all__ = [
    "add",
    "concat",
    "devoxelize",
    "hard_voxelize",
    "load_spconv",
    "multiply",
    "nn",
    "prune",
    "sparse_coo_tensor",
    "subtract",
    "to_dense",
    "voxelize",
    "with_values",
]
