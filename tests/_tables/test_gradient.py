"""A table's gradient, as code that we do not know meets it. Tables start at 1, and the rate is 1."""

import copy
import gc
import io
import pickle
import threading
import weakref

import numpy as np
import paddle
import pytest
from helpers import array, close, ones_collection, ones_table, tensor
from paddle import optimizer as optim
from paddle.distributed.fleet.utils import recompute
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer

from paddle_ext.nn.functional import embedding_bag

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.filterwarnings("ignore:paddle_ext")]


def with_gradient(**options):
    """The gradient of rows 1 and 3 is 2 and 1."""
    layer = ones_table(6, **options)
    layer(tensor([[1, 1, 3]])).sum().backward()
    return layer


def stepped(layer):
    optim.SGD(1.0, layer.parameters()).step()
    return array(layer.parameters()[0])[:, 0].tolist()


@pytest.mark.parametrize("kind", ["table", "collection", "fused"])
def test_a_hook_on_the_output_counts(kind):
    layer = ones_table(3) if kind == "table" else ones_collection(optimizer="sgd" if kind == "fused" else None)
    out = layer(tensor([0]), tensor([0] if kind == "table" else [0, 1]))
    out.register_hook(lambda gradient: gradient.clip(-0.01, 0.01))
    (100 * out).sum().backward()
    close(stepped(layer), [0.99, 1, 1])


@pytest.mark.cpu_only("on a plug-in device, a stock op in place writes to a copy, for a dense gradient too")
@pytest.mark.parametrize(
    "write",
    [
        lambda g: g.detach().clip_(-1, 1),
        lambda g: g[:2].zero_(),
        lambda g: g.flatten().scale_(0),
        lambda g: g.scale_(0.5),
        lambda g: g[4].set_value(np.full(2, 5, "float32")),
        lambda g: paddle.assign(paddle.full([2], 5.0), g.T.T[0]),
        lambda g: g.data[2].fill_(7),
        lambda g: g.__setitem__(0, 3),
        lambda g: paddle.tanh_(g),
        lambda g: paddle.flatten(g).zero_(),
    ],
)
def test_a_write_to_the_gradient_or_a_view_of_it_counts(write):
    layers = with_gradient(), with_gradient(sparse=False)
    for layer in layers:
        with paddle.no_grad():
            write(layer.weight.grad)
        layer(tensor([[0]])).sum().backward()
    assert stepped(layers[0]) == stepped(layers[1]) != [0, -1, 1, 0, 1, 1]


@pytest.mark.cpu_only("views are copies on a plug-in device")
def test_a_write_to_a_view_of_an_earlier_gradient_raises():
    layer = with_gradient()
    view = layer.weight.grad[:2]
    layer(tensor([[0]])).sum().backward()
    view.zero_()
    with pytest.raises(RuntimeError, match="a view of its gradient"):
        stepped(layer)


def test_reading_the_gradient_leaves_it_row_sparse():
    layer = with_gradient()
    gradient = layer.weight.grad
    assert gradient[1].tolist() == [2, 2] and gradient.abs().shape == [6, 2] and "2." in repr(gradient)
    for each in (layer.weight.grad, gradient.detach(), gradient.clone()):
        assert each.rows() == [1, 3] and each.shape == [2, 2] and each.numpy().tolist() == [[2, 2], [1, 1]]
    gradient.clone().zero_()
    layer.clear_gradients()
    assert gradient.sum().item() == 6 and layer.weight.grad is None


@pytest.mark.parametrize(
    "name", ["mean", "sign", "to_tensor", "abs", "sum", "isnan", "std", "norm", "flatten", "square", "max", "clone"]
)
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_paddles_functions_see_the_values(name):
    gradient, values = with_gradient().weight.grad, tensor([[2.0, 2.0], [1.0, 1.0]])
    close(getattr(paddle, name)(gradient), getattr(paddle, name)(values))
    close(paddle.concat([gradient, gradient]), paddle.concat([values, values]))


@pytest.mark.parametrize("clip", [paddle.nn.ClipGradByNorm(1.0), paddle.nn.ClipGradByGlobalNorm(1.0)])
def test_a_clip_that_the_user_calls_gives_a_dense_gradient(clip):
    weight = with_gradient().weight
    ((_, clipped),) = clip([(weight, weight.grad)])
    close(clipped[:, 0], np.array([0, 2, 0, 1, 0, 0]) / 10**0.5)


def test_a_step_written_by_hand():
    layer = ones_table(3)
    layer(tensor([[1]])).sum().backward()
    with paddle.no_grad():
        layer.weight.subtract_(layer.weight.grad)
    assert array(layer.weight)[:, 0].tolist() == [1, 0, 1]


def test_assigning_none_clears():
    layer = with_gradient()
    layer.weight.sum().backward()
    layer.weight.grad = None
    assert layer.weight.grad is None and stepped(layer) == [1] * 6
    layer(tensor([[0]])).sum().backward()
    assert stepped(layer) == [0, 1, 1, 1, 1, 1]


@pytest.mark.parametrize("to_zero", [False, True])
@pytest.mark.parametrize("kind", [None, "sgd"])
def test_a_clearing_that_was_bound_before_the_first_lookup_counts(kind, to_zero):
    layer = ones_collection(optimizer=kind)
    clear, optimizer = layer.weights[0].clear_gradient, optim.SGD(1.0, layer.parameters())
    for row in (0, 1):
        clear(to_zero)
        layer(tensor([row]), tensor([0, 1])).sum().backward()
    optimizer.step()
    layer(tensor([2]), tensor([0, 1])).sum().backward()
    clear(to_zero)
    optimizer.step()
    assert array(layer.weights[0])[:, 0].tolist() == [1, 0, 1]


