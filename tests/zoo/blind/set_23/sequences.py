"""Attention, recurrent layers and experts."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from .entry import FAULTY, SOUND, module, randn


class Decoder(nn.Module):
    """Causal attention that continues from earlier calls until reset()."""

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24)
        self.past = None

    def example(self):
        return (randn(2, 5, 8),)

    def reset(self):
        self.past = None

    def attend(self, q, k, v, visible):
        return (q @ k.mT / 8**0.5).masked_fill(~visible, -torch.inf).softmax(-1) @ v

    def remember(self, kv):
        self.past = kv.detach()

    def forward(self, x):
        q, kv = self.qkv(x).split([8, 16], -1)
        if self.past is not None:
            kv = torch.cat([self.past, kv], 1)
        self.remember(kv)
        n, total = q.shape[1], kv.shape[1]
        visible = torch.ones(n, total, dtype=torch.bool, device=x.device).tril(total - n)
        return self.attend(q, *kv.chunk(2, -1), visible)


@module("sdpa_decoder", FAULTY, "is_causal aligns top left, so a second multi-token chunk is mismasked.")
class SdpaDecoder(Decoder):
    def attend(self, q, k, v, visible):
        return F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[1] > 1)


@module("bounded_decoder", FAULTY, "The cache silently drops all but the last 64 tokens.")
class BoundedDecoder(Decoder):
    def remember(self, kv):
        self.past = kv[:, -64:].detach().clone()


@module("fused_decoder", SOUND, "SDPA with an explicit mask whenever there is a past.")
class FusedDecoder(Decoder):
    def attend(self, q, k, v, visible):
        first = q.shape[1] == k.shape[1]
        return F.scaled_dot_product_attention(q, k, v, None if first else visible, is_causal=first)


@module("tiled_decoder", SOUND, "Query tiles are attended separately and recomputed in the backward.")
class TiledDecoder(Decoder):
    def attend(self, q, k, v, visible):
        tiles = zip(q.split(4, 1), visible.split(4))
        attend = super().attend
        return torch.cat([checkpoint(attend, t, k, v, m, use_reentrant=False) for t, m in tiles], 1)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 8)
        self.key = self.cached = None

    def example(self):
        return randn(2, 6, 8), 0

    def angles(self, start, n, x):
        position = torch.arange(start, start + n, dtype=torch.float64, device=x.device)
        return position[:, None] * 0.1 ** torch.arange(4, dtype=torch.float64, device=x.device)

    def forward(self, x, offset=0):
        a, b = self.proj(x).chunk(2, -1)
        angle = self.angles(offset, x.shape[-2], x)
        cos, sin = angle.cos().to(a), angle.sin().to(a)
        return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


@module("memo_rotary", FAULTY, "The angle cache is keyed by length and not by offset.")
class MemoRotary(Rotary):
    def angles(self, start, n, x):
        if self.key != (n, x.device):
            self.key, self.cached = (n, x.device), super().angles(start, n, x)
        return self.cached


@module("table_rotary", SOUND, "The angle table is rebuilt whenever it does not cover the request.")
class TableRotary(Rotary):
    def angles(self, start, n, x):
        if start < 0:
            raise ValueError("offset must not be negative")
        if self.key != x.device or len(self.cached) < start + n:
            self.key, self.cached = x.device, super().angles(0, 2 * (start + n), x)
        return self.cached[start : start + n]


class Recurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(8, 8)

    def example(self):
        return randn(2, 6, 8), randn(2, 8)

    def scan(self, a, x, h):
        states = []
        for t in range(x.shape[1]):
            h = a[:, t] * h + x[:, t]
            states.append(h)
        return torch.stack(states, 1)

    def forward(self, x, h):
        return self.scan(self.gate(x).sigmoid(), x, h)


@module("cumprod_scan", FAULTY, "Divides by a cumulative decay that underflows on long sequences.")
class CumprodScan(Recurrence):
    def scan(self, a, x, h):
        decay = a.cumprod(1)
        return decay * (h[:, None] + (x / decay).cumsum(1))


@module("segment_scan", FAULTY, "The carry is detached between segments of 16 steps.")
class SegmentScan(Recurrence):
    def scan(self, a, x, h):
        parts = []
        for decay, drive in zip(a.split(16, 1), x.split(16, 1)):
            parts.append(super().scan(decay, drive, h))
            h = parts[-1][:, -1].detach()
        return torch.cat(parts, 1)


@module("doubling_scan", SOUND, "A Hillis-Steele scan reorders the same products and sums.")
class DoublingScan(Recurrence):
    def scan(self, a, x, h):
        d = 1
        while d < x.shape[1]:
            x = torch.cat([x[:, :d], x[:, d:] + a[:, d:] * x[:, :-d]], 1)
            a = torch.cat([a[:, :d], a[:, d:] * a[:, :-d]], 1)
            d *= 2
        return x + a * h[:, None]


class Gru(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(8, 6)

    def example(self):
        return randn(3, 5, 8), torch.tensor([5, 4, 2])

    def forward(self, x, lengths):
        h = x.new_zeros(len(x), 6)
        for t in range(x.shape[1]):
            h = torch.where((t < lengths)[:, None], self.cell(x[:, t], h), h)
        return h


@module("packed_gru", FAULTY, "Shrinks the batch as if lengths were sorted, and never sorts or checks.")
class PackedGru(Gru):
    def forward(self, x, lengths):
        h = x.new_zeros(len(x), 6)
        for t in range(x.shape[1]):
            n = int((lengths > t).sum())
            h = torch.cat([self.cell(x[:n, t], h[:n]), h[n:]])
        return h


@module("active_row_gru", SOUND, "Steps only the rows that have not ended.")
class ActiveRowGru(Gru):
    def forward(self, x, lengths):
        h = x.new_zeros(len(x), 6)
        for t in range(x.shape[1]):
            rows = (lengths > t).nonzero()[:, 0]
            h = h.index_copy(0, rows, self.cell(x[rows, t], h[rows]).to(h))
        return h


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(8, 4)
        self.weight = nn.Parameter(torch.randn(4, 8, 8) / 3)

    def example(self):
        return (randn(10, 8),)

    def mix(self, x, gate, choice):
        return (gate[..., None] * torch.einsum("ni,nkio->nko", x, self.weight[choice]).tanh()).sum(1)

    def forward(self, x):
        score, choice = self.router(x).topk(2)
        return self.mix(x, score.softmax(-1), choice)


@module("bucketed_experts", FAULTY, "Tokens beyond an expert's capacity are dropped under skewed routing.")
class BucketedExperts(Experts):
    def mix(self, x, gate, choice):
        out = torch.zeros_like(x)
        for e, weight in enumerate(self.weight):
            row, slot = (choice == e).nonzero()[: max(16, len(x) * 3 // 4)].T
            out = out.index_add(0, row, (gate[row, slot, None] * (x[row] @ weight).tanh()).to(out))
        return out


@module("grouped_experts", SOUND, "Sorts tokens by expert, multiplies by group and undoes the sort.")
class GroupedExperts(Experts):
    def mix(self, x, gate, choice):
        order = choice.flatten().argsort()
        groups = x[order // 2].split(choice.flatten().bincount(minlength=4).tolist())
        y = torch.cat([g @ w for g, w in zip(groups, self.weight)]).tanh()
        return (y[order.argsort()].view(-1, 2, 8) * gate[..., None]).sum(1)


class Pool(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(8, 1, bias=False)

    def example(self):
        return randn(2, 5, 8), torch.arange(5) < torch.tensor([[5], [3]])

    def forward(self, x, keep):
        return (self.score(x).masked_fill(~keep[..., None], -torch.inf).softmax(1) * x).sum(1)


@module("varlen_pool", FAULTY, "Turns the mask into lengths, which is wrong for left padding.")
class VarlenPool(Pool):
    def forward(self, x, keep):
        rows = [row[:n] for row, n in zip(x, keep.sum(1).tolist())]
        return torch.stack([(self.score(row).softmax(0) * row).sum(0) for row in rows])


@module("unpadded_pool", SOUND, "Gathers the kept tokens, and clearly refuses a row with none.")
class UnpaddedPool(Pool):
    def forward(self, x, keep):
        if not keep.any(1).all():
            raise ValueError("every row needs at least one kept token")
        rows = [row[mask] for row, mask in zip(x, keep)]
        return torch.stack([(self.score(row).softmax(0) * row).sum(0) for row in rows])
