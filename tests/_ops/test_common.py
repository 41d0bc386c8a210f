"""What holds for every op."""

import hashlib
import re

import emulated_gpu
import numpy as np
import paddle
import pytest
from helpers import ROOT, array, bits, close, isa, leaf, on_cpu, recording, tensor, threads, twins
from native.standalone import host_isas
from paddle.jit.dy2static.pir_partial_program import PartialProgramLayer
from paddle.jit.sot.opcode_translator.executor.executor_cache import OpcodeExecutorCache
from samples import SAMPLES

import paddle_ext
from paddle_ext._ops import kernels
from paddle_ext._paddle.tensors import is_coo, is_eager
from paddle_ext.testing import OpTest

every_sample = pytest.mark.parametrize("sample", SAMPLES, ids=str)
differentiable_samples = pytest.mark.parametrize("sample", [s for s in SAMPLES if s.differentiable], ids=str)


def draw(sample, dtype, large=False, index_dtype="int64"):
    arrays = sample.draw(np.random.default_rng(0), large)
    kinds = {"f": dtype, "i": index_dtype}
    return {name: a.astype(kinds.get(a.dtype.kind, a.dtype)) for name, a in arrays.items()}


def dense(out):
    return out.values() if out.is_sparse() else out


def forward_and_backward(sample, arrays, call=None, dtype=None, wanted=None):
    """The output, then the wanted gradients of Σ out·r."""
    wanted = sample.differentiable if wanted is None else wanted
    inputs = {n: leaf(a, dtype if a.dtype.kind == "f" else None, grad=n in wanted) for n, a in arrays.items()}
    out = dense((call or sample.call)(**inputs))
    if wanted:
        out.backward(tensor(np.random.default_rng(1).integers(-8, 9, out.shape) / 8, out.dtype))
    return [out, *(inputs[name].grad for name in wanted)]


def close_in_norm(actual, expected, tolerance):
    for ours, theirs in zip(map(array, actual), map(array, expected), strict=True):
        assert ours.shape == theirs.shape
        assert np.abs(ours - theirs).max() <= tolerance * np.abs(theirs).max()


@every_sample
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_op_test(sample, dtype, device):
    case = OpTest()
    case.python_api, case.inputs = sample.call, draw(sample, dtype)
    case.outputs = {"out": sample.oracle(**case.inputs)}
    case.check_output()
    if sample.differentiable:
        # A quantised table computes in float32 whatever it is given.
        if sample.op.startswith("Quantized"):
            case.inputs = draw(sample, "float32")
        case.check_grad(sample.differentiable, "out")


@every_sample
def test_large_ragged_input_matches_the_oracle(sample, backend):
    arrays = draw(sample, "float64", large=True, index_dtype="int32")
    out = forward_and_backward(sample, arrays, wanted=())[0]
    close(out, sample.oracle(**arrays), 1e-10 if out.dtype == paddle.float64 else 1e-5)


@differentiable_samples
@pytest.mark.parametrize("large", [False, True])
def test_back_ends_agree_on_gradients(sample, large, device):
    """The twins are differentiated by Paddle, so this also checks the kernels' gradients at a large size."""
    arrays = draw(sample, "float64", large)
    native = forward_and_backward(sample, arrays)
    single = forward_and_backward(sample, draw(sample, "float32", large))
    with on_cpu(), twins():
        composed = forward_and_backward(sample, arrays)
    close_in_norm(native, composed, 1e-11 if native[0].dtype == paddle.float64 else 1e-5)
    close_in_norm(single, composed, 3e-5)
    assert [g.is_selected_rows() for g in native] == [g.is_selected_rows() for g in composed]


@pytest.mark.gpu_only
@every_sample
def test_a_gpu_runs_its_own_kernels_and_repeats_itself(sample):
    arrays = draw(sample, "float32", large=True)
    emulated_gpu.take_counts()
    first = forward_and_backward(sample, arrays)
    assert emulated_gpu.take_counts().launches > 0
    assert list(map(bits, forward_and_backward(sample, arrays))) == list(map(bits, first))
    with on_cpu():
        close_in_norm(first, forward_and_backward(sample, arrays), 3e-5)


