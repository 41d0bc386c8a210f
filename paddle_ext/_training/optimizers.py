"""Paddle's optimizers. Those that we know step a table's touched rows, and any other gets a dense gradient."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor

from .._ops.embedding_bag import RowGradient, can_descend, descend
from .._paddle.amp import without_auto_cast
from .._paddle.optimizers import break_cycle, lamb_direction, parameters_of, step_gathered_rows, stepped_weight
from .._paddle.stock import widen
from .._paddle.tensors import as_dtype, copy_of, dtype_of, overwrite
from .._tables import fused, gradients
from .._tables.parameter import Table, reader
from .._tables.state import lock, state_of
from . import clipping, naming

_Stock = Callable[..., Any]
_Update = Callable[[], Any]
_Pairs = list[tuple[Tensor, Any]]

_TAKE_ROWS = ("SGD", "Adagrad", "Adam", "Momentum", "RMSProp", "Lamb")
_SEE_GRADIENTS = ("_append_optimize_op", "_create_optimization_pass", "_finish_update", "append_regularization_ops")
_READ_NO_GRADIENT = (paddle.incubate.LookAhead, paddle.incubate.ModelAverage)
_UNREAD = object()  # Stands for a table's gradient, from the start of a step until `apply_optimize`.

alive: weakref.WeakSet[Any] = weakref.WeakSet()


def new(_: _Stock, kind: type, *args: Any, **kwargs: Any) -> Any:
    """AdamW does not call its base's `__init__`, and a copy calls none."""
    optimizer: Any = object.__new__(kind)
    with lock:
        alive.add(optimizer)
    return optimizer


def not_held(tables: list[Tensor]) -> list[Tensor]:
    """Those that are among no optimizer's parameters."""
    with lock:
        list(map(break_cycle, alive))  # Or a discarded optimizer would hold the tables until garbage is collected.
        held = {id(p) for each in alive if not isinstance(each, _READ_NO_GRADIENT) for p in parameters_of(each)}
    return [table for table in tables if id(table) not in held]


def _inherits(optimizer: Any, base: type, names: Sequence[str]) -> bool:
    return all(getattr(getattr(optimizer, name), "__func__", None) is getattr(base, name) for name in names)


