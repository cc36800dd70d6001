"""What only the torch adapter knows about a failure, as further lines of its message."""

import json
from collections.abc import Iterator
from dataclasses import replace

from harness.adapters.randomness import Seeds
from harness.adapters.torch.flat_function import FlatFunction
from harness.adapters.torch.paths import label, positions_by_path
from harness.adapters.torch.plan import Plan
from harness.adapters.torch.probe import Probe, effects_of
from harness.adapters.torch.submodules import culprit
from harness.judge.observing import Observation, draw_cotangents
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.errors import listed
from harness.model.finding import Finding
from harness.oracles import autograd_graph
from harness.oracles.differenced import DifferencedOracle

FORWARD_ONLY = 'the function has no backward. If that is intended, say so with skip=["gradient"]'


def advice(plan: Plan, finding: Finding) -> Iterator[str]:
    """To be called inside a session."""
    task, fn, call = plan.task, plan.task.fn, finding.sample.call
    outputs = [mismatch.position for mismatch in finding.mismatches if mismatch.kind == "output"]
    if outputs and (fn.written or fn.kept):
        yield from _outputs_that_are_arguments(fn, call, outputs)
    if stored := [captured.name for captured in fn.stored] + [label(path, call) for path in fn.counters]:
        yield f"the outputs include what it stores in {listed(stored)}"
    if not (outputs or finding.sample.variant):
        positions = positions_by_path(call)
        if written := [path for path in effects_of(fn, call).written if positions[path] not in call.mutates]:
            names = listed([label(path, call) for path in written])
            yield f"the function writes into {names}. If that is intended, name it in `mutates`"
            return
        candidate = Probe(fn, task.call, watched=False)
        if candidate.is_forward_only:
            yield FORWARD_ONLY
            return
        if plan.reference:
            yield from _missing_backwards(candidate, Probe(plan.reference, task.call, watched=False), finding)
    if isinstance(task.oracle, DifferencedOracle) and not (outputs or task.settings.waived_backwards):
        yield "the reference gives no gradient: the finite differences are those of the reference"
    if plan.reference and plan.reference.own_constants:
        yield f"the reference has other values than the function in {listed(plan.reference.own_constants)}"
    if plan.shared.replaced:
        yield f"the reference runs the same replaced kernel for {', '.join(plan.shared.replaced)}"
    if fn.seeds and finding.kind != "output" and _backward_draws(task, call):
        yield "the backward draws random numbers of its own: after the same forward, another seed changes it"
    if line := culprit(plan, finding):
        yield line


def _backward_draws(task: Task, call: Call) -> bool:
    runs = []
    for offset in (1, 1, 2, 3):
        seeds = Seeds(task.settings.seed, call.device, task.fn.seeds.generators, offset)
        if (seen := Observation(replace(task, fn=task.fn.replace(seeds=seeds)), call)).error:
            return False
        runs.append(seen.pull(draw_cotangents(seen.outputs, None, task.settings.seed)))
    return runs[1].repeats(runs[0]) and not all(run.repeats(runs[0]) for run in runs[2:])


def _outputs_that_are_arguments(fn: FlatFunction, call: Call, wrong: list[int]) -> Iterator[str]:
    if not (count := len(Probe(fn, call, watched=False).outputs or ())):
        return
    paths = [*fn.written, *fn.kept]
    updated = dict(enumerate(paths, count - len(paths)))
    for position in (at for at in wrong[:3] if at in updated):
        name = "the output" if count == 1 else f"output {position}"
        yield f"{name} is {label(updated[position], call)}, after the call"
    unwritten = set(fn.written) - set(effects_of(fn, call).written)
    if names := [label(path, call) for at, path in updated.items() if at in wrong and path in unwritten]:
        waiver = json.dumps([f"value of {name}" for name in names])
        yield f"the function leaves {listed(names)} as it was. If only the reference needs it: skip={waiver}"


def _missing_backwards(candidate: Probe, reference: Probe, finding: Finding) -> Iterator[str]:
    tracked = enumerate(zip(candidate.tracked, reference.tracked))
    if left := [f"output {at}" for at, sides in tracked if sides == (False, True)]:
        yield f"{listed(left)} has no backward. If it is meant to have none, detach it in the reference"
    reached = set(map(id, autograd_graph.leaves(reference.outputs)))
    wrong = [mismatch.position for mismatch in finding.mismatches if mismatch.kind == "gradient"]
    left = [reference.call.names[at] for at in wrong if id(reference.tensors[at]) not in reached]
    if left and reached and not reference.fn.detached:
        yield (
            f"the reference gives no gradient to {listed(left)}. If that is only because it uses NumPy "
            "or the like, put all of it under no_grad: its finite differences are then taken"
        )
