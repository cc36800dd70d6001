"""Products, factorizations and Fourier transforms."""

from typing import Any

import paddle
from paddle.nn import functional

from harness.backends.paddle_ops._adapting import (
    Binding,
    Tensor,
    broadcast,
    is_number,
    refuse_if,
    renamed,
    same_names,
    unsupported_if,
)


def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # Paddle takes one batch axis, and the bias as a row.
    rows = [tensor.unsqueeze(0).flatten(0, -2) for tensor in (input1, input2)]
    result = functional.bilinear(*rows, weight, None if bias is None else bias.unsqueeze(0))
    return result.reshape([*input1.shape[:-1], weight.shape[0]])


def cross(x: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    refuse_if(x.ndim != other.ndim, "operands of different ranks")
    return paddle.cross(*broadcast(x, other), axis=dim)


def _with_addend(function: Binding) -> Binding:
    def binding(x: Tensor, first: Tensor, second: Tensor, **scales: Any) -> Tensor:
        unsupported_if(any(isinstance(scale, complex) for scale in scales.values()), "complex scales")
        # Paddle does not line a lower rank up with the last axes.
        if x.ndim < first.ndim:
            x = x.reshape([1] * (first.ndim - x.ndim) + list(x.shape))
        return function(x, first, second, **scales)

    return binding


def _of_vectors(function: Binding) -> Binding:
    def binding(x: Tensor, other: Tensor) -> Tensor:
        refuse_if(max(x.ndim, other.ndim) > 1, "matrices")
        return function(x, other)

    return binding


def einsum(equation: str, *operands: Tensor) -> Tensor:
    inputs, arrow, output = equation.partition("->")
    unsupported_if(bool(arrow) and "..." in inputs and "..." not in output, "a sum over an ellipsis")
    unsupported_if(equation != equation.lower(), "capital letters")
    return paddle.einsum(equation, *operands)


def tensordot(a: Tensor, b: Tensor, *, dims: Any = 2) -> Tensor:
    refuse_if(not is_number(dims) and len(dims[0]) != len(dims[1]), "lists of axes that differ in length")
    return paddle.tensordot(a, b, dims)


def solve_triangular(A: Tensor, B: Tensor, *, upper: bool, left: bool = True, **options: bool) -> Tensor:
    if left:
        return paddle.linalg.triangular_solve(A, B, upper, **options)
    return paddle.linalg.triangular_solve(A, B.mT, upper, transpose=True, **options).mT


def qr(A: Tensor, *, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    factors = paddle.linalg.qr(A, mode)
    return (paddle.zeros([0], A.dtype), factors) if mode == "r" else factors


def pinv(A: Tensor, *, rtol: float | None = None) -> Tensor:
    return paddle.linalg.pinv(A, max(A.shape[-2:]) * paddle.finfo(A.dtype).eps if rtol is None else rtol)


def _transform(name: str, dim_name: str) -> Binding:
    function = renamed(getattr(paddle.fft, name), dim=dim_name)

    def binding(x: Tensor, *, norm: str | None = None, **options: Any) -> Tensor:
        unsupported_if(-1 in (options.get("s") or ()), "-1 as a size")
        return function(x, norm=norm or "backward", **options)

    return binding


_TRANSFORMS = ("fft", "ifft", "rfft", "irfft")


OPS = {
    **same_names(paddle, "bmm kron matmul"),
    **same_names(paddle.linalg, "cholesky det eigh eigvalsh inv matrix_exp matrix_power solve svdvals"),
    **{name: _transform(name, "axis") for name in _TRANSFORMS},
    **{name + suffix: _transform(name + suffix, "axes") for name in _TRANSFORMS for suffix in "2n"},
    "addmm": _with_addend(paddle.addmm),
    "baddbmm": _with_addend(paddle.baddbmm),
    "dot": _of_vectors(paddle.dot),
    "einsum": einsum,
    "fftshift": renamed(paddle.fft.fftshift, dim="axes"),
    "ifftshift": renamed(paddle.fft.ifftshift, dim="axes"),
    "outer": _of_vectors(paddle.outer),
    "pinv": pinv,
    "qr": qr,
    "slogdet": paddle.compat.slogdet,
    "solve_triangular": solve_triangular,
    "svd": lambda A, *, full_matrices=True: paddle.linalg.svd(A, full_matrices),
    "bilinear": bilinear,
    "cross": cross,
    "linear": paddle.compat.nn.functional.linear,
    "tensordot": tensordot,
}
