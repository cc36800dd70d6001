"""Audio kernels; time is the last axis."""

import math

import torch
import torch.nn.functional as F

from .common import fused, pair, require, reverse_scan, scan, widen


def power_spectrum(x):
    return torch.view_as_real(torch.fft.rfft(x)).square().sum(-1)


def power_forward(x):
    spectrum = torch.fft.rfft(x)
    return (spectrum * spectrum.conj()).real, spectrum


def power_backward(g, saved, x):
    return 2 * torch.fft.ifft(g * saved[1], x.shape[-1], norm="forward").real


def power_backward_nyquist(g, saved, x):
    weighted = g * saved[1]
    weighted[..., [0, -1]] *= 2
    return torch.fft.irfft(weighted, x.shape[-1], norm="forward")


def overlap_add(frames, hop=8):
    return sum(F.pad(frame, (i * hop, (len(frames) - 1 - i) * hop)) for i, frame in enumerate(frames))


def overlap_forward(frames, hop=8):
    require(frames.ndim == 2 and frames.numel() > 0 and hop > 0, "expected (frames, width) and hop > 0")
    count, width = frames.shape
    at = torch.arange((count - 1) * hop + width, device=frames.device)
    return frames.new_zeros(len(at)).index_add_(0, at.unfold(0, width, hop).flatten(), frames.flatten())


def overlap_forward_subframes(frames, hop=8):
    count, width = frames.shape
    out = frames.new_zeros((count - 1) * hop + width)
    for i in range(width // hop):
        out[i * hop : (i + count) * hop] += frames[:, i * hop : (i + 1) * hop].flatten()
    return out


def overlap_backward(g, _, frames, hop):
    return g.unfold(0, frames.shape[1], hop).clone()


def causal_filter(x, taps):
    return (F.pad(x, (len(taps) - 1, 0)).unfold(-1, len(taps), 1) * taps.flip(0)).sum(-1)


def fft_filter(needed_length):
    def forward(x, taps):
        require(taps.ndim == 1 and len(taps) > 0, "expected a vector of taps")
        require(x.isfinite().all() and taps.isfinite().all(), "samples must be finite")
        n = max(2, 1 << (needed_length(x.shape[-1], len(taps)) - 1).bit_length())
        signal, response = torch.fft.rfft(x, n), torch.fft.rfft(taps, n)
        return torch.fft.irfft(signal * response)[..., : x.shape[-1]], signal, response

    def backward(g, saved, x, taps):
        _, signal, response = saved
        g = torch.fft.rfft(g, 2 * (len(response) - 1))
        dx, dtaps = torch.fft.irfft(g * response.conj()), torch.fft.irfft(g * signal.conj())
        return dx[..., : x.shape[-1]], dtaps[..., : len(taps)].sum_to_size(taps.shape)

    return fused(forward, backward, torch.float64)


def mu_law(x, mu=255.0):
    sign = torch.where(x < 0, -1, 1)
    return sign * torch.log1p(mu * (sign * x)) / math.log1p(mu)


def mu_forward(x, mu=255.0):
    require(mu > 0, "mu must be positive")
    return (torch.log1p(mu * x.abs()) * (1 / math.log1p(mu))).copysign(x)


def mu_backward(g, _, x, mu):
    return g / (math.log1p(mu) * (1 / mu + x.abs()))


def mu_backward_chained(g, _, x, mu):
    return g * x.sign() * mu / (math.log1p(mu) * (1 + mu * x.abs())) * x.sign()


def deemphasis(x, pole=0.9):
    state, out = 0, []
    for sample in x.unbind(-1):
        state = pole * state + sample
        out.append(state)
    return torch.stack(out, -1)


def deemphasis_forward(x, pole=0.9):
    require(abs(pole) <= 1, "the filter must be stable")
    return scan(torch.full_like(x, pole), x)


def deemphasis_backward(g, _, x, pole):
    return reverse_scan(torch.full_like(g, pole), g)


def deemphasis_closed_form(x, pole=0.9):
    powers = pole ** torch.arange(x.shape[-1], dtype=widen(x).dtype, device=x.device)
    return ((x / powers.clamp_min(1e-20)).cumsum(-1) * powers).to(x.dtype)


ENTRIES = [
    *pair(
        "power_spectrum",
        power_spectrum,
        lambda r: (r.normal(4, 32),),
        (fused(power_forward, power_backward), "The backward is one zero-padded complex inverse FFT."),
        (fused(power_forward, power_backward_nyquist), "Odd lengths get a Nyquist weight on the last bin."),
    ),
    *pair(
        "overlap_add",
        overlap_add,
        lambda r: (r.normal(6, 32),),
        (fused(overlap_forward, overlap_backward), "Overlap-add scatters samples and unfolds gradients."),
        (fused(overlap_forward_subframes, overlap_backward), "Frame tails shorter than a hop are lost."),
        hop=8,
    ),
    *pair(
        "causal_filter",
        causal_filter,
        lambda r: (r.normal(3, 40), r.normal(7)),
        (fft_filter(lambda n, k: n + k - 1), "The FIR filter uses a padded float64 FFT."),
        (fft_filter(max), "The FFT is too short and wraps for lengths at or just below a power of two."),
    ),
    *pair(
        "mu_law",
        mu_law,
        lambda r: (r.uniform(-1, 1, 2, 100),),
        (fused(mu_forward, mu_backward), "Mu-law companding uses copysign and a closed-form slope."),
        (fused(mu_forward, mu_backward_chained), "Silent samples get no gradient, where the slope peaks."),
    ),
    *pair(
        "deemphasis",
        deemphasis,
        lambda r: (r.normal(3, 32),),
        (fused(deemphasis_forward, deemphasis_backward, torch.float64), "The IIR filter is a parallel scan."),
        (deemphasis_closed_form, "The clamped closed form fades out on long signals or small poles."),
        pole=0.9,
    ),
]
