"""Spectra, filters and losses for audio. Time is the last dimension unless stated."""

import math

import torch
import torch.nn.functional as F
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from .common import (
    leaf,
    param,
    positive,
    uniform,
)


class PowerSpectrum(Function):
    """The one-sided power spectrum of each frame."""

    @staticmethod
    def forward(ctx, frames):
        spectrum = torch.fft.rfft(frames)
        ctx.save_for_backward(spectrum)
        ctx.length = frames.shape[-1]
        return spectrum.real**2 + spectrum.imag**2

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        (spectrum,) = ctx.saved_tensors
        g = 2 * grad * spectrum
        g[..., 1:-1] /= 2
        return torch.fft.irfft(g, ctx.length, norm="forward")


def power_spectrum(frames):
    return PowerSpectrum.apply(frames)


def power_spectrum_reference(frames):
    return torch.view_as_real(torch.fft.rfft(frames)).square().sum(-1)


def build_power_spectrum():
    return power_spectrum, power_spectrum_reference, (param(3, 16),), {}


class OverlapAdd(Function):
    """Window [..., frames, size] and add the frames hop samples apart."""

    @staticmethod
    def forward(ctx, frames, window, hop):
        count, size = frames.shape[-2:]
        index = torch.arange(count)[:, None] * hop + torch.arange(size)
        ctx.save_for_backward(frames, window, index)
        out = frames.new_zeros(*frames.shape[:-2], (count - 1) * hop + size)
        return out.index_add_(-1, index.flatten(), (frames * window).flatten(-2))

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        frames, window, index = ctx.saved_tensors
        g = grad[..., index]
        return g * window, g * frames, None


def overlap_add(frames, window, hop=4):
    return OverlapAdd.apply(frames, window, hop)


def overlap_add_reference(frames, window, hop=4):
    last = frames.shape[-2] - 1
    return sum(F.pad(frames[..., i, :] * window, (i * hop, (last - i) * hop)) for i in range(last + 1))


def build_overlap_add():
    return overlap_add, overlap_add_reference, (param(2, 5, 8), positive(8)), {}


def fft_reverb(x, response):
    """Causal convolution with an impulse response, cut to the length of the signal."""
    length = x.shape[-1]
    size = 1 << (2 * length - 1).bit_length()
    return torch.fft.irfft(torch.fft.rfft(x, size) * torch.fft.rfft(response, size), size)[..., :length]


def fft_reverb_reference(x, response):
    return F.pad(x, (len(response) - 1, 0)).unfold(-1, len(response), 1) @ response.flip(0)


def build_fft_reverb():
    return fft_reverb, fft_reverb_reference, (param(2, 24), param(7)), {}


class Snake(Function):
    """The periodic activation x + sin(alpha * x)**2 / alpha, with one alpha for each channel."""

    @staticmethod
    def forward(ctx, x, alpha):
        ctx.save_for_backward(x, alpha)
        a = alpha[:, None]
        return torch.addcdiv(x, (a * x).sin().square(), a + 1e-9)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, alpha = ctx.saved_tensors
        phase, inverse = alpha[:, None] * x, 1 / (alpha[:, None] + 1e-9)
        wave = (2 * phase).sin() * inverse
        dalpha = grad * (x * wave - (phase.sin() * inverse).square())
        return grad * (1 + alpha[:, None] * wave), dalpha.sum(-1)


def snake(x, alpha):
    return Snake.apply(x, alpha)


def snake_reference(x, alpha):
    return x + (alpha[:, None] * x).sin() ** 2 / (alpha[:, None] + 1e-9)


def build_snake():
    return snake, snake_reference, (param(2, 4, 10), positive(4)), {}


class OnePoleFilter(Function):
    """y[t] = x[t] + pole * y[t - 1] for [channels, time], continuing from a state."""

    @staticmethod
    def forward(ctx, x, pole, state):
        y = torch.empty_like(x)
        for t in range(x.shape[1]):
            y[:, t] = state = torch.addcmul(x[:, t], pole, state)
        ctx.save_for_backward(pole, y)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        pole, y = ctx.saved_tensors
        dx, carry = torch.empty_like(y), 0
        for t in reversed(range(y.shape[1])):
            dx[:, t] = grad[:, t] + carry
            carry = pole * dx[:, t]
        return dx, (dx[:, 1:] * y[:, :-1]).sum(1), carry


def one_pole_filter(x, pole, state):
    return OnePoleFilter.apply(x, pole, state)


def one_pole_filter_reference(x, pole, state):
    out = []
    for sample in x.unbind(1):
        state = sample + pole * state
        out.append(state)
    return torch.stack(out, 1)


def build_one_pole_filter():
    return one_pole_filter, one_pole_filter_reference, (param(3, 12), uniform(3), torch.zeros(3)), {}


