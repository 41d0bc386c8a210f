"""Operators that PaddlePaddle lacks or gets wrong. Importing the package calls `patch()`."""

from . import nn, sparse, testing
from ._patch import patch, unpatch
from ._runtime import defer_errors, empty_cache, get_num_threads, info, set_num_threads, stock_ops
from ._version import __version__

__all__ = [
    "__version__",
    "defer_errors",
    "empty_cache",
    "get_num_threads",
    "info",
    "nn",
    "patch",
    "set_num_threads",
    "sparse",
    "stock_ops",
    "testing",
    "unpatch",
]

patch()
