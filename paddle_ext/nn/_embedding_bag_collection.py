"""Many tables in one call, with an optimizer fused into the backward pass."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor
from paddle.optimizer.lr import LRScheduler

from .. import _backend, _checks, _distributed
from .._composed.common import concat
from .._composed.embedding_bag import check_bags, split_tables
from .._entry import graph_breaking, in_graph, named
from .._records import Bags, FusedStep
from . import _row_sparse, _sharding
from ._embedding_bag import MAX_ROWS, checked_bags, checked_options

_OPTIMIZERS = (None, "sgd", "adagrad", "rowwise_adagrad")


def _checked_shapes(tables: Any) -> list[tuple[int, int]]:
    if not isinstance(tables, Sequence) or not all(isinstance(t, Sequence) and len(t) == 2 for t in tables):
        raise TypeError(f"tables must be a list of (rows, dim), got {tables!r:.80}")
    if not tables:
        raise ValueError(f"tables must not be empty, got {tables!r}")
    return [
        (_checks.integer(f"tables[{t}]'s rows", rows, 1, MAX_ROWS), _checks.integer(f"tables[{t}]'s dim", dim, 1))
        for t, (rows, dim) in enumerate(tables)
    ]


class EmbeddingBagCollection(paddle.nn.Layer):
    """Looks up bags in many tables at once. `weights[t]` is table t.

    Without `optimizer`, the tables get row-sparse gradients. With it, each backward pass updates the touched rows
    and leaves no gradient: batches do not accumulate, and the loss must not be scaled. `eval()` stops the updates.

    Args:
        tables: Each table's `(rows, dim)`.
        mode: As in `embedding_bag`.
        optimizer: None, "sgd", "adagrad" or "rowwise_adagrad". `state_dict` holds its state.
        learning_rate: A float, or an `LRScheduler` that the caller steps and saves.
        shard: Spread whole tables over the ranks. `weights[t]` is None where another rank holds table t.
        weight_attr: The `ParamAttr` of every table.

    Examples:
        >>> layer = paddle_ext.nn.EmbeddingBagCollection([(100, 4), (50, 8)], optimizer="rowwise_adagrad")
        >>> ids = paddle.to_tensor([3, 99, 7, 49])  # Table 0's two bags, then table 1's.
        >>> out = layer(ids, paddle.to_tensor([0, 2, 3, 3, 4]))
        >>> out.sum().backward()
        >>> list(out.shape), layer.weights[0].grad
        ([2, 12], None)
    """

    @named("EmbeddingBagCollection")
    def __init__(
        self,
        tables: Sequence[tuple[int, int]],
        mode: str = "sum",
        *,
        optimizer: str | None = None,
        learning_rate: float | LRScheduler = 0.01,
        shard: bool = False,
        weight_attr: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self._shapes = _checked_shapes(tables)
        self._options = checked_options(0, mode, include_last_offset=True)
        self._optimizer = _checks.choice("optimizer", optimizer, _OPTIMIZERS)
        self._learning_rate = learning_rate
        self._current_rate()
        if _checks.flag("shard", shard) and paddle.distributed.ParallelEnv().world_size > _distributed.world_size():
            raise ValueError("shard=True needs paddle.distributed.init_parallel_env() to be called first")
        self._sharded = shard and _distributed.world_size() > 1
        self._owners = _sharding.assign_owners(self._shapes, _distributed.world_size() if shard else 1)

        for table, shape in enumerate(self._shapes):
            if not self._sharded or self._owners[table] == _distributed.rank():
                self._add_table(table, shape, weight_attr)

    @property
    def weights(self) -> list[Tensor | None]:
        """The tables, in order.

        Examples:
            >>> [tuple(table.shape) for table in paddle_ext.nn.EmbeddingBagCollection([(100, 4), (50, 8)]).weights]
            [(100, 4), (50, 8)]
        """
        return [self._parameters.get(f"weights.{table}") for table in range(len(self._shapes))]

    def _add_table(self, table: int, shape: tuple[int, int], weight_attr: Any) -> None:
        attr = copy.copy(paddle.ParamAttr._to_attr(weight_attr))
        if attr and attr.name:
            attr.name += f".{table}"
        # Held directly, under a ParameterList's keys: paddle.summary overlooks a sublayer that is never called.
        held = [self._parameters.setdefault(f"weights.{table}", _checks.parameter(self, shape, attr))]
        if self._optimizer in ("adagrad", "rowwise_adagrad"):
            held.append(paddle.zeros(shape if self._optimizer == "adagrad" else shape[:1], _checks.wide_dtype(held[0])))
            held[1].persistable = True
            self._buffers[f"accumulators.{table}"] = held[1]
        for value in held:
            _backend.for_random_access(value)
            if self._sharded:
                value.no_sync = True

    def _current_rate(self) -> float:
        rate = self._learning_rate
        return _checks.real("learning_rate", rate() if isinstance(rate, LRScheduler) else rate, 0, 1e30)

    def _fused_step(self) -> FusedStep:
        return FusedStep(self._optimizer, self._current_rate(), list(self._buffers.values()))

    def _apply(self, *args: Any, **kwargs: Any) -> None:
        """`Layer.to` would cast the optimizer's state to a half type along with the tables."""
        states = dict(self._buffers)
        self._buffers.clear()
        super()._apply(*args, **kwargs)
        for (key, state), table in zip(states.items(), self._parameters.values()):
            self._buffers[key] = state.to(table.place, _checks.wide_dtype(table))
            self._buffers[key].persistable, self._buffers[key].no_sync = True, self._sharded

    def _checked(self, ids: Tensor, offsets: Tensor, weights: Tensor | None, dtype: str) -> Bags:
        if offsets is None:
            raise TypeError("offsets must be a Tensor, got None")
        bags, tables = checked_bags(ids, offsets, weights, dtype, self._options, "ids"), len(self._shapes)
        assert bags.offsets is not None
        entries = bags.offsets.shape[0]
        if entries == 0 or (entries > 0 and (entries - 1) % tables):
            raise ValueError(f"offsets must have {tables} × batch + 1 entries, one run for each table, got {entries}")
        if self._sharded:
            check_bags(bags, [rows for rows, _ in self._shapes])
        return bags

    @graph_breaking("EmbeddingBagCollection")
    def forward(self, ids: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None) -> Tensor:
        """`ids` and `offsets` (tables × batch + 1 entries) run table after table. Returns `[batch, Σ dim]`."""
        tables = list(self._parameters.values())
        dtype = _checks.dtype_of(tables[0]) if tables else self._dtype
        trains = paddle.is_grad_enabled() and (self.training or not self._optimizer)
        fused = self._fused_step if self._optimizer else None
        if not paddle.in_dynamic_mode():
            return self._capture(in_graph(tables), self._checked(ids, offsets, per_sample_weights, dtype))
        if not self._sharded:
            return _row_sparse.look_up(tables, self._checked(ids, offsets, per_sample_weights, dtype), trains, fused)

        bags = _sharding.agree_on_batch(lambda: self._checked(ids, offsets, per_sample_weights, dtype))
        dims = [dim for _, dim in self._shapes]
        lookup = _sharding.ShardedLookup(
            bags, dims, self._owners, dtype, lambda joined: _row_sparse.Lookup(tables, joined, trains, fused)
        )
        # Every rank must join the backward exchange, even one whose tables are frozen or that holds none.
        anchor = paddle.to_tensor(0.0, stop_gradient=False)
        return _row_sparse.attach(lookup, bags.weights, [anchor, *tables])

    def _capture(self, tables: list[Tensor], bags: Bags) -> Tensor:
        if self._sharded:
            raise ValueError("shard=True cannot be captured in a graph: load the merged state into an unsharded layer")
        if self._optimizer and self.training:
            raise ValueError(
                f"optimizer={self._optimizer!r} cannot update tables inside a full graph. "
                "Call eval() before exporting; to train, use to_static without full_graph."
            )
        outs = [
            _backend.of(table, has_cuda_kernel=True).embedding_bag(table.detach() if self._optimizer else table, part)
            for table, part in zip(tables, split_tables(bags, len(tables)))
        ]
        return concat(outs, 1)

    def _self_synchronised_tables(self) -> list[Tensor]:
        """Asked by DataParallel."""
        if self._optimizer and not self._sharded:
            cause = f"optimizer={self._optimizer!r} without shard=True"
            raise ValueError(f"EmbeddingBagCollection: {_row_sparse.drift_message(cause)}")
        return [] if self._sharded else list(self._parameters.values())

    def extra_repr(self) -> str:
        return f"{self._shapes}, mode={self._options['mode']}, optimizer={self._optimizer}"
