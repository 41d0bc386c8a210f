"""js_div_with_logits at its edges, and the loss that includes the last Linear."""

import numpy as np
import oracles
import paddle
import pytest
import torch
from helpers import array, close, recording, tensor
from test_kl_div import with_gradients

from paddle_ext._ops import kl_div as op
from paddle_ext.nn import _linear_distillation
from paddle_ext.nn.functional import js_div_with_logits, kl_div_with_logits, linear_distillation_loss
from paddle_ext.testing import OpTest

INF = float("inf")
BETAS = [1e-4, 0.3, 0.5, 0.999, 1.0]


def torch_gradients(input, label, beta):
    """For finite logits."""
    leaves = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in (input, label)]
    log_q, log_p = (leaf.log_softmax(-1) for leaf in leaves)
    log_m = log_p if beta == 1 else torch.logaddexp(np.log(beta) + log_p, np.log1p(-beta) + log_q)
    of_q, of_p = ((side.exp() * (side - log_m)).sum() for side in (log_q, log_p))
    loss = of_q if beta == 1 else beta * of_p + (1 - beta) * of_q
    return [grad.numpy() for grad in torch.autograd.grad(loss, leaves)]


def test_beta_0_is_the_kl_divergence_and_1_its_reverse(backend, rng):
    student, teacher = (tensor(rng.standard_normal((3, 9))) for _ in range(2))
    close(js_div_with_logits(student, teacher, 0), kl_div_with_logits(student, teacher), 0)
    close(js_div_with_logits(student, teacher, 1), kl_div_with_logits(teacher, student), 1e-12)


@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize(("classes", "spread"), [(7, 1e4), (5000, 1e4), (300, 60)])
def test_huge_logits(backend, rng, beta, classes, spread):
    input, label = rng.uniform(-spread, spread, (2, 4, classes)).astype("float32")
    out, *grads = with_gradients(js_div_with_logits, input, label, beta=beta, reduction="none")
    expected = oracles.js_div_with_logits(input, label, beta, reduction="none")
    np.testing.assert_allclose(out, expected, rtol=1e-4, atol=1e-16)  # Below that, the oracle is noise.
    for ours, theirs in zip(grads, torch_gradients(input, label, beta)):
        close(ours, theirs, 5e-3 if beta == 1 else 2e-5)


@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize("masked", [-INF, float(np.finfo("float32").min)])
def test_classes_without_probability(backend, rng, beta, masked):
    input, label = rng.standard_normal((2, 3, 6000)).astype("float32")
    input[:, :4500], label[:, 0 if beta == 1 else 2500 : 4000 if beta == 1 else 5000] = masked, masked
    out, *grads = with_gradients(js_div_with_logits, input, label, beta=beta, temperature=0.5, reduction="sum")
    np.testing.assert_allclose(out, oracles.js_div_with_logits(input, label, beta, 0.5, "sum"), rtol=1e-4)
    for ours, theirs in zip(grads, torch_gradients(2 * input.clip(-1e3), 2 * label.clip(-1e3), beta)):
        close(ours, 2 * theirs)


@pytest.mark.parametrize("beta", [0.5, 1.0])
def test_rows_with_infinities_nan_and_a_mask(backend, beta):
    input = [[0, -INF], [0, -1e4], [0, 1], [np.nan, 0], [0, 0], [np.nan, INF]]
    label = [[-INF, 0], [0, -INF], [-INF, -INF], [0, 0], [0, np.nan], [np.nan, 0]]
    options = {"beta": beta, "reduction": "none", "mask": tensor([1, 1, 1, 1, 1, 0])}
    out, *grads = with_gradients(js_div_with_logits, input, label, **options)
    close(out, [INF if beta == 1 else np.log(2), INF if beta == 1 else 0, 0, np.nan, np.nan, 0])
    assert not any(grad[[2, 5]].any() for grad in grads)


@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize(("classes", "shift"), [(10, 0), (1000, 100), (70_000, 0)])
def test_nearly_equal_distributions_do_not_cancel(backend, rng, beta, classes, shift):
    label = (2 * rng.standard_normal((2, classes))).astype("float32")
    input = (label + shift + 1e-3 * rng.standard_normal(label.shape)).astype("float32")
    out = js_div_with_logits(tensor(input), tensor(label), beta, reduction="none")
    np.testing.assert_allclose(array(out), oracles.js_div_with_logits(input, label, beta, reduction="none"), rtol=5e-3)
    assert float(js_div_with_logits(tensor(label), tensor(label), beta)) == 0


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(_linear_distillation, "_CHUNK_ROWS", 4)
    monkeypatch.setattr(_linear_distillation, "_CHUNK_LOGITS", 1)


def operands(rng, rows=(3, 5)):
    shapes = {"x": (*rows, 3), "weight": (3, 7), "teacher_x": (*rows, 4), "teacher_weight": (4, 7)}
    arrays = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
    return arrays | {"mask": rng.random(rows) < 0.7, "hard_labels": rng.integers(0, 7, rows)}


