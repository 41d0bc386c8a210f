"""Sparse convolutions and BatchNorm, apart and fused."""

from dataclasses import replace
from functools import partial

import numpy as np
import oracles

from paddle_ext import sparse
from paddle_ext.sparse.nn import functional as SF

from .clouds import GRID, PLANE, SLAB, draw_cloud, flat, on_grid
from .sample import Sample, holding


def _groups(values, weight):
    return max(1, values.shape[-1] // max(1, weight.shape[-2]))


def _call_conv(call, grid, indices, values, weight, bias):
    return call(on_grid(indices, values, grid), weight, bias, groups=_groups(values, weight))


def _conv(op, variant, kernel, small, large_channels, call, oracle):
    """Channels are (in, out, groups)."""
    grid = GRID if len(kernel) == 3 else PLANE

    def draw(rng, large):
        cin, cout, groups = large_channels if large else small
        weight = rng.standard_normal((*kernel, cin // groups, cout)) / cin**0.5
        return draw_cloud(rng, large, cin, grid) | {"weight": weight, "bias": rng.standard_normal(cout)}

    def expected(indices, values, weight, bias):
        return oracle(indices, values, weight=weight, bias=bias, groups=_groups(values, weight))[1]

    return Sample(op, variant, draw, partial(_call_conv, call, grid), expected, ("values", "weight", "bias"))


def _transpose_like(x, weight, bias, groups):
    coarse = SF.max_pool3d(x, 3, 2, 1)
    return SF.conv3d_transpose(coarse, weight, bias, 2, 1, groups=groups, like=x)


def _transpose_like_oracle(indices, values, **parameters):
    coarse = oracles.max_pool3d(indices, values, GRID, 3, 2, [(1, 1)] * 3)[:2]
    sites = oracles.merge_duplicates(indices, values)[0]
    return oracles.conv3d_transpose(*coarse, GRID, stride=2, before=1, sites=sites, **parameters)


_UP = sparse.nn.Conv2DTranspose(1, 1, 1, stride=[2, 3], padding=[0, 1])


def _transpose_2d(x, weight, bias, groups):
    return holding(_UP, weight=weight, bias=bias)(x)


def _call_block(models, indices, values, weight, bias, scale, shift, mean, variance):
    model = models[weight.shape[-1]]
    holding(model[0], weight=weight, bias=bias)
    holding(model[1], weight=scale, bias=shift, _mean=mean, _variance=variance)
    return model(on_grid(indices, values))


def _block(relu):
    """Convolution, BatchNorm and perhaps ReLU, as the one kernel of `eval()`."""
    conv = partial(sparse.nn.SubmConv3D, 1, 1, 1) if relu else partial(sparse.nn.Conv3D, 1, 1, 1, stride=2)
    models = {n: sparse.nn.Sequential(conv(), sparse.nn.BatchNorm(n), *[sparse.nn.ReLU()] * relu) for n in (3, 75)}
    for model in models.values():
        model.eval()

    def draw(rng, large):
        cin, cout = (19, 75) if large else (2, 3)
        vectors = dict(zip(["scale", "shift", "mean", "variance"], rng.uniform(0.5, 2, (4, cout))))
        weight = rng.standard_normal((1, 3, 3, cin, cout)) / cin**0.5
        return draw_cloud(rng, large, cin) | {"weight": weight, "bias": rng.standard_normal(cout)} | vectors

    def oracle(indices, values, weight, bias, scale, shift, mean, variance):
        convolve = oracles.subm_conv3d if relu else partial(oracles.conv3d, stride=2)
        out = oracles.batch_norm(convolve(indices, values, GRID, weight, bias)[1], scale, shift, mean, variance)
        return np.maximum(out, 0) if relu else out

    # Half types round between the three; test_sparse_sequential.py holds them to the bits of the three apart.
    differentiable, call = ("values", "weight", "bias", "scale", "shift"), partial(_call_block, models)
    return Sample("Sequential", "relu" if relu else "strided", draw, call, oracle, differentiable, half_precision=False)


def _call_batch_norm(layers, training, indices, values, weight, bias, mean, variance):
    layer = holding(layers[values.shape[1]], weight=weight, bias=bias, _mean=mean * 1, _variance=variance * 1)
    layer.training = training
    return layer(on_grid(indices, values))


def _batch_norm(training):
    call = partial(_call_batch_norm, {channels: sparse.nn.BatchNorm(channels) for channels in (3, 75)}, training)

    def draw(rng, large):
        channels = 75 if large else 3
        parameters = dict(zip(["weight", "bias", "mean", "variance"], rng.uniform(0.5, 2, (4, channels))))
        return draw_cloud(rng, large, channels) | parameters

    def oracle(indices, values, weight, bias, mean, variance):
        statistics = () if training else (mean, variance)
        return oracles.batch_norm(oracles.merge_duplicates(indices, values)[1], weight, bias, *statistics)

    return Sample("BatchNorm", "train" if training else "eval", draw, call, oracle, ("values", "weight", "bias"))


_subm = partial(oracles.subm_conv3d, grid=GRID)


SAMPLES = [
    _batch_norm(True),
    _batch_norm(False),
    _conv("subm_conv3d", "plain", (3, 3, 3), (2, 1, 1), (19, 75, 1), SF.subm_conv3d, _subm),
    _conv("subm_conv3d", "depthwise", (1, 3, 5), (2, 2, 2), (37, 37, 37), SF.subm_conv3d, _subm),
    _conv(
        "subm_conv3d",
        "dilated",
        (3, 1, 3),
        (1, 2, 1),
        (5, 24, 1),
        partial(SF.subm_conv3d, dilation=2),
        partial(_subm, dilation=2),
    ),
    _conv(
        "conv3d",
        "strided-groups",
        (3, 2, 2),
        (2, 4, 2),
        (18, 57, 3),
        partial(SF.conv3d, stride=[2, 1, 3], padding=[1, 0, 0, 1, 2, 1]),
        partial(oracles.conv3d, grid=GRID, stride=[2, 1, 3], pairs=[(1, 0), (0, 1), (2, 1)]),
    ),
    _conv(
        "conv3d_transpose",
        "reached",
        (1, 2, 3),
        (2, 2, 1),
        (20, 10, 2),
        partial(SF.conv3d_transpose, stride=2, padding=[0, 0, 1], output_padding=1),
        partial(oracles.conv3d_transpose, fine=(3, 18, 33, 42), stride=2, before=np.array([0, 0, 1])),
    ),
    # In a half type, the pool would sum gradients that the convolution has rounded.
    replace(
        _conv("conv3d_transpose", "like", (3, 3, 3), (2, 1, 1), (6, 17, 1), _transpose_like, _transpose_like_oracle),
        half_precision=False,
    ),
    _conv(
        "subm_conv2d",
        "plain",
        (3, 5),
        (2, 1, 1),
        (19, 40, 1),
        SF.subm_conv2d,
        partial(flat, partial(_subm, grid=SLAB)),
    ),
    _conv(
        "conv2d",
        "strided-groups",
        (3, 2),
        (2, 4, 2),
        (18, 24, 3),
        partial(SF.conv2d, stride=[2, 3], padding=[1, 0, 2, 1]),
        partial(flat, partial(oracles.conv3d, grid=SLAB, stride=[1, 2, 3], pairs=[(0, 0), (1, 0), (2, 1)])),
    ),
    _conv(
        "Conv2DTranspose",
        "reached",
        (2, 3),
        (2, 2, 1),
        (20, 10, 1),
        _transpose_2d,
        partial(flat, partial(oracles.conv3d_transpose, fine=(3, 1, 80, 133), stride=[1, 2, 3], before=[0, 0, 1])),
    ),
    _block(relu=True),
    _block(relu=False),
]
