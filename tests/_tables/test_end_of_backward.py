"""A table's rows are added to its gradient once, when the backward pass ends, whatever else uses the table."""

import copy
from functools import partial

import numpy as np
import paddle
import programs
import pytest
from helpers import array, bits, close, recording, tensor, twins
from paddle import optimizer as optim
from paddle.distributed.fleet.utils import recompute

from paddle_ext import nn
from paddle_ext._ops import embedding_bag as op
from paddle_ext.nn.functional import embedding_bag

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.filterwarnings("ignore:paddle_ext")]
ONES = paddle.nn.initializer.Constant(1)


def table(rows=4, dim=2, **options):
    return nn.EmbeddingBag(rows, dim, "sum", weight_attr=ONES, **{"sparse": True, **options})


def fused(optimizer="sgd", dim=1, rate=0.1, kind=nn.EmbeddingBagCollection, **attr):
    return kind([(3, dim)], optimizer=optimizer, learning_rate=rate, weight_attr=paddle.ParamAttr(None, ONES, **attr))


def first_row(layer, weights=None):
    return layer(tensor([0]), tensor([0, 1]), weights)


@pytest.mark.parametrize("seed", range(5 * len(programs.OPTIMIZERS)))
def test_random_programs_train_as_dense_ones_do(seed):
    programs.check(seed)


@pytest.mark.parametrize("passes", [["both"], ["rows", "dense"], ["dense", "rows"]])
def test_a_tied_table(passes):
    layer = table()
    losses = {
        "rows": lambda: layer(tensor([[1, 1]])).sum(),
        "dense": lambda: (tensor([[1.0, 10.0]]) @ layer.weight.T).sum(),
    }
    for name in passes:
        (losses["rows"]() + losses["dense"]() if name == "both" else losses[name]()).backward()
    assert layer.weight.grad.tolist() == [[1, 10], [3, 12], [1, 10], [1, 10]]


@pytest.mark.parametrize("mode", ["sum", "sqrtn"])
def test_lookups_of_every_form_in_one_pass(mode):
    weights = [tensor(np.ones((6, 2), "float32"), grad=True) for _ in range(2)]
    for weight, sparse in zip(weights, (True, False)):
        look_up, factors = partial(embedding_bag, weight=weight, mode=mode, sparse=sparse), tensor([1.0, 2.0, 3.0])
        outs = [
            look_up(tensor([[[1, 2]], [[2, 2]]])),
            look_up(tensor([3, 1, 1], "int32"), offsets=tensor([0, 0, 2], "int32")),
            look_up(tensor([4, 1]), offsets=[0, 2, 2], include_last_offset=True),
            look_up(tensor([4, 1]), offsets=[0], padding_idx=4),
            *(look_up(tensor([5, 0, row]), offsets=[0, 1], per_sample_weights=factors) for row in (1, 2)),
        ]
        sum(
            (out.flatten() * paddle.arange(place, place + out.size, dtype="float32")).sum()
            for place, out in enumerate(outs)
        ).backward()
    close(*(weight.grad for weight in weights))


def test_accumulated_rows_are_sorted_and_merged_once():
    layer = table(1000)
    with recording(op, "sum_rows") as merges:
        for first in (5, 1, 7, 5):
            layer(tensor([[first, first + 1]])).sum().backward()
        assert layer.weight.grad.rows() == [1, 2, 5, 6, 7, 8] and len(merges) == 1
    assert layer.weight.grad.numpy()[:, 0].tolist() == [1, 1, 2, 2, 1, 1]
    layer.clear_gradients()
    layer(tensor([[3]])).sum().backward()
    assert layer.weight.grad.rows() == [3]


def test_a_gradient_is_row_sparse_again_after_a_dense_one_is_cleared():
    layer = table()
    layer.weight.sum().backward()
    layer(tensor([[1]])).sum().backward()
    layer.clear_gradients()
    layer(tensor([[3]])).sum().backward()
    assert layer.weight.grad.rows() == [3]


@pytest.mark.parametrize(
    "use",
    [
        lambda g: g.norm(),
        lambda g: paddle.norm(g.detach()),
        lambda g: g.abs().max(),
        lambda g: g.mean(),
        lambda g: 1 - 0.1 * g,
        lambda g: g[1],
        lambda g: g.astype("float64"),
        lambda g: g.clip_(max=1.5),
        lambda g: g.zero_(),
    ],
)
def test_a_gradients_methods_see_the_dense_gradient(use):
    layers = table(), table(sparse=False)
    for layer in layers:
        layer(tensor([[1, 1, 3]])).sum().backward()
    with paddle.no_grad():
        close(*(use(layer.weight.grad) for layer in layers))
    close(*(layer.weight.grad for layer in layers))


def test_a_gradient_can_be_assigned():
    layer = table()
    layer(tensor([[1, 1, 3]])).sum().backward()
    layer.weight.grad *= 0.5
    layer(tensor([[0]])).sum().backward()
    assert array(layer.weight.grad)[:, 0].tolist() == [1, 1, 0, 0.5]


