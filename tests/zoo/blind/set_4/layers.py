"""Layers with parameters, masks and caches."""

import torch
import torch.nn.functional as F
from torch import nn

from .common import faulty, leaf, modules, rows, sound


class PrunedLinear(nn.Linear):
    def __init__(self, inputs, outputs, density):
        super().__init__(inputs, outputs)
        self.register_buffer("mask", torch.rand(outputs, inputs) < density)

    def forward(self, x):
        return F.linear(x, self.weight * self.mask, self.bias)


class MaskedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, mask):
        ctx.save_for_backward(x, weight, mask)
        return x @ torch.where(mask, weight, 0).T

    @staticmethod
    def backward(ctx, grad):
        x, weight, mask = ctx.saved_tensors
        return grad @ torch.where(mask, weight, 0), torch.where(mask, rows(grad).T @ rows(x), 0), None


class DenseGradProduct(MaskedProduct):
    @staticmethod
    def backward(ctx, grad):
        x, weight, mask = ctx.saved_tensors
        return grad @ torch.where(mask, weight, 0), rows(grad).T @ rows(x), None


class MaskedLinear(PrunedLinear):
    def forward(self, x):
        return MaskedProduct.apply(x, self.weight, self.mask) + self.bias


class DenseGradLinear(PrunedLinear):
    def forward(self, x):
        return DenseGradProduct.apply(x, self.weight, self.mask) + self.bias


@sound("The mask is applied to the weight and to its gradient.")
def pruned_linear():
    return modules(MaskedLinear(10, 7, 0.5), PrunedLinear(10, 7, 0.5), leaf(4, 10))


@faulty("Pruned weights still get gradients, which the all-true mask at the start of training hides.")
def pruned_linear_dense_weight_grad():
    return modules(DenseGradLinear(10, 7, 1.0), PrunedLinear(10, 7, 1.0), leaf(4, 10))


class Lora(nn.Module):
    def __init__(self, inputs, outputs, rank):
        super().__init__()
        self.scale = 8 / rank
        self.weight = nn.Parameter(torch.randn(outputs, inputs) / inputs**0.5, requires_grad=False)
        self.down = nn.Parameter(torch.randn(rank, inputs) / inputs**0.5)
        self.up = nn.Parameter(torch.zeros(outputs, rank))

    def forward(self, x):
        return F.linear(x, self.weight + self.scale * self.up @ self.down)


class LowRank(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, down, up, scale):
        ctx.save_for_backward(x, down, up)
        ctx.scale = scale
        return x @ down.T @ up.T * scale

    @staticmethod
    def backward(ctx, grad):
        x, down, up = ctx.saved_tensors
        grad = grad * ctx.scale
        hidden = grad @ up
        return hidden @ down, rows(hidden).T @ rows(x), rows(grad).T @ rows(x @ down.T), None


class LateScaledLowRank(LowRank):
    @staticmethod
    def backward(ctx, grad):
        x, down, up = ctx.saved_tensors
        hidden = grad @ up
        grad_up = rows(grad).T @ rows(x @ down.T)
        return hidden @ down * ctx.scale, rows(hidden).T @ rows(x), grad_up * ctx.scale, None


class FusedLora(Lora):
    def forward(self, x):
        return F.linear(x, self.weight) + LowRank.apply(x, self.down, self.up, self.scale)


class LateScaledLora(Lora):
    def forward(self, x):
        return F.linear(x, self.weight) + LateScaledLowRank.apply(x, self.down, self.up, self.scale)


@sound("The frozen base has no gradient, and the down projection's is rightly zero at initialization.")
def lora_zero_init():
    return modules(FusedLora(12, 9, 2), Lora(12, 9, 2), leaf(3, 5, 12))


@faulty("The down projection's gradient lacks the scale, hidden while the up projection is still zero.")
def lora_down_grad_unscaled():
    return modules(LateScaledLora(12, 9, 2), Lora(12, 9, 2), leaf(3, 5, 12))


class TiedHead(nn.Module):
    def __init__(self, vocabulary, width):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(torch.tanh(self.embed(tokens)))


class GatheredTiedHead(TiedHead):
    def forward(self, tokens):
        table = self.embed.weight
        hidden = table.index_select(0, tokens.flatten()).tanh()
        return (hidden @ table.T).view(*tokens.shape, len(table))


@sound("The tied table gets gradients from both the lookup and the projection.")
def tied_embedding_head():
    return modules(GatheredTiedHead(13, 6), TiedHead(13, 6), torch.randint(13, (3, 7)))


