"""Training with row-sparse gradients, and the collection's fused optimizers."""

import copy
from functools import partial

import numpy as np
import paddle
import pytest
from helpers import array, bits, close, tensor
from paddle import optimizer as optim
from paddle.nn.utils import clip_grad_value_

from paddle_ext import nn
from paddle_ext.nn.functional import embedding_bag

pytestmark = pytest.mark.usefixtures("backend")
stock_clip_grad_norm_ = paddle.nn.utils.clip_grad_norm_
IDS = np.array([[1, 3, 3], [5, 1, 0]])
OPTIMIZERS = {
    "sgd": optim.SGD,
    "momentum": optim.Momentum,
    "adagrad": optim.Adagrad,
    **({"rmsprop": optim.RMSProp} if paddle.get_device() == "cpu" else {}),  # It fails on a plug-in device.
    "lamb": optim.Lamb,
    "global_norm": partial(optim.SGD, grad_clip=paddle.nn.ClipGradByGlobalNorm(0.1)),
    "norm": partial(optim.SGD, grad_clip=paddle.nn.ClipGradByNorm(0.1)),
}


def twins(mode="mean"):
    table = np.random.default_rng(0).standard_normal((8, 4)).astype("float32")
    return [nn.EmbeddingBag.from_pretrained(table, False, mode=mode, sparse=sparse) for sparse in (True, False)]


@pytest.mark.parametrize("mode", ["sum", "mean", "sqrtn", "max", "min"])
def test_each_row_appears_once(mode):
    layer = twins(mode)[0]
    layer(tensor(IDS)).sum().backward()
    assert layer.weight.grad.is_selected_rows() and layer.weight.grad.rows() == [0, 1, 3, 5]


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("usage", ["once", "accumulated", "twice", "also dense"])
def test_training_equals_dense(name, usage):
    layers = twins()
    for layer in layers:
        optimizer = OPTIMIZERS[name](0.1, parameters=layer.parameters())
        for step in range(3):
            loss = layer(tensor(IDS + step)).square().sum()
            if usage == "accumulated":
                layer(tensor(IDS[::-1] + 1)).sum().backward()
            loss += (
                layer(tensor(IDS + 1)).sum()
                if usage == "twice"
                else layer.weight.sum() * 0.1
                if usage == "also dense"
                else 0
            )
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
    close(layers[0].weight, layers[1].weight)


@pytest.mark.parametrize("lazy", [False, True])
def test_adam_follows_its_formula(lazy):
    layer = twins("sum")[0]
    optimizer = optim.Adam(1.0, parameters=layer.parameters(), lazy_mode=lazy)
    expected, first, second = array(layer.weight), np.zeros((8, 4)), np.zeros((8, 4))
    for step in (1, 2, 3):
        layer(tensor(IDS + step - 1)).sum().backward()
        optimizer.step()
        assert layer.weight.grad.is_selected_rows()
        optimizer.clear_grad()
        g = np.bincount(IDS.ravel() + step - 1, minlength=8)[:, None]
        moved = g[:, 0] > 0 if lazy else slice(None)
        first[moved], second[moved] = (0.9 * first + 0.1 * g)[moved], (0.999 * second + 0.001 * g**2)[moved]
        expected[moved] -= (first / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.999**step)) + 1e-8))[moved]
        close(layer.weight, expected, 1e-4)


@pytest.mark.parametrize("make", [*OPTIMIZERS.values(), optim.Adam, partial(optim.Adam, lazy_mode=True)])
def test_a_batch_of_empty_bags_changes_nothing(make):
    layer = twins()[0]
    optimizer = make(0.1, parameters=layer.parameters())
    for _ in range(2):
        before = bits(layer.weight)
        out = layer(tensor(np.zeros(0, np.int64)), [0, 0])
        out.sum().backward()
        optimizer.step()
        assert not array(out).any() and bits(layer.weight) == before
        layer(tensor(IDS)).sum().backward()
        optimizer.step()
        optimizer.clear_grad()


