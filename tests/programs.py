"""Random training programs, which must train our tables as they train dense ones, on any number of ranks.

The lazy rules are kept out of the way: every table is used in every step, and a fused optimizer is SGD or Adagrad,
which leave a row alone if its gradient is zero.
"""

import contextlib
import copy
import io
import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import paddle
import pytest
from helpers import close, scaler_on_any_device, tensor
from paddle import optimizer as optim
from paddle.distributed.fleet.utils import recompute
from paddle.nn.utils import clip_grad_norm_, clip_grad_value_

from paddle_ext import nn

ROWS, DIM, RATE = 12, 3, 0.05


class OwnStep(optim.SGD):
    """A user's optimizer, on Paddle's hook for one."""

    def _append_optimize_op(self, block, pair):
        weight, gradient = pair
        weight.set_value(weight - RATE * paddle.tanh(gradient))


class ByHand(optim.SGD):
    """A user's optimizer that reads `grad`."""

    @paddle.no_grad()
    def step(self):
        for weight in self._parameter_list:
            weight.subtract_(weight.grad * RATE)


DECAYING = [optim.SGD, optim.Momentum, optim.Adagrad, optim.RMSProp, optim.Adam, optim.AdamW, optim.Adamax]
OPTIMIZERS = [
    *DECAYING,
    *(partial(make, weight_decay=0.05) for make in DECAYING),
    *(optim.Adadelta, optim.Lamb, optim.NAdam, optim.RAdam, optim.ASGD, OwnStep, ByHand),
    partial(optim.Momentum, use_nesterov=True, use_multi_tensor=True),
    partial(optim.RMSProp, centered=True, momentum=0.5),
    lambda rate, **options: paddle.incubate.LookAhead(optim.SGD(rate, **options), k=2),
]
FUSED = {"sgd": optim.SGD, "adagrad": partial(optim.Adagrad, epsilon=1e-8)}
CLIPS = [None, None, paddle.nn.ClipGradByNorm(0.5), paddle.nn.ClipGradByGlobalNorm(0.5), paddle.nn.ClipGradByValue(0.2)]


@dataclass
class Program:
    kind: str  # "tables", "collection", or the name of a fused optimizer.
    make: Any
    clip: Any
    grouped: bool
    scaled: bool
    hooks: str

    @classmethod
    def draw(cls, seed, ranks):
        rng = np.random.default_rng([seed, 1])
        kind = str(rng.choice(["tables", "collection", *(FUSED if ranks == 1 else ())]))
        make = FUSED.get(kind) or OPTIMIZERS[seed % len(OPTIMIZERS)]
        if getattr(make, "func", make) is optim.RMSProp and paddle.get_device() != "cpu":
            make = optim.Momentum  # Paddle's RMSProp fails on a plug-in device.
        grouped, scaled = rng.random() < 0.25 and make in DECAYING, rng.random() < 0.3 and make is not ByHand
        hooks = str(rng.choice(["", "", "output", "table"])) if ranks == 1 else ""  # A rank's hooks see its own share.
        return cls(kind, make, CLIPS[rng.integers(len(CLIPS))], grouped, scaled, hooks)


def draw_terms(rng):
    """Each table is looked up at least once: one that has no gradient is skipped, and a dense one has zeros."""
    terms = [("bags", rng.integers(0, ROWS, (2, 2, 3)), rng.random() < 0.2) for _ in range(rng.integers(1, 3))]
    terms += [(use, rng.integers(2), False) for use in ("transposed", "plain") if rng.random() < 0.15]
    return [terms[place] for place in rng.permutation(len(terms))]


class Model(paddle.nn.Layer):
    MODES = ("mean", "max")

    def __init__(self, seed, kind, hooks):
        super().__init__()
        if kind in ("tables", "dense"):
            bags = [nn.EmbeddingBag(ROWS, DIM, mode, sparse=kind == "tables") for mode in self.MODES]
            self.tables = paddle.nn.LayerList(bags)
        else:
            fused = {"optimizer": kind, "learning_rate": RATE} if kind in FUSED else {}
            self.tables = nn.EmbeddingBagCollection([(ROWS, DIM)] * 2, self.MODES, **fused)
        for table, values in zip(self.tables.parameters(), np.random.default_rng(seed).normal(size=(2, ROWS, DIM))):
            table.set_value(values.astype("float32"))
        self.head = self.create_parameter([DIM], default_initializer=paddle.nn.initializer.Constant(0.5))
        self.hooks = hooks

    def hook_tables(self):
        if self.hooks == "table":
            self.tables.parameters()[0].register_hook(lambda gradient: paddle.clip(gradient, -0.1, 0.2))
        return self

    def look_up(self, x, ids):
        if isinstance(self.tables, paddle.nn.LayerList):
            out = paddle.concat([table(tensor(own)) for table, own in zip(self.tables, ids)], 1)
        else:
            out = self.tables(tensor(ids.ravel()), tensor(np.arange(5) * 3))
        if self.hooks == "output" and not out.stop_gradient:
            out.register_hook(lambda gradient: gradient.clip(-0.1, 0.2))
        return ((x + out[:, :DIM]).sin() + out[:, DIM:]).sin()

    def forward(self, terms):
        x = self.head.expand([2, DIM]) * 2
        for use, which, recomputed in terms:
            if use == "bags":
                x = (
                    recompute(self.look_up, x, which, preserve_rng_state=False)
                    if recomputed
                    else self.look_up(x, which)
                )
            else:
                weight = self.tables.parameters()[which]
                x = x + ((x @ weight.T)[:, :DIM].sin() if use == "transposed" else weight[:2])
        return (x * self.head).square().sum()


