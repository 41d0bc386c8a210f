"""Many tables in one call, with an optimizer fused into the backward pass."""

from __future__ import annotations

import copy
import itertools
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import paddle
from paddle import Tensor
from paddle.optimizer.lr import LRScheduler

from .. import _checks
from .._entry import graph_breaking, named
from .._errors import ArgumentTypeError, ArgumentValueError
from .._ops import embedding_bag as op
from .._ops import kernels
from .._ops.embedding_bag import Bags, FusedStep, TableStep
from .._paddle.layers import (
    LayerWithTypedBuffers,
    initializer_for_rows,
    own_buffers,
    own_parameters,
    parameter_dtype,
    step_settings,
    to_param_attr,
)
from .._paddle.optimizers import create_state, innermost, parameters_of, state_of_table
from .._paddle.tensors import dtype_of, wide_dtype
from .._paddle.tracing import in_graph
from .._parallel import exchange
from .._tables import checkpoint, lookup, sharding
from .._tables.fused import FusedOptimizer
from .._tables.sharding.plan import Plan
from .._training import clipping, naming, replication, wrappers
from . import _features
from ._embedding_bag import clear_padding_row

_sharded_layers = itertools.count()


def _checked_betas(betas: Any) -> tuple[float, float]:
    numbers = [_checks.real("each of betas", beta, 0, 1) for beta in _checks.sequence("betas", betas)]
    if len(numbers) != 2 or 1 in numbers:
        raise ArgumentValueError(f"betas must be two numbers below 1, got {betas!r}")
    return numbers[0], numbers[1]


def _checked_folder(folder: Any) -> Path:
    if not isinstance(folder, (str, os.PathLike)):
        raise ArgumentTypeError(f"folder must be a path, got {folder!r:.80}")
    return Path(folder)


def _checked_optimizer(optimizer: Any) -> Any:
    if optimizer is not None and not isinstance(optimizer := innermost(optimizer), paddle.optimizer.Optimizer):
        raise ArgumentTypeError(f"optimizer must be one of Paddle's, got {type(optimizer).__name__}")
    return optimizer


def _checked_rate(rate: Any) -> float:
    return _checks.real("learning_rate", rate() if isinstance(rate, LRScheduler) else rate, 0, 1e30)


