import numpy as np
import oracles
import paddle
import pytest
from helpers import array, bits, close, tensor
from hypothesis import given, settings
from hypothesis import strategies as st
from paddle.jit.sot.utils import min_graph_size_guard
from paddle.nn.functional.loss import kl_div as stock_kl_div

from paddle_ext import nn
from paddle_ext.nn.functional import kl_div, kl_div_with_logits

INF = float("inf")


def with_gradients(loss, input, label, dtype="float32", **options):
    input, label = tensor(input, dtype, grad=True), tensor(label, dtype, grad=True)
    out = loss(input, label, label_grad=True, **options)
    out.sum().backward()
    return array(out), array(input.grad), array(label.grad)


def test_label_gradient_is_opt_in(backend):
    close(np.hstack(with_gradients(kl_div, [-1.0], [-0.5], log_target=True)), [0.30327, -0.60653, 0.90980])
    for loss in (kl_div, kl_div_with_logits, nn.KLDivLoss()):
        input, label = tensor([-1.0, -2.0], grad=True), tensor([0.5, 0.1], grad=True)
        loss(input, label).backward()
        assert label.grad is None and input.grad is not None


@pytest.mark.parametrize("input", [-1.0, -INF])
@pytest.mark.parametrize(("label", "log_target"), [(0.0, False), (-0.5, False), (-INF, True)])
def test_an_absent_label_gives_zeros(backend, input, label, log_target):
    assert not np.hstack(with_gradients(kl_div, [input], [label], log_target=log_target)).any()


def test_infinite_and_nan_losses(backend):
    out = kl_div(tensor([-INF, -INF, -1.0, np.nan]), tensor([-1.0, -500.0, np.nan, -1.0]), "none", True)
    close(out, [INF, INF, np.nan, np.nan])


def test_batchmean_with_an_unknown_batch_size(rng):
    specs = [paddle.static.InputSpec([None, 3], "float32") for _ in range(2)]
    static = paddle.jit.to_static(paddle.nn.KLDivLoss("batchmean"), specs, full_graph=True)
    input, label = rng.random((2, 5, 3), np.float32)
    close(static(tensor(input), tensor(label)), oracles.kl_div(input, label, "batchmean"))


def test_the_fourth_argument_may_be_the_old_name():
    close(paddle.nn.functional.kl_div(tensor([-1.0]), tensor([0.5]), "sum", "my_loss"), 0.5 * (np.log(0.5) + 1))


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    shape=st.lists(st.integers(1, 9), max_size=4),
    dtypes=st.tuples(*[st.sampled_from(["float32", "float64"])] * 2),
    reduction=st.sampled_from(["none", "sum", "mean", "batchmean", None]),
    log_target=st.booleans(),
    seed=st.integers(0, 999),
)
def test_the_patch_gives_what_stock_paddle_does(shape, dtypes, reduction, log_target, seed):
    rng = np.random.default_rng(seed)
    arrays = np.array(3 * rng.standard_normal(shape)), np.array(rng.standard_normal(shape) * (rng.random(shape) > 0.2))
    results = []
    for loss in (paddle.nn.functional.kl_div, stock_kl_div):
        input, label = (tensor(a, dtype, grad=True) for a, dtype in zip(arrays, dtypes))
        out = loss(input, label, reduction, log_target)
        (out * 3).sum().backward()
        assert label.grad is None or not array(label.grad).any()
        results.append((out, input.grad))
    for ours, theirs in zip(*results):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        close(ours, theirs, 1e-4 if "float32" in dtypes else 1e-12)


@pytest.mark.parametrize("loss", [kl_div, kl_div_with_logits])
@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_a_half_teacher_meets_a_float32_student(backend, rng, loss, half):
    input, label = tensor(rng.random((3, 50)), "float32", grad=True), tensor(rng.random((3, 50)), half, grad=True)
    out = loss(input, label, label_grad=True)
    out.backward()
    assert (out.dtype, label.grad.dtype) == (paddle.float32, label.dtype)
    close(out, getattr(oracles, loss.__name__)(array(input), array(label)))


@pytest.mark.parametrize("classes", [7, 5000])
def test_huge_logits(backend, rng, classes):
    input, label = rng.uniform(-1e4, 1e4, (2, 4, classes)).astype("float32")
    out, input_grad, _ = with_gradients(kl_div_with_logits, input, label, reduction="none")
    close(out, oracles.kl_div_with_logits(input, label, reduction="none"))
    close(
        input_grad, np.exp(oracles.log_softmax(input.astype(float))) - np.exp(oracles.log_softmax(label.astype(float)))
    )