def new_optimizer(program, model):
    weights = model.parameters()
    groups = [{"params": [weight]} for weight in weights]
    return program.make(RATE, parameters=groups if program.grouped else weights, grad_clip=program.clip)


def resumed(program, model, optimizer, build):
    """A new model and optimizer, from the files of the old. An optimizer's state goes by the parameters' names."""
    paddle.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file := io.BytesIO())
    file.seek(0)
    stored, model = paddle.load(file), build()
    optimizer = new_optimizer(program, model)
    assert model.set_state_dict(stored["model"]) == ([], [])
    optimizer.set_state_dict(stored["optimizer"])
    return model, optimizer


def fail_a_pass(model, terms, is_dense):
    """A dense table may get part of its gradient, so all are then cleared."""
    failing = tensor([1.0], grad=True) * 1
    failing.register_hook(lambda _: 1 / 0)
    with pytest.raises((ZeroDivisionError, OSError)):
        (failing.exp().exp() + model(terms)).sum().backward()
    model.head.clear_gradient()
    for table in model.tables.parameters():
        if is_dense:
            table.clear_gradient()
        else:
            table.grad = None


def train(seed, program, kind, rank, ranks):
    """Dense tables are trained in one process, on all ranks' batches."""

    def build():
        with paddle.utils.unique_name.guard():
            return Model(seed, kind, program.hooks).hook_tables()

    rng, model = np.random.default_rng(seed), build()
    optimizer, scaler = new_optimizer(program, model), scaler_on_any_device(64.0, enable=program.scaled)
    parallel = paddle.DataParallel(model) if ranks > 1 and kind != "dense" else None
    has_plain_state = not isinstance(optimizer, (paddle.incubate.LookAhead, optim.ASGD))
    for _ in range(4):
        if rng.random() < 0.15 and ranks == 1:
            fail_a_pass(model, draw_terms(rng), kind == "dense")
        for left in reversed(range(rng.integers(1, 4))):
            terms, waits = [draw_terms(rng) for _ in range(ranks)], left and rng.random() < 0.5
            if ranks > 1:  # Paddle's reducer cannot follow a recomputed block.
                terms = [[(use, which, False) for use, which, _ in own] for own in terms]
            with parallel.no_sync() if parallel and waits else contextlib.nullcontext():
                loss = parallel(terms[rank]) if parallel else sum(map(model, terms)) / ranks
                loss = scaler.scale(
                    loss * (np.inf if program.scaled and rng.random() < 0.1 and not program.hooks else 1)
                )
                loss.backward()
        if (choice := rng.random()) < 0.3:
            scaler.unscale_(optimizer)
            (clip_grad_norm_ if choice < 0.2 else clip_grad_value_)(model.parameters(), 1.0)
        with paddle.utils.unique_name.guard():  # A resumed optimizer's state must get the names that it had.
            if rng.random() < 0.25 and not program.grouped and has_plain_state and program.make is not ByHand:
                scaler.minimize(optimizer, loss)
            else:
                scaler.step(optimizer)
                scaler.update()
        optimizer.clear_grad(bool(rng.integers(2)))
        if (choice := rng.random()) < 0.15 and ranks == 1 and has_plain_state:
            model, optimizer = resumed(program, model, optimizer, build)
        elif choice < 0.4 and ranks == 1 and program.make is optim.SGD:
            model = copy.deepcopy(model).hook_tables()
            optimizer = new_optimizer(program, model)
    return model


def check(seed, rank=0, ranks=1):
    program = Program.draw(seed, ranks)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "paddle_ext")
        ours, dense = (train(seed, program, kind, rank, ranks) for kind in (program.kind, "dense"))
    for actual, expected in zip(ours.parameters(), dense.parameters()):
        assert np.isfinite(expected.numpy()).all()
        close(actual, expected, 2e-4)
