"""Catching what no dispatch mode sees: Functions, Triton kernels, compiled regions, checkpoints, pointers."""

import ctypes
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from harness import torch_private
from harness.adapters.signatures import positional_names
from harness.auditing.compiled import CompiledRegion
from harness.auditing.custom_calls import ObservedCall
from harness.auditing.custom_kernel import Code
from harness.auditing.reading import unobserved
from harness.auditing.schemas import Given, Schema, tensors_in
from harness.auditing.watchers import Watchers
from harness.oracles.autograd_graph import is_custom

_COMPILED_GRAPHS = "torch._functorch._aot_autograd"
# Torch's own Functions that only arrange for other calls, which are seen one by one.
_TRANSPARENT = (
    "torch.utils.checkpoint",
    "torch.nn.modules._functions",
    "torch.nn.parallel",
    "torch.distributed",
    # The gradient of a Dirichlet draw is that of its distribution, and comes from an ATen op.
    "torch.distributions",
    _COMPILED_GRAPHS,
    "torch.cuda.graphs",
    "torch.xpu.graphs",
)
_FOR_CUSTOM_OP = "GeneratedBackwardFor_"
_POINTERS = ("data_ptr", "const_data_ptr", "numpy", "__dlpack__")


def _uncompiled(function: Callable[..., Any]) -> Any:
    """The compiler leaves its frame alone, and goes on with the frames that it calls."""
    torch_private.eval_frame.skip_code(function.__code__)
    return function


def _name_result(frame: Any) -> None:
    """In torch 2.10 the wrapper ends in `return fn(...)`. Have this one call leave a variable `result`."""
    fn = frame.f_locals["fn"]

    @_uncompiled
    def rebind(value: Any) -> None:
        frame.f_locals["fn"] = value
        if sys.version_info < (3, 13):
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)

    @_uncompiled
    def naming(*args: Any, **kwargs: Any) -> Any:
        rebind(fn)
        frame.f_locals["result"] = result = fn(*args, **kwargs)
        return result

    rebind(naming)


