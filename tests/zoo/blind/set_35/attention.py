"""Attention layers and position encodings. Each base class is the reference for its subclasses."""

import torch
import torch.nn.functional as F
from torch import nn


def split_heads(x, size):
    return x.unflatten(-1, (-1, size)).transpose(-3, -2)


def merge_heads(x):
    return x.transpose(-3, -2).flatten(-2)


def attend(q, k, v, allowed=None):
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if allowed is not None:
        scores = scores.masked_fill(~allowed, -torch.inf)
    return scores.softmax(-1) @ v


class GroupedAttention(nn.Module):
    def __init__(self, dim=16, kv_heads=2, size=4):
        super().__init__()
        self.size = size
        self.query = nn.Linear(dim, dim)
        self.key_value = nn.Linear(dim, 2 * kv_heads * size, bias=False)
        self.out = nn.Linear(dim, dim)

    def project(self, x):
        return [split_heads(t, self.size) for t in (self.query(x), *self.key_value(x).chunk(2, -1))]

    def forward(self, x):
        q, k, v = self.project(x)
        owner = torch.arange(q.shape[-3], device=x.device) // (q.shape[-3] // k.shape[-3])
        return self.out(merge_heads(attend(q, k[..., owner, :, :], v[..., owner, :, :])))


class SdpaGroupedAttention(GroupedAttention):
    def forward(self, x):
        q, k, v = self.project(x)
        group = q.shape[1] // k.shape[1]
        k, v = k.repeat(1, group, 1, 1), v.repeat(1, group, 1, 1)
        return self.out(merge_heads(F.scaled_dot_product_attention(q, k, v)))


class FoldedGroupedAttention(GroupedAttention):
    def forward(self, x):
        q, k, v = self.project(x)
        rows = q.unflatten(-3, (k.shape[-3], -1)).flatten(-3, -2)
        return self.out(merge_heads(F.scaled_dot_product_attention(rows, k, v).reshape(q.shape)))


class CrossAttention(nn.Module):
    """`keep` is [batch, memory length], and is true on the positions that may be read."""

    def __init__(self, dim=16, size=8):
        super().__init__()
        self.size = size
        self.query = nn.Linear(dim, dim)
        self.key_value = nn.Linear(dim, 2 * dim, bias=False)

    def project(self, x, memory):
        return [split_heads(t, self.size) for t in (self.query(x), *self.key_value(memory).chunk(2, -1))]

    def forward(self, x, memory, keep):
        return merge_heads(attend(*self.project(x, memory), keep[:, None, None]))


class OnlineCrossAttention(CrossAttention):
    def forward(self, x, memory, keep):
        q, k, v = self.project(x, memory)
        keep = keep.expand(-1, k.shape[2])
        peak = q.new_full((*q.shape[:-1], 1), torch.finfo(q.dtype).min)
        total, out = torch.zeros_like(peak), torch.zeros_like(q)
        if k.shape[2] == 0:
            raise ValueError("memory is empty")
        for keys, values, kept in zip(k.split(8, 2), v.split(8, 2), keep.split(8, 1)):
            scores = (q @ keys.mT * self.size**-0.5).masked_fill(~kept[:, None, None], -torch.inf)
            new_peak = torch.maximum(peak, scores.detach().amax(-1, keepdim=True))
            weights, rescale = (scores - new_peak).exp(), (peak - new_peak).exp()
            total = total * rescale + weights.sum(-1, keepdim=True)
            out = out * rescale + weights @ values
            peak = new_peak
        return merge_heads(out / total)


class VarlenCrossAttention(CrossAttention):
    def forward(self, x, memory, keep):
        q, k, v = self.project(x, memory)
        rows = [
            F.scaled_dot_product_attention(q[i], k[i, :, :length], v[i, :, :length])
            for i, length in enumerate(keep.sum(1).tolist())
        ]
        return merge_heads(torch.stack(rows))


class Rotary(nn.Module):
    """Project, then rotate adjacent pairs of features. The first token is at position `offset`."""

    def __init__(self, dim=8):
        super().__init__()
        self.dim = dim
        self.proj = nn.Linear(dim, dim, bias=False)

    def angles(self, start, stop, device):
        wide = {"dtype": torch.float64, "device": device}
        rates = 10000.0 ** (-torch.arange(0, self.dim, 2, **wide) / self.dim)
        return torch.arange(start, stop, **wide)[:, None] * rates

    def rotate(self, x, cos, sin):
        even, odd = x[..., 0::2], x[..., 1::2]
        return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)

    def forward(self, x, offset=0):
        angles = self.angles(offset, offset + x.shape[-2], x.device)
        return self.rotate(self.proj(x), angles.cos().to(x), angles.sin().to(x))


