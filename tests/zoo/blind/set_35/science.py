"""Physics, statistics and control layers. Each base class is the reference for its subclasses."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class PairEnergy(nn.Module):
    """A sum of Gaussians of the distance over all pairs of atoms, in a periodic cube of side `box`."""

    def __init__(self, terms=4):
        super().__init__()
        self.depth = nn.Parameter(torch.randn(terms))
        self.log_rate = nn.Parameter(torch.linspace(-2, 0, terms))

    def energy(self, delta):
        return (-delta.square().sum(-1, keepdim=True) * self.log_rate.exp()).exp() @ self.depth

    def forward(self, positions, box=4.0):
        delta = positions[:, None] - positions
        return self.energy(delta - box * (delta / box).round()).triu(1).sum()


class ListedPairEnergy(PairEnergy):
    def forward(self, positions, box=4.0):
        first, second = torch.triu_indices(len(positions), len(positions), 1, device=positions.device)
        delta = positions[first] - positions[second]
        return self.energy(torch.where(delta.abs() > box / 2, delta - box * delta.sign(), delta)).sum()


class TiledPairEnergy(PairEnergy):
    def forward(self, positions, box=4.0):
        tiles, parts = positions.split(4), []
        for i, rows in enumerate(tiles):
            delta = rows[:, None] - positions[4 * i :]
            parts.append(self.energy(delta - box * (delta / box).round()).triu(1).sum())
        return torch.stack(parts).sum()


class Fourier(nn.Module):
    """The spectral convolution of a Fourier neural operator, on [batch, channels, points]."""

    def __init__(self, channels=3, modes=4):
        super().__init__()
        self.real = nn.Parameter(torch.randn(channels, channels, modes) / channels)
        self.imag = nn.Parameter(torch.randn(channels, channels, modes) / channels)

    def forward(self, x):
        spectrum = torch.fft.rfft(x)[..., : self.real.shape[-1]]
        weight = torch.complex(self.real, self.imag)[..., : spectrum.shape[-1]]
        return torch.fft.irfft(torch.einsum("bim,iom->bom", spectrum, weight), x.shape[-1])


def fourier_basis(x, modes):
    mode = torch.arange(min(modes, x.shape[-1] // 2 + 1), device=x.device)
    point = torch.arange(x.shape[-1], dtype=torch.float64, device=x.device)
    angle = 2 * math.pi / x.shape[-1] * point[:, None] * mode
    return mode, angle.cos().to(x), angle.sin().to(x)


class RealFourier(Fourier):
    def forward(self, x):
        mode, cos, sin = fourier_basis(x, self.real.shape[-1])
        a, b = (x @ cos)[:, :, None], -(x @ sin)[:, :, None]
        c, d = self.real[..., : len(mode)], self.imag[..., : len(mode)]
        copies = torch.where((mode == 0) | (2 * mode == x.shape[-1]), 1, 2)
        real, imag = (a * c - b * d).sum(1) * copies, (a * d + b * c).sum(1) * copies
        return (real @ cos.T - imag @ sin.T) / x.shape[-1]


class Coupling(nn.Module):
    """Affine coupling, then an invertible mixing matrix. Returns the output and the log determinant."""

    def __init__(self, channels=4):
        super().__init__()
        self.net = nn.Conv1d(channels // 2, channels, 3, padding=1)
        self.mix = nn.Parameter(torch.eye(channels) + 0.2 * torch.randn(channels, channels))

    def couple(self, x):
        fixed, moved = x.chunk(2, 1)
        raw, shift = self.net(fixed).chunk(2, 1)
        return torch.cat([fixed, moved * raw.tanh().exp() + shift], 1), raw.tanh().sum((1, 2))

    def forward(self, x):
        y, logdet = self.couple(x)
        return self.mix @ y, logdet + x.shape[2] * self.mix.det().abs().log()


class PointwiseCoupling(Coupling):
    def forward(self, x):
        y, logdet = self.couple(x)
        return F.conv1d(y, self.mix[..., None]), logdet + torch.linalg.slogdet(self.mix).logabsdet


class FactoredCoupling(Coupling):
    def forward(self, x):
        y, logdet = self.couple(x)
        volume = torch.linalg.lu_factor(self.mix).LU.diagonal().abs().log().sum()
        return F.conv1d(y, self.mix[..., None]), torch.add(logdet, volume, alpha=x.shape[2])


class Policy(nn.Module):
    """A tanh-squashed Gaussian policy. Returns the action for `noise` and its log density."""

    def __init__(self, dim=6, actions=3):
        super().__init__()
        self.mean = nn.Linear(dim, actions)
        self.log_std = nn.Parameter(torch.full((actions,), -0.5))

    def forward(self, observation, noise):
        raw = self.mean(observation) + self.log_std.exp() * noise
        gaussian = -noise.square() / 2 - self.log_std - math.log(2 * math.pi) / 2
        return raw.tanh(), (gaussian + 2 * (torch.logaddexp(raw, -raw) - math.log(2))).sum(-1)


class LogsigmoidPolicy(Policy):
    def forward(self, observation, noise):
        raw = torch.addcmul(self.mean(observation), self.log_std.exp(), noise)
        slope = F.logsigmoid(2 * raw) + F.logsigmoid(-2 * raw)
        constant = self.log_std.sum() + raw.shape[-1] * math.log(4 * math.sqrt(2 * math.pi))
        return raw.tanh(), -torch.addcmul(slope, noise, noise, value=0.5).sum(-1) - constant


class JacobianPolicy(Policy):
    def forward(self, observation, noise):
        action = torch.addcmul(self.mean(observation), self.log_std.exp(), noise).tanh()
        constant = self.log_std.sum() + action.shape[-1] * math.log(2 * math.pi) / 2
        return action, -(noise.square() / 2 + (1 - action.square() + 1e-6).log()).sum(-1) - constant


class Cox(nn.Module):
    """The negative Cox partial log likelihood, with Breslow's rule for ties."""

    def __init__(self, dim=5):
        super().__init__()
        self.risk = nn.Linear(dim, 1, bias=False)

    def forward(self, x, time, event):
        risk = self.risk(x)[:, 0]
        at_risk = torch.where(time >= time[:, None], risk, -torch.inf)
        return ((at_risk.logsumexp(1) - risk) * event).sum() / event.sum().clamp_min(1)


