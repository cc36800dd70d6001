"""Modules with routing or state: experts, recurrent cells, buffers, checkpoints and reversible layers."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from .common import labels, randn, require, twins, wide

ENTRIES = []
sound, faulty = labels(ENTRIES)


class Experts(nn.Module):
    """Top-2 routing. An expert takes tokens in order until it is full; ties go to the lower expert."""

    def __init__(self, width, count, capacity_factor):
        super().__init__()
        self.router = nn.Parameter(torch.randn(count, width) * width**-0.5)
        self.up = nn.Parameter(torch.randn(count, width, width) * width**-0.5)
        self.down = nn.Parameter(torch.randn(count, width, width) * width**-0.5)
        self.capacity_factor = capacity_factor

    def route(self, x):
        require(x.dim() == 2, "expected (tokens, width)")
        top, chosen = F.linear(wide(x), wide(self.router)).sort(dim=-1, descending=True, stable=True)
        capacity = math.ceil(self.capacity_factor * 2 * len(x) / len(self.router))
        return top[:, :2].softmax(-1), chosen[:, :2], capacity

    def forward(self, x):
        gates, chosen, capacity = self.route(x)
        onehot = F.one_hot(chosen, len(self.router))
        weights = (gates[..., None] * onehot).sum(1) * (onehot.sum(1).cumsum(0) <= capacity)
        return (weights.T[..., None].to(x.dtype) * (F.silu(x @ self.up) @ self.down)).sum(0)


class GatheredExperts(Experts):
    def forward(self, x):
        gates, chosen, capacity = self.route(x)
        x32 = wide(x)
        out = torch.zeros_like(x32)
        for expert, (up, down) in enumerate(zip(wide(self.up), wide(self.down), strict=True)):
            token, slot = (chosen == expert).nonzero()[:capacity].T
            out = out.index_add(0, token, gates[token, slot, None] * (F.silu(x32[token] @ up) @ down))
        return out.to(x.dtype)


class SlottedExperts(Experts):
    def forward(self, x):
        gates, chosen, capacity = self.route(x)
        queue = F.one_hot(chosen, len(self.router)).sum(1).cumsum(0) - 1
        slot = queue.gather(1, chosen).clamp(max=capacity - 1)
        inbox = x.new_zeros(len(self.router), capacity, x.shape[1])
        inbox = inbox.index_put((chosen, slot), x[:, None].expand(-1, 2, -1), accumulate=True)
        return (gates[..., None] * (F.silu(inbox @ self.up) @ self.down)[chosen, slot]).sum(1)


@sound
def moe_with_drops(n=40):
    """It gathers each expert's tokens and drops the same overflow as the dense reference."""
    return *twins(GatheredExperts, Experts, 16, 4, 1.0), (randn(n, 16),), {}


@sound
def moe_dropless(n=30):
    """It routes and combines in float32, with room for every token."""
    return (
        *twins(GatheredExperts, Experts, 16, 8, 4.0, dtype=torch.half),
        (randn(n, 16, dtype=torch.half),),
        {},
    )


@faulty
def moe_slotted(n=48):
    """Tokens beyond an expert's capacity pile into its last slot instead of being dropped."""
    return *twins(SlottedExperts, Experts, 16, 8, 1.75), (randn(n, 16),), {}


class Gru(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        self.cell = nn.GRUCell(inputs, width)

    def forward(self, x, h):
        states = []
        for step in x:
            h = self.cell(step, h)
            states.append(h)
        return torch.stack(states)


class HoistedGru(Gru):
    def scan(self, x, h):
        states = []
        for step in F.linear(x, self.cell.weight_ih, self.cell.bias_ih):
            xr, xz, xn = step.chunk(3, -1)
            hr, hz, hn = F.linear(h, self.cell.weight_hh, self.cell.bias_hh).chunk(3, -1)
            h = torch.lerp(torch.tanh(xn + torch.sigmoid(xr + hr) * hn), h, torch.sigmoid(xz + hz))
            states.append(h)
        return torch.stack(states)

    def forward(self, x, h):
        return self.scan(x, h)


class SegmentedGru(HoistedGru):
    def forward(self, x, h):
        states = []
        for segment in x.split(32):
            states.append(self.scan(segment, h))
            h = states[-1][-1].detach()
        return torch.cat(states)


@sound
def gru_hoisted(n=12):
    """It projects all steps at once and blends the state with lerp."""
    return *twins(HoistedGru, Gru, 10, 14), (randn(n, 3, 10), randn(3, 14)), {}


@faulty
def gru_segmented(n=12):
    """It detaches the state between 32-step segments, which truncates the gradient of longer sequences."""
    return *twins(SegmentedGru, Gru, 10, 14), (randn(n, 3, 10), randn(3, 14)), {}


class NormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, mean, rstd, batch_statistics):
        ctx.save_for_backward(x, mean.clone(), rstd)
        ctx.batch_statistics = batch_statistics
        return (x - mean) * rstd

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, mean, rstd = ctx.saved_tensors
        if ctx.batch_statistics:
            normal = (x - mean) * rstd
            grad = grad - grad.mean(0) - normal * (grad * normal).mean(0)
        return grad * rstd, None, None, None


