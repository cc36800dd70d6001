"""Optimizer steps: the fused kernels, and `torch.optim`'s own code on the foreach kernels."""

from collections.abc import Callable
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
    params: Tensors,
    grads: Tensors,
    means: Tensors,
    squares: Tensors,
    peaks: Tensors,
    steps: Tensors,
    **options: Any,
) -> Tensors:
    torch._fused_adam_(params, grads, means, squares, peaks, [each.float() for each in steps], **options)
    return params + means + squares + peaks


def fused_adamw(
    params: Tensors,
    grads: Tensors,
    means: Tensors,
    squares: Tensors,
    peaks: Tensors,
    steps: Tensors,
    **options: Any,
) -> Tensors:
    torch._fused_adamw_(params, grads, means, squares, peaks, [each.float() for each in steps], **options)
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
    earlier = [each.float().cpu() - 1 for each in steps]
    adam(params, grads, means, squares, peaks, earlier, foreach=True, **options)
    return params + means + squares + peaks


def foreach_adamw(*tensors: Tensors, **options: Any) -> Tensors:
    return foreach_adam(*tensors, decoupled_weight_decay=True, **options)


OPS: dict[str, Callable[..., Any]] = {
    "fused_sgd": fused_sgd,
    "foreach_sgd": foreach_sgd,
    "fused_adam": fused_adam,
    "fused_adamw": fused_adamw,
    "foreach_adam": foreach_adam,
    "foreach_adamw": foreach_adamw,
}
