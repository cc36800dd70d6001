"""Layers for one stream of (time, channels) chunks. No gradient flows into earlier calls."""

import torch
import torch.nn.functional as F
from torch import nn

from .adapters import matrix


class StreamConv(nn.Module):
    def __init__(self, channels, taps):
        super().__init__()
        self.weight = matrix(channels, taps)
        self.register_buffer("history", torch.zeros(taps - 1, channels))

    def forward(self, x):
        full = torch.cat([self.history, x])
        self.history.copy_(full[len(x) :].detach())
        return sum(full[tap : tap + len(x)] * self.weight[:, tap] for tap in range(self.weight.shape[1]))


class DepthwiseStreamConv(StreamConv):
    def forward(self, x):
        out = F.conv1d(torch.cat([self.history, x]).T, self.weight[:, None], groups=x.shape[1]).T
        self.history.copy_(F.pad(x.detach(), (0, 0, len(self.history) - len(x), 0)))
        return out


class UnfoldedStreamConv(StreamConv):
    def forward(self, x):
        windows = torch.cat([self.history, x]).unfold(0, self.weight.shape[1], 1)
        self.history.copy_(windows[-1, :, 1:].detach().T)
        return torch.einsum("tck,ck->tc", windows, self.weight)


class RingAttention(nn.Module):
    """Each token is written to a ring buffer, then attends to the filled slots."""

    def __init__(self, channels, slots):
        super().__init__()
        self.query = nn.Linear(channels, channels)
        self.register_buffer("ring", torch.zeros(slots, channels))
        self.register_buffer("seen", torch.tensor(0))

    def forward(self, x):
        ring, out = list(self.ring.clone()), []
        for token in x:
            ring[int(self.seen) % len(ring)] = token
            self.seen += 1
            memory = torch.stack(ring[: int(self.seen)])
            out.append((memory @ self.query(token) / len(token) ** 0.5).softmax(0) @ memory)
        self.ring.copy_(torch.stack(ring).detach())
        return torch.stack(out)


class PrefillRingAttention(RingAttention):
    def forward(self, x):
        slots, seen = len(self.ring), int(self.seen)
        time = torch.arange(max(seen - slots, 0), seen + len(x), device=x.device)
        memory = torch.cat([self.ring[time[time < seen] % slots], x])
        lag = time[time >= seen, None] - time
        self.ring[time[-slots:] % slots] = memory[-slots:].detach()
        self.seen += len(x)
        return F.scaled_dot_product_attention(self.query(x), memory, memory, (lag >= 0) & (lag < slots))


class ConcatRingAttention(RingAttention):
    def forward(self, x):
        slots, seen = len(self.ring), int(self.seen)
        memory = torch.cat([self.ring[:seen], x])
        time = torch.arange(len(memory), device=x.device)
        lag = time[-len(x) :, None] - time
        written = torch.arange(seen, seen + len(x), device=x.device)[-slots:]
        self.ring[written % slots] = x[-slots:].detach()
        self.seen += len(x)
        return F.scaled_dot_product_attention(self.query(x), memory, memory, (lag >= 0) & (lag < slots))


def angles(start, stop, channels):
    rates = 10000.0 ** (-torch.arange(0, channels, 2, dtype=torch.float64) / channels)
    return torch.arange(start, stop, dtype=torch.float64)[:, None] * rates


class Rotary(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.project = nn.Linear(channels, channels)

    def forward(self, x, offset=0):
        a, b = self.project(x).chunk(2, -1)
        angle = angles(offset, offset + len(x), x.shape[1])
        cos, sin = angle.cos().to(x), angle.sin().to(x)
        return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def rotate(x, table):
    a, b = x.chunk(2, -1)
    cos, sin = table.to(x, copy=True).chunk(2, -1)
    return x * cos.repeat(1, 2) + torch.cat([-b, a], -1) * sin.repeat(1, 2)


def rotation_table(start, stop, channels):
    angle = angles(start, stop, channels)
    return torch.cat([angle.cos(), angle.sin()], -1)


class MemoRotary(Rotary):
    table = None

    def forward(self, x, offset=0):
        if self.table is None or len(self.table) < offset + len(x):
            self.table = rotation_table(offset, 2 * offset + len(x), x.shape[1])
        return rotate(self.project(x), self.table[: len(x)])


class PagedRotary(Rotary):
    table, start = None, 0

    def forward(self, x, offset=0):
        if self.table is None or not self.start <= offset <= self.start + len(self.table) - len(x):
            self.start = offset // 32 * 32
            self.table = rotation_table(self.start, offset + len(x) + 32, x.shape[1])
        return rotate(self.project(x), self.table.narrow(0, offset - self.start, len(x)))


class Retention(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.qkv = nn.Linear(channels, 3 * channels)
        self.register_buffer("memory", torch.zeros(channels, channels))

    def forward(self, x, decay=0.9):
        memory, out = self.memory.clone(), []
        for q, k, v in zip(*self.qkv(x).chunk(3, -1)):
            memory = decay * memory + torch.outer(k, v)
            out.append(q @ memory)
        self.memory.copy_(memory.detach())
        return torch.stack(out)


def retain(chunk, memory, decay):
    """Return the chunk's outputs and its own contribution to the memory."""
    q, k, v = chunk.chunk(3, -1)
    time = torch.arange(len(chunk), dtype=chunk.dtype, device=chunk.device)
    fade = (decay ** (time[:, None] - time).abs()).tril()
    return (q @ k.T * fade) @ v + decay ** (time[:, None] + 1) * (q @ memory), (k.T * fade[-1]) @ v


class ChunkedRetention(Retention):
    def forward(self, x, decay=0.9):
        memory, parts = self.memory.clone(), []
        for chunk in self.qkv(x).split(8):
            out, update = retain(chunk, memory, decay)
            memory = torch.add(update, memory, alpha=decay ** len(chunk))
            parts.append(out)
        self.memory.copy_(memory.detach())
        return torch.cat(parts)


class BlockRetention(Retention):
    def forward(self, x, decay=0.9):
        memory, parts = self.memory.clone(), []
        size = min(len(x), 16)
        for chunk in self.qkv(x).split(size):
            out, update = retain(chunk, memory, decay)
            memory = torch.add(update, memory, alpha=decay**size)
            parts.append(out)
        self.memory.copy_(memory.detach())
        return torch.cat(parts)
