"""Seeing what no dispatch mode does: Functions, compiled regions, Triton, checkpoints, pointers, threads."""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from harness import torch_private

if TYPE_CHECKING:
    from harness.auditing.recorder import Recorder

_POINTERS = ("data_ptr", "const_data_ptr", "numpy", "__dlpack__")


def _uncompiled(function: Callable[..., Any]) -> Any:
    """The compiler leaves its frame alone, and goes on with the frames that it calls."""
    torch_private.eval_frame.skip_code(function.__code__)
    return function


def patch_torch(recorder: "Recorder", stack: ExitStack) -> None:
    """This imports the compiler and so Triton, which a script may have yet to configure."""
    for each in (_functions, _compiled_regions, _triton, _checkpoints):
        each(recorder, stack)


def _functions(recorder: "Recorder", stack: ExitStack) -> None:
    applied = torch.compiler.disable(recorder.custom.apply)

    @_uncompiled
    def apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return applied(cls, args, kwargs)

    # `Function.apply` calls this one, so that an alias such as `f = Op.apply` is seen too.
    stack.enter_context(patch.object(torch_private.FunctionBase, "apply", classmethod(apply)))


def _compiled_regions(recorder: "Recorder", stack: ExitStack) -> None:
    switch = torch_private.set_eval_frame
    # By the frame of each wrapper that is running: what to call at its end.
    endings: dict[Any, Any] = {}

    @_uncompiled
    def switching(callback: Any) -> Any:
        """A compiled function's wrapper calls this twice, both times while the compiler is off."""
        frame = sys._getframe(1)
        if frame.f_code.co_name != "compile_wrapper":
            return switch(callback)
        if frame in endings:
            try:
                if region := endings.pop(frame):
                    recorder.custom.leave_region(
                        region, "result" in frame.f_locals, frame.f_locals.get("result")
                    )
            finally:
                switch(callback)
            return None
        own = frame.f_locals
        if "cleanups" in own:
            endings[frame] = callback is not None and recorder.custom.enter_region(
                own["fn"], own["self"], own["args"], own["kwargs"]
            )
        return switch(callback)

    stack.enter_context(patch.object(torch_private.eval_frame, "_maybe_set_eval_frame", switching))


def _triton(recorder: "Recorder", stack: ExitStack) -> None:
    if triton := sys.modules.get("triton.runtime.jit"):
        with_grid = triton.KernelInterface.__getitem__

        def launcher(kernel: Any, grid: Any) -> Any:
            return partial(recorder.custom.launch, kernel, with_grid(kernel, grid))

        stack.enter_context(patch.object(triton.KernelInterface, "__getitem__", launcher))


def _checkpoints(recorder: "Recorder", stack: ExitStack) -> None:
    def watch(kind: Any, watcher: Callable[[Any], Callable[[torch.Tensor], None]]) -> None:
        initialize = kind.__init__

        @torch.compiler.disable
        def initializing(hooks: Any, frame: Any, *rest: Any) -> None:
            initialize(hooks, frame, *rest)
            if recorder.is_ours:
                saw, pack = watcher(frame), hooks.pack_hook
                hooks.pack_hook = torch.compiler.disable(lambda tensor: saw(tensor) or pack(tensor))

        stack.enter_context(patch.object(kind, "__init__", initializing))

    watch(torch_private.CheckpointHook, recorder.recomputation.saving)
    watch(torch_private.RecomputationHook, lambda frame: recorder.recomputation.saving_again(frame()))


def patch_pointers(recorder: "Recorder", stack: ExitStack) -> None:
    def exposing(method: Callable[..., Any]) -> Callable[..., Any]:
        @_uncompiled
        def expose(tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
            exposed(tensor)
            return method(tensor, *args, **kwargs)

        return expose

    exposed = torch.compiler.disable(recorder.custom.exposed)
    for name in _POINTERS:
        if hasattr(torch.Tensor, name):
            stack.enter_context(patch.object(torch.Tensor, name, exposing(getattr(torch.Tensor, name))))


def patch_steps(recorder: "Recorder", stack: ExitStack) -> None:
    """A backward, an optimizer's step and a module's forward, in whichever thread. Nothing is imported."""
    run_backward = torch_private.run_backward

    def _engine_run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
        return _without_compiler(recorder.backward)(partial(run_backward, roots, *args, **kwargs), roots)

    def hook(method: Callable[[Any], None], optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            _without_compiler(method)(optimizer)

    def profile(frame: Any, event: str, _: Any) -> None:
        if recorder.closed or recorder.is_judging:
            sys.setprofile(None)
        elif event == "call" and frame.f_code is torch_private.module_call.__code__:
            # A data loader's transforms are modules too, but have no parameters.
            module = frame.f_locals["self"]
            if next(module.parameters(), None) is not None:
                sys.setprofile(None)
                recorder.note_thread(f"the forward of {type(module).__name__}")

    stack.enter_context(patch.object(torch.autograd, "_engine_run_backward", _engine_run_backward))
    stack.enter_context(register_optimizer_step_pre_hook(partial(hook, recorder.before_step)))
    stack.enter_context(register_optimizer_step_post_hook(partial(hook, recorder.after_step)))
    if threading.getprofile() is None:
        threading.setprofile(profile)
        stack.callback(threading.setprofile, None)


def _without_compiler(function: Callable[..., Any]) -> Any:
    return torch.compiler.disable(function) if "torch._dynamo" in sys.modules else function
