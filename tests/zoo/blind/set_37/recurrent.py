"""Recurrent cells and sequence layers."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable


class GRUEncoder(nn.Module):
    """The state of each sequence after its own length, which may be zero."""

    def __init__(self, channels, width):
        super().__init__()
        self.cell = nn.GRUCell(channels, width)

    def forward(self, x, state, lengths):
        for t in range(x.shape[1]):
            state = torch.where((t < lengths)[:, None], self.cell(x[:, t], state), state)
        return state


def gru_step(cell, projected, state):
    xr, xz, xn = projected.chunk(3, -1)
    hr, hz, hn = F.linear(state, cell.weight_hh, cell.bias_hh).chunk(3, -1)
    return torch.lerp((xn + (xr + hr).sigmoid() * hn).tanh(), state, (xz + hz).sigmoid())


class GatherGRU(GRUEncoder):
    def forward(self, x, state, lengths):
        states = []
        for projected in F.linear(x, self.cell.weight_ih, self.cell.bias_ih).unbind(1):
            state = gru_step(self.cell, projected, state)
            states.append(state)
        return torch.stack(states)[lengths - 1, torch.arange(len(x), device=x.device)]


class ShrinkingGRU(GRUEncoder):
    def forward(self, x, state, lengths):
        order = lengths.argsort(descending=True)
        state = state[order]
        for t, projected in enumerate(F.linear(x[order], self.cell.weight_ih, self.cell.bias_ih).unbind(1)):
            live = int((lengths > t).sum())
            state = torch.cat([gru_step(self.cell, projected[:live], state[:live]), state[live:]])
        return state[order.argsort()]


class ClippedLSTM(nn.Module):
    def __init__(self, channels, width):
        super().__init__()
        self.gates = nn.Linear(channels + width, 4 * width)

    def forward(self, x, h, c, clip=5.0):
        i, f, g, o = self.gates(torch.cat([x, h], -1)).chunk(4, -1)
        c = (f.sigmoid() * c + i.sigmoid() * g.tanh()).clamp(-clip, clip)
        return o.sigmoid() * c.tanh(), c


class CellUpdate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, i, f, g, c, clip):
        i, f, g = i.sigmoid(), f.sigmoid(), g.tanh()
        out = torch.addcmul(f * c, i, g).clamp_(-clip, clip)
        ctx.save_for_backward(i, f, g, c, out.abs() <= clip)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        i, f, g, c, inside = ctx.saved_tensors
        grad = grad * inside
        return grad * g * i * (1 - i), grad * c * f * (1 - f), grad * i * (1 - g * g), grad * f, None


class SplitLSTM(ClippedLSTM):
    def forward(self, x, h, c, clip=5.0):
        from_x, from_h = self.gates.weight.split([x.shape[-1], h.shape[-1]], 1)
        gates = F.linear(x, from_x, self.gates.bias) + F.linear(h, from_h)
        i, f, _, o = gates.sigmoid().chunk(4, -1)
        c = torch.addcmul(f * c, i, gates.chunk(4, -1)[2].tanh()).clamp(-clip, clip)
        return o * c.tanh(), c


class PointwiseLSTM(ClippedLSTM):
    def forward(self, x, h, c, clip=5.0):
        i, f, g, o = self.gates(torch.cat([x, h], -1)).chunk(4, -1)
        c = CellUpdate.apply(i, f, g, c, clip)
        return o.sigmoid() * c.tanh(), c


class MinGRU(nn.Module):
    def __init__(self, channels, width):
        super().__init__()
        self.project = nn.Linear(channels, 2 * width)

    def coefficients(self, x):
        gate, value = self.project(x).chunk(2, -1)
        return (-gate).sigmoid(), gate.sigmoid() * value

    def forward(self, x, state):
        keep, write = self.coefficients(x)
        states = []
        for t in range(x.shape[1]):
            state = keep[:, t] * state + write[:, t]
            states.append(state)
        return torch.stack(states, 1)


class CumulativeMinGRU(MinGRU):
    def forward(self, x, state):
        keep, write = self.coefficients(x)
        decay = keep.cumprod(1)
        return decay * (state[:, None] + (write / decay.clamp(min=1e-12)).cumsum(1))


class DoublingMinGRU(MinGRU):
    def forward(self, x, state):
        keep, write = self.coefficients(x)
        step = 1
        while step < x.shape[1]:
            write = write + keep * F.pad(write[:, :-step], (0, 0, step, 0))
            keep = keep * F.pad(keep[:, :-step], (0, 0, step, 0), value=1.0)
            step *= 2
        return torch.addcmul(write, keep, state[:, None])


class EpisodeRNN(nn.Module):
    """An Elman network whose state is zeroed before each step that starts an episode."""

    def __init__(self, channels, width):
        super().__init__()
        self.read, self.mix = nn.Linear(channels, width), nn.Linear(width, width, bias=False)

    def forward(self, x, state, starts):
        states = []
        for t in range(x.shape[1]):
            state = (self.read(x[:, t]) + self.mix(torch.where(starts[:, t, None], 0, state))).tanh()
            states.append(state)
        return torch.stack(states, 1)


class HoistedEpisodeRNN(EpisodeRNN):
    def forward(self, x, state, starts):
        states = []
        for t, (drive, reset) in enumerate(zip(self.read(x).unbind(1), starts.any(0).tolist())):
            if reset:
                state = state.masked_fill(starts[:, t, None], 0)
            state = torch.addmm(drive, state, self.mix.weight.T).tanh()
            states.append(state)
        return torch.stack(states, 1)


class SegmentedEpisodeRNN(EpisodeRNN):
    def forward(self, x, state, starts):
        cuts = (starts[:, 1:].any(0).nonzero()[:, 0] + 1).tolist()
        states = []
        for begin, segment in zip([0, *cuts], self.read(x).tensor_split(cuts, 1)):
            if begin:
                state = state.masked_fill(starts[:, begin, None], 0)
            for drive in segment.unbind(1):
                state = torch.addmm(drive, state, self.mix.weight.T).tanh()
                states.append(state)
        return torch.stack(states, 1)
