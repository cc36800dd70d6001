import numpy as np

from harness import Case, Invalid, constant, normal, values, with_value
from harness.reference import linear_systems as ops

from ._catalogue import cases
from ._matrices import (
    NEEDS_PIVOTING,
    any_matrices,
    conditioned,
    dominant_diagonal,
    nan_outside,
    scaled,
    solvable,
    square_matrices,
)

solve_cases = cases(
    ops.solve,
    matrices=Case(conditioned(4, 4), normal(4, 2)),
    from_the_right=Case(conditioned(2, 3, 3), normal(2, 3, 3), left=False),
    both_batches_broadcast=Case(conditioned(2, 1, 3, 3), normal(3, 3, 2)),
    square=Case(conditioned(3, 3), normal(3, 3)),
    vector=Case(conditioned(4, 4), normal(4)),
    vector_for_a_batch=Case(conditioned(2, 3, 3), normal(3)),
    # B could be read as one matrix, but is three vectors.
    batch_of_vectors=Case(conditioned(3, 3, 3), normal(3, 3)),
    one_matrix_for_a_batch=Case(conditioned(3, 3), normal(2, 3, 2)),
    rows_broadcast_from_the_right=Case(conditioned(2, 4, 4), normal(3, 4), left=False),
    needs_pivoting=Case(values(NEEDS_PIVOTING), normal(3, 2)),
    ill_conditioned=Case(conditioned(3, 3, singular_values=[10, 1, 0.1]), normal(3, 2)),
    large=Case(scaled(conditioned(3, 3), 1e12), normal(3, 2, std=1e12)),
    partial_block=Case(conditioned(35, 35), normal(35, 2)),
    many_columns=Case(conditioned(2, 2), normal(2, 259)),
    frozen_matrix=Case(constant(conditioned(3, 3)), normal(3, 2)),
    one_unknown=Case(conditioned(2, 1, 1), normal(2, 1, 3)).assuming(solvable),
    no_unknowns=Case(normal(0, 0), normal(0, 2)),
    empty_batch=Case(normal(0, 3, 3), normal(0, 3, 2)),
    singular=Invalid(with_value(normal(3, 3), 0, 1), normal(3, 2)),
    not_square=Invalid(normal(3, 4), normal(3, 2)),
    sizes_differ=Invalid(conditioned(3, 3), normal(4, 2)),
)

solve_triangular_cases = cases(
    ops.solve_triangular,
    lower=Case(dominant_diagonal(4, 4), normal(4, 2), upper=False),
    upper_unit_from_the_right=Case(
        dominant_diagonal(3, 3), normal(3, 3), upper=True, left=False, unitriangular=True
    ),
    both_batches_broadcast=Case(dominant_diagonal(2, 1, 3, 3), normal(3, 3, 2), upper=True).assuming(
        solvable
    ),
    upper=Case(dominant_diagonal(3, 3), normal(3, 3), upper=True),
    lower_from_the_right=Case(dominant_diagonal(2, 4, 4), normal(3, 4), upper=False, left=False),
    upper_from_the_right=Case(dominant_diagonal(3, 3), normal(2, 3, 3), upper=True, left=False).assuming(
        solvable
    ),
    lower_unit=Case(dominant_diagonal(2, 3, 3), normal(2, 3, 1), upper=False, unitriangular=True),
    upper_unit=Case(dominant_diagonal(3, 3), normal(3, 2), upper=True, unitriangular=True),
    unit_over_zeros=Case(
        with_value(normal(3, 3), 0, np.diag_indices(3)), normal(3, 2), upper=False, unitriangular=True
    ),
    nan_in_other_triangle=Case(
        constant(nan_outside(dominant_diagonal(3, 3), upper=True)), normal(3, 2), upper=True
    ),
    partial_block=Case(dominant_diagonal(35, 35), normal(35, 2), upper=False),
    one_unknown=Case(dominant_diagonal(1, 1), normal(1, 3), upper=True),
    no_columns=Case(dominant_diagonal(3, 3), normal(3, 0), upper=True),
    empty_batch=Case(normal(0, 3, 3), normal(0, 3, 2), upper=False),
    vector=Invalid(dominant_diagonal(3, 3), normal(3), upper=True),
    not_square=Invalid(normal(3, 4), normal(3, 2), upper=True),
    sizes_differ=Invalid(dominant_diagonal(3, 3), normal(3, 2), upper=True, left=False),
)

inv_cases = cases(
    ops.inv,
    **square_matrices(),
    ill_conditioned=Case(conditioned(3, 3, singular_values=[10, 1, 0.1])),
    # The determinant underflows float32.
    tiny=Case(scaled(conditioned(5, 5), 1e-9)),
    singular=Invalid(with_value(normal(3, 3), 0, 1)),
    singular_in_a_batch=Invalid(with_value(conditioned(3, 2, 2), 0, 2)),
)


def is_short(A: np.ndarray, **_: object) -> bool:
    """PyTorch's backward of pinv holds a square of the longer side: see docs/findings.md."""
    return max(A.shape[-2:]) <= 8200


pinv_cases = cases(
    ops.pinv,
    **{name: case.assuming(is_short) for name, case in any_matrices().items()}
    | {"tiny": any_matrices()["tiny"].assuming(lambda A: is_short(A) and solvable(A))},
    low_rank=Case(conditioned(4, 3, singular_values=[3, 1, 0]), rtol=1e-3).assuming(is_short),
    cut_off=Case(constant(conditioned(3, 4, singular_values=[30, 10, 1])), rtol=0.1),
)