def test_a_hook_sees_each_pass_once():
    layer, seen = table(), []
    layer.weight.register_hook(lambda gradient: seen.append(gradient[:, 0].tolist()) or paddle.scale(gradient, 10))
    for _ in range(2):
        (layer(tensor([[3]])) + layer(tensor([[1, 3]]))).sum().backward()
    assert seen == [[0, 1, 0, 2]] * 2 and array(layer.weight.grad)[:, 0].tolist() == [0, 20, 0, 40]


@pytest.mark.parametrize("tied", [False, True])
def test_paddle_grad_returns_a_tables_gradient_and_leaves_none(tied):
    layer, unused = table(), tensor([1.0], grad=True)

    def loss():
        return (layer(tensor([[3]])) + layer(tensor([[1, 3]]))).sum() + (layer.weight.sum() if tied else 0)

    (gradient,) = paddle.grad(loss(), layer.weight)
    assert (array(gradient)[:, 0] - tied).tolist() == [0, 1, 0, 2] and layer.weight.grad is None
    assert paddle.grad(loss(), [layer.weight, unused], allow_unused=True)[1] is None
    with pytest.raises(ValueError, match="allow_unused"):
        paddle.grad(loss(), [layer.weight, unused])


@pytest.mark.parametrize("name", ["adagrad", "rowwise_adagrad"])
def test_a_fused_layer_called_twice_takes_one_step(name):
    layer = fused(name)
    (3 * first_row(layer) - first_row(layer)).sum().backward()
    close(layer.weights[0], [[0.9], [1], [1]])


@pytest.mark.parametrize("recomputed", [False, True])
def test_sample_weights_see_the_old_table(recomputed):
    layer, weights = fused(), [tensor([2.0], grad=True) for _ in range(2)]
    sum(
        recompute(first_row, layer, w, preserve_rng_state=False) if recomputed else first_row(layer, w) for w in weights
    ).sum().backward()
    assert [w.grad.item() for w in weights] == [1, 1]
    close(layer.weights[0][0], [0.6])


def test_paddle_grad_and_a_failed_pass_update_nothing():
    layer, weights = fused(), tensor([2.0], grad=True)
    gradients = paddle.grad(first_row(layer, weights), [weights, layer.weights[0]])
    assert gradients[0].item() == 1 and array(gradients[1])[0] == 2
    failing = weights * 1
    failing.register_hook(lambda _: 1 / 0)
    with pytest.raises((ZeroDivisionError, OSError)):
        first_row(layer, failing).sum().backward()
    weights.sum().backward()
    assert (array(layer.weights[0]) == 1).all()


@pytest.mark.parametrize(
    ("attr", "expected"),
    [
        ({"learning_rate": 0.1}, 0.99),
        ({"regularizer": paddle.regularizer.L2Decay(0.5)}, 0.85),
        ({"regularizer": paddle.regularizer.L1Decay(0.25)}, 0.875),
    ],
)
def test_a_fused_optimizer_heeds_the_param_attr_and_a_new_rate(attr, expected):
    layer = fused(**attr)
    for _ in range(2):
        first_row(layer).sum().backward()
        close(layer.weights[0], [[expected], [1], [1]])
        layer.learning_rate = 0
    with pytest.raises(ValueError, match="EmbeddingBagCollection: learning_rate"):
        layer.learning_rate = -1


@pytest.mark.parametrize(("dtype", "rate"), [("bfloat16", 1e-3), ("float16", 1e-4)])
def test_small_steps_on_a_half_table_add_up_and_resume(dtype, rate):
    layer, resumed = (paddle.nn.Sequential(fused(dim=64, rate=rate)).to(dtype=dtype) for _ in range(2))
    for step in range(300):
        if step == 290:
            assert resumed.set_state_dict(layer.state_dict()) == ([], [])
        for each in (layer, resumed)[: 1 + (step >= 290)]:
            first_row(each[0]).astype("float32").sum().backward()
    assert abs(array(layer[0].weights[0])[0].mean() - (1 - 300 * rate)) < 15 * rate
    assert bits(resumed[0].weights[0]) == bits(layer[0].weights[0])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_twin_rounds_as_the_kernel_does(dtype):
    layers = [fused(dim=70, rate=2.0**-13).to(dtype=dtype) for _ in range(2)]
    for _ in range(5):
        first_row(layers[0]).astype("float32").sum().backward()
        with twins():
            first_row(layers[1]).astype("float32").sum().backward()
    assert bits(layers[0].weights[0]) == bits(layers[1].weights[0]) and np.ptp(array(layers[0].weights[0])) > 0


def test_a_half_checkpoint_without_steps_loads():
    """As version 0.1.0 wrote them."""
    layer = fused("adagrad").to(dtype="bfloat16")
    stored = {"weights.0": paddle.full([3, 1], 2, "bfloat16"), "accumulators.0": paddle.full([3, 1], 3.0)}
    with pytest.warns(UserWarning, match="steps.0"):
        assert layer.set_state_dict(stored) == (["steps.0"], [])
    assert all(bits(layer.state_dict()[key]) == bits(value) for key, value in stored.items())


