import numpy as np
import oracles
import paddle
import pytest
from helpers import array, bits, close, tensor

from paddle_ext import nn
from paddle_ext.nn.functional import embedding_bag

pytestmark = pytest.mark.usefixtures("backend")
TABLE = [[1.0], [2.0], [4.0], [8.0]]
MODES = ["sum", "mean", "sqrtn", "max", "min"]
either_gradient = pytest.mark.parametrize("sparse", [False, True])


def run(ids, offsets=None, mode="sum", table=TABLE, dtype="float32", **options):
    weight = tensor(table, dtype, grad=True)
    out = embedding_bag(tensor(np.array(ids, np.int64)), weight, offsets, mode=mode, **options)
    out.backward(paddle.ones_like(out))
    gradient = weight._grad_ivar()
    return array(out).ravel().tolist(), [0] * len(table) if gradient is None else array(gradient).ravel().tolist()


@either_gradient
def test_scale_grad_by_freq(sparse):
    assert run([[0, 0, 2]], scale_grad_by_freq=True, sparse=sparse) == ([6], [1, 0, 1, 0])


def test_a_last_empty_bag_stays():
    assert run([1, 2], [0, 0, 2], "mean")[0] == [0, 3, 0]


@either_gradient
@pytest.mark.parametrize("mode", MODES)
def test_empty_and_all_padding_bags(mode, sparse):
    assert run(np.zeros((0, 2)), mode=mode, sparse=sparse) == ([], [0] * 4)
    assert run(np.zeros((2, 0)), mode=mode, sparse=sparse) == ([0, 0], [0] * 4)
    assert run([], [], mode, sparse=sparse) == ([], [0] * 4)
    assert run([[3, 3], [3, 1]], mode=mode, padding_idx=-1, sparse=sparse) == ([0, 2], [0, 1, 0, 0])


@pytest.mark.parametrize("mode", ["max", "min"])
def test_nan_and_ties(mode):
    table = [[1.0], [np.nan], [1.0], [np.inf if mode == "min" else -np.inf]]
    assert np.isnan(run([[0, 1, 2]], mode=mode, table=table)[0][0])
    assert run([[2, 0]], mode=mode, table=table) == ([1], [0, 0, 1, 0])
    assert run([[3, 3]], mode=mode, table=table) == (table[3], [0, 0, 0, 1])


@pytest.mark.parametrize("mode", ["max", "min"])
def test_the_first_nan_wins_its_column_alone(mode, rng):
    table, ids = rng.standard_normal((60, 83)), rng.permutation(60).reshape(12, 5)
    table[rng.integers(0, 40, 90), rng.integers(77, 83, 90)] = np.nan
    winners = np.take_along_axis(ids, getattr(table[ids], f"arg{mode}")(1), 1)  # NumPy's rule is the same.
    expected = np.zeros_like(table)
    expected[winners, np.arange(83)] = 1
    out, gradient = run(ids, mode=mode, table=table, dtype="float64")
    np.testing.assert_array_equal(out, table[winners, np.arange(83)].ravel())
    assert gradient == expected.ravel().tolist()


def test_a_nan_padding_row_is_not_read():
    assert run([[0, 1]], table=[[np.nan], [2.0]], padding_idx=0) == ([2], [0, 1])


@either_gradient
def test_half_gradients_do_not_saturate(sparse):
    assert run([[0]] * 3000, dtype="float16", sparse=sparse)[1][0] == 3000


def test_a_long_bag_keeps_its_precision():
    out, gradient = run(np.zeros((1, 2_000_000)), mode="mean", table=[[0.1]])
    close([out[0], gradient[0]], [0.1, 1], 3e-5)


@pytest.mark.parametrize(("mode", "weights"), [("mean", [1.0, -1.0]), ("sqrtn", [0.0, 0.0])])
def test_a_zero_divisor_gives_zeros(mode, weights):
    weights = tensor([weights], grad=True)
    assert run([[0, 1]], mode=mode, per_sample_weights=weights) == ([0], [0] * 4)
    assert not array(weights.grad).any()


@either_gradient
@pytest.mark.parametrize("order", [1, 2, 0.5, 3.5, np.inf])
def test_max_norm_rescales_the_looked_up_rows(rng, order, sparse):
    table, ids = rng.standard_normal((9, 37)) * rng.choice([1e-4, 3], (9, 1)), np.array([[1, 1, 4], [7, 2, 4]])
    weight, norms = tensor(table, grad=True), np.linalg.norm(table, order, axis=1, keepdims=True)
    expected = np.where(np.isin(np.arange(9), ids)[:, None] & (norms > 0.7), table * 0.7 / (norms + 1e-7), table)
    out = embedding_bag(tensor(ids), weight, max_norm=0.7, norm_type=order, sparse=sparse)
    close(weight, expected, 1e-12)
    close(out, oracles.embedding_bag(ids, expected), 1e-12)
    out.sum().backward()
    close(array(weight._grad_ivar())[:, 0], np.bincount(ids.ravel(), minlength=9) / 3)