@pytest.mark.parametrize(
    "make",
    [
        *(optim.AdamW, optim.Adamax, optim.Adadelta, optim.RAdam, optim.NAdam, optim.ASGD),
        partial(optim.Adam, use_multi_tensor=True),
        *(partial(make, weight_decay=0.1) for make in (optim.SGD, optim.Momentum, optim.Adam)),
        partial(optim.SGD, grad_clip=paddle.nn.ClipGradByValue(0.1)),
    ],
)
def test_what_cannot_take_rows_gets_the_dense_gradient_and_one_warning(make):
    layers = twins()
    with pytest.warns(UserWarning, match="sparse=True") as caught:
        for layer in layers:
            optimizer = make(0.1, parameters=layer.parameters())
            for step in range(3):
                layer(tensor(IDS + step)).square().sum().backward()
                optimizer.step()
                optimizer.clear_grad()
    assert sum("sparse=True" in str(warning.message) for warning in caught) == 1
    close(layers[0].weight, layers[1].weight)


@pytest.mark.filterwarnings("ignore:paddle_ext")
@pytest.mark.parametrize(
    "clip", [lambda *a: paddle.nn.utils.clip_grad_norm_(*a), stock_clip_grad_norm_, clip_grad_value_]
)
def test_the_clipping_functions_however_they_were_imported(clip):
    layers = twins()
    for layer in layers:
        layer(tensor(IDS)).sum().backward()
        clip(layer.parameters(), 0.1)
    assert 0 < array(layers[0].weight.grad).max() < 0.11
    close(layers[0].weight.grad, layers[1].weight.grad)


def test_a_computed_table_gets_the_dense_gradient():
    leaf = tensor(np.ones((8, 2)), grad=True)
    embedding_bag(tensor(IDS), leaf * 2, mode="sum", sparse=True).sum().backward()
    close(array(leaf.grad)[:, 0], 2 * np.bincount(IDS.ravel(), minlength=8))


@pytest.mark.parametrize("sparse", [False, True])
def test_ids_changed_before_backward_raise(backend, sparse):
    ids, layer = tensor(IDS), twins()[not sparse]
    (expected,) = paddle.grad(layer(ids).sum(), layer.weight)
    out = layer(ids)
    ids.add_(tensor(1))
    if backend == "composed" and not sparse:  # Its graph holds a copy of the ids.
        out.sum().backward()
        close(layer.weight.grad, expected)
    else:
        with pytest.raises((RuntimeError, OSError), match=r"in ?place"):
            out.sum().backward()


SHAPES = [(7, 3), (40, 37), (5, 16)]


def batch(seed, size=6):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, 5, (len(SHAPES), size))
    ids = np.concatenate([rng.integers(0, rows, count) for (rows, _), count in zip(SHAPES, lengths.sum(1))])
    return tensor(ids), tensor(np.concatenate([[0], lengths.cumsum()]))


def step(layer, seed):
    layer(*batch(seed)).astype("float32").square().sum().backward()


@pytest.mark.parametrize("name", ["sgd", "adagrad", "rowwise_adagrad"])
@pytest.mark.parametrize("mode", ["mean", "max"])
def test_fused_optimizers_follow_their_formulas(name, mode):
    schedule = optim.lr.StepDecay(0.1, 1, 0.5)
    fused = nn.EmbeddingBagCollection(SHAPES, mode, optimizer=name, learning_rate=schedule)
    plain = nn.EmbeddingBagCollection(SHAPES, mode)
    expected, history = [array(w) for w in fused.weights], [0.0] * len(SHAPES)
    for seed in range(3):
        for weight, table in zip(plain.weights, expected):
            weight.set_value(table.astype("float32"))
        plain.clear_gradients()
        step(plain, seed)
        step(fused, seed)
        for t, weight in enumerate(plain.weights):
            g = array(weight.grad)
            history[t] += g**2 if name == "adagrad" else (g**2).mean(1, keepdims=True)
            expected[t] -= schedule() * g / (1 if name == "sgd" else np.sqrt(history[t]) + 1e-8)
            close(fused.weights[t], expected[t])
            assert fused.weights[t].grad is None
        schedule.step()


