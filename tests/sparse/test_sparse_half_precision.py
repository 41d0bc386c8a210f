"""Sparse tensors of half types, for which Paddle itself lacks most kernels."""

import numpy as np
import oracles
import paddle
import pytest
from helpers import array, close, cloud, coo, run_python, tensor
from paddle.static import InputSpec

from paddle_ext import sparse
from paddle_ext.sparse import nn

GRID = (2, 3, 4, 5)
half_precision = pytest.mark.parametrize(("dtype", "step"), [("float16", 2**-10), ("bfloat16", 2**-7)])


def drawn(rng, dtype, channels=3):
    indices, values = cloud(rng, GRID, 40, channels)
    values = tensor(values, dtype, grad=True)
    return coo(indices, values, GRID, grad=True), indices, values


@half_precision
@pytest.mark.parametrize("converted", [False, True])
def test_batch_norm_keeps_its_parameters_type(rng, dtype, step, converted, backend):
    (x, _, values), layer = drawn(rng, dtype), nn.BatchNorm(3)
    if converted:
        layer.to(dtype=dtype)
    out, upstream = layer(x).values(), tensor(rng.standard_normal((40, 3)), dtype)
    out.backward(upstream)
    held = getattr(paddle, dtype if converted else "float32")
    assert out.dtype == values.grad.dtype == values.dtype and layer.weight.grad.dtype == layer._mean.dtype == held
    normalised = oracles.batch_norm(array(values))
    close(out, normalised, step)
    close(layer._mean, 0.1 * array(values).mean(0), step if converted else 1e-6)
    close(layer.weight.grad, (normalised * array(upstream)).sum(0), step if converted else 1e-5)


@half_precision
@pytest.mark.cpu_only(reason="the emulated device has no stock kernel to add two gradients of a half type")
def test_to_dense_and_two_branches_have_gradients(rng, dtype, step, backend):
    x, indices, values = drawn(rng, dtype)
    dense = sparse.add(nn.ReLU()(x), x).to_dense()
    dense.backward(tensor(np.ones(dense.shape), dtype))
    expected = np.zeros(dense.shape)
    expected[tuple(indices)] = array(values) * (1 + (array(values) > 0))
    close(dense, expected, 0)
    close(values.grad, 1 + (array(values) > 0), 0)


@half_precision
def test_the_way_back_onto_known_sites(rng, dtype, step, backend):
    (x, indices, _), weight = drawn(rng, dtype), tensor(rng.standard_normal((2, 2, 2, 3, 2)), dtype)
    coarse = nn.MaxPool3D(2)(x)
    out = nn.functional.conv3d_transpose(coarse, weight, stride=2, like=x)
    given = coarse.indices().numpy(), array(coarse.values())
    close(out.values(), oracles.conv3d_transpose(*given, GRID, array(weight), stride=2, sites=indices)[1], step)


def test_a_float32_convolution_refuses_half_values_outside_auto_cast(rng):
    with pytest.raises(TypeError, match="SubmConv3D: weight must be float16, got float32"):
        nn.SubmConv3D(3, 3, 3)(drawn(rng, "float16")[0])


class Block(paddle.nn.Layer):
    def __init__(self, dtype):
        super().__init__()
        self.conv, self.norm = nn.SubmConv3D(3, 4, 3).to(dtype=dtype), nn.BatchNorm(4)

    def forward(self, indices, values):
        x = sparse.sparse_coo_tensor(indices, values, [*GRID, 3])
        return nn.ReLU()(self.norm(self.conv(x))).to_dense()


@half_precision
def test_a_half_model_is_exported(rng, dtype, step, tmp_path):
    model, (_, indices, values) = Block(dtype), drawn(rng, dtype)
    model.eval()
    expected = model(tensor(indices), values)
    paddle.jit.save(model, str(tmp_path / "block"), [InputSpec([4, None], "int64"), InputSpec([None, 3], dtype)])
    close(paddle.jit.load(str(tmp_path / "block"))(tensor(indices), values.detach()), expected, 0)


def test_half_types_work_with_no_library_at_all():
    code = """
        import numpy as np, sparse.test_sparse_half_precision as tests
        for dtype, step in (("float16", 2**-10), ("bfloat16", 2**-7)):
            rng = np.random.default_rng(0)
            tests.test_batch_norm_keeps_its_parameters_type(rng, dtype, step, False, "composed")
            tests.test_to_dense_and_two_branches_have_gradients(rng, dtype, step, "composed")
            tests.test_the_way_back_onto_known_sites(rng, dtype, step, "composed")
    """
    run_python(code=code, PADDLE_EXT_BACKEND="composed")
