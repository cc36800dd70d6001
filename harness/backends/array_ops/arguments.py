"""PyTorch's arguments and conventions, for the bindings of every family."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

Tensor = Any
Namespace = Any
Binding = Callable[..., Any]
Bindings = dict[str, Binding]
Sizes = int | Sequence[int]


def require(holds: object, message: str) -> None:
    """Refuse an argument that the framework never gets to see, or gives a meaning of its own."""
    if not holds:
        raise ValueError(message)


def is_whole(x: Tensor) -> bool:
    xp = x.__array_namespace__()
    return not xp.issubdtype(x.dtype, xp.inexact)


def in_float32(composite: Binding) -> Binding:
    """For an op that the framework lacks: compose it as a fused kernel would, rounding to half only once."""

    @functools.wraps(composite)
    def binding(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        xp = x.__array_namespace__()
        halves = xp.float16, xp.bfloat16

        def widened(value: Any) -> Any:
            return value.astype(xp.float32) if hasattr(value, "dtype") and value.dtype in halves else value

        if x.dtype not in halves:
            return composite(x, *args, **kwargs)
        options = {key: widened(value) for key, value in kwargs.items()}
        return composite(widened(x), *map(widened, args), **options).astype(x.dtype)

    return binding


def per_channel(parameter: Tensor, x: Tensor) -> Tensor:
    """A vector, shaped to run along axis 1 of `x`."""
    require(parameter.shape == x.shape[1:2], f"{parameter.shape} does not fit the channels of {x.shape}")
    return parameter.reshape(parameter.size, *[1] * (x.ndim - 2))
