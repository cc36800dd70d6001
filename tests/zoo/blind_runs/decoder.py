"""A Llama-style decoder, and the modules that are swapped into it."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

VOCAB, WIDTH, HEADS, KV_HEADS, HEAD_DIM, WINDOW = 29, 32, 4, 2, 8, 10
EPS = 1e-5


class Attention(nn.Module):
    """Grouped-query attention with rotary positions and a causal sliding window."""

    window = WINDOW

    def __init__(self):
        super().__init__()
        self.q = nn.Linear(WIDTH, HEADS * HEAD_DIM, bias=False)
        self.k = nn.Linear(WIDTH, KV_HEADS * HEAD_DIM, bias=False)
        self.v = nn.Linear(WIDTH, KV_HEADS * HEAD_DIM, bias=False)
        self.out = nn.Linear(HEADS * HEAD_DIM, WIDTH, bias=False)

    def rotate(self, x, angles):
        even, odd = x[..., 0::2], x[..., 1::2]
        cos, sin = angles.cos(), angles.sin()
        return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)

    def share(self, x):
        return x.repeat_interleave(HEADS // KV_HEADS, dim=1)

    def attend(self, q, k, v, allowed):
        scores = q @ self.share(k).mT / HEAD_DIM**0.5
        return scores.masked_fill(~allowed, -torch.inf).softmax(-1) @ self.share(v)

    def forward(self, x, positions, documents):
        q, k, v = (f(x).unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2) for f in (self.q, self.k, self.v))
        angles = positions[:, None] * 100.0 ** (-torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
        index = torch.arange(x.shape[1])
        distance = index[:, None] - index
        allowed = (distance >= 0) & (distance < self.window) & (documents[:, None] == documents)
        mixed = self.attend(self.rotate(q, angles), self.rotate(k, angles), v, allowed)
        return self.out(mixed.transpose(1, 2).flatten(2))


class FusedAttention(Attention):
    def rotate(self, x, angles):
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
        return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)

    def attend(self, q, k, v, allowed):
        return F.scaled_dot_product_attention(q, k, v, attn_mask=allowed, enable_gqa=True)


class OnlineAttention(Attention):
    def attend(self, q, k, v, allowed):
        peak = q.new_full((*q.shape[:-1], 1), -1e30)
        total, mixed = 0, 0
        tiles = zip(self.share(k).split(4, 2), self.share(v).split(4, 2), allowed.split(4, 1))
        for keys, values, mask in tiles:
            scores = (q * HEAD_DIM**-0.5 @ keys.mT).masked_fill(~mask, -torch.inf)
            new_peak = torch.maximum(peak, scores.detach().amax(-1, keepdim=True))
            weights, rescale = (scores - new_peak).exp(), (peak - new_peak).exp()
            total = total * rescale + weights.sum(-1, keepdim=True)
            mixed = mixed * rescale + weights @ values
            peak = new_peak
        return mixed / total


class TiledHeadsAttention(Attention):
    def share(self, x):
        return x.repeat(1, HEADS // KV_HEADS, 1, 1)


class InclusiveWindowAttention(FusedAttention):
    window = WINDOW + 1


class RMSNormKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        inverse = (x.square().mean(-1, keepdim=True) + EPS).rsqrt()
        ctx.save_for_backward(x * inverse, inverse, weight)
        return x * inverse * weight

    @staticmethod
    def backward(ctx, grad):
        normed, inverse, weight = ctx.saved_tensors
        scaled = grad * weight
        grad_x = inverse * (scaled - normed * (scaled * normed).mean(-1, keepdim=True))
        return grad_x, (grad * normed).sum((0, 1))


class UnweightedRMSNormKernel(RMSNormKernel):
    @staticmethod
    def backward(ctx, grad):
        normed, inverse, _ = ctx.saved_tensors
        grad_x = inverse * (grad - normed * (grad * normed).mean(-1, keepdim=True))
        return grad_x, (grad * normed).sum((0, 1))


class KernelRMSNorm(nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.kernel = kernel
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return self.kernel.apply(x, self.weight)


class FeedForward(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.gate = nn.Linear(WIDTH, 24, bias=False)
        self.up = nn.Linear(WIDTH, 24, bias=False)
        self.drop = nn.Dropout(dropout)
        self.down = nn.Linear(24, WIDTH, bias=False)

    def forward(self, x):
        return self.down(self.drop(F.silu(self.gate(x)) * self.up(x)))


class CheckpointedFeedForward(FeedForward):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class RedrawingFeedForward(FeedForward):
    def forward(self, x):
        # The fork keeps the masks of later forward passes equal to the reference's.
        return checkpoint(
            super().forward,
            x,
            use_reentrant=False,
            preserve_rng_state=False,
            context_fn=lambda: (nullcontext(), torch.random.fork_rng(devices=[])),
        )


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.attn_norm = nn.RMSNorm(WIDTH, eps=EPS)
        self.attn = Attention()
        self.mlp_norm = nn.RMSNorm(WIDTH, eps=EPS)
        self.mlp = FeedForward(dropout)

    def forward(self, x, positions, documents):
        x = x + self.attn(self.attn_norm(x), positions, documents)
        return x + self.mlp(self.mlp_norm(x))


class Decoder(nn.Module):
    def __init__(self, dropout=0.0, tied=False):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        nn.init.normal_(self.embed.weight, std=0.2)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(2))
        self.norm = nn.RMSNorm(WIDTH, eps=EPS)
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def hidden(self, tokens, positions=None, documents=None):
        positions = torch.arange(tokens.shape[1]) if positions is None else positions
        documents = torch.zeros_like(positions) if documents is None else documents
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, positions, documents)
        return self.norm(x)

    def forward(self, tokens, positions=None, documents=None):
        return self.head(self.hidden(tokens, positions, documents))
