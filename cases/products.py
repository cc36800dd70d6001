import numpy as np

from harness import Case, Invalid, constant, normal, positive, values
from harness.model.dtypes import COMPLEX, FLOATS
from harness.reference import products as ops

from ._aligned import fast
from ._catalogue import cases

INEXACT = FLOATS + COMPLEX

# Square operands let a missing transpose keep its shape. Long sums of positive terms expose an accumulator
# in half precision: the inner axis in the output, the outer ones in the gradients.
matmul_cases = cases(
    ops.matmul,
    matrices=Case(normal(3, 5), normal(5, 4)),
    both_batches_broadcast=Case(normal(2, 1, 3, 3), normal(3, 3, 3)),
    long_inner=Case(positive(2, 2053), positive(2053, 2)),
    long_rows=Case(normal(1031, 2), normal(2, 2)).only(*FLOATS),
    long_columns=Case(normal(2, 2), normal(2, 1031)).only(*FLOATS),
    partial_tiles=Case(normal(35, 19), normal(19, 33)).only(*FLOATS),
    square=Case(normal(4, 4), normal(4, 4)),
    vector_vector=Case(normal(5), normal(5)),
    matrix_vector=Case(normal(3, 5), normal(5)),
    vector_matrix=Case(normal(5), normal(5, 3)),
    batch_vector=Case(normal(2, 3, 4), normal(4)),
    vector_batch=Case(normal(4), normal(2, 4, 3)),
    batch_matrix=Case(normal(2, 3, 4), normal(4, 5)),
    matrix_batch=Case(normal(3, 4), normal(2, 4, 5)),
    right_batch_of_one=Case(normal(3, 2, 4), normal(1, 4, 2)),
    inner_of_one=Case(normal(3, 1), normal(1, 4)),
    outer_of_one=Case(normal(1, 1, 4), normal(1, 4, 1)),
    empty_inner=Case(normal(3, 0), normal(0, 4)),
    empty_batch=Case(normal(0, 3, 4), normal(4, 2)),
    large_by_tiny=Case(normal(3, 4, std=1e12), normal(4, 2, std=1e-12)).only(
        "float64", "float32", "bfloat16"
    ),
    aligned=fast(normal(64, 128), normal(128, 64)),
    head_64=fast(normal(1, 2, 16, 64), normal(1, 2, 64, 32)),
    inner_sizes_differ=Invalid(normal(3, 4), normal(5, 2)),
    batches_differ=Invalid(normal(2, 3, 4), normal(3, 4, 2)),
    zero_dim=Invalid(normal(), normal(3)),
)

mm_cases = cases(
    ops.mm,
    matrices=Case(normal(3, 5), normal(5, 4)),
    square=Case(normal(4, 4), normal(4, 4)),
    long_inner=Case(positive(2, 2053), positive(2053, 2)).only(*FLOATS),
    partial_tiles=Case(normal(35, 19), normal(19, 33)).only(*FLOATS),
    aligned=fast(normal(128, 64), normal(64, 128)),
    empty_inner=Case(normal(3, 0), normal(0, 4)).only(*FLOATS),
    inner_sizes_differ=Invalid(normal(3, 4), normal(5, 2)),
    batched=Invalid(normal(2, 3, 4), normal(4, 2)),
)


def ends(*offsets):
    return values(offsets, "int32")


# Kernels want every row of every group to start at a multiple of 16 bytes.
grouped_mm_cases = cases(
    ops.grouped_mm,
    experts=Case(normal(11, 8), normal(3, 8, 16), offs=ends(2, 7, 11)),
    idle_experts=Case(normal(5, 8), normal(4, 8, 8), offs=ends(0, 3, 3, 5)),
    batched=Case(normal(2, 8, 8), normal(2, 8, 8)),
    inner_groups=Case(normal(8, 24), normal(24, 16), offs=ends(8, 8, 24)),
    column_groups=Case(normal(2, 8, 8), normal(8, 24), offs=ends(16, 24)),
    model_like=fast(normal(48, 64), normal(2, 64, 32), offs=ends(32, 48)),
    group_count_mismatch=Invalid(normal(8, 8), normal(3, 8, 8), offs=ends(4, 8)),
    no_offsets=Invalid(normal(8, 8), normal(2, 8, 8)),
)

