"""The submodule in which a module's error first appears: each is checked alone, on the inputs that it got."""

import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from harness import engine
from harness.adapters.torch.arguments import gather
from harness.adapters.torch.backend import UsersFunction
from harness.adapters.torch.captures import Captures
from harness.adapters.torch.flat_function import FlatFunction, name_of
from harness.adapters.torch.pair import Random
from harness.adapters.torch.plan import Plan, task_for
from harness.adapters.torch.probe import Probe
from harness.judge.observing import Observation, draw_cotangents
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.errors import UsageError
from harness.model.finding import Finding
from harness.variants.judging import natively

_MOST_SECONDS = 10.0


def culprit(plan: Plan, finding: Finding) -> str | None:
    """A line for the failure's message, if some submodule fails on its own."""
    kinds = {mismatch.kind for mismatch in finding.mismatches}
    if len(_modules(plan.task.fn.fn)) < 2 or not kinds & {"output", "gradient"}:
        return None
    return _Search(plan, backward="output" not in kinds).innermost(plan.task.fn, finding.sample.call, ("",))


def _modules(fn: Any) -> dict[str, torch.nn.Module]:
    """By the names that `named_modules` has, for the one module that `fn` is or holds."""
    root = next(iter(Captures(fn).modules), None)
    return {} if root is None else dict(root.named_modules())


class _Search:
    def __init__(self, plan: Plan, backward: bool) -> None:
        task, self._backward = plan.task, backward
        self._candidate = _modules(task.fn.fn)
        self._reference = _modules(plan.reference and plan.reference.fn)
        self._settings = replace(task.settings, checks=("gradient" if backward else "output",), named=True)
        # Processor time, so that the answer does not depend on how busy the machine is.
        self._deadline, self._enough = task.deadline, time.thread_time() + _MOST_SECONDS

    def innermost(self, fn: FlatFunction, call: Call, outer: tuple[str, ...]) -> str | None:
        """Children go before their parent, as a check that fails is slow."""
        calls = self._calls_of_children(fn, call, outer).items()
        for name, inner in reversed(calls) if self._backward else calls:
            # A namesake of another kind of module may well take other arguments. Then there is no reference.
            for reference in dict.fromkeys([self._reference.get(name), None]):
                if time.monotonic() > self._deadline or time.thread_time() > self._enough:
                    return None
                with suppress(UsageError, Random):
                    task = task_for(self._candidate[name], inner, reference, self._settings)
                    if self._repeats_its_reference(task):
                        break
                    if found := self.innermost(task.fn, task.call, (*outer, name)):
                        return found
                    finding = engine.run(task).finding
                    if finding and finding.mismatches:
                        where = f"{name} ({name_of(self._candidate[name])})"
                        return f"the error first appears in {where}: on its own, {finding.headline}"
                    if finding is None:
                        break
        return None

    def _repeats_its_reference(self, task: Task) -> bool:
        with engine.session(task.backend, task.call.device):
            seen = Observation(task, task.call)
            if self._backward and seen.error is None:
                tracked = Probe(task.fn, task.call, watched=False).tracked
                seen.pull(draw_cotangents(seen.outputs, tracked, 0, True))
            native = natively(task, task.call, seen.cotangents)
            return native is not None and seen.repeats(native)

    def _calls_of_children(self, fn: FlatFunction, call: Call, outer: tuple[str, ...]) -> dict[str, Call]:
        """The first call of each submodule that is not called from inside another one."""
        calls: dict[str, Call] = {}
        running: list[str] = []

        def before(name: str, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
            running.append(name)
            if len(running) == 1 and name not in calls:
                with suppress(UsageError):
                    calls[name] = gather(module, args, kwargs, (), None).call(name)

        def after(*_: Any) -> None:
            running.pop()

        with ExitStack() as hooks, engine.session(UsersFunction(), call.device):
            for name, module in self._candidate.items():
                if name not in outer and not isinstance(module, torch.jit.ScriptModule):
                    hook = partial(before, name)
                    handle = module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
                    hooks.enter_context(handle)
                    hooks.enter_context(module.register_forward_hook(after))
            Probe(fn, call, watched=False)
        return calls
