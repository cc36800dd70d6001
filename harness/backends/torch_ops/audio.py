"""PyTorch's short-time transforms, and the audio ops that it has no function for."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness.backends.torch_ops._widening import fused


def _windowed(x: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    """PyTorch warns unless its default window is spelled out."""
    if options.get("window") is not None:
        return options
    return options | {"window": x.real.new_ones(options.get("win_length") or options["n_fft"])}


def stft(x: Tensor, **options: Any) -> Tensor:
    return torch.stft(x, **_windowed(x, options), return_complex=True)


def istft(x: Tensor, **options: Any) -> Tensor:
    return torch.istft(x, **_windowed(x, options))


@fused
def snake(x: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
    return x + (alpha[:, None] * x).sin().square() / beta[:, None]


def _transducer_loss(logits: Tensor, target: list[int], blank: int) -> Tensor:
    logs, mass = logits.log_softmax(-1), {(0, 0): logits.new_zeros(())}
    for t, u in list(itertools.product(*map(range, logs.shape[:2])))[1:]:
        paths = [mass[t - 1, u] + logs[t - 1, u, blank]] if t else []
        paths += [mass[t, u - 1] + logs[t, u - 1, target[u - 1]]] if u else []
        # The gradient of a logsumexp of nothing but -inf is NaN.
        ways = torch.stack(paths)
        mass[t, u] = ways[0] if ways.isneginf().all() else ways.logsumexp(0)
    return -(mass[len(logs) - 1, logs.shape[1] - 1] + logs[-1, -1, blank])


def rnnt_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    *,
    blank: int = 0,
    reduction: str = "mean",
) -> Tensor:
    samples = zip(logits, targets.tolist(), logit_lengths.tolist(), target_lengths.tolist(), strict=True)
    losses = torch.stack(
        [
            _transducer_loss(x.narrow(0, 0, t).narrow(1, 0, u + 1), target, blank)
            for x, target, t, u in samples
        ]
    )
    return {"none": losses, "sum": losses.sum(), "mean": losses.mean()}[reduction]


OPS: dict[str, Callable[..., Any]] = {kernel.__name__: kernel for kernel in (stft, istft, snake, rnnt_loss)}