def expected_loss(x, weight, teacher_x, teacher_weight, mask, hard_labels, beta, hard_weight):
    soft = oracles.js_div_with_logits(x @ weight, teacher_x @ teacher_weight, beta, 2.0, "mean", mask)
    hard = -np.take_along_axis(oracles.log_softmax(x[mask] @ weight), hard_labels[mask][:, None], 1).mean()
    return (1 - hard_weight) * soft + hard_weight * hard


@pytest.mark.usefixtures("backend", "small_chunks")
@pytest.mark.parametrize(("beta", "hard_weight"), [(0, 0), (0.4, 0.25), (1, 0), (0, 1)])
def test_the_linear_loss_and_its_gradients(beta, hard_weight, rng):
    case, settings = OpTest(), {"beta": beta, "hard_weight": hard_weight}
    case.python_api = lambda **inputs: 3 * linear_distillation_loss(**inputs, temperature=2.0, **settings)
    case.inputs = operands(rng)
    case.outputs = {"out": 3 * np.array(expected_loss(**case.inputs, **settings))}
    case.check_output()
    case.check_grad(["x", "weight"], "out")


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("graph", [None, "default", "full"])
def test_only_the_student_learns_and_dropped_rows_are_never_read(graph, rng):
    arrays = operands(rng)
    expected, dropped = expected_loss(**arrays, beta=0.5, hard_weight=0.5), ~arrays["mask"]
    arrays["x"][dropped], arrays["teacher_x"][dropped], arrays["hard_labels"][dropped] = np.nan, np.nan, -100
    inputs = [tensor(a, grad=a.dtype.kind == "f") for a in arrays.values()]
    with recording(op, "from_logits") as calls:
        loss = (paddle.jit.to_static(mixed_loss, full_graph=graph == "full") if graph else mixed_loss)(*inputs)
    loss.backward()
    close(loss, 2 * expected, 1e-10)
    assert graph == "full" or max(args[0].shape[0] for args, _ in calls) == 4
    assert np.isfinite(array(inputs[1].grad)).all() and not array(inputs[0].grad)[dropped].any()
    assert all(value.grad is None or not array(value.grad).any() for value in inputs[2:4])


def mixed_loss(x, weight, teacher_x, teacher_weight, mask, labels):
    return 2 * linear_distillation_loss(
        x, weight, teacher_x, teacher_weight, 0.5, 2.0, mask, hard_labels=labels, hard_weight=0.5
    )


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("trained", [(0,), (1,), (0, 1)])
def test_it_trains_as_the_unfused_loss_does(dtype, trained, rng):
    arrays = list(operands(rng).values())[:4]
    ours = [tensor(a, dtype, grad=place in trained) for place, a in enumerate(arrays)]
    theirs = [tensor(array(value), grad=True) for value in ours]
    for _ in range(2):
        linear_distillation_loss(*ours).backward()
        kl_div_with_logits(theirs[0] @ theirs[1], theirs[2] @ theirs[3]).backward()
    for place in trained:
        assert ours[place].grad.dtype == ours[place].dtype
        close(ours[place].grad, theirs[place].grad, 1e-5 if dtype == "float32" else 1e-2)


@pytest.mark.parametrize("rows", [0, 3])
def test_no_kept_rows_give_zeros(rows, rng):
    x, weight, *others = (tensor(a, grad=True) for a in list(operands(rng, [rows]).values())[:4])
    loss = linear_distillation_loss(x, weight, *others, mask=tensor(np.zeros(rows, bool)))
    loss.backward()
    assert float(loss) == 0 and not array(weight.grad).any() and not array(x.grad).any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"hard_labels": np.full((3, 5), 7)}, IndexError, r"hard_labels holds 7 in a kept row, outside \[0, 7\)"),
        ({"hard_labels": None}, ValueError, "hard_weight = 0.5 needs hard_labels"),
        ({"teacher_weight": np.ones((4, 6))}, ValueError, r"teacher_weight must have shape \[4, 7\]"),
        ({"mask": np.full((3, 5), 2)}, ValueError, "mask must hold only 0 and 1, got 2"),
    ],
)
def test_bad_arguments(change, error, message, rng):
    inputs = {name: None if a is None else tensor(a) for name, a in (operands(rng) | change).items()}
    with pytest.raises(error, match=f"linear_distillation_loss: {message}"):
        linear_distillation_loss(**inputs, hard_weight=0.5)


def test_a_second_backward_pass_raises(rng):
    loss = linear_distillation_loss(*(tensor(a, grad=True) for a in list(operands(rng).values())[:4]))
    loss.backward(retain_graph=True)
    with pytest.raises((RuntimeError, OSError), match="only once"):
        loss.backward()
