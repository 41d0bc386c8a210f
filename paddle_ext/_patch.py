"""Puts our operators into Paddle's namespaces, reversibly."""

from __future__ import annotations

import inspect
from typing import Any

import paddle
import paddle.sparse.nn

from . import _checks, _stock_guards, nn
from . import sparse as our_sparse
from ._entry import named
from ._native.identity import PADDLE_VERSION

_ABSENT = object()
_originals: dict[tuple[Any, str], Any] = {}


def _replace(owner: Any, name: str, value: Any) -> None:
    _originals.setdefault((owner, name), vars(owner).get(name, _ABSENT))
    setattr(owner, name, value)


def _give_stock_loss_log_target() -> None:
    """For Paddle 2.6. The class is changed in place, since programs may have imported it already."""
    stock_init = paddle.nn.KLDivLoss.__init__

    def init(self: Any, reduction: str = "mean", log_target: bool = False) -> None:
        stock_init(self, reduction)
        self.log_target = log_target

    def forward(self: Any, input: paddle.Tensor, label: paddle.Tensor) -> paddle.Tensor:
        return nn.functional.kl_div(input, label, self.reduction, getattr(self, "log_target", False))

    _replace(paddle.nn.KLDivLoss, "__init__", init)
    _replace(paddle.nn.KLDivLoss, "forward", forward)


@named("patch")
def patch(sparse: bool = False) -> None:
    """Makes Paddle's own names reach our operators. Importing the package calls it, and it is safe to repeat.

    It replaces `paddle.nn.functional.kl_div`, which `paddle.nn.KLDivLoss` then uses. It adds `EmbeddingBag`,
    `RowConv`, `embedding_bag` and `row_conv` where Paddle has no such name. It wraps the optimizers, clipping and
    DataParallel, so that they take or clearly refuse our row-sparse gradients. It lets default `to_static` read a
    sparse tensor's values, on which it would otherwise fail.

    Args:
        sparse: Also swap in the layers and functions of `paddle.sparse`. Call it before any
            `from paddle.sparse… import`.

    Examples:
        >>> paddle_ext.patch(sparse=True)
        >>> paddle.sparse.nn.SubmConv3D is paddle_ext.sparse.nn.SubmConv3D
        True
        >>> paddle_ext.unpatch(); paddle_ext.patch()
    """
    swaps_sparse = _checks.flag("sparse", sparse)
    _replace(paddle.nn.functional, "kl_div", nn.functional.kl_div)
    if "log_target" not in inspect.signature(paddle.nn.KLDivLoss.__init__).parameters:
        _give_stock_loss_log_target()
    for owner, ours, names in (
        (paddle.nn, nn, ("EmbeddingBag", "RowConv")),
        (paddle.nn.functional, nn.functional, ("embedding_bag", "row_conv")),
    ):
        for name in names:
            if not hasattr(owner, name):
                _replace(owner, name, getattr(ours, name))
    for owner, name, wrap in _stock_guards.WRAPPERS:
        if (owner, name) not in _originals:
            _replace(owner, name, wrap(getattr(owner, name)))
    if PADDLE_VERSION >= (3, 1):
        from paddle.jit.sot.utils import paddle_api_config as tracing

        # Default to_static fails on these methods of a sparse tensor, unless it runs them eagerly.
        eager = tracing.break_graph_tensor_method | {"values", "indices", "to_dense", "nnz"}
        _replace(tracing, "break_graph_tensor_method", eager)
    if swaps_sparse:
        for owner, ours, swapped in (
            (paddle.sparse, our_sparse, ["add", "sparse_coo_tensor"]),
            (paddle.sparse.nn, our_sparse.nn, [name for name in our_sparse.nn.__all__ if name != "functional"]),
            (paddle.sparse.nn.functional, our_sparse.nn.functional, our_sparse.nn.functional.__all__),
        ):
            for name in swapped:
                _replace(owner, name, getattr(ours, name))


def unpatch() -> None:
    """Undoes every `patch()`. It is safe to repeat, and `paddle_ext`'s own names keep working.

    Examples:
        >>> paddle_ext.unpatch()
        >>> paddle.nn.functional.kl_div is paddle_ext.nn.functional.kl_div
        False
        >>> paddle_ext.patch()
    """
    while _originals:
        (owner, name), original = _originals.popitem()
        if original is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
