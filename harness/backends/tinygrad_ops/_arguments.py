"""PyTorch's arguments as tinygrad takes them, for the bindings of every family."""

from typing import Any

from tinygrad import Tensor

from harness.backends.array_ops.arguments import Binding, Bindings


def lacking(asked: object, what: str) -> None:
    if asked:
        raise NotImplementedError(f"tinygrad has no {what}")


def method(name: str, /, **renamed: str) -> Binding:
    """`Tensor`'s method, where `renamed` gives its name for each keyword that PyTorch spells differently."""

    def binding(*args: Any, **options: Any) -> Any:
        return getattr(Tensor, name)(*args, **{renamed.get(key, key): options[key] for key in options})

    return binding


def methods(names: str, /, **renamed: str) -> Bindings:
    return {name: method(name, **renamed) for name in names.split()}
