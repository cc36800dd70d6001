"""Linear recurrences, step by step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from harness.backends.torch_ops._widening import fused


def _scan(decays: Tensor, terms: Tensor, first: Tensor | None) -> Tensor:
    """The first state and every later one, along axis 1."""
    states = [terms.new_zeros(len(terms), *terms.shape[2:]) if first is None else first]
    for decay, term in zip(decays.unbind(1), terms.unbind(1), strict=True):
        states.append(decay * states[-1] + term)
    return torch.stack(states, 1)


@fused
def linear_recurrence(decay: Tensor, x: Tensor, initial_state: Tensor | None = None) -> Tensor:
    return _scan(decay, x, initial_state)[:, 1:]


@fused
def ssd_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    initial_states: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    B, C = (matrix.repeat_interleave(len(A) // matrix.shape[2], 2)[..., None, :] for matrix in (B, C))
    states = _scan((dt * A).exp()[..., None, None], (dt[..., None] * x)[..., None] * B, initial_states)
    y = (states[:, 1:] * C).sum(-1)
    return y if D is None else y + D[:, None] * x, states[:, -1]


def lfilter(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    sums = functional.pad(x, (len(b) - 1, 0)).unfold(-1, len(b), 1) @ b.flip(0)
    past, outputs = x.new_zeros(*x.shape[:-1], len(a)), []
    for total in sums.unbind(-1):
        outputs.append((total - past[..., :-1] @ a[1:]) / a[0])
        past = torch.cat([outputs[-1][..., None], past[..., :-1]], -1)
    return torch.stack(outputs, -1)


OPS: dict[str, Callable[..., Any]] = {
    kernel.__name__: kernel for kernel in (linear_recurrence, ssd_scan, lfilter)
}
