"""Recurrent and streaming layers."""

import torch
import torch.nn.functional as F
from torch import nn

from .entry import activations, modules


class GRU(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.cell = nn.GRUCell(width, width)

    def forward(self, x, state):
        outputs = []
        for frame in x.unbind(1):
            state = self.cell(frame, state)
            outputs.append(state)
        return torch.stack(outputs, 1), state


class HoistedGRU(GRU):
    def recurrent_terms(self, state):
        return F.linear(state, self.cell.weight_hh, self.cell.bias_hh).chunk(3, -1)

    def forward(self, x, state):
        outputs = []
        for frame in F.linear(x, self.cell.weight_ih, self.cell.bias_ih).unbind(1):
            (xr, xz, xn), (hr, hz, hn) = frame.chunk(3, -1), self.recurrent_terms(state)
            proposal = torch.tanh(xn + torch.sigmoid(xr + hr) * hn)
            state = proposal + torch.sigmoid(xz + hz) * (state - proposal)
            outputs.append(state)
        return torch.stack(outputs, 1), state


class SegmentedGRU(HoistedGRU):
    def forward(self, x, state):
        outputs = []
        for segment in x.split(16, 1):
            y, state = super().forward(segment, state.detach() if outputs else state)
            outputs.append(y)
        return torch.cat(outputs, 1), state


class BiLSTM(nn.Module):
    """Encodes each sequence of a padded batch by its final states in both directions."""

    def __init__(self, width=8):
        super().__init__()
        self.lstm = nn.LSTM(width, width, batch_first=True, bidirectional=True)

    def forward(self, x, lengths):
        return torch.stack([self.lstm(row[:n])[1][0].flatten() for row, n in zip(x, lengths.tolist())])


class PackedBiLSTM(BiLSTM):
    def forward(self, x, lengths):
        if lengths.max() > x.shape[1] or len(lengths) != len(x):
            raise ValueError("lengths do not describe this batch")
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        return self.lstm(packed)[1][0].transpose(0, 1).flatten(1)


class PaddedBiLSTM(BiLSTM):
    def forward(self, x, lengths):
        forwards, backwards = self.lstm(x)[0].chunk(2, -1)
        return torch.cat([forwards[torch.arange(len(x)), lengths - 1], backwards[:, 0]], -1)


class MinGRU(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.gate, self.value = nn.Linear(width, width), nn.Linear(width, width)

    def scan(self, decay, drive):
        state, states = 0, []
        for a, b in zip(decay.unbind(1), drive.unbind(1)):
            state = a * state + b
            states.append(state)
        return torch.stack(states, 1)

    def forward(self, x):
        gate = self.gate(x)
        return self.scan(torch.sigmoid(-gate), torch.sigmoid(gate) * self.value(x))


class DoublingMinGRU(MinGRU):
    def scan(self, decay, drive):
        reach = 1
        while reach < drive.shape[1]:
            drive = drive + decay * F.pad(drive[:, :-reach], (0, 0, reach, 0))
            decay = decay * F.pad(decay[:, :-reach], (0, 0, reach, 0), value=1.0)
            reach *= 2
        return drive


class CumulativeMinGRU(MinGRU):
    def scan(self, decay, drive):
        products = decay.cumprod(1)
        return products * (drive / products.clamp_min(1e-12)).cumsum(1)


class StreamingConv(nn.Module):
    """A causal depthwise convolution that carries its last three frames between calls."""

    def __init__(self, width=8):
        super().__init__()
        self.conv = nn.Conv1d(width, width, 4, groups=width)

    def forward(self, x, history):
        frames = torch.cat([history, x], -1)
        return F.silu(self.conv(frames)), frames[..., -3:]


class WindowedStreamingConv(StreamingConv):
    def forward(self, x, history):
        frames = torch.cat([history, x], -1)
        y = (frames.unfold(-1, 4, 1) * self.conv.weight).sum(-1) + self.conv.bias[:, None]
        return F.silu(y), frames[..., -3:].clone()


class PaddedStreamingConv(StreamingConv):
    def forward(self, x, history):
        return F.silu(self.conv(torch.cat([history, x], -1))), F.pad(x, (3 - x.shape[-1], 0))


def full_sequences():
    return (torch.randn(3, 5, 8, requires_grad=True), torch.tensor([5, 5, 5])), {}


ENTRIES = [
    *modules(
        GRU,
        activations((2, 5, 8), (2, 8)),
        faulty=(
            "segmented_gru",
            SegmentedGRU,
            "The state is detached between segments of 16 steps, which truncates the gradient.",
        ),
        sound=(
            "hoisted_gru",
            HoistedGRU,
            "The input projections of all steps are one product before the loop.",
        ),
    ),
    *modules(
        BiLSTM,
        full_sequences,
        faulty=(
            "padded_bilstm",
            PaddedBiLSTM,
            "The reverse direction reads the padding of shorter sequences.",
        ),
        sound=("packed_bilstm", PackedBiLSTM, "The batch runs as one packed sequence."),
    ),
    *modules(
        MinGRU,
        activations((2, 6, 8)),
        faulty=(
            "cumulative_min_gru",
            CumulativeMinGRU,
            "The closed-form scan clamps the cumulative decay, which erases inputs after about 35 steps.",
        ),
        sound=(
            "doubling_min_gru",
            DoublingMinGRU,
            "The recurrence is a parallel scan that doubles its reach.",
        ),
    ),
    *modules(
        StreamingConv,
        activations((2, 8, 6), (2, 8, 3)),
        faulty=(
            "padded_streaming_conv",
            PaddedStreamingConv,
            "A chunk shorter than three frames returns zeros in place of the older history.",
        ),
        sound=(
            "windowed_streaming_conv",
            WindowedStreamingConv,
            "The depthwise convolution is a weighted sum over sliding windows.",
        ),
    ),
]
