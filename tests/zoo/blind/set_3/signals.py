"""Signal and image ops: spectra, convolution, resampling and deformable sampling."""

import math

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from .common import labels, leaf, randn, require, wide

ENTRIES = []
sound, faulty = labels(ENTRIES)


def power_spectrogram(x, window, hop):
    spectrum = torch.stft(x, len(window), hop, window=window, center=False, return_complex=True)
    return torch.view_as_real(spectrum).square().sum(-1)


@sound
def stft_matmul(n=40000):
    """It multiplies frames by cosine and sine bases instead of calling an FFT."""

    def power(x, window, hop):
        size = len(window)
        time = torch.arange(size, device=x.device)
        phase = (time[: size // 2 + 1, None] * time % size).double() * (2 * math.pi / size)
        frames = (x.unfold(-1, size, hop) * window).mT
        return (phase.cos().to(x.dtype) @ frames).square() + (phase.sin().to(x.dtype) @ frames).square()

    return power, power_spectrogram, (randn(8, n + 64), leaf(torch.hann_window(64))), {"hop": 32}


class Rfft(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.size = x.shape[-1]
        return torch.view_as_real(torch.fft.rfft(x)).clone()

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        spectrum = torch.complex(grad[..., 0], grad[..., 1])
        spectrum[..., 1:-1] /= 2
        return torch.fft.irfft(spectrum, ctx.size, norm="forward")


@faulty
def stft_inverse_backward(n=32):
    """Its backward treats the last bin as the Nyquist bin, which an odd window does not have."""

    def power(x, window, hop):
        return Rfft.apply(x.unfold(-1, len(window), hop) * window).square().sum(-1).mT

    return power, power_spectrogram, (randn(2, 200), leaf(torch.hann_window(n))), {"hop": 8}


def causal_conv(x, taps):
    """Convolve each channel of (batch, channels, length) with its row of taps."""
    return F.conv1d(F.pad(x, (taps.shape[1] - 1, 0)), taps.flip(1)[:, None], groups=len(taps))


def fft_conv(x, taps, least):
    require(x.dim() == 3 and x.shape[1] == len(taps), "expected one filter per channel")
    size = 1 << (least - 1).bit_length()
    product = torch.fft.rfft(x.double(), size) * torch.fft.rfft(taps.double(), size)
    return torch.fft.irfft(product, size)[..., : x.shape[-1]].to(x.dtype)


@sound
def long_conv_fft(n=100):
    """It convolves by a float64 FFT that is long enough to avoid wrapping."""

    def conv(x, taps):
        require(x.isfinite().all() and taps.isfinite().all(), "an FFT needs finite input")
        return fft_conv(x, taps, x.shape[-1] + taps.shape[-1] - 1)

    return conv, causal_conv, (randn(2, 4, n, dtype=torch.bfloat16), randn(4, 17, dtype=torch.bfloat16)), {}


@faulty
def long_conv_power_of_two(n=100):
    """Its FFT size ignores the filter length, so lengths at or just below a power of two wrap around."""
    return lambda x, taps: fft_conv(x, taps, x.shape[-1]), causal_conv, (randn(2, 4, n), randn(4, 9)), {}


def decimate(x, taps, factor):
    return F.conv1d(x[:, None], taps[None, None])[:, 0, ::factor]


@sound
def decimate_polyphase(n=90):
    """It filters each phase at the low rate and adds the phases in float32."""

    def polyphase(x, taps, factor):
        count = (x.shape[1] - len(taps)) // factor + 1
        require(count > 0, "the signal is shorter than the filter")
        signal, filters = wide(x)[:, None], wide(taps)[None, None]
        phases = range(min(factor, len(taps)))
        parts = (F.conv1d(signal[..., p::factor], filters[..., p::factor])[:, 0, :count] for p in phases)
        return sum(parts).to(x.dtype)

    args = randn(3, n + 11, dtype=torch.float16), randn(11, dtype=torch.float16, scale=0.3)
    return polyphase, decimate, args, {"factor": 3}


def overlap_add(frames, hop):
    size, count = frames.shape[2], frames.shape[1]
    return F.fold(frames.mT, (1, size + hop * (count - 1)), (1, size), stride=(1, hop)).flatten(1)


class OverlapAdd(torch.autograd.Function):
    @staticmethod
    def forward(ctx, frames, hop, raw_view):
        batch, count, size = ctx.shape = frames.shape
        ctx.hop, ctx.raw_view = hop, raw_view
        index = torch.arange(size + hop * (count - 1), device=frames.device)
        out = wide(frames).new_zeros(batch, len(index))
        return out.index_add_(1, index.unfold(0, size, hop).flatten(), wide(frames).flatten(1)).to(
            frames.dtype
        )

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        if ctx.raw_view:
            return grad.as_strided(ctx.shape, (grad.shape[1], ctx.hop, 1)).clone(), None, None
        return grad.unfold(1, ctx.shape[2], ctx.hop).clone(), None, None


@sound
def overlap_add_indexed(n=14):
    """It adds frames by index in float32 and unfolds the gradient."""
    args = (randn(2, n, 16, dtype=torch.bfloat16),)
    return lambda frames, hop: OverlapAdd.apply(frames, hop, False), overlap_add, args, {"hop": 4}


@faulty
def overlap_add_strided(n=14):
    """Its backward assumes that the incoming gradient is contiguous."""
    return (
        lambda frames, hop: OverlapAdd.apply(frames, hop, True),
        overlap_add,
        (randn(3, n, 16),),
        {"hop": 4},
    )


def resize(x, size):
    return F.interpolate(x, size, mode="bilinear", align_corners=False)


def hat_matrix(x, source, target, ratio):
    centre = (torch.arange(target, dtype=torch.float64, device=x.device) + 0.5) * ratio - 0.5
    distance = centre.clamp(0, source - 1)[:, None] - torch.arange(source, device=x.device)
    return (1 - distance.abs()).clamp(min=0).to(wide(x).dtype)


@sound
def resize_matrices(n=48):
    """It applies one interpolation matrix per axis in float32."""

    def separable(x, size):
        require(x.dim() == 4 and x.isfinite().all(), "expected a finite batch of images")
        rows, cols = (hat_matrix(x, s, t, s / t) for s, t in zip(x.shape[2:], size, strict=True))
        return (rows @ wide(x) @ cols.T).to(x.dtype)

    return separable, resize, (randn(4, 32, n, 64, dtype=torch.float16),), {"size": (37, 80)}


@faulty
def resize_one_ratio(n=12):
    """It uses the vertical ratio for both axes, which is wrong when the aspect ratio changes."""

    def separable(x, size):
        rows, cols = (
            hat_matrix(x, s, t, x.shape[2] / size[0]) for s, t in zip(x.shape[2:], size, strict=True)
        )
        return rows @ x @ cols.T

    return separable, resize, (randn(2, 3, n, 12),), {"size": (20, 20)}


def deformable(x, points):
    """Sample (batch, channels, height, width) at (batch, count, 2) points in [-1, 1], with zeros outside."""
    return F.grid_sample(x, points[:, :, None], align_corners=False)[..., 0]


def gather_corners(x, points, lower):
    require(x.dim() == 4 and points.shape[::2] == (len(x), 2), "expected (batch, count, 2) points")
    require(points.isfinite().all(), "points must be finite")
    height, width = x.shape[2:]
    u, v = (((points[..., axis].double() + 1) * size - 1) / 2 for axis, size in enumerate((width, height)))
    left, top = lower(u.detach()), lower(v.detach())
    pixels, out = wide(x).flatten(2), 0
    for col, across in ((left, 1 - (u - left)), (left + 1, u - left)):
        for row, down in ((top, 1 - (v - top)), (top + 1, v - top)):
            inside = (col >= 0) & (col < width) & (row >= 0) & (row < height)
            index = (row.clamp(0, height - 1) * width + col.clamp(0, width - 1)).long()
            corner = pixels.gather(2, index[:, None].expand(-1, x.shape[1], -1))
            out = out + torch.where(inside[:, None], corner, 0) * (across * down)[:, None]
    return out.to(x.dtype)


@sound
def deformable_gather(n=25):
    """It gathers the four corners of each point and masks those outside the image."""
    args = randn(2, 3, 9, 11), leaf(torch.rand(2, n, 2) * 2.4 - 1.2)
    return lambda x, points: gather_corners(x, points, torch.floor), deformable, args, {}


@faulty
def deformable_truncated(n=25):
    """It truncates coordinates towards zero, so it extrapolates just beyond the top and left edges."""
    args = randn(2, 3, 9, 11), leaf(torch.rand(2, n, 2) * 1.6 - 0.8)
    return lambda x, points: gather_corners(x, points, torch.trunc), deformable, args, {}
