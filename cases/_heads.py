"""The inputs of attention."""

from harness import normal


def qkv(queries, keys, width=8, batch=1, heads=2, key_heads=None, value_width=None):
    shared = (batch, key_heads or heads, keys)
    return normal(batch, heads, queries, width), normal(*shared, width), normal(*shared, value_width or width)
