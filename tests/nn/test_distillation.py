"""js_div_with_logits and kl_div_with_top_k at their edges."""

import numpy as np
import oracles
import pytest
import torch
from helpers import array, close, tensor
from test_kl_div import with_gradients

from paddle_ext.nn.functional import js_div_with_logits, kl_div_with_logits, kl_div_with_top_k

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


def top_k_loss(input, ids, log_probs, dtype="float32", **options):
    """By row, and the gradient of the sum."""
    student = tensor(input, "float32", grad=True)
    out = kl_div_with_top_k(student, tensor(ids, "int64"), tensor(log_probs, dtype), reduction="none", **options)
    out.sum().backward()
    return array(out), array(student.grad)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 3e-3), ("bfloat16", 2e-2)])
@pytest.mark.parametrize("masked", [None, -INF, -1e9])
def test_listing_every_class_gives_the_full_divergence(backend, rng, dtype, tolerance, masked):
    input, label = 2 * rng.standard_normal((2, 20, 300))
    expected = oracles.kl_div_with_logits(input, label, 2.0, "none")
    slopes = (np.exp(oracles.log_softmax(input / 2)) - np.exp(oracles.log_softmax(label / 2))) / 2
    padded = input if masked is None else np.pad(input, [(0, 0), (0, 5)], constant_values=masked)
    out, grad = top_k_loss(padded, *oracles.top_k(label, 300, 2.0), dtype, temperature=2.0)
    close(out, expected, tolerance)
    close(grad[:, :300], slopes, tolerance)


@pytest.mark.parametrize(("classes", "k"), [(10, 1), (1000, 20), (70_000, 300)])
def test_top_k_is_zero_where_the_student_agrees_and_accurate_near_it(backend, rng, classes, k):
    label = (3 * rng.standard_normal((2, classes))).astype("float32")
    ids, log_probs = oracles.top_k(label, k)
    out, grad = top_k_loss(label + 8, ids, log_probs)
    assert 0 <= out.min() <= out.max() < 1e-8 and np.abs(grad).max() < 1e-5
    input = (label + 1e-2 * rng.standard_normal(label.shape)).astype("float32")
    expected = oracles.kl_div_with_top_k(input, ids, log_probs, reduction="none")
    np.testing.assert_allclose(top_k_loss(input, ids, log_probs)[0], expected, rtol=1e-2)


@pytest.mark.parametrize("lead", [20, 200, 1e4])
def test_a_confident_students_rest_is_summed(backend, lead):
    out, grad = top_k_loss([[lead, 0, 0]], [[0]], [[np.log(0.9)]])
    close(out, [0.9 * np.log(0.9) + 0.1 * (np.log(0.05) + lead)])
    close(grad, [[0.1, -0.05, -0.05]])


def test_top_k_rows_with_unused_slots_infinities_and_nan(backend):
    half = np.log(0.5)
    rows = [  # The logits, ids, log-probabilities and loss.
        ([0, 0, 0], [1, 1], [0, -INF], np.log(3)),
        ([0, 0, 0], [-1, 99], [np.nan, -INF], 0),
        ([0, -INF, 0], [1, 0], [half, half], INF),
        ([0, -INF, -INF], [0, -1], [half, 0], INF),
        ([0, 0, np.nan], [0, 1], [half, half], np.nan),
        ([0, 0, 0], [0, 1], [np.nan, half], np.nan),
        ([np.nan, INF, 0], [7, 7], [1, 1], 0),
    ]
    *inputs, expected = zip(*rows)
    out, grad = top_k_loss(*inputs, mask=tensor([1] * 6 + [0]))
    close(out, expected)
    close(grad[[0, 1, 6]], [[1 / 3, -2 / 3, 1 / 3], [0, 0, 0], [0, 0, 0]])


@pytest.mark.parametrize(("shape", "k"), [((0, 5), 2), ((2, 5), 0), ((5,), 0)])
def test_top_k_with_no_rows_or_no_slots(backend, shape, k):
    out, grad = top_k_loss(np.ones(shape), *np.zeros((2, *shape[:-1], k)))
    assert out.shape == shape[:-1] and np.abs(out).sum() + np.abs(grad).sum() < 1e-6


@pytest.mark.parametrize(
    ("ids", "probabilities", "error", "message"),
    [
        ([69_999, 3, 69_999], [0.1] * 3, ValueError, "ids holds 69999 twice in one row"),
        ([0, 70_000, 1], [0.1] * 3, IndexError, r"ids holds 70000, outside \[-1, 70000\)"),
        ([0, -2, 1], [0.1] * 3, IndexError, "ids holds -2"),
        ([0, 1, 2], [0.5, 0.5, 0.01], ValueError, "log_probs has a row whose probabilities sum to 1.01"),
        ([0, 1, 2], [INF, 0.5, 0.5], ValueError, "log_probs has a row whose probabilities sum to inf"),
        ([0, 1], [0.1] * 3, ValueError, r"log_probs must have shape \[1, 2\]"),
    ],
)
def test_a_bad_teacher(backend, ids, probabilities, error, message):
    with pytest.raises(error, match=f"kl_div_with_top_k: {message}"):
        top_k_loss(np.zeros((1, 70_000)), [ids], np.log([probabilities]))
