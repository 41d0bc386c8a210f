"""Sparse tensors and layers, named as in `paddle.sparse`. They take and return Paddle's own SparseCooTensor."""

from . import nn
from ._tensor import add, concat, sparse_coo_tensor, with_values
from ._voxelize import devoxelize, voxelize

__all__ = ["add", "concat", "devoxelize", "nn", "sparse_coo_tensor", "voxelize", "with_values"]
