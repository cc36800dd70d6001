from functools import partial

import numpy as np

from harness import Case, Invalid, Ragged, constant, normal, ragged, tied, with_value
from harness.helpers.sequences import POOL_TYPES
from harness.model.dtypes import FLOATS
from harness.reference.sequences import (
    pad_sequences,
    sequence_pad,
    sequence_pool,
    sequence_reverse,
    sequence_softmax,
    sequence_unpad,
)

from ._catalogue import cases
from ._moving import at, beyond_float, big_integers, not_finite
from ._rows import extreme_rows

WITH_EMPTY = [0, 3, 0, 0, 1, 4, 0]
NESTED = [[2, 0, 3], [2, 0, 3, 1, 2]]


def raggeds(prefix="", **options):
    """The lengths that every op on a Ragged is tried on."""
    inputs = {
        "with_empty": ragged(WITH_EMPTY, 3),
        "nested": ragged(NESTED, 2),
        "partial_block": ragged([2, 1031, 3], 2),
        "scalar_rows": ragged([3, 1, 4]),
        "matrix_rows": ragged([2, 3], 2, 3),
        "all_empty": ragged([0, 0], 3),
        "no_sequences": ragged([[]], 3),
    }
    return {prefix + name: Case(x, **options) for name, x in inputs.items()}


def lengths_mismatch(**options):
    return Invalid(Ragged(normal(4, 2), [[2, 3]]), **options)


sequence_pool_cases = cases(
    sequence_pool,
    mean=Case(ragged([3, 0, 1, 4], 3), pool_type="mean", pad_value=-1.5),
    max=Case(ragged([3, 0, 1, 4], 3), pool_type="max", pad_value=2.0),
    last=Case(ragged([3, 0, 1, 4], 3), pool_type="last", pad_value=0.5),
    **{name: case for kind in POOL_TYPES for name, case in raggeds(f"{kind}_", pool_type=kind).items()},
    max_ties=Case(ragged([4, 3], 2, rows=tied), pool_type="max"),
    max_all_negative=Case(ragged([5, 2], 3, rows=partial(normal, mean=-9)), pool_type="max"),
    max_in_tail=Case(Ragged(with_value(normal(1033), 9, np.s_[1030]), [[1031, 2]]), pool_type="max"),
    # A half-precision sum or count of like terms stops growing at 256 or 2048.
    mean_of_like_terms=Case(ragged([4099, 2], rows=partial(normal, mean=1, std=0.1)), pool_type="mean"),
    unknown_pool_type=Invalid(ragged([2, 3], 2), pool_type="median"),
    lengths_mismatch=lengths_mismatch(pool_type="sum"),
)

sequence_softmax_cases = cases(
    sequence_softmax,
    **raggeds(),
    # One maximum shared by all sequences would make the others underflow.
    extreme_sequences=Case(Ragged(extreme_rows(4, 5).map(np.ravel), [[5, 5, 5, 5]])),
    masked=Case(Ragged(with_value(normal(9, 2), -np.inf, np.s_[[0, 1, 5]]), [[4, 5]])),
    flat_long_sequence=Case(ragged([4099, 2], rows=partial(normal, std=0.05))),
    single_rows=Case(ragged([1, 1, 1], 2)),
    lengths_mismatch=lengths_mismatch(),
)

sequence_reverse_cases = cases(
    sequence_reverse,
    **raggeds(),
    big_integers=big_integers(ragged([2, 3], rows=beyond_float)),
    lengths_mismatch=lengths_mismatch(),
)

sequence_pad_cases = cases(
    sequence_pad,
    wider_than_longest=Case(ragged([2, 0, 3], 2), pad_value=-7, maxlen=5),
    **raggeds(),
    exactly_longest=Case(ragged([1, 3, 2], 2), maxlen=3),
    padded_with_infinity=Case(ragged([1, 3], 2), pad_value=-np.inf).only(*FLOATS),
    all_empty_with_maxlen=Case(ragged([0, 0], 2), pad_value=1, maxlen=2),
    maxlen_too_short=Invalid(ragged([2, 3], 2), maxlen=2),
    lengths_mismatch=lengths_mismatch(),
)

sequence_unpad_cases = cases(
    sequence_unpad,
    with_empty=Case(normal(7, 5, 3), at(WITH_EMPTY)),
    scalar_rows=Case(normal(3, 4), at([4, 1, 2])),
    partial_block=Case(normal(2, 1031), at([3, 1031])),
    matrix_rows=Case(normal(2, 3, 2, 3), at([2, 3], "int32")),
    nan_in_padding=Case(not_finite(2, 6).map(np.fliplr), at([3, 2])).only(*FLOATS),
    all_empty=Case(normal(2, 3, 2), at([0, 0])),
    no_sequences=Case(normal(0, 3, 2), at([])),
    length_above_width=Invalid(normal(2, 3), at([2, 4])),
    negative_length=Invalid(normal(2, 3), at([2, -1])),
    too_few_lengths=Invalid(normal(3, 3), at([2, 1])),
)


def batch(lengths, *row_shape, draw=normal):
    return [draw(length, *row_shape) for length in lengths]


pad_sequences_cases = cases(
    pad_sequences,
    # The order that sorts these lengths is not its own inverse.
    unordered=Case(batch([2, 1, 5, 3])),
    equal_lengths_keep_order=Case(batch([2, 3, 2, 3, 2], 2)),
    with_empty=Case(batch([0, 3, 0, 1], 2)),
    # An unstable sort keeps the order of a short batch by accident.
    many_equal_lengths=Case(batch([1, 2] * 10)).only("float32", "int64"),
    matrix_rows=Case(batch([1, 3], 2, 3)),
    partial_block=Case(batch([3, 1031])),
    one_frozen=Case([normal(2), constant(normal(4)), normal(3)]).only(*FLOATS),
    one_sequence=Case(batch([4])),
    all_empty=Case(batch([0, 0], 2)),
    big_integers=big_integers(batch([2, 3], draw=beyond_float)),
    rows_mismatch=Invalid([normal(2, 3), normal(2, 4)]),
    zero_dim_item=Invalid([normal(2), normal()]),
)
