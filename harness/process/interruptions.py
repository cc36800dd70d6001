"""An exception from a signal handler, such as a timeout, may arrive at any line of a check.

It must not be taken for the kernel's own, and the global state that it catches half set must be put right.
"""

import contextlib
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import takewhile
from typing import Any, TypeVar

import numpy as np
import torch

from harness import torch_private

Value = TypeVar("Value")
_SIGNALS = [
    getattr(signal, f"SIG{name}")
    for name in "ALRM VTALRM PROF INT TERM HUP USR1 USR2 XCPU".split()
    if hasattr(signal, f"SIG{name}")
]


class _Interrupted(BaseException):
    """Passes every `except Exception` on its way out. Its arguments are the frames that were running."""


def signal_safe(work: Callable[[], Value]) -> Value:
    __tracebackhide__ = True
    raised: list[BaseException] = []
    with ExitStack() as handlers, ExitStack() as repairs:
        _note_global_state(repairs)
        for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if callable(handler := signal.getsignal(number)):
                handlers.callback(signal.signal, number, handler)
                signal.signal(number, partial(_handle, handler, raised))
        try:
            value = work()
        except BaseException as error:
            if not raised:
                repairs.pop_all()
                raise
            _close_contexts(error)
        if not raised:
            repairs.pop_all()
            return value
    raise raised[0]


def _handle(handler: Any, raised: list[BaseException], number: int, frame: Any) -> None:
    try:
        handler(number, frame)
    except BaseException as error:
        raised.append(error)
        # A traceback leaves out a frame that was just returning.
        stack = (outer for outer, _ in traceback.walk_stack(frame))
        inside = takewhile(lambda outer: outer.f_code is not signal_safe.__code__, stack)
        raise _Interrupted(*inside) from error


def _close_contexts(error: BaseException | None) -> None:
    """A context that was being entered or left would otherwise end whenever it is collected."""
    while error is not None:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        for frame in (*error.args, *frames) if isinstance(error, _Interrupted) else frames:
            if frame.f_code.co_filename == contextlib.__file__:
                for local in list(frame.f_locals.values()):
                    # Most locals are no context, and closing one may run the user's code.
                    with contextlib.suppress(Exception):
                        (local if isinstance(local, ExitStack) else local.gen).close()
        error = error.__context__ if error.__context__ is not error.__cause__ else None


def _note_global_state(repairs: ExitStack) -> None:
    repairs.enter_context(warnings.catch_warnings())
    repairs.callback(np.seterr, **np.geterr())
    repairs.callback(sys.settrace, sys.gettrace())
    _note_depth(repairs, torch_private.function_stack_length, torch_private.pop_function_mode)
    repairs.callback(torch.set_default_dtype, torch.get_default_dtype())
    repairs.callback(torch.set_grad_enabled, torch.is_grad_enabled())
    for kind in ("cpu", "cuda"):
        repairs.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
    repairs.callback(
        torch_private.set_deterministic_algorithms,
        torch.are_deterministic_algorithms_enabled(),
        warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    flags = torch.backends.cuda
    for kernel in ("flash", "mem_efficient", "math", "cudnn"):
        repairs.callback(getattr(flags, f"enable_{kernel}_sdp"), getattr(flags, f"{kernel}_sdp_enabled")())
    _note_depth(repairs, torch_private.dispatch_stack_length, torch_private.pop_dispatch_mode)
    _note_depth(repairs, torch_private.dual_level, torch.autograd.forward_ad.exit_dual_level)


def _note_depth(repairs: ExitStack, depth: Callable[[], int], pop: Callable[[], Any]) -> None:
    """For one of torch's stacks: whatever is pushed from now on will be popped."""
    before = depth()

    @repairs.callback
    def unwind() -> None:
        for _ in range(depth() - before):
            pop()
