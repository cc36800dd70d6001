"""Attention ops that PyTorch has no function for, composed from those that it has."""

import torch
from torch.nn import functional

from harness.model.ragged import Ragged


def _sequences(x: Ragged) -> tuple[torch.Tensor, ...]:
    return x.data.transpose(0, 1).split(x.recursive_sequence_lengths()[-1], 1)


def varlen_attention(
    query: Ragged, key: Ragged, value: Ragged, *, is_causal: bool = False, scale: float | None = None
) -> Ragged:
    if key.lod() != value.lod():
        raise ValueError("key and value must have the same lengths")
    attended = [
        functional.scaled_dot_product_attention(*sequence, is_causal=is_causal, scale=scale, enable_gqa=True)
        for sequence in zip(_sequences(query), _sequences(key), _sequences(value), strict=True)
    ]
    return query.with_data(torch.cat(attended, 1).transpose(0, 1))


def rotary_embedding(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, *, interleaved: bool = False
) -> torch.Tensor:
    count = cos.shape[-1]
    turning, resting = x.split([2 * count, x.shape[-1] - 2 * count], -1)
    axis = -1 if interleaved else -2
    first, second = turning.unflatten(-1, (count, 2) if interleaved else (2, count)).unbind(axis)
    rotated = torch.stack([first * cos - second * sin, first * sin + second * cos], axis)
    return torch.cat([rotated.flatten(-2), resting], -1)


OPS = {"varlen_attention": varlen_attention, "rotary_embedding": rotary_embedding}
