"""The loss that includes the last Linear."""

from functools import partial

import numpy as np
import oracles
import paddle
import pytest
from helpers import array, bits, close, isa, on_cpu, recording, tensor, threads
from native.standalone import host_isas
from paddle.distributed.fleet.utils import recompute

from paddle_ext._ops import kl_div as op
from paddle_ext.nn import _linear_distillation
from paddle_ext.nn.functional import js_div_with_logits, kl_div_with_logits, linear_distillation_loss
from paddle_ext.testing import OpTest


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(_linear_distillation, "_CHUNK_ROWS", 2)
    monkeypatch.setattr(_linear_distillation, "_CHUNK_LOGITS", 1)
    monkeypatch.setattr(op.product, "_LEAST_SLAB", 1)


def operands(rng, rows=(3, 5)):
    shapes = {"x": (*rows, 3), "weight": (3, 7), "teacher_x": (*rows, 4), "teacher_weight": (4, 7)}
    arrays = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
    return arrays | {"mask": rng.random(rows) < 0.7, "hard_labels": rng.integers(0, 7, rows)}


def two_heads(rng, rows=(3, 5)):
    return [tensor(a, grad=True) for a in list(operands(rng, rows).values())[:4]]


def expected_loss(x, weight, mask, hard_labels, beta=0, hard_weight=0, reduction="mean", **given):
    def logits(x, weight, prefix):
        z = x @ (weight.T if given.get("transpose_weight") else weight) + given.get(f"{prefix}bias", 0)
        return cap * np.tanh(z / cap) if (cap := given.get(f"{prefix}softcap")) else z

    student, kept, soft = logits(x, weight, ""), mask & (hard_labels != given.get("ignore_index", -100)), 0
    if "teacher_x" in given:
        teacher = logits(given["teacher_x"], given["teacher_weight"], "teacher_")
        soft = oracles.js_div_with_logits(student, teacher, beta, 2.0, "sum", kept)
    elif "ids" in given:
        soft = oracles.kl_div_with_top_k(student, given["ids"], given["log_probs"], 2.0, "sum", kept)
    hard = -np.take_along_axis(oracles.log_softmax(student[kept]), hard_labels[kept][:, None], 1).sum()
    return ((1 - hard_weight) * soft + hard_weight * hard) / (kept.sum() if reduction == "mean" else 1)


def tripled(ids=None, log_probs=None, **inputs):
    return 3 * linear_distillation_loss(**inputs, top_k=None if ids is None else (ids, log_probs), temperature=2.0)


REAL_HEAD = {"softcap": 1.5, "transpose_weight": True, "ignore_index": 2, "reduction": "sum"}
SETTINGS = [
    ("live", {}),
    ("live", {"beta": 0.4, "hard_weight": 0.25}),
    ("live", {"beta": 1}),
    ("live", {"hard_weight": 1}),
    ("live", {"beta": 0.7, "hard_weight": 0.5, "teacher_softcap": 0.8, **REAL_HEAD}),
    ("stored", {}),
    ("stored", {"hard_weight": 0.25, **REAL_HEAD}),
    ("none", {"hard_weight": 1, "softcap": 2.0}),
]


def inputs_for(teacher, settings, rng):
    arrays = operands(rng)
    arrays["hard_labels"][0, :3] = settings.get("ignore_index", -100)
    if teacher == "stored":
        arrays["ids"], arrays["log_probs"] = oracles.top_k(arrays["teacher_x"] @ arrays["teacher_weight"], 3, 2.0)
    if "softcap" in settings:
        arrays["bias"], arrays["teacher_bias"] = rng.standard_normal((2, 7))
    if settings.get("transpose_weight"):
        arrays |= {name: arrays[name].T.copy() for name in ("weight", "teacher_weight")}
    return {name: a for name, a in arrays.items() if teacher == "live" or "teacher" not in name}


