"""Short-time Fourier transforms, a vocoder's activation and the transducer's loss."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from harness.model.dtypes import COMPLEX, WIDE_FLOATS, Array
from harness.model.op import in_pytorch, op
from harness.reference._composing import pulled_back, require_axes
from harness.reference._indexing import in_range
from harness.reference._losses import reduced, unreduced
from harness.reference._windows import flatten_last, scatter_add
from harness.reference.fourier import fft, irfft, rfft
from harness.reference.repeating import pad
from harness.reference.softmaxes import log_softmax


class _Frames:
    """Where the frames of a signal lie, and their window, centred in `n_fft` samples."""

    def __init__(self, n_fft: int, hop_length: int | None, win_length: int | None, window: Any) -> None:
        self.size, self.hop = n_fft, n_fft // 4 if hop_length is None else hop_length
        self.width = n_fft if win_length is None else win_length
        if self.hop < 1 or not 0 < self.width <= n_fft:
            raise ValueError("hop_length must be positive, and win_length between 1 and n_fft")
        require_axes(window=(window, str(self.width)))
        left = (n_fft - self.width) // 2
        self.support = slice(left, left + self.width)
        self.window = pad(
            np.ones(self.width) if window is None else window, pad=(left, n_fft - self.support.stop)
        )

    def places(self, length: int) -> Array:
        if length < self.size:
            raise ValueError(f"a signal of {length} samples has no frame of {self.size}")
        return np.arange(0, length - self.size + 1, self.hop)[:, None] + np.arange(self.size)

    def overlap_add(self, frames: Array, length: int) -> Array:
        return scatter_add(flatten_last(frames, 2), self.places(length).ravel(), length)


def _padding(x: Array, n_fft: int, center: bool, pad_mode: str) -> dict[str, Any]:
    if x.ndim not in (1, 2) or not x.size:
        raise ValueError(f"expected a signal or a batch of them, not shape {x.shape}")
    return {"pad": (n_fft // 2 * center,) * 2, "mode": pad_mode}


@in_pytorch(
    "input, n_fft, hop_length, win_length, window, center, pad_mode, normalized, onesided, "
    "return_complex=True, align_to_window=None"
)
@op(dtypes=WIDE_FLOATS)
def stft(
    x: Array,
    *,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Array | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
) -> Array:
    """Of a real signal. The result is complex, as [..., frequency, frame]."""
    frames = _Frames(n_fft, hop_length, win_length, window)
    padded = pad(x[None], **_padding(x, n_fft, center, pad_mode))[0]
    windowed = padded[..., frames.places(padded.shape[-1])] * frames.window
    return (fft if onesided is False else rfft)(windowed, norm="ortho" if normalized else None).mT


@stft.vjp
def _(g: Array, y: Array, x: Array, *, center: bool, pad_mode: str, **options: Any) -> dict[str, Array]:
    transform = fft if options.pop("onesided") is False else rfft
    norm, frames = "ortho" if options.pop("normalized") else None, _Frames(**options)
    padded = pad(x[None], **(padding := _padding(x, frames.size, center, pad_mode)))[0]
    pieces = padded[..., frames.places(padded.shape[-1])]
    to_windowed = pulled_back(transform, g.mT, pieces * frames.window, norm=norm).real
    to_padded = frames.overlap_add(to_windowed * frames.window, padded.shape[-1])
    to_x = pulled_back(pad, to_padded[None], x[None], **padding)["x"][0]
    return {"x": to_x, "window": (to_windowed * pieces)[..., frames.support]}


def _synthesis(x: Array, frames: _Frames, center: bool, length: int | None) -> tuple[int, slice, Array]:
    """The whole signal's length, the part of it that is kept, and the sum of the squared windows there."""
    if x.ndim not in (2, 3) or not x.size or x.shape[-2] != frames.size // 2 + 1 or frames.hop > frames.width:
        raise ValueError(f"shape {x.shape} is not that of one-sided spectra of frames that touch")
    whole, start = frames.size + frames.hop * (x.shape[-1] - 1), frames.size // 2 * center
    kept = slice(start, whole - start if length is None else start + length)
    envelope = frames.overlap_add((frames.window**2)[None].repeat(x.shape[-1], 0), whole)[kept]
    if not start < kept.stop <= whole or envelope.min() < 1e-11:
        raise ValueError("the windows must cover every sample")
    return whole, kept, envelope


@in_pytorch(
    "input, n_fft, hop_length, win_length, window, center, normalized, onesided=None, length, "
    "return_complex=False"
)
@op(dtypes=COMPLEX)
def istft(
    x: Array,
    *,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Array | None = None,
    center: bool = True,
    normalized: bool = False,
    length: int | None = None,
) -> Array:
    """The real signal whose one-sided `stft` is nearest to `x`. The frames must reach `length`."""
    frames = _Frames(n_fft, hop_length, win_length, window)
    whole, kept, envelope = _synthesis(x, frames, center, length)
    pieces = irfft(x.mT, n=n_fft, norm="ortho" if normalized else None)
    return frames.overlap_add(pieces * frames.window, whole)[..., kept] / envelope


