"""Whole tables spread over the ranks. A feature's ids travel to its table's owner, and pooled rows travel back."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import paddle
from paddle import Tensor

from .._errors import ArgumentValueError, Refusal
from .._ops.embedding_bag import Bags, Layout, Use
from .._paddle.tensors import as_dtype
from .._parallel.exchange import all_gather, exchange, rank, world_size
from .lookup import Lookup

# What each rank tells the others of its batch.
_REFUSED, _NO_WEIGHTS, _CONSTANT_WEIGHTS, _TRAINED_WEIGHTS = range(4)
_lookups = itertools.count()


def assign_owners(shapes: Sequence[tuple[int, int]], ranks: int) -> list[int]:
    """Largest table first, each to the rank that holds least."""
    loads, owners = [0] * ranks, [0] * len(shapes)
    for table in sorted(range(len(shapes)), key=lambda t: -shapes[t][0] * shapes[t][1]):
        owners[table] = loads.index(min(loads))
        loads[owners[table]] += shapes[table][0] * shapes[table][1]
    return owners


@contextlib.contextmanager
def seeded_by_table(table: int) -> Iterator[None]:
    """Ranks often share a seed. Every rank enters this for every table, so their generators stay in step."""
    seed = paddle.randint(2**30, shape=[1]).item() + table
    states = {device: paddle.get_rng_state(device) for device in ("cpu", paddle.get_device())}
    paddle.seed(seed)
    try:
        yield
    finally:
        for device, state in states.items():
            paddle.set_rng_state(state, device)


def agree_on_batch(check: Callable[[], Bags]) -> Bags:
    """Raises on every rank if any rank's batch is bad, so that none waits for ever and no table changes."""
    bags, refusal, state = None, None, _REFUSED
    try:
        bags = check()
        if bags.weights is None:
            state = _NO_WEIGHTS
        else:
            state = _CONSTANT_WEIGHTS if bags.weights.stop_gradient else _TRAINED_WEIGHTS
    except Refusal as error:
        refusal = error
    states = all_gather(paddle.to_tensor([state], "int64")).flatten().tolist()
    if refusal:
        raise refusal
    if bags is None or _REFUSED in states:
        raise ArgumentValueError(f"rank {states.index(_REFUSED)} was given bad ids, offsets or weights")
    if len(set(states)) > 1:
        raise ArgumentValueError("per_sample_weights must be given on all ranks or none, with the same stop_gradient")
    return bags


def _on_this_rank(layout: Layout, owners: list[int]) -> Layout:
    """Its tables, numbered among themselves, and the features that read them."""
    own = [table for table, owner in enumerate(owners) if owner == rank()]
    features = [feature for feature, table in enumerate(layout.tables) if table in own]
    tables, modes = (own.index(layout.tables[f]) for f in features), (layout.modes[f] for f in features)
    return Layout(tuple(tables), tuple(modes), tuple(layout.paddings[table] for table in own))


def _concat(parts: Sequence[Tensor], like: Tensor) -> Tensor:
    return paddle.concat(list(parts)) if parts else paddle.empty([0], like.dtype)


def _transposed(flat: Tensor, rows: int) -> Tensor:
    return flat.reshape([rows, -1]).T.flatten() if flat.shape[0] else flat


class _Pieces:
    """Sizes of a flat tensor's pieces, `[rows, columns]` in row-major order, and the way to reorder them."""

    def __init__(self, sizes: np.ndarray) -> None:
        self.sizes = sizes

    def by_column(self, rows: Sequence[Tensor]) -> Tensor:
        """Joins flat tensors, one per row, column after column."""
        ends = self.sizes.cumsum(1)
        pieces = [
            rows[r][int(ends[r, c] - size) : int(ends[r, c])] for (c, r), size in np.ndenumerate(self.sizes.T) if size
        ]
        return _concat(pieces, rows[0])

    def by_row(self, joined: Tensor) -> list[Tensor]:
        """The reverse of `by_column`."""
        ends = self.sizes.T.cumsum().reshape(self.sizes.T.shape).T
        return [
            _concat([joined[int(end - size) : int(end)] for size, end in zip(sizes, row_ends) if size], joined)
            for sizes, row_ends in zip(self.sizes, ends)
        ]


