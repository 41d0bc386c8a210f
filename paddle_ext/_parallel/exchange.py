"""Moving tensors of differing sizes between ranks, with only what gloo has: it lacks alltoall."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor


def world_size(group: Any = None) -> int:
    if not dist.is_initialized():
        return 1
    return int(dist.get_world_size() if group is None else group.nranks)


def rank(group: Any = None) -> int:
    if not dist.is_initialized():
        return 0
    return int(dist.get_rank() if group is None else group.rank)


def all_gather(value: Tensor, group: Any = None) -> Tensor:
    """Every rank's tensor, stacked. They must have one shape."""
    gathered: list[Tensor] = []
    dist.all_gather(gathered, value, group)
    return paddle.stack(gathered)


def exchange(outgoing: Sequence[Tensor], group: Any = None) -> list[Tensor]:
    """Sends outgoing[r] to rank r, and returns what each rank sent here. All are flat and of one dtype."""
    me, dtype = rank(group), outgoing[0].dtype
    sizes = all_gather(paddle.to_tensor([part.shape[0] for part in outgoing], "int64"), group).numpy()
    np.fill_diagonal(sizes, 0)
    incoming = []
    # Paddle's gloo matches calls by their number, so every rank must make the same ones: send and recv will not do.
    for source, row in enumerate(sizes.tolist()):
        received = paddle.zeros([max(row)], dtype)
        if max(row):
            pieces = (
                [paddle.concat([part[:size], received[size:]]) for part, size in zip(outgoing, row)]
                if source == me
                else None
            )
            dist.scatter(received, pieces, source if group is None else group.ranks[source], group)
        incoming.append(outgoing[me] if source == me else received[: row[me]])
    return incoming
