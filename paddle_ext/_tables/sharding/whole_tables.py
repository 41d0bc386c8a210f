"""Whole tables spread over the ranks. A feature's ids travel to its table's owner, and pooled rows travel back."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor

from ..._ops.embedding_bag import Bags, Layout, Use
from ..._paddle.tensors import as_dtype, dtype_of
from ..._parallel.exchange import exchange
from ..._parallel.pieces import Pieces
from ..lookup import Lookup
from .plan import Plan


def _on_this_rank(layout: Layout, own: list[int]) -> Layout:
    """Its tables, numbered among themselves, and the features that read them."""
    features = [feature for feature, table in enumerate(layout.tables) if table in own]
    tables, modes = (own.index(layout.tables[f]) for f in features), (layout.modes[f] for f in features)
    return Layout(tuple(tables), tuple(modes), tuple(layout.paddings[table] for table in own))


def _transposed(flat: Tensor, rows: int) -> Tensor:
    return flat.reshape([rows, -1]).T.flatten() if flat.shape[0] else flat


class WholeTables:
    """`lengths` are those of the bags, `[features, batch]`, and `tables` are this rank's, by number."""

    def __init__(self, bags: Bags, lengths: np.ndarray, tables: dict[int, Tensor], plan: Plan, wide: str) -> None:
        self.bags, self.lengths, self.plan, self.wide = bags, lengths, plan, wide
        layout, own = bags.layout(), [table for table in tables if plan.owners[table] is not None]
        self.tables, self.layout = [tables[table] for table in own], _on_this_rank(layout, own)
        self.owned = np.arange(plan.ranks)[:, None] == [plan.owners[t] for t in layout.tables]  # [ranks, features]
        self.dims = [plan.shapes[table][1] for table in layout.tables]
        self.widths = (self.owned * np.array(self.dims)).sum(1).tolist()
        self.sent = Pieces(self.owned * lengths.sum(1))
        self.lookup: Lookup | None = None

    def forward(self, subject: int, trains: bool) -> Tensor:
        me, batch = self.plan.rank, self.lengths.shape[1]
        lengths = exchange([paddle.to_tensor(self.lengths[theirs].ravel()) for theirs in self.owned], subject)
        ids = exchange(self.sent.by_row(self.bags.ids.astype("int64")), subject)
        weights = None if self.bags.weights is None else exchange(self.sent.by_row(self.bags.weights), subject)

        outs = [paddle.empty([0], self.wide)] * self.plan.ranks
        if features := len(self.layout.tables):
            by_rank = [part.numpy().reshape(features, part.shape[0] // features) for part in lengths]
            self.received = Pieces(np.array([part.sum(1) for part in by_rank]))
            self.batches = [part.shape[1] for part in by_rank]
            joined = self.bags._replace(
                features=self.layout,
                ids=self.received.by_column(ids),
                offsets=paddle.to_tensor(np.concatenate([[0], np.concatenate(by_rank, 1).cumsum()])),
                weights=None if weights is None else self.received.by_column(weights),
            )
            self.lookup = Lookup(self.tables, joined, trains)
            out = as_dtype(self.lookup.forward(), self.wide).flatten()
            outs = Pieces(np.array(self.batches)[:, None] * self.widths[me]).by_row(out)

        # Columns travel transposed on this side, so that each feature's are one piece.
        blocks = [_transposed(block, batch) for block in exchange(outs, subject)]
        return self._columns().by_column(blocks).reshape([sum(self.dims), batch]).T.contiguous()

    def _columns(self) -> Pieces:
        return Pieces(self.owned * np.array(self.dims) * self.lengths.shape[1])

    def backward(
        self, out_grad: Tensor, scale: float, for_weights: bool, subject: int
    ) -> tuple[list[Use], Tensor | None]:
        blocks = self._columns().by_row(out_grad.T.flatten())
        upstream = exchange([_transposed(block, width) for block, width in zip(blocks, self.widths)], subject)
        uses: list[Use] = []
        weights_grads = [paddle.empty([0], self.wide)] * self.plan.ranks
        if self.lookup:
            joined = paddle.concat(upstream).reshape([sum(self.batches), self.widths[self.plan.rank]])
            uses, weights_grad = self.lookup.backward(as_dtype(joined, dtype_of(self.tables[0])), scale, for_weights)
            if for_weights:
                weights_grads = self.received.by_row(weights_grad)
        return uses, self.sent.by_column(exchange(weights_grads, subject)) if for_weights else None
