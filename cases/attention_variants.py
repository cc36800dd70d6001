import numpy as np

from harness import Case, Invalid, normal, values, with_value
from harness.reference.attention_variants import (
    merge_attention_states,
    paged_attention,
    sink_attention,
    sliding_window_attention,
    softcap_attention,
)

from ._aligned import fast
from ._catalogue import cases
from ._heads import qkv

sliding_window_attention_cases = cases(
    sliding_window_attention,
    causal=Case(*qkv(7, 7, batch=2), window_size=(2, 0)),
    both_sides=Case(*qkv(7, 7), window_size=(1, 3), scale=0.6),
    # Whole blocks of keys lie outside the window, and others partly.
    across_blocks=Case(*qkv(67, 67, heads=1), window_size=(17, 0)),
    fewer_queries=Case(*qkv(2, 9), window_size=(3, 0)),
    more_queries=Case(*qkv(6, 3), window_size=(1, 0)),
    unlimited_left=Case(*qkv(5, 5), window_size=(-1, 1)),
    unlimited_right=Case(*qkv(5, 5), window_size=(1, -1)),
    wider_than_the_sequence=Case(*qkv(4, 4), window_size=(9, 9)),
    grouped_heads=Case(*qkv(4, 4, heads=6, key_heads=2), window_size=(2, 0)),
    head_64=fast(*qkv(64, 64, 64, heads=1), window_size=(31, 0)),
    head_128=fast(*qkv(16, 32, 128, heads=2, key_heads=1), window_size=(16, 0)),
    heads_indivisible=Invalid(*qkv(3, 4, heads=3, key_heads=2), window_size=(1, 0)),
)

softcap_attention_cases = cases(
    softcap_attention,
    # Scores of about 1 against a cap of about 1: the slope of tanh matters.
    plain=Case(*qkv(3, 5, batch=2), softcap=1.0),
    # The cap comes before the mask, or a masked score would be -softcap.
    causal=Case(*qkv(6, 6), softcap=1.5, is_causal=True),
    partial_block=Case(*qkv(3, 263, heads=1), softcap=2.0),
    usual_cap=Case(*qkv(4, 6), softcap=50.0, scale=1.0),
    saturated=Case(*qkv(4, 6), softcap=0.5, scale=0.8),
    grouped_heads=Case(*qkv(3, 4, heads=6, key_heads=2), softcap=1.0),
    head_64=fast(*qkv(64, 64, 64, heads=1), softcap=2.0, is_causal=True),
    head_128=fast(*qkv(16, 32, 128, heads=2, key_heads=1), softcap=2.0),
    heads_indivisible=Invalid(*qkv(3, 4, heads=3, key_heads=2), softcap=1.0),
)


def paged(table, lengths, size=4, heads=2, key_heads=None, width=8, unused=None):
    cache = normal(np.max(table) + 1, size, key_heads or heads, width)
    cache = cache if unused is None else with_value(cache, np.nan, unused)
    return normal(len(lengths), heads, width), cache, cache, values(table, "int32"), values(lengths, "int32")


paged_attention_cases = cases(
    paged_attention,
    scattered_blocks=Case(*paged([[3, 0, 4], [1, 2, 0]], [10, 5])),
    grouped_heads=Case(*paged([[1, 0], [2, 0]], [7, 4], heads=6, key_heads=2), scale=0.6),
    many_blocks=Case(*paged([np.arange(17) * 5 % 17], [263], size=16, heads=1)),
    shared_prefix=Case(*paged([[2, 0], [2, 1]], [6, 7])),
    # A cache is not cleared, so a kernel must not give an unused slot a weight of zero and multiply.
    stale_slots=Case(*paged([[0, 1, -1]], [6], unused=np.s_[1, 2:])),
    one_token=Case(*paged([[1], [0]], [1, 2])),
    head_64=fast(*paged([[2, 0], [1, 0]], [32, 9], size=16, heads=4, key_heads=2, width=64)),
    head_128=fast(*paged([[1, 0]], [23], size=16, heads=4, key_heads=1, width=128)),
    context_beyond_table=Invalid(*paged([[0, 1]], [9])),
)

sink_attention_cases = cases(
    sink_attention,
    causal=Case(*qkv(6, 6, batch=2), normal(2), is_causal=True),
    grouped_heads=Case(*qkv(5, 7, heads=4, key_heads=2, value_width=6), normal(4, mean=1), scale=0.6),
    partial_block=Case(*qkv(3, 131), normal(2, mean=4)),
    more_queries_than_keys=Case(*qkv(7, 3), normal(2), is_causal=True),
    extreme_sinks=Case(*qkv(4, 5, heads=3), values([200, 0.5, -200])),
    head_64=fast(*qkv(32, 32, 64), normal(2, mean=2), is_causal=True),
    head_128=fast(*qkv(16, 16, 128), normal(2, mean=2)),
    sink_for_each_key_head=Invalid(*qkv(3, 3, heads=4, key_heads=2), normal(2)),
)

merge_attention_states_cases = cases(
    merge_attention_states,
    two_parts=Case(normal(2, 5, 3, 8), normal(2, 5, 3)),
    many_parts=Case(normal(37, 2, 2, 5), normal(37, 2, 2, std=2)),
    part_without_keys=Case(normal(3, 4, 2, 6), with_value(normal(3, 4, 2), -np.inf, np.s_[0, ::2])),
    large_scores=Case(normal(2, 4, 2, 6), normal(2, 4, 2).map(lambda lse: lse + np.c_[[0, 800, 0, -800]])),
    one_part=Case(normal(1, 3, 2, 4), normal(1, 3, 2)),
    head_64=fast(normal(4, 4, 2, 64), normal(4, 4, 2)),
    head_128=fast(normal(2, 4, 2, 128), normal(2, 4, 2)),
    heads_first=Invalid(normal(2, 5, 3, 8), normal(2, 3, 5)),
)
