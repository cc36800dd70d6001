"""Linear systems, matrix functions, factorizations and Fourier transforms."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jax import lax
from jax.numpy import linalg

from harness.backends.array_ops.algebra import FOURIER, fourier, solve
from harness.backends.array_ops.arguments import Bindings, Tensor, require


def _mirrored(A: Tensor, upper: bool) -> Tensor:
    """PyTorch reads one triangle, yet gives the gradient among Hermitian matrices. JAX averages the two."""

    @jax.custom_jvp
    def mirror(a: Tensor) -> Tensor:
        kept = jnp.tri(a.shape[-1], dtype=bool)
        return jnp.where(kept.T if upper else kept, a, a.mT.conj())

    mirror.defjvps(lambda tangent, *_: tangent)
    return mirror(A)


def _hermitian(A: Tensor, UPLO: str = "L") -> Tensor:
    require(UPLO.upper() in ("L", "U"), f"UPLO is {UPLO!r}")
    return _mirrored(A, UPLO.upper() == "U")


def solve_triangular(
    A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    require(B.ndim >= 2, f"the right-hand side has shape {B.shape}")
    batch = jnp.broadcast_shapes(A.shape[:-2], B.shape[:-2])
    operands = (jnp.broadcast_to(matrix, batch + matrix.shape[-2:]) for matrix in (A, B))
    return lax.linalg.triangular_solve(
        *operands, left_side=left, lower=not upper, unit_diagonal=unitriangular
    )


def qr(A: Tensor, *, mode: str = "reduced") -> Any:
    return (jnp.zeros(0, A.dtype), linalg.qr(A, "r")) if mode == "r" else linalg.qr(A, mode)


OPS: Bindings = {
    **{name: fourier(jnp, name) for name in FOURIER},
    "fftshift": lambda x, *, dim=None: jnp.fft.fftshift(x, dim),
    "ifftshift": lambda x, *, dim=None: jnp.fft.ifftshift(x, dim),
    "cholesky": lambda A, *, upper=False: linalg.cholesky(_mirrored(A, upper), upper=upper),
    "det": linalg.det,
    "eigh": lambda A, **options: linalg.eigh(_hermitian(A, **options)),
    "eigvalsh": lambda A, **options: linalg.eigvalsh(_hermitian(A, **options)),
    "inv": linalg.inv,
    "matrix_exp": jax.scipy.linalg.expm,
    "matrix_power": linalg.matrix_power,
    "pinv": linalg.pinv,
    "qr": qr,
    "slogdet": linalg.slogdet,
    "solve": partial(solve, linalg.solve),
    "solve_triangular": solve_triangular,
    "svd": linalg.svd,
    "svdvals": linalg.svdvals,
}
