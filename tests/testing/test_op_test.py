"""The checker must catch wrong gradients."""

import numpy as np
import oracles
import paddle
import pytest

from paddle_ext.testing import OpTest


def case(forward, backward, dtype, expected=None):
    class Op(paddle.autograd.PyLayer):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, grad):
            return backward(ctx.saved_tensor()[0], grad)

    test, x = OpTest(), np.random.default_rng(0).standard_normal((6, 4)).astype(dtype)
    test.python_api, test.inputs, test.outputs = lambda x: Op.apply(x), {"x": x}, {"out": expected and expected(x)}
    return test


def normalise(x):
    return (x - x.mean(0)) / (x.var(0, unbiased=False) + 1e-5).sqrt()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
class TestChecker:
    def test_passes_a_right_op(self, dtype):
        test = case(paddle.sin, lambda x, g: g * x.cos(), dtype, np.sin)
        test.check_output()
        test.check_grad(["x"], "out")
        test.check_grad("x", ["out"], 1e-4, user_defined_grad_outputs=[np.ones((6, 4))])

    def test_catches_one_percent(self, dtype):
        with pytest.raises(
            AssertionError, match=r"input 'x' differs at index \(\d, \d\): the op gives .*, central differences give"
        ):
            case(paddle.sin, lambda x, g: 1.01 * g * x.cos(), dtype).check_grad(["x"], "out")

    def test_catches_a_zero_batch_norm_gradient(self, dtype):
        test = case(normalise, lambda x, g: 0 * g, dtype, oracles.batch_norm)
        test.check_output()
        with pytest.raises(AssertionError, match=r"the op gives -?0,"):
            test.check_grad(["x"], "out")

    def test_catches_an_upstream_gradient_in_the_wrong_order(self, dtype):
        with pytest.raises(AssertionError):
            case(lambda x: 2 * x, lambda x, g: 2 * g.flip(0), dtype).check_grad(["x"], "out")

    def test_catches_nan(self, dtype):
        with pytest.raises(AssertionError, match="nan"):
            case(lambda x: 2 * x, lambda x, g: g * float("nan"), dtype).check_grad(["x"], "out")

    def test_catches_wrong_outputs(self, dtype):
        for expected, message in ((np.cos, "output 'out' differs at index"), (np.ravel, "has shape")):
            with pytest.raises(AssertionError, match=message):
                case(paddle.sin, None, dtype, expected).check_output()


class TestClassAttributes(OpTest):
    python_api = paddle.nn.functional.row_conv

    def test_an_op_declared_on_the_class(self):
        x, weight = np.random.default_rng(0).standard_normal((2, 5, 3))
        self.inputs, self.attrs = {"X": x, "Filter": weight}, {"act": "tanh"}
        self.outputs = {"Out": oracles.row_conv(x, weight, act="tanh")}
        self.check_output()
        self.check_grad(["X", "Filter"], "Out")
