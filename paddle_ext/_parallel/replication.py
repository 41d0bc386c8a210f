"""Tables under DataParallel. Its reducer crashes on a row-sparse gradient, so the ranks exchange rows themselves."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import paddle
from paddle import Tensor

from .. import _paddle
from .._errors import ArgumentValueError
from .._ops import embedding_bag as op
from . import exchange

# Set on each parameter under DataParallel: the id of its group of ranks.
_GROUP = "_paddle_ext_group"


def is_replicated(table: Tensor) -> bool:
    return hasattr(table, _GROUP)


def is_left_to_the_reducer(table: Tensor) -> bool:
    return is_replicated(table) and not getattr(table, "no_sync", False)


def drift_error(cause: str) -> ArgumentValueError:
    return ArgumentValueError(
        f"{cause} cannot be used under DataParallel: each rank would change other rows, and the replicas drift apart"
    )


def replicate(parameters: Iterable[Tensor], tables: Iterable[Tensor], group: Any) -> None:
    """Takes `tables` away from DataParallel's reducer. Their rows are exchanged in backward instead."""

    def average_if_dense(gradient: Tensor) -> Tensor | None:
        """Another op used the table too. Averaging leaves our part, already equal on all ranks, as it is."""
        if not _paddle.is_initialized(gradient) or gradient.is_selected_rows():
            return None
        share = gradient / group.nranks
        paddle.distributed.all_reduce(share, group=group)
        return share

    for parameter in parameters:
        if not getattr(parameter, "no_sync", False):
            setattr(parameter, _GROUP, group.id)
    for table in tables:
        if not getattr(table, "no_sync", False) and not table.stop_gradient:
            table.no_sync = True
            table.register_hook(average_if_dense)


def average_over_ranks(table: Tensor, gradient: op.RowGradient | None) -> op.RowGradient | None:
    group, wide = paddle.distributed.get_group(getattr(table, _GROUP)), _paddle.wide_dtype(table)
    own_rows, own_values = gradient or (paddle.empty([0], "int64"), paddle.empty([0], wide))
    rows, values = (
        paddle.concat(exchange.exchange([own] * group.nranks, group))
        for own in (own_rows, _paddle.as_dtype(own_values, wide).flatten())
    )
    if rows.shape[0] == 0:
        return None
    # Summing repeated rows is the gradient of a lookup in which each row is a bag.
    out, lookup = op.look_up_tables([table], op.Bags(rows.unsqueeze(1)), for_training=True)
    upstream = values.reshape(out.shape).astype(out.dtype)
    (merged,), _ = lookup.row_gradients(upstream, 1 / group.nranks, for_tables=True, for_weights=False)
    return merged
