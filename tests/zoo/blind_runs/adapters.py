"""Pairs that train low-rank adapters on a frozen net."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from .common import faulty, run, sound, stream, swapped

WIDTH, RANK, SCALE = 16, 4, 2.0


class LoRA(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.down = nn.Parameter(torch.randn(RANK, WIDTH) / WIDTH**0.5)
        self.up = nn.Parameter(torch.zeros(WIDTH, RANK))

    def forward(self, x):
        return self.base(x) + SCALE * (x @ self.down.T @ self.up.T)


class MergedLoRA(LoRA):
    def forward(self, x):
        return F.linear(x, torch.addmm(self.base.weight, self.up, self.down, alpha=SCALE), self.base.bias)


class LoRAKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, down, up, down_scale):
        ctx.save_for_backward(x, weight, down, up)
        ctx.down_scale = down_scale
        return F.linear(x, weight, bias).addmm_(x @ down.T, up.T, alpha=SCALE)

    @staticmethod
    def backward(ctx, grad):
        x, weight, down, up = ctx.saved_tensors
        inner = grad @ up
        grad_x = (grad @ weight).addmm_(inner, down, alpha=SCALE)
        return grad_x, None, None, ctx.down_scale * inner.T @ x, SCALE * grad.T @ (x @ down.T), None


class FusedLoRA(LoRA):
    def __init__(self, down_scale=SCALE):
        super().__init__()
        self.down_scale = down_scale

    def forward(self, x):
        return LoRAKernel.apply(x, self.base.weight, self.base.bias, self.down, self.up, self.down_scale)


class ReentrantLoRA(LoRA):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=True)


def network(layer=LoRA):
    return nn.Sequential(layer(), nn.GELU(), layer(), nn.GELU(), layer(), nn.GELU(), nn.Linear(WIDTH, 8))


def loss(model, step):
    x = torch.randn(12, WIDTH, generator=stream(step))
    return F.cross_entropy(model(x), x[:, :8].argmax(1))


plain = run(network, loss)

ENTRIES = [
    sound(
        "lora_merged",
        "The adapter is added to the frozen weight before the product.",
        run(partial(network, MergedLoRA), loss),
        plain,
    ),
    sound(
        "lora_kernel",
        "The base layer and its adapter share one hand-written forward and backward.",
        run(partial(network, FusedLoRA), loss),
        plain,
    ),
    faulty(
        "lora_backward_omits_scale",
        "One down projection's gradient omits the scale, unseen while the up projection is zero.",
        run(swapped(network, partial(FusedLoRA, down_scale=1.0), "2"), loss),
        plain,
        step=2,
        place="2.down",
    ),
    faulty(
        "lora_reentrant_checkpoint",
        "A reentrant checkpoint whose input needs no gradient leaves the first adapter untrained.",
        run(swapped(network, ReentrantLoRA, "0"), loss),
        plain,
        step=1,
        place="0",
    ),
]