def step(stock: _Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Paddle only lists the gradients before it reaches `apply_optimize`, unless a subclass comes between."""
    is_direct = _inherits(self, paddle.optimizer.Optimizer, ("backward", "_apply_optimize"))
    with reader.during((lambda _: _UNREAD) if is_direct else None):
        return stock(self, *args, **kwargs)


def minimize(stock: _Stock, *args: Any, **kwargs: Any) -> Any:
    ops, pairs = step(stock, *args, **kwargs)
    return ops, [(p, gradient) for p, g in pairs if (gradient := p.grad if g is _UNREAD else g) is not None]


def all_gradients(stock: _Stock, parameters: Any) -> list[Any]:
    """`Optimizer.backward` reads them from C++."""
    pairs = zip(parameters, stock(parameters))
    return [p._grad_ivar() if isinstance(p, Table) and not p.stop_gradient else gradient for p, gradient in pairs]


def _cannot_take_rows(optimizer: Any, clip: Any, table: Tensor) -> str | None:
    """The name of what cannot, if anything."""
    if getattr(table, "need_clip", True) and type(clip) not in (type(None), *clipping.BY_NORM):
        return type(clip).__name__
    if state_of(table).fused():
        return None
    bases = [base for name in _TAKE_ROWS if isinstance(optimizer, base := getattr(paddle.optimizer, name))]
    if not (bases and _inherits(optimizer, bases[0], _SEE_GRADIENTS)):
        return type(optimizer).__name__
    if optimizer._use_multi_tensor:
        return "use_multi_tensor"
    decays = optimizer.regularization, table.regularizer, getattr(optimizer, "_regularization_method", "")
    return "weight decay" if any(decays) else None


def _read(optimizer: Any, clip: Any, table: Tensor) -> Tensor | None:
    """The values of the touched rows, or else the dense gradient."""
    if (rows := gradients.rows_of(table)) and not (user := _cannot_take_rows(optimizer, clip, table)):
        return rows.values
    return gradients.make_dense(table, user if rows else None)


def _prepare(optimizer: Any, group: dict[str, Any], clip: Any, pairs: _Pairs) -> tuple[_Pairs, list[_Update]]:
    """Clips the gradients. Returns those that Paddle is to step, and the updates that we make ourselves."""
    unread = {id(p): p for p, g in pairs if g is _UNREAD}
    # A fused table's gradient is left as it came, unless it is clipped.
    unclipped = fused.by_optimizer([p for p in unread.values() if clip is None or not p.need_clip])
    updates: list[_Update] = [functools.partial(own.use_up, tables) for own, tables in unclipped.items()]
    taken = {id(table) for tables in unclipped.values() for table in tables}
    pairs = [(p, _read(optimizer, clip, p) if g is _UNREAD else g) for p, g in pairs if id(p) not in taken]
    pairs = [(p, g) for p, g in pairs if g is not None]
    pairs = pairs if clip is None else clipping.in_step(clip, pairs, parameters_of(optimizer))

    is_lazy = group.get("lazy_mode", optimizer._default_dict.get("lazy_mode"))
    moves_every_row = not (is_lazy or isinstance(optimizer, (paddle.optimizer.SGD, paddle.optimizer.Adagrad)))
    theirs: _Pairs = []
    clipped: dict[fused.FusedOptimizer, list[tuple[Tensor, RowGradient | None]]] = {}
    for p, g in pairs:
        rows = gradients.rows_of(p) if id(p) in unread else None
        rows = rows and rows._replace(values=g)
        if isinstance(p, Table) and (own := state_of(p).fused()):
            clipped.setdefault(own, []).append((p, rows or gradients.as_rows(p, g)))
        elif clipping.is_split(p) and not p.shape[0]:  # The table has fewer rows than there are ranks.
            continue
        elif rows and not moves_every_row:
            theirs.append((p, None))  # Paddle then makes the table's state, and does not step it.
            updates.append(functools.partial(_step_rows, optimizer, group, p, rows))
        else:
            theirs.append((p, gradients.as_dense(p, rows) if rows else g))
    if isinstance(optimizer, paddle.optimizer.Lamb):
        split = [p for p, _ in pairs if clipping.is_split(p) and not state_of(p).fused()]
        updates += [functools.partial(_redo_lamb, optimizer, p, copy_of(stepped_weight(optimizer, p))) for p in split]
    return theirs, updates + [functools.partial(own.use_up, *zip(*given)) for own, given in clipped.items()]


def apply_optimize(
    stock: _Stock, self: Any, loss: Any, startup_program: Any, params_grads: Any, *args: Any, **kwargs: Any
) -> Any:
    group, own_clip = params_grads if isinstance(params_grads, dict) else {}, self._grad_clip
    pairs, clip = (group["params"], group["grad_clip"]) if group else (params_grads, own_clip)
    tables = [p for p, _ in pairs if isinstance(p, Table)]
    if not (tables or clipping.may_join()) or not paddle.in_dynamic_mode() or isinstance(self, _READ_NO_GRADIENT):
        return stock(self, loss, startup_program, params_grads, *args, **kwargs)
    with reader.during(None):
        theirs, updates = without_auto_cast(_prepare, self, group, clip, pairs)
        try:
            self._grad_clip = None  # Or Paddle would clip again.
            given = {**group, "params": theirs, "grad_clip": None} if group else theirs
            result = stock(self, loss, startup_program, given, *args, **kwargs) if theirs else []
        finally:
            self._grad_clip = own_clip
        for update in [] if self._get_auxiliary_var("found_inf") else updates:
            without_auto_cast(update)
    for table in tables:
        state_of(table).extra_writes += 1  # Most of Paddle's steps do not count their write.
    return result


@paddle.no_grad()
def _redo_lamb(optimizer: Any, table: Tensor, before: Tensor) -> None:
    """Lamb scales its step by two norms, and Paddle took those of this rank's rows."""
    direction = lamb_direction(optimizer, table, before)
    if direction is not None:
        weight_norm, step_norm = clipping.whole_norms([before, direction])
        rate = optimizer._create_param_lr((table, None)).item() * (
            weight_norm / step_norm if weight_norm and step_norm else 1
        )
        for target in (stepped_weight(optimizer, table), table) if table.shape[0] else ():
            overwrite(target, as_dtype(widen(before) - rate * direction, dtype_of(target)))


def set_state_dict(stock: _Stock, self: Any, state_dict: dict[str, Any]) -> Any:
    return stock(self, naming.with_present_names(state_dict, parameters_of(self)))


def _step_rows(optimizer: Any, group: dict[str, Any], table: Tensor, gradient: RowGradient) -> None:
    if isinstance(optimizer, paddle.optimizer.SGD) and can_descend(table) and len(gradient.rows):
        descend(table, gradient, optimizer._create_param_lr((table, None)).item())
    else:
        step_gathered_rows(optimizer, group, table, *gradient)
