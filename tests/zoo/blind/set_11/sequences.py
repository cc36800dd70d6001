"""Recurrent and convolutional layers."""

import torch
import torch.nn.functional as F
from torch import nn

from .entry import family, randn


class Gru(nn.GRUCell):
    def __init__(self):
        super().__init__(8, 8)

    def forward(self, x, h):
        states = []
        for frame in x.unbind(1):
            h = super().forward(frame, h)
            states.append(h)
        return torch.stack(states, 1)


def gru_step(cell, projected, h):
    reset, update, new = projected.chunk(3, -1)
    h_reset, h_update, h_new = F.linear(h, cell.weight_hh, cell.bias_hh).chunk(3, -1)
    new = torch.tanh(new + (reset + h_reset).sigmoid() * h_new)
    return new + (update + h_update).sigmoid() * (h - new)


class HoistedGru(Gru):
    """Projects all the inputs before the time loop."""

    def forward(self, x, h):
        states = [h]
        for projected in F.linear(x, self.weight_ih, self.bias_ih).unbind(1):
            states.append(gru_step(self, projected, states[-1]))
        return torch.stack(states[1:], 1)


class SegmentedGru(Gru):
    """Cuts the gradient of the hidden state between segments of 16 frames."""

    def forward(self, x, h):
        states = []
        for segment in x.split(16, 1):
            for projected in F.linear(segment, self.weight_ih, self.bias_ih).unbind(1):
                h = gru_step(self, projected, h)
                states.append(h)
            h = h.detach()
        return torch.stack(states, 1)


class MinGru(nn.Linear):
    def __init__(self):
        super().__init__(8, 16)

    def forward(self, x):
        gate, value = super().forward(x).chunk(2, -1)
        return self.scan(gate.sigmoid(), (-gate).sigmoid() * value)

    def scan(self, decay, drive):
        states = [torch.zeros_like(drive[:, 0])]
        for a, b in zip(decay.unbind(1), drive.unbind(1)):
            states.append(a * states[-1] + b)
        return torch.stack(states[1:], 1)


class DoublingMinGru(MinGru):
    """Runs the recurrence as a parallel scan of logarithmic depth."""

    def scan(self, decay, drive):
        shift = 1
        while shift < drive.shape[1]:
            drive = drive + decay * F.pad(drive[:, :-shift], (0, 0, shift, 0))
            decay = decay * F.pad(decay[:, :-shift], (0, 0, shift, 0), value=1.0)
            shift *= 2
        return drive


class CumulativeMinGru(MinGru):
    """Divides by a clamped cumulative decay, which loses the state on long sequences."""

    def scan(self, decay, drive):
        total = decay.cumprod(1)
        return total * (drive / total.clamp_min(1e-12)).cumsum(1)


class StreamConv(nn.Conv1d):
    """A causal convolution that takes and returns the last three frames."""

    def __init__(self):
        super().__init__(8, 8, 4, groups=8)

    def forward(self, x, history):
        joined = torch.cat([history, x], -1)
        return F.silu(super().forward(joined)), joined[..., -3:]


class UnfoldedStreamConv(StreamConv):
    """Computes the depthwise convolution as a weighted sum over windows."""

    def forward(self, x, history):
        joined = torch.cat([history, x], -1)
        y = (joined.unfold(-1, 4, 1) * self.weight).sum(-1) + self.bias[:, None]
        return F.silu(y), joined[..., -3:].clone()


class PaddedStreamConv(StreamConv):
    """Fills the new history with zeros when a chunk is shorter than it."""

    def forward(self, x, history):
        y = F.conv1d(torch.cat([history, x], -1), self.weight, self.bias, groups=8)
        return F.silu(y), F.pad(x, (3 - x.shape[-1], 0))


class Downsample(nn.Conv2d):
    """A stride-2 convolution with TensorFlow's SAME padding."""

    def __init__(self):
        super().__init__(8, 8, 3, stride=2)

    def forward(self, x):
        return super().forward(F.pad(x, (x.shape[-1] % 2, 1, x.shape[-2] % 2, 1)))


class GemmDownsample(Downsample):
    """Computes the strided convolution as a product with image patches."""

    def forward(self, x):
        x = F.pad(x, (x.shape[-1] % 2, 1, x.shape[-2] % 2, 1))
        patches = x.unfold(-2, 3, 2).unfold(-2, 3, 2)
        return torch.einsum("...chwij,ocij->...ohw", patches, self.weight) + self.bias[:, None, None]


class StaticDownsample(Downsample):
    """Pads on the right and bottom only, which shifts images of odd size."""

    def forward(self, x):
        x = F.pad(x, (0, 1 + x.shape[-1] % 2, 0, 1 + x.shape[-2] % 2))
        return F.conv2d(x, self.weight, self.bias, stride=2)


class Excite(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Sequential(nn.Linear(8, 8), nn.SiLU(), nn.Linear(8, 8), nn.Sigmoid())

    def rescale(self, x, gate):
        return x * gate

    def forward(self, x):
        return self.rescale(x, self.gate(x.mean((2, 3)))[..., None, None])


class Rescale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gate):
        ctx.save_for_backward(x, gate)
        return x * gate

    @staticmethod
    def backward(ctx, grad):
        x, gate = ctx.saved_tensors
        return grad * gate, (grad * x).sum((2, 3), keepdim=True)


class FusedExcite(Excite):
    """Differentiates the channel rescaling by hand."""

    def rescale(self, x, gate):
        return Rescale.apply(x, gate)


class WorkspaceRescale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gate, workspace):
        ctx.save_for_backward(x)
        ctx.gate = workspace.copy_(gate)
        return x * gate

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return grad * ctx.gate, (grad * ctx.saved_tensors[0]).sum((2, 3), keepdim=True), None


class WorkspaceExcite(Excite):
    """Saves the gate in a workspace that a second forward overwrites before the backward."""

    key = None

    def rescale(self, x, gate):
        key = (gate.shape, gate.dtype, gate.device, torch.is_inference_mode_enabled())
        if key != self.key:
            self.key, self.workspace = key, torch.empty_like(gate)
        return WorkspaceRescale.apply(x, gate, self.workspace)


ENTRIES = [
    *family(Gru, lambda: (randn(2, 5, 8), randn(2, 8)), sound=HoistedGru, faulty=SegmentedGru),
    *family(MinGru, lambda: (randn(2, 6, 8),), sound=DoublingMinGru, faulty=CumulativeMinGru),
    *family(
        StreamConv,
        lambda: (randn(2, 8, 6), randn(2, 8, 3)),
        sound=UnfoldedStreamConv,
        faulty=PaddedStreamConv,
    ),
    *family(Downsample, lambda: (randn(2, 8, 6, 6),), sound=GemmDownsample, faulty=StaticDownsample),
    *family(Excite, lambda: (randn(2, 8, 4, 4),), sound=FusedExcite, faulty=WorkspaceExcite),
]
