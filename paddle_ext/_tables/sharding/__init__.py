"""A collection's lookup across ranks. Each of its tables is whole on one rank, or has its rows spread over all."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np
import paddle
from paddle import Tensor

from ..._errors import ArgumentValueError, Refusal
from ..._ops.embedding_bag import Bags, Use
from ..._paddle.tensors import as_dtype
from ..._parallel.exchange import all_gather
from ..._parallel.pieces import Pieces
from .plan import Plan
from .split_rows import SplitRows
from .whole_tables import WholeTables

# What each rank tells the others of its batch.
_REFUSED, _NO_WEIGHTS, _CONSTANT_WEIGHTS, _TRAINED_WEIGHTS = range(4)
_lookups = itertools.count()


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


class ShardedLookup:
    """A `Lookup` of this rank's batch in all tables. `order` tells one layer from another, on every rank."""

    def __init__(self, bags: Bags, tables: list[Tensor], trains: bool, plan: Plan, dtype: str, order: int) -> None:
        assert bags.offsets is not None
        self.bags, self.tables, self.trains, self.dtype = bags, tables, trains, dtype
        self.order, self.number, self.ranks = order, next(_lookups), plan.ranks
        self.wide, layout = "float64" if dtype == "float64" else "float32", bags.layout()
        lengths = np.diff(bags.offsets.numpy().astype(np.int64)).reshape(len(layout.tables), -1)
        is_split = np.array([plan.owners[table] is None for table in layout.tables])
        kinds = {kind: taken for kind, taken in ((WholeTables, ~is_split), (SplitRows, is_split)) if taken.any()}
        taken = np.array(list(kinds.values()))  # [kinds, features]
        self.by_kind = Pieces(taken * lengths.sum(1))
        # The output's columns, kind after kind.
        self.columns = [np.flatnonzero(np.repeat(own, [plan.shapes[t][1] for t in layout.tables])) for own in taken]
        with paddle.no_grad():
            ids, weights = (self._divided(each) for each in (bags.ids, bags.weights))
        self.parts: list[WholeTables | SplitRows] = []
        for kind, own, own_ids, own_weights in zip(kinds, taken, ids, weights):
            features = layout._replace(
                **{name: tuple(itertools.compress(getattr(layout, name), own)) for name in ("tables", "modes")}
            )
            offsets = paddle.to_tensor(np.append(0, lengths[own].cumsum()))
            own_bags = bags._replace(ids=own_ids, offsets=offsets, weights=own_weights, features=features)
            self.parts.append(kind(own_bags, lengths[own], dict(zip(plan.held(), tables)), plan, self.wide))

    def _divided(self, by_id: Tensor | None) -> list[Tensor | None]:
        return [by_id] * len(self.columns) if by_id is None or len(self.columns) == 1 else [*self.by_kind.by_row(by_id)]

    def forward(self) -> Tensor:
        outs = [part.forward(self.order, self.trains) for part in self.parts]
        if len(outs) == 1:
            return as_dtype(outs[0], self.dtype)
        return as_dtype(_columns(paddle.concat(outs, 1), np.argsort(np.concatenate(self.columns))), self.dtype)

    def backward(self, out_grad: Tensor, scale: float, for_weights: bool) -> tuple[list[Use], Tensor | None]:
        """The tables see all batches, so they average. Each rank's weights belong to its own loss alone."""
        uses, weights_grads, out_grad = [], [], as_dtype(out_grad, self.wide)
        for part, columns in zip(self.parts, self.columns):
            own_grad = out_grad if len(self.parts) == 1 else _columns(out_grad, columns)
            own_uses, weights_grad = part.backward(own_grad, scale / self.ranks, for_weights, self.number)
            uses += own_uses
            weights_grads.append(weights_grad)
        return uses, self.by_kind.by_column(weights_grads) if for_weights else None


def _columns(matrix: Tensor, chosen: np.ndarray) -> Tensor:
    """In a slice for each run of neighbours, which is faster than a gather."""
    if not matrix.shape[0]:
        return paddle.empty([0, len(chosen)], matrix.dtype)
    runs = np.split(chosen, np.flatnonzero(np.diff(chosen) != 1) + 1)
    return paddle.concat([matrix[:, int(run[0]) : int(run[-1]) + 1] for run in runs], 1)
