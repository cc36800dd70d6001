"""The adaptations that many bindings share."""

from collections.abc import Callable
from typing import Any

import paddle

# A dynamic tensor or a value of a static program.
Tensor = Any
Binding = Callable[..., Any]


def renamed(function: Binding, **paddle_names: str) -> Binding:
    """`function` under the catalogue's keywords. Unless told otherwise, `dim` is Paddle's `axis`."""
    names = {"dim": "axis"} | paddle_names

    def binding(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **{names.get(key, key): value for key, value in kwargs.items()})

    return binding


def same_names(namespace: Any, names: str) -> dict[str, Binding]:
    """Bindings for ops that Paddle calls as the catalogue does, `axis` aside."""
    return {name: renamed(getattr(namespace, name)) for name in names.split()}


def unsupported_if(condition: bool, feature: str) -> None:
    """For a valid call that Paddle's op, by design, does not take."""
    if condition:
        raise NotImplementedError(f"Paddle's op does not take {feature}")


def refuse_if(condition: bool, what: str) -> None:
    """For a call that the catalogue's op refuses, but to which Paddle's gives a meaning by design."""
    if condition:
        raise ValueError(f"the op does not take {what}")


def along_an_axis(function: Binding) -> Binding:
    """`function`, which unlike PyTorch's does not lend a 0-dim tensor an axis."""

    def binding(x: Tensor, **kwargs: Any) -> Any:
        unsupported_if(x.ndim == 0, "a 0-dim tensor")
        return function(x, **kwargs)

    return binding


def batched(function: Binding, rank: int) -> Binding:
    """`function`, which wants `rank` axes, also for an input without the batch axis."""

    def binding(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if x.ndim != rank - 1:
            return function(x, *args, **kwargs)
        result = function(x.unsqueeze(0), *args, **kwargs)
        return (
            [output.squeeze(0) for output in result]
            if isinstance(result, tuple | list)
            else result.squeeze(0)
        )

    return binding


def broadcasting(function: Binding) -> Binding:
    """`function`, which wants its tensors in one shape."""
    return lambda *tensors, **kwargs: function(*broadcast(*tensors), **kwargs)


def broadcast(*tensors: Tensor) -> list[Tensor]:
    shape = paddle.broadcast_shapes(*(tensor.shape for tensor in tensors))
    return [expanded(tensor, shape) for tensor in tensors]


def expanded(tensor: Tensor, shape: Any) -> Tensor:
    return tensor if list(tensor.shape) == list(shape) else tensor.broadcast_to(shape)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | complex)


def tensor_like(value: Any, other: Tensor) -> Tensor:
    """A plain number as a 0-dim tensor of `other`'s dtype, for an op that takes tensors only."""
    return paddle.full([], value, other.dtype) if is_number(value) else value


def is_integral(tensor: Tensor) -> bool:
    return not (paddle.is_floating_point(tensor) or paddle.is_complex(tensor))


def floating(value: Any) -> Any:
    """An integer tensor in the dtype that PyTorch promotes it to, where Paddle keeps or refuses it."""
    return value.astype("float32") if not is_number(value) and is_integral(value) else value
