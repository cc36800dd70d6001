"""Recurrences that PyTorch has no function for, step by step, with the state in float32 at least."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _wide(*tensors: Any) -> list[Any]:
    return [
        tensor if tensor is None else tensor.to(torch.promote_types(tensor.dtype, torch.float32))
        for tensor in tensors
    ]


def _result(output: Tensor, state: Tensor, dtype: torch.dtype, with_state: bool) -> Any:
    return (output.to(dtype), state.to(dtype)) if with_state else output.to(dtype)


def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    *,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Any:
    dtype = u.dtype
    u, delta, A, B, C, D, z, delta_bias = _wide(u, delta, A, B, C, D, z, delta_bias)
    B, C = (matrix if matrix.ndim == 4 else matrix[:, None] for matrix in (B, C))
    B, C = (matrix.repeat_interleave(u.shape[1] // matrix.shape[1], 1) for matrix in (B, C))
    delta = delta if delta_bias is None else delta + delta_bias[:, None]
    delta = functional.softplus(delta) if delta_softplus else delta
    decays, terms = torch.exp(delta[:, :, None] * A[..., None]), (delta * u)[:, :, None] * B
    states = [u.new_zeros(len(u), *A.shape)]
    for decay, term in zip(decays.unbind(-1), terms.unbind(-1)):
        states.append(decay * states[-1] + term)
    output = (torch.stack(states[1:], -1) * C).sum(2)
    output = output if D is None else output + D[:, None] * u
    return _result(output if z is None else output * functional.silu(z), states[-1], dtype, return_last_state)


def causal_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None
) -> Tensor:
    padded = functional.pad(x, (weight.shape[1] - 1, 0))
    mixed = functional.conv1d(padded, weight[:, None], bias, groups=len(weight))
    return {None: lambda same: same, "silu": functional.silu}[activation](mixed)


def _linear_attention(
    update: Callable[..., Tensor],
    q: Tensor,
    *steps: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
) -> Any:
    queries, state, k, v, *gates = _wide(q, initial_state, *steps)
    states = [k.new_zeros(len(k), *k.shape[2:], v.shape[-1]) if state is None else state]
    for step in zip(*(tensor.unbind(1) for tensor in (k[..., None], v[..., None, :], *gates)), strict=True):
        states.append(update(states[-1], *step))
    read = (queries[..., None] * torch.stack(states[1:], 1)).sum(-2)
    return _result(
        read * (q.shape[-1] ** -0.5 if scale is None else scale), states[-1], q.dtype, output_final_state
    )


def gated_linear_attention(*tensors: Tensor, **options: Any) -> Any:
    return _linear_attention(lambda state, k, v, g: g.exp()[..., None] * state + k * v, *tensors, **options)


def gated_delta_rule(*tensors: Tensor, **options: Any) -> Any:
    def update(state: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        decayed = g.exp()[..., None, None] * state
        return decayed + beta[..., None, None] * k * (v - k.mT @ decayed)

    return _linear_attention(update, *tensors, **options)


OPS: dict[str, Callable[..., Any]] = {
    "selective_scan": selective_scan,
    "causal_conv1d": causal_conv1d,
    "gated_linear_attention": gated_linear_attention,
    "gated_delta_rule": gated_delta_rule,
}
