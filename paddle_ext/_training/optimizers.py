"""Wrappers that make Paddle's optimizers, clipping and loss scaling right for our tables. Each takes the original."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import paddle
from paddle import Tensor

from .._ops.embedding_bag import RowGradient, can_descend, descend
from .._paddle import autograd
from .._paddle.stock import set_rows, take_rows
from .._paddle.tensors import device_of, device_type, dtype_of, is_eager, replace_contents, wide_dtype
from .._parallel import exchange
from .._tables import gradients
from .._tables.state import running
from . import sharded_gradients

_Stock = Callable[..., Any]
_Pairs = list[tuple[Tensor, Any]]

# Those whose `_append_optimize_op` is wrapped by `step_table`.
TAKE_ROWS = ("SGD", "Adagrad", "Adam", "Momentum", "RMSProp", "Lamb")
_READ_NO_GRADIENT = (paddle.incubate.LookAhead, paddle.incubate.ModelAverage)


def _parameters(optimizer: Any) -> list[Tensor]:
    entries = getattr(optimizer, "_parameter_list", None) or ()
    return [value for entry in entries for value in (entry["params"] if isinstance(entry, dict) else [entry])]


def _with_rows(parameters: list[Tensor]) -> list[Tensor]:
    return [p for p in parameters if gradients.is_watched(p) and gradients.rows_of(gradients.read(p))]


def _cannot_take_rows(optimizer: Any, clip: Any, table: Tensor) -> str | None:
    """The name of what cannot, if anything."""
    known = [getattr(paddle.optimizer, name)._append_optimize_op for name in TAKE_ROWS]
    if type(optimizer)._append_optimize_op not in known:
        return type(optimizer).__name__
    if getattr(optimizer, "_use_multi_tensor", False):
        return "use_multi_tensor"
    decays = (
        optimizer.regularization,
        getattr(table, "regularizer", None),
        getattr(optimizer, "_regularization_method", ""),
    )
    if any(decays):
        return "weight decay"
    by_norm = (paddle.nn.ClipGradByNorm, paddle.nn.ClipGradByGlobalNorm)
    if clip is not None and getattr(table, "need_clip", True) and type(clip) not in by_norm:
        return type(clip).__name__
    return None


def apply_optimize(
    stock: _Stock, self: Any, loss: Any, startup_program: Any, params_grads: Any, *args: Any, **kwargs: Any
) -> Any:
    if not paddle.in_dynamic_mode() or isinstance(self, _READ_NO_GRADIENT):
        return stock(self, loss, startup_program, params_grads, *args, **kwargs)
    grouped = isinstance(params_grads, dict)
    pairs: _Pairs = list(params_grads["params"] if grouped else params_grads)
    clip = params_grads.get("grad_clip") if grouped else self._grad_clip
    refused: dict[str, list[Tensor]] = {}
    for place, (table, gradient) in enumerate(pairs):
        if gradient is not None and gradients.is_watched(table) and gradient.is_selected_rows():
            if user := _cannot_take_rows(self, clip, table):
                refused.setdefault(user, []).append(table)
            pairs[place] = table, gradients.make_dense(table) if user else gradients.read(table)
    for user, tables in refused.items():
        gradients.warn_of_dense(user, tables)
    if isinstance(clip, paddle.nn.ClipGradByGlobalNorm) and sharded_gradients.must_join(_parameters(self), True):
        pairs.append((sharded_gradients.marker(), None))
    if grouped:
        params_grads["params"] = pairs
    return stock(self, loss, startup_program, params_grads if grouped else pairs, *args, **kwargs)


def adam_step(stock: _Stock, self: Any) -> Any:
    """Adam refuses rows under weight decay before `apply_optimize` is reached."""
    if self.regularization is not None and paddle.in_dynamic_mode():
        tables = _with_rows(_parameters(self))
        gradients.warn_of_dense("weight decay", tables)
        for table in tables:
            gradients.make_dense(table)
    return stock(self)


def _on_touched_rows(optimizer: Any, table: Tensor, rows: Tensor, step: Callable[[], Any]) -> None:
    """Takes a dense step while the table and the optimizer's state for it hold only these rows."""
    weights = [table, *([optimizer._master_weights[table.name]] if table.name in optimizer._master_weights else [])]
    states = [by_name.get(weight.name) for by_name in optimizer._accumulators.values() for weight in weights]
    tensors = [value for value in (*weights, *states) if value is not None and value.shape == table.shape]
    wholes = [value.detach() for value in tensors]
    try:
        for value, whole in zip(tensors, wholes):
            replace_contents(value, take_rows(whole, rows))
        step()
        for value, whole in zip(tensors, wholes):
            set_rows(whole, rows, value)
    finally:
        for value, whole in zip(tensors, wholes):
            replace_contents(value, whole)


