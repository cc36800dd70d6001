"""Modules, DTensor, and PyTorch's own parallel code."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import harness
from tests.pages import DOCS, blocks
from tests.ranks.layers import kept, paired, summed

R = Replicate()
EXAMPLE_ONLY = {"checks": ["output", "gradient"], "skip": ["shapes", "values"]}
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self, enter=None, leave=None):
        super().__init__()
        self.up, self.down = nn.Linear(5, 12), nn.Linear(12, 5, bias=False)
        self.scale = nn.Parameter(torch.randn(5))
        self.enter, self.leave = enter, leave

    def forward(self, x):
        x = paired(x, kept, self.enter) if self.enter else x
        y = self.down(self.up(x).tanh())
        return (paired(y, summed, self.leave) if self.leave else y) * self.scale


@pytest.mark.parametrize(
    "inputs",
    [
        {"up.weight": Shard(0), "up.bias": Shard(0), "down.weight": Shard(1)},
        [R, R, Shard(0), Shard(0), Shard(1)],
    ],
)
def test_a_module_has_its_parameters_sharded_by_name_or_in_order(inputs):
    x, module = torch.randn(4, 5), Block(summed, kept)
    result = harness.check(harness.sharded(module, inputs, R), x, reference=Block(), **EXAMPLE_ONLY)
    assert result.status == "passed" and not result.warnings
    assert module.up.weight.shape == (12, 5) and module.up.weight.grad is None
    with pytest.raises(harness.VerificationError, match=r"also wrong: the gradient to up\.weight"):
        harness.check(harness.sharded(Block(summed, summed), inputs, R), x, reference=Block(), **EXAMPLE_ONLY)


def test_a_modules_mode_and_buffers_reach_the_ranks():
    module, x = nn.BatchNorm1d(4), torch.randn(6, 4)
    placements = {"input": Shard(1)} | dict.fromkeys(
        ["weight", "bias", "running_mean", "running_var"], Shard(0)
    )
    whole, plain = harness.sharded(module, placements, [Shard(1)]), nn.BatchNorm1d(4)
    torch.testing.assert_close(whole(x), plain(x))
    torch.testing.assert_close(module.state_dict(), plain.state_dict())
    torch.testing.assert_close(whole.eval()(x), plain.eval()(x))


@pytest.mark.parametrize("at", [0, pytest.param(1, marks=slow)])
def test_the_examples_in_the_docs_pass(at):
    names = {"torch": torch, "harness": harness, "Replicate": Replicate}
    exec(blocks(DOCS / "sharded.md")[at], names)
    assert names["result"].status == "passed"


@slow
def test_dtensor_code_needs_the_placement_of_a_local_gradient():
    def check(placement):
        def fn(x, w):
            weight = DTensor.from_local(w, init_device_mesh("cpu", (2,)), [Shard(0)])
            return x @ weight.full_tensor(grad_placements=[placement])

        whole = harness.sharded(fn, [Shard(0), Shard(0)], [Shard(0)])
        return harness.check(
            whole, torch.randn(6, 4), torch.randn(4, 3), reference=torch.matmul, **EXAMPLE_ONLY
        )

    assert check(Partial()).status == "passed"
    with pytest.raises(harness.VerificationError, match="only its own share"):
        check(R)


@slow
@pytest.mark.parametrize("size", [2, 3])
def test_parallelize_module_with_a_sequence_parallel_norm(size):
    module = nn.Sequential(nn.LayerNorm(5), nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 5))
    plan = {
        "0": SequenceParallel(),
        "1": ColwiseParallel(input_layouts=Shard(1)),
        "3": RowwiseParallel(output_layouts=Shard(1), use_local_output=False),
    }
    whole = harness.sharded(
        module,
        [Shard(1)],
        [Shard(1)],
        world_size=size,
        prepare=lambda m, mesh: parallelize_module(m, mesh, plan),
    )
    assert harness.check(whole, torch.randn(2, 6, 5), reference=module, **EXAMPLE_ONLY).status == "passed"


def test_a_parameter_that_prepare_adds_is_unproved():
    def check(trains):
        def prepare(module, _):
            module.append(nn.PReLU(init=1.0).requires_grad_(trains))

        module = nn.Sequential(nn.Linear(5, 3))
        whole = harness.sharded(module, [R], [R], prepare=prepare)
        return harness.check(whole, torch.randn(4, 5), reference=module, **EXAMPLE_ONLY)

    assert check(False).status == "passed"
    with pytest.raises(harness.Unproved, match=r"not compared.*\(1,\)"):
        check(True)


class MeanLoss(Block):
    def forward(self, x):
        return super().forward(x).square().mean()


def summing(_, bucket):
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])


@slow
def test_a_data_parallel_wrapper_reduces_in_its_hooks():
    def check(hook):
        def prepare(module, _):
            wrapped = nn.parallel.DistributedDataParallel(module)
            if hook:
                wrapped.register_comm_hook(None, hook)
            return wrapped

        whole = harness.sharded(MeanLoss(), [Shard(0)], [Partial("avg")], prepare=prepare)
        options = {"checks": ["output", "gradient", "state"], "skip": ["shapes", "second-backward"]}
        return harness.check(whole, torch.randn(6, 5), reference=MeanLoss(), **options)

    assert check(summing).status == "passed"
    with pytest.raises(harness.VerificationError, match="too small by the world size"):
        check(None)


@slow
def test_fully_shard_in_a_script_that_imports_it_by_name():
    script = """