@pytest.mark.cpu_only
@pytest.mark.parametrize(("teacher", "settings"), SETTINGS)
def test_the_loss_and_its_gradients(backend, teacher, settings, rng):
    case = OpTest()
    case.python_api, case.inputs = partial(tripled, **settings), inputs_for(teacher, settings, rng)
    case.outputs = {"out": 3 * np.array(expected_loss(**case.inputs, **settings))}
    case.check_output()
    case.check_grad([name for name in ("x", "weight", "bias") if name in case.inputs], "out")


def loss_and_gradients(arrays, settings, capture=lambda call: call):
    def call(inputs):
        return tripled(**dict(zip(arrays, inputs)), **settings)

    inputs = [tensor(a, grad=name in ("x", "weight", "bias")) for name, a in arrays.items()]
    (loss := capture(call)(inputs)).backward()
    return [loss, *(value.grad for value in inputs if not value.stop_gradient)]


@pytest.mark.parametrize(("teacher", "settings"), SETTINGS)
def test_a_full_graph_agrees(teacher, settings, rng):
    arrays = inputs_for(teacher, settings, rng)
    captured = loss_and_gradients(arrays, settings, partial(paddle.jit.to_static, full_graph=True))
    for actual, expected in zip(captured, loss_and_gradients(arrays, settings), strict=True):
        close(actual, expected, 1e-10)


@pytest.mark.gpu_only
@pytest.mark.parametrize(("teacher", "settings"), SETTINGS)
def test_a_gpu_agrees(teacher, settings, rng):
    results = loss_and_gradients(arrays := inputs_for(teacher, settings, rng), settings)
    with on_cpu():
        for actual, expected in zip(results, loss_and_gradients(arrays, settings), strict=True):
            close(actual, expected, 1e-10)


@pytest.mark.parametrize("label", [-1, -5, 7])
def test_a_full_graph_refuses_a_bad_label(label, rng):
    def cross_entropy(x, weight, labels):
        return linear_distillation_loss(x, weight, hard_labels=labels, hard_weight=1.0)

    with pytest.raises(IndexError):
        paddle.jit.to_static(cross_entropy, full_graph=True)(*two_heads(rng, [2])[:2], tensor([0, label]))


@pytest.mark.parametrize("graph", [None, "default", "full"])
def test_only_the_student_learns_and_dropped_rows_are_never_read(graph, rng):
    arrays = operands(rng)
    expected, dropped = expected_loss(**arrays, beta=0.5, hard_weight=0.5), ~arrays["mask"]
    arrays["x"][dropped], arrays["teacher_x"][dropped], arrays["hard_labels"][dropped] = np.nan, np.nan, -7
    inputs = [tensor(a, grad=a.dtype.kind == "f") for a in arrays.values()]
    with recording(op, "multiply") as calls:
        loss = (paddle.jit.to_static(mixed_loss, full_graph=graph == "full") if graph else mixed_loss)(*inputs)
    loss.backward()
    close(loss, 2 * expected, 1e-10)
    assert graph == "full" or max(args[0].shape[0] for args, _ in calls) == 2
    assert np.isfinite(array(inputs[1].grad)).all() and not array(inputs[0].grad)[dropped].any()
    assert all(value.grad is None or not array(value.grad).any() for value in inputs[2:4])


def mixed_loss(x, weight, teacher_x, teacher_weight, mask, labels):
    return 2 * linear_distillation_loss(
        x, weight, teacher_x, teacher_weight, 0.5, 2.0, mask, hard_labels=labels, hard_weight=0.5
    )


@pytest.mark.cpu_only
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("trained", [(0,), (1,), (0, 1)])
def test_it_trains_as_the_unfused_loss_does(backend, dtype, trained, rng):
    arrays = list(operands(rng).values())[:4]
    ours = [tensor(a, dtype, grad=place in trained) for place, a in enumerate(arrays)]
    theirs = [tensor(array(value), grad=True) for value in ours]
    for _ in range(2):
        linear_distillation_loss(*ours).backward()
        kl_div_with_logits(theirs[0] @ theirs[1], theirs[2] @ theirs[3]).backward()
    for place in trained:
        assert ours[place].grad.dtype == ours[place].dtype
        close(ours[place].grad, theirs[place].grad, 1e-5 if dtype == "float32" else 1e-2)


