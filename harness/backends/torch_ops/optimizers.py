"""Optimizer steps: the fused kernels, and `torch.optim`'s own code on the foreach kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.optim.adam import adam
from torch.optim.sgd import sgd

Tensors = list[torch.Tensor]


def fused_sgd(params: Tensors, grads: Tensors, buffers: Tensors, **options: Any) -> Tensors:
    torch._fused_sgd_(params, grads, buffers, **options)
    return params + buffers


def foreach_sgd(
    params: Tensors, grads: Tensors, buffers: Tensors, *, is_first_step: bool, **options: Any
) -> Tensors:
    given: list[Any] = [None] * len(params) if is_first_step or not buffers else buffers
    sgd(params, grads, given, foreach=True, **options)
    return params + (given if buffers else [])


def fused_adam(
    kernel: Callable[..., None],
    params: Tensors,
    grads: Tensors,
    means: Tensors,
    squares: Tensors,
    peaks: Tensors,
    steps: Tensors,
    **options: Any,
) -> Tensors:
    kernel(params, grads, means, squares, peaks, [step.float() for step in steps], **options)
    return params + means + squares + peaks


def foreach_adam(
    params: Tensors,
    grads: Tensors,
    means: Tensors,
    squares: Tensors,
    peaks: Tensors,
    steps: Tensors,
    **options: Any,
) -> Tensors:
    # This form counts the step itself.
    earlier = [step.float().cpu() - 1 for step in steps]
    adam(params, grads, means, squares, peaks, earlier, foreach=True, **options)
    return params + means + squares + peaks


OPS: dict[str, Callable[..., Any]] = {
    "fused_sgd": fused_sgd,
    "foreach_sgd": foreach_sgd,
    "fused_adam": partial(fused_adam, torch._fused_adam_),
    "fused_adamw": partial(fused_adam, torch._fused_adamw_),
    "foreach_adam": foreach_adam,
    "foreach_adamw": partial(foreach_adam, decoupled_weight_decay=True),
}
