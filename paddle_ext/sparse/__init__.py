"""Sparse tensors and layers, named as in `paddle.sparse`. They take and return SparseCooTensors."""

from . import nn
from ._join import add, concat, multiply, subtract
from ._points import devoxelize, find_rows, interpolate, pool_points
from ._spconv import load_spconv
from ._tensor import prune, sparse_coo_tensor, to_dense, with_values
from ._voxelize import hard_voxelize, voxelize

__all__ = [
    "add",
    "concat",
    "devoxelize",
    "find_rows",
    "hard_voxelize",
    "interpolate",
    "load_spconv",
    "multiply",
    "nn",
    "pool_points",
    "prune",
    "sparse_coo_tensor",
    "subtract",
    "to_dense",
    "voxelize",
    "with_values",
]

sparse_coo_tensor.__module__ = __name__  # Pickles name it, and must not depend on a private module.
