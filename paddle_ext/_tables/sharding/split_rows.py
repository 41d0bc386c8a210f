"""Tables whose rows are spread over the ranks. A rank fetches its batch's distinct rows, and pools them itself."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor

from ..._ops import embedding_bag as op
from ..._ops.embedding_bag import Bags, Layout, RowGradient, Use
from ..._paddle.stock import take_rows
from ..._paddle.tensors import as_dtype, dtype_of, stretch
from ..._parallel.exchange import all_gather, exchange
from ..._parallel.pieces import Pieces, joined
from .plan import Plan


class SplitRows:
    """Rows travel under keys, which count table after table, and within a table rank after rank.

    So the keys of one table on one rank are a range, and their order is that of the rank's rows.
    """

    def __init__(self, bags: Bags, lengths: np.ndarray, tables: dict[int, Tensor], plan: Plan, wide: str) -> None:
        self.bags, self.lengths, self.plan, self.wide = bags, lengths, plan, wide
        self.numbers = sorted(set(bags.layout().tables))
        self.tables = [tables[number] for number in self.numbers]
        heights, self.dims = np.array([plan.shapes[number] for number in self.numbers]).T
        self.first_keys = np.append(0, np.repeat(-(-heights // plan.ranks), plan.ranks).cumsum())

    def _counts(self, keys: np.ndarray) -> np.ndarray:
        """[ranks, tables], for sorted keys."""
        return np.diff(np.searchsorted(keys, self.first_keys)).reshape(-1, self.plan.ranks).T

    def _send(self, keys: np.ndarray, subject: int) -> list[list[np.ndarray]]:
        """Sends sorted keys to their owners. Returns the own rows that each rank named, by table."""
        ranks, me = self.plan.ranks, self.plan.rank
        parts = np.split(keys, np.searchsorted(keys, self.first_keys[1:-1]))
        outgoing = [paddle.to_tensor(np.concatenate(parts[owner::ranks])) for owner in range(ranks)]
        firsts, received = self.first_keys[me:-1:ranks], [each.numpy() for each in exchange(outgoing, subject)]
        by_table = [np.split(each, np.searchsorted(each, firsts[1:])) for each in received]
        return [[own - first for own, first in zip(each, firsts)] for each in by_table]

    def _own_keys(self) -> tuple[np.ndarray, Bags]:
        """The batch's distinct keys, and its bags with the ids counted among those of their table."""
        layout, ids, ranks = self.bags.layout(), self.bags.ids.numpy().astype(np.int64), self.plan.ranks
        features, sizes = np.searchsorted(self.numbers, layout.tables), self.lengths.sum(1)
        paddings = np.array([-1 if padding is None else padding for padding in layout.paddings])[list(layout.tables)]
        is_read = ids != np.repeat(paddings, sizes)
        table_of, (rows, owners) = np.repeat(features, sizes)[is_read], np.divmod(ids[is_read], ranks)
        keys, places = np.unique(self.first_keys[table_of * ranks + owners] + rows, return_inverse=True)
        ids[:] = -1
        ids[is_read] = places - np.searchsorted(keys, self.first_keys[::ranks])[table_of]
        own_paddings = tuple(None if layout.paddings[number] is None else -1 for number in self.numbers)
        own = Layout(tuple(features.tolist()), layout.modes, own_paddings)
        return keys, self.bags._replace(ids=paddle.to_tensor(ids), features=own)

    def _as_tables(self, flat: Tensor, heights: np.ndarray) -> list[Tensor]:
        firsts, flat = np.append(0, (heights * self.dims).cumsum()).tolist(), flat.contiguous()
        return [
            stretch(flat, first, [int(height), int(dim)]) if height else paddle.empty([0, int(dim)], self.wide)
            for first, height, dim in zip(firsts, heights, self.dims)
        ]

    def forward(self, subject: int, trains: bool) -> Tensor:
        self.keys, bags = self._own_keys()
        answers = []
        for asked in self._send(self.keys, subject):
            rows = [take_rows(table, paddle.to_tensor(own)) for table, own in zip(self.tables, asked) if own.size]
            answers.append(joined([as_dtype(each, self.wide).flatten() for each in rows], self.wide))
        counts = self._counts(self.keys)
        fetched = Pieces(counts * self.dims).by_column(exchange(answers, subject))
        copies = self._as_tables(fetched, counts.sum(0))
        for copy, table in zip(copies, self.tables):
            copy.stop_gradient = table.stop_gradient or not trains
        self.trained = [not copy.stop_gradient for copy in copies]
        out, self.saved = op.look_up_tables(copies, bags, any(self.trained))
        return out

    def backward(
        self, out_grad: Tensor, scale: float, for_weights: bool, subject: int
    ) -> tuple[list[Use], Tensor | None]:
        found = self.saved.row_gradients(out_grad, 1.0) if any(self.trained) else []
        touched = {table: rows for table, rows in enumerate(found) if rows and self.trained[table]}
        firsts = np.searchsorted(self.keys, self.first_keys[:: self.plan.ranks])
        keys = np.concatenate([self.keys[:0], *(self.keys[firsts[t] + own.rows.numpy()] for t, own in touched.items())])
        values = joined([own.values.flatten() for own in touched.values()], self.wide)
        named = self._send(keys, subject)
        received = exchange(Pieces(self._counts(keys) * self.dims).by_row(values), subject)
        by_rank = [self._as_tables(flat, np.array([own.size for own in rows])) for flat, rows in zip(received, named)]
        # A table counts as touched on every rank, so that all of its rows count the same steps.
        anywhere = all_gather(paddle.to_tensor([t in touched for t in range(len(self.tables))], "int32")).numpy().any(0)
        uses = []
        for place in np.flatnonzero(anywhere):
            parts = [
                RowGradient(paddle.to_tensor(rows[place]), as_dtype(sums[place], dtype_of(self.tables[place])))
                for rows, sums in zip(named, by_rank)
                if rows[place].size
            ]
            uses.append(op.as_use(self.tables[place], parts, scale))
        return uses, self.saved.weights_gradient(out_grad) if for_weights else None
