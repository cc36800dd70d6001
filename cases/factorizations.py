import numpy as np

from harness import Case, Invalid, constant, values, with_value
from harness.reference import factorizations as ops

from ._catalogue import cases
from ._matrices import (
    any_matrices,
    conditioned,
    hermitian,
    hermitian_matrices,
    of_plain_rank,
    positive_definite,
)

cholesky_cases = cases(
    ops.cholesky,
    **hermitian_matrices(positive_definite, upper=True),
    indefinite=Invalid(hermitian(3, 3)),
    semidefinite=Invalid(values([[1, 2], [2, 4]])),
    indefinite_in_a_batch=Invalid(with_value(positive_definite(3, 2, 2), -1, np.s_[2, 1, 1])),
)

qr_cases = cases(
    ops.qr,
    **any_matrices(),
    complete_wide=Case(conditioned(3, 4), mode="complete"),
    complete_tall=Case(constant(conditioned(2, 5, 3)), mode="complete"),
    only_r=Case(constant(conditioned(2, 4, 3)), mode="r"),
    # Gram-Schmidt loses the orthogonality of Q here.
    ill_conditioned=Case(constant(conditioned(5, 3, singular_values=[10, 1, 0.05]))),
    zero_column=Case(constant(with_value(conditioned(2, 4, 3), 0, np.s_[0, :, 1]))).assuming(of_plain_rank),
    unknown_mode=Invalid(conditioned(3, 3), mode="economic"),
)