class ShardedLookup:
    """A `Lookup` of this rank's batch in all tables. `order` tells one layer from another, on every rank."""

    def __init__(
        self,
        bags: Bags,
        tables: list[Tensor],
        trains: bool,
        dims: list[int],
        owners: list[int],
        dtype: str,
        order: int,
    ) -> None:
        assert bags.offsets is not None
        self.bags, self.tables, self.trains, self.dtype = bags, tables, trains, dtype
        self.order, self.number = order, next(_lookups)
        self.wide = "float64" if dtype == "float64" else "float32"
        self.ranks = world_size()
        layout = bags.layout()
        self.layout = _on_this_rank(layout, owners)
        self.lengths = np.diff(bags.offsets.numpy().astype(np.int64)).reshape(len(layout.tables), -1)
        self.owned = np.arange(self.ranks)[:, None] == np.take(owners, layout.tables)  # [ranks, features]
        self.dims = [dims[table] for table in layout.tables]
        self.widths = (self.owned * np.array(self.dims)).sum(1).tolist()
        self.sent = _Pieces(self.owned * self.lengths.sum(1))
        self.lookup: Lookup | None = None

    def forward(self) -> Tensor:
        me, batch = rank(), self.lengths.shape[1]
        lengths = exchange([paddle.to_tensor(self.lengths[theirs].ravel()) for theirs in self.owned], self.order)
        ids = exchange(self.sent.by_row(self.bags.ids.astype("int64")), self.order)
        weights = None if self.bags.weights is None else exchange(self.sent.by_row(self.bags.weights), self.order)

        outs = [paddle.empty([0], self.wide)] * self.ranks
        if features := len(self.layout.tables):
            by_rank = [part.numpy().reshape(features, part.shape[0] // features) for part in lengths]
            self.received = _Pieces(np.array([part.sum(1) for part in by_rank]))
            self.batches = [part.shape[1] for part in by_rank]
            joined = self.bags._replace(
                features=self.layout,
                ids=self.received.by_column(ids),
                offsets=paddle.to_tensor(np.concatenate([[0], np.concatenate(by_rank, 1).cumsum()])),
                weights=None if weights is None else self.received.by_column(weights),
            )
            self.lookup = Lookup(self.tables, joined, self.trains)
            out = as_dtype(self.lookup.forward(), self.wide).flatten()
            outs = _Pieces(np.array(self.batches)[:, None] * self.widths[me]).by_row(out)

        # Columns travel transposed on this side, so that each feature's are one piece.
        blocks = [_transposed(block, batch) for block in exchange(outs, self.order)]
        out = self._columns().by_column(blocks).reshape([sum(self.dims), batch]).T
        return as_dtype(out.contiguous(), self.dtype)

    def _columns(self) -> _Pieces:
        return _Pieces(self.owned * np.array(self.dims) * self.lengths.shape[1])

    def backward(self, out_grad: Tensor, scale: float, for_weights: bool) -> tuple[Use | None, Tensor | None]:
        blocks = self._columns().by_row(as_dtype(out_grad, self.wide).T.flatten())
        upstream = exchange([_transposed(block, width) for block, width in zip(blocks, self.widths)], self.number)
        use, weights_grads = None, [paddle.empty([0], self.wide)] * self.ranks
        if self.lookup:
            joined = paddle.concat(upstream).reshape([sum(self.batches), self.widths[rank()]])
            # The tables see all batches, so they average. Each rank's weights belong to its own loss alone.
            use, weights_grad = self.lookup.backward(as_dtype(joined, self.dtype), scale / self.ranks, for_weights)
            if for_weights:
                weights_grads = self.received.by_row(weights_grad)
        return use, self.sent.by_column(exchange(weights_grads, self.number)) if for_weights else None
