"""Torch's global hooks, for as long as a run is watched."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as modules
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from harness import torch_private

Hook = Callable[..., Any]


@contextmanager
def installed(made: Hook, enter: Hook, leave: Hook, before_step: Hook, after_step: Hook) -> Iterator[None]:
    """`made` is told of each new module. None is called for another thread, or in a data loader's worker."""
    home = os.getpid(), threading.get_ident()

    def of_this_run(hook: Hook) -> Hook:
        @torch.compiler.disable
        def guarded(*args: Any) -> Any:
            # A device's backward has a thread of its own.
            in_backward = torch_private.current_graph_task_id() != -1
            is_home = os.getpid() == home[0] and (in_backward or threading.get_ident() == home[1])
            return hook(*args) if is_home else None

        return guarded  # type: ignore[no-any-return]

    def unless_compiled(hook: Hook) -> Hook:
        """It would break the graph."""
        guarded = of_this_run(hook)

        def skipped(*args: Any) -> None:
            if not torch.compiler.is_compiling():
                guarded(*args)

        return skipped

    on_made = unless_compiled(lambda module, *_: made(module))
    with ExitStack() as stack:
        stack.enter_context(modules.register_module_module_registration_hook(on_made))
        stack.enter_context(modules.register_module_parameter_registration_hook(on_made))
        stack.enter_context(modules.register_module_forward_pre_hook(unless_compiled(enter)))
        stack.enter_context(modules.register_module_forward_hook(unless_compiled(leave), always_call=True))
        stack.enter_context(register_optimizer_step_pre_hook(of_this_run(before_step)))
        stack.enter_context(register_optimizer_step_post_hook(of_this_run(after_step)))
        stack.enter_context(_noticing_copies(on_made))
        yield


@contextmanager
def _noticing_copies(made: Hook) -> Iterator[None]:
    """`copy.deepcopy` of a model registers nothing. The compiler wraps this method too, and for good."""
    listeners, inner = [made], nn.Module.__setstate__

    def set_state(module: nn.Module, state: Any) -> None:
        inner(module, state)
        for listener in listeners:
            listener(module)

    nn.Module.__setstate__ = set_state  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        listeners.clear()
        if nn.Module.__setstate__ is set_state:
            nn.Module.__setstate__ = inner  # type: ignore[method-assign]
