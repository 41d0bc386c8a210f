"""The sparse ops that have no parameters."""

from dataclasses import replace
from functools import partial

import numpy as np
import oracles

from paddle_ext import sparse

from .clouds import GRID, PLANE, SLAB, draw_cloud, flat, on_grid
from .sample import Sample


def _call_unary(call, grid, indices, values):
    return call(on_grid(indices, values, grid))


def _unary(op, call, oracle, grid=GRID, variant="plain"):
    def draw(rng, large):
        return draw_cloud(rng, large, 37 if large else 2, grid)

    return Sample(op, variant, draw, partial(_call_unary, call, grid), oracle, ("values",))


def _pool(op, oracle):
    layer = getattr(sparse.nn, op)(3, 2, 1)
    if op.endswith("3D"):
        return _unary(op, layer, lambda **x: oracle(**x, grid=GRID, kernel=3, stride=2, pairs=[(1, 1)] * 3)[1])
    window = {"grid": SLAB, "kernel": [1, 3, 3], "stride": 2, "pairs": [(0, 0), (1, 1), (1, 1)]}
    return _unary(op, layer, lambda **x: flat(oracle, **x, **window)[1], PLANE)


def _to_dense(channels_first, grid):
    def oracle(indices, values):
        dense = oracles.densify(indices, values, grid)[0]
        return np.moveaxis(dense, -1, 1) if channels_first else dense

    call = partial(sparse.to_dense, channels_first=channels_first)
    return _unary("to_dense", call, oracle, grid, "first" if channels_first else "last")


def _call_prune(indices, values):
    x = on_grid(indices, values)
    return sparse.prune(x, x.indices()[3].astype("int64") % 3 > 0)


def _prune():
    def oracle(indices, values):
        sites, values = _merged(indices, values)
        return values[sites[3] % 3 > 0]

    return replace(_unary("prune", None, oracle), call=_call_prune)


def _call_join(how, grid, indices, values, other_indices, other):
    x, y = on_grid(indices, values, grid), on_grid(other_indices, other, grid)
    return sparse.concat([x, y]) if how == "concat" else getattr(sparse, how)(x, y)


def _join(how, same_sites):
    grid = GRID if same_sites or how == "add" else PLANE

    def draw(rng, large):
        first, second = (draw_cloud(rng, large, 37 if large else 2, grid) for _ in range(2))
        return first | {"other_indices": (first if same_sites else second)["indices"], "other": second["values"]}

    def oracle(indices, values, other_indices, other):
        return oracles.join((indices, values), (other_indices, other), grid, how)[1]

    variant = "same" if same_sites else "apart"
    return Sample(how, variant, draw, partial(_call_join, how, grid), oracle, ("values", "other"))


def _call_hard_voxelize(limits, points):
    return sparse.hard_voxelize(points, *limits)[0]


def _hard_voxelize():
    limits = [0.5, 0.25, 1.0], [-1, -1, -1, 1, 2, 1], 3, 50

    def draw(rng, large):
        return {"points": (rng.integers(-18, 18, (6000, 7) if large else (16, 4)) + 0.5) / 16}

    def oracle(points):
        return oracles.hard_voxelize(points, *limits)[0]

    return Sample("hard_voxelize", "plain", draw, partial(_call_hard_voxelize, limits), oracle, ("points",))


def _call_voxelize(size, bounds, reduce, back, points, features):
    x, rows = sparse.voxelize([points[:5], points[5:]], size, bounds, features, reduce)
    return sparse.devoxelize(x, rows) if back else x


def _voxelize(reduce, back):
    size, bounds = [0.5, 0.5, 1.0], [-1, -1, -1, 1, 2, 1]
    call = partial(_call_voxelize, size, bounds, reduce, back)

    def draw(rng, large):
        count = 6000 if large else 16
        return {
            "points": rng.integers(-70, 70, (count, 4)) / 64,
            "features": rng.standard_normal((count, 37 if large else 2)),
        }

    def oracle(points, features):
        _, values, rows = oracles.voxelize([points[:5], points[5:]], size, bounds, features, reduce)
        return values[rows] * (rows >= 0)[:, None] if back else values

    return Sample("devoxelize" if back else "voxelize", reduce, draw, call, oracle, ("features",))


def _call_interpolate(grid, indices, values, positions):
    return sparse.interpolate(on_grid(indices, values, grid), positions)


def _interpolate(grid):
    def draw(rng, large):
        cloud = draw_cloud(rng, large, 37 if large else 2, grid)
        near = cloud["indices"].T[rng.integers(0, len(cloud["values"]), 900 if large else 9)].astype(float)
        near[:, 1:] += rng.integers(-4, 8, near[:, 1:].shape) / 4  # Exact in every type.
        return cloud | {"positions": near}

    def oracle(indices, values, positions):
        return oracles.interpolate(*_merged(indices, values), positions)

    return Sample("interpolate", f"{len(grid) - 1}d", draw, partial(_call_interpolate, grid), oracle, ("values",))


def _call_pool_points(reduce, indices, cells, features):
    like = on_grid(indices, indices[:1].T.astype("float32"))
    return sparse.pool_points(features, sparse.find_rows(like, cells), like, reduce)


def _pool_points(reduce):
    def draw(rng, large):
        cloud = draw_cloud(rng, large, 1)
        cells = cloud["indices"].T[rng.integers(0, len(cloud["values"]), 3000 if large else 16)]
        cells[::3, 3] -= 1
        return {
            "indices": cloud["indices"],
            "cells": cells,
            "features": rng.standard_normal((len(cells), 70 if large else 2)),
        }

    def oracle(indices, cells, features):
        sites, _ = _merged(indices, indices.T)
        return oracles.pool_points(features, oracles.find_rows(sites, cells), sites.shape[1], reduce)

    return Sample("pool_points", reduce, draw, partial(_call_pool_points, reduce), oracle, ("features",))


_merged = oracles.merge_duplicates


SAMPLES = [
    _to_dense(True, GRID),
    _to_dense(False, PLANE),
    _prune(),
    _hard_voxelize(),
    _unary("sparse_coo_tensor", lambda x: x, lambda **x: _merged(**x)[1]),
    _unary("ReLU", sparse.nn.ReLU(), lambda **x: np.maximum(_merged(**x)[1], 0)),
    _unary("with_values", lambda x: sparse.with_values(x, x.values() * 2), lambda **x: 2 * _merged(**x)[1]),
    *(_pool(f"MaxPool{rank}D", oracles.max_pool3d) for rank in (2, 3)),
    *(_pool(f"AvgPool{rank}D", oracles.avg_pool3d) for rank in (2, 3)),
    _unary("GlobalAvgPool3D", sparse.nn.GlobalAvgPool3D(), partial(oracles.global_pool, batch=GRID[0], reduce=np.mean)),
    _unary("GlobalMaxPool3D", sparse.nn.GlobalMaxPool3D(), partial(oracles.global_pool, batch=GRID[0], reduce=np.max)),
    *(_join(how, same) for how in ("add", "subtract", "multiply", "concat") for same in (False, True)),
    *(_voxelize(reduce, back=False) for reduce in ("mean", "max", "sum")),
    _voxelize("mean", back=True),
    *map(_interpolate, (GRID, PLANE)),
    *map(_pool_points, ("mean", "max", "sum")),
]