class Interceptor:
    def __init__(self, watchers: Watchers) -> None:
        self._watchers, self._scheduler = watchers, watchers.scheduler
        # Closing it puts torch back as it was.
        self.patches = ExitStack()
        self._torch_is_patched = self._pointers_are_patched = False
        # While autograd is about to record a custom op: the call, once the op has been seen.
        self._awaited: list[ObservedCall] | None = None
        self._region: CompiledRegion | None = None
        self._interruption: BaseException | None = None

    def interrupt(self, error: BaseException) -> None:
        """Raise it now or, inside a compiled region, as soon as that has been judged."""
        if not self._region:
            raise error
        self._interruption = error

    def _patch(self, owner: Any, name: str, replacement: Any) -> None:
        self.patches.enter_context(patch.object(owner, name, replacement))

    def patch_torch(self) -> None:
        """This imports the compiler and so Triton, which a script may have yet to configure."""
        if self._torch_is_patched:
            return
        self._torch_is_patched, applied = True, torch.compiler.disable(self._apply)

        @_uncompiled
        def apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
            return applied(cls, args, kwargs)

        # `Function.apply` calls this one, so that an alias such as `f = Op.apply` is seen too.
        self._patch(torch_private.FunctionBase, "apply", classmethod(apply))
        self._patch_compiled_regions()
        if triton := sys.modules.get("triton.runtime.jit"):
            with_grid = triton.KernelInterface.__getitem__

            def launcher(kernel: Any, grid: Any) -> Any:
                return partial(self._launch, kernel, with_grid(kernel, grid))

            self._patch(triton.KernelInterface, "__getitem__", launcher)
        self._patch_checkpoint(torch_private.CheckpointHook, self._watchers.recomputation.saving)
        self._patch_checkpoint(torch_private.RecomputationHook, self._watchers.recomputation.saving_again)

    def _patch_checkpoint(self, kind: Any, watcher: Callable[[Any], Callable[[torch.Tensor], None]]) -> None:
        initialize = kind.__init__

        @torch.compiler.disable
        def initializing(hooks: Any, frame: Any, *rest: Any) -> None:
            initialize(hooks, frame, *rest)
            if self._watchers.is_ours:
                saw, pack = watcher(frame), hooks.pack_hook
                hooks.pack_hook = torch.compiler.disable(lambda tensor: saw(tensor) or pack(tensor))

        self._patch(kind, "__init__", initializing)

    def _patch_pointers(self) -> None:
        """Tell the custom code that is running of each tensor whose pointer is handed out."""
        if self._pointers_are_patched:
            return
        self._pointers_are_patched, running = True, self._watchers.running

        @torch.compiler.disable
        def exposed(tensor: torch.Tensor) -> None:
            is_the_steps = running and not (self._scheduler.is_own_thread() or torch_private.is_unobserved())
            if is_the_steps and not self._watchers.met_a_capture():
                with unobserved():
                    for effects in running:
                        effects.exposed(tensor)

        def exposing(method: Callable[..., Any]) -> Callable[..., Any]:
            @_uncompiled
            def expose(tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
                exposed(tensor)
                return method(tensor, *args, **kwargs)

            return expose

        for name in _POINTERS:
            if hasattr(torch.Tensor, name):
                self._patch(torch.Tensor, name, exposing(getattr(torch.Tensor, name)))

    def _patch_compiled_regions(self) -> None:
        switch = torch_private.set_eval_frame
        # By the frame of each wrapper that is running: whether it began a region.
        began: dict[Any, bool] = {}

        @_uncompiled
        def switching(callback: Any) -> Any:
            """A compiled function's wrapper calls this twice, both times while the compiler is off."""
            frame = sys._getframe(1)
            if frame in began:
                try:
                    if began.pop(frame):
                        self._leave_region(frame.f_locals)
                finally:
                    switch(callback)
                return None
            if frame.f_code.co_name == "compile_wrapper" and "cleanups" in frame.f_locals:
                began[frame] = callback is not None and self._enter_region(frame.f_locals)
                if began[frame] and "result" not in frame.f_code.co_varnames:
                    _name_result(frame)
            return switch(callback)

        self._patch(torch_private.eval_frame, "_maybe_set_eval_frame", switching)

    def _enter_region(self, variables: dict[str, Any]) -> bool:
        """`variables` are those of the compiled function's wrapper."""
        fn, compile, args, kwargs = (variables[name] for name in ("fn", "self", "args", "kwargs"))
        self._watchers.note_thread("a compiled region")
        # One that a Function calls is part of that call, whose reruns in float64 are eager.
        in_function = self._watchers.running and not torch.is_grad_enabled()
        if not self._watchers.is_ours or self._region or in_function:
            return False
        self._patch_pointers()
        with unobserved():
            self._watchers.collectives.touched([args, kwargs])
        self._region = CompiledRegion(self._watchers, fn, compile, args, kwargs)
        return True

    def _leave_region(self, variables: dict[str, Any]) -> None:
        region, self._region = self._region, None
        assert region
        region.finish("result" in variables, variables.get("result"))
        interruption, self._interruption = self._interruption, None
        if interruption:
            raise interruption

    def _observe(self, code: Code, args: Any, kwargs: Given) -> ObservedCall:
        self._patch_pointers()
        with unobserved():
            self._watchers.collectives.touched([args, kwargs])
            self._watchers.unseen.accounted_for([args, kwargs])
        return ObservedCall(self._watchers, code)

    def _is_part_of_another(self, label: str) -> bool:
        """Whether the call needs no verdict of its own, as the code that made it has one."""
        node, watchers = torch_private.current_autograd_node(), self._watchers
        module = torch_private.forward_class(node).__module__ if is_custom(node) else ""
        native = node is not None and torch_private.sequence_nr(node) in watchers.unseen.native_nodes
        inside = bool(watchers.running) or module.startswith(_COMPILED_GRAPHS) or native
        return inside and self._scheduler.choices.reference(label) is None

    def op(self, schema: Schema, args: Any, kwargs: Given, run: Callable[[], Any]) -> Any:
        """A custom op, or an ATen op that was given a reference."""
        awaited, self._awaited = self._awaited, None
        if awaited is None and self._is_part_of_another(schema.label):
            return run()
        op, has = schema.op, partial(torch_private.has_kernel_for_key, schema.op.name())
        sources = torch_private.custom_op_definition(op)
        # Its backward is written in C++.
        native = (
            not (awaited is not None or op.namespace == "aten" or sources or self._watchers.running)
            and any(tensor.requires_grad for tensor in tensors_in([args, kwargs]))
            and any(map(has, ("Autograd", "AutogradCPU", "AutogradCUDA")))
        )
        written = [name if name in kwargs else schema.names.index(name) for name in schema.written]
        call = self._observe(Code(schema.label, op, schema.names, written, None, sources), args, kwargs)
        returned = call.forward(args, kwargs, run, differentiable=awaited is not None or native)
        if awaited is not None:
            awaited.append(call)
        elif native:
            self._watchers.unseen.native_nodes.add(torch_private.next_sequence_nr() - 1)
            call.judge_unseen_backward()
        return returned

    def _apply(self, function: Any, args: Any, kwargs: Any) -> Any:
        apply, name = super(torch_private.FunctionBase, function).apply, function.__name__  # type: ignore[misc]
        run = partial(apply, *args, **kwargs)
        if not self._watchers.is_ours:
            self._scheduler.note_call(function)
            self._watchers.note_thread(name)
            return run()
        if function is torch_private.CheckpointFunction:
            return apply(self._watchers.recomputation.reentrant(args[0]), *args[1:], **kwargs)
        traced = self._region and function.__module__.startswith("torch._functorch")
        if traced or function.__module__.startswith(_TRANSPARENT):
            return run()
        if not issubclass(function, torch.autograd.Function) or torch_private.functorch_is_active():
            self._scheduler.leave_out(name, "it runs under a torch.func transform")
            return run()
        if name.startswith(_FOR_CUSTOM_OP):
            self._awaited = calls = list[ObservedCall]()
            try:
                returned = run()
            finally:
                self._awaited = None
        else:
            calls = [self._observe(Code.of_function(function, len(args)), args, kwargs)]
            returned = calls[0].forward(args, kwargs, run, differentiable=torch.is_grad_enabled())
        for call in calls:
            call.await_backward(returned)
        return returned

    def _launch(self, kernel: Any, launch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A Triton kernel. Outside a Function or a custom op it is judged by itself."""
        while hasattr(kernel, "fn"):
            kernel = kernel.fn
        self._scheduler.note_call(kernel.__name__)
        if not self._watchers.is_ours or self._is_part_of_another(kernel.__name__):
            return launch(*args, **kwargs)
        call = self._observe(Code(kernel.__name__, launch, positional_names(len(args), kernel)), args, kwargs)
        return call.forward(args, kwargs, partial(launch, *args, **kwargs), differentiable=False)
