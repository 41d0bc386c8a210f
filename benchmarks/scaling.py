"""How time and memory grow, and how near the convolution is to the machine's peak. Each has a fresh process."""

from __future__ import annotations

import multiprocessing
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import embedding_bag
import kl_div
import numpy as np
import row_conv
import sparse_conv
from case import Framework, Step, median_seconds, noise


def status(field: str) -> float:
    """In MB."""
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024 / 1e6


def time_and_memory(step: Step) -> tuple[float, float]:
    """Seconds, and the MB that one step adds at its peak."""
    import paddle_ext

    step()
    seconds = median_seconds(step, 1)
    paddle_ext.empty_cache()
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    step()
    return seconds, status("VmHWM") - before


def growth(title: str, build: Callable[[int], Step]) -> Iterator[str]:
    (time_1, memory_1), (time_10, memory_10) = (time_and_memory(build(factor)) for factor in (1, 10))
    times = f"{time_1 * 1e3:.3g} → {time_10 * 1e3:.3g} ms"
    yield f"{title}, then ten times as much | {times}; {memory_1:.0f} → {memory_10:.0f} MB"


def _tiled_rooms(factor: int) -> sparse_conv.Cloud:
    sites, grid = sparse_conv.room(137)
    return np.vstack([sites + np.array([copy, 0, 0, 0]) for copy in range(factor)]), [factor, *grid[1:]]


def _bags(factor: int) -> Step:
    return embedding_bag.single("ours", embedding_bag.Bags(batch=4096 * factor), "sum", "sgd")


def _frames(factor: int) -> Step:
    return row_conv.offline("ours", (16, 300 * factor, 1024), 20, True)


def _logits(factor: int) -> Step:
    return kl_div.loss_step("ours", (512 * factor, 32000), "logits")


def _points(spec: sparse_conv.Spec, factor: int) -> Step:
    return sparse_conv.network("ours", partial(_tiled_rooms, factor), [spec], True)


def linear_loss(fused: bool, rows: int, hidden: int, classes: int) -> Iterator[str]:
    contender = "ours" if fused else "unfused"
    kl_div.linear_step(contender, 64, 64, 10_000)()  # It loads the code, which is no part of a step's cost.
    step = kl_div.linear_step(contender, rows, hidden, classes)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, seconds = status("VmRSS"), median_seconds(step, 0.1)
    figures = f"{seconds:.3g} s; {status('VmHWM') - before:,.0f} MB"
    if fused:
        title = f"`linear_distillation_loss` of {rows:,} × {hidden} by {classes:,} classes"
        yield f"{title} | {figures}, of which {hidden * classes * 4 / 1e6:.0f} are the weight's gradient"
    else:
        yield f"The same, unfused | {figures}"


def grid_volume() -> Iterator[str]:
    sites, grid = sparse_conv.street()
    clouds = [partial(tuple, (sites, size)) for size in (grid, [1, 2**20, 2**20, 2**20])]
    small, huge = (median_seconds(sparse_conv.network("ours", cloud, [(16, 16, 1)], False), 1) for cloud in clouds)  # type: ignore[arg-type]
    title = f"A 16 → 16 convolution of the street on {np.prod(grid):.0e} cells, then on 2⁶⁰"
    yield f"{title} | {small * 1e3:.3g} → {huge * 1e3:.3g} ms"


def peak_flops(isa: str) -> float:
    from paddle_ext._build import toolchain

    with tempfile.TemporaryDirectory() as directory:
        program, source = f"{directory}/peak", str(Path(__file__).with_name("peak_fma.cc"))
        flags = ["-O2", "-march=native", "-ffp-contract=fast", *["-mno-avx512f"] * (isa == "avx2")]
        toolchain.execute([*toolchain.default_compiler(), *flags, source, "-o", program])
        runs = [subprocess.Popen([program], stdout=subprocess.PIPE) for _ in os.sched_getaffinity(0)]
        return sum(float(run.communicate()[0]) for run in runs)


def share_of_peak() -> Iterator[str]:
    import paddle

    import paddle_ext
    from paddle_ext._ops.sparse_conv import neighbour_map
    from paddle_ext.sparse.nn._window import Window

    for cloud in (sparse_conv.street, sparse_conv.room):
        sites, grid = cloud()
        indices, geometry = (
            paddle.to_tensor(sites.T.astype(np.int32, order="C")),
            Window("NDHWC", 3, 1, 1).centred(tuple(grid)),
        )
        build = partial(neighbour_map, indices, indices, geometry)
        neighbours, x, weight = (
            build(),
            paddle.to_tensor(noise(len(sites), 64)),
            paddle.to_tensor(sparse_conv.weights(64, 64)),
        )
        parts = vars(neighbours)["tensors"]
        pairs, size = parts[1].shape[0], sum(part.numpy().nbytes for part in parts)
        title = f"{cloud.__name__.title()}, {len(sites):,} points with {pairs / len(sites):.1f} neighbours each"
        yield f"{title}: the 3×3×3 map | {median_seconds(build, 1) * 1e3:.2g} ms; {size / len(sites):.0f} bytes a point"
        for isa in dict.fromkeys([paddle_ext.info()["isa"], *["avx2"] * (paddle_ext.info()["isa"] == "avx512")]):
            yield f"The same, {isa}: 64 → 64 channels, without the map | {_shares(neighbours, x, weight, pairs, isa)}"


