"""Calls the registered ops. Arguments arrive checked; `_composed` has a twin of every public function here."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor
from paddle.base import core

from .. import _composed
from .._checks import is_eager, wide_dtype
from .._composed.embedding_bag import blank_selected_rows
from .._records import Bags, FusedStep, Geometry, Groups, RowGradient
from .identity import PADDLE_VERSION

_run = paddle._C_ops._run_custom_op if PADDLE_VERSION >= (3, 0) else core.eager._run_custom_op
_NO_PADDING = -(2**63)


def _needs_grad(*inputs: Tensor | None) -> int:
    if paddle.in_dynamic_mode() and not paddle.is_grad_enabled():
        return 0
    return sum(1 << place for place, value in enumerate(inputs) if value is not None and not value.stop_gradient)


def _real(value: float) -> int:
    """Captured graphs have no double attribute, so a real number travels as its bits."""
    return int(struct.unpack("q", struct.pack("d", value))[0])


def _optional(value: Tensor | None, like: Tensor) -> Tensor | None:
    """A captured graph cannot differentiate an op that lacks a differentiable input, so it gets an empty one."""
    return paddle.empty([0], wide_dtype(like)) if value is None and not is_eager(like) else value


def _constants(values: Sequence[Tensor]) -> Sequence[Tensor]:
    """Paddle marks every output as differentiable, integers too."""
    for value in values:
        value.stop_gradient = True
    return values


def row_conv(x: Tensor, weight: Tensor, lengths: Tensor | None, act: str | None, streaming: bool) -> Tensor:
    return _run("paddle_ext_row_conv", x, weight, lengths, act or "none", streaming, _needs_grad(x, weight))[0]


def recent_frames(state: Tensor | None, chunk: Tensor, most: int | None) -> Tensor:
    """A copy of the last `most` frames, or of all, of the state followed by the chunk."""
    return _run("paddle_ext_row_conv_recent_frames", _optional(state, chunk), chunk, 2**62 if most is None else most)[0]


def kl_div(input: Tensor, label: Tensor, reduction: str, log_target: bool) -> Tensor:
    return _run("paddle_ext_kl_div", input, label, reduction, log_target, _needs_grad(input, label))[0]


def kl_div_with_logits(input: Tensor, label: Tensor, mask: Tensor | None, reduction: str, temperature: float) -> Tensor:
    needs_grad = _needs_grad(input, label)
    loss, *saved = _run("paddle_ext_kl_div_with_logits", input, label, mask, reduction, _real(temperature), needs_grad)
    _constants(saved)
    return loss


def _run_on_bags(op: str, table: Any, bags: Bags, inputs: Sequence[Any], needs_grad: int, *attributes: Any) -> Any:
    padding = _NO_PADDING if bags.padding_idx is None else bags.padding_idx
    shared = (bags.mode, padding, bags.include_last_offset, bags.scale_grad_by_freq, needs_grad)
    weights = _optional(bags.weights, bags.ids if isinstance(table, list) else table)
    return _run(op, table, weights, bags.ids, bags.offsets, *inputs, *shared, *attributes)


def embedding_bag(table: Tensor, bags: Bags) -> Tensor:
    norm = (_real(bags.max_norm), _real(bags.norm_type))
    out, *saved = _run_on_bags("paddle_ext_embedding_bag", table, bags, (), _needs_grad(table, bags.weights), *norm)
    _constants(saved)
    return out


def quantized_embedding_bag(table: Tensor, bags: Bags, bits: int, dim: int) -> Tensor:
    needs_grad = _needs_grad(None, bags.weights)
    return _run_on_bags("paddle_ext_quantized_embedding_bag", table, bags, (), needs_grad, bits, dim)[0]


def look_up_tables(tables: list[Tensor], bags: Bags, for_training: bool) -> tuple[Tensor, Any]:
    """Eager and outside autograd. Also returns what `row_gradients` and `update_tables` need."""
    norm = (_real(bags.max_norm), _real(bags.norm_type))
    out, winners = _run_on_bags("paddle_ext_embedding_bag_tables", tables, bags, (), int(for_training), *norm)
    return out, winners


def row_gradients(
    tables: list[Tensor], bags: Bags, saved: Any, out_grad: Tensor, scale: float, for_tables: bool, for_weights: bool
) -> tuple[list[RowGradient | None], Tensor | None]:
    """Each table's gradient times `scale`, or None if no row was touched, and the per-sample weights' gradient."""
    weights_grad, rows, values, counts = _run_on_bags(
        "paddle_ext_embedding_bag_rows", tables, bags, (saved, out_grad), for_tables + 2 * for_weights, _real(scale)
    )
    gradients: list[RowGradient | None] = []
    row = value = 0
    for table, count in zip(tables, counts.tolist()):
        dim = table.shape[1]
        if count and dim:
            gradients.append(
                RowGradient(rows[row : row + count], values[value : value + count * dim].reshape([count, dim]))
            )
        else:
            gradients.append(None)
        row, value = row + count, value + count * dim
    return gradients, weights_grad if for_weights else None


def update_tables(
    tables: list[Tensor], bags: Bags, saved: Any, out_grad: Tensor, scale: float, step: FusedStep, for_weights: bool
) -> Tensor | None:
    """Updates the tables that are not frozen, and returns the per-sample weights' gradient."""
    frozen = [place for place, table in enumerate(tables) if table.stop_gradient]
    inputs = (saved, out_grad, step.accumulators or tables)  # A list of tensors cannot be empty.
    attributes = (_real(scale), step.optimizer, _real(step.learning_rate), frozen)
    (weights_grad,) = _run_on_bags(
        "paddle_ext_embedding_bag_update", tables, bags, inputs, 2 * for_weights, *attributes
    )
    return weights_grad if for_weights else None


