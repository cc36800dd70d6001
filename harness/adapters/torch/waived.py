"""The submodules that `skip=["backward of NAME"]` names, and those that a failure may be told to name."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from harness.adapters.torch.captures import Captures
from harness.adapters.torch.paths import STATE
from harness.judge.task import Task
from harness.model.errors import UsageError, unknown_name
from harness.model.finding import Finding
from harness.model.settings import BACKWARD_OF
from harness.model.tree import slots_in
from harness.oracles.stand_ins import standing_in

_MOST_TRIED = 8


def _submodules(fn: Any) -> dict[torch.nn.Module, tuple[str, ...]]:
    """Each with the names that it goes by, of which the last is that of its class."""
    captures = Captures(fn)
    named = zip(captures.modules, captures.module_names)
    return {module: (*names, type(module).__name__) for module, names in named if names}


def namesakes(fn: Any, reference: Any, names: Iterable[str]) -> dict[torch.nn.Module, torch.nn.Module | None]:
    """The submodules with these names, each with the one in its place in the reference."""
    if not (wanted := set(names)):
        return {}
    theirs = {name: module for module, own in _submodules(reference).items() for name in own[:-1]}
    return {
        module: next((theirs[name] for name in own[:-1] if name in theirs), None)
        for module, own in _submodules(fn).items()
        if wanted.intersection(own)
    }


def backwards_waived(fn: Any, reference: Any, names: list[str]) -> AbstractContextManager[None]:
    known = {name for own in _submodules(fn).values() for name in own} if names else set()
    for name in (name for name in names if name not in known):
        if not known:
            raise UsageError(f'skip: "{BACKWARD_OF}{name}" must name a submodule, and the function has none')
        raise UsageError(f"skip: {unknown_name('submodule', name, known)}")
    pairs = namesakes(fn, reference, names)
    modules = dict.fromkeys(module for module in (*pairs, *pairs.values()) if module is not None)
    if any(isinstance(module, torch.jit.ScriptModule) for module in modules):
        raise UsageError("skip: the backward of a scripted module cannot be waived, since it takes no hooks")
    return standing_in(modules)


def suspects(task: Task, finding: Finding, clears: Callable[[str], bool]) -> Iterator[str]:
    """Waivers that clear the finding, the smallest first: one submodule, or else all of its class."""
    fn, call, wrong = task.fn, finding.sample.call, {mismatch.position for mismatch in finding.mismatches}
    if not task.oracle.independent:
        # Finite differences stop at the first wrong gradient.
        wrong.update(range(min(wrong), len(call.arrays)))
    held = ((captured, slots_in(call.kwargs[STATE][name])) for name, captured in fn.captured.items())
    right = {id(captured.tensor) for captured, slots in held if set(slots) & set(call.wrt) - wrong}
    classes: dict[str, list[str]] = {}
    for module, names in sorted(_submodules(fn.fn).items(), key=lambda item: len(list(item[0].modules()))):
        # A waiver that takes a right gradient along is wider than one that names the wrong ones.
        if type(module).__module__.partition(".")[0] != "torch" and right.isdisjoint(
            map(id, module.parameters())
        ):
            classes.setdefault(names[-1], []).append(BACKWARD_OF + names[0])
    for kind, instances in list(classes.items())[:_MOST_TRIED]:
        if len(instances) == 1:
            yield from filter(clears, instances)
        elif clears(BACKWARD_OF + kind):
            yield from filter(clears, instances[:_MOST_TRIED])
            yield BACKWARD_OF + kind