class EmbeddingBagCollection(LayerWithTypedBuffers):
    """Looks up bags in many tables at once. `weights[t]` is table t.

    Without `optimizer`, the tables get row-sparse gradients. With it, the touched rows are updated as each backward
    pass ends, or at the step of a Paddle optimizer that holds the tables, or of a `GradScaler`. `eval()` stops that.

    Args:
        tables: Each table's `(rows, dim)`.
        mode: As in `embedding_bag`, or a list with one for each feature.
        optimizer: None, "sgd", "adagrad", "rowwise_adagrad" or "adam". `state_dict` holds its state.
        learning_rate: A float, or an `LRScheduler` that the caller steps and saves.
        shard: True or "table" spreads whole tables over the ranks, and `weights[t]` is None where another rank holds
            table t. "rows" puts row i on rank i mod R. A list has one of the two words for each table.
        weight_attr: The `ParamAttr` of every table, or a list with one for each. A fused optimizer heeds its learning
            rate and regulariser.
        features: The table that each feature reads. By default, feature t reads table t.
        padding_idx: An id that is left out of every bag, or a list with one, or None, for each table.
        weight_decay: The optimizer first multiplies the touched rows by 1 − learning_rate · weight_decay.
        betas: Adam's.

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
        mode: str | Sequence[str] = "sum",
        *,
        optimizer: str | None = None,
        learning_rate: float | LRScheduler = 0.01,
        shard: bool | str | Sequence[str] = False,
        weight_attr: Any = None,
        name: str | None = None,
        features: Sequence[int] | None = None,
        padding_idx: int | Sequence[int | None] | None = None,
        weight_decay: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.999),
    ) -> None:
        super().__init__(name)
        self._shapes = _features.checked_shapes(tables)
        self._layout = _features.checked_layout(self._shapes, features, mode, padding_idx)
        self._optimizer = _checks.choice("optimizer", optimizer, [None, *op.OPTIMIZERS])
        self._keys = [f"weights.{table}" for table in range(len(self._shapes))]
        self._rule = op.OPTIMIZERS.get(self._optimizer)
        self._weight_decay, self._betas = _checks.real("weight_decay", weight_decay, 0, 1e30), _checked_betas(betas)
        if self._weight_decay and not self._optimizer:
            raise ArgumentValueError(
                f"weight_decay = {weight_decay} needs an optimizer to apply it, got optimizer=None"
            )
        attrs = _features.one_each("weight_attr", weight_attr, len(self._shapes), "table")
        self.learning_rate = learning_rate
        kinds = _features.checked_plan(shard, len(self._shapes))
        if kinds and paddle.distributed.ParallelEnv().world_size > exchange.world_size():
            raise ArgumentValueError(
                f"shard={shard!r:.60} needs paddle.distributed.init_parallel_env() to be called first"
            )
        self._plan = Plan.of(self._shapes, kinds)
        self._sharded = self._plan.ranks > 1

        self._order = next(_sharded_layers) if self._sharded else -1
        self._fused: FusedOptimizer | None = None
        self._step_settings: dict[int, tuple[float, float, float]] = {}
        self._require_wrappers()

        numbered = []  # Those that Paddle names, with None for one that is elsewhere.
        for table, (name, given) in enumerate(attrs):
            attr, rows = copy.copy(to_param_attr(given)), self._plan.rows(table)
            is_named = attr and attr.name
            if is_named and name == "weight_attr":
                attr.name += f".{table}"
            with self._plan.seeded(table):
                weight = None if rows is None else self._add_table(table, rows, attr)
            numbered += [] if is_named else [weight]
        naming.name_tables(self.full_name(), numbered, self._sharded)
        if self._sharded:
            split = [self._plan.owners[table] is None for table in self._plan.held()]
            clipping.register_sharded(self._tables(), split, any(split) or len(self._shapes) >= self._plan.ranks)

    def _require_wrappers(self) -> None:
        if (missing := wrappers.install()) and (self._optimizer or self._sharded):
            option = f"optimizer={self._optimizer!r}" if self._optimizer else "sharding"
            raise ArgumentValueError(f"{option} needs paddle.{missing}, which Paddle {paddle.__version__} lacks")

    @property
    def learning_rate(self) -> float | LRScheduler:
        """The fused optimizer's. It can be assigned, and counts from the next update.

        Examples:
            >>> layer = paddle_ext.nn.EmbeddingBagCollection([(100, 4)], optimizer="sgd")
            >>> layer.learning_rate /= 2
            >>> layer.learning_rate
            0.005
        """
        return self._learning_rate

    @learning_rate.setter
    @named("EmbeddingBagCollection")
    def learning_rate(self, rate: float | LRScheduler) -> None:
        _checked_rate(rate)
        self._learning_rate = rate

    @property
    def weights(self) -> list[Tensor | None]:
        """The tables, in order.

        Examples:
            >>> [tuple(table.shape) for table in paddle_ext.nn.EmbeddingBagCollection([(100, 4), (50, 8)]).weights]
            [(100, 4), (50, 8)]
        """
        return _features.Tables(map(own_parameters(self).get, self._keys))

    def _tables(self) -> list[Tensor]:
        """Those on this rank."""
        return [weight for weight in map(own_parameters(self).get, self._keys) if weight is not None]

    def _add_table(self, table: int, rows: range, attr: Any) -> Tensor:
        shape, padding = (len(rows), self._shapes[table][1]), self._layout.paddings[table]
        if attr and rows.step > 1:
            attr.initializer = initializer_for_rows(attr.initializer, self._shapes[table], rows)
        # Held directly, under a ParameterList's keys: paddle.summary overlooks a sublayer that is never called.
        weight = _checks.parameter(self, shape, attr)
        own_parameters(self)[f"weights.{table}"] = weight
        clear_padding_row(weight, rows.index(padding) if padding is not None and padding in rows else None)
        states = {}
        if self._rule:
            for state in self._rule.states:
                sizes = shape[:1] if self._rule.row_wise else shape
                states[f"{state}.{table}"] = paddle.zeros(sizes, wide_dtype(weight))
            states[f"steps.{table}"] = paddle.zeros([1], "int64")
            self._step_settings[table] = step_settings(weight)  # An optimizer's parameter group would overwrite them.
        own_buffers(self).update(states)
        for value in (weight, *states.values()):
            value.persistable = True
            kernels.prefer_huge_pages(value)
            if self._sharded:
                value.no_sync = True
        return weight

    def _buffer_dtype(self, key: str) -> str | None:
        kind, _, table = key.partition(".")
        if self._rule and kind in self._rule.states and table:
            return wide_dtype(own_parameters(self)[f"weights.{table}"])
        return "int64" if kind == "steps" and table else None

    def _unsaved_buffers(self) -> set[str]:
        """Besides the optimizer, only the rounding of half types depends on the steps."""
        if self._rule and self._rule.reads_steps:
            return set()
        wide = (t for t, weight in enumerate(self.weights) if weight is not None and dtype_of(weight) in _checks.FLOATS)
        return {f"steps.{table}" for table in wide}

    @named("EmbeddingBagCollection")
    def _fused_step(self) -> FusedStep:
        assert self._rule
        rate, buffers, steps = _checked_rate(self._learning_rate), own_buffers(self), []
        for table, weight in enumerate(self.weights):
            if weight is not None:
                factor, l1, l2 = self._step_settings[table]
                states = [buffers[f"{state}.{table}"] for state in self._rule.states]
                steps.append(TableStep(rate * factor, l1, l2, states, buffers[f"steps.{table}"], number=table))
        return FusedStep(self._optimizer, steps, self._weight_decay, self._betas)

    def _checked(self, ids: Tensor, offsets: Tensor | None, weights: Tensor | None, dtype: str) -> Bags:
        bags = _features.checked_batch(self._layout, ids, offsets, weights, dtype)
        if self._sharded:
            op.check_bags(bags, [rows for rows, _ in self._shapes])
        return bags

    @graph_breaking("EmbeddingBagCollection")
    def forward(self, ids: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        """Returns `[batch, Σ dim]`. With `offsets` (features × batch + 1 entries), both run feature after feature.

        Without them, `ids` is `[batch, features]` or `[batch, features, bag]`, and so are any weights.
        """
        tables = self._tables()
        dtype = dtype_of(tables[0]) if tables else parameter_dtype(self)
        if not paddle.in_dynamic_mode():
            return self._capture(in_graph(tables), self._checked(ids, offsets, per_sample_weights, dtype))
        if self._sharded:
            bags = sharding.agree_on_batch(lambda: self._checked(ids, offsets, per_sample_weights, dtype))
        else:
            bags = self._checked(ids, offsets, per_sample_weights, dtype)
        by_rows = wrappers.can_take_rows(tables)
        trains = by_rows and (self.training or not self._optimizer)
        fused = self._fused_optimizer(tables, by_rows) if self._optimizer and paddle.is_grad_enabled() else None
        if self._sharded:  # Every rank must join the backward exchange, even one that trains no table.
            sharded = sharding.ShardedLookup(bags, tables, trains, self._plan, dtype, self._order)
            return lookup.run(sharded, fused)
        return lookup.run(lookup.Lookup(tables, bags, trains), fused) if by_rows else op.collection(tables, bags)

    @named("EmbeddingBagCollection.save_shards")
    def save_shards(self, folder: str | os.PathLike[str], optimizer: Any = None) -> None:
        """Writes the tables, their fused state, and `optimizer`'s state for them. Every rank must call it.

        The ranks must share `folder`. An earlier save there stays readable until this one is whole, and then goes.

        Examples:
            >>> import tempfile
            >>> layer, other = (paddle_ext.nn.EmbeddingBagCollection([(100, 4)], shard="rows") for _ in range(2))
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     layer.save_shards(folder)
            ...     other.load_shards(folder)
            >>> other.weights[0].tolist() == layer.weights[0].tolist()
            True
        """
        checkpoint.save(_checked_folder(folder), self._plan, partial(self._stored, _checked_optimizer(optimizer)))

    @named("EmbeddingBagCollection.load_shards")
    def load_shards(self, folder: str | os.PathLike[str], optimizer: Any = None) -> None:
        """Reads what `save_shards` wrote, under any number of ranks and any plan. Every rank must call it.

        Call it after any `optimizer.set_state_dict`. A missing or foreign file is a ValueError, and nothing changes.

        Examples:
            >>> import tempfile
            >>> trained = paddle_ext.nn.EmbeddingBagCollection([(100, 4)], optimizer="adam", shard="rows")
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     trained.save_shards(folder)
            ...     paddle_ext.nn.EmbeddingBagCollection([(100, 4)]).load_shards(folder)
        """
        checkpoint.load(_checked_folder(folder), self._plan, partial(self._stored, _checked_optimizer(optimizer)))

    def _stored(self, optimizer: Any) -> dict[int, checkpoint.Tensors]:
        given = {id(value) for value in parameters_of(optimizer) if not value.stop_gradient and not self._rule}
        stepped = {id(weight): weight for weight in self._tables() if id(weight) in given and len(weight)}
        if stepped:
            create_state(optimizer, list(stepped.values()))
        buffers, stored = own_buffers(self), {}
        for table, weight in zip(self._plan.held(), self._tables()):
            stored[table] = own = checkpoint.Tensors({"weight": weight}, {})
            if self._rule:
                own.by_row.update({state: buffers[f"{state}.{table}"] for state in self._rule.states})
                own.whole["steps"] = buffers[f"steps.{table}"]
            for kind, state in state_of_table(optimizer, weight).items() if id(weight) in stepped else ():
                own.add(f"optimizer.{kind}", state, weight.shape)
        return stored

    def _fused_optimizer(self, tables: list[Tensor], by_rows: bool) -> FusedOptimizer:
        if not by_rows and not all(table.stop_gradient for table in tables):
            self._require_wrappers()
            raise ArgumentValueError(f"optimizer={self._optimizer!r} needs ordinary parameters, outside DataParallel")
        if self._fused is None:
            self._fused = FusedOptimizer(self, self._order)
        return self._fused

    def _capture(self, tables: list[Tensor], bags: Bags) -> Tensor:
        if self._sharded:
            raise ArgumentValueError(
                "a sharded layer cannot be captured in a graph: save_shards, and load them into an unsharded one"
            )
        if self._optimizer and self.training:
            raise ArgumentValueError(
                f"optimizer={self._optimizer!r} cannot update tables inside a full graph. "
                "Call eval() before exporting; to train, use to_static without full_graph."
            )
        if self._optimizer and bags.weights is not None:
            tables = [table.detach() for table in tables]
        out = op.collection(tables, bags)
        if self._optimizer and bags.weights is None:
            out.stop_gradient = True
        return out

    @named("EmbeddingBagCollection")
    def _self_synchronised_tables(self) -> list[Tensor]:
        """Asked by DataParallel."""
        if self._optimizer and not self._sharded:
            raise replication.drift_error(f"optimizer={self._optimizer!r} without sharding")
        return [] if self._sharded else self._tables()

    def extra_repr(self) -> str:
        return f"{_features.describe(self._shapes, self._layout)}, optimizer={self._optimizer}"
