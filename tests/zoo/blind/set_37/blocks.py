"""Feed-forward, attention and graph blocks."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from .adapters import matrix


class SwiGLU(nn.Module):
    def __init__(self, channels, width):
        super().__init__()
        self.gate, self.up = matrix(width, channels), matrix(width, channels)
        self.down = matrix(channels, width)

    def forward(self, x):
        return (F.silu(x @ self.gate.T) * (x @ self.up.T)) @ self.down.T


class GatedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gate, up):
        ctx.save_for_backward(x, gate, up)
        return F.silu(x @ gate.T) * (x @ up.T)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, gate, up = ctx.saved_tensors
        a, b = x @ gate.T, x @ up.T
        s = a.sigmoid()
        da, db = grad * b * s * (1 + a * (1 - s)), grad * a * s
        dx, dgate, dup = db @ up, None, db.T @ x
        if ctx.needs_input_grad[1]:
            dx, dgate = dx + da @ gate, da.T @ x
        return dx, dgate, dup


def gated_slice(x, gate, up, down):
    a, b = F.linear(x, torch.cat([gate, up])).chunk(2, -1)
    return F.linear(F.silu(a) * b, down)


class ShardedSwiGLU(SwiGLU):
    def forward(self, x):
        shards = zip(self.gate.split(8), self.up.split(8), self.down.split(8, 1))
        return sum(checkpoint(gated_slice, x, *shard, use_reentrant=False) for shard in shards)


class FusedSwiGLU(SwiGLU):
    def forward(self, x):
        hidden = GatedProduct.apply(x.reshape(-1, x.shape[-1]), self.gate, self.up)
        return F.linear(hidden, self.down).reshape(x.shape)


class Experts(nn.Module):
    """A mixture that sends every row to its best expert and drops none."""

    def __init__(self, channels, experts):
        super().__init__()
        self.router, self.weight = matrix(experts, channels), matrix(experts, channels, channels)

    def route(self, x):
        return (x @ self.router.T).softmax(-1).max(-1)

    def forward(self, x):
        gate, choice = self.route(x)
        return gate[:, None] * (self.weight[choice] @ x[..., None])[..., 0].tanh()


class PaddedExperts(Experts):
    def forward(self, x):
        gate, choice = self.route(x)
        experts = len(self.weight)
        capacity = max(8, 2 * len(x) // experts)
        slot = F.one_hot(choice, experts).cumsum(0).gather(1, choice[:, None])[:, 0] - 1
        slot = slot.clamp(max=capacity - 1)
        inbox = x.new_zeros(experts, capacity, x.shape[1]).index_put((choice, slot), x)
        return gate[:, None] * (inbox @ self.weight.mT)[choice, slot].tanh()


class SortedExperts(Experts):
    def forward(self, x):
        gate, choice = self.route(x)
        order = choice.argsort(stable=True)
        groups = x[order].split(choice.bincount(minlength=len(self.weight)).tolist())
        out = torch.cat([F.linear(rows, weight) for rows, weight in zip(groups, self.weight)])
        return gate[:, None] * out[order.argsort()].tanh()


class SqueezeExcite(nn.Module):
    def __init__(self, channels, width):
        super().__init__()
        self.squeeze, self.excite = nn.Linear(channels, width), nn.Linear(width, channels)

    def gates(self, pooled):
        return self.excite(F.silu(self.squeeze(pooled))).sigmoid()[..., None, None]

    def forward(self, x):
        return x * self.gates(x.mean((2, 3)))


class SpatialMean(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.shape = x.shape
        return x.flatten(2).mean(2)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return (grad / ctx.shape[-1] ** 2)[..., None, None].expand(ctx.shape)


class StripedExcite(SqueezeExcite):
    def forward(self, x):
        total = sum(stripe.sum((2, 3)) for stripe in x.split(3, 2))
        return self.gates(total / (x.shape[2] * x.shape[3])) * x


class PooledExcite(SqueezeExcite):
    def forward(self, x):
        return self.gates(SpatialMean.apply(x)) * x


class LocalAttention(nn.Module):
    """Each position attends to the last `window` positions, itself included."""

    def __init__(self, channels):
        super().__init__()
        self.qkv = nn.Linear(channels, 3 * channels, bias=False)

    def forward(self, x, window=4):
        q, k, v = self.qkv(x).chunk(3, -1)
        time = torch.arange(x.shape[1], device=x.device)
        lag = time[:, None] - time
        scores = (q @ k.mT / x.shape[-1] ** 0.5).masked_fill((lag < 0) | (lag >= window), -torch.inf)
        return x + scores.softmax(-1) @ v


class BlockLocalAttention(LocalAttention):
    def forward(self, x, window=4):
        q, k, v = self.qkv(x).chunk(3, -1)
        time = torch.arange(x.shape[1], device=x.device)
        parts = []
        for start in range(0, len(time), 16):
            rows, columns = slice(start, start + 16), slice(max(start - 16, 0), start + 16)
            lag = time[rows, None] - time[columns]
            seen = (lag >= 0) & (lag < window)
            parts.append(F.scaled_dot_product_attention(q[:, rows], k[:, columns], v[:, columns], seen))
        return x + torch.cat(parts, 1)


class BandedLocalAttention(LocalAttention):
    def forward(self, x, window=4):
        q, k, v = self.qkv(x).chunk(3, -1)
        window = min(window, x.shape[1])
        k, v = (F.pad(part, (0, 0, window - 1, 0)).unfold(1, window, 1) for part in (k, v))
        time = torch.arange(x.shape[1], device=x.device)
        padding = time[:, None] + time[:window] < window - 1
        scores = torch.einsum("btc,btcw->btw", q, k) / x.shape[-1] ** 0.5
        return x + torch.einsum("btw,btcw->btc", scores.masked_fill(padding, -torch.inf).softmax(-1), v)


class GraphMean(nn.Module):
    """Add the mean message over incoming edges. Edges are (source, target) columns and may repeat."""

    def __init__(self, channels):
        super().__init__()
        self.message = nn.Linear(channels, channels)

    def forward(self, x, edges):
        source, target = edges
        total = torch.zeros_like(x).index_add(0, target, self.message(x[source]))
        return x + total / target.bincount(minlength=len(x)).clamp(min=1)[:, None]


class AdjacencyGraphMean(GraphMean):
    def forward(self, x, edges):
        source, target = edges
        counts = x.new_zeros(len(x), len(x))
        counts.index_put_((target, source), x.new_ones(len(source)), accumulate=True)
        return x + counts / counts.sum(1, True).clamp(min=1) @ self.message(x)


class ReduceFirstGraphMean(GraphMean):
    def forward(self, x, edges):
        source, target = edges
        index = target[:, None].expand(-1, x.shape[1])
        pooled = torch.zeros_like(x).scatter_reduce(0, index, x[source], "mean", include_self=False)
        return x + self.message(pooled)