@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_classes_that_a_bias_masks(backend, beta, rng):
    x, weight, teacher_x, teacher_weight = two_heads(rng)
    bias = tensor([0, 0, -np.inf, 0, 0, -1e4, 0], "float64")
    ours = linear_distillation_loss(x, weight, teacher_x, teacher_weight, beta, bias=bias, teacher_bias=bias)
    theirs = js_div_with_logits(x @ weight + bias, teacher_x @ teacher_weight + bias, beta)
    for actual, expected in zip(*([loss, *paddle.grad(loss, [x, weight])] for loss in (ours, theirs))):
        close(actual, expected, 1e-10)


def unfused(x, weight, teacher_x, teacher_weight):
    return kl_div_with_logits(x @ weight, teacher_x @ teacher_weight)


def with_a_hook(loss, x, weight, *teacher):
    out = loss(x, weight, *teacher)
    out.register_hook(lambda grad: grad * 5)
    weight.register_hook(lambda grad: grad + 1)
    out.backward()
    return x.grad, weight.grad


def one_at_a_time(loss, x, weight, *teacher):
    out = loss(x, weight, *teacher)
    alone = paddle.grad(out, [x], retain_graph=True)
    assert weight.grad is None
    return *alone, *paddle.grad(2 * out, [x, weight])


def recomputed(loss, x, weight, *teacher, use_reentrant):
    recompute(lambda x: loss(x.tanh(), weight, *teacher), x, use_reentrant=use_reentrant).backward()
    return x.grad, weight.grad


def tied(loss, x, weight, *teacher):
    (loss(x * weight[:, 0], weight, *teacher) + loss(x, weight, *teacher)).backward()
    return x.grad, weight.grad


@pytest.mark.parametrize(
    "use", [with_a_hook, one_at_a_time, tied, *(partial(recomputed, use_reentrant=each) for each in (False, True))]
)
def test_autograd_treats_it_as_it_does_the_unfused_loss(backend, use):
    results = [use(loss, *two_heads(np.random.default_rng(0))) for loss in (linear_distillation_loss, unfused)]
    for ours, theirs in zip(*results, strict=True):
        close(ours, theirs, 1e-10)


def test_a_loss_scale_beyond_float16_reaches_a_float16_weight(rng):
    x, weight, *teacher = (tensor(array(value) / 8, "float16", grad=True) for value in two_heads(rng))
    (plain,) = paddle.grad(linear_distillation_loss(x, weight, *teacher), [weight])
    (scaled,) = paddle.grad(linear_distillation_loss(x, weight, *teacher) * 2.0**21, [weight])
    close(array(scaled) / 2**21, plain, 1e-6)


@pytest.mark.parametrize("rows", [0, 3])
def test_no_kept_rows_give_zeros(backend, rows, rng):
    (x, weight, *others), bias = two_heads(rng, [rows]), tensor(np.ones(7), grad=True)
    loss = linear_distillation_loss(x, weight, *others, mask=tensor(np.zeros(rows, bool)), bias=bias)
    loss.backward()
    assert float(loss) == 0 and not any(array(value.grad).any() for value in (x, weight, bias))


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 130, 17), (263, 37, 531), (19, 4500, 70)])
def test_products_are_right_and_have_the_same_bits_everywhere(shape, dtype, rng):
    rows, depth, columns = shape
    wide = "float64" if dtype == "float64" else "float32"
    a, bias = (tensor(rng.standard_normal(each), wide) for each in ((rows, depth), columns))
    b = tensor(rng.standard_normal((depth, columns)), dtype)
    exact = array(a).astype("float64") @ array(b)

    def products():
        total = op.plus_product(op.plus_product(None, a.T, b), a.T, b)
        return op.multiply(a, b, False), op.multiply(a, tensor(array(b).T, dtype), True, bias, 30.0), total

    for actual, expected in zip(first := products(), (exact, 30 * np.tanh((exact + array(bias)) / 30), 2 * exact)):
        close(array(actual) / depth**0.5, expected / depth**0.5, 1e-12 if dtype == "float64" else 1e-5)
    for setting in (threads(1), threads(5), *map(isa, host_isas()[1:])):
        with setting:
            assert list(map(bits, products())) == list(map(bits, first))


