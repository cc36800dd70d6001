"""Adapters for fine-tuning."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable


def matrix(*shape):
    return nn.Parameter(torch.randn(shape) / shape[-1] ** 0.5)


class LoRA(nn.Module):
    def __init__(self, channels, width, rank):
        super().__init__()
        self.weight, self.down, self.up = matrix(width, channels), matrix(rank, channels), matrix(width, rank)

    def forward(self, x, scale=1.0):
        return x @ self.weight.T + scale * (x @ self.down.T @ self.up.T)


class SnapshotLoRA(LoRA):
    snapshot = None

    def current(self, sources, scale):
        if self.snapshot is None or self.snapshot[1] != scale:
            return False
        pairs = zip(sources, self.snapshot[0])
        return all(a.dtype == b.dtype and a.device == b.device and torch.equal(a, b) for a, b in pairs)

    def forward(self, x, scale=1.0):
        if torch.is_grad_enabled():
            return F.linear(x, self.weight + scale * (self.up @ self.down))
        sources = self.weight, self.down, self.up
        if not self.current(sources, scale):
            merged = self.weight + scale * (self.up @ self.down)
            self.snapshot = [source.clone() for source in sources], float(scale), merged
        return F.linear(x, self.snapshot[2])


class VersionedLoRA(LoRA):
    key = None

    def forward(self, x, scale=1.0):
        if torch.is_grad_enabled():
            return F.linear(x, torch.addmm(self.weight, self.up, self.down, alpha=scale))
        key = [(source.data_ptr(), source._version) for source in (self.weight, self.down, self.up)]
        if key != self.key:
            self.key, self.merged = key, torch.addmm(self.weight, self.up, self.down, alpha=scale)
        return F.linear(x, self.merged)


class DoRA(LoRA):
    """LoRA with a learned length for each weight row. The row norms are held constant."""

    def __init__(self, channels, width, rank):
        super().__init__(channels, width, rank)
        self.length = nn.Parameter(0.5 + torch.rand(width))

    def forward(self, x, scale=1.0):
        weight = self.weight + scale * self.up @ self.down
        return x @ (self.length[:, None] * weight / weight.norm(dim=1, keepdim=True).detach()).T


class GramDoRA(DoRA):
    def forward(self, x, scale=1.0):
        with torch.no_grad():
            cross = (self.weight @ self.down.T * self.up).sum(1)
            gram = (self.up @ (self.down @ self.down.T) * self.up).sum(1)
            squares = self.weight.square().sum(1) + scale * (2 * cross + gram)
        return LoRA.forward(self, x, scale) * (self.length * squares.rsqrt())


class TiledDoRA(DoRA):
    def forward(self, x, scale=1.0):
        with torch.no_grad():
            tiles = zip(self.weight.split(4, 1), self.down.split(4, 1))
            squares = sum((base + scale * (self.up @ down)).square().sum(1) for base, down in tiles)
        return LoRA.forward(self, x, scale) * (self.length * squares.rsqrt())


class AdapterBank(nn.Module):
    """A residual low-rank adapter chosen for each row."""

    def __init__(self, channels, rank, adapters):
        super().__init__()
        self.down, self.up = matrix(adapters, rank, channels), matrix(adapters, channels, rank)

    def forward(self, x, ids):
        return x + (self.up[ids] @ self.down[ids] @ x[..., None])[..., 0]


class GatherMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bank, ids):
        ctx.save_for_backward(x, bank, ids)
        return torch.einsum("boi,bi->bo", bank[ids], x)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, bank, ids = ctx.saved_tensors
        dbank = torch.zeros_like(bank)
        dbank[ids] += grad[:, :, None] * x[:, None]
        return torch.einsum("boi,bo->bi", bank[ids], grad), dbank, None


class GroupedBank(AdapterBank):
    def forward(self, x, ids):
        out = x
        for adapter in ids.unique().tolist():
            rows = (ids == adapter).nonzero()[:, 0]
            out = out.index_add(0, rows, x[rows] @ self.down[adapter].T @ self.up[adapter].T)
        return out


class GatheredBank(AdapterBank):
    def forward(self, x, ids):
        return x + GatherMatmul.apply(GatherMatmul.apply(x, self.down, ids), self.up, ids)


class PrefixAttention(nn.Module):
    """Causal self-attention in which every position also sees a learned prefix."""

    def __init__(self, channels, length):
        super().__init__()
        self.qkv = nn.Linear(channels, 3 * channels, bias=False)
        self.keys, self.values = matrix(length, channels), matrix(length, channels)

    def project(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
        q = q / x.shape[-1] ** 0.5
        return q @ self.keys.T, (q @ k.mT).masked_fill(future, -torch.inf), v

    def forward(self, x):
        prefix, own, v = self.project(x)
        values = torch.cat([self.values.expand(len(x), -1, -1), v], 1)
        return torch.cat([prefix, own], -1).softmax(-1) @ values


class GatedPrefixAttention(PrefixAttention):
    def forward(self, x):
        prefix, own, v = self.project(x)
        gate = (prefix.logsumexp(-1, True) - own.logsumexp(-1, True)).detach().sigmoid()
        return torch.lerp(own.softmax(-1) @ v, prefix.softmax(-1) @ self.values, gate)


class SplitPrefixAttention(PrefixAttention):
    def forward(self, x):
        prefix, own, v = self.project(x)
        top = torch.maximum(prefix.amax(-1, True), own.amax(-1, True)).detach()
        prefix, own = (prefix - top).exp(), (own - top).exp()
        return (prefix @ self.values + own @ v) / (prefix.sum(-1, True) + own.sum(-1, True))


class FiLM(nn.Module):
    """A projection of (batch, time, channels), scaled by a (batch, width) gain."""

    def __init__(self, channels, width):
        super().__init__()
        self.weight = matrix(width, channels)

    def forward(self, x, gain):
        return (x @ self.weight.T) * gain[:, None]


class Modulate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, gain):
        out = hidden * gain
        ctx.save_for_backward(out, gain)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        out, gain = ctx.saved_tensors
        return grad * gain, (grad * out).sum(1, True) / torch.where(gain == 0, 1, gain)


class LeanFiLM(FiLM):
    def forward(self, x, gain):
        return Modulate.apply(F.linear(x, self.weight), gain[:, None])


class FoldedFiLM(FiLM):
    def forward(self, x, gain):
        return x @ (gain[:, None] * self.weight.T)
