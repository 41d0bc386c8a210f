"""Outputs of many sizes, freed in any order, keep their values. It needs only the installed package, on any Paddle."""

import numpy as np
import paddle

import paddle_ext
from paddle_ext.nn import functional as F

rng, live, one = np.random.default_rng(0), [], paddle.ones([1, 256])
table = paddle_ext.nn.EmbeddingBag(50, 256, "sum", sparse=True, weight_attr=paddle.nn.initializer.Constant(0))
optimizer, uses = paddle.optimizer.SGD(1.0, parameters=table.parameters()), np.zeros(50)
# Rows of 1 KiB: first 128 KiB and eight times 64 KiB, and then sizes on both sides of the least that is recycled.
for step, rows in enumerate([128, *[64] * 8, 128, *rng.integers(1, 600, 150).tolist()]):
    live.append((step, F.row_conv(paddle.full([rows, 256], float(step)), one)))
    if step >= 8:
        del live[rng.integers(len(live))]
    ids = rng.integers(0, 50, (rows, 2))
    table(paddle.to_tensor(ids)).sum().backward()
    uses += np.bincount(ids.ravel(), minlength=50)
    if step % 2:
        optimizer.step()
        optimizer.clear_grad()
    assert all((out.numpy() == value).all() for value, out in live), step
assert (table.weight.numpy() == -uses[:, None]).all()
