"""Training that stops and goes on under another plan. `python tests/resuming.py RANKS STAGE FOLDER` runs one stage.

Any number of ranks that divides 6 sees the same joined batches, so all must end where one process does.
"""

import os
import signal
import sys
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from helpers import close, tensor
from paddle import optimizer as optim

from paddle_ext import nn

SHAPES = [(9, 3), (9, 3), (9, 3), (9, 3), (2, 2)]
MIXED = ["rows", "table", "table", "rows", "rows"]


class Setting(NamedTuple):
    fused: Any
    make: Any
    dtype: str = "float32"


SETTINGS = {
    "adam": Setting("adam", None),
    "rowwise": Setting("rowwise_adagrad", None),
    "paddle_adam": Setting(None, optim.Adam),
    "lazy": Setting(None, partial(optim.Adam, lazy_mode=True)),
    "asgd": Setting(None, partial(optim.ASGD, batch_num=2)),
    "half": Setting("adagrad", None, "bfloat16"),
}


class Run:
    def __init__(self, name, shard):
        fused, make, dtype = SETTINGS[name]
        starts = [paddle.nn.initializer.Assign(np.random.default_rng(t).normal(size=s)) for t, s in enumerate(SHAPES)]
        with paddle.utils.unique_name.guard():
            self.layer = nn.EmbeddingBagCollection(
                SHAPES, optimizer=fused, learning_rate=0.1, shard=shard, weight_attr=starts
            ).to(dtype=dtype)
        self.optimizer = make and make(0.1, parameters=self.layer.parameters())

    def steps(self, *numbers):
        for number in numbers:
            ids = np.random.default_rng(number).integers(0, 9, (len(SHAPES), 6, 2)) % np.array(SHAPES)[:, :1, None]
            own = ids[:, dist.get_rank() :: dist.get_world_size()]
            out = self.layer(tensor(own.ravel()), tensor(np.arange(own.size // 2 + 1) * 2))
            out.astype("float32").sin().mean(0).sum().backward()
            if self.optimizer:
                with paddle.utils.unique_name.guard():  # The state gets the names that it has in a fresh process.
                    self.optimizer.step()
                self.optimizer.clear_grad()
        return self

    def save(self, folder):
        with paddle.utils.unique_name.guard():
            self.layer.save_shards(folder, self.optimizer)

    def load(self, folder):
        with paddle.utils.unique_name.guard():
            self.layer.load_shards(folder, self.optimizer)
        return self

    def save_own_state(self, folder):
        state = {"layer": self.layer.state_dict(), "optimizer": self.optimizer.state_dict()}
        paddle.save(state, str(folder / f"rank{dist.get_rank()}.pdopt"))

    def load_states(self, paths):
        stored = [paddle.load(str(path)) for path in paths]
        layer, state = ({k: v for each in stored for k, v in each[part].items()} for part in ("layer", "optimizer"))
        self.layer.set_state_dict({key: layer[key] for key in self.layer.state_dict()})
        self.optimizer.set_state_dict(state)
        return self


def assert_is_after(run, name, steps):
    expected = Run(name, False).steps(*range(steps)).layer.state_dict()
    for key, value in run.layer.state_dict().items():
        close(value, expected[key], 5e-2 if name == "half" else 1e-5)


def begin(folder):
    for number, name in enumerate(SETTINGS):
        Run(name, [MIXED, True, "rows"][number % 3]).steps(0, 1).save(folder / name)
    Run("paddle_adam", True).steps(0, 1).save_own_state(folder)


def go_on(folder):
    for number, name in enumerate(SETTINGS):
        Run(name, ["rows", MIXED, True][number % 3]).load(folder / name).steps(2, 3).save(folder / name)
    Run("paddle_adam", True).load_states(folder.glob("*.pdopt")).steps(2, 3).save(folder / "merged")

    (folder / "lost").mkdir(exist_ok=True)
    run = Run("adam", "rows")
    with pytest.raises(ValueError, match=r"cannot see .*table-0-row-1"):
        run.save(folder / "lost" / str(dist.get_rank()))
    run.save(folder / "lost")
    if dist.get_rank() == 0:
        next((folder / "lost").glob("save-*/table-3-row-1.*")).unlink()
    dist.barrier()
    before = [weight.numpy() for weight in run.steps(0).layer.weights]
    with pytest.raises(ValueError, match=r"load_shards: .*table-3-row-1.safetensors is missing"):
        run.load(folder / "lost")
    assert all(np.array_equal(weight.numpy(), old) for weight, old in zip(run.layer.weights, before))


def die_while_saving(folder):
    import safetensors.numpy

    run, write, left = Run("adam", "rows").steps(0), safetensors.numpy.save_file, iter(range(2))
    run.save(folder)

    def write_some(*args):
        if next(left, None) is None and dist.get_rank() == 1:
            Path(args[1]).write_bytes(b"half")
            os.kill(os.getpid(), signal.SIGKILL)
        write(*args)

    with mock.patch.object(safetensors.numpy, "save_file", write_some):
        run.steps(1).save(folder)


def from_the_last_release(folder):
    """Its files came from the stage `store_own_state`, under that release."""
    own = [Path(__file__).parent / "stored" / "0.2.0" / "sharded_adam" / f"rank{dist.get_rank()}.pdopt"]
    Run("paddle_adam", True).load_states(own).steps(2, 3).save(folder / "trained")
    Run("paddle_adam", True).load_states(own).save(folder / "converted")


def store_own_state(folder):
    Run("paddle_adam", True).steps(0, 1).save_own_state(folder)


def store(folder):
    for name in ("adam", "paddle_adam", "half"):
        Run(name, MIXED).steps(0, 1).save(folder / "shards" / name)


def main(stage, folder):
    dist.init_parallel_env()
    globals()[stage](Path(folder))
    dist.barrier()


if __name__ == "__main__":
    dist.spawn(main, sys.argv[2:], nprocs=int(sys.argv[1]), backend="gloo")
