"""Parallel layers, each with its single-device form and the faults that can be planted in it."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import Partial, Replicate, Shard

import harness


class Paired(torch.autograd.Function):
    """One collective in the forward, and another in the backward."""

    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.transposed = backward, forward
        return forward(x)

    @staticmethod
    def backward(ctx, g):
        return Paired.apply(g, *ctx.transposed), None, None


paired = Paired.apply


def kept(x):
    return x.clone()


def summed(x, op=dist.ReduceOp.SUM):
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, op)
    return total


def averaged(x):
    return summed(x) / dist.get_world_size()


def gathered(x):
    parts = [x.new_empty(x.shape) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x.contiguous())
    return torch.cat(parts)


def sliced(x, shift=0):
    size = dist.get_world_size()
    return x.tensor_split(size)[(dist.get_rank() + shift) % size].clone()


def scattered(x, shift=0):
    return sliced(summed(x), shift)


def passed_on(x, step=1):
    rank, size, received = dist.get_rank(), dist.get_world_size(), x.new_empty(x.shape)
    sending = dist.isend(x.contiguous(), (rank + step) % size)
    dist.recv(received, (rank - step) % size)
    sending.wait()
    return received


def exchanged(x):
    received = x.new_empty(x.shape)
    dist.all_to_all_single(received, x.contiguous())
    return received


def mlp(x, up, down, fault=None):
    x = paired(x, kept, kept if fault == "input never reduced" else summed)
    y = F.gelu(x @ up) @ down
    return paired(y, summed, summed if fault == "reduced twice" else kept)


def plain_mlp(x, up, down):
    return F.gelu(x @ up) @ down


def cross_entropy(logits, target, fault=None):
    width = logits.shape[1]
    shifted = logits - summed(logits.detach().amax(1, keepdim=True), dist.ReduceOp.MAX)
    own = target[:, None] == torch.arange(width) + width * dist.get_rank()
    picked = paired(torch.where(own, shifted, 0).sum(1), summed, kept)
    total = paired(shifted.exp().sum(1), summed, summed if fault == "reduced twice" else kept)
    loss = total.log() - picked
    return loss if fault == "no label is ignored" else loss.masked_fill(target == -100, 0)


def plain_cross_entropy(logits, target):
    return F.cross_entropy(logits, target, reduction="none")


def contrastive(a, b, fault=None):
    backward = {"slices without summing": sliced, "wrong slice": partial(scattered, shift=1)}
    everyones = (
        gathered(b.detach()) if fault == "unseen" else paired(b, gathered, backward.get(fault, scattered))
    )
    return F.cross_entropy(a @ everyones.T, torch.arange(len(a)) + len(a) * dist.get_rank())


def plain_contrastive(a, b):
    return F.cross_entropy(a @ b.T, torch.arange(len(a)))


def norm(x, weight, fault=None):
    return plain_norm(
        x, paired(weight, kept, {"never reduced": kept, "averaged": averaged}.get(fault, summed))
    )


def plain_norm(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5) * weight


def ring_attention(q, k, v, fault=None):
    block, scores, values = torch.cat([k, v], 1), [], []
    for step in range(dist.get_world_size()):
        if step:
            block = paired(block, passed_on, kept if fault == "stays" else partial(passed_on, step=-1))
        scores.append(q @ block[:, : k.shape[1]].T)
        values.append(block[:, k.shape[1] :])
    return torch.cat(scores, 1).softmax(1) @ torch.cat(values)


def plain_attention(q, k, v):
    return (q @ k.T).softmax(1) @ v


def experts(x, weight, fault=None):
    """x is (experts, tokens, width), with its tokens sharded. Each rank has some of the experts."""
    size, (count, tokens, width) = dist.get_world_size(), x.shape
    arrived = paired(x, exchanged, kept if fault == "not sent back" else exchanged)
    y = torch.tanh(arrived.view(size, count // size, tokens, width) @ weight)
    return paired(y.flatten(0, 1), exchanged, exchanged)


def plain_experts(x, weight):
    return torch.tanh(x @ weight)


@dataclass
class Layer:
    fn: Any
    reference: Any
    shapes: list
    inputs: list
    output: Any

    def example(self):
        generator = torch.Generator().manual_seed(0)
        tensors = [torch.randn(shape, generator=generator) for shape in self.shapes]
        if self.fn is cross_entropy:
            tensors.append(torch.randint(self.shapes[0][1], self.shapes[0][:1], generator=generator))
        return tensors

    def whole(self, world_size=2, fault=None, **options):
        fn = partial(self.fn, fault=fault)
        return harness.sharded(fn, self.inputs, [self.output], world_size=world_size, **options)

    def check(self, world_size=2, fault=None, **options):
        options = {"reference": self.reference} | options
        return harness.check(self.whole(world_size, fault), *self.example(), **options)


R = Replicate()
LAYERS = {
    "mlp": Layer(mlp, plain_mlp, [(5, 7), (7, 12), (12, 7)], [R, Shard(1), Shard(0)], R),
    "cross-entropy": Layer(cross_entropy, plain_cross_entropy, [(5, 12)], [Shard(1), R], R),
    "contrastive": Layer(contrastive, plain_contrastive, [(12, 5)] * 2, [Shard(0)] * 2, Partial("avg")),
    "norm": Layer(norm, plain_norm, [(12, 7), (7,)], [Shard(0), R], Shard(0)),
    "ring-attention": Layer(ring_attention, plain_attention, [(12, 5)] * 3, [Shard(0)] * 3, Shard(0)),
    "experts": Layer(experts, plain_experts, [(12, 24, 5), (12, 5, 7)], [Shard(1), Shard(0)], Shard(1)),
}
