"""Attention, on `jax.nn.dot_product_attention`, and the rotary embedding."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import nn

from harness.backends.jax_ops._conventions import Bindings, Tensor, in_float32, require


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if value.shape[-1] != key.shape[-1] and key.shape[-1] == query.shape[-1]:
        raise NotImplementedError("jax.nn.dot_product_attention needs values as wide as the keys")
    # Everything before [length, width], and before the heads too if they are grouped, broadcasts.
    own = 3 if enable_gqa else 2
    leading = jnp.broadcast_shapes(*(each.shape[:-own] for each in (query, key, value)))
    query, key, value = (jnp.broadcast_to(each, leading + each.shape[-own:]) for each in (query, key, value))
    options: dict[str, Any] = {"is_causal": is_causal, "scale": scale}
    seeing: Any = True
    if attn_mask is not None:
        mask = jnp.broadcast_to(attn_mask, (*query.shape[:-1], key.shape[-2]))
        # A softmax over no keys is undefined. PyTorch's convention is a row of zeros.
        seeing = (mask if mask.dtype == bool else mask != -np.inf).any(-1, keepdims=True)
        options["mask" if mask.dtype == bool else "bias"] = _four_axes(jnp.where(seeing, mask, False))
    heads_last = (_four_axes(each).swapaxes(1, 2) for each in (query, key, value))
    attended = nn.dot_product_attention(*heads_last, **options).swapaxes(1, 2).reshape(query.shape)
    return jnp.where(seeing, attended, 0)


def _four_axes(x: Tensor) -> Tensor:
    """[batch, heads, length, width]"""
    return x.reshape(math.prod(x.shape[:-3]), *(1, *x.shape)[-3:])


def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    count = cos.shape[-1]
    require(cos.shape == sin.shape and 2 * count <= x.shape[-1], "the tables do not fit the input")
    turning, resting = jnp.split(x, [2 * count], -1)
    first, second = (turning[..., ::2], turning[..., 1::2]) if interleaved else jnp.split(turning, 2, -1)
    rotated = jnp.stack([first * cos - second * sin, first * sin + second * cos], -1 if interleaved else -2)
    return jnp.concatenate([rotated.reshape(turning.shape), resting], -1)


OPS: Bindings = {
    "rotary_embedding": in_float32(rotary_embedding),
    "scaled_dot_product_attention": scaled_dot_product_attention,
}
