"""Stock PyTorch's CPU kernels, in a process where nobody has overridden them."""

import atexit
import os
import pickle
import re
import subprocess
import sys
from functools import cache, lru_cache
from typing import Any

import torch

from harness import torch_private
from harness.auditing import clean_server

_FOREIGN = re.compile(r"^(CPU|Composite\w+\[alias\]): registered at (?!.*(ATen|csrc.jit))", re.MULTILINE)


def has_overrides() -> bool:
    """Whether some ATen op has a CPU kernel that is not PyTorch's. Any stock kernel may call that op."""
    return _has_overrides(
        frozenset(torch_private.python_kernels), len(sys.modules), len(torch.ops.loaded_libraries)
    )


@lru_cache(1)
def _has_overrides(*_what_registers_kernels: Any) -> bool:
    names = (name for name in torch_private.all_op_names() if name.startswith("aten::"))
    return any(_FOREIGN.search(torch_private.dispatch_dump(name)) for name in names)


def call(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`op(*args, **kwargs)`, with what it overwrites copied back."""
    process, schema = _process(os.getpid()), torch_private.schema_of(op)
    keys = [at if at < len(args) else each.name for at, each in enumerate(schema.arguments) if each.is_write]
    assert process.stdin and process.stdout
    try:
        process.stdin.write(clean_server.packed((str(op), args, kwargs, keys, torch.get_default_dtype())))
        process.stdin.flush()
        error, result, written = clean_server.Unpickler(process.stdout).load()
    except (OSError, EOFError, pickle.UnpicklingError):
        _process.cache_clear()
        raise RuntimeError(f"the clean process died in {op}") from None
    if error:
        raise RuntimeError(error)
    own = [
        ours.resize_(theirs.shape).copy_(theirs)
        for ours, theirs in zip(clean_server.tensors_at(keys, args, kwargs), written)
    ]
    if own and schema.returns and all(each.alias_info for each in schema.returns):
        return own[0] if len(own) == 1 else tuple(own)
    return result


@cache
def _process(_owner: int) -> "subprocess.Popen[bytes]":
    environment = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    pipe = subprocess.PIPE
    # In a session of its own, Ctrl-C does not reach it. It ends when its input does.
    process = subprocess.Popen(
        [sys.executable, "-P", clean_server.__file__],
        stdin=pipe,
        stdout=pipe,
        env=environment,
        start_new_session=True,
    )
    atexit.register(_stop, process)
    return process


def _stop(process: "subprocess.Popen[bytes]") -> None:
    with process:
        process.kill()
