"""Custom code as the step calls it: Functions, custom ops, Triton kernels and compiled regions."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from harness import torch_private
from harness.auditing import patches
from harness.auditing.compiled import CompiledRegion
from harness.auditing.reading import unobserved
from harness.auditing.schemas import Given, Schema, tensors_in
from harness.auditing.unit_code import Code
from harness.auditing.units import ObservedUnit, Watchers
from harness.auditing.verdicts import not_judged

if TYPE_CHECKING:
    from harness.auditing.recorder import Recorder

# Torch's own Functions that only arrange for other calls, which are seen one by one.
_TRANSPARENT = (
    "torch.utils.checkpoint",
    "torch.nn.modules._functions",
    "torch.nn.parallel",
    "torch.distributed",
    # The gradient of a Dirichlet draw is that of its distribution, and comes from an ATen op.
    "torch.distributions",
    "torch._functorch._aot_autograd",
)
_FOR_CUSTOM_OP = "GeneratedBackwardFor_"


class CustomCalls:
    def __init__(self, recorder: "Recorder", watchers: Watchers) -> None:
        self._recorder, self._watchers = recorder, watchers
        self._judge, self._running = watchers.judge, watchers.running
        # While autograd is about to record a custom op: the unit, once the op has been seen.
        self._awaited: list[ObservedUnit] | None = None
        # How many compiled regions are running.
        self.regions = 0
        self._interruption: BaseException | None = None

    def interrupt(self, error: BaseException) -> None:
        """Raise it now or, inside a compiled region, as soon as that has been judged."""
        if not self.regions:
            raise error
        self._interruption = error

    def _note_call(self, code: Any) -> None:
        if self._judge.is_own_thread():
            self._judge.called.add(code)

    def _unit(self, code: Code, arguments: Any) -> ObservedUnit:
        self._recorder.patch(patches.patch_pointers)
        with unobserved():
            self._recorder.collectives.touched(arguments)
            self._recorder.unseen.accounted_for(arguments)
        return ObservedUnit(
            self._watchers, code, self._judge.places.here(node_ahead=code.function is not None)
        )

    def _is_part_of_a_unit(self, label: str) -> bool:
        """Whether the call needs no verdict of its own, as what made it has one."""
        node = torch_private.current_autograd_node()
        compiled = getattr(node, "_forward_cls", type).__module__.startswith(_TRANSPARENT[-1])
        inside = (
            self._running
            or compiled
            or (node is not None and node._sequence_nr() in self._recorder.unseen.native_nodes)
        )
        return bool(inside) and self._judge.choices.reference(label) is None

    def op(self, schema: Schema, args: Any, kwargs: Given, run: Callable[[], Any]) -> Any:
        awaited, self._awaited = self._awaited, None
        if awaited is None and self._is_part_of_a_unit(schema.label):
            return run()
        op, has = schema.op, partial(torch_private.has_kernel_for_key, schema.op.name())
        native = (
            awaited is None
            and op.namespace != "aten"
            and any(each.requires_grad for each in tensors_in([args, kwargs]))
            and any(map(has, ("Autograd", "AutogradCPU", "AutogradCUDA")))
            and not torch_private.custom_op_definition(op)
            and not self._running
        )
        written = [name if name in kwargs else schema.names.index(name) for name in schema.written]
        code = Code(schema.label, op, schema.names, written, None, torch_private.custom_op_definition(op))
        unit = self._unit(code, [args, kwargs])
        returned = unit.forward(args, kwargs, run, awaited is not None or native)
        if awaited is not None:
            awaited.append(unit)
        elif native:
            self._recorder.unseen.native_nodes.add(torch_private.next_sequence_nr() - 1)
            unit.judge_unseen_backward()
        return returned

    def apply(self, function: Any, args: Any, kwargs: Any) -> Any:
        """`Function.apply`."""
        apply, name = super(torch_private.FunctionBase, function).apply, function.__name__  # type: ignore[misc]
        if not self._recorder.is_ours:
            self._note_call(function)
            self._recorder.note_thread(name)
            return apply(*args, **kwargs)
        if function is torch_private.CheckpointFunction:
            return apply(self._recorder.recomputation.reentrant(args[0]), *args[1:], **kwargs)
        run = partial(apply, *args, **kwargs)
        traced = self.regions and function.__module__.startswith("torch._functorch")
        if traced or function.__module__.startswith(_TRANSPARENT):
            return run()
        if not issubclass(function, torch.autograd.Function) or torch_private.functorch_is_active():
            self._judge.leave_out(
                self._judge.places.here(), name, not_judged("it runs under a torch.func transform")
            )
            return run()
        if name.startswith(_FOR_CUSTOM_OP):
            awaited: list[ObservedUnit] = []
            self._awaited = awaited
            try:
                returned = run()
            finally:
                self._awaited = None
            for unit in awaited:
                unit.await_backward(returned)
            return returned
        unit = self._unit(Code.of_function(function, len(args)), [args, kwargs])
        returned = unit.forward(args, kwargs, run, torch.is_grad_enabled())
        unit.await_backward(returned)
        return returned

    def launch(self, kernel: Any, launch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A Triton kernel. Outside a Function or a custom op it is a unit itself."""
        while hasattr(kernel, "fn"):
            kernel = kernel.fn
        self._note_call(kernel.__name__)
        if not self._recorder.is_ours or self._is_part_of_a_unit(kernel.__name__):
            return launch(*args, **kwargs)
        names = [*inspect.signature(kernel).parameters, *(f"input {at}" for at in range(len(args)))]
        unit = self._unit(Code(kernel.__name__, launch, names), [args, kwargs])
        return unit.forward(args, kwargs, partial(launch, *args, **kwargs), differentiable=False)

    def exposed(self, tensor: torch.Tensor) -> None:
        """Its pointer is about to be handed out."""
        if self._running and not (self._judge.is_own_thread() or torch_private.is_unobserved()):
            with unobserved():
                for effects in self._running:
                    effects.exposed(tensor)

    def enter_region(self, fn: Any, compile: Any, args: Any, kwargs: Any) -> CompiledRegion | None:
        if not self._recorder.is_ours:
            self._recorder.note_thread("a compiled region")
        # One that a Function calls is part of that unit, whose reruns in float64 are eager.
        if not self._recorder.is_ours or (self._running and not torch.is_grad_enabled()) or self.regions:
            return None
        self._recorder.patch(patches.patch_pointers)
        with unobserved():
            self._recorder.collectives.touched([args, kwargs])
        region = CompiledRegion(
            self._watchers, self._judge.places.here(node_ahead=True), fn, compile, args, kwargs
        )
        self.regions += 1
        return region

    def leave_region(self, region: CompiledRegion, ended: bool, result: Any) -> None:
        self.regions -= 1
        region.finish(ended, result)
        interruption, self._interruption = self._interruption, None
        if interruption:
            raise interruption
