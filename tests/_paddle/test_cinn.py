"""GPU wheels compile `to_static` graphs with CINN. Its front end is forced on here, in a process that may crash."""

import contextlib
import sys
from unittest import mock

import models
import numpy as np
import paddle
import pytest
from helpers import close, run_python, tensor
from paddle.base.libpaddle import pir
from samples import SAMPLES

from paddle_ext._paddle.tensors import is_coo

pytestmark = pytest.mark.slow


def force_cinn():
    """It decomposes the graph and infers its symbolic shapes. The CPU wheel lacks the rest."""

    def infer_shapes(program):
        passes = pir.PassManager()
        pir.infer_symbolic_shape_pass(passes, program)
        passes.run(program)

    guard = paddle.base.framework.flag_guard
    paddle.base.framework.flag_guard = lambda name, value: (
        contextlib.nullcontext() if name == "FLAGS_use_cinn" else guard(name, value)
    )
    paddle.jit.api.infer_use_cinn_backend = lambda backend, _: backend.is_cinn()
    pir.reduce_as_sum_pass = pir.bind_symbolic_constraints = lambda *_: None
    pir.apply_cinn_pass = mock.Mock(side_effect=infer_shapes)


def among_stock_ops(reduction, log_target):
    def loss(x, y):
        return paddle.nn.functional.kl_div(x * 2, y, reduction, log_target) * 3

    return loss


def kl_div_of_changing_batches(full_graph):
    for reduction in ("batchmean", "mean", "sum", "none"):
        for log_target in (False, True):
            loss = among_stock_ops(reduction, log_target)
            specs = [paddle.static.InputSpec([None, 5], stop_gradient=stops) for stops in (False, True)]
            static = paddle.jit.to_static(loss, specs if full_graph else None, full_graph=full_graph)
            for batch in (8, 8, 3, 5):
                x, y = tensor(np.random.rand(batch, 5), "float32", grad=True), paddle.rand([batch, 5])
                outs = static(x, y), loss(x, y)
                close(*outs)
                close(*(paddle.grad(out.sum(), x)[0] for out in outs))


def one_sample(sample, full_graph):
    def drawn(large):
        arrays = sample.draw(np.random.default_rng(0), large)
        return {name: a.astype("float32") if a.dtype.kind == "f" else a for name, a in arrays.items()}

    def call(inputs):
        out = sample.call(**{names[place]: inputs[place] for place in range(len(names))})
        return (out.values() if is_coo(out) else out) * 2

    def run(static, arrays):
        out = static([tensor(a, grad=name in sample.differentiable) for name, a in arrays.items()])
        close(out, 2 * sample.oracle(**arrays), 1e-3)
        return out

    names = list(drawn(False))
    static = paddle.jit.to_static(call, full_graph=full_graph)
    if full_graph and ("indices" in "".join(names) or sample.op.endswith("devoxelize") or sample.op == "voxelize"):
        with pytest.raises(ValueError, match="pass backend=None"):
            run(static, drawn(False))
        return run(paddle.no_grad()(paddle.jit.to_static(call, full_graph=True, backend=None)), drawn(False))
    for large in (False, True, False):
        if not (out := run(static, drawn(large))).stop_gradient:
            out.sum().backward()


@pytest.mark.parametrize("full_graph", [False, True])
def test_every_op_is_captured_or_says_what_to_do(full_graph, tmp_path):
    run_python(__file__, full_graph, cwd=tmp_path, STRICT_MODE="0")


if __name__ == "__main__":
    force_cinn()
    kl_div_of_changing_batches(full := sys.argv[1] == "True")
    assert pir.apply_cinn_pass.called
    for each in {sample.op: sample for sample in SAMPLES}.values():
        one_sample(each, full)
    model = paddle.jit.to_static(models.UNet(), full_graph=True)
    model.eval()
    paddle.jit.save(model, "saved", list(model.specs))  # Saving compiles nothing.
