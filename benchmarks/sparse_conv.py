"""Sparse layers on generated scans. Every step has fresh coordinates, so each contender builds its maps anew."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from case import Framework, Step, case, noise

Cloud = tuple[np.ndarray, list[int]]
"""Sorted sites, [points, 4], and the grid."""

Spec = tuple[int, ...]
"""(in, out, stride) is a 3×3×3 convolution, submanifold at stride 1. (width,) is a BatchNorm, and () a ReLU."""


def occupied(points: np.ndarray, size: float) -> Cloud:
    cells = ((points - points.min(0)) / size).astype(np.int64)[:, ::-1]
    grid = [1, *(cells.max(0) + 1).tolist()]
    return np.stack(np.unravel_index(np.unique(np.ravel_multi_index((0, *cells.T), grid)), grid), 1), grid


def street(steps: int = 3000) -> Cloud:
    """A spinning 64-beam scanner, 2 m above a road between uneven walls."""
    azimuth, pitch = np.meshgrid(np.linspace(0, 2 * np.pi, steps), np.radians(np.linspace(-20, 4, 64)))
    wall = np.random.default_rng(0).uniform(12, 60, 40)[(azimuth / (2 * np.pi) * 39).astype(int)]
    reach = np.minimum(wall, np.where(pitch < 0, -2 / np.tan(pitch), np.inf)) + 0.03 * noise(64, steps)
    return occupied(
        np.stack([np.cos(azimuth), np.sin(azimuth), np.tan(pitch)], -1).reshape(-1, 3) * reach.reshape(-1, 1), 0.1
    )


def room(side: int = 100) -> Cloud:
    """The six faces of a room, densely and a little noisily scanned."""
    rng = np.random.default_rng(0)
    points = rng.random((40 * side**2, 3))
    points[np.arange(len(points)), rng.integers(0, 3, len(points))] = rng.integers(0, 2, len(points))
    return occupied(points * side + 0.3 * rng.standard_normal(points.shape), 1)


def weights(cin: int, cout: int) -> np.ndarray:
    return noise(3, 3, 3, cin, cout) / np.float32(6 * cin) ** 0.5


def paddle_layer(nn: Any, spec: Spec) -> Any:
    if len(spec) < 3:
        return nn.BatchNorm(*spec) if spec else nn.ReLU()
    conv = (nn.SubmConv3D if spec[2] == 1 else nn.Conv3D)(*spec[:2], 3, spec[2], 1)
    conv.weight.set_value(weights(*spec[:2]))
    return conv


def spconv_layer(torch: Any, spconv: Any, spec: Spec) -> Any:
    if len(spec) < 3:
        return torch.nn.BatchNorm1d(*spec) if spec else torch.nn.ReLU()
    kind, key = (spconv.SubMConv3d, str(spec[1])) if spec[2] == 1 else (spconv.SparseConv3d, None)
    conv = kind(*spec[:2], 3, spec[2], 1, bias=False, indice_key=key)
    conv.weight.data = torch.tensor(weights(*spec[:2])).movedim(-1, 0).contiguous()
    return conv


def network(contender: str, cloud: Callable[[], Cloud], specs: list[Spec], train: bool) -> Step:
    framework, (sites, grid) = Framework(contender), cloud()
    features = framework.tensor(noise(len(sites), specs[0][0]))
    indices = framework.tensor(np.ascontiguousarray(sites.T if framework.is_paddle else sites, np.int32))
    if framework.is_paddle:
        sparse = importlib.import_module("paddle_ext.sparse" if contender == "ours" else "paddle.sparse")
        net = getattr(sparse.nn, "Sequential", framework.module.nn.Sequential)(
            *(paddle_layer(sparse.nn, spec) for spec in specs)
        )
    else:
        spconv = importlib.import_module("spconv.pytorch")
        spconv.ops.get_current_stream = int  # Its CPU backward asks for a CUDA stream, which it does not use.
        net = spconv.SparseSequential(*(spconv_layer(framework.module, spconv, spec) for spec in specs))

    net.train() if train else net.eval()

    def step() -> list[Any]:
        x = features.detach()
        with framework.module.set_grad_enabled(train):
            if framework.is_paddle:
                x.stop_gradient = not train
                out = net(
                    sparse.sparse_coo_tensor(indices.clone(), x, [*grid, x.shape[1]], stop_gradient=not train)
                ).values()
            else:
                out = net(spconv.SparseConvTensor(x.requires_grad_(train), indices.clone(), grid[1:], 1)).features
        if not train:
            return [out]
        trained = [net[0].weight, *[net[0].bias] * (len(specs[0]) == 1)]
        weight_grad = framework.gradients(framework.loss(out, out.detach()), [*trained, x])[0]
        return [out, weight_grad if framework.is_paddle else weight_grad.movedim(0, -1)]

    return step


BACKBONE: list[Spec] = [
    layer
    for conv in [(4, 16, 1), (16, 16, 1), (16, 32, 2), *[(32, 32, 1)] * 2, (32, 64, 2), *[(64, 64, 1)] * 2]
    for layer in (conv, conv[1:2], ())
]


def birds_eye(contender: str) -> Step:
    framework, (sites, grid) = Framework(contender), occupied(street()[0][:, :0:-1] / [4, 4, 80], 1)
    features = framework.tensor(noise(len(sites), 128))
    if contender == "spconv":
        indices = framework.tensor(sites.astype(np.int32))
        x = importlib.import_module("spconv.pytorch").SparseConvTensor(features, indices, grid[1:], 1)
        return lambda: [x.dense()]
    if contender == "paddle":
        x = framework.module.sparse.sparse_coo_tensor(sites.T, features, [*grid, 128])
        return lambda: [x.to_dense().transpose([0, 4, 1, 2, 3]).contiguous()]
    sparse = importlib.import_module("paddle_ext.sparse")
    x = sparse.sparse_coo_tensor(sites.T, features, [*grid, 128])
    return lambda: [sparse.to_dense(x, channels_first=True)]


def stock_point_ops(paddle: Any, sites: Any, grid: list[int]) -> dict[str, Callable[..., Any]]:
    """The point-voxel functions as users write them from stock ops, for sorted sites."""
    strides = paddle.to_tensor(np.cumprod([1, *grid[:0:-1]])[::-1].copy())
    keys = (sites * strides).sum(1)
    corners = paddle.to_tensor([[0, *corner] for corner in np.ndindex(2, 2, 2)])

    def find_rows(cells: Any) -> Any:
        wanted = (cells * strides).sum(-1)
        rows = paddle.searchsorted(keys, wanted).clip(max=len(keys) - 1)
        found = (paddle.gather(keys, rows) == wanted) & ((cells >= 0) & (cells < paddle.to_tensor(grid))).all(-1)
        return paddle.where(found, rows, paddle.full_like(rows, -1))

    def pool_points(features: Any, rows: Any) -> Any:
        sums = paddle.index_add(paddle.zeros([len(keys), features.shape[1]]), rows, 0, features)
        return sums / paddle.bincount(rows, minlength=len(keys)).clip(min=1).astype("float32").unsqueeze(1)

    def interpolate(values: Any, positions: Any) -> Any:
        shifted = positions - paddle.to_tensor([0, 0.5, 0.5, 0.5])
        cells = shifted.floor().astype("int64").unsqueeze(1) + corners
        rows = find_rows(cells.reshape([-1, 4]))
        shares = (1 - (shifted.unsqueeze(1) - cells.astype("float32")).abs()).prod(-1)
        shares = shares * (rows >= 0).reshape([-1, 8]).astype("float32")
        picked = paddle.gather(values, rows.clip(min=0)).reshape([-1, 8, values.shape[1]])
        return paddle.bmm((shares / shares.sum(1, keepdim=True)).unsqueeze(1), picked).squeeze(1)

    return {"find_rows": find_rows, "pool_points": pool_points, "interpolate": interpolate}


def point_op(contender: str, name: str) -> Step:
    """Between a scan's points and its voxels of 20 cm."""
    framework, points = Framework(contender), street()[0][:, :0:-1].astype("float32")
    sites, grid = occupied(points, 2)
    positions = np.insert((points - points.min(0))[:, ::-1] / 2 + 0.25, 0, 0, axis=1)
    cells = positions.astype("int64")
    rows = np.searchsorted(np.ravel_multi_index(sites.T, grid), np.ravel_multi_index(cells.T, grid))
    values, features = noise(len(sites), 32), noise(len(points), 32)
    arrays = {"find_rows": [cells], "pool_points": [features, rows], "interpolate": [values, positions]}[name]
    arguments = [framework.tensor(array) for array in arrays]
    if contender == "paddle":
        function = stock_point_ops(framework.module, framework.tensor(sites), grid)[name]
        return lambda: [function(*arguments)]
    sparse = importlib.import_module("paddle_ext.sparse")
    x = sparse.sparse_coo_tensor(sites.T, values, [*grid, 32])
    if name == "pool_points":
        return lambda: [sparse.pool_points(*arguments, x).values()]
    return lambda: [getattr(sparse, name)(x, arguments[-1])]


