"""Signal processing."""

import torch.nn.functional as F
from torch.fft import irfft, rfft

from .common import kernel, leaf, sound, up


def fft_conv(bug, c=3, n=20, taps=7):
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        ctx.size = size = 1 << (x.shape[-1] + w.shape[-1]).bit_length()
        return irfft(rfft(up(x), size) * rfft(up(w), size), size)[..., : x.shape[-1]].to(x.dtype, copy=True)

    def backward(ctx, g):
        x, w = map(up, ctx.saved_tensors)
        spectrum = rfft(up(g), ctx.size)
        dx, dw = (irfft(spectrum * rfft(t, ctx.size).conj(), ctx.size) for t in (w, x))
        return dx[..., : x.shape[-1]], dw[..., : w.shape[-1]].sum(0)

    def reference(x, w):
        return F.conv1d(F.pad(x, (w.shape[-1] - 1, 0)), w.flip(-1)[:, None], groups=len(w))

    return kernel("FFTConv", forward, backward), reference, (leaf(2, c, n), leaf(c, taps)), {}


ENTRIES = [sound("fft_conv", fft_conv, "The FFT is padded enough that nothing wraps around.")]