def test_a_bad_id_comes_before_max_norm():
    weight = tensor(TABLE)
    with pytest.raises(IndexError):
        embedding_bag(tensor([[3, 4]]), weight, max_norm=1.0)
    assert weight.tolist() == TABLE


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_from_pretrained_copies(dtype):
    table = np.array(TABLE, dtype)
    source = tensor(table)
    frozen, free = nn.EmbeddingBag.from_pretrained(source, padding_idx=0), nn.EmbeddingBag.from_pretrained(table, False)
    source.zero_()
    assert frozen.weight.tolist() == TABLE and frozen.weight.dtype == source.dtype
    assert frozen(tensor([[1]])).stop_gradient and not free(tensor([[1]])).stop_gradient


def test_the_padding_row_starts_at_zero():
    weight = array(nn.EmbeddingBag(5, 3, padding_idx=-2).weight)
    assert weight.any(1).tolist() == [True, True, True, False, True]


@pytest.mark.parametrize("dim", [1, 15, 16, 17, 64, 100, 129, 300])
@pytest.mark.parametrize("mode", ["mean", "max"])
def test_widths_and_batch_independence(rng, dim, mode):
    table, ids = rng.standard_normal((50, dim)).astype("float32"), rng.integers(0, 50, (40, 9))
    out = embedding_bag(tensor(ids), tensor(table), mode=mode)
    close(out, oracles.embedding_bag(ids, table, mode=mode))
    assert bits(out[7:8]) == bits(embedding_bag(tensor(ids[7:8]), tensor(table), mode=mode))


@pytest.mark.parametrize("dim", [32, 128, 131, 272])
@pytest.mark.parametrize(("mode", "weighted"), [("sum", False), ("sqrtn", True), ("min", False)])
def test_every_length_with_padding_anywhere(rng, dim, mode, weighted):
    lengths = [*range(11), 1024, 1025, 2051] * 4
    bags = [rng.integers(1, 50, length) for length in lengths]
    for number, bag in enumerate(bags):
        half = len(bag) // 2
        bag[[slice(0), slice(half, None), slice(half + 1), rng.random(len(bag)) < 0.5][number // 14]] = 0
    ids, offsets = np.concatenate(bags), np.cumsum([0, *lengths[:-1]])
    table, weights = rng.standard_normal((50, dim)).astype("float32"), rng.random(len(ids), "float32")
    options = {"mode": mode, "padding_idx": 0}
    inputs = tensor(offsets), tensor(weights) if weighted else None
    out = embedding_bag(tensor(ids), tensor(table), *inputs, **options)
    close(out, oracles.embedding_bag(ids, table, offsets, weights if weighted else None, **options), 1e-4)
    assert bits(out[:, :3]) == bits(embedding_bag(tensor(ids), tensor(table[:, :3].copy()), *inputs, **options))


@pytest.mark.parametrize("mode", ["max", "min"])
def test_extremes_without_a_gradient_keep_nans_and_infinities_apart(rng, mode):
    table = rng.choice([1, 2, np.inf, -np.inf, np.nan], (40, 150), p=[0.4, 0.4, 0.099, 0.099, 0.002]).astype("float32")
    ids = rng.integers(0, 40, (30, 3))
    out = embedding_bag(tensor(ids), tensor(table), mode=mode)
    np.testing.assert_array_equal(array(out), getattr(table[ids], mode)(1))


@pytest.mark.parametrize("width", [8, 4])
@pytest.mark.parametrize("dim", [1, 7, 64, 131])
def test_quantised_rows_are_within_half_a_step(rng, width, dim, tmp_path):
    table = (rng.standard_normal((20, dim)) * 10.0 ** rng.integers(-6, 6, (20, 1))).astype("float32")
    table[3] = 1.5
    layer = nn.QuantizedEmbeddingBag.from_float(nn.EmbeddingBag.from_pretrained(table), width)
    assert list(layer.weight.shape) == [20, -(-dim * width // 8) + 8]
    paddle.save(layer.state_dict(), str(tmp_path / "table.pdparams"))
    assert (tmp_path / "table.pdparams").stat().st_size < layer.weight.numpy().nbytes + 400
    loaded = nn.QuantizedEmbeddingBag(20, dim, bits=width)
    loaded.set_state_dict(paddle.load(str(tmp_path / "table.pdparams")))
    error = np.abs(array(loaded(paddle.arange(20).unsqueeze(1))) - table).max(1)
    assert (error <= np.ptp(table, axis=1) / (2**width - 1) / 2 + 4e-7 * np.abs(table).max(1)).all()


def test_quantising_keeps_the_options(rng):
    table = rng.standard_normal((6, 5)).astype("float32")
    layer = nn.EmbeddingBag.from_pretrained(table, mode="sqrtn", padding_idx=2, include_last_offset=True, max_norm=1.0)
    quantized, inputs = nn.QuantizedEmbeddingBag.from_float(layer), (tensor([2, 1, 5, 0]), tensor([0, 3, 4]))
    close(layer.weight, table, 0)
    close(quantized(*inputs), layer(*inputs), 1e-2)


def test_quantising_takes_the_weight_that_a_hook_computes():
    layer = paddle.nn.utils.weight_norm(nn.EmbeddingBag(1, 2, "sum"))
    layer.set_state_dict({"weight_g": tensor([10.0]), "weight_v": tensor([[3.0, 4.0]])})
    close(nn.QuantizedEmbeddingBag.from_float(layer)(tensor([[0]])), [[6, 8]])
