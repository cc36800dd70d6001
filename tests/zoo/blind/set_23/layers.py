"""Adapters, feed-forward layers, convolutions and embeddings."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from .entry import FAULTY, SOUND, module, randn


class Lora(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(8, 8)
        self.down = nn.Parameter(torch.randn(2, 8) / 3)
        self.up = nn.Parameter(torch.zeros(8, 2))
        self.scale, self.merged = 2.0, None

    def example(self):
        return (randn(4, 8),)

    def forward(self, x):
        return self.base(x) + self.scale * (x @ self.down.T @ self.up.T)


@module("serving_lora", FAULTY, "The merged inference weight survives later training and loading.")
class ServingLora(Lora):
    def forward(self, x):
        if self.training or torch.is_grad_enabled():
            return super().forward(x)
        if self.merged is None:
            self.merged = self.base.weight + self.scale * self.up @ self.down
        return F.linear(x, self.merged, self.base.bias)


class LowRank(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, down, up, scale):
        ctx.save_for_backward(x, down, up)
        ctx.scale = scale
        return scale * (x @ down.T @ up.T)

    @staticmethod
    def backward(ctx, g):
        x, down, up = ctx.saved_tensors
        return g @ up @ down, ctx.scale * (g @ up).T @ x, ctx.scale * g.T @ (x @ down.T), None


@module("manual_lora", FAULTY, "The input gradient omits the scale, hidden while the up matrix is zero.")
class ManualLora(Lora):
    def forward(self, x):
        return self.base(x) + LowRank.apply(x.reshape(-1, 8), self.down, self.up, self.scale).view_as(x)


@module("merged_lora", SOUND, "Merges the adapter afresh, and differentiably, on each call.")
class MergedLora(Lora):
    def forward(self, x):
        return F.linear(x, self.base.weight + self.scale * self.up @ self.down, self.base.bias)


class Glu(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 12), nn.Linear(8, 12), nn.Linear(12, 8)

    def example(self):
        return (randn(4, 8),)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


@module("recomputed_glu", FAULTY, "Reentrant checkpoint loses weight gradients if the input needs none.")
class RecomputedGlu(Glu):
    def forward(self, x):
        return self.down(checkpoint(lambda t: F.silu(self.gate(t)) * self.up(t), x, use_reentrant=True))


@module("packed_glu", SOUND, "One product with the concatenated gate and up weights.")
class PackedGlu(Glu):
    def forward(self, x):
        weight = torch.cat([self.gate.weight, self.up.weight])
        a, b = F.linear(x, weight, torch.cat([self.gate.bias, self.up.bias])).chunk(2, -1)
        return self.down(F.silu(a) * b)


class Rms(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(8))

    def example(self):
        return (randn(4, 8),)

    def forward(self, x):
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return (wide * (wide.square().mean(-1, True) + 1e-6).rsqrt()).to(x) * self.weight


@module("lean_rms", FAULTY, "Squares in the input dtype, which overflows float16 above 256.")
class LeanRms(Rms):
    def forward(self, x):
        return x * ((x * x).mean(-1, True) + 1e-6).rsqrt() * self.weight


@module("native_rms", SOUND, "The native kernel, with the same epsilon and wide accumulation.")
class NativeRms(Rms):
    def forward(self, x):
        return F.rms_norm(x, (8,), eps=1e-6) * self.weight


class DropBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.2), nn.Tanh())
        self.eval()

    def example(self):
        return (randn(4, 8),)

    def forward(self, x):
        return x + self.body(x)


@module("light_residual", FAULTY, "In training the recomputation draws another dropout mask.")
class LightResidual(DropBlock):
    def forward(self, x):
        return x + checkpoint(self.body, x, use_reentrant=False, preserve_rng_state=False)


@module("replayed_residual", SOUND, "Checkpointing restores the random state for the recomputation.")
class ReplayedResidual(DropBlock):
    def forward(self, x):
        return x + checkpoint(self.body, x, use_reentrant=False)


class Downsample(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 3, 3, stride=2, padding=1)

    def example(self):
        return (randn(2, 2, 6, 6),)

    def forward(self, x):
        return self.conv(x)


@module("phase_conv", FAULTY, "Pads only the top and left, so odd sizes lose a row or a column.")
class PhaseConv(Downsample):
    def forward(self, x):
        return F.conv2d(F.pad(x, (1, 0, 1, 0)), self.conv.weight, self.conv.bias, 2)


@module("unfolded_conv", SOUND, "The same convolution as im2col and a matrix product.")
class UnfoldedConv(Downsample):
    def forward(self, x):
        y = F.linear(F.unfold(x, 3, padding=1, stride=2).mT, self.conv.weight.flatten(1), self.conv.bias)
        return y.mT.unflatten(-1, ((x.shape[-2] + 1) // 2, -1))


class CausalConv(nn.Module):
    """Depthwise convolution over a stream of chunks."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(3, 3, 4, groups=3)
        self.tail = None

    def example(self):
        return (randn(2, 3, 7),)

    def extend(self, x):
        return F.pad(x, (3, 0)) if self.tail is None else torch.cat([self.tail, x], -1)

    def forward(self, x):
        x = self.extend(x)
        self.tail = x[..., -3:].detach()
        return self.conv(x)


@module("streaming_conv", FAULTY, "A chunk shorter than the kernel zeroes the older history.")
class StreamingConv(CausalConv):
    def forward(self, x):
        y = self.conv(self.extend(x))
        self.tail = F.pad(x.detach(), (3 - x.shape[-1], 0))
        return y


@module("windowed_conv", SOUND, "Sliding windows replace the convolution; the history is the same.")
class WindowedConv(CausalConv):
    def forward(self, x):
        x = self.extend(x)
        self.tail = x[..., -3:].detach().clone()
        return (x.unfold(-1, 4, 1) * self.conv.weight).sum(-1) + self.conv.bias[:, None]


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 8, padding_idx=0)

    def example(self):
        return (torch.tensor([[3, 17, 8], [41, 5, 22]]),)

    def forward(self, ids):
        return self.table(ids) * 8**0.5


@module("gathered_tokens", FAULTY, "The padding row receives a gradient.")
class GatheredTokens(Tokens):
    def forward(self, ids):
        return self.table.weight[ids] * 8**0.5


@module("deduplicated_tokens", SOUND, "Looks up each distinct id once; relies on ids being in range.")
class DeduplicatedTokens(Tokens):
    def forward(self, ids):
        distinct, inverse = ids.unique(return_inverse=True)
        return (self.table(distinct) * 8**0.5)[inverse]


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(8, 11)

    def example(self):
        return randn(8, 8), torch.randint(11, (8,))

    def forward(self, x, target):
        return F.cross_entropy(self.out(x), target, ignore_index=-100)


@module("chunked_head", FAULTY, "Averages chunk means, which is wrong when chunks hold unequal counts.")
class ChunkedHead(Head):
    def forward(self, x, target):
        chunks = zip(x.split(4), target.split(4))
        return torch.stack([F.cross_entropy(self.out(h), t) for h, t in chunks]).mean()


@module("filtered_head", SOUND, "Never computes the logits of ignored tokens.")
class FilteredHead(Head):
    def forward(self, x, target):
        keep = target != -100
        return F.cross_entropy(self.out(x[keep]), target[keep])
