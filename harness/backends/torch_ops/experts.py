"""The parts of a mixture of experts, composed from what PyTorch has."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from harness.backends.torch_ops._widening import fused


@fused
def moe_route(
    logits: Tensor, *, k: int, score: str = "softmax", renormalize: bool = True
) -> tuple[Tensor, Tensor]:
    logs = {"softmax": logits.log_softmax(1), "sigmoid": functional.logsigmoid(logits)}[score]
    experts = logits.topk(k).indices
    if renormalize:
        return (logits if score == "softmax" else logs).gather(1, experts).softmax(1), experts
    return (logits.softmax(1) if score == "softmax" else logits.sigmoid()).gather(1, experts), experts


@fused
def load_balancing_loss(logits: Tensor, experts: Tensor) -> Tensor:
    sent = functional.one_hot(experts.long(), logits.shape[1]).to(logits.dtype).sum(1)
    return logits.shape[1] * (sent.sum(0) * logits.softmax(1).sum(0)).sum() / max(len(logits), 1) ** 2


@fused
def moe_combine(rows: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
    kept = positions != -1
    terms = rows.index_select(0, positions[kept]) * weights[kept][:, None]
    return rows.new_zeros(len(positions), rows.shape[1]).index_add(0, kept.nonzero()[:, 0], terms)


@fused
def moe_experts(x: Tensor, experts: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    y, chosen = torch.zeros_like(x), functional.one_hot(experts.long(), len(down))
    for expert in range(len(down)):
        tokens, choices = chosen[..., expert].nonzero(as_tuple=True)
        gate, up = functional.linear(x[tokens], gate_up[expert]).chunk(2, 1)
        rows = functional.linear(functional.silu(gate) * up, down[expert])
        y = y.index_add(0, tokens, rows * weights[tokens, choices, None])
    return y


@fused
def sinkhorn(logits: Tensor, *, iterations: int = 3) -> Tensor:
    for _ in range(iterations):
        logits = logits.log_softmax(-1).log_softmax(-2)
    return logits.exp()


OPS: dict[str, Callable[..., Any]] = {
    kernel.__name__: kernel for kernel in (moe_route, load_balancing_loss, moe_combine, moe_experts, sinkhorn)
}
