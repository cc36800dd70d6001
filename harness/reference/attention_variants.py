"""Attention with a window, capped scores, sinks, a paged cache or in parts. Keys may have fewer heads."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from harness.model.dtypes import Array
from harness.model.op import op
from harness.reference._composing import require_axes
from harness.reference._indexing import in_range, summed_at
from harness.reference.attention import attend, attention_gradients
from harness.reference.repeating import pad
from harness.reference.softmaxes import softmax, softmax_gradient


def _window(query: Array, key: Array, window_size: tuple[int, int]) -> Array:
    (left, right), queries, keys = window_size, query.shape[-2], key.shape[-2]
    ahead = np.arange(keys) - np.arange(keys - queries, keys)[:, None]
    return ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))


@op
def sliding_window_attention(
    query: Array, key: Array, value: Array, *, window_size: tuple[int, int], scale: float | None = None
) -> Array:
    """Each query sees `window_size[0]` keys before its own and `window_size[1]` after it; -1 is no limit.

    As in FlashAttention, the last query's own key is the last one. Tensors are [batch, heads, length, width].
    """
    return attend(query, key, value, _window(query, key, window_size), scale=scale)


@sliding_window_attention.vjp
def _(
    g: Array, y: Array, query: Array, key: Array, value: Array, *, window_size: tuple[int, int], scale: Any
) -> tuple[Array, ...]:
    return attention_gradients(g, y, query, key, value, _window(query, key, window_size), scale=scale)[:3]


@op
def softcap_attention(
    query: Array,
    key: Array,
    value: Array,
    *,
    softcap: float,
    is_causal: bool = False,
    scale: float | None = None,
) -> Array:
    """`scaled_dot_product_attention`, with `softcap * tanh(score / softcap)` for each scaled score."""
    if softcap <= 0:
        raise ValueError(f"softcap must be positive, not {softcap}")
    return attend(query, key, value, None, is_causal=is_causal, scale=scale, softcap=softcap)


@softcap_attention.vjp
def _(g: Array, y: Array, query: Array, key: Array, value: Array, **options: Any) -> tuple[Array, ...]:
    return attention_gradients(g, y, query, key, value, None, **options)[:3]


def _sequences(
    query: Array, key_cache: Array, value_cache: Array, block_table: Array, context_lens: Array
) -> Iterator[tuple[Any, list[Array]]]:
    """For each sequence, its slots in the cache, and its query, keys and values with the heads first."""
    if query.ndim != 3 or key_cache.ndim != 4 or key_cache.shape[:3] != value_cache.shape[:3]:
        raise ValueError("query must be [batch, heads, width], and each cache [blocks, slots, heads, width]")
    blocks, size = key_cache.shape[:2]
    for row, table, length in zip(query, block_table, context_lens, strict=True):
        if not 0 < length <= len(table) * size:
            raise ValueError(f"a context of {length} does not fit {len(table)} blocks of {size}")
        slots = in_range(table[np.arange(length) // size], blocks), np.arange(length) % size
        yield slots, [row[:, None], key_cache[slots].swapaxes(0, 1), value_cache[slots].swapaxes(0, 1)]


@op
def paged_attention(
    query: Array,
    key_cache: Array,
    value_cache: Array,
    block_table: Array,
    context_lens: Array,
    *,
    scale: float | None = None,
) -> Array:
    """One query for each sequence, whose `context_lens` keys lie in the blocks that `block_table` lists.

    query is [batch, heads, width], and a cache [blocks, slots, heads, width]. Unused slots and table entries
    may hold anything.
    """
    sequences = _sequences(query, key_cache, value_cache, block_table, context_lens)
    return np.stack([attend(*tensors, scale=scale)[:, 0] for _, tensors in sequences])


@paged_attention.vjp
def _(
    g: Array, y: Array, query: Array, key_cache: Array, value_cache: Array, *paging: Array, scale: Any
) -> tuple[Array, ...]:
    slots, tensors = zip(*_sequences(query, key_cache, value_cache, *paging))
    found = [
        attention_gradients(a[:, None], b[:, None], *tensor, scale=scale)
        for a, b, tensor in zip(g, y, tensors)
    ]
    to_queries, to_keys, to_values = (np.concatenate(part, 1).swapaxes(0, 1) for part in [*zip(*found)][:3])
    used = tuple(map(np.concatenate, zip(*slots)))
    return (
        to_queries,
        summed_at(key_cache.shape, used, to_keys),
        summed_at(value_cache.shape, used, to_values),
    )


def _with_sink(query: Array, key: Array, value: Array, sinks: Array, is_causal: bool) -> tuple[Array, ...]:
    """Keys, values and an additive mask, in which the sink is a last key and value of zeros."""
    require_axes(
        query=(query, "batch heads queries width"),
        key=(key, "batch groups keys width"),
        value=(value, "batch groups keys value_width"),
        sinks=(sinks, "heads"),
    )
    queries, keys = query.shape[2], key.shape[2]
    mask = np.zeros_like(sinks, shape=(len(sinks), queries, keys + 1))
    mask[:, ~np.tri(queries, keys + 1, dtype=bool) & is_causal] = -np.inf
    mask[..., -1] = sinks[:, None]
    return pad(key, pad=(0, 0, 0, 1)), pad(value, pad=(0, 0, 0, 1)), mask


@op
def sink_attention(
    query: Array,
    key: Array,
    value: Array,
    sinks: Array,
    *,
    is_causal: bool = False,
    scale: float | None = None,
) -> Array:
    """`scaled_dot_product_attention`, where each head's softmax has one more score, whose value is zero."""
    return attend(query, *_with_sink(query, key, value, sinks, is_causal), scale=scale)


@sink_attention.vjp
def _(g: Array, y: Array, query: Array, key: Array, value: Array, sinks: Array, **options: Any) -> Any:
    extended = _with_sink(query, key, value, sinks, options["is_causal"])
    to_query, to_key, to_value, to_scores = attention_gradients(
        g, y, query, *extended, scale=options["scale"]
    )
    return to_query, to_key[:, :, :-1], to_value[:, :, :-1], to_scores[..., -1].sum((0, 2))


@op
def merge_attention_states(outputs: Array, lse: Array) -> tuple[Array, Array]:
    """Attention over all keys and its scores' logsumexp, from those over each part of the keys.

    outputs is [parts, tokens, heads, width]. A part that saw no key has an `lse` of -inf.
    """
    require_axes(outputs=(outputs, "parts tokens heads width"), lse=(lse, "parts tokens heads"))
    peak = lse.max(0)
    return (softmax(lse, dim=0)[..., None] * outputs).sum(0), peak + np.log(np.exp(lse - peak).sum(0))


@merge_attention_states.vjp
def _(g: Any, y: Any, outputs: Array, lse: Array) -> tuple[Array, Array]:
    shares = softmax(lse, dim=0)
    return shares[..., None] * g[0], softmax_gradient((g[0] * outputs).sum(-1), shares, 0) + shares * g[1]
