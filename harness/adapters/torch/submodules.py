"""The submodule in which a module's error first appears.

It is where the module and its reference part, as two training runs do. If they have no submodules in common,
each is checked alone, on the inputs that it got.
"""

import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from harness import engine
from harness.adapters.torch.arguments import gather
from harness.adapters.torch.backend import UsersFunction
from harness.adapters.torch.captures import Captures
from harness.adapters.torch.flat_function import FlatFunction, name_of
from harness.adapters.torch.pair import Random
from harness.adapters.torch.plan import Plan, task_for
from harness.adapters.torch.probe import Probe
from harness.backends.torch import differentiate
from harness.backends.torch_arrays import to_tensor
from harness.failures.locating import Locator, Trace
from harness.model.call import Call
from harness.model.dtypes import FLOAT32_ROUNDOFF
from harness.model.errors import Refusal, UsageError, users_code
from harness.model.finding import Finding, Sample
from harness.model.settings import PRECISIONS
from harness.oracles.native_run import NativeRun, uncompiled
from harness.oracles.tape import Tape

_MOST_SECONDS = 10.0


class _Submodule(NamedTuple):
    name: str
    kind: str


def culprit(plan: Plan, finding: Finding) -> str | None:
    """A line for the failure's message, if some submodule is to blame."""
    kinds = {mismatch.kind for mismatch in finding.mismatches}
    if len(_modules(plan.task.fn.fn)) < 2 or not kinds & {"output", "gradient"}:
        return None
    backward = "output" not in kinds
    with suppress(Refusal):
        if line := _where_they_part(plan, finding, backward):
            return line
    return _Search(plan).innermost(plan.task.fn, finding.sample.call, ("",)) if backward else None


def _modules(fn: Any) -> dict[str, torch.nn.Module]:
    """By the names that `named_modules` has, for the one module that `fn` is or holds."""
    root = next(iter(Captures(fn).modules), None)
    return {} if root is None else dict(root.named_modules())


def _where_they_part(plan: Plan, finding: Finding, backward: bool) -> str | None:
    mine, theirs = _modules(plan.task.fn.fn), _modules(plan.reference and plan.reference.fn)
    shared = {name: _Submodule(name, name_of(mine[name])) for name in mine if name in theirs}
    if len(shared) < 2:
        return None
    names = {side[name]: module for name, module in shared.items() for side in (mine, theirs)}
    sample, tape = finding.sample, Tape()
    candidate, _ = _traced(plan.task.fn, sample, backward, lambda x: x.detach().clone(), nullcontext())
    reference, results = _traced(plan.reference, sample, backward, tape.mark, tape)
    roundoff = max(
        sample.call.roundoff, FLOAT32_ROUNDOFF, PRECISIONS.get(plan.task.settings.precision or "", 0)
    )
    wrong = (sample.call.names[x.position].rpartition(".")[0] for x in finding.mismatches if backward)
    locator = Locator(tape, roundoff, reference.points, candidate.points, names)
    place = locator.place(results, {shared[name] for name in wrong if name in shared}, candidate.recomputed)
    if not (place and place.module and place.module.name):
        return None
    return f"the error first appears in {place.module.name} ({place.module.kind}): {place.words}"


def _traced(
    fn: Any, sample: Sample, backward: bool, keep: Callable[[Any], Any], mode: Any
) -> tuple[Trace, Any]:
    """What enters and leaves each module, and what `keep` makes of the outputs and gradients."""
    trace, call = Trace(keep), sample.call
    run = NativeRun(fn, call)
    with trace.of_every_module():
        results = run.run(mode).outputs or []
        if backward and results and sample.cotangents:
            cotangents = [None if g is None else to_tensor(g.copy(), call.device) for g in sample.cotangents]
            with uncompiled(), mode, users_code():
                gradients = differentiate(results, [run.tensors[at] for at in call.wrt], cotangents)
            results = [*results, *gradients]
    return trace, [keep(result) for result in results if torch.is_tensor(result)]


class _Search:
    """For a backward that is not the derivative of its forward."""

    def __init__(self, plan: Plan) -> None:
        task, self._candidate = plan.task, _modules(plan.task.fn.fn)
        self._settings = replace(task.settings, checks=("gradient",), named=True)
        # Processor time, so that the answer does not depend on how busy the machine is.
        self._deadline, self._enough = task.deadline, time.thread_time() + _MOST_SECONDS

    def innermost(self, fn: FlatFunction, call: Call, outer: tuple[str, ...]) -> str | None:
        """Children go before their parent, as a check that fails is slow."""
        for name, inner in reversed(self._calls_of_children(fn, call, outer).items()):
            if time.monotonic() > self._deadline or time.thread_time() > self._enough:
                return None
            with suppress(UsageError, Random):
                task = task_for(self._candidate[name], inner, None, self._settings)
                if found := self.innermost(task.fn, task.call, (*outer, name)):
                    return found
                finding = engine.run(task).finding
                if finding and finding.mismatches:
                    where = f"{name} ({name_of(self._candidate[name])})"
                    return f"the error first appears in {where}: on its own, {finding.headline}"
        return None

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