@differentiable_samples
def test_each_gradient_alone_is_the_same(sample, device):
    arrays = draw(sample, "float32")
    together = forward_and_backward(sample, arrays)[1:]
    for name, expected in zip(sample.differentiable, together):
        alone = forward_and_backward(sample, arrays, wanted=[name])[1]
        assert bits(alone) == bits(expected)


@pytest.mark.parametrize("sample", [s for s in SAMPLES if s.half_precision], ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 2e-3), ("bfloat16", 1.6e-2)])
def test_half_types_accumulate_in_float32(sample, dtype, tolerance, backend):
    arrays = draw(sample, "float32", large=True)
    arrays = {n: array(tensor(a, dtype)).astype("float32") if a.dtype.kind == "f" else a for n, a in arrays.items()}
    # Duplicate sites are summed first. That must not round, or two roundings could meet.
    arrays |= {name: np.round(arrays[name] * 8) / 8 for name in ("values", "other") if name in arrays}
    wide, half = forward_and_backward(sample, arrays), forward_and_backward(sample, arrays, dtype=dtype)
    assert half[0].dtype == (paddle.float32 if half[0].ndim == 0 else getattr(paddle, dtype))
    for ours, theirs in zip(half, wide):
        ours, theirs = (array(paddle.to_tensor(t.numpy())) for t in (ours, theirs))
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=max(1e-7, 1e-5 * np.abs(theirs).max()))


@pytest.mark.parametrize(
    ("sample", "dtype"),
    [(s, dtype) for s in SAMPLES for dtype in ["float32", "float64", *["float16", "bfloat16"] * s.half_precision]],
    ids=str,
)
def test_same_bits_at_any_thread_count_and_instruction_set(sample, dtype):
    arrays = draw(sample, "float64", large=True)

    def digest():
        return [hashlib.sha1(bits(t)).hexdigest() for t in forward_and_backward(sample, arrays, dtype=dtype)]

    expected = digest()
    for count in (1, 2, 3, 16) if dtype == "float32" else (5,):
        with threads(count):
            assert digest() == expected
    for name in host_isas()[1:]:
        with isa(name):
            assert digest() == expected


@every_sample
def test_baseline_is_close(sample):
    arrays = draw(sample, "float32", large=True)
    expected = forward_and_backward(sample, arrays)
    with isa("baseline"):
        close_in_norm(forward_and_backward(sample, arrays), expected, 3e-5)


@every_sample
def test_strided_inputs_and_gradients(sample):
    def strided(value):
        return paddle.stack([value, value], -1)[..., 0] if value.ndim and value.dtype != paddle.uint8 else value

    def call(**inputs):
        in_place = "max_norm" in sample.variant or sample.op == "EmbeddingBagCollection"
        out = dense(sample.call(**{n: v if in_place and v.ndim == 2 else strided(v) for n, v in inputs.items()}))
        return out.T.contiguous().T if out.ndim == 2 else out

    arrays = draw(sample, "float32")
    close_in_norm(forward_and_backward(sample, arrays, call), forward_and_backward(sample, arrays), 0)


def wanted_in_a_graph(sample):
    """On a plug-in device, Paddle cannot differentiate a graph of stock ops such as concat."""
    return sample.differentiable if sample.captured or paddle.get_device() == "cpu" else ()


def then_a_stock_op(call, inputs, is_sparse):
    """No closure, in which tracing cannot resume after an eager call."""
    out = call(**inputs)
    return (out.values() if is_sparse else out) * 2