@pytest.mark.gpu_only
@pytest.mark.parametrize("factor", [1.0, float("inf")])
def test_a_grad_scaler_unscales_rows_and_fused_steps_or_skips_them(factor):
    plain, own, scaler = table(), fused(), paddle.amp.GradScaler(decr_every_n_nan_or_inf=9)
    optimizer = optim.SGD(0.1, plain.parameters())
    for first, second in ((factor, 1.0), (1.0, factor)):
        with paddle.amp.auto_cast():
            scaler.scale(plain(tensor([[0]])).sum() * first + first_row(own).sum() * second).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad()
    close([array(plain.weight)[0, 0], array(own.weights[0])[0, 0]], [0.8, 0.8] if factor == 1 else [1, 1])
    assert scaler.state_dict()["decr_count"] == (0 if factor == 1 else 2)


def tied_with_max_norm(weight, v, sparse):
    return (weight @ v).sum() + embedding_bag(paddle.zeros([1, 1], "int64"), weight, max_norm=1.0, sparse=sparse).sum()


@pytest.mark.parametrize("sparse", [False, True])
def test_max_norm_declares_its_write(sparse):
    weight, v = tensor([[3.0, 4.0]], grad=True), tensor([1.0, 1.0], grad=True)
    with pytest.raises((RuntimeError, OSError), match="inplace"):
        tied_with_max_norm(weight, v, sparse).backward()


def read_on_both_sides_of_max_norm(weight, v):
    return tied_with_max_norm(weight, v, False) + (10 * weight).sum()


@pytest.mark.cpu_only(reason="stock ops on a plug-in device work on copies")
@pytest.mark.parametrize("full_graph", [False, True])
def test_a_graph_keeps_the_rows_that_it_read_before_max_norm(full_graph):
    """The executor has threads, so one run could be right by chance."""
    static = paddle.jit.to_static(read_on_both_sides_of_max_norm, full_graph=full_graph)
    for _ in range(100):
        weight, v = tensor([[3.0, 4.0]], grad=True), tensor([1.0, 1.0], grad=True)
        loss = static(weight, v)
        loss.backward()
        close(np.hstack([array(loss), array(v.grad), array(weight)[0]]), [22.4, 3, 4, 0.6, 0.8])
        close(weight.grad, [[12, 12]])


@pytest.mark.parametrize("sparse", [False, True])
def test_lookups_with_max_norm_may_follow_one_another(sparse):
    layer, weights = table(max_norm=1.0, sparse=sparse), tensor([[2.0]], grad=True)
    sum(layer(tensor([[row]]), None, weights) for row in (0, 1, 2)).sum().backward()
    close(weights.grad, [[3 * 2**0.5]])
    close(array(layer.weight.grad)[:, 0], [2, 2, 2, 0])


@pytest.mark.cpu_only(reason="on a plug-in device, a stock op in place restarts the tensor's count of writes")
@pytest.mark.parametrize("options", [{}, {"max_norm": 9.0}, {"max_norm": 9.0, "sparse": False}])
def test_a_table_changed_before_the_weights_gradient_raises(options):
    layer = table(**options)
    out = layer(tensor([[0]]), None, tensor([[2.0]], grad=True))
    with paddle.no_grad():
        layer.weight.scale_(2)
    with pytest.raises((RuntimeError, OSError), match="in place"):
        out.sum().backward()


def test_a_fused_update_declares_its_write():
    layer, v = fused(), tensor([1.0], grad=True)
    earlier = (layer.weights[0] @ v).sum()
    first_row(layer).sum().backward()
    with pytest.raises((RuntimeError, OSError), match="inplace"):
        earlier.backward()


class WithAMatrix(nn.EmbeddingBagCollection):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.matrix = self.create_parameter([3, 1], default_initializer=ONES)
        self.register_buffer("seen", paddle.zeros([5]))


def test_a_subclass_may_hold_other_tensors():
    layer = copy.deepcopy(fused("adagrad", kind=WithAMatrix)).to(dtype="float64")
    out = first_row(layer)
    out.sum().backward()
    assert out.tolist() == [[1]] and layer.seen.dtype == paddle.float64 and (array(layer.matrix) == 1).all()
    close(layer.weights[0][0], [0.9])


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_casting_a_model_leaves_a_quantised_table_alone(dtype):
    model = paddle.nn.Sequential(nn.QuantizedEmbeddingBag.from_float(table()))
    assert model.to(dtype=dtype)(tensor([[0, 1]])).tolist() == [[2, 2]]


@pytest.mark.parametrize("sparse", [False, True])
def test_scale_grad_by_freq_on_a_row_that_is_not_finite(sparse):
    weight = tensor([[1.0, np.inf, np.nan]], grad=True)
    embedding_bag(tensor([[0, 0]]), weight, mode="sum", scale_grad_by_freq=True, sparse=sparse).sum().backward()
    close(weight.grad, [[1, 1, 1]])
