"""The clean process: it runs the ops that it is sent. As a script, it must import nothing but torch."""

import io
import os
import pickle
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import torch


class _Pickler(pickle.Pickler):
    """Sends a tensor's elements alone, where torch would send the whole buffer of a view."""

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return None
        elements = torch.empty(value.numel(), dtype=value.dtype)
        elements.view(value.shape).copy_(value.detach())
        return value.dtype, tuple(value.shape), bytearray(elements.view(torch.uint8).numpy())


class Unpickler(pickle.Unpickler):
    def persistent_load(self, sent: Any) -> torch.Tensor:
        dtype, shape, data = sent
        return (
            torch.frombuffer(data, dtype=dtype).view(shape).clone()
            if data
            else torch.empty(shape, dtype=dtype)
        )


def packed(message: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(message)
    return buffer.getvalue()


def tensors_at(keys: Sequence[int | str], args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Those in the arguments of these positions and keywords."""
    values = map((dict(enumerate(args)) | kwargs).get, keys)  # type: ignore[arg-type]
    tensors = (each for value in values for each in (value if isinstance(value, list | tuple) else [value]))
    return [each for each in tensors if each is not None]


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        name, args, kwargs, written, default_dtype = Unpickler(sys.stdin.buffer).load()
        torch.set_default_dtype(default_dtype)
        try:
            namespace, packet, overload = name.split(".")
            op = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
            answer = packed((None, op(*args, **kwargs), tensors_at(written, args, kwargs)))
        except Exception as error:
            answer = packed((str(error) or type(error).__name__, None, None))
        answers.write(answer)
        answers.flush()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    _serve()
