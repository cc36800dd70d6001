import numpy as np

from harness import Case, Invalid, constant, normal, values
from harness.model.dtypes import COMPLEX, WIDE_FLOATS
from harness.reference import spectra as ops

from ._catalogue import cases
from ._matrices import any_matrices, conditioned, hermitian, hermitian_matrices


def real_only(named: dict[str, Case]) -> dict[str, Case]:
    """A random cotangent depends on the phases of complex vectors, so it gives them no gradient."""
    return {
        name: case if isinstance(case, Invalid) else case.only(*WIDE_FLOATS) for name, case in named.items()
    }


def eigenproblems() -> dict[str, Case]:
    return {
        **hermitian_matrices(hermitian, UPLO="U"),
        "unknown_triangle": Invalid(hermitian(3, 3), UPLO="X"),
    }


def hard_spectra() -> dict[str, Case]:
    return {
        "repeated": Case(constant(hermitian(2, 4, 4, eigenvalues=[-1, 2, 2, 3]))),
        "identity": Case(constant(values(np.eye(3)))),
        "low_rank": Case(constant(hermitian(4, 4, eigenvalues=[0, 0, 1, 2]))),
    }


eigh_cases = cases(
    ops.eigh,
    **real_only(eigenproblems()),
    **hard_spectra(),
    phases=Case(constant(hermitian(2, 4, 4))).only(*COMPLEX),
    phases_from_upper=Case(constant(hermitian(3, 3)), UPLO="U").only(*COMPLEX),
)
eigvalsh_cases = cases(ops.eigvalsh, **eigenproblems(), **hard_spectra())


def hard_singular_values(**options) -> dict[str, Case]:
    return {
        "repeated": Case(constant(conditioned(2, 4, 3, singular_values=[2, 2, 1])), **options),
        "low_rank": Case(constant(conditioned(3, 5, singular_values=[2, 1, 0])), **options),
        "zero": Case(constant(values(np.zeros((3, 2)))), **options),
    }


ADDED_VECTORS = "the vectors that full_matrices adds are arbitrary, and pass on no gradient"

svd_cases = cases(
    ops.svd,
    **real_only(any_matrices(full_matrices=False)),
    **hard_singular_values(full_matrices=False),
    full_square=Case(conditioned(3, 3)).only(*WIDE_FLOATS),
    full_tall=Case(conditioned(2, 5, 3)).only(*WIDE_FLOATS).not_derivative(ADDED_VECTORS),
    full_wide=Case(conditioned(2, 4)).only(*WIDE_FLOATS).not_derivative(ADDED_VECTORS),
    full_of_low_rank=Case(constant(conditioned(5, 3, singular_values=[2, 1, 0]))),
    full_without_columns=Case(constant(normal(3, 0))),
    phases=Case(constant(conditioned(2, 4, 3)), full_matrices=False).only(*COMPLEX),
    full_phases=Case(constant(conditioned(2, 4))).only(*COMPLEX),
)
svdvals_cases = cases(ops.svdvals, **any_matrices(), **hard_singular_values())
