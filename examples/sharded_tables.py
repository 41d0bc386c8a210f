"""A recommender-style model on several ranks: the tables are sharded, and the dense layers replicated.

    python -m paddle.distributed.launch --nproc_per_node 2 examples/sharded_tables.py

On one machine without GPUs, set GLOO_SOCKET_IFNAME=lo and POD_IP=127.0.0.1 first.
Each of a digit's eight rows is a feature with its own table, and its inked pixels are that feature's ids.
"""

from __future__ import annotations

import common
import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor, nn

import paddle_ext

STEPS = 200


class Model(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.tables = paddle_ext.nn.EmbeddingBagCollection(
            [(8 * 4, 16)] * 8, optimizer="rowwise_adagrad", learning_rate=0.1, shard=True
        )
        self.head = nn.Sequential(nn.Linear(8 * 16, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, images: np.ndarray) -> Tensor:
        by_table = images.transpose(1, 0, 2).astype("int64")
        ids = (np.arange(8) * 4 + by_table // 5)[by_table > 0]
        offsets = np.concatenate([[0], (by_table > 0).sum(2).cumsum()])
        return self.head(self.tables(paddle.to_tensor(ids), paddle.to_tensor(offsets)))


def main() -> None:
    dist.init_parallel_env()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    (known, held_out), model = common.digits(), Model()
    print(f"rank {rank} holds tables {[t for t, table in enumerate(model.tables.weights) if table is not None]}")
    parallel, batches = paddle.DataParallel(model), common.batches(len(known.labels), 128)

    def loss() -> Tensor:
        batch = next(batches)[rank::ranks]
        return nn.functional.cross_entropy(parallel(known.images[batch]), paddle.to_tensor(known.labels[batch]))

    common.train(f"rank {rank}", common.adam(model.head, 3e-3, STEPS), STEPS, loss)
    model.eval()  # Every rank takes part in a sharded lookup, in evaluation too.
    print(f"rank {rank}: held-out accuracy {common.accuracy(model(held_out.images), held_out.labels):.1%}", flush=True)
    if ranks > 1:
        dist.barrier()


if __name__ == "__main__":
    common.run(main)
