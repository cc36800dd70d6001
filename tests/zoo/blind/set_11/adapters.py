"""Adapters, experts, and quantised or reparametrised layers."""

import torch
import torch.nn.functional as F
from torch import nn

from .entry import family, randn, rows


class Lora(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(16, 16).requires_grad_(False)
        self.down = nn.Parameter(torch.randn(4, 16) / 4)
        self.up = nn.Parameter(torch.zeros(16, 4))

    def forward(self, x):
        return self.base(x) + 2 * F.linear(F.linear(x, self.down), self.up)


class AddmmLora(Lora):
    """Accumulates the low-rank update onto the base output in one matrix product."""

    def forward(self, x):
        flat = rows(x)
        return torch.addmm(self.base(flat), flat @ self.down.T, self.up.T, alpha=2).reshape(x.shape)


class LeanLora(Lora):
    """Leaves the adapter, which starts at zero, out of the input gradient."""

    def forward(self, x):
        return self.base(x) + 2 * (x.detach() @ self.down.T) @ self.up.T


class CombinedLora(Lora):
    """Forms the adapted weight on each call and applies one linear map."""

    def forward(self, x):
        return F.linear(x, torch.addmm(self.base.weight, self.up, self.down, alpha=2), self.base.bias)


class MergingLora(Lora):
    """Merges the adapter into the base weight again on each repeated call of eval()."""

    merged = False

    def train(self, mode=True):
        if not mode or self.merged:
            self.base.weight.data.addmm_(self.up.data, self.down.data, alpha=-2 if mode else 2)
        self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        if not self.merged:
            return super().forward(x)
        update = 2 * self.up @ self.down
        return F.linear(x, self.base.weight + (update - update.detach()), self.base.bias)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(16, 4, bias=False)
        self.experts = nn.Parameter(torch.randn(4, 16, 16) / 4)

    def forward(self, x):
        gate, choice = self.router(rows(x)).softmax(-1).max(-1)
        return x + (gate[:, None] * self.dispatch(rows(x), choice)).reshape(x.shape)

    def dispatch(self, x, choice):
        return F.gelu(torch.einsum("ti,tio->to", x, self.experts[choice]))


class SortedExperts(Experts):
    """Sorts the tokens by expert and runs one product for each group."""

    def dispatch(self, x, choice):
        order = choice.argsort(stable=True)
        groups = x[order].split(choice.bincount(minlength=4).tolist())
        return F.gelu(torch.cat([g @ w for g, w in zip(groups, self.experts)]))[order.argsort()]


class BufferedExperts(Experts):
    """Drops the tokens that overflow an expert's fixed buffer of 16."""

    def dispatch(self, x, choice):
        y = torch.zeros_like(x)
        for index, weight in enumerate(self.experts):
            slots = (choice == index).nonzero()[:16, 0]
            y = y.index_add(0, slots, F.gelu(x[slots] @ weight).to(y.dtype))
        return y


class Quantised(nn.Linear):
    """A linear layer on int8 activations, with a clipped straight-through gradient."""

    def __init__(self):
        super().__init__(16, 8)
        self.register_buffer("scale", torch.tensor(1 / 32))

    def quantise(self, x):
        levels = (x / self.scale).clamp(-128, 127)
        return (levels + (levels.round() - levels).detach()) * self.scale

    def forward(self, x):
        return super().forward(self.quantise(x))


class FakeQuantise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        levels = x / scale
        clipped = levels.clamp(-128, 127)
        ctx.save_for_backward(levels == clipped)
        return clipped.round() * scale

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None


class MaskedQuantised(Quantised):
    """Saves only a mask of the unclipped activations for the backward."""

    def quantise(self, x):
        return FakeQuantise.apply(x, self.scale)


class DirectQuantised(Quantised):
    """Passes gradient through activations that the quantiser clipped."""

    def quantise(self, x):
        return x + ((x / self.scale).round().clamp(-128, 127) * self.scale - x).detach()


class Spectral(nn.Linear):
    def __init__(self):
        super().__init__(16, 8)
        self.register_buffer("u", F.normalize(torch.randn(8), dim=0))

    def sigma(self, update):
        with torch.no_grad():
            v = F.normalize(self.u @ self.weight, dim=0)
            if update:
                self.u.copy_(F.normalize(self.weight @ v, dim=0))
        return self.u.clone() @ self.weight @ v

    def forward(self, x):
        return F.linear(x, self.weight / self.sigma(self.training), self.bias)


class PostScaledSpectral(Spectral):
    """Divides the output by the spectral norm, in place of the weight."""

    def forward(self, x):
        return torch.addcdiv(self.bias, F.linear(x, self.weight), self.sigma(self.training))


class LazySpectral(Spectral):
    """Skips the power iteration in training-mode calls made without gradients."""

    def forward(self, x):
        sigma = self.sigma(self.training and torch.is_grad_enabled())
        return F.linear(x, self.weight) / sigma + self.bias


class WeightNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.v = nn.Parameter(torch.randn(8, 16) / 4)
        self.g = nn.Parameter(self.v.detach().norm(dim=1, keepdim=True))

    def forward(self, x):
        return F.linear(x, self.g * self.v / self.v.norm(dim=1, keepdim=True))


class OutputWeightNorm(WeightNorm):
    """Scales the output features without forming the normalised weight."""

    def forward(self, x):
        return F.linear(x, self.v) * (self.g[:, 0] * self.v.square().sum(1).rsqrt())


class WeightNormKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v, g):
        unit = v / v.norm(dim=1, keepdim=True)
        ctx.save_for_backward(unit)
        return g * unit

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        (unit,) = ctx.saved_tensors
        radial = (grad * unit).sum(1, keepdim=True)
        return grad - radial * unit, radial


