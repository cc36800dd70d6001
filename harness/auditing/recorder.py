"""Seeing every call of the step, and handing each to what judges its kind."""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from threading import get_ident
from typing import Any
from weakref import ref

import torch

from harness import torch_private
from harness.auditing import kernels, patches
from harness.auditing.case_file import Signatures
from harness.auditing.collectives import Collectives
from harness.auditing.compiled import CompiledRegion, ReachesOtherRanks
from harness.auditing.dropout_masks import Forwards
from harness.auditing.judge import Judge
from harness.auditing.nonfinite import Origins
from harness.auditing.ops import ObservedOp
from harness.auditing.overwrites import Overwrites
from harness.auditing.places import Place
from harness.auditing.reading import unobserved
from harness.auditing.recomputation import Recomputation
from harness.auditing.schemas import Given, Schema, schema_of, tensors_in
from harness.auditing.unit_code import Code
from harness.auditing.units import ObservedUnit, Watchers
from harness.auditing.unseen import Unseen
from harness.auditing.verdicts import not_judged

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


class Recorder(torch_private.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, judge: Judge) -> None:
        super().__init__()
        self.origins, self.signatures = Origins(), Signatures()
        self._judge, self._unseen, self._overwrites = judge, Unseen(judge), Overwrites(judge)
        self._collectives, self._forwards = Collectives(judge), Forwards()
        self.recomputation = Recomputation(judge, self._unseen.is_unwritten)
        self._watchers = Watchers(judge, self.origins, self._overwrites)
        self._running = self._watchers.running
        # While autograd is about to record a custom op: the unit, once the op has been seen.
        self._awaited: list[ObservedUnit] | None = None
        # The numbers of the nodes whose backward is judged as a whole, though it is not in Python.
        self._native_nodes: set[int] = set()
        self._process, self._thread = os.getpid(), get_ident()
        self._patches, self._patched = ExitStack(), set[Any]()
        self._regions = self._backwards = 0
        self._interruption: BaseException | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Otherwise compiled code would run eagerly, and the step would be another.
        return True

    @contextmanager
    def recording(self, from_first_op: bool) -> Iterator[None]:
        self._thread = get_ident()
        self._unseen.count_nodes()
        with self._patches, self:
            self._patch(patches.patch_steps)
            if not from_first_op:
                self._patch(patches.patch_torch)
            try:
                yield
            finally:
                with unobserved():
                    self._collectives.close()

    def _patch(self, patch: Callable[["Recorder", ExitStack], None]) -> None:
        if patch not in self._patched:
            self._patched.add(patch)
            patch(self, self._patches)

    @property
    def closed(self) -> bool:
        return self._judge.closed

    @property
    def is_ours(self) -> bool:
        """The mode follows the step into autograd's threads."""
        return self in torch_private.dispatch_mode_stack() and not self._is_astray()

    def _is_astray(self) -> bool:
        """In a forked worker of a data loader, or in a trace that left the modes on."""
        # The compiler does under DDP, and DTensor runs ops on fake tensors to learn their shapes.
        fake = torch_private.get_dispatch_mode(torch_private.DispatchModeKey.FAKE)
        return os.getpid() != self._process or fake is not None or bool(torch_private.compile_context())

    @property
    def is_judging(self) -> bool:
        return self._judge.is_own_thread()

    def note_thread(self, what: str) -> None:
        if get_ident() != self._thread and not (self.is_ours or self._is_astray()):
            self._unseen.other_thread(what)

    def _note_call(self, code: Any) -> None:
        if self.is_judging:
            self._judge.called.add(code)

    def stepped(self, optimizer: torch.optim.Optimizer) -> None:
        if self.is_ours:
            with unobserved():
                parameters = [each["params"] for each in optimizer.param_groups]
                self.origins.arrived([parameters, optimizer.state])

    def interrupt(self, error: BaseException) -> None:
        """Raise it now or, inside a compiled region, as soon as that has been judged."""
        if not self._regions:
            raise error
        self._interruption = error

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        run: Callable[[], Any] = partial(func, *args, **kwargs)
        if self._is_astray() or self.closed:
            return run()
        self._patch(patches.patch_torch)
        if not isinstance(func, torch_private.OpOverload):
            self._judge.leave_out(
                self._judge.places.here(), func.name(), not_judged("it is a higher-order op")
            )
            return run()
        if any(each.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for each in types):
            # A subclass such as DTensor goes first, and we see the ops that it runs on plain tensors.
            return NotImplemented
        if self._running and torch_private.current_graph_task_id() < 0:
            # A backward that raised never said that it was over.
            self._running[:] = [each for each in self._running if not each.in_backward]
        schema = schema_of(func)
        given = schema.given(args, kwargs)
        devices = [each.device.type for each in tensors_in(given)] or [
            getattr(given.get("device"), "type", "cpu")
        ]
        if "meta" in devices:
            return run()
        referenced = self._judge.choices.reference(schema.label) is not None
        if kernels.is_composite(func, devices[0]) and not referenced:
            # Autograd takes these apart, except in inference mode.
            return kernels.decomposed(self, func, args, kwargs)
        if func.namespace not in ("aten", "c10d") and not schema.idle:
            opened = kernels.opened(self, func, devices[0], args, kwargs)
            if opened and (schema.collective or func.namespace == "fsdp") and not referenced:
                # A functional collective is made of those of c10d, and FSDP's copies of ATen's.
                return opened()
            run = opened or run
        place = None if schema.idle else self._judge.places.here()
        with unobserved():
            self._before(schema, given, place)
        if place is None:
            returned = run()
        elif schema.collective:
            returned = self._collective(schema, given, place, run)
        elif func.namespace != "aten" or referenced:
            returned = self._custom_op(schema, args, kwargs, run)
        else:
            with unobserved():
                observed = ObservedOp(self._judge, schema, given, place, self._forwards)
            returned = run()
            observed.finish(returned, self.origins, self.signatures)
        with unobserved():
            self._after(schema, given, returned)
        return returned

    def _before(self, schema: Schema, given: Given, place: Place | None) -> None:
        node = torch_private.current_autograd_node()
        if node is not None:
            self._unseen.count_nodes(made=1)
        for effects in self._running:
            effects.before(schema, given, place)
        if schema.base == "amp_foreach_non_finite_check_and_unscale":
            self.origins.caught()
        if place is None and not hasattr(node, "variable"):
            return
        read = [value for name, value in given.items() if name not in schema.unread]
        written = [given.get(name) for name in schema.written]
        self._collectives.touched(read, written)
        self._overwrites.read(
            read, f"{schema.label}, in the {place.phase}," if place else "a parameter's .grad", self._running
        )
        if not self._running:
            self._overwrites.written(written)
        if schema.op.namespace == "aten" and not self._running:
            self._unseen.saw(schema, given)
        self._unseen.accounted_for(given if self._running or schema.op.namespace != "aten" else written)
        self.recomputation.saw(schema, given)

    def _after(self, schema: Schema, given: Given, returned: Any) -> None:
        for effects in self._running:
            effects.after(schema, given, returned)
        if schema.allocates and not self._running:
            self._unseen.allocated(returned, self._judge.places.here())
        if (leaf := getattr(torch_private.current_autograd_node(), "variable", None)) is not None:
            self.origins.arrived(returned)
            self._overwrites.served.append(ref(leaf))

    def _collective(self, schema: Schema, given: Given, place: Place, run: Callable[[], Any]) -> Any:
        if any(each.is_rerun for each in self._running):
            raise ReachesOtherRanks
        with unobserved():
            pending = self._collectives.before(schema, given, place)
        returned = run()
        if pending:
            with unobserved():
                self._collectives.after(pending, given, returned)
        return returned

    def _unit(self, code: Code, arguments: Any) -> ObservedUnit:
        self._patch(patches.patch_pointers)
        with unobserved():
            self._collectives.touched(arguments)
            self._unseen.accounted_for(arguments)
        return ObservedUnit(
            self._watchers, code, self._judge.places.here(node_ahead=code.function is not None)
        )

    def _is_part_of_a_unit(self, label: str) -> bool:
        """Whether the call needs no verdict of its own, as what made it has one."""
        node = torch_private.current_autograd_node()
        compiled = getattr(node, "_forward_cls", type).__module__.startswith(_TRANSPARENT[-1])
        inside = self._running or compiled or (node is not None and node._sequence_nr() in self._native_nodes)
        return bool(inside) and self._judge.choices.reference(label) is None

    def _custom_op(self, schema: Schema, args: Any, kwargs: Given, run: Callable[[], Any]) -> Any:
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
            self._native_nodes.add(torch_private.next_sequence_nr() - 1)
            unit.judge_unseen_backward()
        return returned

    def apply(self, function: Any, args: Any, kwargs: Any) -> Any:
        """`Function.apply`."""
        apply, name = super(torch_private.FunctionBase, function).apply, function.__name__  # type: ignore[misc]
        if not self.is_ours:
            self._note_call(function)
            self.note_thread(name)
            return apply(*args, **kwargs)
        if function is torch_private.CheckpointFunction:
            return apply(self.recomputation.reentrant(args[0]), *args[1:], **kwargs)
        run = partial(apply, *args, **kwargs)
        traced = self._regions and function.__module__.startswith("torch._functorch")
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
        if not self.is_ours or self._is_part_of_a_unit(kernel.__name__):
            return launch(*args, **kwargs)
        names = [*inspect.signature(kernel).parameters, *(f"input {at}" for at in range(len(args)))]
        unit = self._unit(Code(kernel.__name__, launch, names), [args, kwargs])
        return unit.forward(args, kwargs, partial(launch, *args, **kwargs), differentiable=False)

    def exposed(self, tensor: torch.Tensor) -> None:
        """Its pointer is about to be handed out."""
        if self._running and not (self.is_judging or torch_private.is_unobserved()):
            with unobserved():
                for effects in self._running:
                    effects.exposed(tensor)

    def enter_region(self, fn: Any, compile: Any, args: Any, kwargs: Any) -> CompiledRegion | None:
        if not self.is_ours:
            self.note_thread("a compiled region")
        # One that a Function calls is part of that unit, whose reruns in float64 are eager.
        if not self.is_ours or (self._running and not torch.is_grad_enabled()) or self._regions:
            return None
        self._patch(patches.patch_pointers)
        with unobserved():
            self._collectives.touched([args, kwargs])
        region = CompiledRegion(
            self._watchers, self._judge.places.here(node_ahead=True), fn, compile, args, kwargs
        )
        self._regions += 1
        return region

    def leave_region(self, region: CompiledRegion, ended: bool, result: Any) -> None:
        self._regions -= 1
        region.finish(ended, result)
        interruption, self._interruption = self._interruption, None
        if interruption:
            raise interruption

    def backward(self, run: Callable[[], Any], roots: Any) -> Any:
        if not self.is_ours:
            self.note_thread("a backward")
            return run()
        self._unseen.before_backward(roots)
        self._backwards += 1
        gradients = None
        try:
            gradients = run()
            return gradients
        finally:
            self._backwards -= 1
            if not self._backwards:
                with unobserved():
                    self._overwrites.end_of_backward(gradients)