class SortedCox(Cox):
    def forward(self, x, time, event):
        order = time.argsort(descending=True, stable=True)
        risk = self.risk(x)[order, 0]
        return ((risk.logcumsumexp(0) - risk) * event[order]).sum() / event.sum().clamp_min(1)


class RankedCox(Cox):
    def forward(self, x, time, event):
        risk = self.risk(x)[:, 0].double()
        ascending, order = time.sort()
        tails = risk[order].flip(0).logcumsumexp(0).flip(0)
        terms = tails[torch.searchsorted(ascending, time.contiguous())] - risk
        return ((terms * event).sum() / event.sum().clamp_min(1)).to(x.dtype)


class FakeQuant(nn.Module):
    """Signed 8-bit quantization with a learned step, and a straight-through gradient for the rounding."""

    def __init__(self, channels=6):
        super().__init__()
        self.step = nn.Parameter(torch.full((channels,), 1 / 16))

    def forward(self, x):
        level = (x / self.step).clamp(-128, 127)
        return (level + (level.round() - level).detach()) * self.step


class LearnedStep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, step):
        ctx.save_for_backward(x, step)
        return (x / step).clamp_(-128, 127).round_().mul_(step)

    @staticmethod
    def backward(ctx, grad):
        x, step = ctx.saved_tensors
        level = x / step
        inside = (level >= -128) & (level <= 127)
        slope = torch.where(inside, level.round() - level, level.clamp(-128, 127))
        return grad, (grad * slope).sum_to_size(step.shape)


class FusedFakeQuant(FakeQuant):
    def forward(self, x):
        return LearnedStep.apply(x, self.step)


class Spline(nn.Module):
    """A piecewise-linear calibration curve on [-4, 4], constant outside it."""

    def __init__(self, knots=9):
        super().__init__()
        self.heights = nn.Parameter(torch.randn(knots))

    def forward(self, x):
        position = (x.clamp(-4, 4) + 4) * ((len(self.heights) - 1) / 8)
        cell = position.detach().floor().clamp_max(len(self.heights) - 2).long()
        return self.heights[cell] * (cell + 1 - position) + self.heights[cell + 1] * (position - cell)


class TableSpline(Spline):
    def forward(self, x):
        position = (x.clamp(-4, 4) + 4) * ((len(self.heights) - 1) / 8)
        inner = torch.arange(1, len(self.heights) - 1).to(position)
        cell = torch.bucketize(position.detach().contiguous(), inner, right=True)
        base, slope = F.embedding(cell, torch.stack([self.heights[:-1], self.heights.diff()], 1)).unbind(-1)
        return torch.addcmul(base, slope, position - cell)
