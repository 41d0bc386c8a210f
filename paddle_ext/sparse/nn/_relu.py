"""ReLU on a sparse tensor's values."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from ..._entry import graph_breaking
from ..._ops import sparse_tensor as op
from ..._paddle.stock import sparse_relu
from ..._paddle.tensors import is_csr
from .. import _object


@graph_breaking("relu")
def relu(x: Tensor, name: str | None = None) -> Tensor:
    """Sets negative values to zero, and keeps their sites. A CSR tensor goes to Paddle.

    Examples:
        >>> x = paddle_ext.sparse.sparse_coo_tensor([[0, 2]], [-1.0, 2.0], [3])
        >>> paddle_ext.sparse.nn.functional.relu(x).values().tolist()
        [0.0, 2.0]
    """
    if is_csr(x):
        return sparse_relu(x)
    return _object.pack(*_rectified(x))


def _rectified(x: Any) -> _object.Unpacked:
    sites, values = _object.merged("x", x)
    return _object.Unpacked(sites, op.relu(values), from_kernel=True)


class ReLU(paddle.nn.Layer):
    """`relu` as a layer.

    Examples:
        >>> paddle_ext.sparse.nn.ReLU()(paddle_ext.sparse.sparse_coo_tensor([[1]], [-1.0], [3])).values().tolist()
        [0.0]
    """

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self._name = name

    @graph_breaking("ReLU")
    def forward(self, x: Tensor) -> Tensor:
        """See `relu`."""
        return sparse_relu(x) if is_csr(x) else _object.pack(*_rectified(x))

    def _on_unpacked(self, x: Any) -> _object.Unpacked:
        return _rectified(x)
