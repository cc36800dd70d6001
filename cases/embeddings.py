from harness import Case, Invalid, indices, normal, tied
from harness.reference.embeddings import embedding, embedding_bag

from ._catalogue import cases
from ._moving import MANY, at, not_finite, same_place

PADDING = "the padding row gets no gradient"
SCALED = "each row's gradient is divided by the number of its lookups"
TOKENS = at([[1, 0, 4, 1], [2, 1, 4, 5]])

embedding_cases = cases(
    embedding,
    repeated_rows=Case(TOKENS, normal(7, 3)),
    padding=Case(TOKENS, normal(7, 3), padding_idx=1).not_derivative(PADDING),
    one_row_many_times=Case(same_place(MANY), normal(3, 16)),
    padding_row_zero=Case(TOKENS, normal(7, 3), padding_idx=0).not_derivative(PADDING),
    negative_padding=Case(TOKENS, normal(7, 3), padding_idx=-3).not_derivative(PADDING),
    scaled_by_frequency=Case(TOKENS, normal(7, 3), scale_grad_by_freq=True).not_derivative(SCALED),
    scaled_with_padding=Case(TOKENS, normal(7, 3), padding_idx=4, scale_grad_by_freq=True).not_derivative(
        SCALED
    ),
    partial_block=Case(at([2, 0, 2]), normal(3, 1031)),
    # Rows past what a half-precision number or a byte can index.
    long_table=Case(at([4098, 257, 2049, 0]), normal(4099, 1)),
    int32_indices=Case(indices(2, 1, 3, high=9, dtype="int32"), normal(9, 4)),
    unused_rows_not_finite=Case(at([3, 4, 3]), not_finite(2, 5).map(lambda table: table.T)),
    zero_dim_index=Case(at(2), normal(4, 3)),
    no_lookups=Case(indices(0, 2, high=4), normal(4, 3)),
    index_out_of_range=Invalid(at([0, 4]), normal(4, 3)),
    negative_index=Invalid(at([0, -1]), normal(4, 3)),
    floating_index=Invalid(at([0, 1], "float32"), normal(4, 3)),
    padding_out_of_range=Invalid(at([0, 1]), normal(4, 3), padding_idx=4),
)

FLAT = at([1, 0, 4, 1, 2, 6, 4, 5])
# The second bag is empty, and the third holds only row 1.
OFFSETS = [0, 3, 3, 4]


def bags(mode):
    last_offset = {"mode": mode, "include_last_offset": True}
    named = {
        "offsets": Case(FLAT, normal(7, 3), at(OFFSETS), mode=mode),
        "matrix": Case(TOKENS, normal(7, 3), mode=mode),
        "last_offset": Case(FLAT, normal(7, 3), at([*OFFSETS, 8]), **last_offset),
        "padding": Case(FLAT, normal(7, 3), at(OFFSETS), mode=mode, padding_idx=-6),
        "partial_block": Case(at([2, 0, 1]), normal(3, 1031), at([0, 2]), mode=mode),
        "no_lookups": Case(at([]), normal(4, 3), at([0, 0]), mode=mode),
    }
    return {f"{mode}_{name}": case for name, case in named.items()}


def weighted(*args, **options):
    return Case(*args, mode="sum", **options)


embedding_bag_cases = cases(
    embedding_bag,
    default=Case(FLAT, normal(7, 5), at([0, 2, 7])),
    weighted=weighted(FLAT, normal(7, 3), at(OFFSETS), per_sample_weights=normal(8)),
    max_all_negative=Case(TOKENS, normal(7, 3, mean=-9), mode="max"),
    **bags("sum") | bags("mean") | bags("max"),
    weighted_with_padding=weighted(TOKENS, normal(7, 3), per_sample_weights=normal(2, 4), padding_idx=1),
    max_ties=Case(TOKENS, tied(7, 2), mode="max"),
    scaled_by_frequency=weighted(FLAT, normal(7, 3), at(OFFSETS), scale_grad_by_freq=True).not_derivative(
        SCALED
    ),
    long_bag=Case(indices(1, MANY, high=MANY), normal(MANY, 2, mean=1, std=0.1)),
    int32_indices=Case(at([3, 0, 2], "int32"), normal(4, 3), at([0, 1], "int32")),
    index_out_of_range=Invalid(at([[0, 4]]), normal(4, 3)),
    unknown_mode=Invalid(TOKENS, normal(7, 3), mode="median"),
    offsets_missing=Invalid(FLAT, normal(7, 3)),
    weights_need_sum=Invalid(TOKENS, normal(7, 3), mode="mean", per_sample_weights=normal(2, 4)),
)
