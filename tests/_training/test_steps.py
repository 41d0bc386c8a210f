"""Who steps a table, and when. Tables start at 1, and the rate is 1."""

import copy
import pickle
import sys
from functools import partial

import numpy as np
import paddle
import pytest
from helpers import array, bits, close, ones_collection, ones_table, recording, scaler_on_any_device, tensor
from paddle import optimizer as optim
from paddle.nn.utils import clip_grad_norm_

from paddle_ext._ops import embedding_bag as op
from paddle_ext._ops import kernels

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.filterwarnings("ignore:paddle_ext")]


def loss_of(layer, row, factor=1.0):
    return factor * layer(tensor([row] * len(layer.weights)), tensor(np.arange(len(layer.weights) + 1))).sum()


def column(layer, table=0):
    return array(layer.weights[table])[:, 0].tolist()


@pytest.mark.parametrize("kind", ["adagrad", "lazy adam", "fused", "fused twice"])
def test_between_any_two_lines_a_step_has_changed_everything_or_nothing(kind):
    """A signal handler, another thread or an exception can come only between two of Python's instructions."""
    layer = ones_collection(2, rows=50, optimizer="adam" if "fused" in kind else None)
    make = optim.Adagrad if kind == "adagrad" else partial(optim.Adam, lazy_mode=True)
    optimizer, seen = make(1.0, parameters=layer.parameters()[: 2 if "fused" in kind else 1]), []

    def look(*_):
        states = [by_name[layer.weights[0].name] for by_name in optimizer._accumulators.values()]
        seen.append(tuple(map(bits, [*layer.state_dict().values(), *states])))
        return look

    for tracer in (None, look):
        for row in (30, 40)[: 1 + (kind == "fused twice")]:
            loss_of(layer, row).backward()
        before = sys.gettrace()
        sys.settrace(tracer and (lambda frame, *_: look if "paddle_ext" in frame.f_code.co_filename else None))
        try:
            optimizer.step()
        finally:
            sys.settrace(before)
    assert len(seen) > 50 and len(set(seen)) == 2


@pytest.mark.parametrize("make", [optim.SGD, optim.AdamW, partial(optim.Momentum, weight_decay=0.5)])
@pytest.mark.parametrize("grouped", [False, True])
def test_a_held_collection_accumulates_and_follows_its_own_rule(make, grouped):
    layer = ones_collection(2, optimizer="sgd", weight_decay=0.5)
    groups = [{"params": [table], "learning_rate": 7.0} for table in layer.weights]
    optimizer = make(0.001, parameters=groups if grouped else layer.parameters())
    loss_of(layer, 2).backward()
    optimizer.clear_grad()
    for row in (0, 0):
        loss_of(layer, row).backward()
    assert column(layer) == [1, 1, 1] and layer.weights[1].grad.rows() == [0]
    for _ in range(2):  # The first step uses the gradient up.
        optimizer.step()
        assert column(layer) == column(layer, 1) == [-1.5, 1, 1] and not optimizer._accumulators


def test_a_gradient_that_nothing_reads_is_never_made_and_survives_a_reused_buffer(backend):
    layer, ids = ones_collection(optimizer="adagrad"), tensor([1])
    optimizer = optim.AdamW(parameters=layer.parameters())
    with recording(op, "update_rows") as updates, recording(kernels, "call") as calls:
        layer(ids, tensor([0, 1])).sum().backward()
        ids.set_value(np.array([2]))
        optimizer.step()
    close(column(layer), [1, 0, 1])
    assert not updates and "embedding_bag_touched_rows" not in [arguments[0] for arguments, _ in calls]


@pytest.mark.parametrize(
    ("clip", "table", "other"),
    [
        (paddle.nn.ClipGradByGlobalNorm(1.0), 0.6, 0.8),
        (paddle.nn.ClipGradByNorm(1.0), 1, 1),
        (paddle.nn.ClipGradByValue(2.0), 2, 2),
        (None, 0.6, 0.8),
    ],
)
def test_a_held_collection_is_clipped_with_the_rest(clip, table, other):
    layer, dense = ones_collection(optimizer="sgd", weight_decay=0.5), paddle.create_parameter([1], "float32")
    parameters, start = [*layer.parameters(), dense], dense.item()
    optimizer = optim.SGD(1.0, parameters, grad_clip=clip)
    (loss_of(layer, 1, 30.0) + loss_of(layer, 2, 0.0) + 40 * dense).backward()
    if clip is None:
        close(clip_grad_norm_(parameters, 1.0), 50)
    optimizer.step()
    close([*column(layer), start - dense.item()], [1, 0.5 - table, 0.5, other])


