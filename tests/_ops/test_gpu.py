"""What a GPU adds: places, mixed precision, waits and launches, deferred errors, and CUDA graphs."""

import contextlib
import sys
import types
import warnings
from functools import partial
from unittest import mock

import numpy as np
import paddle
import pytest
from emulated_gpu import DEVICE, Counts, capturing_a_graph, take_counts
from helpers import array, bits, close, on_cpu, tensor, twins

import paddle_ext
from paddle_ext import nn
from paddle_ext._paddle import tensors
from paddle_ext._parallel import exchange
from paddle_ext.nn import functional as F

pytestmark = pytest.mark.gpu_only
OTHER = "emulated:1"
INF = float("inf")


def put(value, place=DEVICE, grad=False):
    value = np.asarray(value)
    value = value.astype("float32") if value.dtype == float else value
    value = paddle.to_tensor(value, place=paddle.device._convert_to_place(place))
    return paddle.nn.Parameter(value) if grad else value


def numbers(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def where(value):
    return str(value.place)[len("Place(") : -1]


def bag(weight, weights, ids, offsets, **options):
    return F.embedding_bag(ids, weight, offsets, weights, **options)


BAGS = [numbers(5, 4), numbers(3) + 3], [np.int32([4, 1, 1]), np.int32([0, 1])]
# Each op with its differentiable inputs, the one that decides the device first, and then its others.
CALLS = {
    "row_conv": (lambda w, x, lengths: F.row_conv(x, w, lengths), [numbers(3, 4), numbers(2, 9, 4)], [[9, 4]]),
    "kl_div": (partial(F.kl_div, log_target=True, label_grad=True), [numbers(2, 9), -numbers(2, 9)], []),
    "logits": (
        lambda x, y, m: F.kl_div_with_logits(x, y, mask=m, label_grad=True),
        [numbers(2, 9), -numbers(2, 9)],
        [[1, 0]],
    ),
    "bag": (bag, *BAGS),
    "max_norm": (partial(bag, max_norm=1.0), *BAGS),
    "rows": (partial(bag, sparse=True), *BAGS),
}


def train(name, first, others):
    call, differentiable, constant = CALLS[name]
    inputs = [put(value, others if place else first, grad=True) for place, value in enumerate(differentiable)]
    out = call(*inputs, *(put(value, others) for value in constant))
    out.backward(put(np.ones(out.shape), where(out)))
    return inputs, out


@pytest.mark.parametrize(
    ("first", "others"), [(DEVICE, "cpu"), ("cpu", DEVICE), (OTHER, OTHER), (OTHER, DEVICE), (DEVICE, OTHER)]
)
@pytest.mark.parametrize("name", CALLS)
def test_an_op_runs_where_its_weight_is_and_gradients_go_back(name, first, others):
    (inputs, out), (cpu_inputs, cpu_out) = train(name, first, others), train(name, "cpu", "cpu")
    assert where(out) == first and paddle.get_device() == DEVICE
    close(out.numpy(), cpu_out.numpy())
    for value, on_the_cpu in zip(inputs, cpu_inputs):
        assert where(value.grad) == where(value)
        close(value.grad.numpy(), on_the_cpu.grad.numpy())


@pytest.mark.parametrize("optimizer", [None, "adagrad"])
def test_a_cpu_table_under_a_gpu_model(optimizer):
    def trained(device):
        with on_cpu():
            paddle.seed(0)
            tables, head = nn.EmbeddingBagCollection([(5, 4), (6, 2)], optimizer=optimizer), paddle.nn.Linear(6, 1)
        head.to(device)
        sgd = paddle.optimizer.SGD(0.1, [*tables.parameters(), *head.parameters()])
        for _ in range(3):
            head(tables(put([4, 1, 5], device), put([0, 1, 3], device))).square().sum().backward()
            sgd.step()
            sgd.clear_grad()
        return tables.weights

    for ours, theirs in zip(trained(DEVICE), trained("cpu")):
        assert where(ours) == "cpu"
        close(ours.numpy(), theirs.numpy())


def test_a_fused_collection_and_a_stream_on_the_second_card():
    tables = nn.EmbeddingBagCollection([(2, 1)], optimizer="adagrad", weight_attr=paddle.nn.initializer.Constant(1)).to(
        OTHER
    )
    tables(put([0]), put([0, 1])).backward(put([[1.0]], OTHER))
    close(tables.weights[0].numpy(), [[0.99], [1]])
    layer, x = nn.RowConv(4, 2).to(OTHER), numbers(1, 7, 4)
    first, state = layer.step(put(x[:, :3], OTHER))
    second, state = layer.step(put(x[:, 3:], OTHER), state)
    outs = first, second, layer.flush(state)
    assert {where(out) for out in outs} == {OTHER}
    assert np.concatenate([out.numpy() for out in outs], 1).tobytes() == bits(layer(put(x, OTHER)))


@pytest.fixture
def deferred():
    paddle_ext.defer_errors()
    yield
    paddle_ext.defer_errors(False)


def waits_of(name):
    call, differentiable, constant = CALLS[name]
    inputs = [put(value, grad=True) for value in differentiable], [put(value) for value in constant]
    call(*inputs[0], *inputs[1])
    take_counts()
    out = call(*inputs[0], *inputs[1])
    forward, upstream = take_counts().waits, put(np.ones(out.shape))
    out.register_hook(lambda _: take_counts() and None)  # Paddle copies the upstream gradient first.
    out.backward(upstream)
    return forward, take_counts().waits


@pytest.mark.parametrize("name", CALLS)
def test_a_call_waits_at_most_once(name):
    assert waits_of(name) == (int(name != "kl_div"), int(name == "rows"))


@pytest.mark.parametrize("name", CALLS)
def test_with_errors_deferred_only_a_row_sparse_gradient_waits(name, deferred):
    assert waits_of(name) == (0, int(name == "rows"))


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "rowwise_adagrad", "adam"])
def test_a_fused_steps_launches_do_not_grow_with_its_tables(optimizer, deferred):
    def counts(tables):
        layer = nn.EmbeddingBagCollection([(50, 4 + 4 * (t % 3)) for t in range(tables)], "mean", optimizer=optimizer)
        ids, offsets = put(np.arange(tables * 600) % 50), put(np.arange(tables * 200 + 1) * 3)
        upstream = put(np.ones(layer(ids, offsets).shape))
        take_counts()
        out, counts = layer(ids, offsets), [take_counts()]
        out.register_hook(lambda _: take_counts() and None)
        out.backward(upstream)
        return Counts(*np.add(counts[0], take_counts()))

    assert counts(26) == counts(2) == Counts(launches=16 if optimizer == "rowwise_adagrad" else 15, waits=0)


