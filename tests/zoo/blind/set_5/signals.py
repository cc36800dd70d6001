"""Spectral transforms and long convolutions."""

import torch
import torch.nn.functional as F

from .common import Kernel, faulty, leaf, require, sound, up


def butterflies(x):
    shape, n, step = x.shape, x.shape[-1], 1
    while step < n:
        a, b = x.reshape(-1, n // (2 * step), 2, step).unbind(2)
        x = torch.stack([a + b, a - b], 2)
        step *= 2
    return x.reshape(shape) * n**-0.5


class Hadamard(Kernel):
    def forward(ctx, x):
        require(x.shape[-1].bit_count() == 1, "the length must be a power of two")
        return butterflies(up(x)).to(x.dtype)

    def backward(ctx, g):
        return butterflies(up(g))


@sound("The butterfly form of a symmetric transform; it refuses lengths that are not powers of two.")
def fast_hadamard(n=6, d=32):
    def reference(x):
        h = x.new_ones(1, 1)
        while len(h) < x.shape[-1]:
            h = torch.kron(x.new_tensor([[1, 1], [1, -1]]), h)
        return x @ h / len(h) ** 0.5

    return Hadamard.apply, reference, (leaf(n, d),), {}


@sound("Pads the transform to the full linear length, so nothing wraps round.")
def fft_long_conv(n=30, d=4):
    def fn(x, h):
        size = 1 << (x.shape[-1] + h.shape[-1] - 1).bit_length()
        y = torch.fft.irfft(torch.fft.rfft(up(x), size) * torch.fft.rfft(up(h), size), size)
        return y[..., : x.shape[-1]].to(x.dtype)

    def reference(x, h):
        return F.conv1d(F.pad(x, (h.shape[-1] - 1, 0)), h.flip(-1)[:, None], groups=len(h))

    return fn, reference, (leaf(2, d, n), leaf(d, n, scale=0.3)), {}


class PowerSpectrum(Kernel):
    def forward(ctx, x):
        spectrum = torch.fft.rfft(x)
        ctx.save_for_backward(spectrum)
        ctx.n = x.shape[-1]
        return spectrum.real.square() + spectrum.imag.square()

    def backward(ctx, g):
        weighted = g * ctx.saved_tensors[0]
        weighted[..., 0] *= 2
        weighted[..., -1] *= 2
        return torch.fft.irfft(weighted, ctx.n) * ctx.n


@faulty("The backward treats the last bin as the Nyquist bin, which odd lengths do not have.")
def power_spectrum(n=32, d=4):
    return PowerSpectrum.apply, lambda x: torch.fft.rfft(x).abs() ** 2, (leaf(d, n),), {}
