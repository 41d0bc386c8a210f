"""Moving tensors of differing sizes between ranks."""

from __future__ import annotations

import json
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


def all_gather_objects(value: Any) -> list[Any]:
    """Every rank's value, as JSON holds it."""
    own = np.frombuffer(json.dumps(value).encode(), np.uint8)
    sizes = all_gather(paddle.to_tensor([own.size], "int64")).flatten().tolist()
    padded = all_gather(paddle.to_tensor(np.pad(own, (0, max(sizes) - own.size)).astype(np.int32))).numpy()
    return [json.loads(row[:size].astype(np.uint8).tobytes()) for row, size in zip(padded, sizes)]


def holds_on_every_rank(condition: bool) -> bool:
    return bool(all_gather(paddle.to_tensor([int(condition)], "int64")).min())


def exchange(outgoing: Sequence[Tensor], subject: int) -> list[Tensor]:
    """Sends outgoing[r] to rank r, and returns what each rank sent here. All are flat and of one dtype.

    Raises on every rank unless all give the same `subject`.
    """
    me = rank()
    told = all_gather(paddle.to_tensor([subject, *(part.shape[0] for part in outgoing)], "int64")).numpy()
    subjects, sizes = told[:, 0], told[:, 1:]
    if (subjects != subject).any():
        raise ArgumentValueError(
            "with sharded tables, every rank must use its collections, and their outputs, in one order"
        )
    np.fill_diagonal(sizes, 0)
    outgoing = list(map(_sendable, outgoing))
    received = (_by_scatters if dist.get_backend().lower() == "gloo" else _by_alltoall)(outgoing, sizes)
    return [outgoing[me] if source == me else part for source, part in enumerate(received)]


def _by_alltoall(outgoing: Sequence[Tensor], sizes: np.ndarray) -> list[Tensor]:
    """sizes[source, target]. Each piece is sent one longer, since not every backend takes an empty one."""
    me, spare = rank(), paddle.zeros([1], outgoing[0].dtype)
    sent = paddle.concat([piece for part, size in zip(outgoing, sizes[me]) for piece in (part, spare)[not size :]])
    ends = (sizes[:, me] + 1).cumsum().tolist()
    received = paddle.empty([ends[-1]], spare.dtype)
    dist.alltoall_single(received, sent, (sizes[me] + 1).tolist(), (sizes[:, me] + 1).tolist())
    return [received[end - 1 - size : end - 1] for end, size in zip(ends, sizes[:, me].tolist())]


def _by_scatters(outgoing: Sequence[Tensor], sizes: np.ndarray) -> list[Tensor]:
    """For gloo, which lacks alltoall. A rank's pieces are padded to its largest."""
    me, dtype = rank(), outgoing[0].dtype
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
        incoming.append(received[: row[me]])
    return incoming
