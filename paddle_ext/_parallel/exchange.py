"""Moving tensors of differing sizes between ranks, with only what gloo has: it lacks alltoall."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor

from .._errors import ArgumentValueError


def world_size() -> int:
    return int(dist.get_world_size()) if dist.is_initialized() else 1


def rank() -> int:
    return int(dist.get_rank()) if dist.is_initialized() else 0


def all_gather(value: Tensor, group: Any = None) -> Tensor:
    """Every rank's tensor, stacked. They must have one shape."""
    gathered: list[Tensor] = []
    dist.all_gather(gathered, value, group)
    return paddle.stack(gathered)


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
                [paddle.concat([part[:size], received[size:]]) for part, size in zip(outgoing, row)]
                if source == me
                else None
            )
            dist.scatter(received, pieces, source)
        incoming.append(outgoing[me] if source == me else received[: row[me]])
    return incoming
