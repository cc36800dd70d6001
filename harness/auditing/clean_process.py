"""Stock PyTorch's CPU kernels, in a process where nobody has overridden them.

Run as a script, this file is that process. It must import nothing but torch.
"""

import atexit
import io
import os
import pickle
import re
import subprocess
import sys
import warnings
from functools import cache, lru_cache
from typing import Any

import torch

_FOREIGN = re.compile(r"^(CPU|Composite\w+\[alias\]): registered at (?!.*(ATen|csrc.jit))", re.MULTILINE)


def has_overrides() -> bool:
    """Whether some ATen op has a CPU kernel that is not PyTorch's. Any stock kernel may call that op."""
    return _has_overrides(frozenset(torch.library._impls), len(sys.modules), len(torch.ops.loaded_libraries))


@lru_cache(1)
def _has_overrides(*_what_registers_kernels: Any) -> bool:
    names = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    return any(_FOREIGN.search(torch._C._dispatch_dump(name)) for name in names)


def call(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`op(*args, **kwargs)`, with what it overwrites copied back."""
    process = _process(os.getpid())
    assert process.stdin and process.stdout
    try:
        process.stdin.write(_packed((str(op), args, kwargs, torch.get_default_dtype())))
        process.stdin.flush()
        error, result, written = _Unpickler(process.stdout).load()
    except (OSError, EOFError, pickle.UnpicklingError):
        _process.cache_clear()
        raise RuntimeError(f"the clean process died in {op}") from None
    if error:
        raise RuntimeError(error)
    own = [
        ours.resize_(theirs.shape).copy_(theirs) for ours, theirs in zip(_written(op, args, kwargs), written)
    ]
    if own and op._schema.returns and all(each.alias_info for each in op._schema.returns):
        return own[0] if len(own) == 1 else tuple(own)
    return result


class _Pickler(pickle.Pickler):
    """Sends a tensor's elements alone, where torch would send the whole buffer of a view."""

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return None
        elements = torch.empty(value.numel(), dtype=value.dtype)
        elements.view(value.shape).copy_(value.detach())
        return value.dtype, tuple(value.shape), bytearray(elements.view(torch.uint8).numpy())


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, sent: Any) -> torch.Tensor:
        dtype, shape, data = sent
        return (
            torch.frombuffer(data, dtype=dtype).view(shape).clone()
            if data
            else torch.empty(shape, dtype=dtype)
        )


def _packed(message: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(message)
    return buffer.getvalue()


def _written(op: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    arguments = op._schema.arguments
    given = dict(zip((each.name for each in arguments), args)) | kwargs
    values = [given.get(each.name) for each in arguments if each.is_write]
    tensors = (each for value in values for each in (value if isinstance(value, list | tuple) else [value]))
    return [each for each in tensors if each is not None]


@cache
def _process(_owner: int) -> "subprocess.Popen[bytes]":
    environment = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    pipe = subprocess.PIPE
    # In a session of its own, Ctrl-C does not reach it. It ends when its input does.
    process = subprocess.Popen(
        [sys.executable, "-P", __file__], stdin=pipe, stdout=pipe, env=environment, start_new_session=True
    )
    atexit.register(_stop, process)
    return process


def _stop(process: "subprocess.Popen[bytes]") -> None:
    with process:
        process.kill()


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):  # type: ignore[attr-defined]
        name, args, kwargs, default_dtype = _Unpickler(sys.stdin.buffer).load()
        torch.set_default_dtype(default_dtype)
        try:
            namespace, packet, overload = name.split(".")
            op = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
            answer = _packed((None, op(*args, **kwargs), _written(op, args, kwargs)))
        except Exception as error:
            answer = _packed((str(error) or type(error).__name__, None, None))
        answers.write(answer)
        answers.flush()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    _serve()