THIN_STREET = partial(street, 150)
CASES = [
    *(
        case(f"batch_norm.{task}{suffix}", shape, network, ("paddle", "spconv"), cloud, [(width,)], task == "train")
        for suffix, shape, cloud, width in (
            ("", "street, 64", street, 64),
            (".small", "2,000 points, 32", partial(street, 32), 32),
        )
        for task in ("eval", "train")
    ),
    case("sparse_tensor.to_dense", "street from above, 128", birds_eye, ("paddle", "spconv")),
    *(
        case(f"sparse_tensor.{name}", "street, 32", point_op, ["paddle"], name)
        for name in ("find_rows", "pool_points", "interpolate")
    ),
    # Stock Paddle's convolution is quadratic in the points, so it runs only on the small scan. A backbone takes it
    # half a minute even there, and crashes in the backward pass.
    *(
        case(f"sparse_conv.small{name}", f"thin street, {shape}", network, ("paddle", "spconv"), THIN_STREET, *task)
        for name, shape, *task in (
            ("", "32 → 32", [(32, 32, 1)], False),
            (".strided", "32 → 64, stride 2", [(32, 64, 2)], False),
            (".train", "64 → 64", [(64, 64, 1)], True),
        )
    ),
    *(
        case(
            f"sparse_conv.{cloud.__name__}.{cout}",
            f"{cin} → {cout}, stride {stride}",
            network,
            ["spconv"],
            cloud,
            [(cin, cout, stride)],
            False,
        )
        for cloud, cin, cout, stride in (
            (street, 3, 16, 1),
            (street, 24, 24, 1),
            (street, 64, 64, 1),
            (street, 32, 48, 2),
            (room, 5, 32, 1),
            (room, 96, 96, 1),
        )
    ),
    case("sparse_conv.train", "street, 64 → 64", network, ["spconv"], street, [(64, 64, 1)], True),
    case("sparse_conv.backbone", "street, 8 convolutions", network, ["spconv"], street, BACKBONE, False),
]
