"""Sparse layers, named as in `paddle.sparse.nn`. Tensors are NDHWC or NHWC; every layer first sums duplicate sites."""

from . import functional
from ._batch_norm import BatchNorm, SyncBatchNorm
from ._conv_layers import Conv2D, Conv2DTranspose, Conv3D, Conv3DTranspose, SubmConv2D, SubmConv3D
from ._pool import AvgPool2D, AvgPool3D, GlobalAvgPool3D, GlobalMaxPool3D, MaxPool2D, MaxPool3D
from ._relu import ReLU
from ._sequential import Sequential

__all__ = [
    "AvgPool2D",
    "AvgPool3D",
    "BatchNorm",
    "Conv2D",
    "Conv2DTranspose",
    "Conv3D",
    "Conv3DTranspose",
    "GlobalAvgPool3D",
    "GlobalMaxPool3D",
    "MaxPool2D",
    "MaxPool3D",
    "ReLU",
    "Sequential",
    "SubmConv2D",
    "SubmConv3D",
    "SyncBatchNorm",
    "functional",
]
