"""A composition of PyTorch's ops that rounds as one fused kernel would."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def _is_floating(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compute in float32 at least, and give floating results the first argument's dtype."""

    @functools.wraps(function)
    def kernel(*tensors: Any, **options: Any) -> Any:
        dtype = tensors[0].dtype
        wide = torch.promote_types(dtype, torch.float32)
        result = function(*(x.to(wide) if _is_floating(x) else x for x in tensors), **options)
        if isinstance(result, tuple):
            return tuple(y.to(dtype) if _is_floating(y) else y for y in result)
        return result.to(dtype)

    return kernel
