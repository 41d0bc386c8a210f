"""Stock ops, wrapped so that they work eagerly and in a graph, and scale: `paddle.unique` is quadratic on the CPU.

Many stock ops fail on empty tensors. Callers therefore append a sentinel item, and slice it off at the end.
Graphs get only ops that paddle2onnx converts, which rules out searchsorted, index_add, expm1 and the segment ops.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import paddle
from paddle import Tensor
from paddle.nn.functional.loss import kl_div
from paddle.sparse.binary import add, multiply, subtract
from paddle.sparse.nn.functional.activation import relu

from .serving import may_meet_onednn, rearranged, stock_only
from .tensors import as_dtype, copy_of, dtype_of, is_eager, moved_to, wide_dtype
from .version import PADDLE_VERSION

# Paddle's own, whatever `patch` has put in their public places.
sparse_relu, stock_kl_div = relu, kl_div
SPARSE_ARITHMETIC = {"add": add, "subtract": subtract, "multiply": multiply}
KL_DIV_HAS_LOG_TARGET = PADDLE_VERSION >= (3, 0)


def kldiv_loss(input: Tensor, label: Tensor, reduction: str) -> Tensor:
    """The kernel behind Paddle's `kl_div`, for probabilities. It can reduce by itself, which saves two passes."""
    log_target = (False,) if KL_DIV_HAS_LOG_TARGET else ()
    return paddle._C_ops.kldiv_loss(input, label, reduction, *log_target)


def widen(x: Tensor) -> Tensor:
    return as_dtype(x, wide_dtype(x))


def detach(x: Tensor) -> Tensor:
    """A graph's `detach` has no kernel for complex numbers or bfloat16."""
    if is_eager(x) or dtype_of(x) not in ("complex64", "complex128", "bfloat16"):
        return x.detach()
    copy = paddle.assign(x)
    copy.stop_gradient = True
    return copy


def size(x: Tensor, axis: int = 0) -> Any:
    """An int, or a scalar tensor where a graph does not know the size yet."""
    return x.shape[axis] if x.shape[axis] >= 0 else paddle.shape(x)[axis].astype("int64")


def scalar(value: Any, dtype: Any = "int64") -> Tensor:
    """A size or a number as a tensor of shape []."""
    return paddle.full([], value, dtype) if isinstance(value, (int, float)) else value.astype(dtype)


def positions(count: Any) -> Tensor:
    return paddle.arange(0, count, dtype="int64")


