"""The emulated GPU catches what a real one would, and counts what costs time on one."""

import ctypes

import emulated_gpu
import numpy as np
import pytest
from emulated_gpu import Counts, take_counts, take_faults
from helpers import tensor
from native import standalone

from paddle_ext.nn import functional as F

FAULTS = {
    "host_reads_device": "host code touched device memory",
    "kernel_reads_host": "touched host memory",
    "kernel_writes_host": "touched host memory",
    "past_the_end": "thread 255 of block 0 touched device memory outside every allocation",
    "misaligned_packet": "used a misaligned address",
    "no_barrier_before_reading": "with no barrier between",
    "no_barrier_before_rewriting": "with no barrier between",
    "unwritten_input": "thread 255 of block 0 read memory that nothing wrote",
    "unwritten_output": "a copy to the host read memory that nothing wrote",
    "unwritten_shared": "thread 255 of block 0 read shared memory that nothing wrote",
    "lane_misses_shuffle": "some lanes missed a call",
}


@pytest.fixture(scope="module")
def program():
    return standalone.planted_faults_program()


@pytest.mark.xdist_group("compilers")
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(program, name):
    assert standalone.run(program, name, "sound") == ""
    assert FAULTS[name] in standalone.run(program, name, "faulty")


@pytest.mark.xdist_group("compilers")
def test_blocks_warps_and_lanes_run_in_shuffled_order(program):
    items = np.array(standalone.run(program, "order", "sound").split(), int)
    assert sorted(items) == list(range(8 * 256))
    for order in (items[::256] // 256, items[:256:32] // 32, items[:32]):
        assert list(order) not in (sorted(order), sorted(order, reverse=True))


@pytest.mark.gpu_only
def test_paddles_tensors_are_out_of_the_hosts_reach():
    x = tensor([3.0])
    assert str(x.place) == f"Place({emulated_gpu.DEVICE})" and x.tolist() == [3] and take_faults() == []
    assert ctypes.c_float.from_address(x.data_ptr()).value == 3
    assert take_faults() == ["host code touched device memory"]


def ones(*shape):
    return tensor(np.ones(shape, "float32"), grad=True)


@pytest.mark.gpu_only
@pytest.mark.parametrize(
    ("op", "inputs", "forward", "backward"),
    [
        (F.row_conv, lambda: (ones(2, 9, 4), ones(3, 4)), Counts(launches=1, waits=0), Counts(launches=3, waits=0)),
        (F.kl_div, lambda: (ones(2, 9), ones(2, 9)), Counts(launches=2, waits=0), Counts(launches=1, waits=0)),
        (
            F.kl_div_with_logits,
            lambda: (ones(2, 9), ones(2, 9)),
            Counts(launches=5, waits=0),
            Counts(launches=1, waits=0),
        ),
        (
            F.embedding_bag,
            lambda: (tensor([[0, 1]]), ones(2, 4)),
            Counts(launches=1, waits=2),
            Counts(launches=5, waits=2),
        ),
    ],
    ids=["row_conv", "kl_div", "kl_div_with_logits", "embedding_bag"],
)
def test_launches_and_waits(op, inputs, forward, backward):
    given = inputs()
    take_counts()
    out = op(*given)
    assert take_counts() == forward
    # Between two hooks, so as to leave out the stock ops with which a backward pass begins and ends.
    counted = []
    for hooked in (out, next(value for value in given if not value.stop_gradient)):
        hooked.register_hook(lambda _: counted.append(take_counts()))
    out.sum().backward()
    assert counted[1] == backward
