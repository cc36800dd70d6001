"""Recurrent layers, scans and causal convolutions."""

import torch
import torch.nn.functional as F
from torch import nn

from .common import upcast
from .entry import FAULTY, SOUND, activations, module, tokens


class GatedRecurrence(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.gate = nn.Linear(width, width)
        self.value = nn.Linear(width, width)

    def forward(self, x):
        state, outputs = 0, []
        for step in x.unbind(1):
            state = self.gate(step).sigmoid() * state + self.value(step)
            outputs.append(state)
        return torch.stack(outputs, 1)


class DoublingScan(GatedRecurrence):
    def forward(self, x):
        decay, state = upcast(self.gate(x)).sigmoid(), upcast(self.value(x))
        shift = 1
        while shift < x.shape[1]:
            state = state + decay * F.pad(state[:, :-shift], (0, 0, shift, 0))
            decay = decay * F.pad(decay[:, :-shift], (0, 0, shift, 0), value=1)
            shift *= 2
        # Keep the gate in the graph for a single step too, where its gradient is zero.
        return (state + 0 * decay).to(x.dtype)


class CumulativeScan(GatedRecurrence):
    def forward(self, x):
        decay = upcast(self.gate(x)).sigmoid().cumprod(1)
        return (decay * (self.value(x) / decay.clamp_min(1e-12)).cumsum(1)).to(x.dtype)


class GRU(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.cell = nn.GRUCell(width, width)

    def forward(self, x, state):
        outputs = []
        for step in x.unbind(1):
            state = self.cell(step, state)
            outputs.append(state)
        return torch.stack(outputs, 1), state


def run_gru(cell, x, state):
    outputs = []
    for step in F.linear(x, cell.weight_ih, cell.bias_ih).unbind(1):
        reset, update, new = step.chunk(3, -1)
        reset_h, update_h, new_h = F.linear(state, cell.weight_hh, cell.bias_hh).chunk(3, -1)
        new = torch.tanh(new + (reset + reset_h).sigmoid() * new_h)
        state = new + (update + update_h).sigmoid() * (state - new)
        outputs.append(state)
    return torch.stack(outputs, 1), state


class HoistedGRU(GRU):
    def forward(self, x, state):
        return run_gru(self.cell, x, state)


class SegmentedGRU(GRU):
    def forward(self, x, state):
        outputs = []
        for segment in x.split(16, 1):
            out, state = run_gru(self.cell, segment, state.detach() if outputs else state)
            outputs.append(out)
        return torch.cat(outputs, 1), state


class StreamingConv(nn.Module):
    """A causal depthwise convolution that takes the last three inputs and returns the next three."""

    def __init__(self, channels=8):
        super().__init__()
        self.conv = nn.Conv1d(channels, channels, 4, groups=channels)

    def forward(self, x, history):
        joined = torch.cat([history, x], -1)
        return F.silu(self.conv(joined)), joined[..., -3:]


class ShiftedConv(StreamingConv):
    def forward(self, x, history):
        joined = torch.cat([history, x], -1)
        out = (upcast(joined).unfold(-1, 4, 1) * self.conv.weight).sum(-1) + self.conv.bias[:, None]
        return F.silu(out).to(joined.dtype), joined[..., -3:].contiguous()


class PrefillConv(StreamingConv):
    def forward(self, x, history):
        windows = upcast(torch.cat([history, x], -1)).unfold(-1, 4, 1)
        out = (windows * self.conv.weight).sum(-1) + self.conv.bias[:, None]
        return F.silu(out).to(x.dtype), F.pad(x, (3 - x.shape[-1], 0))


class MeanPool(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.proj = nn.Linear(width, width, bias=False)

    def forward(self, x, keep):
        total = self.proj(x.masked_fill(~keep[..., None], 0)).sum(1)
        return total / keep.sum(1, keepdim=True).clamp_min(1)


class PoolThenProject(MeanPool):
    def forward(self, x, keep):
        total = torch.where(keep[..., None], upcast(x), 0).sum(1)
        return self.proj((total / keep.sum(1, keepdim=True).clamp_min(1)).to(x.dtype))


def with_state():
    return activations(2, 6, 16), activations(2, 16)


def with_history():
    return activations(2, 8, 6), activations(2, 8, 3)


def padded():
    return activations(2, 6, 16), torch.arange(6) < torch.tensor([[6], [4]])


ENTRIES = [
    module(
        "scan_doubling",
        SOUND,
        DoublingScan,
        GatedRecurrence,
        tokens,
        "A gated linear recurrence as a parallel scan.",
    ),
    module(
        "scan_cumulative",
        FAULTY,
        CumulativeScan,
        GatedRecurrence,
        tokens,
        "The scan divides by a clamped running product, so outputs vanish after about 40 steps.",
    ),
    module(
        "gru_hoisted",
        SOUND,
        HoistedGRU,
        GRU,
        with_state,
        "A GRU whose input projection is hoisted out of the loop.",
    ),
    module(
        "gru_segmented",
        FAULTY,
        SegmentedGRU,
        GRU,
        with_state,
        "The state is detached between segments of 16 steps, which cuts the gradient.",
    ),
    module(
        "streaming_conv_shifted",
        SOUND,
        ShiftedConv,
        StreamingConv,
        with_history,
        "A streaming depthwise convolution as a sum over sliding windows.",
    ),
    module(
        "streaming_conv_prefill",
        FAULTY,
        PrefillConv,
        StreamingConv,
        with_history,
        "After a chunk of fewer than three steps, the returned history has zeros for the older inputs.",
    ),
    module(
        "mean_pool_then_project",
        SOUND,
        PoolThenProject,
        MeanPool,
        padded,
        "Masked mean pooling moved in front of the projection.",
    ),
]