bmm_cases = cases(
    ops.bmm,
    batch=Case(normal(2, 3, 5), normal(2, 5, 4)),
    square=Case(normal(3, 3, 3), normal(3, 3, 3)),
    long_inner=Case(positive(2, 1, 1031), positive(2, 1031, 2)),
    partial_tiles=Case(normal(2, 19, 9), normal(2, 9, 17)).only(*FLOATS),
    sizes_of_one=Case(normal(1, 3, 1), normal(1, 1, 2)),
    empty_inner=Case(normal(2, 3, 0), normal(2, 0, 4)),
    empty_batch=Case(normal(0, 3, 4), normal(0, 4, 2)),
    head_64=fast(normal(2, 32, 64), normal(2, 64, 32)),
    head_128=fast(normal(2, 16, 16), normal(2, 16, 128)),
    no_broadcasting=Invalid(normal(2, 3, 4), normal(1, 4, 2)),
    unbatched=Invalid(normal(3, 4), normal(4, 2)),
)


def scaled_sums(*batch: int) -> dict[str, Case]:
    def factors(rows: int, inner: int, columns: int, draw=normal):
        return draw(*batch, rows, inner), draw(*batch, inner, columns)

    return {
        "full_addend": Case(normal(*batch, 3, 4), *factors(3, 5, 4)),
        "scaled_row": Case(normal(3), *factors(3, 3, 3), beta=-2, alpha=3),
        "long_inner": Case(normal(2, 2), *factors(2, 1031, 2, positive)),
        "column": Case(normal(3, 1), *factors(3, 2, 4), beta=0.5).only(*INEXACT),
        "zero_dim_addend": Case(normal(), *factors(3, 2, 4), alpha=-0.25).only(*INEXACT),
        "complex_scales": Case(normal(3, 4), *factors(3, 2, 4), beta=1 - 2j, alpha=0.5j).only(*COMPLEX),
        "beta_zero_ignores_nan": Case(values(np.full((3, 4), np.nan)), *factors(3, 2, 4), beta=0).only(
            *FLOATS
        ),
        "alpha_zero": Case(normal(3, 4), *factors(3, 2, 4), beta=2, alpha=0),
        "empty_inner": Case(normal(3, 4), *factors(3, 0, 4), beta=2),
        "empty_rows": Case(normal(4), *factors(0, 2, 4)),
        "aligned": fast(normal(64), *factors(32, 64, 64)),
        "addend_of_other_shape": Invalid(normal(2, 4), *factors(3, 2, 4)),
        "addend_wider_than_product": Invalid(normal(3, 4), *factors(3, 2, 1)),
    }


addmm_cases = cases(ops.addmm, **scaled_sums())
baddbmm_cases = cases(ops.baddbmm, **scaled_sums(2))

dot_cases = cases(
    ops.dot,
    short=Case(normal(7), normal(7)),
    partial_block=Case(normal(1031), normal(1031)),
    long_positive=Case(positive(4099), positive(4099)).only(*FLOATS),
    one_element=Case(normal(1), normal(1)),
    empty=Case(normal(0), normal(0)),
    aligned=fast(normal(1024), normal(1024)),
    lengths_differ=Invalid(normal(3), normal(1)),
    matrices=Invalid(normal(3, 3), normal(3, 3)),
)

outer_cases = cases(
    ops.outer,
    unequal=Case(normal(3), normal(5)),
    square=Case(normal(4), normal(4)),
    long_right=Case(normal(2), normal(1031)),
    long_left=Case(normal(1031), normal(2)).only(*FLOATS),
    one_element=Case(normal(1), normal(4)),
    empty=Case(normal(0), normal(3)),
    aligned=fast(normal(32), normal(64)),
    matrix=Invalid(normal(2, 3), normal(3)),
)

