"""Sparse functions, named as in `paddle.sparse.nn.functional`."""

from ._conv import conv2d, conv3d, conv3d_transpose, subm_conv2d, subm_conv3d
from ._pool import max_pool3d
from ._relu import relu

__all__ = ["conv2d", "conv3d", "conv3d_transpose", "max_pool3d", "relu", "subm_conv2d", "subm_conv3d"]
