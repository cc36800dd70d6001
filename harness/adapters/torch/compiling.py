"""Functions that use `torch.compile`. Nothing here imports the compiler: without it, nothing is compiled."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType
from typing import Any

from harness import torch_private
from harness.adapters.torch.captures import Captures
from harness.oracles.native_run import compiler_is_loaded

# Past its limit of recompilations, which is 8, a function silently runs uncompiled.
_LIMITS = {"recompile_limit": 4096, "accumulated_recompile_limit": 4096}


def is_compiled(fn: Any) -> bool:
    """Whether it is, or holds, the result of `torch.compile`."""
    if not compiler_is_loaded():
        return False
    captures = Captures(fn)
    functions = (*captures.functions, *(module.forward for module in captures.modules))
    wrapped = any(hasattr(function, "_torchdynamo_orig_callable") for function in functions)
    return wrapped or any(module._compiled_call_impl for module in captures.modules)


def would_give_up() -> bool:
    """A function that is once called under a dispatch mode or under vmap may never be compiled again."""
    return compiler_is_loaded() and bool(
        torch_private.dispatch_stack_length() or torch_private.functorch_is_active()
    )


@contextmanager
def always_compiling() -> Iterator[None]:
    """Compiled code runs on every variant, and afterwards the variants count against no limit."""
    with ExitStack() as stack:
        if compiler_is_loaded() and torch_private.dynamo_config.recompile_limit != _LIMITS["recompile_limit"]:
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
