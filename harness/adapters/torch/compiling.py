"""Functions that use `torch.compile`. Nothing here imports the compiler: without it, nothing is compiled."""

import copy
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import CodeType
from typing import Any

import torch

from harness import torch_private
from harness.adapters.torch.captures import Captures

# Past its limit of recompilations, which is 8, a function silently runs uncompiled.
_LIMITS = {"recompile_limit": 4096, "accumulated_recompile_limit": 4096}
_entered: list[None] = []


def is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def is_compiled(fn: Any) -> bool:
    """Whether it is, or holds, the result of `torch.compile`."""
    if not is_loaded():
        return False
    holdings = Captures(fn)
    wrapped = (*holdings.functions, *(each.forward for each in holdings.modules))
    return any(hasattr(each, "_torchdynamo_orig_callable") for each in wrapped) or any(
        each._compiled_call_impl for each in holdings.modules
    )


def eagerly() -> AbstractContextManager[Any]:
    """For a reference, whose ops must be seen one by one."""
    return torch.compiler.set_stance("force_eager") if is_loaded() else nullcontext()  # type: ignore[return-value]


def would_give_up() -> bool:
    """A function that is once called under a dispatch mode or under vmap may never be compiled again."""
    return is_loaded() and bool(
        torch_private.dispatch_stack_length() or torch_private.functorch_transforms_active()
    )


@contextmanager
def always_compiling() -> Iterator[None]:
    """Compiled code runs on every variant, and afterwards the variants count against no limit."""
    with ExitStack() as stack:
        if is_loaded() and not _entered:
            stack.callback(_entered.clear)
            _entered.append(None)
            stack.enter_context(torch_private.dynamo_config.patch(_LIMITS))
            # A backward that reuses its saved buffers cannot be called twice.
            stack.enter_context(torch_private.functorch_config.patch(donated_buffer=False))
            compiled: list[CodeType] = []
            stack.callback(_forget, compiled, copy.deepcopy(dict(torch_private.get_code_state())))
            stack.enter_context(torch_private.register_bytecode_hook(lambda code, _: compiled.append(code)))
        yield


def _forget(compiled: list[CodeType], sizes_seen: dict[Any, Any]) -> None:
    """The compiler also remembers which sizes have varied, and would go on treating them as dynamic."""
    for code in compiled:
        torch_private.remove_from_cache(code)
    if compiled:
        torch_private.get_code_state().clear()
        torch_private.get_code_state().update(sizes_seen)
