"""PyTorch's arguments as tinygrad takes them, for the bindings of every family."""

from typing import Any

from tinygrad import Tensor

from harness.backends.array_ops.arguments import Binding, Bindings

_LONGEST_UNROLLED = 64


def lacking(asked: object, what: str) -> None:
    if asked:
        raise NotImplementedError(f"tinygrad has no {what}")


def unrolled_over(length: int, op: str) -> None:
    """For an op whose graph grows with an axis. The item then shows as unsupported, and does not time out."""
    if length > _LONGEST_UNROLLED:
        raise NotImplementedError(f"tinygrad's {op} of {length} elements takes too long to compile")


def method(name: str, /, **renamed: str) -> Binding:
    """`Tensor`'s method, where `renamed` gives its name for each keyword that PyTorch spells differently."""

    def binding(*args: Any, **options: Any) -> Any:
        return getattr(Tensor, name)(*args, **{renamed.get(key, key): options[key] for key in options})

    return binding


def methods(names: str, /, **renamed: str) -> Bindings:
    return {name: method(name, **renamed) for name in names.split()}
