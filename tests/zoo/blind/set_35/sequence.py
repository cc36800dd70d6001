"""Speech, audio and time-series layers. Each base class is the reference for its subclasses."""

import torch
import torch.nn.functional as F
from torch import nn


class CausalConv(nn.Module):
    """A gated dilated convolution that keeps its left context from one call to the next."""

    def __init__(self, batch=2, channels=4, dilation=2):
        super().__init__()
        self.conv = nn.Conv1d(channels, 2 * channels, 3, dilation=dilation)
        self.register_buffer("context", torch.zeros(batch, channels, 2 * dilation))

    def forward(self, x):
        joined = torch.cat([self.context, x], -1)
        self.context.copy_(joined.detach()[..., x.shape[-1] :])
        return F.glu(self.conv(joined), 1)


class TapCausalConv(CausalConv):
    def forward(self, x):
        joined, length = torch.cat([self.context, x], -1), x.shape[-1]
        y = self.conv.bias[:, None]
        for tap, weight in enumerate(self.conv.weight.unbind(-1)):
            y = y + weight @ joined.narrow(-1, tap * self.conv.dilation[0], length)
        self.context.copy_(joined.detach()[..., -self.context.shape[-1] :])
        value, gate = y.chunk(2, 1)
        return value * gate.sigmoid()


class StreamCausalConv(CausalConv):
    def forward(self, x):
        y = self.conv(torch.cat([self.context, x], -1))
        tail = x.detach()[..., -self.context.shape[-1] :]
        self.context.copy_(F.pad(tail, (self.context.shape[-1] - tail.shape[-1], 0)))
        return F.glu(y, 1)


class Gru(nn.Module):
    """Return the state of each sequence after `lengths` steps."""

    def __init__(self, dim=5, hidden=6):
        super().__init__()
        self.cell = nn.GRUCell(dim, hidden)

    def forward(self, x, lengths):
        state = x.new_zeros(len(x), self.cell.hidden_size)
        for t in range(x.shape[1]):
            state = torch.where((t < lengths)[:, None], self.cell(x[:, t], state), state)
        return state


class HoistedGru(Gru):
    def forward(self, x, lengths):
        cell, lengths = self.cell, lengths.expand(len(x))
        state = x.new_zeros(len(x), cell.hidden_size)
        for t, projected in enumerate(F.linear(x, cell.weight_ih, cell.bias_ih).unbind(1)):
            live = (t < lengths).nonzero()[:, 0]
            old = state[live]
            reset_x, update_x, new_x = projected[live].chunk(3, 1)
            reset_h, update_h, new_h = F.linear(old, cell.weight_hh, cell.bias_hh).chunk(3, 1)
            new = (new_x + (reset_x + reset_h).sigmoid() * new_h).tanh()
            state = state.index_copy(0, live, new.lerp(old, (update_x + update_h).sigmoid()))
        return state


class PackedGru(Gru):
    def forward(self, x, lengths):
        lengths, order = lengths.sort(descending=True, stable=True)
        x, state = x[order], x.new_zeros(len(x), self.cell.hidden_size)
        for t in range(x.shape[1]):
            live = int((t < lengths).sum())
            state = torch.cat([self.cell(x[:live, t], state[:live]), state[live:]])
        return state[order]


class Recurrence(nn.Module):
    def __init__(self, dim=6):
        super().__init__()
        self.proj = nn.Linear(dim, 2 * dim)

    def terms(self, x):
        gate, value = self.proj(x).chunk(2, -1)
        return gate.sigmoid(), (-gate).sigmoid() * value

    def forward(self, x):
        decay, drive = self.terms(x)
        states = [torch.zeros_like(drive[:, 0])]
        for t in range(x.shape[1]):
            states.append(decay[:, t] * states[-1] + drive[:, t])
        return torch.stack(states[1:], 1)


class CumulativeRecurrence(Recurrence):
    def forward(self, x):
        decay, drive = self.terms(x)
        product = decay.cumprod(1)
        return product * (drive / product.clamp_min(1e-12)).cumsum(1)


class ScanRecurrence(Recurrence):
    def forward(self, x):
        decay, state = self.terms(x)
        span = 1
        while span < x.shape[1]:
            state = torch.cat([state[:, :span], state[:, span:] + decay[:, span:] * state[:, :-span]], 1)
            decay = torch.cat([decay[:, :span], decay[:, span:] * decay[:, :-span]], 1)
            span *= 2
        return state


class FirFilter(nn.Module):
    def __init__(self, channels=3, taps=6):
        super().__init__()
        self.taps = nn.Parameter(torch.randn(channels, taps) / taps**0.5)

    def forward(self, x):
        padded = F.pad(x, (self.taps.shape[1] - 1, 0))
        return F.conv1d(padded, self.taps.flip(1)[:, None], groups=len(self.taps))


