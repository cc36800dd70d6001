"""Attention, dense and over sequences of different lengths, and its rotary position embedding."""

import math
from typing import Any

import numpy as np

from harness.model.dtypes import Array
from harness.model.op import in_pytorch, op
from harness.model.ragged import Ragged


def _repeat_heads(x: Array, query: Array, grouped: bool) -> Array:
    if not grouped:
        return x
    if not x.shape[-3] or query.shape[-3] % x.shape[-3]:
        raise ValueError(
            f"{query.shape[-3]} query heads do not split among {x.shape[-3]} key and value heads"
        )
    return x.repeat(query.shape[-3] // x.shape[-3], -3)


def _sum_heads(gradient: Array, x: Array, grouped: bool) -> Array:
    if not grouped:
        return gradient
    *batch, heads, length, width = gradient.shape
    return gradient.reshape(*batch, x.shape[-3], heads // x.shape[-3], length, width).sum(-3)


def _scale(query: Array, scale: float | None) -> float:
    return 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else scale


def _scores(query: Array, key: Array, scale: float | None, softcap: float | None) -> Array:
    scores = query @ key.swapaxes(-1, -2) * _scale(query, scale)
    return scores if softcap is None else softcap * np.tanh(scores / softcap)


def _probabilities(scores: Array, mask: Array | None, is_causal: bool) -> Array:
    if mask is not None:
        mask = np.broadcast_to(mask, scores.shape, subok=True)
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if is_causal:
        scores = np.where(np.tri(*scores.shape[-2:]) > 0, scores, -np.inf)
    peak = scores.max(-1, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - peak)
    return np.where(peak == -np.inf, 0.0, weights / weights.sum(-1, keepdims=True))


def attend(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = True,
    softcap: float | None = None,
) -> Array:
    if min(query.ndim, key.ndim, value.ndim) < 2:
        raise ValueError("query, key and value need at least two axes: [..., length, width]")
    keys, values = (_repeat_heads(tensor, query, enable_gqa) for tensor in (key, value))
    return _probabilities(_scores(query, keys, scale, softcap), mask, is_causal) @ values


def attention_gradients(
    g: Array,
    y: Array,
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = True,
    softcap: float | None = None,
) -> tuple[Array, ...]:
    keys, values = (_repeat_heads(tensor, query, enable_gqa) for tensor in (key, value))
    scores = _scores(query, keys, scale, softcap)
    probabilities = _probabilities(scores, mask, is_causal)
    to_scores = probabilities * (g @ values.swapaxes(-1, -2) - (g * y).sum(-1, keepdims=True))
    to_uncapped = to_scores if softcap is None else to_scores * (1 - (scores / softcap) ** 2)
    to_product = to_uncapped * _scale(query, scale)
    return (
        to_product @ keys,
        _sum_heads(to_product.swapaxes(-1, -2) @ query, key, enable_gqa),
        _sum_heads(probabilities.swapaxes(-1, -2) @ g, value, enable_gqa),
        to_scores,
    )


@in_pytorch("query, key, value, attn_mask, dropout_p=0.0, is_causal, scale, enable_gqa")
@op
def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    """Under `is_causal`, query i sees keys 0 to i. A query that sees no key gives zeros."""
    return attend(query, key, value, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa)


scaled_dot_product_attention.vjp(attention_gradients)


def _heads_first(x: Ragged) -> Array:
    if x.data.ndim != 3:
        raise ValueError(f"the rows must be [heads, width], not {x.data.shape[1:]}")
    return x.data.swapaxes(0, 1)


def _visible(query: Ragged, key: Ragged, value: Ragged, is_causal: bool) -> Array:
    """Which of all the keys each of all the queries attends to."""
    query_starts, key_starts = query.lod()[-1], key.lod()[-1]
    if len(query_starts) != len(key_starts) or key_starts != value.lod()[-1]:
        raise ValueError("there must be as many query sequences as key sequences, and a value for each key")
    visible = np.zeros((len(query.data), len(key.data)), bool)
    for top, bottom, left, right in zip(query_starts, query_starts[1:], key_starts, key_starts[1:]):
        visible[top:bottom, left:right] = (
            np.tri(bottom - top, right - left, dtype=bool) if is_causal else True
        )
    return visible


@op
def varlen_attention(
    query: Ragged, key: Ragged, value: Ragged, *, is_causal: bool = False, scale: float | None = None
) -> Ragged:
    """`scaled_dot_product_attention` within each sequence.

    Rows are [heads, width]. Keys and values may have fewer heads, each shared by a group of query heads.
    """
    q, k, v = (_heads_first(tensor) for tensor in (query, key, value))
    attended = attend(q, k, v, _visible(query, key, value, is_causal), scale=scale)
    return query.with_data(attended.swapaxes(0, 1))


@varlen_attention.vjp
def _(
    g: Ragged, y: Ragged, query: Ragged, key: Ragged, value: Ragged, *, is_causal: bool, scale: float | None
) -> tuple[Array, ...]:
    arguments: list[Any] = [_heads_first(tensor) for tensor in (g, y, query, key, value)]
    arguments.append(_visible(query, key, value, is_causal))
    gradients = attention_gradients(*arguments, scale=scale)
    return tuple(gradient.swapaxes(0, 1) for gradient in gradients[:3])


def _pairs(x: Array, count: int, interleaved: bool) -> tuple[Array, Array]:
    if interleaved:
        return x[..., 0 : 2 * count : 2], x[..., 1 : 2 * count : 2]
    return x[..., :count], x[..., count : 2 * count]


@op
def rotary_embedding(x: Array, cos: Array, sin: Array, *, interleaved: bool = False) -> Array:
    """Rotates n pairs of features, where `cos` and `sin` broadcast to `x.shape[:-1] + (n,)`.

    Pair i is features (i, n + i), or (2i, 2i + 1) if `interleaved`. Features from 2n on pass through.
    """
    count = cos.shape[-1]
    if cos.shape != sin.shape or 2 * count > x.shape[-1]:
        raise ValueError(
            f"tables of shapes {cos.shape} and {sin.shape} do not fit an input of shape {x.shape}"
        )
    first, second = _pairs(x, count, interleaved)
    rotated = np.stack([first * cos - second * sin, first * sin + second * cos], -1 if interleaved else -2)
    return np.concatenate([rotated.reshape(*x.shape[:-1], 2 * count), x[..., 2 * count :]], -1)


@rotary_embedding.vjp
def _(g: Array, y: Array, x: Array, cos: Array, sin: Array, *, interleaved: bool) -> tuple[Array, ...]:
    (x1, x2), (g1, g2) = (_pairs(tensor, cos.shape[-1], interleaved) for tensor in (x, g))
    return rotary_embedding(g, cos, -sin, interleaved=interleaved), g1 * x1 + g2 * x2, g2 * x1 - g1 * x2
