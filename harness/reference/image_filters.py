"""Filters of generative and optical flow models, on [batch, channels, height, width]."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from harness.model.dtypes import Array
from harness.model.op import op
from harness.reference._composing import pulled_back, require_axes
from harness.reference.convolutions import conv2d
from harness.reference.repeating import pad

_IMAGES = "batch channels height width"


def _spread_out(x: Array, up: int) -> Array:
    """Each channel as an image of its own, with `up - 1` zeros after each pixel."""
    batch, channels, height, width = x.shape
    spread = np.zeros_like(x, shape=(batch * channels, 1, height * up, width * up))
    spread[:, 0, ::up, ::up] = x.reshape(batch * channels, height, width)
    return spread


@op
def upfirdn2d(
    x: Array, kernel: Array, *, up: int = 1, down: int = 1, padding: Sequence[int] = (0, 0)
) -> Array:
    """Upsample with zeros, pad both axes before and after, convolve each channel, and keep every `down`th.

    It is a true convolution, which flips the kernel. A negative padding crops.
    """
    require_axes(x=(x, _IMAGES), kernel=(kernel, "rows columns"))
    if min(up, down) < 1:
        raise ValueError("up and down must be positive")
    y = conv2d(pad(_spread_out(x, up), pad=[*padding] * 2), kernel[None, None, ::-1, ::-1], stride=down)
    return y.reshape(*x.shape[:2], *y.shape[2:])


@upfirdn2d.vjp
def _(g: Array, y: Array, x: Array, kernel: Array, *, up: int, down: int, padding: Sequence[int]) -> Any:
    spread, g = _spread_out(x, up), g.reshape(-1, 1, *g.shape[2:])
    padded, flipped = pad(spread, pad=[*padding] * 2), kernel[None, None, ::-1, ::-1]
    to_padded, to_flipped, *_ = pulled_back(conv2d, g, padded, flipped, stride=down)
    to_spread = pulled_back(pad, to_padded, spread, pad=[*padding] * 2)["x"]
    return to_spread[..., ::up, ::up].reshape(x.shape), to_flipped[0, 0, ::-1, ::-1]


def _displaced(x: Array, reach: int) -> Iterator[Any]:
    """The index of each displaced copy of `x` in the padded `x`, row by row."""
    for top, left in itertools.product(range(2 * reach + 1), repeat=2):
        yield np.s_[..., top : top + x.shape[2], left : left + x.shape[3]]


@op
def correlation(x1: Array, x2: Array, *, max_displacement: int) -> Array:
    """A cost volume: for each displacement of `x2`, row by row, the mean over channels of `x1 * x2`."""
    require_axes(x1=(x1, _IMAGES), x2=(x2, _IMAGES))
    if max_displacement < 0:
        raise ValueError("max_displacement must not be negative")
    padded = pad(x2, pad=[max_displacement] * 4)
    return np.stack([(x1 * padded[at]).sum(1) for at in _displaced(x2, max_displacement)], 1) / x1.shape[1]


@correlation.vjp
def _(g: Array, y: Array, x1: Array, x2: Array, *, max_displacement: int) -> tuple[Array, Array]:
    padded = pad(x2, pad=[max_displacement] * 4)
    to_x1, to_padded = np.zeros_like(x1), np.zeros_like(padded)
    for share, at in zip(g.swapaxes(0, 1)[:, :, None] / x1.shape[1], _displaced(x2, max_displacement)):
        # Unlike `+=`, this accumulates as a kernel does, without rounding each partial sum.
        np.add.at(to_x1, np.arange(len(x1)), share * padded[at])
        np.add.at(to_padded, at, share * x1)
    return to_x1, pad(to_padded, pad=[-max_displacement] * 4)
