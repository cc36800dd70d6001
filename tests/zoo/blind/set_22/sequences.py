"""Scans, state spaces and signal processing."""

import torch
import torch.nn.functional as F

from .common import fused, handles_dtypes, leaf, pair, positions


def recurrence(a, x, state=None):
    h, out = 0 if state is None else state, []
    for a_t, x_t in zip(a.unbind(-1), x.unbind(-1)):
        h = a_t * h + x_t
        out.append(h)
    return torch.stack(out, -1)


def doubling_scan(a, x):
    step = 1
    while step < x.shape[-1]:
        x = x + a * F.pad(x[..., :-step], (step, 0))
        a, step = a * F.pad(a[..., :-step], (step, 0), value=1), step * 2
    return x


@pair("Divides by the cumulative decay, which underflows on long sequences.", "Hillis-Steele parallel scan.")
def gated_scan(bug, n=12, d=4):
    def fn(a, x, state=None):
        decay = a.cumprod(-1)
        y = decay * (x / decay).cumsum(-1) if bug else doubling_scan(a, x)
        return y if state is None else y + decay * state[..., None]

    return fn, recurrence, ((torch.rand(d, n) * 0.5 + 0.4).requires_grad_(), leaf(d, n)), {}


@pair("The carried state is detached between chunks.", "Scans chunks and carries the state between them.")
def chunked_ssm(bug, n=16, d=4):
    def ref(dt, x, chunk=32):
        return recurrence((-F.softplus(dt)).exp(), x)

    def fn(dt, x, chunk=32):
        h, out = 0, []
        for a, b in zip((-dt).sigmoid().split(chunk, -1), x.split(chunk, -1)):
            out.append(doubling_scan(a, b) + a.cumprod(-1) * h)
            h = out[-1][..., -1:].detach() if bug else out[-1][..., -1:]
        return torch.cat(out, -1)

    return fn, ref, (leaf(d, n), leaf(d, n)), {}


@pair("The episode-end mask is read one step late.", "Computes returns by a reversed parallel scan.")
def discounted_returns(bug, n=12, d=3):
    def ref(reward, done, gamma=0.9):
        return recurrence((gamma * (~done).to(reward)).flip(-1), reward.flip(-1)).flip(-1)

    def fn(reward, done, gamma=0.9):
        alive = ~(done.roll(-1, -1) if bug else done)
        return doubling_scan((gamma * alive.to(reward)).flip(-1), reward.flip(-1)).flip(-1)

    return fn, ref, (leaf(d, n), torch.zeros(d, n, dtype=torch.bool)), {}


@pair("The running sum is kept in the input's 16-bit dtype and stalls.", "Blocked sum with a wide carry.")
def prefix_sum(bug, n=24, d=3):
    def ref(x, dim=-1):
        return x.cumsum(dim)

    @handles_dtypes
    def fn(x, dim=-1):
        carry, out = 0, []
        for block in (x if bug else x.double()).split(4, dim):
            out.append(block.cumsum(dim) + carry)
            carry = out[-1].narrow(dim, -1, 1)
        return torch.cat(out, dim).to(x.dtype)

    return fn, ref, (leaf(d, n),), {}


@pair("The FFT is padded for the signal alone, so some lengths wrap around.", "Convolves by a padded FFT.")
def fft_conv(bug, n=20, d=5):
    def ref(x, taps, skip=0.0):
        return F.pad(x, (len(taps) - 1, 0)).unfold(-1, len(taps), 1) @ taps.flip(0) + skip * x

    def fn(x, taps, skip=0.0):
        length = x.shape[-1]
        size = 1 << (length - 1 if bug else length + len(taps)).bit_length()
        y = torch.fft.irfft(torch.fft.rfft(x, size) * torch.fft.rfft(taps, size), size)
        return y[..., :length] + skip * x

    return fn, ref, (leaf(3, n), leaf(d)), {}


@pair("The last bin is taken as Nyquist for odd lengths too.", "Folds a real FFT instead of a full one.")
def power_spectrum(bug, n=16, d=3):
    def ref(x, rate=1.0):
        k, p = positions(x, -1), torch.view_as_real(torch.fft.fft(x)).square().sum(-1)
        return p @ F.one_hot(torch.minimum(k, len(k) - k)).to(x) / (rate * len(k))

    def fn(x, rate=1.0):
        z, length = torch.fft.rfft(x), x.shape[-1]
        weight = x.new_full(z.shape[-1:], 2)
        weight[0] = 1
        if bug or length % 2 == 0:
            weight[-1] = 1
        return (z.real**2 + z.imag**2) * weight / (rate * length)

    return fn, ref, (leaf(d, n),), {}


@pair("The backward omits a conjugate, which shows with complex filters.", "Wirtinger rule by hand.")
def spectral_gate(bug, n=16, d=3):
    def ref(x, response, norm="ortho"):
        return torch.fft.ifft(torch.fft.fft(x, norm=norm) * response, norm=norm).real

    def fn(x, response, norm="ortho"):
        def backward(g, _, z, h):
            return g * (h if bug else h.conj()), (g * z.conj()).sum_to_size(h.shape)

        z = torch.fft.fft(x, norm=norm)
        h = response.to(torch.promote_types(z.dtype, response.dtype))
        return torch.fft.ifft(fused(torch.mul, backward, z, h), norm=norm).real

    return fn, ref, (leaf(d, n), torch.rand(n).to(torch.complex64).requires_grad_()), {}


@pair("The backward divides by the input, so a zero gives NaN.", "Division-free reverse scan in backward.")
def transmittance(bug, n=10, d=3):
    def ref(alpha, gain=1.0):
        return (1 - alpha).cumprod(-1) * gain

    def fn(alpha, gain=1.0):
        def backward(g, y, x):
            if bug:
                return (g * y).flip(-1).cumsum(-1).flip(-1) / x
            tail = recurrence(x.roll(-1, -1).flip(-1), g.flip(-1)).flip(-1)
            return tail * F.pad(y, (1, 0), value=1)[..., :-1]

        return fused(lambda x: x.cumprod(-1), backward, 1 - alpha) * gain

    return fn, ref, (torch.rand(d, n).requires_grad_(),), {}