def step_table(stock: _Stock, self: Any, block: Any, entry: Any) -> Any:
    """Paddle's kernels for rows are few, and its Adam's is wrong: it advances the bias correction a step too early."""
    grouped = isinstance(entry, dict)
    table, gradient = entry["params"] if grouped else entry
    rows = gradients.rows_of(gradient)

    def step(given: Tensor) -> Any:
        return stock(self, block, {**entry, "params": (table, given)} if grouped else (table, given))

    # Paddle's kernel would move a table to the learning rate's device.
    on_current_device = rows and device_type(table) in ("cpu", "gpu") and device_of(table) == paddle.get_device()
    has_kernel = on_current_device and dtype_of(table) == wide_dtype(table)
    if rows is None:
        return step(gradient)
    if has_kernel and isinstance(self, paddle.optimizer.SGD):
        if not can_descend(table):
            return step(gradient)
        return descend(table, rows, self._create_param_lr((table, gradient)).item())
    lazy = entry.get("lazy_mode") if grouped else getattr(self, "_lazy_mode", False)
    if lazy or isinstance(self, (paddle.optimizer.SGD, paddle.optimizer.Adagrad)):
        return _on_touched_rows(self, table, rows.rows, lambda: step(rows.values))
    return step(gradients.add_to_dense(table, None, rows))  # These move every row in any case.


def clip_by_norm(stock: _Stock, self: Any, params_grads: _Pairs) -> _Pairs:
    """Each row appears once, so the rows' values have the gradient's norm."""
    touched = {id(table): rows for table, gradient in params_grads if (rows := gradients.rows_of(gradient))}
    pairs = [
        (table, touched[id(table)].values if id(table) in touched else gradient) for table, gradient in params_grads
    ]
    if isinstance(self, paddle.nn.ClipGradByGlobalNorm) and sharded_gradients.must_join([p for p, _ in pairs]):
        clipped = sharded_gradients.clip_by_global_norm(pairs, lambda local: stock(self, local))
    else:
        clipped = stock(self, pairs)

    def as_given(table: Tensor, values: Any) -> Any:
        rows = touched.get(id(table))
        return gradients.as_selected_rows(table, rows._replace(values=values)) if rows else values

    return [(table, as_given(table, values)) for table, values in clipped]


def clip_grad_norm(
    stock: _Stock, parameters: Any, max_norm: float, norm_type: float = 2.0, *args: Any, **kwargs: Any
) -> Any:
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)

    def clip(local: list[Tensor]) -> Any:
        return stock(local, max_norm, norm_type, *args, **kwargs)

    with _values_as_gradients(listed):
        if sharded_gradients.must_join(listed, True):
            return sharded_gradients.clip_grad_norm(listed, norm_type, clip)
        return clip(listed)


@contextlib.contextmanager
def _values_as_gradients(parameters: list[Tensor]) -> Iterator[None]:
    """For code that only measures and scales gradients."""
    touched = [(table, rows) for table in _with_rows(parameters) if (rows := gradients.rows_of(gradients.read(table)))]
    for table, rows in touched:
        autograd.set_gradient(table, rows.values)
    try:
        yield
    finally:
        for table, rows in touched:
            gradients.store(table, RowGradient(rows.rows, autograd.held_gradient(table)))


def scale_loss(stock: _Stock, self: Any, var: Tensor) -> Tensor:
    """Tells the fused optimizers of a pass that starts from this loss."""

    def tell(_: Tensor) -> None:
        if running.current is not None:
            running.current.scaler = self

    scaled = stock(self, var)
    if is_eager(scaled) and scaled is not var and not scaled.stop_gradient:
        scaled.register_hook(tell)
    return scaled


def unscale(stock: _Stock, self: Any, optimizer: Any) -> None:
    if not (self._enable and paddle.in_dynamic_mode()):
        return stock(self, optimizer)
    parameters = _parameters(optimizer)
    with _values_as_gradients(parameters):
        stock(self, optimizer)
    overflowed = autograd.take_overflow(self)
    if sharded_gradients.must_join(parameters, True):
        overflowed = not exchange.holds_on_every_rank(not (overflowed or self._found_inf))
    if overflowed:
        self._found_inf = paddle.ones_like(self._found_inf)
