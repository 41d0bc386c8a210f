"""Puts our operators into Paddle's namespaces, reversibly."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import paddle
import paddle.sparse.nn

from . import _checks, nn
from . import sparse as our_sparse
from ._entry import named
from ._ops import kernels
from ._paddle.replacing import find, own_kwargs, wrapped

_ABSENT = object()
_originals: dict[tuple[Any, str], Any] = {}


def _convert_sync_batchnorm(stock: Callable[..., Any], cls: type, layer: Any) -> Any:
    """Paddle's calls itself for each sublayer, and would put a layer of Paddle's in place of ours."""
    return (
        our_sparse.nn.SyncBatchNorm.convert_sync_batchnorm(layer)
        if isinstance(layer, our_sparse.nn.BatchNorm)
        else stock(cls, layer)
    )


# By name within `paddle`. Each takes the original, and then its arguments.
_WRAPPERS: dict[str, Callable[..., Any]] = {
    "nn.SyncBatchNorm.convert_sync_batchnorm": _convert_sync_batchnorm,
    "sparse.nn.SyncBatchNorm.convert_sync_batchnorm": _convert_sync_batchnorm,
    "pir.Block.kwargs": own_kwargs,
}


def _loss_with_log_target() -> Iterator[tuple[Any, str, Any]]:
    """For Paddle 2.6. The class is changed in place, since programs may have imported it already."""
    stock_init = paddle.nn.KLDivLoss.__init__

    def init(self: Any, reduction: str = "mean", log_target: bool = False) -> None:
        stock_init(self, reduction)
        self.log_target = log_target

    def forward(self: Any, input: paddle.Tensor, label: paddle.Tensor) -> paddle.Tensor:
        return nn.functional.kl_div(input, label, self.reduction, getattr(self, "log_target", False))

    yield paddle.nn.KLDivLoss, "__init__", init
    yield paddle.nn.KLDivLoss, "forward", forward


def _replacements() -> Iterator[tuple[Any, str, Any]]:
    """An owner, the name of its attribute, and what to put there. Paddle must be unpatched."""
    if "log_target" not in inspect.signature(paddle.nn.KLDivLoss.__init__).parameters:
        yield from _loss_with_log_target()
    for path, wrapper in _WRAPPERS.items():
        owner, name = find(path)
        if owner is not None:
            yield owner, name, wrapped(inspect.getattr_static(owner, name), wrapper)
    # Default to_static fails on these methods of a sparse tensor, unless it runs them eagerly.
    tracing, name = find("jit.sot.utils.paddle_api_config.break_graph_tensor_method")
    if tracing is not None:
        yield tracing, name, getattr(tracing, name) | {"values", "indices", "to_dense", "nnz"}


def _replace(owner: Any, name: str, value: Any) -> None:
    _originals.setdefault((owner, name), vars(owner).get(name, _ABSENT))
    setattr(owner, name, value)


@named("patch")
def patch(sparse: bool = False) -> None:
    """Makes Paddle's own names reach our operators. Importing the package calls it, and it is safe to repeat.

    It replaces `paddle.nn.functional.kl_div`, which `paddle.nn.KLDivLoss` then uses. It adds `EmbeddingBag`,
    `RowConv`, `embedding_bag` and `row_conv` where Paddle has no such name. It lets default `to_static`
    read a sparse tensor's values, on which it would otherwise fail.

    Args:
        sparse: Also swap in the layers and functions of `paddle.sparse`. Call it before any
            `from paddle.sparse… import`. Beside a GPU Paddle, it warns if our CUDA kernels were not built.

    Examples:
        >>> paddle_ext.patch(sparse=True)
        >>> paddle.sparse.nn.SubmConv3D is paddle_ext.sparse.nn.SubmConv3D
        True
        >>> paddle_ext.unpatch(); paddle_ext.patch()
    """
    swaps_sparse = _checks.flag("sparse", sparse)
    if not _originals:
        for owner, name, value in _replacements():
            _replace(owner, name, value)
    _replace(paddle.nn.functional, "kl_div", nn.functional.kl_div)
    for owner, ours, names in (
        (paddle.nn, nn, ("EmbeddingBag", "RowConv")),
        (paddle.nn.functional, nn.functional, ("embedding_bag", "row_conv")),
    ):
        for name in names:
            if not hasattr(owner, name):
                _replace(owner, name, getattr(ours, name))
    if swaps_sparse:
        kernels.warn_of_twins_on_gpus()
        for owner, ours, swapped in (
            (paddle.sparse, our_sparse, ["add", "multiply", "sparse_coo_tensor", "subtract"]),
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