class SnrLoss(Function):
    """Negative signal-to-noise ratio in decibels, softly capped by tau."""

    @staticmethod
    def forward(ctx, estimate, clean, tau, eps):
        estimate, clean = torch.broadcast_tensors(estimate, clean)
        power = torch.linalg.vecdot(clean, clean)
        signal, noise = power + eps, (estimate - clean).square().sum(-1) + tau * power + eps
        ctx.save_for_backward(estimate, clean, signal, noise)
        ctx.tau = tau
        return 10 * (noise / signal).log10()

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        estimate, clean, signal, noise = ctx.saved_tensors
        a, b = ((grad * 20 / math.log(10) / energy)[..., None] for energy in (noise, signal))
        error = a * (estimate - clean)
        return error, (a * ctx.tau - b) * clean - error, None, None


def snr_loss(estimate, clean, tau=1e-3, eps=1e-8):
    return SnrLoss.apply(estimate, clean, tau, eps)


def snr_loss_reference(estimate, clean, tau=1e-3, eps=1e-8):
    estimate, clean = torch.broadcast_tensors(estimate, clean)
    power, error = clean.square().sum(-1), (estimate - clean).square().sum(-1)
    return -10 * torch.log10((power + eps) / (error + tau * power + eps))


def build_snr_loss():
    return snr_loss, snr_loss_reference, (param(3, 32), param(3, 32)), {}


def ctc_loss(logits, labels):
    """CTC loss of one utterance with [time, classes] logits and blank 0."""
    path = labels.new_zeros(2 * len(labels) + 1)
    path[1::2] = labels
    emit, floor = logits.log_softmax(-1)[:, path], -1e30
    alpha = emit[0].masked_fill(torch.arange(len(path)) > 1, floor)
    for frame in emit[1:]:
        before = F.pad(alpha, (2, 0), value=floor)
        skip = before[:-2].masked_fill(path == 0, floor)
        alpha = frame + torch.stack([alpha, before[1:-1], skip]).logsumexp(0)
    return -alpha[-2:].logsumexp(0)


def ctc_loss_reference(logits, labels):
    logp = logits.log_softmax(-1)[:, None]
    return F.ctc_loss(logp, labels[None], [len(logits)], [len(labels)], reduction="sum")


def build_ctc_loss():
    return ctc_loss, ctc_loss_reference, (param(10, 6), torch.tensor([2, 5, 1, 2])), {}


class CepstralTransform(Function):
    """The unnormalised DCT-II of the last dimension."""

    @staticmethod
    def forward(ctx, x):
        n = x.shape[-1]
        ctx.twiddle = torch.exp(-0.5j * math.pi / n * torch.arange(n).to(x))
        return (torch.fft.rfft(x, 2 * n)[..., :n] * ctx.twiddle).real.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        n = grad.shape[-1]
        return torch.fft.fft(grad * ctx.twiddle, 2 * n)[..., :n].real


def cepstral_transform(x):
    return CepstralTransform.apply(x)


def cepstral_transform_reference(x):
    at = torch.arange(x.shape[-1], dtype=torch.float64)
    return x @ torch.cos(math.pi / len(at) * (at[:, None] + 0.5) * at).to(x)


def build_cepstral_transform():
    return cepstral_transform, cepstral_transform_reference, (param(4, 12),), {}


class UtteranceMeanNorm(Function):
    """Subtract each utterance's mean from [batch, features, time], and zero the padding."""

    @staticmethod
    def forward(ctx, x, lengths):
        live = torch.arange(x.shape[2]) < lengths[:, None, None]
        ctx.save_for_backward(live, lengths)
        return (x - x.sum(2, keepdim=True) / lengths[:, None, None]) * live

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        live, lengths = ctx.saved_tensors
        return (grad - (grad * live).sum(2, keepdim=True) / lengths[:, None, None]) * live, None


def utterance_mean_norm(x, lengths):
    return UtteranceMeanNorm.apply(x, lengths)


def utterance_mean_norm_reference(x, lengths):
    live = torch.arange(x.shape[2]) < lengths[:, None, None]
    return (x - (x * live).sum(2, keepdim=True) / live.sum(2, keepdim=True)) * live


def build_utterance_mean_norm():
    args = (
        leaf(torch.randn(2, 4, 9) * (torch.arange(9) < torch.tensor([[[9]], [[6]]]))),
        torch.tensor([9, 6]),
    )
    return utterance_mean_norm, utterance_mean_norm_reference, args, {}


def polyphase_upsample(x, taps, factor=2):
    """Insert factor - 1 zeros after each sample of [batch, time], then apply a causal filter."""
    phases = F.pad(taps, (0, -len(taps) % factor)).reshape(-1, factor).T.flip(1)
    return F.conv1d(F.pad(x, (phases.shape[1] - 1, 0))[:, None], phases[:, None]).mT.flatten(1)


def polyphase_upsample_reference(x, taps, factor=2):
    stuffed = F.pad(x[..., None], (0, factor - 1)).flatten(1)
    return F.pad(stuffed, (len(taps) - 1, 0)).unfold(1, len(taps), 1) @ taps.flip(0)


def build_polyphase_upsample():
    return polyphase_upsample, polyphase_upsample_reference, (param(2, 10), param(7)), {}
