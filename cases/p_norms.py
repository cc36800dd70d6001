import numpy as np

from harness import Case, Invalid, nonzero, normal, positive, values, with_value
from harness.model.dtypes import COMPLEX, FLOATS, WIDE_FLOATS
from harness.reference import p_norms as ops

from ._aligned import fast
from ._catalogue import cases
from ._matrices import conditioned
from ._reducing import along_several_axes

FULL_PRECISION = WIDE_FLOATS + COMPLEX
# Each row and each column has a clear largest and smallest element, and so have their sums.
GRADED = np.array([[1, -8, 3, 14], [-20, 2, -11, 30], [6, -4, 1.5, -9]]) / 4


def graded():
    """`GRADED`, with random signs or phases."""
    return nonzero(*GRADED.shape).map(lambda x: np.sign(x) * GRADED)


vector_norm_cases = cases(
    ops.vector_norm,
    middle_axis=Case(normal(2, 5, 3), dim=1),
    cubic=Case(normal(3, 4, 2), ord=3, dim=(0, 2), keepdim=True),
    zero_row=Case(with_value(normal(3, 4), 0, 1), dim=-1),
    partial_block=Case(normal(2, 1031), dim=-1),
    long_positive=Case(positive(4099), ord=1).only(*FLOATS),
    long_squares=Case(positive(4099)).only(*FLOATS),
    all_axes=Case(normal(3, 4)),
    manhattan_with_zero=Case(with_value(nonzero(3, 4), 0, np.s_[1, 2]), ord=1, dim=0),
    fractional_with_zero=Case(with_value(nonzero(3, 4), 0, np.s_[1, 2]), ord=1.5, dim=1),
    below_one=Case(nonzero(3, 4), ord=0.5, dim=1),
    negative_order=Case(nonzero(3, 4), ord=-2, dim=0),
    largest=Case(graded(), ord=np.inf, dim=1),
    smallest=Case(graded(), ord=-np.inf, dim=0, keepdim=True),
    largest_tied_across_signs=Case(values([2, -1, -2, 0.5]), ord=np.inf),
    count=Case(nonzero(3, 4), ord=0, dim=1),
    # The squares overflow float16, or underflow it; the norm does neither.
    large=Case(normal(3, 5, std=1000), dim=1),
    tiny=Case(nonzero(3, 5).map(lambda x: x * 1e-4), dim=1),
    **along_several_axes(nonzero),
    empty_axis=Case(normal(3, 0), dim=1),
    aligned=fast(normal(16, 128), dim=-1),
    largest_of_nothing=Invalid(normal(3, 0), ord=np.inf, dim=1),
)

matrix_norm_cases = cases(
    ops.matrix_norm,
    frobenius=Case(normal(2, 3, 4)),
    nuclear=Case(conditioned(2, 4, 3), ord="nuc").only(*FULL_PRECISION),
    column_sums_transposed=Case(graded().map(lambda x: np.stack([x, x[::-1]], 1)), ord=1, dim=(2, 0)),
    spectral=Case(conditioned(2, 3, 4), ord=2, keepdim=True).only(*FULL_PRECISION),
    smallest_singular_value=Case(conditioned(4, 3), ord=-2).only(*FULL_PRECISION),
    nuclear_of_leading_axes=Case(
        conditioned(2, 3, 4).map(np.transpose), ord="nuc", dim=(1, 0), keepdim=True
    ).only(*FULL_PRECISION),
    largest_column=Case(graded(), ord=1),
    smallest_column=Case(graded(), ord=-1),
    largest_row=Case(graded(), ord=np.inf, keepdim=True),
    smallest_row=Case(graded(), ord=-np.inf),
    frobenius_of_outer_axes=Case(normal(3, 3, 3), dim=(0, -1), keepdim=True),
    zero_matrix=Case(with_value(normal(2, 2, 2), 0, 1)),
    long_rows=Case(positive(2, 1031)).only(*FLOATS),
    empty_batch=Case(normal(0, 3, 3)),
    vector=Invalid(normal(4)),
    unknown_order=Invalid(normal(3, 3), ord=3),
    repeated_axis=Invalid(normal(3, 3), dim=(1, -1)),
)

cdist_cases = cases(
    ops.cdist,
    euclidean=Case(normal(4, 3), normal(5, 3)),
    both_batches_broadcast=Case(normal(2, 1, 3, 4), normal(3, 3, 4), p=3.0),
    coinciding_points=Case(values([[1, 2], [0, -1], [3, 1]]), values([[0, -1], [2, 4]])),
    # Past 25 rows, implementations turn to a matrix product.
    many_rows=Case(normal(27, 8), normal(3, 8)),
    long_rows=Case(normal(2, 1031), normal(2, 1031)),
    manhattan=Case(normal(3, 4), normal(2, 4), p=1.0),
    fractional=Case(normal(3, 4), normal(2, 4), p=1.5),
    below_one=Case(positive(3, 4), positive(2, 4).map(np.negative), p=0.5),
    chebyshev=Case(normal(3, 4), normal(2, 4), p=np.inf),
    hamming=Case(normal(3, 4), normal(2, 4), p=0.0),
    one_feature=Case(normal(3, 1), normal(1, 1)),
    no_rows=Case(normal(0, 3), normal(2, 3)),
    features_differ=Invalid(normal(3, 4), normal(3, 1)),
    negative_p=Invalid(normal(3, 4), normal(2, 4), p=-1.0),
    vectors=Invalid(normal(4), normal(4)),
)

pdist_cases = cases(
    ops.pdist,
    euclidean=Case(normal(5, 3)),
    cubic=Case(normal(4, 4), p=3.0),
    coinciding_points=Case(values([[1, 2], [0, -1], [1, 2]])),
    many_rows=Case(normal(47, 2)),
    long_rows=Case(normal(3, 1031)),
    manhattan=Case(normal(3, 4), p=1.0),
    fractional=Case(normal(3, 4), p=1.5),
    chebyshev=Case(normal(3, 4), p=np.inf),
    one_row=Case(normal(1, 3)),
    negative_p=Invalid(normal(3, 4), p=-1.0),
    batched=Invalid(normal(2, 3, 4)),
)
