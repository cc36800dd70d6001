"""Audio: framing, spectra, filters and companding."""

import math

import torch
import torch.nn.functional as F

from .core import custom, pair, require, wide


def overlap_add_ref(frames, hop):
    count = len(frames)
    return sum(F.pad(frame, (i * hop, (count - 1 - i) * hop)) for i, frame in enumerate(frames))


@pair(
    overlap_add_ref,
    lambda r, n: (r.normal(n, 8), 4),
    "Overlap-add by a scatter, with a gather for its backward.",
    "Writes even and odd frames in two passes, which loses samples above 50% overlap.",
)
def overlap_add(faulty):
    def forward(frames, hop):
        require(hop > 0, "hop must be positive")
        count, size = frames.shape
        at = (torch.arange(count)[:, None] * hop + torch.arange(size)).to(frames.device)
        out = wide(frames).new_zeros((count - 1) * hop + size)
        if faulty:
            for parity in range(2):
                out[at[parity::2]] += frames[parity::2]
        else:
            out.index_add_(0, at.flatten(), wide(frames).flatten())
        return out.to(frames.dtype), at

    return custom(forward, lambda g, at: g[at])


@pair(
    lambda x: torch.view_as_real(torch.fft.rfft(x)).square().sum(-1),
    lambda r, n: (r.normal(3, n + 8),),
    "Power spectrum with an inverse real FFT for its backward.",
    "The backward takes the last bin for the Nyquist bin at odd lengths too.",
)
def power_spectrum(faulty):
    def forward(x):
        z = torch.fft.rfft(x)
        return z.real**2 + z.imag**2, z, x.shape[-1]

    def backward(g, z, n):
        z = z * g
        z[..., 0] *= 2
        if faulty or n % 2 == 0:
            z[..., -1] *= 2
        return torch.fft.irfft(z, n, norm="forward")

    return custom(forward, backward)


def deemphasis_ref(x, pole=0.9):
    outputs = [x[..., 0]]
    for sample in x.unbind(-1)[1:]:
        outputs.append(sample + pole * outputs[-1])
    return torch.stack(outputs, -1)


@pair(
    deemphasis_ref,
    lambda r, n: (r.normal(2, 3 * n), 0.9),
    "A one-pole filter as a chunked scan.",
    "The backward drops the carry between chunks of 32 samples.",
)
def deemphasis(faulty):
    def scan(x, pole, carried):
        chunks, state = [], 0
        for chunk in wide(x).split(32, -1):
            t = torch.arange(chunk.shape[-1], dtype=chunk.dtype, device=x.device)
            response = (pole ** (t - t[:, None]).abs()).triu()
            chunks.append(chunk @ response + state * pole ** (t + 1))
            state = chunks[-1][..., -1:] if carried else 0
        return torch.cat(chunks, -1).to(x.dtype)

    def forward(x, pole=0.9):
        require(abs(pole) <= 1, "the filter is unstable")
        return scan(x, pole, True), pole

    return custom(forward, lambda g, pole: scan(g.flip(-1), pole, not faulty).flip(-1))


def mu_law_ref(x, mu=255.0):
    sign = torch.where(x < 0, -1, 1)
    return sign * torch.log1p(mu * (sign * x)) / math.log1p(mu)


@pair(
    mu_law_ref,
    lambda r, n: (r.uniform(-1, 1, 2, 4 * n),),
    "Mu-law companding with a closed-form slope.",
    "The chain rule through sign and abs gives silence a zero gradient, where the slope is steepest.",
)
def mu_law(faulty):
    def forward(x, mu=255.0):
        return (torch.log1p(mu * wide(x).abs()) / math.log1p(mu)).copysign(x).to(x.dtype), x, mu

    def backward(g, x, mu):
        slope = mu / math.log1p(mu) / (1 + mu * wide(x).abs())
        return g * slope * x.sign() ** 2 if faulty else g * slope

    return custom(forward, backward)


def fir_ref(x, taps):
    return F.conv1d(F.pad(x[:, None], (len(taps) - 1, 0)), taps.flip(0)[None, None])[:, 0]


@pair(
    fir_ref,
    lambda r, n: (r.normal(2, n + 12), r.normal(5)),
    "A causal FIR filter by float64 FFTs.",
    "The FFT size covers only the signal, so the tail wraps at lengths near a power of two.",
)
def fft_filter(faulty):
    def kernel(x, taps):
        n = x.shape[-1]
        size = 1 << ((n if faulty else n + len(taps) - 1) - 1).bit_length()
        product = torch.fft.rfft(x.double(), size) * torch.fft.rfft(taps.double(), size)
        return torch.fft.irfft(product, size)[..., :n].to(x.dtype)

    return kernel