kron_cases = cases(
    ops.kron,
    matrices=Case(normal(2, 3), normal(4, 2)),
    same_shape=Case(normal(3, 3), normal(3, 3)),
    left_of_lower_rank=Case(normal(3), normal(2, 2, 3)),
    right_of_lower_rank=Case(normal(2, 3, 2), normal(2, 3)),
    long_vector=Case(normal(2), normal(1031)).only(*FLOATS),
    aligned=fast(normal(4, 16), normal(4, 16)),
    zero_dim=Case(normal(), normal(2, 3)),
    empty=Case(normal(0, 2), normal(2, 3)),
)

cross_cases = cases(
    ops.cross,
    last_axis=Case(normal(4, 3), normal(4, 3)),
    first_of_several_threes=Case(normal(3, 3, 3), normal(3, 3, 3), dim=0),
    both_broadcast=Case(normal(2, 3, 1), normal(1, 3, 4), dim=-2),
    default_among_threes=Case(normal(3, 3), normal(3, 3)),
    vectors=Case(normal(3), normal(3)),
    many=Case(normal(259, 3), normal(259, 3)).only(*FLOATS),
    empty=Case(normal(0, 3), normal(0, 3)),
    not_three=Invalid(normal(3, 4), normal(3, 4)),
    ranks_differ=Invalid(normal(2, 3), normal(3)),
)

linear_cases = cases(
    ops.linear,
    tokens=Case(normal(2, 3, 5), normal(4, 5), normal(4)),
    square_without_bias=Case(normal(4, 4), normal(4, 4)),
    many_tokens=Case(normal(1031, 2), normal(3, 2), normal(3)),
    long_inner=Case(positive(2, 2053), positive(2, 2053), normal(2)).only(*FLOATS),
    partial_tiles=Case(normal(35, 19), normal(33, 19), normal(33)).only(*FLOATS),
    one_vector=Case(normal(5), normal(3, 5), normal(3)),
    vector_weight=Case(normal(3, 5), normal(5)),
    one_feature=Case(normal(3, 1), normal(1, 1), normal(1)),
    frozen_weight=Case(normal(3, 5), constant(normal(4, 5)), normal(4)).only(*FLOATS),
    empty_batch=Case(normal(0, 5), normal(4, 5), normal(4)),
    no_features=Case(normal(3, 0), normal(4, 0), normal(4)),
    aligned=fast(normal(64, 64), normal(64, 64), normal(64)),
    model_like=fast(normal(2, 8, 128), normal(64, 128, std=0.09)),
    decoding=fast(normal(1, 1, 256), normal(32, 256, std=0.06)),
    features_differ=Invalid(normal(3, 5), normal(5, 4)),
    bias_of_other_size=Invalid(normal(3, 5), normal(4, 5), normal(5)),
)

bilinear_cases = cases(
    ops.bilinear,
    batch=Case(normal(3, 4), normal(3, 5), normal(2, 4, 5), normal(2)),
    cube_without_bias=Case(normal(3, 3), normal(3, 3), normal(3, 3, 3)),
    two_batch_axes=Case(normal(2, 3, 2), normal(2, 3, 3), normal(4, 2, 3), normal(4)),
    many_rows=Case(normal(259, 2), normal(259, 3), normal(2, 2, 3), normal(2)),
    unbatched=Case(normal(4), normal(3), normal(2, 4, 3), normal(2)),
    sizes_of_one=Case(normal(3, 1), normal(3, 2), normal(1, 1, 2), normal(1)),
    empty_batch=Case(normal(0, 4), normal(0, 3), normal(2, 4, 3), normal(2)),
    aligned=fast(normal(16, 16), normal(16, 16), normal(16, 16, 16), normal(16)),
    batches_differ=Invalid(normal(3, 4), normal(2, 5), normal(2, 4, 5)),
    weight_transposed=Invalid(normal(3, 4), normal(3, 5), normal(2, 5, 4)),
)
