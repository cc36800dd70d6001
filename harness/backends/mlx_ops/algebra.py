"""Products, linear algebra and Fourier transforms."""

from functools import partial
from typing import Any

import mlx.core as mx
from mlx import nn

from harness.backends.array_ops.algebra import FOURIER, fourier, solve
from harness.backends.array_ops.arguments import Binding, Bindings, Tensor, require
from harness.backends.mlx_ops._arguments import lacking


def _of_rank(rank: int, *tensors: Tensor) -> None:
    """MLX's matmul broadcasts, and takes any rank."""
    require({tensor.ndim for tensor in tensors} == {rank}, f"expected {rank}-D tensors")
    require(len({tensor.shape[:-2] for tensor in tensors}) == 1, "the batches differ")


def _product(rank: int, function: Binding) -> Binding:
    def binding(x: Tensor, other: Tensor) -> Tensor:
        _of_rank(rank, x, other)
        return function(x, other)

    return binding


def _scaled_sum(rank: int) -> Binding:
    def binding(x: Tensor, first: Tensor, second: Tensor, *, beta: complex = 1, alpha: complex = 1) -> Tensor:
        _of_rank(rank, first, second)
        lacking(complex in (type(alpha), type(beta)), "complex alpha or beta")
        return mx.addmm(mx.broadcast_to(x, (*first.shape[:-1], second.shape[-1])), first, second, alpha, beta)

    return binding


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    require(weight.ndim <= 2, f"the weight has shape {weight.shape}")
    return x @ weight.T if bias is None else mx.addmm(bias, x, weight.T)


def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    require(input1.shape[:-1] == input2.shape[:-1], "the inputs differ in their leading axes")
    layer = nn.Bilinear(1, 1, 1, bias=False)
    layer.weight = weight.swapaxes(1, 2)
    if bias is not None:
        layer.bias = bias
    return layer(input1, input2)


def cross(x: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    require(x.ndim == other.ndim and x.shape[dim] == other.shape[dim] == 3, "expected 3-vectors, of one rank")
    return mx.linalg.cross(x, other, dim)


def tensordot(a: Tensor, b: Tensor, *, dims: Any = 2) -> Tensor:
    return mx.tensordot(a, b, dims if isinstance(dims, int) else [list(axis) for axis in dims])


def _solved(A: Tensor, B: Tensor) -> Tensor:
    batch = mx.broadcast_shapes(A.shape[:-2], B.shape[:-2])
    return mx.linalg.solve(*(mx.broadcast_to(matrix, batch + matrix.shape[-2:]) for matrix in (A, B)))


def solve_triangular(
    A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    require(B.ndim >= 2, f"the right-hand side has shape {B.shape}")
    lacking(unitriangular, "unit triangular solve")
    if left:
        return mx.linalg.solve_triangular(A, B, upper=upper)
    return mx.linalg.solve_triangular(A.mT, B.mT, upper=not upper).mT


def qr(A: Tensor, *, mode: str = "reduced") -> Any:
    require(mode in ("reduced", "complete", "r"), f"there is no mode {mode!r}")
    lacking(mode != "reduced", f"QR in mode {mode!r}")
    return mx.linalg.qr(A)


def svd(A: Tensor, *, full_matrices: bool = True) -> Any:
    U, S, Vh = mx.linalg.svd(A)
    return (U, S, Vh) if full_matrices else (U[..., : S.shape[-1]], S, Vh[..., : S.shape[-1], :])


def pinv(A: Tensor, *, rtol: float | None = None) -> Tensor:
    lacking(rtol is not None, "tolerance for pinv")
    return mx.linalg.pinv(A)


def _hermitian(function: Binding) -> Binding:
    def binding(A: Tensor, *, UPLO: str = "L") -> Any:
        require(UPLO.upper() in ("L", "U"), f"UPLO is {UPLO!r}")
        return function(A, UPLO.upper())

    return binding


def _transform(name: str) -> Binding:
    def binding(x: Tensor, **options: Any) -> Tensor:
        lacking(x.dtype == mx.float64, "complex128")
        # MLX would drop the imaginary part.
        require(x.dtype != mx.complex64 or not name.startswith("rfft"), "the input must be real")
        return fourier(mx, name)(x, **options)

    return binding


OPS: Bindings = {
    **{name: _transform(name) for name in FOURIER},
    "fftshift": lambda x, *, dim=None: mx.fft.fftshift(x, dim),
    "ifftshift": lambda x, *, dim=None: mx.fft.ifftshift(x, dim),
    "addmm": _scaled_sum(2),
    "baddbmm": _scaled_sum(3),
    "bilinear": bilinear,
    "bmm": _product(3, mx.matmul),
    "cross": cross,
    "dot": _product(1, mx.inner),
    "einsum": mx.einsum,
    "kron": mx.kron,
    "linear": linear,
    "matmul": mx.matmul,
    "outer": _product(1, mx.outer),
    "tensordot": tensordot,
    "cholesky": mx.linalg.cholesky,
    "det": mx.linalg.det,
    "eigh": _hermitian(mx.linalg.eigh),
    "eigvalsh": _hermitian(mx.linalg.eigvalsh),
    "inv": mx.linalg.inv,
    "pinv": pinv,
    "qr": qr,
    "slogdet": mx.linalg.slogdet,
    "solve": partial(solve, _solved),
    "solve_triangular": solve_triangular,
    "svd": svd,
    "svdvals": lambda A: mx.linalg.svd(A, compute_uv=False),
}