@istft.vjp
def _(g: Array, y: Array, x: Array, *, center: bool, normalized: bool, length: Any, **options: Any) -> Any:
    def framed(gradient: Array) -> Array:
        return pad(gradient, pad=(kept.start, whole - kept.stop))[..., frames.places(whole)]

    frames = _Frames(**options)
    whole, kept, envelope = _synthesis(x, frames, center, length)
    transform: dict[str, Any] = {"n": frames.size, "norm": "ortho" if normalized else None}
    to_windowed, to_squares = framed(g / envelope), framed(-g * y / envelope)
    to_window = to_windowed * irfft(x.mT, **transform) + 2 * frames.window * to_squares
    to_x = pulled_back(irfft, to_windowed * frames.window, x.mT, **transform).mT
    return {"x": to_x, "window": to_window[..., frames.support]}


@op
def snake(x: Array, alpha: Array, beta: Array) -> Array:
    """`x + sin(alpha * x) ** 2 / beta`, with an `alpha` and a `beta` for each channel."""
    require_axes(x=(x, "batch channels time"), alpha=(alpha, "channels"), beta=(beta, "channels"))
    return x + np.sin(alpha[:, None] * x) ** 2 / beta[:, None]


@snake.vjp
def _(g: Array, y: Array, x: Array, alpha: Array, beta: Array) -> tuple[Array, ...]:
    alpha, beta = alpha[:, None], beta[:, None]
    to_phase, to_beta = g * np.sin(2 * alpha * x) / beta, -g * (np.sin(alpha * x) / beta) ** 2
    return g + to_phase * alpha, (to_phase * x).sum((0, 2)), to_beta.sum((0, 2))


def _lattices(logits: Array, targets: Array, frames: Array, labels: Array, blank: int) -> Iterator[Any]:
    """Each sample's logits and labels, and the log-probabilities of its steps: blanks, and next labels."""
    require_axes(logits=(logits, "batch time states classes"))
    batch, time, states, classes = logits.shape
    require_axes(targets=(targets, f"{batch} {states - 1}"))
    for sample, target, length, count in zip(logits, targets, frames, labels, strict=True):
        if (
            not (0 < length <= time and 0 <= count < states and 0 <= blank < classes)
            or blank in target[:count]
        ):
            raise ValueError("a length does not fit the logits, or a target holds the blank")
        used, target = sample[:length, : count + 1], in_range(target[:count], classes)
        logs = log_softmax(used, dim=-1)
        yield used, target, logs[..., blank], logs[:, np.arange(count), target]


def _reaching(waits: Array, emissions: Array) -> Array:
    """The log-mass of the paths from [0, 0] to each [t, u], going down (`waits`) and right (`emissions`)."""
    time, states = len(emissions), waits.shape[1]
    mass = np.zeros_like(emissions, shape=(time, states))
    for diagonal in range(1, time + states - 1):
        t = np.arange(max(diagonal - states + 1, 0), min(diagonal + 1, time))
        u, paths = diagonal - t, np.full_like(mass, -np.inf, shape=(2, len(t)))
        above, left = (t[t > 0] - 1, u[t > 0]), (t[u > 0], u[u > 0] - 1)
        paths[0, t > 0], paths[1, u > 0] = mass[above] + waits[above], mass[left] + emissions[left]
        mass[t, u] = np.logaddexp(*paths)
    return mass


@op(dtypes=WIDE_FLOATS)
def rnnt_loss(
    logits: Array,
    targets: Array,
    logit_lengths: Array,
    target_lengths: Array,
    *,
    blank: int = 0,
    reduction: str = "mean",
) -> Array:
    """The transducer's negative log-likelihood. `logits` is [batch, time, longest target + 1, classes]."""
    lattices = _lattices(logits, targets, logit_lengths, target_lengths, blank)
    losses = [-(_reaching(waits, emissions)[-1:, -1] + waits[-1:, -1]) for *_, waits, emissions in lattices]
    return reduced(np.concatenate(losses), reduction)


@rnnt_loss.vjp
def _(g: Array, y: Array, logits: Array, *rest: Array, blank: int, reduction: str) -> Array:
    targets, frames, labels = rest
    to_logits, each = np.zeros_like(logits), unreduced(g, reduction, frames)
    for at, (used, target, waits, emissions) in enumerate(_lattices(logits, targets, frames, labels, blank)):
        # Both leave out the last blank, which every path takes.
        before = _reaching(waits, emissions)
        after = _reaching(waits[:-1][::-1, ::-1], emissions[::-1, ::-1])[::-1, ::-1] - before[-1, -1]
        taken = np.zeros_like(used)
        taken[:-1, :, blank], taken[-1, -1, blank] = np.exp(before[:-1] + waits[:-1] + after[1:]), 1
        taken[:, np.arange(len(target)), target] = np.exp(before[:, :-1] + emissions + after[:, 1:])
        to_logits[at, : len(used), : len(target) + 1] = pulled_back(
            log_softmax, -each[at] * taken, used, dim=-1
        )
    return to_logits