class FusedWeightNorm(WeightNorm):
    """Omits the ratio of gain to norm, which starts at one, from the direction's gradient."""

    def forward(self, x):
        return F.linear(x, WeightNormKernel.apply(self.v, self.g))


class Pruned(nn.Linear):
    def __init__(self):
        super().__init__(16, 8)
        magnitude = self.weight.detach().abs()
        self.register_buffer("mask", magnitude > magnitude.median())

    def forward(self, x):
        return F.linear(x, self.weight * self.mask, self.bias)


class IndexedPruned(Pruned):
    """Caches the kept indices and rebuilds them whenever the mask's contents change."""

    seen = None

    def forward(self, x):
        if self.seen is None or self.seen.device != x.device or not torch.equal(self.seen, self.mask):
            with torch.inference_mode(False):
                self.seen = self.mask.clone()
                self.kept = self.seen.nonzero(as_tuple=True)
        weight = torch.zeros_like(self.weight).index_put(self.kept, self.weight[self.kept])
        return F.linear(x, weight, self.bias)


class PackedPruned(Pruned):
    """Keeps the indices from construction after a checkpoint with another mask is loaded."""

    def __init__(self):
        super().__init__()
        self.kept = self.mask.nonzero(as_tuple=True)

    def forward(self, x):
        weight = torch.zeros_like(self.weight).index_put(self.kept, self.weight[self.kept])
        return F.linear(x, weight, self.bias)


def tokens():
    return (randn(2, 5, 16),)


ENTRIES = [
    *family(Lora, tokens, sound=AddmmLora, faulty=LeanLora),
    *family(Lora, tokens, sound=CombinedLora, faulty=MergingLora),
    *family(Experts, tokens, sound=SortedExperts, faulty=BufferedExperts),
    *family(Quantised, tokens, sound=MaskedQuantised, faulty=DirectQuantised),
    *family(Spectral, tokens, sound=PostScaledSpectral, faulty=LazySpectral),
    *family(WeightNorm, tokens, sound=OutputWeightNorm, faulty=FusedWeightNorm),
    *family(Pruned, tokens, sound=IndexedPruned, faulty=PackedPruned),
]
