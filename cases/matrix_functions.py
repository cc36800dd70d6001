import numpy as np

from harness import Case, Invalid, normal, values, with_value
from harness.reference import matrix_functions as ops

from ._catalogue import cases
from ._matrices import conditioned, of_plain_rank, scaled, square_matrices

det_cases = cases(
    ops.det,
    **square_matrices(),
    # The determinant is a polynomial: it has a gradient at a singular matrix like anywhere else.
    singular=Case(values([[1, 2], [2, 4]])),
    zero_row_in_a_batch=Case(with_value(conditioned(2, 3, 3), 0, np.s_[1, 0])),
    nearly_singular=Case(conditioned(3, 3, singular_values=[2, 1, 1e-3])),
    two_zero_rows=Case(with_value(conditioned(2, 3, 3), 0, np.s_[0, 1:])),
    identity=Case(values(np.eye(3))),
    tiny=Case(scaled(conditioned(3, 3), 1e-9)),
)

slogdet_cases = cases(
    ops.slogdet,
    **{name: case.assuming(of_plain_rank) for name, case in square_matrices().items()},
    both_signs=Case(values([[[2, 1], [1, 3]], [[1, 3], [2, 1]], [[-2, 1], [1, 3]]])),
    # The determinant itself is out of the range of float32.
    large=Case(scaled(conditioned(5, 5), 1e9)),
    tiny=Case(scaled(conditioned(6, 6), 1e-9)),
    zero_row_in_a_batch=Case(with_value(conditioned(2, 3, 3), 0, np.s_[1, 0])).assuming(of_plain_rank),
)

matrix_power_cases = cases(
    ops.matrix_power,
    **square_matrices(n=3),
    negative=Case(conditioned(2, 3, 3), n=-2),
    inverse=Case(conditioned(3, 3), n=-1),
    zeroth=Case(normal(2, 3, 3), n=0),
    first=Case(normal(3, 3), n=1),
    by_squaring=Case(conditioned(3, 3, singular_values=[1.2, 1, 0.9]), n=13),
    nilpotent=Case(normal(3, 3).map(lambda a: np.triu(a, 1)), n=4),
    negative_of_singular=Invalid(with_value(normal(3, 3), 0, 1), n=-2),
)

matrix_exp_cases = cases(
    ops.matrix_exp,
    **square_matrices(),
    # Implementations choose a polynomial and a number of squarings by each matrix's norm.
    small_norms=Case(
        conditioned(4, 2, 2).map(lambda a: a * np.array([1e-4, 3e-3, 0.03, 0.2])[:, None, None])
    ),
    fast_rotation=Case(normal(3, 3, std=4).map(lambda a: a - a.T.conj())),
    zero=Case(values(np.zeros((3, 3)))),
    not_diagonalizable=Case(values([[2, 1, 0], [0, 2, 1], [0, 0, 2]])),
)
