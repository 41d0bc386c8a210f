"""The emulated GPU catches what a real one would."""

import ctypes

import emulated_gpu
import numpy as np
import pytest
from emulated_gpu import take_faults
from helpers import tensor
from native import standalone

FAULTS = {
    "host_reads_device": "host code touched device memory",
    "kernel_reads_host": "touched host memory",
    "kernel_reads_another_device": "touched another device's memory",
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
@pytest.mark.slow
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
