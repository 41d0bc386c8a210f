"""Collections whose features share tables: fused Adam and weight decay, options by table, and exports."""

import contextlib
import copy
import json

import models
import numpy as np
import oracles
import paddle
import pytest
import torch
from helpers import array, bits, close, tensor
from paddle.static import InputSpec

import paddle_ext
from paddle_ext import nn

SHAPES = [(40, 5), (9, 20), (6, 3), (4, 2)]  # No feature reads the last.
LAYOUT = {"features": [1, 0, 2, 1, 0], "mode": ["sum", "mean", "sum", "max", "sum"], "padding_idx": [3, None, -1, 0]}


def batch(seed, size=4, silent=()):
    """The features of the `silent` tables have no ids."""
    rng = np.random.default_rng(seed)
    lengths = np.array([rng.integers(0, 4, size) * (table not in silent) for table in LAYOUT["features"]])
    ids = [rng.integers(0, SHAPES[table][0], count) for table, count in zip(LAYOUT["features"], lengths.sum(1))]
    return np.concatenate(ids), np.concatenate([[0], lengths.cumsum()])


def step(layer, *batches):
    sum(layer(*map(tensor, given)).astype("float32").sin().sum() for given in batches).backward()


def torch_loss(tables, ids, offsets):
    size, loss = (len(offsets) - 1) // len(LAYOUT["features"]), 0
    for f, (t, mode) in enumerate(zip(LAYOUT["features"], LAYOUT["mode"])):
        own = torch.tensor(offsets[f * size : (f + 1) * size + 1])
        given = torch.tensor(ids[own[0] : own[-1]]), tables[t], own[:-1] - own[0]
        loss += torch.nn.functional.embedding_bag(*given, mode=mode, padding_idx=LAYOUT["padding_idx"][t]).sin().sum()
    return loss


