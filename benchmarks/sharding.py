"""A rank's memory and traffic, on 26 tables of which one holds 90% of the rows. The ranks use gloo, on this machine."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from scaling import status

DIM, BATCH, BAG, STEPS = 64, 1024, 2, 5


def _heights(total: int) -> list[int]:
    return [total * 9 // 10] + [total // 250] * 25


def _peak(action: Callable[[], Any], baseline: float) -> float:
    Path("/proc/self/clear_refs").write_text("5")
    action()
    return status("VmHWM") - baseline


def _one_rank(shard: str, total: int, folder: str) -> None:
    import paddle
    import paddle.distributed as dist

    from paddle_ext import nn

    if dist.ParallelEnv().world_size > 1:
        dist.init_parallel_env()
    sent: list[int] = []
    rank, distinct = dist.get_rank(), []
    rng, scatter, all_gather = np.random.default_rng(rank), dist.scatter, dist.all_gather

    def counted_scatter(received: Any, pieces: Any, source: int) -> None:
        sent.extend(piece.numpy().nbytes for target, piece in enumerate(pieces or ()) if target != rank)
        scatter(received, pieces, source)

    def counted_all_gather(gathered: Any, value: Any, group: Any) -> None:
        sent.append(value.numpy().nbytes * (dist.get_world_size() - 1))
        all_gather(gathered, value, group)

    def train(layer: Any, heights: list[int], steps: int) -> None:
        for _ in range(steps):
            ids = np.stack([(rng.zipf(1.1, (BATCH, BAG)) - 1) % height for height in heights], 1)
            distinct.append(sum(len(np.unique(ids[:, table])) for table in range(len(heights))))
            layer(paddle.to_tensor(ids)).square().mean().backward()

    def build(heights: list[int]) -> Any:
        return nn.EmbeddingBagCollection([(rows, DIM) for rows in heights], optimizer="rowwise_adagrad", shard=shard)

    small = build([2] * 26)  # It loads the code, which is no part of a table's cost.
    small(paddle.zeros([1, 26], "int64")).sum().backward()
    small.save_shards(folder)
    baseline, heights, layers = status("VmRSS"), _heights(total), []
    peaks = [_peak(lambda: layers.append(build(heights)), baseline)]
    with mock.patch.multiple(dist, scatter=counted_scatter, all_gather=counted_all_gather):
        peaks.append(_peak(partial(train, layers[0], heights, STEPS), baseline))
    peaks += [_peak(partial(action, folder), baseline) for action in (layers[0].save_shards, layers[0].load_shards)]
    Path(folder, f"{rank}.json").write_text(json.dumps([*peaks, sum(sent) / STEPS / 1e6, np.mean(distinct)]))
    if dist.get_world_size() > 1:
        dist.barrier()


def _measure(shard: str, ranks: int, total: int) -> Iterator[str]:
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "POD_IP": "127.0.0.1", "PADDLE_EXT_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, shard, str(ranks), str(total), folder]
        subprocess.run(command, env=os.environ | loopback, capture_output=True, check=True)
        by_rank = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(ranks)]
    *peaks, sent, distinct = np.max(by_rank, 0)
    share = sum(_heights(total)) * (DIM + 1) * 4 / ranks / 1e6
    yield (
        f'`shard="{shard}"`, {total / 1e6:.0f} M rows, {ranks} rank{"s" * (ranks > 1)} | '
        f"An even share is {share:,.0f} MB. Peaks of {', '.join(f'{peak:,.0f}' for peak in peaks)} MB. "
        f"{sent:.1f} MB sent for {distinct:,.0f} distinct rows"
    )


CHECKS = [
    *(partial(_measure, "rows", ranks, 8_000_000) for ranks in (1, 2, 4)),
    partial(_measure, "rows", 4, 2_000_000),
    partial(_measure, "table", 4, 8_000_000),
]

if __name__ == "__main__":
    import paddle.distributed

    shard, ranks, total, folder = sys.argv[1:]
    if ranks == "1":
        _one_rank(shard, int(total), folder)
    else:
        paddle.distributed.spawn(_one_rank, (shard, int(total), folder), nprocs=int(ranks), backend="gloo")