def concat(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else rearranged(lambda *each: paddle.concat(list(each), axis), *parts)


def span(x: Tensor, start: Any, stop: Any, axis: int = 0) -> Tensor:
    """x[start:stop] along an axis."""
    return rearranged(lambda each: each[(slice(None),) * axis + (slice(start, stop),)], x)


def reshape(x: Tensor, shape: Sequence[Any]) -> Tensor:
    return rearranged(lambda each: each.reshape(list(shape)), x)


def append(x: Tensor, value: Any, axis: int = 0) -> Tensor:
    shape = [1 if each == axis else size(x, each) for each in range(x.ndim)]
    if all(isinstance(each, (int, float)) for each in (value, *shape)):
        return concat([x, paddle.full(shape, value, x.dtype)], axis)
    return concat([x, rearranged(lambda item: item.expand(shape), scalar(value, x.dtype))], axis)


def between(x: Tensor, begin: Any, end: Any) -> Tensor:
    """x[begin:end] for bounds from `items_of`. In a graph it is one op, where indexing is several."""
    return x[begin:end] if is_eager(x) else paddle._C_ops.slice(x, [0], begin, end, [-1], [])


def together(by_row: Callable[[Tensor], list[Tensor]], parts: list[Tensor]) -> list[list[Tensor]]:
    """Each output of `by_row`, for each part. It is called once, since every op has a fixed cost."""
    if len(parts) == 1:
        return [[out] for out in by_row(parts[0])]
    outs = by_row(paddle._C_ops.concat(parts, 0))  # The public function refuses bytes in a graph.
    bounds = items_of(paddle.stack([scalar(0), *(scalar(size(part)) for part in parts)]).cumsum(0))
    return [[between(out, begin, end) for begin, end in zip(bounds, bounds[1:])] for out in outs]


def items_of(vector: Tensor) -> list[Any]:
    """Numbers, or in a graph tensors of shape [1]."""
    return list(vector.tolist() if is_eager(vector) else paddle.split(vector, vector.shape[0]))


def rows_between(x: Tensor, start: int | None, stop: int | None) -> Tensor:
    """Drops a sentinel, and may leave nothing. ONNX Runtime fails on a gather whose index is directly a range."""
    return paddle.gather(x, positions(size(x))[start:stop]) if may_meet_onednn(x) else x[start:stop]


def without_last(x: Tensor) -> Tensor:
    return rows_between(x, None, -1)


def checked(x: Tensor, is_valid: Tensor) -> Tensor:
    """For a graph: x, or else the run fails. No assertion converts to ONNX, but every runtime checks a gather."""
    return x + paddle.gather(paddle.zeros([1], x.dtype), (~is_valid).astype("int64").reshape([1]))


def expm1(x: Tensor) -> Tensor:
    if is_eager(x):
        return x.expm1()
    near = x.abs() < 1
    half = (keep(near, x) * 0.5).tanh()
    return paddle.where(near, 2 * half / (1 - half), x.exp() - 1)


def keep(condition: Tensor, x: Tensor, otherwise: float = 0) -> Tensor:
    """Unlike a product with a mask, this drops NaN, in the gradient too."""
    return paddle.where(condition, x, paddle.full_like(x, otherwise))


def nonzero(x: Tensor) -> Tensor:
    """On the CPU, Paddle's == and != take floats within 1e-8 of each other for equal."""
    return ~(x.abs() <= 0)


def placed(places: Tensor, values: Tensor, count: Any) -> Tensor:
    """out[places[i]] = values[i], into `count` rows of zeros."""
    zeros = paddle.zeros([count, *values.shape[1:]], values.dtype)
    zeros.stop_gradient = values.stop_gradient  # Paddle 2.6's backward needs a target with a gradient.
    return paddle.scatter(zeros, places, values)


class Ranking(NamedTuple):
    """Integer keys in ascending order."""

    order: Tensor  # Where each one was.
    ranks: Tensor  # Its place among the distinct keys.
    distinct: Tensor

    @classmethod
    def of(cls, keys: Tensor) -> Ranking:
        order = paddle.argsort(keys)
        ordered = paddle.gather(keys, order)
        previous = paddle.gather(ordered, (positions(size(keys)) - 1).clip(min=0))
        ranks = (ordered != previous).astype("int64").cumsum(0)
        return cls(order, ranks, placed(ranks, ordered, ranks[-1] + 1))

    def as_given(self, values: Tensor) -> Tensor:
        """Values that follow the sorted keys, in the keys' first order."""
        return placed(self.order, values, size(values))


def distinct(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct keys in ascending order, and each key's place among them."""
    ranking = Ranking.of(keys)
    return ranking.distinct, ranking.as_given(ranking.ranks)


def stable_order(ranks: Tensor) -> Tensor:
    """The argsort of small integers that keeps ties in order."""
    return paddle.argsort(ranks * size(ranks) + positions(size(ranks)))


def sum_by(places: Tensor, values: Tensor, count: Any, onto: Tensor | None = None) -> Tensor:
    """out[places[i]] += values[i], into `count` rows that start as `onto`, or as zeros."""
    if onto is None:
        onto = paddle.zeros([count, *values.shape[1:]], values.dtype)
        onto.stop_gradient = values.stop_gradient  # Paddle 2.6's backward needs a target with a gradient.
    if is_eager(values) or not stock_only.get():
        return paddle.scatter_nd_add(onto, places.unsqueeze(1), values)
    # ONNX Runtime's threads lose sums in that op, where a place repeats. This one is slower, and right.
    spread = places if values.ndim == 1 else places.unsqueeze(1).expand([-1, values.shape[1]])
    return paddle._C_ops.put_along_axis(onto, spread, values, 0, "add", True)


def max_by(places: Tensor, values: Tensor, count: Any) -> Tensor:
    """The largest of each place's rows, if none is NaN, or 0 if it has none. `places` ascends."""
    if is_eager(values):
        found = paddle.geometric.segment_max(values, places)
        return found if len(found) == count else placed(positions(len(found)), found, count)
    start = placed(places, values, count)
    spread = places.unsqueeze(1).expand([-1, values.shape[1]])
    return paddle.put_along_axis(start, spread, values, 0, "amax", broadcast=False)


def count_of(values: Tensor, count: Any) -> Tensor:
    """How often each of 0 … count − 1 occurs."""
    return sum_by(values, paddle.ones_like(values), count)


def count_up_to(values: Tensor, count: Any) -> Tensor:
    """For each i of 0 … count − 1, how many of the values are at most i. None may exceed `count`."""
    return count_of(values, count + 1).cumsum(0)[:-1]


def search(ordered: Tensor, keys: Tensor) -> Tensor:
    """For each key, how many of `ordered` are less."""
    values, places = distinct(paddle.concat([ordered, keys]))
    return paddle.gather(count_up_to(places[: size(ordered)] + 1, size(values)), places[size(ordered) :])


def take_rows(table: Tensor, rows: Tensor) -> Tensor:
    """On the CPU, embedding is the faster, but has no kernel for bytes."""
    if is_eager(table):
        rows = moved_to(rows, table.place)
    if dtype_of(table) == "uint8":
        return paddle.gather(table, rows)
    return paddle._C_ops.embedding(rows, table, -1, False)  # The public function refuses a height that is unknown.


def row_writer(table: Tensor, rows: Tensor, values: Tensor) -> Callable[[], Any]:
    """A call of Paddle's C++ that sets rows of an eager table. The CPU's scatter has no kernels for half types."""
    # Otherwise Paddle would move the table to them.
    rows, values = moved_to(rows, table.place), moved_to(as_dtype(values, dtype_of(table)).detach(), table.place)
    if dtype_of(table) == wide_dtype(table):
        return functools.partial(paddle._C_ops.scatter_, table.detach(), rows, values, True)
    return functools.partial(paddle._C_ops.index_put_, table.detach(), [rows], values, False)


def contents_writer(target: Tensor, source: Tensor) -> Callable[[], Any]:
    """A call of Paddle's C++ that makes `target` hold what `source` does."""
    return functools.partial(source._share_underline_tensor_to, target)


def write_together(writers: Iterable[Callable[[], Any]]) -> None:
    """Prepares them all, and then runs them with no Python in between, where a signal handler could run or raise."""
    list(map(operator.methodcaller("__call__"), list(writers)))


@paddle.no_grad()
def set_rows(table: Tensor, rows: Tensor, values: Tensor) -> None:
    """In place."""
    if not is_eager(table):
        frozen = table.stop_gradient
        paddle.assign(paddle.scatter(table, rows, as_dtype(values, dtype_of(table))), table)
        table.stop_gradient = frozen
    elif rows.shape[0]:
        row_writer(table, rows, values)()


class GatheredRows:
    """Copies of some rows of a table and of its optimizer's state, so that a step that fails changes none of them."""

    def __init__(self, rows: Tensor) -> None:
        self._rows = rows
        self._copies: list[tuple[Tensor, Tensor, bool]] = []

    def of(self, whole: Tensor, by_row: bool = True) -> Tensor:
        """A state that is not `by_row`, such as a count of steps, is copied whole."""
        if not by_row:
            part = copy_of(whole)
        else:
            part = take_rows(whole, self._rows) if whole.ndim == 2 else whole.gather(moved_to(self._rows, whole.place))
        self._copies.append((whole, part, by_row))
        return part

    def writers(self, with_rows: bool = True) -> list[Callable[[], Any]]:
        return [
            row_writer(whole, self._rows, part) if by_row else contents_writer(whole, part)
            for whole, part, by_row in self._copies
            if with_rows or not by_row
        ]
