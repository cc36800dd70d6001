"""What follows a step from call to call: NaNs, overwritten memory, collectives, and work out of sight."""

import os
import sys
import threading
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch
from weakref import ref

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from harness import torch_private
from harness.auditing.call_sites import CallSite
from harness.auditing.case_file import Signatures
from harness.auditing.collectives import Collectives
from harness.auditing.dropout_masks import Forwards
from harness.auditing.effects import Effects
from harness.auditing.nonfinite import Origins
from harness.auditing.overwrites import Overwrites
from harness.auditing.parameters import Parameters
from harness.auditing.reading import unobserved
from harness.auditing.recomputation import Recomputation
from harness.auditing.replicas import Replicas
from harness.auditing.scheduler import Scheduler
from harness.auditing.schemas import Given, Schema
from harness.auditing.unseen import Unseen
from harness.backends.torch_devices import is_capturing
from harness.oracles.native_run import compiler_is_loaded

IN_A_GRAPH = "it runs as a captured graph, whose values cannot be read"


class Watchers:
    """Shared by all calls of one audit. `mode` is the dispatch mode that the step runs under."""

    def __init__(self, scheduler: Scheduler, mode: Any) -> None:
        self.scheduler, self._mode = scheduler, mode
        self.origins, self.signatures, self.forwards = Origins(), Signatures(), Forwards()
        self.unseen, self.overwrites = Unseen(scheduler), Overwrites(scheduler)
        self.collectives = Collectives(scheduler)
        self.recomputation = Recomputation(scheduler, self.unseen.is_unwritten)
        self.parameters = Parameters(scheduler.sites)
        self.replicas = Replicas(scheduler, self.parameters)
        # The effects of all custom code that is running, outermost first.
        self.running: list[Effects] = []
        # The signatures of the ATen ops that have been run on values of ours.
        self.probed: set[Hashable] = set()
        self._process, self._thread = os.getpid(), threading.get_ident()
        self._backwards = 0

    @property
    def is_ours(self) -> bool:
        """Whether the running code is the audited step. The mode follows that into autograd's threads."""
        return self._mode in torch_private.dispatch_mode_stack() and not self.is_astray

    @property
    def is_astray(self) -> bool:
        """In a forked worker of a data loader, in a trace that left the modes on, or in a graph's capture."""
        # The compiler does under DDP, and DTensor runs ops on fake tensors to learn their shapes.
        fake = torch_private.get_dispatch_mode(torch_private.DispatchModeKey.FAKE)
        traced = fake is not None or bool(torch_private.compile_context())
        return os.getpid() != self._process or traced or self.met_a_capture()

    def met_a_capture(self) -> bool:
        """Whether a graph is being captured, which is noted. Reading a value would ruin the capture."""
        if capturing := is_capturing():
            self._note_graph("the capture of a graph")
        return capturing

    def _note_graph(self, subject: str) -> None:
        if self.scheduler.is_own_thread():
            return
        self.unseen.miss("graphs", subject, IN_A_GRAPH, "audit a step that runs without graphs")
        # A replay on other values would overwrite what the graph has saved for its backward.
        for effects in self.running:
            effects.obstacle = IN_A_GRAPH

    def _watch_replays(self, stack: ExitStack, kind: Any) -> None:
        original = kind.replay

        def replay(graph: Any) -> Any:
            self._note_graph("the replay of a graph")
            return original(graph)

        stack.enter_context(patch.object(kind, "replay", replay))

    @property
    def is_rerun(self) -> bool:
        """Whether the audit is running the user's code again, which is no progress of the step."""
        return self.scheduler.is_own_thread() or any(effects.is_rerun for effects in self.running)

    def note_thread(self, what: str) -> None:
        """Work in another thread keeps the audit from a pass."""
        is_known = threading.get_ident() == self._thread or self.scheduler.is_own_thread()
        if not (is_known or self.is_ours or self.is_astray):
            subject = f"{what} in {threading.current_thread().name}"
            reason = "only the thread of the block is audited"
            self.unseen.miss("threads", subject, reason, "enter the audit in that thread")

    def before_op(self, schema: Schema, given: Given, site: CallSite | None) -> None:
        """An op that computes nothing has no site."""
        node = torch_private.current_autograd_node()
        if node is not None:
            self.unseen.count_nodes(made=1)
        for effects in self.running:
            effects.before(schema, given, site)
        self.replicas.saw(schema, given, site, bool(self.running))
        if schema.base == "amp_foreach_non_finite_check_and_unscale":
            self.origins.caught()
        if site is None and not hasattr(node, "variable"):
            return
        read, written = schema.read(given), schema.overwritten(given)
        self.collectives.touched(read, written)
        reader = f"{schema.label}, in the {site.phase}," if site else "a parameter's .grad"
        self.overwrites.read(read, reader, self.running)
        if not self.running:
            self.overwrites.written(written)
        if self.running or schema.op.namespace != "aten":
            self.unseen.accounted_for(given)
        else:
            self.unseen.saw(schema, given)
        self.recomputation.saw(schema, given)

    def after_op(self, schema: Schema, given: Given, returned: Any) -> None:
        for effects in self.running:
            effects.after(schema, given, returned)
        if schema.allocates and not self.running:
            self.unseen.allocated(returned, self.scheduler.sites.here())
        if (leaf := getattr(torch_private.current_autograd_node(), "variable", None)) is not None:
            self.origins.arrived(returned)
            self.overwrites.served.append(ref(leaf))

    def watch_steps(self, stack: ExitStack) -> None:
        """See each backward, optimizer step, module forward and replay, in any thread. It imports nothing."""
        self._thread, run_backward = threading.get_ident(), torch_private.run_backward
        self.unseen.count_nodes()

        def _engine_run_backward(*args: Any, **kwargs: Any) -> Any:
            return _without_compiler(self._backward)(run_backward, *args, **kwargs)

        def hook(method: Callable[[Any], None], optimizer: torch.optim.Optimizer, *_: Any) -> None:
            if not torch.compiler.is_compiling():
                _without_compiler(method)(optimizer)

        stack.enter_context(patch.object(torch.autograd, "_engine_run_backward", _engine_run_backward))
        stack.enter_context(register_optimizer_step_pre_hook(partial(hook, self._before_step)))
        stack.enter_context(register_optimizer_step_post_hook(partial(hook, self._after_step)))
        for name, kind in {**vars(torch.accelerator), **vars(torch.get_device_module())}.items():
            if name.endswith("Graph") and hasattr(kind, "replay"):
                self._watch_replays(stack, kind)
        if threading.getprofile() is None:
            threading.setprofile(self._profile_new_thread)
            stack.callback(threading.setprofile, None)

    def _profile_new_thread(self, frame: Any, event: str, _: Any) -> None:
        if self.scheduler.closed or self.scheduler.is_own_thread():
            sys.setprofile(None)
        elif event == "call" and frame.f_code is torch_private.module_call.__code__:
            # A data loader's transforms are modules too, but have no parameters.
            module = frame.f_locals["self"]
            if next(module.parameters(), None) is not None:
                sys.setprofile(None)
                self.note_thread(f"the forward of {type(module).__name__}")

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.note_thread("an optimizer's step")
        if self.is_ours and not self.running:
            with unobserved():
                self.unseen.before_step(optimizer)
                self.parameters.before_step(optimizer)
                self.replicas.look()

    def _after_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self.is_ours:
            with unobserved():
                self.unseen.after_step(optimizer)
                self.origins.arrived([[group["params"] for group in optimizer.param_groups], optimizer.state])
                if not self.running:
                    self.parameters.after_step(optimizer)

    def _backward(self, run: Callable[..., Any], roots: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_ours:
            self.note_thread("a backward")
            return run(roots, *args, **kwargs)
        self.unseen.before_backward(roots)
        self._backwards += 1
        gradients = None
        try:
            gradients = run(roots, *args, **kwargs)
            return gradients
        finally:
            self._backwards -= 1
            if not self._backwards:
                with unobserved():
                    self.overwrites.end_of_backward(gradients)
                    if not (self.running or self.met_a_capture()):
                        self.replicas.backwards += 1
                        self._look()

    def _look(self) -> None:
        self.parameters.look()
        self.replicas.look()

    def close(self, finished: bool) -> None:
        with unobserved():
            self.collectives.close()
            self._look()
            self.replicas.close(finished)
            self.parameters.close()


def _without_compiler(function: Callable[..., Any]) -> Any:
    return torch.compiler.disable(function) if compiler_is_loaded() else function