def test_the_whole_loss_has_the_same_bits_everywhere(rng):
    settings = SETTINGS[4][1]
    arrays = {
        n: a.astype("float32") if a.dtype.kind == "f" else a for n, a in inputs_for("live", settings, rng).items()
    }
    digests = set()
    for setting in (threads(1), threads(5), *map(isa, host_isas()[1:])):
        with setting:
            digests.add(tuple(map(bits, loss_and_gradients(arrays, settings))))
    assert len(digests) == 1


NO_TEACHER = {"teacher_x": None, "teacher_weight": None}
TOP_K = np.zeros((3, 5, 2), "int64"), np.full((3, 5, 2), -1.0)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"hard_labels": np.full((3, 5), 7)}, IndexError, r"hard_labels holds 7 in a kept row, outside \[0, 7\)"),
        ({"hard_labels": np.full((3, 5), -1)}, IndexError, "hard_labels holds -1"),
        ({"hard_labels": None}, ValueError, "hard_weight = 0.5 needs hard_labels"),
        ({"teacher_weight": np.ones((4, 6))}, ValueError, r"teacher_weight must have shape \[4, 7\]"),
        ({"transpose_weight": True}, ValueError, r"weight must have shape \[classes, 3\]"),
        ({"teacher_bias": np.ones(6)}, ValueError, r"teacher_bias must have shape \[7\]"),
        ({"mask": np.full((3, 5), 2)}, ValueError, "mask must hold only 0 and 1, got 2"),
        ({"softcap": 0}, ValueError, "softcap must be in"),
        ({"reduction": "none"}, ValueError, "reduction must be one of 'mean', 'sum', got 'none'"),
        ({"teacher_x": None}, ValueError, "teacher_weight needs teacher_x"),
        (NO_TEACHER, ValueError, "hard_weight = 0.5 needs top_k, or teacher_x and teacher_weight"),
        ({"top_k": TOP_K}, ValueError, "top_k takes the teacher's place, but teacher_x was given too"),
        ({"top_k": TOP_K, "beta": 0.5, **NO_TEACHER}, ValueError, "top_k needs beta = 0, got 0.5"),
        ({"top_k": TOP_K[0], **NO_TEACHER}, TypeError, "top_k must be a pair"),
        ({"top_k": TOP_K, **NO_TEACHER}, ValueError, "ids holds 0 twice in one row"),
    ],
)
def test_bad_arguments(change, error, message, rng):
    def given(value):
        return tuple(map(tensor, value)) if isinstance(value, tuple) else tensor(value) if np.ndim(value) else value

    with pytest.raises(error, match=f"linear_distillation_loss: {message}"):
        linear_distillation_loss(**{name: given(a) for name, a in (operands(rng) | change).items()}, hard_weight=0.5)


def test_a_second_pass_to_the_weight_and_a_second_derivative_raise(rng):
    loss = linear_distillation_loss(*two_heads(rng))
    loss.backward(retain_graph=True)
    with pytest.raises((RuntimeError, OSError), match="only once"):
        loss.backward()
    heads = two_heads(rng)
    with pytest.raises((NotImplementedError, OSError), match="no second derivative"):
        paddle.grad(linear_distillation_loss(*heads), heads[1], create_graph=True)
