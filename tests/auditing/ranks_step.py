"""One of two ranks. It takes its rank and a file to meet in, and prints the verdict on each step as JSON."""

import json
import sys
from contextlib import nullcontext, suppress
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import harness
from harness.auditing import collectives
from tests.auditing.planting import function, layers, through, wrong

RANK = int(sys.argv[1])


class Spoiling(TorchDispatchMode):
    """Beneath the audit, it stands for a library that makes all that rank 1 sends 1% too large."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d" and RANK == 1:
            given = dict(zip((each.name for each in func._schema.arguments), args))
            for each in collectives.tensors_of(given, "input"):
                each.mul_(1.01)
        return func(*args, **(kwargs or {}))


def each_collective():
    x, whole = torch.randn(4, 3) + RANK, torch.empty(8, 3)
    dist.all_reduce(summed := x.clone(), async_op=True).wait()
    dist.all_reduce(largest := x.clone(), dist.ReduceOp.MAX)
    dist.reduce(x.clone(), 0)
    dist.broadcast(copy := x.clone(), 1)
    dist.all_gather_into_tensor(whole, x)
    dist.all_gather(parts := [torch.empty(4, 3), torch.empty(4, 3)], x)
    dist.reduce_scatter_tensor(share := torch.empty(2, 3), x)
    dist.all_to_all_single(swapped := torch.empty(4, 3), x)
    return [summed, largest, copy, whole, *parts, share, swapped]


def message():
    x = torch.randn(3) + RANK
    dist.send(x, 0) if RANK else dist.recv(x, 1)
    return [x]


def trained(wrap, same_data=False):
    model = wrap(inner := layers(nn.Tanh(), nn.Identity()))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(0 if same_data else RANK)
    for _ in range(2):
        model(torch.randn(6, 8)).square().mean().backward()
        optimizer.step()
    return [getattr(each, "_local_tensor", each) for each in inner.parameters()]


def summing_backward():
    def backward(g, x):
        dist.all_reduce(total := g.clone())
        return total

    return [through(function(torch.clone, backward).apply)]


def verdict(step, beneath=nullcontext, audits=True):
    def run(context):
        torch.manual_seed(0)
        with beneath(), suppress(harness.VerificationError), context:
            found.append(step())

    found, audit = [], harness.audit()
    run(audit if audits else nullcontext())
    run(nullcontext())
    return {
        "status": audit.result.status,
        "message": audit.result.message,
        "undisturbed": all(map(torch.equal, *found)),
        "judged": sorted({each.op for each in audit.entries if each.judged and "c10d" in each.op}),
        "wrong": sorted(op for op, _, _ in wrong(audit)),
    }


if __name__ == "__main__":
    store = dist.FileStore(sys.argv[2], 2)
    dist.init_process_group("gloo", store=store, rank=RANK, world_size=2, timeout=timedelta(seconds=60))
    mesh = init_device_mesh("cpu", (2,))
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    wrappers = {
        "ddp": DistributedDataParallel,
        "compiled ddp": lambda model: DistributedDataParallel(torch.compile(model, backend="aot_eager")),
        "fsdp": partial(fully_shard, mesh=mesh),
    }
    split = partial(parallel.parallelize_module, device_mesh=mesh, parallelize_plan=plan)
    verdicts = {name: verdict(partial(trained, wrap)) for name, wrap in wrappers.items()} | {
        "tensor parallel": verdict(partial(trained, split, same_data=True)),
        "collectives": verdict(each_collective),
        "spoilt collectives": verdict(each_collective, Spoiling),
        "message": verdict(message),
        "spoilt message": verdict(message, Spoiling),
        "function": verdict(summing_backward),
        "alone": verdict(each_collective, audits=RANK == 0),
    }
    print(json.dumps(verdicts))
    dist.destroy_process_group()
