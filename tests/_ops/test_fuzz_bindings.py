"""An exported model calls the registered ops, gradients too, with none of Python's checks before them.

Each call is replayed with one input or attribute damaged. It must be refused, or else read and write only what it was
given: it then gives the same answer whatever lies round its inputs, and leaves that alone.
"""

import functools
import re

import numpy as np
import paddle
import pytest
from fuzzing import EXTREMES, damage, fuzz
from helpers import ROOT, leaf, recording, tensor
from hypothesis import given
from hypothesis import strategies as st
from native import standalone
from samples import SAMPLES

from paddle_ext import nn
from paddle_ext._build import extension
from paddle_ext._ops import kernels, kl_div
from paddle_ext._paddle.custom_ops import register_ops, run_custom_op

MARGIN = 64
PREFIX = "paddle_ext_"
# These take or fill Paddle's sparse types, in eager mode only, and hand no pointer to a kernel.
WITHOUT_KERNELS = {"sparse_pack", "sparse_pack_grad"}
WITHOUT_KERNELS |= {"sparse_conv_complete_map"}  # On the CPU it returns its inputs.


@pytest.fixture(scope="module", autouse=True)
def _callable_gradients(tmp_path_factory):
    described, target = extension.extension(None), tmp_path_factory.mktemp("library") / "gradient_ops.so"
    described.sources = [str(ROOT / "tests" / "native" / "gradient_ops.cc")]
    extension.link_library(described, target, standalone.OBJECTS)
    register_ops(str(target))


def exercise_every_op():
    for sample in SAMPLES:
        arrays = sample.draw(np.random.default_rng(0), False)
        out = sample.call(**{n: leaf(a, grad=n in sample.differentiable) for n, a in arrays.items()})
        (out.values() if out.is_sparse() else out).sum().backward()
    frames = tensor(np.ones((2, 3, 2), "float32"), grad=True)
    nn.RowConv(2, 2).step(frames, frames[:, :1])
    once = nn.EmbeddingBagCollection([(3, 2), (4, 5)], "max", optimizer="adam")
    once(tensor([2, 0, 3]), [0, 1, 3]).sum().backward()
    kernels.call("row_conv", frames, frames[0].clone(), None, act="relu", streaming=True, needs_grad=3)
    kernels.call("sparse_ascending", tensor([[0, 1], [2, 0]]), shape=[2, 3])
    kernels.call("batch_norm_moments", frames[0])
    table = frames[0].detach().clone()
    kernels.call("embedding_bag_descend", table, tensor([0, 2]), table[:2].clone(), learning_rate=kernels.real(0.5))
    twice = nn.EmbeddingBagCollection([(3, 2), (4, 5)], optimizer="adam")
    (twice(tensor([2, 0, 3]), [0, 1, 3]) + twice(tensor([1, 0]), [0, 1, 2])).sum().backward()
    hard = {"hard_labels": tensor([[0, 1, 1], [1, 0, 0]]), "hard_weight": 0.5, "bias": frames[0, 0], "softcap": 2.0}
    nn.functional.linear_distillation_loss(frames, frames[0, :2], frames, table[:2], 0.5, **hard)
    kl_div.plus_product(table[:2].clone(), table, table)
    nn.EmbeddingBag(3, 2, max_norm=1.0, sparse=True)(tensor([[2, 0]]))


def as_arrays(value):
    if isinstance(value, list):
        return [item.numpy() for item in value]
    return None if value is None else value.numpy()


@functools.cache
def valid_calls():
    """By op: lists of inputs, as arrays, each with its attributes."""
    with recording(kernels, "call") as recorded:
        exercise_every_op()
    calls, schemas = {}, kernels.library.schemas
    for (op, *inputs), attributes in recorded:
        if op in WITHOUT_KERNELS:
            continue
        values = [attributes[name] for name in kernels.library.attribute_names[op]]
        calls.setdefault(op, []).append((list(map(as_arrays, inputs)), values))
        if gradient := schemas.get(f"{PREFIX}{op}_grad"):
            schema, outputs = schemas[PREFIX + op], kernels.call(op, *inputs, **attributes)
            known = dict(zip(schema["inputs"] + schema["outputs"], [*inputs, *outputs]))
            known |= {f"{name}@GRAD": out for name, out in zip(schema["outputs"], outputs)}
            calls.setdefault(f"{op}_grad", []).append(([as_arrays(known[name]) for name in gradient["inputs"]], values))
    return calls


def replay(op, arrays, attributes, filler):
    """The outputs, or None after a refusal. Each input is a view of a larger tensor full of `filler`."""
    surroundings = []

    def surrounded(array):
        if array is None or isinstance(array, list):
            return array and list(map(surrounded, array))
        if array.size == 0:
            return tensor(array)
        whole = tensor(np.pad(array.ravel(), MARGIN, constant_values=filler))
        surroundings.append(whole)
        return whole[MARGIN:-MARGIN].reshape(array.shape)

    try:
        outputs = [out.numpy() for out in run_op(op, list(map(surrounded, arrays)), attributes)]
    except (ValueError, TypeError, IndexError, MemoryError) as error:
        assert re.search(r"\(at custom_ops/bridge/op\.cc", str(error))
        outputs = None
    for whole in map(paddle.Tensor.numpy, surroundings):
        assert (np.concatenate([whole[:MARGIN], whole[-MARGIN:]]) == np.array(filler).astype(whole.dtype)).all()
    return outputs


def run_op(op, inputs, attributes):
    return run_custom_op(PREFIX + re.sub("_grad$", "_backward", op), *inputs, *attributes)


def damage_attribute(data, value):
    if isinstance(value, list):
        return np.ravel(damage(data, np.array(value, np.int64))).astype(np.int64).tolist()
    if isinstance(value, bool):
        return not value
    if isinstance(value, str):
        return data.draw(st.sampled_from(["", "none", "sum", "max", "sorted", "transposed", "submanifold", "sgd"]))
    return data.draw(st.sampled_from([number for number in EXTREMES if abs(number) < 2**31]))


OPS = [name.removeprefix(PREFIX) for name in sorted(kernels.library.schemas) if not name.endswith("_grad_grad")]


@pytest.mark.xdist_group("bindings")
@pytest.mark.parametrize("op", [op for op in OPS if op not in WITHOUT_KERNELS])
@pytest.mark.slow
def test_an_op_stays_within_its_inputs(op):
    calls, outcomes = valid_calls()[op], set()
    assert all(replay(op, *call, filler=1) is not None for call in calls)

    @fuzz(4)
    @given(data=st.data())
    def check(data):
        arrays, attributes = map(list, data.draw(st.sampled_from(calls)))
        if attributes and data.draw(st.integers(0, 3)) == 0:
            place = data.draw(st.integers(0, len(attributes) - 1))
            attributes[place] = damage_attribute(data, attributes[place])
        else:
            place = data.draw(st.sampled_from([place for place, array in enumerate(arrays) if array is not None]))
            array = arrays[place]
            arrays[place] = [*array[:-1], damage(data, array[-1])] if isinstance(array, list) else damage(data, array)
        first, second = (replay(op, arrays, attributes, filler) for filler in (0, 101))
        np.testing.assert_equal(first, second)
        outcomes.add(first is None)

    check()
    assert outcomes == {True, False}
