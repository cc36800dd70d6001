"""The submodule in which a module's error first appears: each is checked alone, on the inputs that it got."""

import time
from collections.abc import Iterator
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
from harness.model.settings import Settings
from harness.variants.judging import natively

_MOST_SECONDS = 10.0


def culprit(plan: Plan, finding: Finding) -> str | None:
    """A line for the failure's message, if some submodule fails on its own."""
    task, call = plan.task, finding.sample.call
    names, reference = _modules(task.fn.fn), _modules(plan.reference and plan.reference.fn)
    kinds = {each.kind for each in finding.mismatches}
    if len(names) < 2 or not kinds & {"output", "gradient"}:
        return None
    checks = ("output",) if "output" in kinds else ("gradient",)
    search = _Search(
        names,
        reference,
        replace(task.settings, checks=checks, named=True),
        task.deadline,
        "output" not in kinds,
    )
    if (found := search.innermost(task.fn, call, ("",))) is None:
        return None
    name, headline = found
    return f"the error first appears in {name} ({name_of(names[name])}): on its own, {headline}"


def _modules(fn: Any) -> dict[str, torch.nn.Module]:
    """By the names that `named_modules` has, for the one module that `fn` is or holds."""
    root = next(iter(Captures(fn).modules), None)
    return {} if root is None else dict(root.named_modules())


class _Search:
    def __init__(
        self,
        candidate: dict[str, torch.nn.Module],
        reference: dict[str, torch.nn.Module],
        settings: Settings,
        deadline: float,
        backward: bool,
    ) -> None:
        self._ours, self._theirs, self._settings, self._backward = candidate, reference, settings, backward
        # Processor time, so that the answer does not depend on how busy the machine is.
        self._deadline, self._enough = deadline, time.thread_time() + _MOST_SECONDS

    def innermost(self, fn: FlatFunction, call: Call, outer: tuple[str, ...]) -> tuple[str, str] | None:
        """Its name, and what is wrong. Children go before their parent, as a check that fails is slow."""
        calls = list(self._calls_of_children(fn, call, outer))
        for name, inner in reversed(calls) if self._backward else calls:
            # A namesake of another kind of module may well take other arguments. Then there is no reference.
            for reference in dict.fromkeys([self._theirs.get(name), None]):
                if time.monotonic() > self._deadline or time.thread_time() > self._enough:
                    return None
                with suppress(UsageError, Random):
                    with engine.session(UsersFunction(), inner.device):
                        task = task_for(self._ours[name], inner, reference, self._settings)
                        if self._repeats_its_reference(task):
                            break
                    if found := self.innermost(task.fn, task.call, (*outer, name)):
                        return found
                    finding = engine.run(task).finding
                    if finding and finding.mismatches:
                        return name, finding.headline
                    if finding is None:
                        break
        return None

    def _repeats_its_reference(self, task: Task) -> bool:
        seen = Observation(task, task.call)
        if self._backward and seen.error is None:
            seen.pull(
                draw_cotangents(seen.outputs, Probe(task.fn, task.call, watched=False).tracked, 0, True)
            )
        native = natively(task, task.call, seen.cotangents)
        return native is not None and seen.repeats(native)

    def _calls_of_children(
        self, fn: FlatFunction, call: Call, outer: tuple[str, ...]
    ) -> Iterator[tuple[str, Call]]:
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
            for name, module in self._ours.items():
                if name not in outer and not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(
                        module.register_forward_pre_hook(
                            partial(before, name), prepend=True, with_kwargs=True
                        )
                    )
                    hooks.enter_context(module.register_forward_hook(after))
            Probe(fn, call, watched=False)
        return iter(calls.items())
