"""Language model blocks. Each base class is the reference for its subclasses."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class RmsNorm(nn.Module):
    def __init__(self, dim=24, eps=1e-6):
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(dim))

    def forward(self, x):
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return (wide * (wide.square().mean(-1, keepdim=True) + self.eps).rsqrt() * self.weight).to(x.dtype)


class FusedRms(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps):
        rstd = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
        unit = x * rstd
        ctx.save_for_backward(unit, rstd, weight)
        return unit * weight

    @staticmethod
    def backward(ctx, grad):
        unit, rstd, weight = ctx.saved_tensors
        grad_x = (grad - unit * (grad * unit).mean(-1, keepdim=True)) * weight * rstd
        return grad_x, (grad * unit).sum_to_size(weight.shape), None


class FusedRmsNorm(RmsNorm):
    def forward(self, x):
        return FusedRms.apply(x, self.weight, self.eps)


class LeanRms(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps):
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        rstd = (torch.linalg.vecdot(wide, wide)[..., None] / x.shape[-1] + eps).rsqrt()
        ctx.save_for_backward(x, rstd, weight)
        return (wide * rstd * weight).to(x.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        x, rstd, weight = ctx.saved_tensors
        unit, grad = x * rstd, grad.to(rstd.dtype)
        scaled = (grad * weight).sum_to_size(x.shape)
        grad_x = (scaled - unit * (scaled * unit).mean(-1, keepdim=True)) * rstd
        return grad_x.to(x.dtype), (grad * unit).sum_to_size(weight.shape).to(weight.dtype), None


class LeanRmsNorm(RmsNorm):
    def forward(self, x):
        return LeanRms.apply(x, self.weight, self.eps)


class TokenLoss(nn.Module):
    """Mean cross-entropy over the tokens whose target is not -100."""

    def __init__(self, dim=12, vocab=37):
        super().__init__()
        self.head = nn.Linear(dim, vocab)

    def forward(self, x, target):
        return F.cross_entropy(self.head(x).flatten(0, -2), target.flatten())


class CheckpointedTokenLoss(TokenLoss):
    def forward(self, x, target):
        def chunk_loss(rows, labels, weight, bias):
            return F.cross_entropy(F.linear(rows, weight, bias), labels, reduction="sum")

        losses = [
            checkpoint(chunk_loss, rows, labels, self.head.weight, self.head.bias, use_reentrant=False)
            for rows, labels in zip(x.flatten(0, -2).split(8), target.flatten().split(8), strict=True)
        ]
        return torch.stack(losses).sum() / (target != -100).sum()


class ChunkedTokenLoss(TokenLoss):
    def forward(self, x, target):
        total = 0
        for rows, labels in zip(x.flatten(0, -2).split(8), target.flatten().split(8)):
            total = total + F.cross_entropy(self.head(rows), labels, reduction="sum")
        return total / target.numel()


class Experts(nn.Module):
    def __init__(self, dim=8, hidden=12, experts=4, top=2):
        super().__init__()
        self.top = top
        self.router = nn.Linear(dim, experts, bias=False)
        self.up = nn.Parameter(torch.randn(experts, dim, hidden) * dim**-0.5)
        self.down = nn.Parameter(torch.randn(experts, hidden, dim) * hidden**-0.5)

    def route(self, x):
        logits, chosen = self.router(x).topk(self.top, -1)
        return logits.softmax(-1), chosen

    def forward(self, x):
        gates, chosen = self.route(x)
        out = torch.zeros_like(x)
        for i in range(len(self.up)):
            out = out + (gates * (chosen == i)).sum(-1, keepdim=True) * (
                F.silu(x @ self.up[i]) @ self.down[i]
            )
        return out


class GroupedExperts(Experts):
    def forward(self, x):
        gates, chosen = self.route(x)
        rows, order = x.reshape(-1, x.shape[-1]), chosen.flatten().argsort(stable=True)
        groups = rows[order // self.top].split(chosen.flatten().bincount(minlength=len(self.up)).tolist())
        y = torch.cat([F.silu(group @ up) @ down for group, up, down in zip(groups, self.up, self.down)])
        out = torch.zeros_like(rows)
        out[order // self.top] += y * gates.flatten()[order, None]
        return out.reshape(x.shape)


class SortedExperts(Experts):
    def forward(self, x):
        gates, chosen = self.route(x)
        rows, order = x.reshape(-1, x.shape[-1]), chosen.flatten().argsort(stable=True)
        groups = rows[order // self.top].split(chosen.flatten().bincount(minlength=len(self.up)).tolist())
        y = torch.cat([F.silu(group @ up) @ down for group, up, down in zip(groups, self.up, self.down)])
        return (y[order.argsort()].reshape(*gates.shape, x.shape[-1]) * gates[..., None]).sum(-2)


class Lora(nn.Module):
    def __init__(self, dim=12, out=10, rank=4, alpha=8.0):
        super().__init__()
        self.scale = alpha / rank
        self.base = nn.Linear(dim, out).requires_grad_(False)
        self.a = nn.Parameter(torch.randn(rank, dim) * dim**-0.5)
        self.b = nn.Parameter(torch.randn(out, rank) * 0.1)

    def forward(self, x):
        return self.base(x) + self.scale * (x @ self.a.T @ self.b.T)


class MergedLora(Lora):
    merged = None

    def forward(self, x):
        if self.training or torch.is_grad_enabled():
            return F.linear(x, self.base.weight + self.scale * self.b @ self.a, self.base.bias)
        if self.merged is None:
            self.merged = self.base.weight + self.scale * self.b @ self.a
        return F.linear(x, self.merged, self.base.bias)


class StackedLora(Lora):
    def forward(self, x):
        rows = x.reshape(-1, x.shape[-1])
        if len(rows) > 2 * x.shape[-1]:
            return F.linear(
                x, torch.addmm(self.base.weight, self.b, self.a, alpha=self.scale), self.base.bias
            )
        both = F.linear(rows, torch.cat([self.base.weight, self.a]))
        y, low = both.split([len(self.b), len(self.a)], 1)
        y = torch.addmm(y + self.base.bias, low, self.b.T, alpha=self.scale)
        return y.reshape(*x.shape[:-1], len(self.b))


class Swiglu(nn.Module):
    def __init__(self, dim=8, hidden=20):
        super().__init__()
        self.up = nn.Linear(dim, 2 * hidden)
        self.down = nn.Linear(hidden, dim, bias=False)

    def forward(self, x):
        gate, value = self.up(x).chunk(2, -1)
        return self.down(F.silu(gate) * value)


class GateAndProject(torch.autograd.Function):
    @staticmethod
    def forward(ctx, packed, weight):
        ctx.save_for_backward(packed, weight)
        gate, value = packed.chunk(2, -1)
        return F.linear(F.silu(gate).mul_(value), weight)

    @staticmethod
    def backward(ctx, grad):
        packed, weight = ctx.saved_tensors
        gate, value = packed.chunk(2, -1)
        sigmoid, inner = gate.sigmoid(), grad @ weight
        silu = gate * sigmoid
        grad_packed = torch.cat([inner * value * (sigmoid + silu * (1 - sigmoid)), inner * silu], -1)
        return grad_packed, grad.reshape(-1, len(weight)).T @ (silu * value).reshape(-1, weight.shape[1])


class RecomputedSwiglu(Swiglu):
    def forward(self, x):
        return GateAndProject.apply(self.up(x), self.down.weight)


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, value):
        sigmoid = gate.sigmoid()
        silu = gate * sigmoid
        ctx.save_for_backward(sigmoid, silu, value)
        return silu * value

    @staticmethod
    def backward(ctx, grad):
        sigmoid, silu, value = ctx.saved_tensors
        return grad * value * sigmoid * (1 + silu * (1 - sigmoid)), grad * silu


class FusedSwiglu(Swiglu):
    def forward(self, x):
        return self.down(Gate.apply(*self.up(x).chunk(2, -1)))


class Crf(nn.Module):
    """The log partition function of a linear-chain CRF. `transition[i, j]` scores tag i, then tag j."""

    def __init__(self, tags=5):
        super().__init__()
        self.transition = nn.Parameter(torch.randn(tags, tags) * 0.5)

    def forward(self, emissions):
        alpha = emissions[:, 0]
        for t in range(1, emissions.shape[1]):
            alpha = (alpha[:, :, None] + self.transition).logsumexp(1) + emissions[:, t]
        return alpha.logsumexp(1)


class TreeCrf(Crf):
    def forward(self, emissions):
        steps = self.transition + emissions[:, 1:, None, :]
        while steps.shape[1] > 1:
            paired = steps.shape[1] // 2 * 2
            products = (steps[:, 0:paired:2, :, :, None] + steps[:, 1:paired:2, None]).logsumexp(3)
            steps = torch.cat([products, steps[:, paired:]], 1)
        if steps.shape[1] == 0:
            return emissions[:, 0].logsumexp(1)
        return (emissions[:, 0, :, None] + steps[:, 0]).logsumexp((1, 2))


class MatmulCrf(Crf):
    def forward(self, emissions):
        alpha, kernel = emissions[:, 0], self.transition.exp()
        for emission in emissions.unbind(1)[1:]:
            peak = alpha.detach().amax(1, keepdim=True)
            alpha = F.linear((alpha - peak).exp(), kernel).log() + peak + emission
        return alpha.logsumexp(1)
