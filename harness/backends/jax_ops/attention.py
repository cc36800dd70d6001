"""Attention, on `jax.nn.dot_product_attention`, and the rotary embedding."""

from typing import Any

import jax.numpy as jnp
from jax import lax, nn

from harness.backends.array_ops.arguments import Bindings, Tensor, in_float32, require
from harness.backends.array_ops.layers import attention


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Any, is_causal: bool, scale: Any) -> Tensor:
    if value.shape[-1] != key.shape[-1] and key.shape[-1] == query.shape[-1]:
        raise NotImplementedError("jax.nn.dot_product_attention needs values as wide as the keys")
    masks = {} if mask is None else {"mask" if mask.dtype == bool else "bias": mask}
    heads_last = (x.swapaxes(1, 2) for x in (query, key, value))
    return nn.dot_product_attention(*heads_last, is_causal=is_causal, scale=scale, **masks).swapaxes(1, 2)


def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    count = cos.shape[-1]
    require(cos.shape == sin.shape and 2 * count <= x.shape[-1], "the tables do not fit the input")
    turning, resting = jnp.split(x, [2 * count], -1)
    first, second = (turning[..., ::2], turning[..., 1::2]) if interleaved else jnp.split(turning, 2, -1)
    rotated = jnp.stack([first * cos - second * sin, first * sin + second * cos], -1 if interleaved else -2)
    return jnp.concatenate([rotated.reshape(turning.shape), resting], -1)


OPS: Bindings = {
    "rotary_embedding": in_float32(rotary_embedding),
    "scaled_dot_product_attention": attention(jnp, lax.stop_gradient, _attend),
}
