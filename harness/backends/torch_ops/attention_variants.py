"""The variants of attention, composed from what PyTorch has."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from harness.backends.torch_ops._widening import fused


def sliding_window_attention(
    query: Tensor, key: Tensor, value: Tensor, *, window_size: tuple[int, int], scale: float | None = None
) -> Tensor:
    (left, right), queries, keys = window_size, query.shape[-2], key.shape[-2]
    visible = query.new_ones(queries, keys, dtype=torch.bool)
    visible = visible if left < 0 else visible.triu(keys - queries - left)
    visible = visible if right < 0 else visible.tril(keys - queries + right)
    return functional.scaled_dot_product_attention(query, key, value, visible, scale=scale, enable_gqa=True)


def softcap_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    softcap: float,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    wide = torch.promote_types(query.dtype, torch.float32)
    key, value = (
        tensor.to(wide).repeat_interleave(query.shape[-3] // tensor.shape[-3], -3) for tensor in (key, value)
    )
    scores = query.to(wide) @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    scores = softcap * torch.tanh(scores / softcap)
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return (scores.softmax(-1) @ value).to(query.dtype)


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    context_lens: Tensor,
    *,
    scale: float | None = None,
) -> Tensor:
    # A block that sequences share has its gradients summed in float32 at least.
    wide, size = torch.promote_types(query.dtype, torch.float32), key_cache.shape[1]
    caches, attended = (key_cache.to(wide), value_cache.to(wide)), []
    for row, table, length in zip(query.to(wide), block_table, context_lens.tolist(), strict=True):
        blocks = table[: -(-length // size)]
        key, value = (tensor[blocks].flatten(0, 1).narrow(0, 0, length).transpose(0, 1) for tensor in caches)
        attended.append(
            functional.scaled_dot_product_attention(row[:, None], key, value, scale=scale, enable_gqa=True)
        )
    return torch.stack(attended)[:, :, 0].to(query.dtype)


@fused
def sink_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor,
    *,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], 1) for tensor in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    extended = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    return extended.softmax(-1)[..., :-1] @ value


@fused
def merge_attention_states(outputs: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    return (lse.softmax(0)[..., None] * outputs).sum(0), lse.logsumexp(0)


OPS: dict[str, Callable[..., Any]] = {
    "sink_attention": sink_attention,
    "merge_attention_states": merge_attention_states,
    "sliding_window_attention": sliding_window_attention,
    "softcap_attention": softcap_attention,
    "paged_attention": paged_attention,
}
