"""Attention in NumPy, under a dropout mask that is known. `inputs` are those of the catalogue's op."""

from typing import Any

import numpy as np

from harness.model.dtypes import Array
from harness.model.op import unbroadcast
from harness.reference.attention import _probabilities, _repeat_heads, _scale, _scores, _sum_heads


def _parts(inputs: dict[str, Any], kept: Array, p: float) -> tuple[Array, Array, Array, Array]:
    """The keys and values for each query head, the probabilities, and what dropout multiplies them by."""
    query = inputs["query"]
    keys, values = (_repeat_heads(inputs[name], query, True) for name in ("key", "value"))
    scores = _scores(query, keys, inputs["scale"], None)
    probabilities = _probabilities(scores, inputs["attn_mask"], inputs["is_causal"])
    return keys, values, probabilities, np.asarray(kept) * (1 / (1 - p) if p < 1 else 0.0)


def output(inputs: dict[str, Any], kept: Array, p: float) -> Array:
    _, values, probabilities, factors = _parts(inputs, kept, p)
    return (probabilities * factors) @ values


def gradients(g: Array, inputs: dict[str, Any], kept: Array, p: float) -> list[Any]:
    keys, values, probabilities, factors = _parts(inputs, kept, p)
    weights, query = probabilities * factors, inputs["query"]
    along_output = (g * (weights @ values)).sum(-1, keepdims=True)
    to_scores = probabilities * ((g @ values.swapaxes(-1, -2)) * factors - along_output)
    to_product = to_scores * _scale(query, inputs["scale"])
    return [
        to_product @ keys,
        _sum_heads(to_product.swapaxes(-1, -2) @ query, inputs["key"], True),
        _sum_heads(weights.swapaxes(-1, -2) @ g, inputs["value"], True),
        summed_to(to_scores, inputs["attn_mask"]),
    ]


def summed_to(to_scores: Array, bias: Array | None) -> Array:
    """The gradient to a bias that was broadcast over the scores."""
    return to_scores if bias is None else unbroadcast(to_scores, bias.shape)
