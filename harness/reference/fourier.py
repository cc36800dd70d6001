"""Discrete Fourier transforms. The one- and two-dimensional ones are the general ones on fixed axes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from harness.model.dtypes import ALL_DTYPES, WIDE_FLOATS, Array
from harness.model.op import Op, op
from harness.reference._matrices import FULL_PRECISION
from harness.reference._reducing import Dims

Sizes = Sequence[int] | None
Norm = Any

# A transform's adjoint runs the other way with the same scale, which has the other name there.
_OPPOSITE: dict[str | None, Norm] = {
    None: "forward",
    "backward": "forward",
    "forward": "backward",
    "ortho": "ortho",
}


def _signal(x: Array, s: Sizes, dim: Dims, *, half: bool = False) -> tuple[list[int], tuple[int, ...]]:
    """The signal's sizes and axes. With `half`, the last axis of `x` holds one side of a spectrum."""
    if dim is None:
        dim = range(-(x.ndim if s is None else len(s)), 0)
    axes = normalize_axis_tuple(dim, x.ndim)
    if not axes:
        raise ValueError("there is no axis to transform")
    whole = [x.shape[axis] for axis in axes]
    if half:
        whole[-1] = 2 * (whole[-1] - 1)
    if s is None:
        return whole, axes
    return [default if size == -1 else size for size, default in zip(s, whole, strict=True)], axes


def _fitted(a: Array, shape: Sequence[int]) -> Array:
    """`a`, cut or padded with zeros at the end of each axis. Each of the two is the other's adjoint."""
    common = tuple(slice(min(sizes)) for sizes in zip(a.shape, shape))
    fitted = np.zeros_like(a, shape=shape)
    fitted[common] = a[common]
    return fitted


@op(dtypes=FULL_PRECISION)
def fftn(x: Array, *, s: Sizes = None, dim: Dims = None, norm: Norm = None) -> Array:
    return np.fft.fftn(x, *_signal(x, s, dim), norm)


@op(dtypes=FULL_PRECISION)
def ifftn(x: Array, *, s: Sizes = None, dim: Dims = None, norm: Norm = None) -> Array:
    return np.fft.ifftn(x, *_signal(x, s, dim), norm)


@op(dtypes=WIDE_FLOATS)
def rfftn(x: Array, *, s: Sizes = None, dim: Dims = None, norm: Norm = None) -> Array:
    return np.fft.rfftn(x, *_signal(x, s, dim), norm)


@op(dtypes=FULL_PRECISION)
def irfftn(x: Array, *, s: Sizes = None, dim: Dims = None, norm: Norm = None) -> Array:
    return np.fft.irfftn(x, *_signal(x, s, dim, half=True), norm)


@fftn.vjp
@rfftn.vjp
def _(g: Array, y: Array, x: Array, *, s: Sizes, dim: Dims, norm: Norm) -> Array:
    # The side that rfftn leaves out is padded with zeros here.
    return _fitted(np.fft.ifftn(g, *_signal(x, s, dim), _OPPOSITE[norm]), x.shape)


@ifftn.vjp
def _(g: Array, y: Array, x: Array, *, s: Sizes, dim: Dims, norm: Norm) -> Array:
    return _fitted(np.fft.fftn(g, *_signal(x, s, dim), _OPPOSITE[norm]), x.shape)


@irfftn.vjp
def _(g: Array, y: Array, x: Array, *, s: Sizes, dim: Dims, norm: Norm) -> Array:
    sizes, axes = _signal(x, s, dim, half=True)
    spectrum = np.moveaxis(np.fft.rfftn(g, sizes, axes, _OPPOSITE[norm]), axes[-1], -1)
    # Every frequency but zero and Nyquist's also stands for its mirror image.
    copies = np.where(2 * np.arange(spectrum.shape[-1]) % sizes[-1], 2, 1)
    return _fitted(np.moveaxis(spectrum * copies, -1, axes[-1]), x.shape)


def _along_one_axis(name: str, general: Op) -> Op:
    def options(n: int | None, dim: int, norm: Norm) -> dict[str, Any]:
        if n is not None and n < 1:
            raise ValueError(f"n must be positive, and is {n}")
        return {"s": None if n is None else (n,), "dim": (dim,), "norm": norm}

    @op(name=name, dtypes=general.dtypes)
    def transform(x: Array, *, n: int | None = None, dim: int = -1, norm: Norm = None) -> Array:
        return general(x, **options(n, dim, norm))

    @transform.vjp
    def _(g: Array, y: Array, x: Array, *, n: int | None, dim: int, norm: Norm) -> Array:
        assert general.vjp_rule
        return general.vjp_rule(g, y, x, **options(n, dim, norm))

    return transform


def _along_two_axes(name: str, general: Op) -> Op:
    @op(name=name, dtypes=general.dtypes)
    def transform(x: Array, *, s: Sizes = None, dim: Dims = (-2, -1), norm: Norm = None) -> Array:
        return general(x, s=s, dim=dim, norm=norm)

    transform.vjp_rule = general.vjp_rule
    return transform


fft = _along_one_axis("fft", fftn)
ifft = _along_one_axis("ifft", ifftn)
rfft = _along_one_axis("rfft", rfftn)
irfft = _along_one_axis("irfft", irfftn)
fft2 = _along_two_axes("fft2", fftn)
ifft2 = _along_two_axes("ifft2", ifftn)
rfft2 = _along_two_axes("rfft2", rfftn)
irfft2 = _along_two_axes("irfft2", irfftn)


def _shift(move: Callable[..., Array], undo: Callable[..., Array]) -> Op:
    @op(name=move.__name__, dtypes=ALL_DTYPES, exact=True)
    def shift(x: Array, *, dim: Dims = None) -> Array:
        return move(x, dim)

    shift.vjp(lambda g, y, x, *, dim: undo(g, dim))
    return shift


fftshift, ifftshift = _shift(np.fft.fftshift, np.fft.ifftshift), _shift(np.fft.ifftshift, np.fft.fftshift)
