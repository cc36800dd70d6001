"""Seeing every call of the step: ops through a dispatch mode, and through patches what that misses."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch

from harness import torch_private
from harness.auditing.case_file import Signatures
from harness.auditing.effects import Effects
from harness.auditing.judge import Judge
from harness.auditing.nonfinite import Origins
from harness.auditing.ops import ObservedOp
from harness.auditing.reading import unobserved
from harness.auditing.schemas import Given, Schema, schema_of, tensors_in
from harness.auditing.units import ObservedUnit
from harness.auditing.verdicts import not_judged

_COMPOSITE = torch_private.DispatchKey.CompositeImplicitAutograd
# Torch's own Functions that only arrange for other calls, which are seen one by one.
_TRANSPARENT = ("torch.utils.checkpoint", "torch.nn.modules._functions", "torch._functorch._aot_autograd")
_FOR_CUSTOM_OP = "GeneratedBackwardFor_"


class Recorder(torch_private.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, judge: Judge) -> None:
        super().__init__()
        self.origins, self.signatures = Origins(), Signatures()
        self._judge = judge
        self._watching: list[Effects] = []
        # While autograd is about to record a custom op: the unit, once the op has been seen.
        self._awaited: list[ObservedUnit] | None = None
        self._process = os.getpid()
        self._patches, self._patched = ExitStack(), False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Otherwise compiled code would run eagerly, and the step would be another.
        return True

    @contextmanager
    def recording(self, from_first_op: bool) -> Iterator[None]:
        """Patching imports the compiler and so Triton, which a script may have yet to configure."""
        with self._patches, self:
            if not from_first_op:
                self._patch()
            yield

    def _patch(self) -> None:
        self._patched = True
        frames = torch_private.eval_frame
        applied, stance = torch.compiler.disable(self._apply), torch_private.callback_from_stance

        def apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
            return applied(cls, args, kwargs)

        def callback_for(callback: Any) -> Any:
            return self._entering_compiled_code(stance(callback))

        frames.skip_code(apply.__code__)
        # `Function.apply` calls this one, so that an alias such as `f = Op.apply` is seen too.
        self._patches.enter_context(patch.object(torch_private.FunctionBase, "apply", classmethod(apply)))
        self._patches.enter_context(patch.object(frames, "_callback_from_stance", callback_for))
        if triton := sys.modules.get("triton.runtime.jit"):
            with_grid = triton.KernelInterface.__getitem__

            def launcher(kernel: Any, grid: Any) -> Any:
                self._launching(kernel)
                return with_grid(kernel, grid)

            self._patches.enter_context(patch.object(triton.KernelInterface, "__getitem__", launcher))

    @property
    def _is_ours(self) -> bool:
        """Other threads, and the forked workers of a data loader, are no part of the step."""
        return self in torch_private.dispatch_mode_stack() and os.getpid() == self._process

    def _unseen(self, label: str, why: str) -> None:
        place = self._judge.places.here()
        entry = self._judge.tally.count(place, label)
        if self._judge.is_due(entry, None):
            self._judge.record(entry, place, not_judged(why))

    def _entering_compiled_code(self, callback: Any) -> Any:
        if callback is not None and self._is_ours:
            fn = sys._getframe(2).f_locals.get("fn")
            fn = getattr(fn, "__wrapped__", fn)
            owner = getattr(fn, "__self__", fn)
            name = type(owner).__name__ if isinstance(owner, torch.nn.Module) else getattr(fn, "__name__", "")
            self._unseen(f"torch.compile({name})", "it is compiled; of its kernels, only ATen's are seen")
        return callback

    def _launching(self, kernel: Any) -> None:
        if self._is_ours and not self._watching:
            while hasattr(kernel, "fn"):
                kernel = kernel.fn
            self._unseen(kernel.__name__, "it is a Triton kernel outside any autograd.Function or custom op")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        run = partial(func, *args, **kwargs)
        if os.getpid() != self._process:
            return run()
        if not self._patched:
            self._patch()
        if not isinstance(func, torch_private.OpOverload):
            self._unseen(func.name(), "it is a higher-order op")
            return run()
        if any(each.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for each in types):
            # A subclass such as DTensor goes first, and we see the ops that it runs on plain tensors.
            return NotImplemented
        if self._watching and torch_private.current_graph_task_id() < 0:
            # A backward that raised never said that it was over.
            self._watching[:] = [each for each in self._watching if not each.in_backward]
        schema = schema_of(func)
        given = schema.given(args, kwargs)
        devices = [each.device.type for each in tensors_in(given)] or [
            getattr(given.get("device"), "type", "cpu")
        ]
        if "meta" in devices:
            return run()
        if _is_composite(func, devices[0]) and self._judge.choices.reference(schema.label) is None:
            # Autograd takes these apart, except in inference mode.
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        place = None if schema.idle else self._judge.places.here()
        if place is None:
            returned = run()
        elif schema.collective:
            self._unseen(schema.label, "it talks to other ranks")
            returned = run()
        elif func.namespace != "aten" or self._judge.choices.reference(schema.label):
            returned = self._custom_op(schema, args, kwargs, given, run)
        else:
            with unobserved():
                observed = ObservedOp(self._judge, schema, given, place)
            returned = run()
            observed.finish(returned, self.origins, self.signatures)
        with unobserved():
            for effects in self._watching:
                effects.saw(schema, given, returned, place)
            if hasattr(torch_private.current_autograd_node(), "variable"):
                self.origins.arrived(returned)
        return returned

    def _unit(self, label: str, function: type | None) -> ObservedUnit:
        place = self._judge.places.here(node_ahead=function is not None)
        return ObservedUnit(self._judge, self.origins, self._watching, label, function, place)

    def _custom_op(
        self, schema: Schema, args: Any, kwargs: Given, given: Given, run: Callable[[], Any]
    ) -> Any:
        awaited, self._awaited = self._awaited, None
        if self._watching and awaited is None and self._judge.choices.reference(schema.label) is None:
            # It is part of the unit that called it.
            return run()
        unit = self._unit(schema.label, None)
        written = [name if name in kwargs else schema.names.index(name) for name in schema.written]
        returned = unit.forward(schema.op, args, kwargs, run, schema.names, written, awaited is not None)
        if awaited is not None:
            awaited.append(unit)
        elif schema.op.namespace != "aten" and torch.is_grad_enabled() and _any_gradient(given):
            unit.lose_backward("its backward is not registered in Python; the ops that it calls are judged")
        return returned

    def _apply(self, function: Any, args: Any, kwargs: Any) -> Any:
        run = partial(super(torch_private.FunctionBase, function).apply, *args, **kwargs)  # type: ignore[misc]
        if not self._is_ours or function.__module__.startswith(_TRANSPARENT):
            return run()
        if not issubclass(function, torch.autograd.Function) or torch_private.functorch_is_active():
            self._unseen(function.__name__, "it runs under a torch.func transform")
            return run()
        if function.__name__.startswith(_FOR_CUSTOM_OP):
            awaited: list[ObservedUnit] = []
            self._awaited = awaited
            try:
                returned = run()
            finally:
                self._awaited = None
            for unit in awaited:
                unit.await_backward(returned)
            return returned
        unit, names = self._unit(function.__name__, function), _names(function, len(args))
        returned = unit.forward(function.apply, args, kwargs, run, names, (), torch.is_grad_enabled())
        unit.await_backward(returned)
        return returned


def _any_gradient(given: Given) -> bool:
    return any(each.requires_grad for each in tensors_in(given))


@cache
def _is_composite(op: Any, device: str) -> bool:
    own = torch_private.dispatch_key_for_device(device)
    keys = (own, "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    has = partial(torch_private.has_kernel_for_key, op.name())
    return (
        op.namespace == "aten"
        and torch_private.has_kernel(op.name())
        and has(_COMPOSITE)
        and not any(map(has, keys))
    )


def _names(function: Any, count: int) -> list[str]:
    parameters = inspect.signature(function.forward).parameters.values()
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    takes_context = function.setup_context is torch_private.FunctionBase.setup_context
    names = names[takes_context:]
    return names + [f"input {at}" for at in range(len(names), count)]