@pytest.mark.parametrize("masked", [-INF, float(np.finfo("float32").min)])
@pytest.mark.parametrize("in_both", [False, True])
def test_classes_without_probability(backend, rng, masked, in_both):
    input, label = rng.standard_normal((2, 3, 6000)).astype("float32")
    label[:, :4500] = masked
    input[:, :4500] = masked if in_both else input[:, :4500]
    out, input_grad, label_grad = with_gradients(kl_div_with_logits, input, label, temperature=0.5)
    close(out, oracles.kl_div_with_logits(input, label, 0.5))
    assert np.isfinite(input_grad).all() and np.isfinite(label_grad).all() and not label_grad[:, :4500].any()


def test_a_finite_logit_that_overflows_under_the_temperature_is_not_a_mask(backend):
    student, teacher = [[0, 1, float(np.finfo("float32").min)]], [[1.0, 0, -200]]
    out, input_grad, _ = with_gradients(kl_div_with_logits, student, teacher, temperature=0.5)
    close([out, *input_grad[0]], [2 * np.tanh(1), -2 * np.tanh(1), 2 * np.tanh(1), 0])


@pytest.mark.parametrize("log_target", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "batchmean", "sum"])
def test_a_graph_is_about_as_small_as_stock_paddles(reduction, log_target):
    """So default to_static runs the same small losses eagerly, where a label that is not detached gets no gradient."""

    def loss(student, teacher):
        return paddle.nn.functional.kl_div(student, teacher, reduction, log_target)

    student, teacher = tensor([[-1.0, -2.0]], grad=True), tensor([[0.5, 0.25]], grad=True)
    with min_graph_size_guard(10):
        paddle.jit.to_static(loss)(student, teacher).backward()
    assert teacher.grad is None and student.grad is not None


@pytest.mark.parametrize(("label", "log_target"), [([0.0, 0.5], False), ([-INF, np.log(0.5)], True)])
def test_edges_with_a_constant_label(backend, label, log_target):
    input = tensor([-INF, -1.0], grad=True)
    loss = kl_div(input, tensor(label, "float32"), "sum", log_target)
    loss.backward()
    close([loss.item(), *input.grad.tolist()], [0.5 * (1 + np.log(0.5)), 0, -0.5])


def test_rows_with_infinities_and_nan(backend):
    input = [[0, -INF], [0, -INF], [-INF, -INF], [0, 1], [np.nan, 0], [0, 0]]
    label = [[0, 0], [0, -1e4], [0, 0], [-INF, -INF], [0, 0], [0, np.nan]]
    out, input_grad, _ = with_gradients(kl_div_with_logits, input, label, reduction="none")
    close(out, [INF, INF, INF, 0, np.nan, np.nan])
    close([input_grad[0, 0], *input_grad[3]], [0.5, 0, 0])


@pytest.mark.parametrize("dtype", ["bool", "int64", "float32"])
def test_dropped_rows_are_never_read(backend, dtype):
    input, label = [[0.0, 1.0], [np.nan, INF]], [[1.0, 0.0], [np.nan, 0.0]]
    out, *grads = with_gradients(kl_div_with_logits, input, label, mask=tensor([1, 0], dtype))
    close(out, np.tanh(0.5))
    assert all(grad[0].all() and not grad[1].any() for grad in grads)
    nothing = with_gradients(kl_div_with_logits, input, label, mask=tensor([0, 0], dtype))
    assert not any(part.any() for part in nothing)


@pytest.mark.parametrize("classes", [10, 1000, 150_000])
@pytest.mark.parametrize("shift", [0, 100])
def test_nearly_equal_distributions_do_not_cancel(backend, rng, classes, shift):
    label = (2 * rng.standard_normal((4, classes))).astype("float32")
    input = (label + shift + 1e-3 * rng.standard_normal(label.shape)).astype("float32")
    expected = oracles.kl_div_with_logits(input, label, reduction="none")
    assert expected.max() < 2e-6
    np.testing.assert_allclose(
        array(kl_div_with_logits(tensor(input), tensor(label), reduction="none")), expected, rtol=5e-3
    )
    assert float(kl_div_with_logits(tensor(label), tensor(label))) == 0


@pytest.mark.parametrize("shape", [(0, 5), (3, 0)])
def test_empty_logits(backend, shape):
    assert float(kl_div_with_logits(paddle.zeros(shape), paddle.zeros(shape))) == 0


def test_a_row_does_not_depend_on_its_batch(rng):
    input, label = (tensor(rng.standard_normal((9, 5003)), "float32") for _ in range(2))
    alone = kl_div_with_logits(input[4], label[4], reduction="none")
    assert bits(kl_div_with_logits(input, label, reduction="none")[4]) == bits(alone)


@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_the_input_may_be_overwritten_before_the_backward_pass(device, shape):
    x = tensor(np.full(shape, -1.0), grad=True)
    loss = kl_div(y := x * 1, tensor(np.full(shape, 0.25)), "sum")
    y.scale_(2)
    loss.backward()
    close(x.grad, np.full(shape, -0.25))