def selected_rows(gradient: RowGradient, height: int) -> Tensor:
    target = blank_selected_rows(gradient.values)
    _run("paddle_ext_embedding_bag_selected_rows", target, gradient.rows, gradient.values, height)
    return target


def batch_norm_moments(x: Tensor) -> Tensor:
    """[2, channels] in float64: the means and biased variances, or zeros if there are no rows."""
    return _run("paddle_ext_batch_norm_moments", x.detach())[0]


def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    epsilon: float,
    momentum: float = 1.0,
    batch_statistics: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and the next running mean and variance."""
    inputs = (x, _optional(weight, x), _optional(bias, x), mean, variance)
    attributes = (_real(epsilon), _real(momentum), batch_statistics, _needs_grad(x, weight, bias))
    out, *statistics = _run("paddle_ext_batch_norm", *inputs, *attributes)
    _, next_mean, next_variance = _constants(statistics)
    return out, next_mean, next_variance


def group_sites(indices: Tensor, grid: Sequence[int], order: str = "first", drop_outside: bool = False) -> Groups:
    """`order` is "first" (by first occurrence), "sorted", or "union": sorted unless the two halves are identical."""
    return Groups(*_constants(_run("paddle_ext_sparse_group", indices, list(grid), order, drop_outside)))


def cells(points: Tensor, sample: int, voxel_size: Sequence[float], point_range: Sequence[float]) -> Tensor:
    """[4, points]: the sample, then z, y, x. A point that is out of range has a negative coordinate."""
    attributes = (sample, list(map(_real, voxel_size)), list(map(_real, point_range)))
    return _constants(_run("paddle_ext_sparse_cells", points.detach(), *attributes))[0]


def link_to_values(sparse: Tensor, values: Tensor, align: Callable[[Tensor], Tensor]) -> Tensor:
    """`sparse`, such that the values of `align(its gradient)` become the gradient of `values`."""
    if PADDLE_VERSION < (3, 3):  # Paddle 2.6 corrupts memory when a custom op meets a sparse tensor.
        return _composed.link_to_values(sparse, values, align)
    out = _run("paddle_ext_sparse_pack", values)[0]
    sparse._share_underline_tensor_to(out)
    out.register_hook(align)
    return out


def relu(x: Tensor) -> Tensor:
    return _run("paddle_ext_sparse_relu", x)[0]


def join(x: Tensor, y: Tensor, groups: Groups | None, concat: bool) -> Tensor:
    """Adds or concatenates rows. `groups` counts through x's rows and then y's; None pairs them in order."""
    rows = (groups.members, groups.offsets) if groups else (None, None)
    return _run("paddle_ext_sparse_join", x, y, *rows, concat, _needs_grad(x, y))[0]


def reach(indices: Tensor, geometry: Geometry, transposed: bool) -> Tensor:
    """The sorted sites of the other grid that these sites reach."""
    return _constants(_run("paddle_ext_sparse_conv_reach", indices, *map(list, geometry), transposed))[0]


def neighbour_map(fine: Tensor, coarse: Tensor, geometry: Geometry) -> Any:
    return (fine, *_constants(_run("paddle_ext_sparse_conv_map", fine, coarse, *map(list, geometry))))


def windows(neighbours: Any, geometry: Geometry) -> Sequence[Tensor]:
    """Rows and offsets, with the last offset, of the fine sites in each sorted coarse site's window."""
    return _constants(_run("paddle_ext_sparse_conv_windows", *neighbours, math.prod(geometry.kernel)))


def sparse_conv(x: Tensor, weight: Tensor, bias: Tensor | None, neighbours: Any, kind: str, groups: int) -> Tensor:
    needs_grad = _needs_grad(x, weight, bias)
    return _run("paddle_ext_sparse_conv", x, weight, _optional(bias, x), *neighbours, kind, groups, needs_grad)[0]
