from harness import Case, Invalid, normal, permutations, tied
from harness.model.dtypes import FLOATS
from harness.reference.arrangements import batch_permute, combinations, randperm

from ._catalogue import cases, moving_cases
from ._moving import MANY, at, beyond_float, big_integers, not_finite

combinations_cases = cases(
    combinations,
    pairs=Case(normal(5)),
    triples_with_replacement=Case(normal(4), r=3, with_replacement=True),
    empty=Case(normal(0)),
    triples=Case(normal(6), r=3),
    pairs_with_replacement=Case(normal(3), with_replacement=True),
    singles=Case(normal(4), r=1),
    everything=Case(normal(4), r=4),
    equal_elements=Case(tied(7)),
    r_zero=Case(normal(4), r=0),
    r_zero_with_replacement=Case(normal(4), r=0, with_replacement=True),
    r_zero_of_empty=Case(normal(0), r=0),
    r_above_length=Case(normal(3), r=4),
    r_above_length_with_replacement=Case(normal(2), r=4, with_replacement=True),
    one_element_with_replacement=Case(normal(1), r=3, with_replacement=True),
    empty_with_replacement=Case(normal(0), r=3, with_replacement=True),
    many_rows=Case(normal(47)).only(*FLOATS),
    big_integers=big_integers(beyond_float(4)),
    matrix=Invalid(normal(2, 3)),
    zero_dim=Invalid(normal()),
    negative_r=Invalid(normal(4), r=-1),
)

batch_permute_cases = moving_cases(
    batch_permute,
    batch=Case(permutations(3, 5), normal(5, 4)),
    two_batch_axes=Case(permutations(2, 3, 4), normal(4, 2, 3)),
    # A cycle is not its own inverse, so a backward that permutes the same way again is wrong.
    one_cycle=Case(at([1, 2, 3, 4, 0]), normal(5)),
    square=Case(permutations(4, 4), normal(4, 4)),
    int32_perm=Case(at([[2, 0, 1], [0, 1, 2]], "int32"), normal(3, 2)),
    partial_block=Case(permutations(2, 1031), normal(1031)),
    many_permutations=Case(permutations(MANY, 3), normal(3, 2)),
    not_finite=Case(permutations(2, 5), not_finite(5)),
    one_row=Case(permutations(3, 1), normal(1, 4)),
    empty_batch=Case(permutations(0, 4), normal(4, 2)),
    no_rows=Case(permutations(2, 0), normal(0, 3)),
    length_mismatch=Invalid(permutations(2, 3), normal(4, 2)),
    index_out_of_range=Invalid(at([[0, 1, 3]]), normal(3, 2)),
)

randperm_cases = cases(
    randperm,
    ordinary=Case(n=50),
    partial_block=Case(n=1031),
    short=Case(n=5),
    # Past what a 16-bit key or index can tell apart.
    long=Case(n=70_001),
    one=Case(n=1),
    empty=Case(n=0),
    negative_n=Invalid(n=-1),
)