def _shares(neighbours: Any, x: Any, weight: Any, pairs: int, isa: str) -> str:
    """The backward pass is twice the forward one's arithmetic."""
    import paddle

    from paddle_ext._ops import kernels

    assert kernels.library
    select, best = kernels.library.functions.paddle_ext_select_isa, kernels.library.functions.paddle_ext_isa()
    select(isa.encode())
    x.stop_gradient = weight.stop_gradient = False
    forward = median_seconds(partial(neighbours.convolve, x, weight, None, "submanifold", 1), 1)

    def train() -> None:
        out = neighbours.convolve(x, weight, None, "submanifold", 1)
        paddle.grad([Framework("ours").loss(out, x.detach())], [x, weight])

    backward, peak, work = median_seconds(train, 1.5) - forward, peak_flops(isa), 2 * pairs * 64 * 64
    select(best)
    return (
        f"Forward {forward * 1e3:.3g} ms, {work / forward / peak:.0%} of the peak {peak / 1e9:.0f} GFLOP/s; "
        f"backward {backward * 1e3:.3g} ms, {2 * work / backward / peak:.0%}"
    )


def huge_table() -> Iterator[str]:
    import paddle

    from paddle_ext import nn

    for rows in (2**20, 2**25 + 1000):
        if rows * 64 * 4 * 1.2 > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            yield f"A table of {rows:,} × 64 | does not fit in this machine's memory"
            continue
        layer = nn.EmbeddingBagCollection(
            [(rows, 64)], optimizer="sgd", learning_rate=1.0, weight_attr=paddle.nn.initializer.Constant(1)
        )
        last = paddle.to_tensor([rows - 1]), paddle.to_tensor([0, 1])
        (3 * layer(*last)).sum().backward()
        if layer(*last).tolist() != [[-2] * 64]:
            raise SystemExit(f"the last of {rows} rows was not updated")
        batch = [paddle.to_tensor(array) for array in embedding_bag.Bags(rows).draw()]
        seconds, memory = time_and_memory(lambda: [layer(*batch).sum().backward()])  # noqa: B023
        title = f"A fused step of 131,000 ids on a table of {rows * 64:,} elements"
        yield f"{title} | {seconds * 1e3:.3g} ms; {memory:.0f} MB"


def flat_memory() -> Iterator[str]:
    import paddle

    from paddle_ext import nn, sparse

    rng, resident = np.random.default_rng(0), []
    bag, lookahead = nn.EmbeddingBag(10_000, 32, sparse=True), nn.RowConv(32, 5)
    conv = paddle.nn.Sequential(
        sparse.nn.SubmConv3D(32, 32, 3), sparse.nn.BatchNorm(32), sparse.nn.Conv3D(32, 32, 2, 2)
    )
    optimizer = paddle.optimizer.SGD(0.01, [*bag.parameters(), *lookahead.parameters(), *conv.parameters()])
    for step in range(1, 10_001):
        count = int(rng.integers(1, 3000))
        features = lookahead(bag(paddle.to_tensor(rng.integers(0, 10_000, (count, 3)))))
        out = conv(sparse.voxelize(paddle.rand([count, 3]), 1 / 32, [0, 0, 0, 1, 1, 1], features)[0]).values()
        nn.functional.kl_div_with_logits(out, paddle.zeros_like(out)).backward()
        optimizer.step()
        optimizer.clear_grad()
        if step in (1000, 5000, 10_000):
            resident.append(f"{status('VmRSS'):.0f}")
    yield f"Resident memory after 1,000, 5,000 and 10,000 steps of changing shapes | {', '.join(resident)} MB"


CHECKS: list[Callable[[], Iterator[str]]] = [
    share_of_peak,
    grid_volume,
    partial(growth, "Training a 16 → 16 convolution on 0.2 M points", partial(_points, (16, 16, 1))),
    partial(growth, "Training a BatchNorm of 64 on 0.2 M points", partial(_points, (64,))),
    partial(growth, "A sparse SGD step of 131,000 ids", _bags),
    partial(growth, "Training RowConv on 20 MB of frames", _frames),
    partial(growth, "The KL loss and its gradient on 66 MB of logits", _logits),
    *(
        partial(linear_loss, fused, *shape)
        for shape in ((64, 768, 50_257), (512, 768, 50_257), (4096, 256, 128_000))
        for fused in (True, False)
    ),
    huge_table,
    flat_memory,
]


def _rows(check: Callable[[], Iterator[str]]) -> list[str]:
    return [f"| {row} |" for row in check()]


def report(checks: list[Any]) -> list[str]:
    lines = ["| Check | Result |", "|---|---|"]
    print("", *lines, sep="\n")
    for check in checks:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as worker:
            rows = worker.submit(_rows, check).result()
        print(*rows, sep="\n", flush=True)
        lines += rows
    return lines