def test_only_the_tables_that_an_optimizer_holds_wait_and_only_while_it_lives():
    layer = ones_collection(2, optimizer="sgd")
    optimizer = optim.SGD(1.0, layer.parameters()[1:])
    loss_of(layer, 0).backward()
    assert (column(layer), column(layer, 1)) == ([0, 1, 1], [1, 1, 1])
    optimizer.step()
    optimizer.clear_gradients()
    del optimizer
    loss_of(layer, 1).backward()
    assert column(layer) == column(layer, 1) == [0, 0, 1]


def test_a_copy_of_the_optimizer_holds_the_copy_of_the_tables():
    layer = ones_collection(optimizer="sgd")
    loss_of(layer, 0).backward()
    copied, optimizer = copy.deepcopy((layer, optim.SGD(1.0, layer.parameters())))
    loss_of(copied, 1).backward()
    assert column(copied) == [0, 1, 1]
    optimizer.step()
    assert (column(layer), column(copied)) == ([0, 1, 1], [0, 0, 1])


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize("overflows", [None, "dense", "table"])
@pytest.mark.parametrize("passes", [1, 2])
def test_under_a_scaler_a_fused_update_waits_for_its_step(held, overflows, passes):
    layer, dense = ones_collection(optimizer="sgd"), paddle.create_parameter([1], "float32")
    optimizer, scaler = optim.SGD(1.0, [dense, *layer.parameters() * held]), scaler_on_any_device(1024.0)
    start = dense.item()
    for factors in ({overflows: np.inf}, {}):
        before = column(layer)
        for _ in range(passes):
            out = layer(tensor([1]), tensor([0, 1]))
            cut = tensor(out.numpy(), grad=True)
            scaler.scale(cut.sum() * factors.get("table", 1) + dense * factors.get("dense", 1)).backward()
            out.backward(cut.grad)
        assert column(layer) == before
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad()
    moved = passes * (1 if overflows else 2)
    close([*column(layer), start - dense.item()], [1, 1 - moved, 1, moved])


def test_after_a_scalers_step_an_unscaled_pass_updates_at_once():
    layer, scaler = ones_collection(optimizer="sgd"), scaler_on_any_device(8.0)
    scaler.scale(loss_of(layer, 0)).backward()
    scaler.step(optim.SGD(1.0, [paddle.create_parameter([1], "float32")]))
    loss_of(layer, 1).backward()
    assert column(layer) == [0, 0, 1]


@pytest.mark.parametrize("make", [optim.Adam, optim.AdamW])
def test_steps_are_right_after_unpatch(make, stock):
    layers = ones_table(3), ones_table(3, sparse=False)
    for layer in layers:
        layer(tensor([[1]])).sum().backward()
        make(1.0, parameters=layer.parameters()).step()
    close(layers[0].weight, layers[1].weight)


@pytest.mark.parametrize("make", [optim.Momentum, optim.AdamW, optim.SGD, optim.Adagrad])
def test_a_step_between_a_lookup_and_its_weights_gradient_raises(make):
    layer = ones_table(3)
    layer(tensor([[1]])).sum().backward()
    out = layer(tensor([[1]]), None, tensor([[2.0]], grad=True))
    make(1.0, parameters=layer.parameters()).step()
    with pytest.raises((RuntimeError, OSError), match="in place"):
        out.sum().backward()


@pytest.mark.cpu_only("Paddle lacks half kernels there")
def test_master_weights_get_the_step():
    layers = [ones_table(3, sparse=sparse).to(dtype="bfloat16") for sparse in (True, False)]
    for layer in layers:
        optimizer = optim.SGD(2.0**-4, parameters=layer.parameters(), multi_precision=True)
        for _ in range(4):
            layer(tensor([[1]])).astype("float32").sum().backward()
            optimizer.step()
            optimizer.clear_grad(False)
    assert array(layers[0].weight)[:, 0].tolist() == array(layers[1].weight)[:, 0].tolist() == [1, 0.75, 1]


def test_a_moving_average_of_checkpoints_loads():
    model = paddle.nn.Sequential(ones_collection(optimizer="adam"))
    old = copy.deepcopy(model.state_dict())
    for _ in range(4):
        loss_of(model[0], 0).backward()
    assert model.set_state_dict({key: 0.5 * old[key] + 0.5 * new for key, new in model.state_dict().items()}) == (
        [],
        [],
    )
    assert model.state_dict()["0.steps.0"].tolist() == [2]
    close(column(model[0]), [-1, 1, 1], 1e-4)


def test_other_parameters_and_the_clipping_function_are_as_without_us():
    layer = ones_table(3)
    layer(tensor([[1]])).sum().backward()
    other = paddle.create_parameter([1], "float32")
    assert type(other) is not type(layer.weight) and type(other).clear_gradient is paddle.Tensor.clear_gradient
    assert pickle.loads(pickle.dumps(clip_grad_norm_)) is paddle.nn.utils.clip_grad_norm_
    clip_grad_norm_(layer.parameters(), 1.0)
    assert layer.weight.grad.rows() == [1]
    close(layer.weight.grad.numpy(), [[0.5**0.5] * 2])
