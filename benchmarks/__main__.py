"""Times paddle_ext beside stock Paddle and whichever of PyTorch, spconv and FBGEMM are installed, and compares values.

    python benchmarks [NAME_PREFIX ...] [--docs]

The prefix `scaling` chooses the checks of growth, memory and the machine's ceiling, `serving` the exports, and
`sharding` the tables on several ranks.
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import os
import re
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import embedding_bag
import kl_div
import numpy as np
import row_conv
import scaling
import serving
import sharding
import sparse_conv
from case import Case, Step, median_seconds

CASES = {case.name: case for family in (embedding_bag, row_conv, kl_div, sparse_conv) for case in family.CASES}
ON_PADDLE = ("ours", "twin", "paddle")
ON_TORCH = {"torch": "torch", "spconv": "spconv", "fbgemm": "fbgemm_gpu"}  # With their modules.
DOCS = Path(__file__).resolve().parent.parent / "docs"
THREADS = len(os.sched_getaffinity(0))
ROUNDS = 3

_step: Step | None = None
_contexts = contextlib.ExitStack()


def load(name: str, contender: str) -> list[np.ndarray]:
    """Runs in a worker. Returns column sums of cubes, which follow every value but not the order of the rows."""
    global _step
    warnings.simplefilter("ignore")
    _contexts.close()
    if contender == "twin":
        _contexts.enter_context(__import__("paddle_ext").stock_ops())
    if contender in ON_PADDLE:
        __import__("paddle").base.core.set_num_threads(THREADS)
    else:
        __import__("torch").set_num_threads(1)  # spconv's results are right on one thread only.
    _step = None
    _step = CASES[name].contenders[contender]()
    arrays = [np.atleast_2d(out.detach().numpy()) for out in _step()]
    arrays = [(a.astype(np.uint32) << 16).view(np.float32) if a.dtype == np.uint16 else a for a in arrays]  # bfloat16
    return [(a.astype(np.float64) ** 3).reshape(-1, a.shape[-1]).sum(0) for a in arrays]


def time_loaded(contender: str) -> float:
    assert _step
    if contender in ON_PADDLE:
        return median_seconds(_step)
    times = []
    for threads in (1, THREADS) if contender == "spconv" else (THREADS,):
        __import__("torch").set_num_threads(threads)
        times.append(median_seconds(_step))
    return min(times)


def measure(case: Case, workers: dict[str, ProcessPoolExecutor]) -> dict[str, float]:
    present = [name for name in case.contenders if name in workers]
    digests = {name: workers[name].submit(load, case.name, name).result() for name in present}
    for name in present[1:]:
        for ours, theirs in zip(digests["ours"], digests[name]):
            if not np.linalg.norm(ours - theirs) <= 0.03 * np.linalg.norm(theirs):
                raise SystemExit(f"{case.name}: our values differ from those of {name}")
    times: dict[str, list[float]] = {name: [] for name in present}
    for name in present * ROUNDS:
        time.sleep(0.21)  # Intel's OpenMP threads spin for 200 ms after their work.
        times[name].append(workers[name].submit(time_loaded, name).result())
    return {name: statistics.median(rounds) for name, rounds in times.items()}


def speedup(seconds: dict[str, float]) -> float | None:
    peers = [value for name, value in seconds.items() if name not in ("ours", "twin")]
    return min(peers) / seconds["ours"] if peers else None


def table_row(case: Case, seconds: dict[str, float]) -> str:
    def cell(names: list[str]) -> str:
        return (
            ", ".join(
                f"{name + ' ' if len(names) > 1 else ''}{seconds[name] * 1e3:.3g}" for name in names if name in seconds
            )
            or "–"
        )

    ratio = speedup(seconds)
    cells = [f"`{case.name}`", case.shape, *(cell([name]) for name in ON_PADDLE), cell(list(ON_TORCH))]
    return f"| {' | '.join(cells)} | {f'{ratio:.1f}×' if ratio else '–'} |".replace("e+03", " k")


def chart(results: dict[str, dict[str, float]]) -> None:
    from matplotlib.figure import Figure

    ratios = {name: ratio for name, seconds in results.items() if (ratio := speedup(seconds))}
    figure = Figure(figsize=(8, 0.22 * len(ratios) + 0.8), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(ratios), list(ratios.values())), fmt=" %.1f×", fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(
        xscale="log",
        xlabel="the fastest peer's time over ours",
        xlim=(min(ratios.values()) / 2, 2 * max(ratios.values())),
        ylim=(len(ratios), -1),
    )
    figure.savefig(DOCS / "performance.png", dpi=90)


def publish(section: str, lines: list[str]) -> None:
    page = DOCS / "performance.md"
    page.write_text(
        re.sub(
            rf"(?<=<!-- {section} -->\n).*?(?=<!-- end -->)",
            "\n".join([*lines, ""]),
            page.read_text(),
            count=1,
            flags=re.DOTALL,
        )
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefixes", nargs="*", default=[""])
    parser.add_argument("--docs", action="store_true", help="rewrite the tables and the chart in docs/")
    options = parser.parse_args()
    # A process for each framework: importing paddle_ext patches Paddle, and OpenMP runtimes clash.
    pools = {name: ProcessPoolExecutor(1, multiprocessing.get_context("fork")) for name in (*ON_PADDLE, "torch")}
    workers = {name: pools[name] for name in ON_PADDLE}
    workers |= {name: pools["torch"] for name, module in ON_TORCH.items() if find_spec(module)}
    lines = [
        "| Case | Shape | Ours, ms | Twin, ms | Stock Paddle, ms | Peer, ms | Speed-up |",
        "|---|---|--:|--:|--:|--:|--:|",
    ]
    print(*lines, sep="\n")
    results = {}
    for name, case in CASES.items():
        if name.startswith(tuple(options.prefixes)):
            results[name] = measure(case, workers)
            lines.append(table_row(case, results[name]))
            print(lines[-1], flush=True)
    for pool in pools.values():
        pool.shutdown()
    if options.docs and len(results) == len(CASES):
        publish("cases", lines)
        chart(results)
    for section, checks in (("scaling", scaling.CHECKS), ("serving", serving.CHECKS), ("sharding", sharding.CHECKS)):
        if section.startswith(tuple(options.prefixes)):
            lines = scaling.report(checks)
            if options.docs:
                publish(section, lines)


if __name__ == "__main__":
    main()
