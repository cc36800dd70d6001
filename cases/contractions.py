from harness import Case, Invalid, normal, positive
from harness.model.dtypes import COMPLEX, FLOATS
from harness.reference import contractions as ops

from ._aligned import fast
from ._catalogue import cases

# Whether summing an axis that only one operand has widens int32 is left to the implementation.
NOT_INT32 = (*FLOATS, *COMPLEX, "int64")

einsum_cases = cases(
    ops.einsum,
    attention_scores=Case("bqhd,bkhd->bhqk", normal(2, 3, 2, 4), normal(2, 3, 2, 4)),
    three_operands=Case("bi,oij,bj->bo", normal(3, 4), normal(2, 4, 3), normal(3, 3)),
    ellipsis_broadcast=Case("...ij,...jk->...ki", normal(2, 1, 3, 4), normal(3, 4, 3)),
    long_inner=Case("ij,j->i", positive(2, 2053), positive(2053)).only(*FLOATS),
    implicit_output=Case("kj, ji", normal(3, 4), normal(4, 3)),
    implicit_capitals_first=Case("a,B", normal(3), normal(3)),
    ellipsis_in_the_middle=Case("i...j,j->...i", normal(3, 2, 2, 4), normal(4)),
    ellipsis_summed=Case("...i,...i->i", normal(2, 3, 4), normal(3, 4)).only(*NOT_INT32),
    letter_broadcast=Case("ij,ij->ij", normal(3, 1), normal(1, 4)),
    summed_letter_broadcast=Case("ij,jk->ik", normal(3, 1), normal(4, 2)).only(*NOT_INT32),
    permutation=Case("ijk->kij", normal(3, 3, 3)),
    diagonal=Case("iji->ij", normal(3, 2, 3)),
    trace=Case("ii", normal(4, 4)).only(*NOT_INT32),
    diagonal_times_matrix=Case("ii,ij->j", normal(3, 3), normal(3, 4)),
    axis_of_one_operand=Case("ij,k->ik", normal(3, 4), normal(2)).only(*NOT_INT32),
    zero_dim_operand=Case(",ij->ji", normal(), normal(2, 3)),
    empty_inner=Case("ij,jk->ik", normal(3, 0), normal(0, 2)),
    head_64=fast("bqhd,bkhd->bhqk", normal(1, 16, 2, 64), normal(1, 32, 2, 64)),
    head_128=fast("bhqk,bkhd->bqhd", normal(1, 2, 16, 16), normal(1, 16, 2, 128)),
    sizes_differ=Invalid("ij,jk->ik", normal(3, 4), normal(5, 2)),
    too_few_operands=Invalid("ij,jk->ik", normal(3, 4)),
    unknown_output_letter=Invalid("ij->ik", normal(3, 4)),
    rank_differs=Invalid("ijk->i", normal(3, 4)),
)

tensordot_cases = cases(
    ops.tensordot,
    two_axes=Case(normal(2, 3, 4), normal(3, 4, 5)),
    crossed_axes=Case(normal(3, 3, 3), normal(3, 3, 3), dims=([2, 0], [0, 1])),
    one_axis=Case(normal(2, 3, 3), normal(3, 3, 2), dims=1),
    negative_axes=Case(normal(4, 2, 3), normal(5, 4), dims=([-3], [-1])),
    outer_product=Case(normal(2, 3), normal(4), dims=0),
    every_axis=Case(normal(3, 4), normal(4, 3), dims=([0, 1], [1, 0])),
    long_inner=Case(positive(2, 2053), positive(2053), dims=1).only(*FLOATS),
    empty_inner=Case(normal(3, 0), normal(0, 2), dims=1),
    aligned=fast(normal(32, 64), normal(64, 32), dims=1),
    model_like=fast(normal(16, 2, 64), normal(2, 64, 32)),
    sizes_differ=Invalid(normal(3, 4), normal(5, 2), dims=1),
    too_many_axes=Invalid(normal(3, 3), normal(3, 3), dims=3),
    lists_of_two_lengths=Invalid(normal(3, 3), normal(3, 3), dims=([0, 1], [0])),
)