class FusedNorm(nn.BatchNorm1d):
    def unbias(self, var, count):
        return var * (count / (count - 1))

    def normalise(self, x, mean, rstd):
        return NormFunction.apply(x, mean, rstd, self.training)

    def forward(self, x):
        require(x.dim() == 2 and x.shape[1] == self.num_features, "expected (batch, features)")
        mean, var = self.running_mean.double(), self.running_var.double()
        if self.training:
            require(len(x) > 1, "training needs at least two rows")
            var, mean = torch.var_mean(x.detach().double(), 0, correction=0)
            self.running_mean.lerp_(mean.to(self.running_mean), self.momentum)
            self.running_var.lerp_(self.unbias(var, len(x)).to(self.running_var), self.momentum)
            self.num_batches_tracked += 1
        return (self.normalise(x.double(), mean, (var + self.eps).rsqrt()) * self.weight + self.bias).to(
            x.dtype
        )


class BiasedNorm(FusedNorm):
    def unbias(self, var, count):
        return var


class OnePathNorm(FusedNorm):
    def normalise(self, x, mean, rstd):
        return NormFunction.apply(x, mean, rstd, True)


@sound
def batch_norm_fused(n=24):
    """It takes statistics in float64 and has a backward for each mode."""
    return *twins(FusedNorm, nn.BatchNorm1d, 12), (randn(n, 12),), {}


@faulty
def batch_norm_running(n=24):
    """Its running variance lacks Bessel's correction."""
    return *twins(BiasedNorm, nn.BatchNorm1d, 12), (randn(n, 12),), {}


@faulty
def batch_norm_one_path(n=24):
    """It uses the training backward in evaluation mode too."""
    return *twins(OnePathNorm, nn.BatchNorm1d, 12), (randn(n, 12),), {}


class Residual(nn.Module):
    def __init__(self, width, norm):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(norm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
            for _ in range(2)
        )

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x


class Checkpointed(Residual):
    def forward(self, x):
        for layer in self.layers:
            x = x + checkpoint(layer, x, use_reentrant=False)
        return x


@sound
def checkpoint_layer_norm(n=10):
    """It recomputes stateless layers during the backward."""
    pair = twins(Checkpointed, Residual, 16, nn.LayerNorm, dtype=torch.bfloat16)
    return *pair, (randn(n, 16, dtype=torch.bfloat16),), {}


@faulty
def checkpoint_batch_norm(n=10):
    """Recomputation updates the running statistics a second time in each step."""
    return *twins(Checkpointed, Residual, 16, nn.BatchNorm1d), (randn(n, 16),), {}


class Coupling(nn.Module):
    def __init__(self, half, depth):
        super().__init__()
        self.weights = nn.Parameter(torch.randn(depth, half, half) * half**-0.5)

    def forward(self, x):
        a, b = x.chunk(2, -1)
        for weight in self.weights:
            a, b = b, a + torch.tanh(b @ weight)
        return torch.cat([a, b], -1)


class ReversibleFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weights, reuse):
        a, b = x.chunk(2, -1)
        for weight in weights:
            a, b = b, a + torch.tanh(b @ weight)
        ctx.save_for_backward(weights)
        ctx.streams, ctx.reuse = (a.clone(), b.clone()), reuse
        return torch.cat([a, b], -1)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        (weights,), (a, b), (da, db) = ctx.saved_tensors, ctx.streams, grad.chunk(2, -1)
        dweights = []
        for weight in weights.flip(0):
            update = torch.tanh(a @ weight)
            inner = db * (1 - update.square())
            dweights.append(a.flatten(0, -2).T @ inner.flatten(0, -2))
            a, b = b.sub_(update) if ctx.reuse else b - update, a
            da, db = db, da + inner @ weight.T
        return torch.cat([da, db], -1), torch.stack(dweights[::-1]), None


class Reversible(Coupling):
    def forward(self, x):
        return ReversibleFunction.apply(x.double(), self.weights.double(), False).to(x.dtype)


class InPlaceReversible(Coupling):
    def forward(self, x):
        return ReversibleFunction.apply(x, self.weights, True)


@sound
def reversible_stack(n=9):
    """It rebuilds each layer's input from its output, with both streams in float64."""
    return *twins(Reversible, Coupling, 8, 4), (randn(2, n, 16),), {}


@faulty
def reversible_in_place(n=9):
    """It rebuilds activations in its saved buffers, so a second backward through the graph is wrong."""
    return *twins(InPlaceReversible, Coupling, 8, 4), (randn(2, n, 16),), {}