@every_sample
def test_default_to_static_trains(sample, device):
    arrays = draw(sample, "float32")
    is_sparse = sample.call(**{name: tensor(a) for name, a in arrays.items()}).is_sparse()

    def run(function):
        wanted = wanted_in_a_graph(sample) if sample.captured else None
        return forward_and_backward(sample, arrays, lambda **x: function(sample.call, x, is_sparse), wanted=wanted)

    OpcodeExecutorCache().clear()  # After 20 traces of one function, Paddle gives up on it.
    with recording(PartialProgramLayer, "sot_call") as graphs, recording(kernels, "call") as ops:
        actual = run(paddle.jit.to_static(then_a_stock_op))
    close_in_norm(actual, run(then_a_stock_op), 1e-6)
    assert graphs
    if sample.captured:
        assert not any(is_eager(given) for inputs, _ in ops for given in inputs)


@every_sample
def test_full_graph_with_dynamic_sizes(sample, backend):
    arrays = draw(sample, "float32")
    names = list(arrays)

    def call(inputs):
        # Paddle cannot differentiate its own values() in a graph, so this reads the values that our layers kept.
        return graph_values(sample.call(**dict(zip(names, inputs))))

    fixed = {"weight", "bias", "mean", "variance", "scale", "shift", "first", "second", "packed"}
    specs = [
        paddle.static.InputSpec(
            a.shape
            if name in fixed
            else [len(a), None]
            if "indices" in name
            else [None] * max(1, a.ndim - 1) + [*a.shape[1:][-1:]],
            str(a.dtype),
            stop_gradient=name not in sample.differentiable,
        )
        for name, a in arrays.items()
    ]
    static = paddle.jit.to_static(call, [specs], full_graph=True)
    # Nor can it differentiate past a sparse tensor once the graph has an in-place op, as BatchNorm's update is.
    wanted = () if str(sample) in ("with_values-plain", "BatchNorm-train") else wanted_in_a_graph(sample)
    actual = forward_and_backward(sample, arrays, lambda **inputs: static(list(inputs.values())), wanted=wanted)
    close_in_norm(actual, forward_and_backward(sample, arrays, wanted=wanted), 1e-5)


@paddle.jit.not_to_static
def graph_values(out):
    return paddle_ext.sparse._object.split("out", out)[1] if is_coo(out) else out


@differentiable_samples
def test_a_second_backward_pass_accumulates_or_raises(sample, backend):
    arrays = draw(sample, "float64")
    inputs = {name: leaf(a, grad=name in sample.differentiable) for name, a in arrays.items()}
    loss, first = dense(sample.call(**inputs)).square().sum(), inputs[sample.differentiable[0]]
    loss.backward(retain_graph=True)
    once = array(first.grad)
    if backend == "composed" and {"indices", "features"} & set(arrays):
        with pytest.raises((RuntimeError, OSError), match="only once"):
            loss.backward()
    else:
        loss.backward()
        close(first.grad, 2 * once, 1e-12)


@differentiable_samples
def test_second_derivative_raises(sample):
    arrays = draw(sample, "float64")
    inputs = {name: tensor(a, grad=name in sample.differentiable) for name, a in arrays.items()}
    leaf = inputs[sample.differentiable[0]]
    with pytest.raises((NotImplementedError, OSError, RuntimeError), match=r"second derivative|any grad op"):
        (grad,) = paddle.grad(dense(sample.call(**inputs)).square().sum(), leaf, create_graph=True)
        (grad.square().sum() + leaf.sum()).backward()


def test_every_public_op_has_samples_and_a_row_in_the_determinism_table():
    modules = (
        paddle_ext.nn,
        paddle_ext.nn.functional,
        paddle_ext.sparse,
        paddle_ext.sparse.nn,
        paddle_ext.sparse.nn.functional,
    )
    public = {name for module in modules for name in module.__all__ if callable(getattr(module, name))}
    table = (ROOT / "docs" / "determinism.md").read_text()
    rows = [set(re.findall(r"`(\w+)`", line.split("|")[1])) for line in table.splitlines() if line.startswith("| `")]
    assert set().union(*rows) == public - {"load_spconv"}
    assert all(row & {"linear_distillation_loss", *(sample.op for sample in SAMPLES)} for row in rows)
