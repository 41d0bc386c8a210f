"""Making sparse COO tensors, reading their parts, and fitting a subclass of them into Paddle."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor

from .._errors import ArgumentValueError
from .replacing import find, wrap
from .tensors import is_coo, is_eager
from .tracing import in_old_static_mode, is_traced_for_cinn

GraphValue: Any = getattr(paddle.pir, "Value", object)
eager_indices, eager_values, stock_to_dense = Tensor.indices, paddle._C_ops.sparse_values, paddle._C_ops.sparse_to_dense
# Unlike the public constructor, this checks nothing, copies nothing and takes zero points.
construct: Callable[[Tensor, Tensor, Sequence[int]], Tensor] = paddle._C_ops.sparse_sparse_coo_tensor
share_contents: Callable[[Tensor, Tensor], None] = Tensor._share_underline_tensor_to

# Whether our library has entered the kernels that Paddle lacks for sparse tensors of half types.
holds_half_precision = False


def construct_in_graph(values: Tensor, indices: Tensor, shape: Sequence[int]) -> Tensor:
    if in_old_static_mode():
        raise ArgumentValueError("sparse tensors cannot be made in the old static programs")
    if is_traced_for_cinn():
        raise ArgumentValueError("CINN cannot compile a graph that has sparse tensors: pass backend=None to to_static")
    return construct(values, indices, shape)


def _constructors_indices(x: Any) -> Any:
    """Those that a graph's sparse value descends from, if it was made in the graph."""
    while is_coo(x):
        op = x.get_defining_op()
        if op.name() == "pd_op.sparse_coo_tensor_sp":
            return op.operand_source(1)
        x = op.operand_source(0) if op.num_operands() else None
    return None


def indices_of(x: Tensor) -> Tensor:
    """Paddle declares a graph's indices int32 whatever they are, and the next op misreads them."""
    if is_eager(x):
        return eager_indices(x)
    indices, first = paddle._C_ops.sparse_indices(x), _constructors_indices(x)
    if first is not None:
        indices.set_type(paddle.pir.create_shaped_type(first.type(), [first.shape[0], -1]))
    return indices


def values_of(x: Tensor) -> Tensor:
    """On a plug-in device, Paddle keeps only the first of the gradients that reach a sparse tensor. There, all reads
    of its values until the next backward pass are one read, so that they are summed while they are dense."""
    if x.stop_gradient or not (is_eager(x) and x.place.is_custom_place() and paddle.is_grad_enabled()):
        return paddle._C_ops.sparse_values(x)
    values = getattr(x, "_read_values", None)
    if values is None or values.stop_gradient:
        x._read_values = values = eager_values(x)
        owner = weakref.ref(x)
        values.register_hook(lambda _: None if owner() is None else setattr(owner(), "_read_values", None))
    return values


@functools.cache
def introduce(kind: type) -> None:
    """Tells Paddle of a class of sparse tensors, which it would otherwise take for dense ones."""

    def is_state_dict(stock: Callable[[Any], bool], value: Any) -> bool:
        return stock(value) and not any(isinstance(item, kind) for item in value.values())

    if find("framework.io._is_state_dict")[0] is not None:  # `paddle.save` would store each as a dense array.
        wrap("framework.io._is_state_dict", is_state_dict)
    variables: Any = sys.modules.get("paddle.jit.sot.opcode_translator.executor.variables")
    if variables is not None:

        class SparseTensorVariable:
            """Default `to_static` then calls the tensor's own methods and operators, and puts none in a graph."""

            @staticmethod
            def from_value(value: Any, graph: Any, tracker: Any) -> Any:
                return variables.ObjectVariable(value, graph, tracker) if isinstance(value, kind) else None

        SparseTensorVariable.from_value.__qualname__ = "SparseTensorVariable.from_value"
        variables.VariableFactory.register_from_value(successor="TensorVariable")(SparseTensorVariable.from_value)
