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
from torch.distributed.nn.functional import all_gather
from torch.distributed.tensor import parallel
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import harness
from harness.auditing import collectives, replicas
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


def trained(wrap, same_data=False, inner=None):
    model = wrap(inner := inner or layers(nn.Tanh(), nn.Identity()))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(0 if same_data else RANK)
    for _ in range(2):
        model(torch.randn(6, 8)).square().mean().backward()
        optimizer.step()
    return [getattr(each, "_local_tensor", each) for each in inner.parameters()]


def data_parallel(reduced=4, seed=0, rate=0.1, steps=2):
    """Plain data parallelism. Only the first `reduced` gradients are averaged."""
    model = layers(nn.Sequential(nn.Tanh(), nn.BatchNorm1d(8)))
    torch.manual_seed(seed)
    nn.init.normal_(model[0].weight)
    optimizer = torch.optim.SGD(model.parameters(), rate)
    torch.manual_seed(RANK)
    for _ in range(steps):
        optimizer.zero_grad()
        (model(torch.randn(6, 8)) - torch.randn(6, 8)).square().mean().backward()
        for parameter in list(model.parameters())[:reduced]:
            dist.all_reduce(parameter.grad)
        optimizer.step()
    return list(model.state_dict().values())


def unsynchronized():
    """The replicas have parted before their first gradient."""
    model = DistributedDataParallel(inner := layers(nn.Tanh()))
    inner[0].bias.data += 1e-3 * RANK
    return trained(lambda _: model, inner=inner)


class Gathered(nn.Linear):
    """A shard of a wider layer, which began with the same values on every rank."""

    def forward(self, x):
        return torch.cat(all_gather(super().forward(x)), -1).cumsum(-1)


def own_shards(sliced):
    """Shards that never meet. Their biases, at least, began alike."""
    whole, model = torch.randn(16, 8), nn.Linear(8, 8) if sliced else Gathered(8, 8)
    if sliced:
        model.weight.data, model.bias.data = whole.chunk(2)[RANK], torch.zeros(8)
    return trained(lambda _: model, same_data=True, inner=model)


def summing_backward():
    def backward(g, x):
        dist.all_reduce(total := g.clone())
        return total

    return [through(function(torch.clone, backward).apply)]


def verdict(step, beneath=nullcontext, audits=True, **options):
    def run(context):
        torch.manual_seed(0)
        with beneath(), suppress(harness.VerificationError), context:
            found.append(step())

    found, audit = [], harness.audit(**options)
    run(audit if audits else nullcontext())
    run(nullcontext())
    return {
        "status": audit.result.status,
        "message": audit.result.message,
        "undisturbed": all(map(torch.equal, *found)),
        "judged": sorted({each.op for each in audit.entries if each.judged and "c10d" in each.op}),
        "replicas": sum(each.judged for each in audit.entries if each.op == "replicas"),
        "wrong": sorted(op for op, _, _ in wrong(audit)),
    }


if __name__ == "__main__":
    store = dist.FileStore(sys.argv[2], 2)
    dist.init_process_group("gloo", store=store, rank=RANK, world_size=2, timeout=timedelta(seconds=60))
    # No step here should make a rank wait in vain.
    replicas._SECONDS = 3600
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
        "data parallel": verdict(data_parallel),
        "one gradient unreduced": verdict(partial(data_parallel, reduced=3)),
        "no gradient reduced": verdict(partial(data_parallel, reduced=0)),
        "meant to differ": verdict(partial(data_parallel, reduced=0), skip=["replicas"]),
        "another start": verdict(partial(data_parallel, seed=RANK, steps=1)),
        "another rate": verdict(partial(data_parallel, rate=0.1 + 0.01 * RANK, steps=1)),
        "ddp that has parted": verdict(unsynchronized),
        "sliced shards": verdict(partial(own_shards, sliced=True)),
        "equal shards": verdict(partial(own_shards, sliced=False)),
        "ddp alone": verdict(partial(trained, DistributedDataParallel), audits=RANK == 0),
        "alone": verdict(each_collective, audits=RANK == 0),
    }
    print(json.dumps(verdicts))
    dist.destroy_process_group()
