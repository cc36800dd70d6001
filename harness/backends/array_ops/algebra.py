"""Scaling, linear systems, distances and Fourier transforms."""

from collections.abc import Sequence
from typing import Any

from harness.backends.array_ops.arguments import Binding, Namespace, Sizes, Tensor, require

FOURIER = [kind + axes for kind in ("fft", "ifft", "rfft", "irfft") for axes in ("", "2", "n")]


def scaled(x: Any, factor: complex) -> Any:
    return x if factor == 1 else factor * x


def trace(xp: Namespace, x: Tensor) -> Tensor:
    require(x.ndim == 2, f"trace takes a matrix, not shape {x.shape}")
    return xp.trace(x)


def solve(own: Binding, A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    if not left:
        return own(A.mT, B.mT).mT
    return own(A, B[..., None])[..., 0] if B.ndim == 1 or B.shape == A.shape[:-1] else own(A, B)


def normalize(
    xp: Namespace, vector_norm: Binding, x: Tensor, *, p: float = 2.0, dim: Sizes = 1, eps: float = 1e-12
) -> Tensor:
    return x / xp.maximum(vector_norm(x, ord=p, dim=dim, keepdim=True), eps)


def pairwise_distance(
    vector_norm: Binding, x1: Tensor, x2: Tensor, *, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    return vector_norm(x1 - x2 + eps, ord=p, dim=-1, keepdim=keepdim)


def fourier(xp: Namespace, name: str) -> Binding:
    """The binding of one of FOURIER."""
    transform, default_axes = getattr(xp.fft, name), (-2, -1) if name.endswith("2") else None

    def along_one_axis(x: Tensor, *, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
        return transform(x, n, dim, norm or "backward")

    def along_axes(
        x: Tensor, *, s: Sequence[int] | None = None, dim: Any = default_axes, norm: str | None = None
    ) -> Tensor:
        if s is not None:
            # A size of -1 stands for the one that the axis would have had.
            dim = range(-len(s), 0) if dim is None else dim
            whole = [x.shape[axis] for axis in dim]
            whole[-1] = 2 * (whole[-1] - 1) if name.startswith("irfft") else whole[-1]
            s = tuple(usual if size == -1 else size for size, usual in zip(s, whole, strict=True))
        return transform(x, s, None if dim is None else tuple(dim), norm or "backward")

    return along_one_axis if name.endswith("fft") else along_axes