BAD = {
    "id": (
        lambda table: F.embedding_bag(put([1, 2**40, 9]), table, put([0]), max_norm=0.1),
        IndexError,
        "1099511627776 at position 1",
    ),
    "first": (
        lambda table: F.embedding_bag(put([1, 2]), table, put([1]), max_norm=0.1),
        ValueError,
        "must be 0, got 1",
    ),
    "falling": (
        lambda table: F.embedding_bag(put([1, 2]), table, put([0, 2, -5]), max_norm=0.1),
        ValueError,
        "-5 follows 2",
    ),
    "past": (
        lambda table: F.embedding_bag(put([1, 2]), table, put([0, 7]), max_norm=0.1),
        ValueError,
        "7 is past the 2",
    ),
    "length": (lambda table: F.row_conv(table.unsqueeze(0), table, put([-1])), ValueError, r"lengths\[0\] = -1"),
    "total": (lambda table: F.row_conv(table, table, put([3, 3])), ValueError, "sum to the 3 rows of x, got 6"),
    "mask": (lambda table: F.kl_div_with_logits(table, table, mask=put([1, 0.5, 0])), ValueError, "got 0.5"),
}


@pytest.mark.parametrize("by_a_later_call", [False, True])
@pytest.mark.parametrize("name", BAD)
def test_a_deferred_error_comes_later_and_changes_no_weight(name, by_a_later_call, deferred):
    (call, error, message), table = BAD[name], put(np.ones((3, 4)), grad=True)
    out = call(table)
    out.backward(put(np.ones(out.shape)))
    assert np.isfinite(out.numpy()).all() and np.isfinite(table.grad.numpy()).all()
    with pytest.raises(error, match=f"{message}.*earlier call"):
        F.embedding_bag(put([[0]]), table, max_norm=0.1) if by_a_later_call else paddle_ext.defer_errors(False)
    assert (table.numpy() == 1).all() and F.embedding_bag(put([[0]]), table).tolist() == [[1] * 4]