class WinogradFirFilter(FirFilter):
    def forward(self, x):
        length, count = x.shape[-1], self.taps.shape[1]
        kernel = F.pad(self.taps.flip(1), (0, -count % 3))
        tiles = F.pad(x, (count - 1, length % 2 + -count % 3))
        pairs, even, odd = (length + 1) // 2, 0, 0
        for start in range(0, kernel.shape[1], 3):
            a, b, c = kernel[:, start : start + 3, None].unbind(1)
            d0, d1, d2, d3 = tiles[..., start : start + 2 * pairs + 2].unfold(-1, 4, 2).unbind(-1)
            plus, minus = (d1 + d2) * ((a + b + c) / 2), (d2 - d1) * ((a - b + c) / 2)
            even = even + (d0 - d2) * a + plus + minus
            odd = odd + plus - minus - (d1 - d3) * c
        return torch.stack([even, odd], -1).flatten(-2)[..., :length]


class FftFirFilter(FirFilter):
    def forward(self, x):
        size = 1 << (max(x.shape[-1], self.taps.shape[1]) - 1).bit_length()
        spectrum = torch.fft.rfft(x, size) * torch.fft.rfft(self.taps, size)
        return torch.fft.irfft(spectrum, size)[..., : x.shape[-1]]


class StatsPool(nn.Module):
    """The attention-weighted mean and standard deviation over the valid frames of an utterance."""

    def __init__(self, dim=6):
        super().__init__()
        self.score = nn.Linear(dim, 1, bias=False)

    def forward(self, x, lengths):
        valid = torch.arange(x.shape[1], device=x.device) < lengths[:, None]
        weights = self.score(x).masked_fill(~valid[..., None], -torch.inf).softmax(1)
        mean = (weights * x).sum(1)
        var = (weights * (x - mean[:, None]).square()).sum(1)
        return torch.cat([mean, (var + 1e-5).sqrt()], 1)


class BatchedStatsPool(StatsPool):
    def forward(self, x, lengths):
        valid = torch.arange(x.shape[1], device=x.device) < lengths[:, None]
        weights = (self.score(x).softmax(1) * valid[..., None]).mT
        mean = weights @ x
        return torch.cat([mean, (weights @ (x - mean).square() + 1e-5).sqrt()], 2)[:, 0]


class RaggedStatsPool(StatsPool):
    def forward(self, x, lengths):
        if lengths.min() < 1:
            raise ValueError("every utterance needs a frame")
        pooled = []
        for frames, length in zip(x, lengths.tolist(), strict=True):
            frames = frames[:length]
            weights = self.score(frames)[:, 0].softmax(0)
            mean = weights @ frames
            pooled.append(torch.cat([mean, (weights @ (frames - mean).square() + 1e-5).sqrt()]))
        return torch.stack(pooled)


class Quantizer(nn.Module):
    """A nearest-neighbour codebook that tracks, in training, how often each code is used."""

    def __init__(self, codes=8, dim=4, decay=0.9):
        super().__init__()
        self.decay = decay
        self.codes = nn.Parameter(torch.randn(codes, dim))
        self.register_buffer("usage", torch.ones(codes))

    def nearest(self, x):
        return (x[..., None, :] - self.codes).square().sum(-1).argmin(-1)

    def forward(self, x):
        index = self.nearest(x)
        if self.training:
            counts = F.one_hot(index.flatten(), len(self.codes)).sum(0).to(self.usage)
            self.usage.copy_(self.decay * self.usage + (1 - self.decay) * counts)
        chosen = self.codes[index]
        return x + (chosen - x).detach(), (chosen - x.detach()).square().mean()


class CountingQuantizer(Quantizer):
    def forward(self, x):
        index = self.nearest(x.detach())
        counts = index.flatten().bincount(minlength=len(self.codes))
        self.usage.lerp_(counts.to(self.usage), 1 - self.decay)
        chosen = F.embedding(index, self.codes)
        return x + (chosen - x).detach(), F.mse_loss(chosen, x.detach())


class TiledQuantizer(Quantizer):
    def forward(self, x):
        with torch.no_grad():
            index = torch.cat([self.nearest(rows) for rows in x.reshape(-1, x.shape[-1]).split(16)])
            if self.training:
                counts = index.bincount(minlength=len(self.codes))
                self.usage.mul_(self.decay).add_(counts, alpha=1 - self.decay)
        error = F.embedding(index.reshape(x.shape[:-1]), self.codes) - x.detach()
        return x + error.detach(), error.square().mean()
