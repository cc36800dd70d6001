"""Seeing every call of the step, and handing each to what judges its kind."""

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
from harness.auditing.compiled import ReachesOtherRanks
from harness.auditing.custom_calls import CustomCalls
from harness.auditing.dropout_masks import Forwards
from harness.auditing.judge import Judge
from harness.auditing.nonfinite import Origins
from harness.auditing.ops import ObservedOp
from harness.auditing.overwrites import Overwrites
from harness.auditing.places import Place
from harness.auditing.reach import forget_addresses
from harness.auditing.reading import unobserved
from harness.auditing.recomputation import Recomputation
from harness.auditing.schemas import Given, Schema, schema_of, tensors_in
from harness.auditing.units import Watchers
from harness.auditing.unseen import Unseen
from harness.auditing.verdicts import not_judged


class Recorder(torch_private.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, judge: Judge) -> None:
        super().__init__()
        self.origins, self.signatures = Origins(), Signatures()
        self._judge, self.unseen, self._overwrites = judge, Unseen(judge), Overwrites(judge)
        self.collectives, self._forwards = Collectives(judge), Forwards()
        self.recomputation = Recomputation(judge, self.unseen.is_unwritten)
        watchers = Watchers(judge, self.origins, self._overwrites)
        self.custom, self._running = CustomCalls(self, watchers), watchers.running
        self._process, self._thread = os.getpid(), get_ident()
        self._patches, self._patched = ExitStack(), set[Any]()
        self._backwards = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Otherwise compiled code would run eagerly, and the step would be another.
        return True

    @contextmanager
    def recording(self, from_first_op: bool) -> Iterator[None]:
        self._thread = get_ident()
        self.unseen.count_nodes()
        forget_addresses()
        with self._patches, self:
            self.patch(patches.patch_steps)
            if not from_first_op:
                self.patch(patches.patch_torch)
            try:
                yield
            finally:
                with unobserved():
                    self.collectives.close()

    def patch(self, patch: Callable[["Recorder", ExitStack], None]) -> None:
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
            self.unseen.other_thread(what)

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.note_thread("an optimizer's step")
        if self.is_ours and not (self.custom.regions or self._running):
            with unobserved():
                self.unseen.before_step(optimizer)

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self.is_ours:
            with unobserved():
                self.unseen.after_step(optimizer)
                self.origins.arrived([[each["params"] for each in optimizer.param_groups], optimizer.state])

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        run: Callable[[], Any] = partial(func, *args, **kwargs)
        if self._is_astray() or self.closed:
            return run()
        self.patch(patches.patch_torch)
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
            returned = self.custom.op(schema, args, kwargs, run)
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
            self.unseen.count_nodes(made=1)
        for effects in self._running:
            effects.before(schema, given, place)
        if schema.base == "amp_foreach_non_finite_check_and_unscale":
            self.origins.caught()
        if place is None and not hasattr(node, "variable"):
            return
        read = [value for name, value in given.items() if name not in schema.unread]
        written = [given.get(name) for name in schema.written]
        self.collectives.touched(read, written)
        self._overwrites.read(
            read, f"{schema.label}, in the {place.phase}," if place else "a parameter's .grad", self._running
        )
        if not self._running:
            self._overwrites.written(written)
        if schema.op.namespace == "aten" and not self._running:
            self.unseen.saw(schema, given)
        self.unseen.accounted_for(given if self._running or schema.op.namespace != "aten" else written)
        self.recomputation.saw(schema, given)

    def _after(self, schema: Schema, given: Given, returned: Any) -> None:
        for effects in self._running:
            effects.after(schema, given, returned)
        if schema.allocates and not self._running:
            self.unseen.allocated(returned, self._judge.places.here())
        if (leaf := getattr(torch_private.current_autograd_node(), "variable", None)) is not None:
            self.origins.arrived(returned)
            self._overwrites.served.append(ref(leaf))

    def _collective(self, schema: Schema, given: Given, place: Place, run: Callable[[], Any]) -> Any:
        if any(each.is_rerun for each in self._running):
            raise ReachesOtherRanks
        with unobserved():
            pending = self.collectives.before(schema, given, place)
        returned = run()
        if pending:
            with unobserved():
                self.collectives.after(pending, given, returned)
        return returned

    def backward(self, run: Callable[[], Any], roots: Any) -> Any:
        if not self.is_ours:
            self.note_thread("a backward")
            return run()
        self.unseen.before_backward(roots)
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
