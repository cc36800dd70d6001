"""What goes around a framework's own layers: shapes, masks, weights and reductions."""

import math
from collections.abc import Sequence
from typing import Any

from harness.backends.array_ops.arguments import Binding, Namespace, Tensor, per_channel, require


def softplus(xp: Namespace, own: Binding, x: Tensor, *, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return xp.where(beta * x > threshold, x, own(beta * x) / beta)


def prelu(own: Binding, x: Tensor, weight: Tensor) -> Tensor:
    return own(x, weight.reshape(()) if weight.size == 1 else per_channel(weight, x))


def normalized_axes(x: Tensor, normalized_shape: Sequence[int], *parameters: Tensor | None) -> range:
    shape = tuple(normalized_shape)
    given = [x.shape[-len(shape) :], *(tensor.shape for tensor in parameters if tensor is not None)]
    require(shape and set(given) == {shape}, f"the shapes {given} are not all normalized_shape {shape}")
    return range(-len(shape), 0)


def attention(xp: Namespace, stop_gradient: Binding, attend: Binding) -> Binding:
    """The binding around `attend(query, key, value, mask, is_causal, scale)`, whose tensors are 4-D."""

    def binding(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        *,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        # Everything before [length, width], and before the heads too if they are grouped, broadcasts.
        own = 3 if enable_gqa else 2
        leading = xp.broadcast_shapes(*(x.shape[:-own] for x in (query, key, value)))
        query, key, value = (xp.broadcast_to(x, leading + x.shape[-own:]) for x in (query, key, value))
        mask, seeing = None, xp.array(True)
        if attn_mask is not None:
            full = xp.broadcast_to(attn_mask, (*query.shape[:-1], key.shape[-2]))
            # A softmax over no keys is undefined. PyTorch's convention is a row of zeros.
            seeing = stop_gradient(full if full.dtype == xp.bool_ else full != -xp.inf).any(-1, keepdims=True)
            mask = _four_axes(xp.where(seeing, full, False))
        attended = attend(*map(_four_axes, (query, key, value)), mask, is_causal, scale)
        return xp.where(seeing, attended.reshape(*query.shape[:-1], value.shape[-1]), 0)

    return binding


def _four_axes(x: Tensor) -> Tensor:
    """[batch, heads, length, width]"""
    return x.reshape(math.prod(x.shape[:-3]), *(1, *x.shape)[-3:])


def require_same_shape(x: Tensor, other: Tensor | None) -> None:
    require(other is None or other.shape == x.shape, f"expected the input's shape, {x.shape}")


def weighted(xp: Namespace, losses: Tensor, weight: Tensor | None) -> Tensor:
    return losses if weight is None else losses * xp.broadcast_to(weight, losses.shape)


def reduced(
    xp: Namespace, losses: Tensor, reduction: str, weight: Tensor | None = None, count: Any = None
) -> Tensor:
    """Summed in float32 at least. A mean divides by `count`, which defaults to the number of losses."""
    require(reduction in ("none", "sum", "mean"), f"there is no reduction {reduction!r}")
    losses = weighted(xp, losses, weight)
    if reduction == "none":
        return losses
    total = losses.astype(xp.result_type(losses, xp.float32)).sum()
    if reduction == "mean":
        total = total / (losses.size if count is None else count)
    return total.astype(losses.dtype)


def regression(xp: Namespace, loss: Binding) -> Binding:
    """The binding around `loss(x, target)`, which gives a loss for each element."""

    def binding(
        x: Tensor, target: Tensor, *, reduction: str = "mean", weight: Tensor | None = None
    ) -> Tensor:
        require_same_shape(x, weight)
        count = None if weight is None else weight.sum()
        return reduced(xp, loss(*xp.broadcast_arrays(x, target)), reduction, weight, count)

    return binding
