"""What row-sparse training needs of the private parts of Paddle's optimizers and scalers."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from .stock import GatheredRows, write_together
from .tensors import plain_parameter, replace_contents


def parameters_of(optimizer: Any) -> list[Tensor]:
    entries = getattr(optimizer, "_param_groups", None) or getattr(optimizer, "_parameter_list", None) or ()
    return [value for entry in entries for value in (entry["params"] if isinstance(entry, dict) else [entry])]


def break_cycle(optimizer: Any) -> None:
    """An optimizer holds one of its own bound methods, under another name."""
    if vars(optimizer).get("clear_gradients") == optimizer.clear_grad:
        optimizer.clear_gradients = functools.partial(type(optimizer).clear_grad, weakref.proxy(optimizer))


def step_gathered_rows(optimizer: Any, group: dict[str, Any], table: Tensor, rows: Tensor, values: Tensor) -> None:
    """Takes the optimizer's dense step on copies of some rows and of their state, and then writes them all back."""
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
    write_together(gathered.writers())


def unscale_in_place(scaler: Any, gradients: Sequence[Tensor]) -> bool:
    """Returns whether they are all finite."""
    finite = True
    for dtype in dict.fromkeys(gradient.dtype for gradient in gradients):
        alike, found = [gradient for gradient in gradients if gradient.dtype == dtype], paddle.zeros([1], "bool")
        paddle._legacy_C_ops.check_finite_and_unscale(alike, scaler._scale, alike, found)
        finite = finite and not found
    return finite
