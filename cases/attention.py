import numpy as np

from harness import Case, Invalid, booleans, constant, masked, normal, ragged, uniform, values, with_value
from harness.model.dtypes import WIDE_FLOATS
from harness.reference.attention import rotary_embedding, scaled_dot_product_attention, varlen_attention

from ._aligned import fast
from ._catalogue import cases
from ._heads import qkv
from ._rows import extreme_rows, scaled_rows


def visible(*shape):
    """A boolean mask under which every query sees at least the last key."""
    return with_value(booleans(*shape), True, np.s_[..., -1])


def bias(*shape):
    return constant(normal(*shape))


scaled_dot_product_attention_cases = cases(
    scaled_dot_product_attention,
    plain=Case(*qkv(3, 5, batch=2)),
    causal=Case(*qkv(6, 6), is_causal=True),
    partial_block=Case(*qkv(3, 263, heads=1)),
    # In half precision, a few dropped keys of average weight would hide within the bound.
    last_key_dominates=Case(*qkv(3, 263, heads=1), with_value(bias(3, 263), 6.0, np.s_[..., -1])),
    causal_across_blocks=Case(*qkv(67, 67, heads=1), is_causal=True),
    causal_fewer_queries=Case(*qkv(3, 6), is_causal=True),
    causal_more_queries=Case(*qkv(6, 3), is_causal=True, scale=0.7),
    scale=Case(*qkv(4, 5), scale=0.1),
    boolean_mask=Case(*qkv(4, 6), visible(4, 6)),
    key_padding=Case(*qkv(3, 6, batch=2), visible(2, 1, 1, 6)),
    additive_mask=Case(*qkv(4, 6), masked(bias(1, 2, 4, 6)), scale=0.6),
    mask_gradient=Case(*qkv(4, 5, batch=2), normal(2, 4, 5)),
    unseeing_row=Case(*qkv(4, 5), with_value(visible(4, 5), False, np.s_[1])),
    unseeing_row_additive=Case(*qkv(4, 5), with_value(bias(4, 5), -np.inf, np.s_[1])),
    # An online kernel meets whole blocks of -inf before its first finite score.
    masked_blocks=Case(*qkv(2, 263, heads=1), masked(bias(2, 263))),
    extreme_scores=Case(*qkv(4, 5), constant(extreme_rows(4, 5))).only(*WIDE_FLOATS),
    large_queries=Case(scaled_rows(normal(1, 2, 4, 8), 1, 1, 100, 1e-2), *qkv(4, 5)[1:]),
    grouped_heads=Case(*qkv(3, 4, heads=6, key_heads=2), enable_gqa=True),
    one_key_head_causal=Case(*qkv(4, 4, batch=2, heads=3, key_heads=1), is_causal=True, enable_gqa=True),
    value_width=Case(*qkv(4, 5, width=6, value_width=3)),
    single_query=Case(*qkv(1, 37)),
    broadcast_batch=Case(normal(2, 1, 3, 4), normal(1, 2, 5, 4), normal(1, 2, 5, 4)),
    unbatched=Case(normal(3, 4), normal(5, 4), normal(5, 4)),
    empty_batch=Case(*qkv(3, 4, batch=0)),
    head_64=fast(*qkv(16, 128, 64, heads=1)),
    head_128=fast(*qkv(32, 32, 128, heads=1)),
    # Two blocks of 64, so that one lies wholly below the diagonal.
    head_64_causal=fast(*qkv(128, 128, 64, heads=1), is_causal=True),
    head_64_masked=fast(*qkv(16, 16, 64, batch=2), visible(2, 1, 16, 16)),
    head_128_grouped=fast(*qkv(16, 16, 128, heads=4, key_heads=2), is_causal=True, enable_gqa=True),
    head_128_decoding=fast(*qkv(1, 64, 128, heads=2, key_heads=1), enable_gqa=True),
    width_mismatch=Invalid(normal(1, 2, 3, 8), normal(1, 2, 5, 4), normal(1, 2, 5, 8)),
    heads_indivisible=Invalid(*qkv(3, 4, heads=3, key_heads=2), enable_gqa=True),
)


def packed(lengths, key_lengths=None, heads=2, key_heads=None, width=8):
    keys = ragged(key_lengths or lengths, key_heads or heads, width)
    return ragged(lengths, heads, width), keys, keys


varlen_attention_cases = cases(
    varlen_attention,
    plain=Case(*packed([3, 1, 5])),
    causal=Case(*packed([4, 2, 3]), is_causal=True),
    empty_sequences=Case(*packed([0, 3, 0, 2, 0]), is_causal=True),
    partial_block=Case(*packed([2, 67, 3], heads=1), is_causal=True),
    cross_attention=Case(*packed([2, 1, 3], [4, 37, 2])),
    one_side_empty=Case(*packed([2, 0, 3], [0, 2, 4])),
    scale=Case(*packed([3, 4]), scale=0.1),
    grouped_heads=Case(*packed([2, 3], heads=6, key_heads=2), is_causal=True, scale=0.6),
    one_sequence=Case(*packed([5])),
    head_64=fast(*packed([16, 48, 5], heads=1, width=64)),
    head_128=fast(*packed([16, 7], heads=2, key_heads=1, width=128), is_causal=True),
    sequence_count_mismatch=Invalid(*packed([2, 3], [1, 2, 2])),
)


def tables(*shape):
    """Cosines and sines of the usual angles, by position along the first axis and by pair along the last."""
    positions = np.arange(1, shape[0] + 1).reshape(-1, *[1] * (len(shape) - 1))
    angles = np.broadcast_to(positions * 30.0 ** -np.linspace(0, 1, shape[-1]), shape)
    return constant(values(np.cos(angles))), constant(values(np.sin(angles)))


rotary_embedding_cases = cases(
    rotary_embedding,
    half_split=Case(normal(2, 2, 5, 8), *tables(5, 4)),
    interleaved=Case(normal(2, 2, 5, 8), *tables(5, 4), interleaved=True),
    partial_block=Case(normal(1, 1, 263, 6), *tables(263, 3)),
    partly_rotated=Case(normal(1, 2, 3, 10), *tables(3, 3)),
    partly_rotated_interleaved=Case(normal(1, 2, 3, 7), *tables(3, 2), interleaved=True),
    positions_before_heads=Case(normal(2, 3, 3, 4), *tables(3, 1, 2)),
    # Long-context variants scale the tables, so the backward is the transpose and not the inverse.
    scaled_tables_per_sample=Case(normal(2, 2, 3, 4), *[constant(uniform(2, 1, 3, 2, low=-2, high=2))] * 2),
    wide_head=Case(normal(1, 1, 2, 134), *tables(2, 67)),
    single_pair=Case(normal(3, 2), *tables(3, 1)),
    empty_sequence=Case(normal(1, 2, 0, 4), *tables(0, 2)),
    head_64=fast(normal(2, 2, 16, 64), *tables(16, 32)),
    head_128=fast(normal(1, 2, 16, 128), *tables(16, 64)),
    head_64_interleaved=fast(normal(1, 2, 16, 64), *tables(16, 32), interleaved=True),
    tables_too_wide=Invalid(normal(1, 2, 3, 4), *tables(3, 3)),
    length_mismatch=Invalid(normal(1, 2, 3, 4), *tables(4, 2)),
)
