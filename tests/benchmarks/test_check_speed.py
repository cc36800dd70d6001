"""What `harness.check` costs on a float64 layer norm with a reference, on one thread, beside gradcheck."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import harness
from tests.benchmarks.peers import fastest, floor_of

PEAK = """
import pathlib, psutil
from tests.benchmarks.test_check_speed import checking, example
checking(example(64, 64))()
inputs = example(2000, 2000)
before = psutil.Process().memory_info().rss
checking(inputs)()
# Unlike ru_maxrss, this peak is not inherited from the parent.
peak = int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
print((1024 * peak - before) / (2 * inputs[0].nbytes))
"""


def layer_norm(x, weight, bias):
    return functional.layer_norm(x, x.shape[-1:], weight, bias)


def plain_layer_norm(x, weight, bias):
    centred = x - x.mean(-1, keepdim=True)
    return centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + 1e-5) * weight + bias


def example(rows, columns):
    torch.manual_seed(0)
    shapes = (rows, columns), (columns,), (columns,)
    return tuple(torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes)


def checking(inputs, **options):
    def run():
        assert harness.check(layer_norm, *inputs, reference=plain_layer_norm, **options).status == "passed"

    return run


def plain_step(inputs):
    torch.autograd.grad(plain_layer_norm(*inputs), inputs, inputs[0].detach())


@pytest.fixture
def timed(benchmark):
    def timed(run, rounds):
        benchmark.pedantic(run, rounds=rounds, warmup_rounds=1)
        return benchmark.stats.stats.min

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield timed
    torch.set_num_threads(threads)


def test_beside_gradcheck(timed, note):
    inputs = example(64, 64)
    ours = timed(checking(inputs), 30)
    peer = fastest(partial(torch.autograd.gradcheck, layer_norm, inputs), 3)
    note(harness_s=ours, gradcheck_s=peer, times_faster=peer / ours)
    plain = fastest(checking(inputs, checks=["output", "gradient"]), 30)
    floor = fastest(floor_of(layer_norm, plain_layer_norm, inputs), 10)
    note(without_variants=peer / plain, floor=peer / floor)


def test_beside_fast_gradcheck(timed, note):
    inputs = example(1000, 1000)
    ours = timed(checking(inputs), 10)
    peer = fastest(partial(torch.autograd.gradcheck, layer_norm, inputs, fast_mode=True), 10)
    note(harness_s=ours, fast_gradcheck_s=peer, times_as_long=ours / peer)


def test_ten_times_the_elements(timed, note):
    large = timed(checking(example(10_000, 1000)), 3)
    small = fastest(checking(example(1000, 1000)), 5)
    note(million_s=small, ten_million_s=large, ratio=large / small)
    # Past 32 MB the allocator maps fresh pages for each tensor, which slows plain torch too.
    plain = [fastest(partial(plain_step, example(rows, 1000)), 5) for rows in (1000, 10_000)]
    note(ratio_of_the_reference_alone=plain[1] / plain[0])


def test_peak_memory(benchmark, note):
    """In a process of its own, whose peak is this call's."""
    run = partial(subprocess.check_output, [sys.executable, "-c", PEAK], cwd=Path(__file__).parents[2])
    note(times_inputs_and_outputs=float(benchmark.pedantic(run)))
