"""Discrete Fourier transforms."""

from collections.abc import Sequence

from jax.numpy import fft

from harness.backends.jax_ops._conventions import Binding, Bindings, Tensor

Sizes = Sequence[int] | None


def _along_one_axis(transform: Binding) -> Binding:
    return lambda x, *, n=None, dim=-1, norm=None: transform(x, n, dim, norm)


def _along_axes(transform: Binding, default: Sizes, half_spectrum: bool) -> Binding:
    def binding(x: Tensor, *, s: Sizes = None, dim: Sizes = default, norm: str | None = None) -> Tensor:
        if s is not None:
            # A size of -1 stands for the one that the axis would have had.
            dim = range(-len(s), 0) if dim is None else dim
            whole = [x.shape[axis] for axis in dim]
            whole[-1] = 2 * (whole[-1] - 1) if half_spectrum else whole[-1]
            s = [usual if size == -1 else size for size, usual in zip(s, whole, strict=True)]
        return transform(x, s, None if dim is None else tuple(dim), norm)

    return binding


_TRANSFORMS = ("fft", "ifft", "rfft", "irfft")

OPS: Bindings = {
    **{name: _along_one_axis(getattr(fft, name)) for name in _TRANSFORMS},
    **{
        name + suffix: _along_axes(getattr(fft, name + suffix), default, name == "irfft")
        for name in _TRANSFORMS
        for suffix, default in (("2", (-2, -1)), ("n", None))
    },
    "fftshift": lambda x, *, dim=None: fft.fftshift(x, dim),
    "ifftshift": lambda x, *, dim=None: fft.ifftshift(x, dim),
}