def touched_rows(table, ids, offsets):
    bounds = offsets[:: (len(offsets) - 1) // len(LAYOUT["features"])]
    rows = {row for f, t in enumerate(LAYOUT["features"]) if t == table for row in ids[bounds[f] : bounds[f + 1]]}
    padding = LAYOUT["padding_idx"][table]
    return rows - {None if padding is None else padding % SHAPES[table][0]}


@pytest.mark.parametrize("calls", [1, 2])
@pytest.mark.parametrize("name", ["sgd", "adagrad", "adam"])
def test_touched_rows_follow_pytorchs_optimizer(name, calls, backend):
    rates, decay, betas = [0.1, 0.05, 0.1, 0.1], 0.3, (0.8, 0.95)
    attrs = [paddle.ParamAttr(learning_rate=rate / 0.1) for rate in rates]
    options = {"optimizer": name, "learning_rate": 0.1, "weight_decay": decay, "betas": betas, "weight_attr": attrs}
    layer = nn.EmbeddingBagCollection(SHAPES, **LAYOUT, **options)
    tables = [torch.tensor(array(table), requires_grad=True) for table in layer.weights]
    build = {
        "sgd": lambda table, rate: torch.optim.SGD([table], rate),
        "adagrad": lambda table, rate: torch.optim.Adagrad([table], rate, eps=1e-8),
        "adam": lambda table, rate: torch.optim.AdamW([table], rate, betas, weight_decay=decay),
    }[name]
    optimizers = list(map(build, tables, rates))
    for seed in range(6):
        batches = [batch(10 * seed + call, silent=[2] * (seed % 2)) for call in range(calls)]
        step(layer, *batches)
        sum(torch_loss(tables, *given) for given in batches).backward()
        for t, (table, optimizer) in enumerate(zip(tables, optimizers)):
            rows = set().union(*(touched_rows(t, *given) for given in batches))
            if rows:
                step_lazily(optimizer, table, sorted(rows), 1 if name == "adam" else 1 - rates[t] * decay)
            table.grad = None
            close(layer.weights[t], table.detach().numpy(), 2e-5)
    if name == "adam":
        assert [layer.state_dict()[f"steps.{t}"].item() for t in range(4)] == [6, 6, 3, 0]


@torch.no_grad()
def step_lazily(optimizer, table, rows, kept):
    """Takes the dense step, and puts the other rows and their states back."""
    others = [row for row in range(len(table)) if row not in rows]
    before = table.clone(), copy.deepcopy(optimizer.state[table])
    table *= kept
    optimizer.step()
    table[others] = before[0][others]
    for key, state in optimizer.state[table].items():
        if key != "step":
            state[others] = before[1][key][others] if key in before[1] else 0


def test_row_wise_adagrad_decays_too(backend):
    layer = nn.EmbeddingBagCollection([(2, 2)], optimizer="rowwise_adagrad", learning_rate=0.5, weight_decay=1.0)
    layer.weights[0].set_value(np.full((2, 2), 4, "float32"))
    layer(tensor([1]), [0, 1]).sum().backward()
    close(layer.weights[0], [[4, 4], [1.5, 1.5]])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_adam_resumes_to_the_bit(dtype, backend, tmp_path):
    def build():
        return nn.EmbeddingBagCollection(SHAPES, **LAYOUT, optimizer="adam", weight_decay=0.1).to(dtype=dtype)

    first, second = build(), build()
    for seed in range(3):
        step(first, batch(seed))
    paddle.save(first.state_dict(), str(tmp_path / "state"))
    assert second.set_state_dict(paddle.load(str(tmp_path / "state"))) == ([], [])
    for layer in (first, second):
        step(layer, batch(3))
    assert list(map(bits, first.state_dict().values())) == list(map(bits, second.state_dict().values()))
    assert first.state_dict()["second_moments.1"].dtype == paddle.float32


def test_padding_rows_start_as_zeros_and_attrs_keep_their_names():
    attrs = [paddle.ParamAttr(name="users"), paddle.ParamAttr(trainable=False), None, None]
    layer = nn.EmbeddingBagCollection(SHAPES, **LAYOUT, weight_attr=attrs)
    assert not array(layer.weights[0])[3].any() and not array(layer.weights[2])[5].any()
    assert layer.weights[0].name == "users" and [table.trainable for table in layer.weights[:2]] == [True, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": [0, 4]}, r"features\[1\] must be in \[0, 3\], got 4"),
        ({"features": []}, "features must not be empty"),
        ({"features": [0], "mode": ["sum"] * 4}, "mode must have an item for each of the 1 features"),
        ({"mode": ["sum", "sum", "sum", "median"]}, r"mode\[3\] .* 'median'"),
        ({"padding_idx": 5}, r"padding_idx must be in \[-4, 3\], got 5"),
        ({"weight_attr": [None]}, "weight_attr must have an item for each of the 4 tables"),
        ({"weight_decay": 0.1}, "weight_decay = 0.1 needs an optimizer"),
        ({"optimizer": "adam", "betas": (0.9, 1.0)}, r"betas .* \(0.9, 1.0\)"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=f"EmbeddingBagCollection: {message}"):
        nn.EmbeddingBagCollection(SHAPES, **options)


def test_a_bad_id_names_its_table_and_changes_nothing(backend):
    layer, (ids, offsets) = nn.EmbeddingBagCollection(SHAPES, **LAYOUT, optimizer="adam"), batch(0)
    before, ids[0] = list(map(bits, layer.state_dict().values())), 9
    with pytest.raises(IndexError, match=r"the id 9 at position 0, outside \[0, 9\) of table 1"):
        step(layer, (ids, offsets))
    assert list(map(bits, layer.state_dict().values())) == before


@pytest.mark.parametrize("bits_each", [8, 4])
def test_a_quantised_collection_is_near_its_source_and_survives_a_cast(bits_each, backend):
    layer, given = nn.EmbeddingBagCollection(SHAPES, **LAYOUT), list(map(tensor, batch(0)))
    small = nn.QuantizedEmbeddingBagCollection.from_float(layer, bits_each)
    restored = nn.QuantizedEmbeddingBagCollection(SHAPES, **LAYOUT, bits=bits_each)
    assert restored.set_state_dict(small.state_dict()) == ([], [])
    close(small(*given), layer(*given), 3 / 2**bits_each)
    assert bits(restored.to(dtype="float16")(*given)) == bits(small(*given))


@pytest.mark.parametrize("kind", ["plain", "fused", "quantised"])
def test_an_exported_collection_is_one_op(kind, tmp_path):
    layer = nn.EmbeddingBagCollection(SHAPES, **LAYOUT, optimizer="adam" if kind == "fused" else None)
    tables = [array(table) for table in layer.weights]
    if kind == "quantised":
        layer = nn.QuantizedEmbeddingBagCollection.from_float(layer)
        tables = [oracles.dequantize(table.numpy(), dim, 8) for table, (_, dim) in zip(layer.weights, SHAPES)]
    layer.eval()
    paddle.jit.save(layer, str(tmp_path / "model"), [InputSpec([None], "int64"), InputSpec([None], "int64")])
    (block,) = json.loads((tmp_path / "model.json").read_text())["program"]["regions"][0]["blocks"]
    working = [op["#"] for op in block["ops"] if op["#"].split(".")[-1] not in ("p", "data", "combine", "fetch")]
    assert len(working) == 1 and working[0].endswith("embedding_bag_collection")
    predict = models.predictor(tmp_path / "model")
    for ids, offsets in (batch(0), batch(1, 0), batch(2, 1, silent=[0, 1, 2]), batch(3, 9)):
        close(predict([ids, offsets])[0], oracles.collection(ids, offsets, tables, **LAYOUT))


def test_an_exported_collection_fine_tunes(tmp_path):
    layer = nn.EmbeddingBagCollection(SHAPES[:3], LAYOUT["mode"], features=LAYOUT["features"])
    layer.weights[2].trainable = False
    paddle.jit.save(layer, str(tmp_path / "model"), [InputSpec([None], "int64"), InputSpec([None], "int64")])
    loaded = paddle.jit.load(str(tmp_path / "model"))
    loaded.train()
    for model in (layer, loaded):
        step(model, batch(0))
    for table in layer.weights[:2]:
        (twin,) = (other for other in loaded.parameters() if other.shape == table.shape)
        close(twin.grad, table.grad)


@pytest.mark.parametrize("bag", [(), (3,), (0,)], ids=str)
def test_ids_by_sample(backend, bag, rng):
    layout = {**LAYOUT, "mode": ["sum", "mean", "sum", "sqrtn", "sum"]}
    layer = nn.EmbeddingBagCollection(SHAPES, **layout)
    for size in (4, 0):
        ids, weights = rng.integers(0, 6, (size, 5, *bag)), rng.random((size, 5, *bag), np.float32) + 1
        offsets = tensor(np.arange(5 * size + 1) * int(np.prod(bag)))
        by_sample, flat = tensor(weights, grad=True), tensor(weights.swapaxes(0, 1).ravel(), grad=True)
        for each in (nn.QuantizedEmbeddingBagCollection.from_float(layer), layer):
            outs = each(tensor(ids, "int32"), None, by_sample), each(tensor(ids.swapaxes(0, 1).ravel()), offsets, flat)
            assert bits(outs[0]) == bits(outs[1]) and outs[0].shape == [size, 53]
        if ids.size:
            sum(out.sin().sum() for out in outs).backward()
            close(array(by_sample.grad).swapaxes(0, 1).ravel(), flat.grad)


@pytest.mark.parametrize("shape", [[None, 5], [None, 5, None]], ids=str)
@pytest.mark.parametrize("context", [contextlib.nullcontext, paddle_ext.stock_ops])
def test_ids_by_sample_export(shape, context, rng, tmp_path):
    layer = nn.EmbeddingBagCollection(SHAPES, **LAYOUT)
    with context():
        paddle.jit.save(layer, str(tmp_path / "model"), [InputSpec(shape, "int64")])
    predict = models.predictor(tmp_path / "model")
    for size, bag in ((4, 3), (1, 1), (2, 7)):
        ids = rng.integers(0, 6, (size, 5, bag)[: len(shape)])
        close(predict([ids])[0], layer(tensor(ids)))


def test_ids_by_sample_must_have_every_feature():
    layer = nn.EmbeddingBagCollection(SHAPES, **LAYOUT)
    for shape in ([5], [2, 4], [2, 5, 1, 1]):
        with pytest.raises(ValueError, match=r"ids must have shape \[batch, 5"):
            layer(paddle.zeros(shape, "int64"))
    with pytest.raises(ValueError, match="per_sample_weights must have shape"):
        layer(paddle.zeros([2, 5], "int64"), None, paddle.ones([5, 2]))
