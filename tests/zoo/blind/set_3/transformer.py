"""Transformer modules: decoder blocks with a KV cache, tied embeddings and LoRA adapters."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable

from .common import labels, randn, require, twins, wide

ENTRIES = []
sound, faulty = labels(ENTRIES)


class Block(nn.Module):
    """A pre-norm decoder block with grouped-query attention, rotary positions and SwiGLU."""

    def __init__(self, width, heads, kv_heads):
        super().__init__()
        self.head_dim = width // heads
        self.splits = (heads, kv_heads, kv_heads)
        self.norm1, self.norm2 = nn.RMSNorm(width, eps=1e-5), nn.RMSNorm(width, eps=1e-5)
        self.qkv = nn.Linear(width, sum(self.splits) * self.head_dim, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 2 * width, bias=False)
        self.down = nn.Linear(width, width, bias=False)

    def positions(self, x, start):
        return torch.arange(start, start + x.shape[2], device=x.device)

    def angles(self, x, start):
        exponent = torch.arange(0, self.head_dim, 2, dtype=wide(x).dtype, device=x.device) / self.head_dim
        return self.positions(x, start)[:, None] * 10000.0**-exponent

    def rope(self, x, start):
        angles = self.angles(x, start)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        a, b = x[..., 0::2], x[..., 1::2]
        return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)

    def causal(self, q, k):
        rows, cols = q.shape[2], k.shape[2]
        return torch.ones(rows, cols, dtype=torch.bool, device=q.device).tril(cols - rows)

    def attend(self, q, k, v):
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
        scores = q @ k.mT * self.head_dim**-0.5
        return scores.masked_fill(~self.causal(q, k), -torch.inf).softmax(-1) @ v

    def forward(self, x, past_k=None, past_v=None):
        heads = self.qkv(self.norm1(x)).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
        q, k, v = heads.split(self.splits, 1)
        start = 0 if past_k is None else past_k.shape[2]
        q, k = self.rope(q, start), self.rope(k, start)
        if past_k is not None:
            require(past_k.shape == past_v.shape, "cached keys and values must have the same shape")
            k, v = torch.cat([past_k, k], 2), torch.cat([past_v, v], 2)
        x = x + self.out(self.attend(q, k, v).transpose(1, 2).flatten(2))
        gate, value = self.up(self.norm2(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * value)


class FusedBlock(Block):
    def rope(self, x, start):
        angles = self.angles(x, start)
        pairs = torch.complex(wide(x[..., 0::2]), wide(x[..., 1::2]))
        return (
            torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2).to(x.dtype)
        )

    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, self.causal(q, k), enable_gqa=True)


class FoldedBlock(FusedBlock):
    def attend(self, q, k, v):
        grouped = wide(q).unflatten(1, (k.shape[1], -1)) * self.head_dim**-0.5
        scores = torch.einsum("bhgqd,bhkd->bhgqk", grouped, wide(k))
        weights = scores.masked_fill(~self.causal(q, k), -torch.inf).softmax(-1)
        return torch.einsum("bhgqk,bhkd->bhgqd", weights, wide(v)).flatten(1, 2).to(q.dtype)


class DecodeBlock(FusedBlock):
    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)


class CastBlock(FusedBlock):
    def positions(self, x, start):
        return super().positions(x, start).to(x.dtype)


def cached(tokens, past, dtype=torch.float32):
    return randn(2, tokens, 32, dtype=dtype), *(randn(2, 2, past, 8, dtype=dtype) for _ in range(2))


@sound
def block_complex_rope(n=96):
    """It rotates by complex multiplication and calls the fused attention with an explicit mask."""
    return *twins(FusedBlock, Block, 128, 4, 2), (randn(26, n, 128),), {}


@sound
def block_folded_groups(n=5):
    """It folds query groups into one contraction and attends over the cache in float32."""
    return *twins(FoldedBlock, Block, 32, 4, 2, dtype=torch.bfloat16), cached(n, 11, torch.bfloat16), {}


@faulty
def block_decode(n=1):
    """Its causal mask is aligned top left, which is wrong for several new tokens after a cache."""
    return *twins(DecodeBlock, Block, 32, 4, 2), cached(n, 12), {}


@faulty
def block_cast_positions(n=24):
    """It holds positions in bfloat16, so those past 256 are rounded."""
    return (
        *twins(CastBlock, Block, 32, 4, 2, dtype=torch.bfloat16),
        (randn(2, n, 32, dtype=torch.bfloat16),),
        {},
    )


class TiedModel(nn.Module):
    """Mean token loss of a model whose head is its embedding. Targets of -100 are ignored."""

    def __init__(self, vocabulary, width):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.mix = nn.Linear(width, width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.5)

    def loss(self, hidden, targets):
        return F.cross_entropy(self.head(hidden), targets, reduction="sum") / (targets >= 0).sum().clamp(
            min=1
        )

    def forward(self, tokens, context, targets):
        hidden = torch.tanh(self.mix(self.embed(tokens) + context))
        return self.loss(hidden.flatten(0, -2), targets.flatten())


class ChunkedTiedModel(TiedModel):
    def chunks(self, hidden, targets):
        require(len(hidden) == len(targets), "expected one target per token")
        for h, t in zip(hidden.split(64), targets.split(64), strict=True):
            yield F.cross_entropy(h @ self.embed.weight.T, t, reduction="sum"), (t >= 0).sum()

    def loss(self, hidden, targets):
        sums, counts = zip(*self.chunks(hidden, targets), strict=True)
        return torch.stack(sums).sum() / sum(counts).clamp(min=1)


class AveragedTiedModel(ChunkedTiedModel):
    def loss(self, hidden, targets):
        return torch.stack(
            [total / count.clamp(min=1) for total, count in self.chunks(hidden, targets)]
        ).mean()


def tokens(n):
    targets = torch.randint(50, (2, n))
    targets[1, -3:] = -100
    return torch.randint(50, (2, n)), randn(2, n, 16), targets


@sound
def tied_head_chunked(n=45):
    """It sums the loss over chunks of tokens and divides once by the number of targets."""
    return *twins(ChunkedTiedModel, TiedModel, 50, 16), tokens(n), {}


@faulty
def tied_head_averaged(n=20):
    """It averages the means of 64-token chunks, which misweights tokens when the chunks differ in size."""
    return *twins(AveragedTiedModel, TiedModel, 50, 16), tokens(n), {}


class Lora(nn.Module):
    """A frozen linear map plus a trained low-rank update."""

    def __init__(self, inputs, outputs, rank, alpha):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs) * inputs**-0.5, requires_grad=False)
        self.a = nn.Parameter(torch.randn(rank, inputs) * inputs**-0.5)
        self.b = nn.Parameter(torch.randn(outputs, rank) * 0.02)
        self.scale = alpha / rank

    def forward(self, x):
        return F.linear(x, self.weight) + F.linear(F.linear(x, self.a), self.b) * self.scale


class LoraFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, a, b, scale, input_scale):
        ctx.save_for_backward(x, weight, a, b)
        ctx.scales = scale, input_scale
        return F.linear(wide(x), torch.addmm(wide(weight), wide(b), wide(a), alpha=scale)).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, weight, a, b = map(wide, ctx.saved_tensors)
        scale, input_scale = ctx.scales
        rows, grad = x.reshape(-1, x.shape[-1]), wide(grad).reshape(-1, len(weight))
        low = grad @ b
        dx = (grad @ weight + input_scale * low @ a).view(x.shape)
        dweight = grad.T @ rows if ctx.needs_input_grad[1] else None
        return dx, dweight, scale * low.T @ rows, scale * grad.T @ (rows @ a.T), None, None


class FusedLora(Lora):
    def forward(self, x):
        return LoraFunction.apply(x, self.weight, self.a, self.b, self.scale, self.scale)


class UnscaledLora(Lora):
    def forward(self, x):
        return LoraFunction.apply(x, self.weight, self.a, self.b, self.scale, 1.0)


class MergedLora(Lora):
    def forward(self, x):
        return F.linear(x, self.weight + self.scale * self.b @ self.a)


class ServingLora(Lora):
    def forward(self, x):
        if self.training:
            return super().forward(x)
        return F.linear(x, self.weight + self.b @ self.a)


@sound
def lora_fused(n=700):
    """It merges the adapter in float32 and has a factored backward."""
    pair = twins(FusedLora, Lora, 256, 128, 8, 16, dtype=torch.bfloat16)
    return *pair, (randn(2, n, 256, dtype=torch.bfloat16),), {}


@sound
def lora_merged(n=9):
    """It merges the adapter into the weight on every call."""
    return *twins(MergedLora, Lora, 24, 40, 4, 8), (randn(3, n, 24),), {}


@faulty
def lora_input_gradient(n=9):
    """The adapter's share of the input gradient lacks the factor alpha / rank."""
    return (
        *twins(UnscaledLora, Lora, 32, 24, 4, 6, dtype=torch.float16),
        (randn(3, n, 32, dtype=torch.half),),
        {},
    )


@faulty
def lora_serving(n=9):
    """Its merged path for evaluation mode omits alpha / rank."""
    return *twins(ServingLora, Lora, 24, 40, 4, 8), (randn(3, n, 24),), {}