def test_a_plain_tensor_gets_a_dense_gradient():
    weight = tensor(np.ones((3, 1)), grad=True)
    embedding_bag(tensor([[2]]), weight, sparse=True).backward()
    assert type(weight.grad) is paddle.Tensor and weight.grad.tolist() == [[0], [0], [1]]


@pytest.mark.cpu_only("Paddle's own sparse Embedding has no kernel there")
def test_paddles_sparse_embedding_may_share_the_table():
    layer = with_gradient()
    paddle.nn.functional.embedding(tensor([5, 1, 5]), layer.weight, sparse=True).sum().backward()
    assert stepped(layer) == [1, -2, 1, 0, 1, -1]
    layer.clear_gradients()
    (
        paddle.nn.functional.embedding(tensor([5, 1, 5]), layer.weight, sparse=True) + layer(tensor([[0]]))
    ).sum().backward()
    assert layer.weight.grad.rows() == [0, 1, 5] and stepped(layer) == [-2, -3, 1, 0, 1, -3]


@pytest.mark.parametrize("when", ["before any lookup", "between lookups", "before backward"])
def test_a_tables_hook_counts_whenever_it_came(when):
    layer = ones_table(3)
    if when != "before any lookup":
        layer(tensor([[0]]))
    if when == "before backward":
        out = layer(tensor([[1]]))
    handle = layer.weight.register_hook(
        lambda gradient: paddle.add(gradient, paddle.ones([3, 2]) * (layer.weight.grad is None))
    )
    (out if when == "before backward" else layer(tensor([[1]]))).sum().backward()
    assert stepped(layer) == [0, -1, 0]
    handle.remove()
    layer.clear_gradients()
    layer(tensor([[2]])).sum().backward()
    assert layer.weight.grad.rows() == [2]


def test_a_hook_that_raises_leaves_the_earlier_gradient():
    layer = with_gradient()
    handle = layer.weight.register_hook(lambda _: 1 / 0)
    with pytest.raises((ZeroDivisionError, OSError)):
        layer(tensor([[0]])).sum().backward()
    handle.remove()
    layer(tensor([[5]])).sum().backward()
    assert stepped(layer) == [1, -1, 1, 0, 1, 0]


def test_the_upstream_gradient_is_left_alone():
    layer, upstream, seen = ones_table(3), tensor([[2.0, 2.0]]), []
    out = layer(tensor([[1]]))
    out.register_hook(seen.append)
    out.retain_grads()
    out.backward(upstream)
    assert upstream.tolist() == seen[0].tolist() == out.grad.tolist() == [[2, 2]]
    assert stepped(layer) == [1, -1, 1]


def test_a_second_backward_pass_adds():
    layer, weights = ones_table(3), tensor([[2.0]], grad=True)
    out = layer(tensor([[1]]), None, weights)
    out.sum().backward(retain_graph=True)
    (3 * out).sum().backward()
    assert weights.grad.item() == 8 and stepped(layer) == [1, -7, 1]
    with pytest.raises((RuntimeError, OSError, SystemError), match="retain_graph"):
        out.backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_recompute(reentrant):
    layer, x = ones_table(3), tensor([3.0], grad=True)
    options = {"use_reentrant": reentrant, "preserve_rng_state": False}
    recompute(lambda given: layer(tensor([[1]])) * given, x, **options).sum().backward()
    assert x.grad.item() == 2 and stepped(layer) == [1, -2, 1]


def test_a_refused_batch_and_a_finished_pass_keep_no_ids():
    layer, ids = ones_table(3), [tensor([[3]]), tensor([[0]])]
    alive = list(map(weakref.ref, ids))
    with pytest.raises(IndexError):
        layer(ids.pop(0))
    loss = layer(ids.pop()).sum()
    loss.backward()
    gc.collect()
    assert [reference() for reference in alive] == [None, None] and loss.item() == 2


@pytest.mark.cpu_only("the emulator runs one kernel at a time")
def test_threads_add_to_one_table():
    layer = ones_table(4)

    def work(row):
        for _ in range(100):
            layer(tensor([[row]])).sum().backward()

    threads = [threading.Thread(target=work, args=[row]) for row in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert array(layer.weight.grad)[:, 0].tolist() == [100] * 4


@pytest.mark.cpu_only("Paddle lacks bfloat16 kernels there")
def test_fleets_main_grad():
    layer = ones_table(3).to(dtype="bfloat16")
    model = MixPrecisionLayer(layer, "bfloat16")
    for _ in range(2):
        model(tensor([[1, 1]])).astype("float32").sum().backward()
    assert layer.weight.main_grad.dtype == paddle.float32 and layer.weight.main_grad[:, 0].tolist() == [0, 4, 0]


def test_a_trained_table_is_stored_as_an_ordinary_parameter():
    layer = with_gradient()
    paddle.save({"epoch": 1, "model": layer.state_dict()}, file := io.BytesIO())
    for stored in (file.getvalue(), pickle.dumps(layer.weight)):
        assert b"paddle_ext" not in stored
    file.seek(0)
    loaded = paddle.load(file)["model"]["weight"]
    assert loaded.name == layer.weight.name and loaded.tolist() == copy.deepcopy(layer).weight.tolist() == [[1, 1]] * 6


def test_a_collections_tables_cannot_be_replaced():
    layer = ones_collection()
    with pytest.raises(TypeError, match="set_value"):
        layer.weights[0] = paddle.create_parameter([3, 1], "float32")