import torch, harness
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

def prepare(module, mesh):
    fully_shard(module, mesh=mesh)
    module.set_gradient_divide_factor(1)
    module.set_force_sum_reduction_for_comms(True)

module = torch.nn.Linear(5, 3)
whole = harness.sharded(module, [Shard(0)], [Shard(0)], prepare=prepare)
harness.check(whole, torch.randn(6, 5), reference=module, checks=["output", "gradient"], strict=True)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=240)


def repeated(x):
    return x.repeat(2, 1)


def halves(x):
    return x.unflatten(0, (2, len(x) // 2))


def added(x):
    return halves(x).sum(0)


def swapped(x):
    return x.unflatten(0, (2, 2, len(x) // 4)).transpose(0, 1).flatten(0, 2)


SOUND = {
    "all_reduce": (lambda x: differentiable.all_reduce(x), Partial("avg"), added),
    "broadcast": (lambda x: differentiable.broadcast(x, 0), Shard(0), lambda x: repeated(halves(x)[0])),
    "reduce_scatter": (
        lambda x: differentiable.reduce_scatter(x.new_empty(x.chunk(2)[0].shape), list(x.chunk(2))),
        Shard(0),
        added,
    ),
    "functional all_reduce": (
        lambda x: functional.all_reduce(x, "sum", dist.group.WORLD),
        Partial("avg"),
        added,
    ),
    "all_to_all_single": (
        lambda x: differentiable.all_to_all_single(x.new_empty(x.shape), x),
        Shard(0),
        swapped,
    ),
    "functional all_gather": (
        lambda x: functional.all_gather_tensor_autograd(x, 0, dist.group.WORLD),
        Shard(0),
        repeated,
    ),
    "functional reduce_scatter": (
        lambda x: functional.reduce_scatter_tensor_autograd(x, "sum", 0, dist.group.WORLD),
        Shard(0),
        added,
    ),
    "functional all_to_all": (
        lambda x: functional.all_to_all_single_autograd(x, None, None, dist.group.WORLD),
        Shard(0),
        swapped,
    ),
}


@slow
@pytest.mark.parametrize("name", SOUND)
def test_pytorchs_differentiable_collectives(name):
    fn, output, reference = SOUND[name]
    whole = harness.sharded(fn, [Shard(0)], [output])
    assert harness.check(whole, torch.randn(8, 3), reference=reference, **EXAMPLE_ONLY).status == "passed"