@pytest.mark.parametrize("optimizer", ["sgd", "rowwise_adagrad"])
@pytest.mark.parametrize(("ids", "offsets"), [([0, 7], [0, 1, 2]), ([0, 1], [0, 3, 2])])
def test_a_bad_batch_updates_no_table_though_its_error_is_deferred(optimizer, ids, offsets, deferred):
    layer = nn.EmbeddingBagCollection([(9, 4), (3, 4)], optimizer=optimizer)
    before = list(map(bits, layer.state_dict().values()))
    layer(put(ids), put(offsets)).backward(put(np.ones((1, 8))))
    with pytest.raises((IndexError, ValueError), match=r"defer_errors: .*(of table 1|decrease)"):
        paddle_ext.defer_errors(False)
    assert list(map(bits, layer.state_dict().values())) == before


def test_bad_offsets_stay_unused_beside_a_good_call(deferred):
    table = put(np.ones((3, 1)), grad=True)
    good, bad = (F.embedding_bag(put(ids), table, put([first]), sparse=True) for ids, first in (([0], 0), ([1, 2], 1)))
    (bad + good).backward(put([[1.0]]))
    assert table.grad.rows() == [0]
    with pytest.raises(ValueError, match="must be 0"):
        paddle_ext.defer_errors(False)


def on_both(call, *arrays):
    """The output and the float inputs' gradients, on the GPU and on the CPU."""
    results = []
    for place in (DEVICE, "cpu"):
        inputs = [put(value, place, grad=np.asarray(value).dtype.kind == "f") for value in arrays]
        out = call(*inputs)
        out.backward(put(numbers(*out.shape), place))
        results.append([out.numpy(), *(value.grad.numpy() for value in inputs if not value.stop_gradient)])
    return zip(*results)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("spoilt", [None, "x", "weight"])
@pytest.mark.parametrize(("channels", "taps"), [(4, 3), (6, 20), (3, 41), (4, 50)])
def test_row_conv_has_the_cpus_bits_even_with_infinities_at_its_ends(channels, taps, spoilt, packed):
    arrays = {"x": numbers(3, 70, channels), "weight": numbers(taps, channels)}
    arrays["x"][0, -3:, 1], arrays["weight"][:, 1] = -1e-30, 1e-30  # Sums of -0.
    if spoilt:
        arrays[spoilt][..., 0 if spoilt == "x" else -1, 0] = INF
    x, lengths = (arrays["x"].reshape(-1, channels), [70, 0, 139, 1]) if packed else (arrays["x"], [70, 0, 45])
    (ours, theirs), *gradients = on_both(F.row_conv, x, arrays["weight"], lengths)
    assert ours.tobytes() == theirs.tobytes()
    for pair in gradients:
        close(*pair, 1e-4)


@pytest.mark.parametrize("mode", ["sum", "mean", "sqrtn", "max"])
def test_a_giant_bag_among_small_ones_has_the_cpus_bits(mode, rng):
    weights = [] if mode == "max" else [rng.random(7000) + 1]
    (ours, theirs), *gradients = on_both(
        lambda ids, table, offsets, *more: F.embedding_bag(ids, table, offsets, *more, mode=mode, padding_idx=3),
        *(rng.integers(0, 40, 7000), numbers(40, 4), [0, 5, 5, 1030, 2054, 6990], *weights),
    )
    assert ours.tobytes() == theirs.tobytes()
    for pair in gradients:
        close(*pair, 1e-4)


