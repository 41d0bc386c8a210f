"""Sparse 3-D layers, named as in `paddle.sparse.nn`. Tensors are NDHWC; every layer first sums duplicate sites."""

from . import functional
from ._batch_norm import BatchNorm, SyncBatchNorm
from ._conv import Conv3D, Conv3DTranspose, SubmConv3D
from ._pool import GlobalAvgPool3D, GlobalMaxPool3D, MaxPool3D
from ._relu import ReLU

__all__ = [
    "BatchNorm",
    "Conv3D",
    "Conv3DTranspose",
    "GlobalAvgPool3D",
    "GlobalMaxPool3D",
    "MaxPool3D",
    "ReLU",
    "SubmConv3D",
    "SyncBatchNorm",
    "functional",
]
