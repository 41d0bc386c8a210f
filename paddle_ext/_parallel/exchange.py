"""Moving tensors of differing sizes between ranks, with only what gloo has: it lacks alltoall."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor

from .._errors import ArgumentValueError
from .._paddle.tensors import moved_to, rows_of

_BROADCAST_ELEMENTS = 2**26


def world_size() -> int:
    return int(dist.get_world_size()) if dist.is_initialized() else 1


def rank() -> int:
    return int(dist.get_rank()) if dist.is_initialized() else 0


def _sendable(value: Tensor) -> Tensor:
    """NCCL takes no tensor in host memory."""
    return moved_to(value, paddle.get_device()) if value.place.is_cpu_place() else value


def all_gather(value: Tensor, group: Any = None) -> Tensor:
    """Every rank's tensor, stacked. They must have one shape."""
    gathered: list[Tensor] = []
    dist.all_gather(gathered, _sendable(value), group)
    return paddle.stack(gathered)


def all_reduce(value: Tensor, group: Any) -> Tensor:
    """The sum over the ranks, on the value's device. It may overwrite `value`."""
    dist.all_reduce(total := _sendable(value), group=group)
    return moved_to(total, value.place)


def broadcast(value: Tensor, group: Any) -> None:
    """In place, from the group's first rank. A table in host memory goes in parts that fit the device."""
    rows = max(1, _BROADCAST_ELEMENTS // max(1, value.shape[1]))
    for first in range(0, value.shape[0], rows):
        own = rows_of(value, first, min(first + rows, value.shape[0]))
        dist.broadcast(part := _sendable(own), group.ranks[0], group)
        if part is not own:
            own.copy_(moved_to(part, own.place), True)


def holds_on_every_rank(condition: bool) -> bool:
    return bool(all_gather(paddle.to_tensor([int(condition)], "int64")).min())


def exchange(outgoing: Sequence[Tensor], subject: int) -> list[Tensor]:
    """Sends outgoing[r] to rank r, and returns what each rank sent here. All are flat and of one dtype.

    Raises on every rank unless all give the same `subject`.
    """
    me, dtype = rank(), outgoing[0].dtype
    told = all_gather(paddle.to_tensor([subject, *(part.shape[0] for part in outgoing)], "int64")).numpy()
    subjects, sizes = told[:, 0], told[:, 1:]
    if (subjects != subject).any():
        raise ArgumentValueError(
            "with shard=True, every rank must use its collections, and their outputs, in one order"
        )
    np.fill_diagonal(sizes, 0)
    incoming = []
    # Paddle's gloo matches calls by their number, so every rank must make the same ones: send and recv will not do.
    for source, row in enumerate(sizes.tolist()):
        received = paddle.zeros([max(row)], dtype)
        if max(row):
            pieces = (
                [paddle.concat([_sendable(part)[:size], received[size:]]) for part, size in zip(outgoing, row)]
                if source == me
                else None
            )
            dist.scatter(received, pieces, source)
        incoming.append(outgoing[me] if source == me else received[: row[me]])
    return incoming