@pytest.mark.parametrize("name", ["adagrad", "rowwise_adagrad"])
def test_resuming_is_exact(name, tmp_path):
    first, second = (nn.EmbeddingBagCollection(SHAPES, optimizer=name) for _ in range(2))
    step(first, 0)
    paddle.save(first.state_dict(), str(tmp_path / "state"))
    assert second.set_state_dict(paddle.load(str(tmp_path / "state"))) == ([], [])
    layers = first, second, copy.deepcopy(first)
    for layer in layers:
        step(layer, 1)
    assert len({tuple(map(bits, layer.state_dict().values())) for layer in layers}) == 1


def test_eval_frozen_tables_and_bad_ids_change_nothing():
    layer = nn.EmbeddingBagCollection(SHAPES, optimizer="adagrad")
    before = {key: bits(value) for key, value in layer.state_dict().items()}

    def changed():
        return [key for key, value in layer.state_dict().items() if bits(value) != before[key]]

    layer.eval()
    ids, offsets = batch(0)
    weights = tensor(np.ones(len(ids), "float32"), grad=True)
    layer(ids, offsets, weights).sum().backward()
    assert array(weights.grad).all() and layer.weights[0].grad is None
    layer.train()
    ids[-1] = 5
    with pytest.raises(IndexError, match=r"EmbeddingBagCollection: ids holds the id 5 .* of table 2"):
        layer(ids, offsets)
    assert changed() == []
    layer.weights[1].trainable = False
    step(layer, 0)
    assert changed() == ["weights.0", "weights.2", "accumulators.0", "accumulators.2"]


def test_half_tables_keep_a_float32_state():
    layer = nn.EmbeddingBagCollection(SHAPES, optimizer="rowwise_adagrad", learning_rate=0.5)
    wide, half = layer, copy.deepcopy(layer).to(dtype="bfloat16")
    assert half.state_dict()["accumulators.0"].dtype == paddle.float32
    step(wide, 0)
    step(half, 0)
    close(half.weights[1], wide.weights[1], 5e-2)


def test_a_fused_collection_trains_under_default_to_static_and_refuses_a_full_graph():
    eager = nn.EmbeddingBagCollection(SHAPES, optimizer="adagrad")
    static, full = (paddle.jit.to_static(copy.deepcopy(eager), full_graph=full) for full in (False, True))
    for layer in (eager, static):
        step(layer, 0)
    assert bits(static.weights[1]) == bits(eager.weights[1])
    with pytest.raises(ValueError, match=r"eval\(\)"):
        step(full, 0)


@pytest.mark.cpu_only("elsewhere the step is Paddle's own")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("grouped", [False, True])
def test_sgd_steps_rows_at_the_scheduled_rate(dtype, grouped, backend, rng):
    """On enough rows for several threads. The rates are exact in binary, but their products with a gradient round."""
    start, ids = rng.standard_normal((5000, 37)).astype(dtype), rng.permutation(5000)[:4000]
    upstream = rng.standard_normal((4000, 37)).astype(dtype)

    def trained(look_up):
        table = paddle.create_parameter(start.shape, dtype, attr=paddle.ParamAttr(learning_rate=0.75))
        table.set_value(start)
        schedule = optim.lr.ExponentialDecay(0.375, 0.5)
        sgd = optim.SGD(schedule, [{"params": [table], "learning_rate": 0.625}] if grouped else [table])
        for _ in range(2):
            out = look_up(tensor(ids[:, None]), table, sparse=True).reshape(upstream.shape)
            (out * tensor(upstream, dtype)).sum().backward()
            sgd.step()
            sgd.clear_grad(False)
            schedule.step()
        return table

    expected = start.copy()
    for scheduled in (0.375, 0.1875):
        expected[ids] -= scheduled * (0.625 if grouped else 0.75) * upstream
    ours = trained(embedding_bag)
    # Paddle's kernel, which the twin keeps, fuses the multiply and the add on some CPUs, so its last bit varies.
    for table in (ours, trained(paddle.nn.functional.embedding)):
        close(table, expected, 4 * np.finfo(dtype).eps)
    if backend == "native":
        assert bits(ours) == expected.tobytes()