class Mixed(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.bag, self.rows = nn.EmbeddingBag(9, 8), nn.EmbeddingBag(9, 8, sparse=True)
        self.tables = nn.EmbeddingBagCollection([(9, 8)], optimizer="sgd", learning_rate=0.5)
        self.quantized, self.lookahead = nn.QuantizedEmbeddingBag.from_float(self.bag), nn.RowConv(8, 2, "tanh")

    def forward(self, ids, weights):
        offsets = tensor([0, 2, 3, 6])
        pooled = [layer(ids, offsets[:-1], weights) for layer in (self.bag, self.rows, self.quantized)]
        x = sum(out.astype("float32") for out in (*pooled, self.tables(ids, offsets, weights)))
        out = self.lookahead(x)
        streamed, state = self.lookahead.step(x.unsqueeze(0), self.lookahead.initial_state(1))
        target = tensor(numbers(3, 8), "float32")
        losses = F.kl_div_with_logits(out, target), F.kl_div(out.detach(), target, log_target=True)
        return pooled[0], out, streamed, self.lookahead.flush(state), *losses


@pytest.mark.parametrize("twin", [False, True])
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_auto_cast_and_a_grad_scaler(half, level, twin, monkeypatch):
    monkeypatch.setattr(sys.modules["paddle.amp.auto_cast"], "_is_custom_device_bfloat16_supported", lambda: True)

    def step(enabled):
        paddle.seed(0)
        model, scaler = Mixed(), paddle.amp.GradScaler(enabled, 1024.0)
        optimizer, before = (
            paddle.optimizer.Momentum(0.5, parameters=model.parameters()),
            list(map(array, model.parameters())),
        )
        if enabled:
            model, optimizer = paddle.amp.decorate(model, optimizer, level, half)
        weights = tensor([1.0, 2, 0.5, 1, 1, 4], half if enabled else "float32")
        with paddle.amp.auto_cast(enabled, level=level, dtype=half):
            outs = model(tensor([1, 2, 3, 1, 5, 8]), weights)
        scaler.scale(outs[-2] * 8).backward()
        assert all(weight.grad is None or weight.grad.dtype == weight.dtype for weight in model.parameters())
        if level == "O1":
            scaler.step(optimizer)
        changes = [array(weight) - old for weight, old in zip(model.parameters(), before)]
        if level == "O2":  # Stock optimizers have no kernels for half types here, so the gradients stand in.
            scale = 1024 if scaler.is_enable() else 1
            changes = [
                change if weight.grad is None else array(weight.grad) / scale
                for weight, change in zip(model.parameters(), changes)
            ]
        return outs, changes

    with twins() if twin else warnings.catch_warnings():
        (outs, changes), (wide_outs, wide_changes) = step(True), step(False)
    table = "float32" if level == "O1" else half
    assert [out.dtype for out in outs] == [
        getattr(paddle, name) for name in (table, half, half, half, "float32", "float32")
    ]
    for ours, theirs in zip([*outs, *changes], [*wide_outs, *wide_changes]):
        close(ours, theirs, 4e-3 if half == "float16" else 3e-2)
    assert all(np.abs(change).max() > 0.01 for change in changes)


def test_master_gradients_leave_rows_alone():
    layer = nn.EmbeddingBag(4, 2, "sum", sparse=True)
    layer, _ = paddle.amp.decorate(layer, paddle.optimizer.SGD(1.0, layer.parameters()), "O2", master_grad=True)
    for row in (3, 1):
        with paddle.amp.auto_cast(level="O2"):
            out = layer(tensor([[row]]))
        out.backward(tensor([[1.0, 2.0]], "float16"))
    assert array(layer.weight.grad).tolist() == [[0, 0], [1, 2], [0, 0], [1, 2]]


def test_auto_cast_reaches_no_stock_op_in_a_twin_and_heeds_the_black_list():
    x, weight = tensor(numbers(9, 4), "float32"), tensor(numbers(3, 4), "float32")
    with twins():
        expected = F.row_conv(x, weight), F.kl_div_with_logits(x, -x)
        with paddle.amp.auto_cast(custom_black_list={"row_conv"}, level="O2"):
            actual = F.row_conv(x, weight), F.kl_div_with_logits(x, -x)
    assert list(map(bits, actual)) == list(map(bits, expected))


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("others", [DEVICE, "cpu"])
def test_a_cuda_graph_captures_only_calls_that_need_no_host(name, others):
    expected = train(name, DEVICE, others)[1]
    refusal = pytest.raises(ValueError, match="a CUDA graph cannot capture")
    with capturing_a_graph(), contextlib.nullcontext() if (name, others) == ("kl_div", DEVICE) else refusal:
        assert bits(train(name, DEVICE, others)[1]) == bits(expected)


def test_a_cpu_table_trains_under_a_backend_that_takes_no_host_tensors(monkeypatch):
    """As NCCL, for two ranks that have the same batch. The first rank's table holds ones."""

    def collective(act):
        def call(*arguments, **_):
            (value,) = [each for each in arguments if isinstance(each, paddle.Tensor)]
            assert where(value) == DEVICE
            act(value, *arguments)

        return call

    dist, group = paddle.distributed, paddle.distributed.collective.Group(0, 0, [0, 1])
    monkeypatch.setattr(
        dist, "broadcast", collective(lambda value, *_: value.set_value(np.ones(value.shape, "float32")))
    )
    monkeypatch.setattr(dist, "all_reduce", collective(lambda value, *_: value.set_value(2 * value.numpy())))
    monkeypatch.setattr(dist, "all_gather", collective(lambda value, gathered, *_: gathered.extend([value] * 2)))
    monkeypatch.setattr(dist.parallel_helper, "__parallel_ctx__clz__", object())
    monkeypatch.setattr(exchange, "world_size", lambda: 2)
    for tied in (False, True):
        with on_cpu():
            layer = nn.EmbeddingBag(3, 2, "sum", sparse=True)
        model = paddle.DataParallel(layer, types.SimpleNamespace(nranks=2), group=group)
        (model(put([[2]])).sum() + (layer.weight[0].sum() if tied else 0)).backward()
        paddle.optimizer.SGD(1.0, layer.parameters()).step()
        assert where(layer.weight) == "cpu" or tied
        assert layer.weight.numpy()[:, 0].tolist() == [1 - tied, 1, 0]


def test_a_pinned_batch_moves_to_the_card_without_a_wait():
    """The emulator has no pinned memory, so this is a stand-in."""
    pinned = mock.Mock(**{"place._equals.return_value": False, "place.is_cuda_pinned_place.return_value": True})
    tensors.moved_to(pinned, tensors.computing_place(pinned))
    place, blocking = pinned._copy_to.call_args.args
    assert DEVICE in str(place) and not blocking


@pytest.mark.parametrize("log_target", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "batchmean", "sum"])
def test_without_kernels_the_patched_kl_div_is_no_dearer_than_stock_paddles(reduction, log_target):
    def kernels_of(loss):
        x, y = put(numbers(4, 5), grad=True), put(numbers(4, 5) ** 2)
        paddle.amp.debugging.enable_operator_stats_collection()
        loss(x, y, reduction, log_target).backward()
        counts = paddle.base.core.get_low_precision_op_list()
        paddle.amp.debugging.disable_operator_stats_collection()
        return sum(
            int(number) for line in counts.values() for number in (line.split(",") if isinstance(line, str) else line)
        )

    with twins():
        assert 0 < kernels_of(F.kl_div) <= kernels_of(paddle.nn.functional.loss.kl_div)
