"""What row-sparse training needs of the private parts of Paddle's optimizers and scalers."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from .stock import GatheredRows, widen, write_together
from .tensors import plain_parameter, replace_contents


def parameters_of(optimizer: Any) -> list[Tensor]:
    entries = getattr(optimizer, "_param_groups", None) or getattr(optimizer, "_parameter_list", None) or ()
    return [value for entry in entries for value in (entry["params"] if isinstance(entry, dict) else [entry])]


def innermost(optimizer: Any) -> Any:
    """LookAhead and fleet's optimizers wrap the one that has the state."""
    inner = getattr(optimizer, "inner_optimizer", None) or getattr(optimizer, "_inner_opt", None)
    return optimizer if inner is None else innermost(inner)


def break_cycle(optimizer: Any) -> None:
    """An optimizer holds one of its own bound methods, under another name."""
    if vars(optimizer).get("clear_gradients") == optimizer.clear_grad:
        optimizer.clear_gradients = functools.partial(type(optimizer).clear_grad, weakref.proxy(optimizer))


def step_gathered_rows(optimizer: Any, group: dict[str, Any], table: Tensor, rows: Tensor, values: Tensor) -> None:
    """Takes the optimizer's dense step on copies of some rows and of their state, and then writes them all back."""
    if is_idle := not len(rows):  # A step of any row advances the counts, and the row's result is dropped.
        rows, values = paddle.zeros([1], "int64"), paddle.zeros([1, table.shape[1]], table.dtype)
    gathered, small, shadow = GatheredRows(rows), plain_parameter(table), object.__new__(type(optimizer))
    replace_contents(small, gathered.of(table))
    vars(shadow).update(vars(optimizer))
    key = table.name
    if (master := optimizer._master_weights.get(key)) is not None:
        shadow._master_weights = {key: gathered.of(master)}
        shadow._master_weights[table.name].name = key = master.name
    states = {kind: by_key[key] for kind, by_key in optimizer._accumulators.items()}
    shadow._accumulators = {kind: {key: gathered.of(s, s.shape == table.shape)} for kind, s in states.items()}
    block = paddle.base.framework.default_main_program().global_block()
    shadow._append_optimize_op(block, {**group, "params": (small, values)} if group else (small, values))
    write_together(gathered.writers(with_rows=not is_idle))


def stepped_weight(optimizer: Any, table: Tensor) -> Tensor:
    """The table, or its float32 copy if the optimizer keeps one."""
    return getattr(optimizer, "_master_weights", {}).get(table.name, table)


def create_state(optimizer: Any, tables: Sequence[Tensor]) -> None:
    """Paddle does so at the first step, from what `set_state_dict` left waiting. Another rank's rows are ignored.

    Every parameter takes what waits for it, because `state_dict` overlooks all that waits once any state exists.
    """
    waiting, block = optimizer._accumulators_holder, paddle.base.framework.default_main_program().global_block()

    def is_waiting(p: Tensor) -> bool:
        return any(key.startswith(f"{p.name}_") and list(s.shape)[-p.ndim :] == p.shape for key, s in waiting.items())

    for table in tables:
        if stepped_weight(optimizer, table).shape != table.shape:
            del optimizer._master_weights[table.name]
    optimizer._create_accumulators(block, list(filter(is_waiting, parameters_of(optimizer))))
    try:
        optimizer._accumulators_holder = {}
        optimizer._create_accumulators(block, list(tables))
    finally:
        optimizer._accumulators_holder = waiting


def state_of_table(optimizer: Any, table: Tensor) -> dict[str, Tensor]:
    """By kind."""
    master = stepped_weight(optimizer, table)
    states = {kind: by_key[master.name] for kind, by_key in optimizer._accumulators.items() if master.name in by_key}
    return states if master is table else {**states, "master_weight": master}


def lamb_direction(optimizer: Any, table: Tensor, before: Tensor) -> Tensor | None:
    """What the last step scaled by the ratio of norms and subtracted. None if it used no such ratio."""
    is_excluded = optimizer._exclude_from_weight_decay_fn and optimizer._exclude_from_weight_decay_fn(table)
    decay = 0.0 if is_excluded else optimizer._lamb_weight_decay
    if not (decay > 0 or getattr(optimizer, "always_adapt", False)):
        return None
    if not table.shape[0]:
        return before
    kinds = ("moment1", "beta1_pow_acc", "moment2", "beta2_pow_acc")
    first, first_power, second, second_power = (optimizer._get_accumulator_master(kind, table) for kind in kinds)
    first, second = (
        first / (1 - first_power.item() / optimizer._beta1),
        second / (1 - second_power.item() / optimizer._beta2),
    )
    return first / (second.sqrt() + optimizer._epsilon) + decay * widen(before)


def unscale_in_place(scaler: Any, gradients: Sequence[Tensor]) -> bool:
    """Returns whether they are all finite."""
    finite = True
    gradients = [gradient for gradient in gradients if 0 not in gradient.shape]
    for dtype in dict.fromkeys(gradient.dtype for gradient in gradients):
        alike, found = [gradient for gradient in gradients if gradient.dtype == dtype], paddle.zeros([1], "bool")
        paddle._legacy_C_ops.check_finite_and_unscale(alike, scaler._scale, alike, found)
        finite = finite and not found
    return finite