class TableRotary(Rotary):
    key = None

    def forward(self, x, offset=0):
        key = (x.shape[-2], x.dtype, x.device)
        if key != self.key:
            angles = self.angles(offset, offset + x.shape[-2], x.device)
            self.key, self.cos, self.sin = key, angles.cos().to(x), angles.sin().to(x)
        return self.rotate(self.proj(x), self.cos, self.sin)


class ComplexRotary(Rotary):
    key = None

    def forward(self, x, offset=0):
        # Adding zero copies a tensor offset, which the caller may later change in place.
        key = (offset + 0, x.shape[-2], x.device, torch.is_inference_mode_enabled())
        if key != self.key:
            angles = self.angles(offset, offset + x.shape[-2], x.device)
            self.key, self.phase = key, torch.polar(torch.ones_like(angles), angles)
        y = self.proj(x).to(torch.promote_types(x.dtype, torch.float32))
        pairs = torch.view_as_complex(y.unflatten(-1, (-1, 2)).contiguous())
        return torch.view_as_real(pairs * self.phase.to(pairs.dtype)).flatten(-2).to(x.dtype)


class Decoder(nn.Module):
    """Causal attention that returns the outputs from position `start` on."""

    def __init__(self, dim=16, size=8):
        super().__init__()
        self.size = size
        self.qkv = nn.Linear(dim, 3 * dim, bias=False)

    def project(self, x):
        return [split_heads(t, self.size) for t in self.qkv(x).chunk(3, -1)]

    def forward(self, x, start=0):
        position = torch.arange(x.shape[1], device=x.device)
        return merge_heads(attend(*self.project(x), position[:, None] >= position))[:, start:]


class BlockDecoder(Decoder):
    def forward(self, x, start=0):
        q, k, v = self.project(x)
        position = torch.arange(x.shape[1], device=x.device)
        blocks = []
        for rows in position[start:].split(4):
            stop = int(rows[-1]) + 1
            allowed = rows[:, None] >= position[:stop]
            blocks.append(attend(q[:, :, rows], k[:, :, :stop], v[:, :, :stop], allowed))
        return merge_heads(torch.cat(blocks, 2))


class SdpaDecoder(Decoder):
    def forward(self, x, start=0):
        q, k, v = self.project(x)
        q = q[:, :, start:]
        return merge_heads(F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1))


class LocalAttention(nn.Module):
    """Each token reads `window` tokens, itself included, with a linear penalty on distance."""

    def __init__(self, dim=8, window=16):
        super().__init__()
        self.window = window
        self.qkv = nn.Linear(dim, 3 * dim, bias=False)
        self.slope = nn.Parameter(torch.tensor(0.05))

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        position = torch.arange(x.shape[-2], device=x.device)
        distance = position[:, None] - position
        scores = q @ k.mT * q.shape[-1] ** -0.5 - self.slope * distance
        return scores.masked_fill((distance < 0) | (distance >= self.window), -torch.inf).softmax(-1) @ v


class ChunkedLocalAttention(LocalAttention):
    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        position = torch.arange(x.shape[-2], device=x.device)
        chunks = []
        for start in range(0, len(position), self.window):
            rows = slice(start, start + self.window)
            cols = slice(max(0, start - self.window), start + self.window)
            distance = position[rows, None] - position[cols]
            scores = q[..., rows, :] @ k[..., cols, :].mT * q.shape[-1] ** -0.5 - self.slope * distance
            scores = scores.masked_fill((distance < 0) | (distance > self.window), -torch.inf)
            chunks.append(scores.softmax(-1) @ v[..., cols, :])
        return torch.cat(chunks, -2)


class BandedLocalAttention(LocalAttention):
    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        k, v = (F.pad(t, (0, 0, self.window - 1, 0)).unfold(-2, self.window, 1) for t in (k, v))
        distance = torch.arange(self.window - 1, -1, -1, device=x.device)
        scores = torch.einsum("...td,...tdw->...tw", q, k) * q.shape[-1] ** -0.5 - self.slope * distance
        outside = distance > torch.arange(x.shape[-2], device=x.device)[:, None]
        return torch.einsum("...tw,...tdw->...td", scores.masked_fill(outside, -torch.inf).softmax(-1), v)