class StreamingConv(nn.Conv1d):
    """A causal depthwise convolution over one stream, which remembers its last frames between calls."""

    def __init__(self, channels, taps):
        super().__init__(channels, channels, taps, groups=channels)
        self.register_buffer("history", torch.zeros(channels, taps - 1))

    def forward(self, x):
        padded = torch.cat([self.history, x], -1)
        self.history.copy_(padded.detach()[:, x.shape[-1] :])
        return super().forward(padded)


class UnfoldedConv(StreamingConv):
    def forward(self, x):
        windows = torch.cat([self.history, x], -1).unfold(-1, self.weight.shape[-1], 1)
        self.remember(x.detach())
        return (windows * self.weight).sum(-1) + self.bias[:, None]

    def remember(self, x):
        fresh = min(x.shape[-1], self.history.shape[-1])
        self.history.copy_(self.history.roll(-fresh, -1))
        self.history[:, -fresh:] = x[:, -fresh:]


class PaddedHistoryConv(UnfoldedConv):
    def remember(self, x):
        self.history.copy_(F.pad(x, (self.history.shape[-1] - x.shape[-1], 0)))


@sound("Shifts the history, so chunks shorter than the filter keep the older frames.")
def streaming_conv_rolls_history():
    return modules(UnfoldedConv(5, 4), StreamingConv(5, 4), leaf(5, 12))


@faulty("A chunk shorter than the history zeroes the older frames, which corrupts the next call.")
def streaming_conv_short_chunk_forgets():
    return modules(PaddedHistoryConv(5, 4), StreamingConv(5, 4), leaf(5, 12))


class Positions(nn.Module):
    """Adds a learned multiple of a sinusoidal position code."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(0.5))

    def table(self, start, stop, width):
        rates = 100.0 ** -(torch.arange(width, dtype=torch.float64) / width)
        return torch.outer(torch.arange(start, stop, dtype=torch.float64), rates).sin()

    def forward(self, x, offset=0):
        length, width = x.shape[-2:]
        return x + self.gain * self.table(offset, offset + length, width).to(x.dtype)


class MemoizedPositions(Positions):
    key = None

    def forward(self, x, offset=0):
        length, width = x.shape[-2:]
        key = (offset, length, width, x.dtype, torch.is_inference_mode_enabled())
        if key != self.key:
            self.key, self.cached = key, self.table(offset, offset + length, width).to(x.dtype)
        return torch.addcmul(x, self.gain, self.cached)


class ShapeKeyedPositions(Positions):
    key = None

    def forward(self, x, offset=0):
        length, width = x.shape[-2:]
        key = (length, width, x.dtype, torch.is_inference_mode_enabled())
        if key != self.key:
            self.key, self.cached = key, self.table(offset, offset + length, width).to(x.dtype)
        return torch.addcmul(x, self.gain, self.cached)


@sound("The cached table, which the reference lacks, is keyed on everything that it depends on.")
def position_table_memoized():
    return modules(MemoizedPositions(), Positions(), leaf(2, 6, 8), offset=3)


@faulty("The cache key omits the offset, so the next chunk of the same length reuses the old positions.")
def position_table_ignores_new_offset():
    return modules(ShapeKeyedPositions(), Positions(), leaf(2, 6, 8), offset=3)


class WeightNormLinear(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.gain = nn.Parameter(torch.rand(outputs) + 0.5)

    def forward(self, x):
        return F.linear(x, self.gain[:, None] * F.normalize(self.weight, dim=1), self.bias)


class FoldedWeightNormLinear(WeightNormLinear):
    folded = None

    def forward(self, x):
        if self.training or torch.is_grad_enabled():
            return super().forward(x)
        if self.folded is None or self.folded.dtype != x.dtype:
            self.folded = self.gain[:, None] * F.normalize(self.weight, dim=1)
        return F.linear(x, self.folded, self.bias)


@faulty("The weight folded for inference is never refreshed, so later validation runs use stale parameters.")
def weight_norm_stale_inference_cache():
    return modules(FoldedWeightNormLinear(8, 5), WeightNormLinear(8, 5), leaf(4, 8))


class Experts(nn.Module):
    def __init__(self, count, width):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(count))

    def forward(self, x, route):
        chosen = F.one_hot(route, len(self.experts)).to(x.dtype)
        return (torch.stack([expert(x) for expert in self.experts], -1) * chosen[..., None, :]).sum(-1)


class DispatchedExperts(Experts):
    def forward(self, x, route):
        if ((route < 0) | (route >= len(self.experts))).any():
            raise IndexError("route names an expert that does not exist")
        y = torch.zeros_like(x)
        for i, expert in enumerate(self.experts):
            y[route == i] = expert(x[route == i])
        return y


@sound("An expert that receives no token runs on an empty batch and rightly gets zero gradients.")
def experts_with_an_idle_one():
    return modules(DispatchedExperts(4, 6), Experts(4, 6), leaf(10, 6), torch.randint(3, (10,)))
