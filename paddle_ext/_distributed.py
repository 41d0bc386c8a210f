"""Moving tensors of differing sizes between ranks, with only what gloo has: it lacks alltoall."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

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
    me = rank(group)
    sizes = all_gather(paddle.to_tensor([part.shape[0] for part in outgoing], "int64"), group).numpy()[:, me]
    incoming = list(outgoing)
    for peer, part in enumerate(outgoing):
        if peer == me:
            continue
        incoming[peer] = paddle.empty([int(sizes[peer])], part.dtype)
        steps = [(dist.send, part.clone()), (dist.recv, incoming[peer])]
        # Every rank meets its peers in ascending order and the lower one speaks first, so none can deadlock.
        for transfer, value in steps if me < peer else reversed(steps):
            if value.shape[0]:
                transfer(value, peer if group is None else group.ranks[peer], group)
    return incoming
