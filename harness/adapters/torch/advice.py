"""What only this frontend knows about a failure, as further lines of its message."""

import json
from collections.abc import Iterator

from harness.adapters.torch.pair import SAY_FORWARD_ONLY
from harness.adapters.torch.paths import label, positions_by_path, value_name
from harness.adapters.torch.plan import Plan
from harness.adapters.torch.probe import Probe, effects_of
from harness.adapters.torch.submodules import culprit
from harness.model.errors import listed
from harness.model.finding import Finding
from harness.oracles import autograd_graph
from harness.oracles.differenced import DifferencedOracle

FORWARD_ONLY = f"the function has no backward. {SAY_FORWARD_ONLY}"


def advice(plan: Plan, finding: Finding) -> Iterator[str]:
    task, call = plan.task, finding.sample.call
    outputs = [each.position for each in finding.mismatches if each.kind == "output"]
    paths = [*task.fn.written, *task.fn.kept]
    if outputs and paths and (count := len(Probe(task.fn, call, watched=False).outputs or ())):
        updated = dict(enumerate(paths, count - len(paths)))
        for position in (each for each in outputs[:3] if each in updated):
            name = "the output" if count == 1 else f"output {position}"
            yield f"{name} is {label(updated[position], call)}, after the call"
        written = effects_of(task.fn, call).written
        if left := [path for at, path in updated.items() if at in outputs and path not in written]:
            yield from _left_unwritten([label(path, call) for path in left if path in task.fn.written])
    if stored := [
        *(captured.name for captured in task.fn.stored),
        *(label(path, call) for path in task.fn.counters),
    ]:
        yield f"the outputs include what it stores in {listed(stored)}"
    if not (outputs or finding.sample.variant):
        positions = positions_by_path(call)
        written = [each for each in effects_of(task.fn, call).written if positions[each] not in call.mutates]
        if written:
            names = listed([label(each, call) for each in written])
            yield f"the function writes into {names}. If that is intended, name it in `mutates`"
            return
        if is_forward_only(plan):
            yield FORWARD_ONLY
            return
        yield from _outputs_without_a_backward(plan)
        yield from _inputs_without_a_reference_gradient(plan, finding)
    if isinstance(task.oracle, DifferencedOracle) and not outputs:
        yield "the reference gives no gradient: the finite differences are those of the reference"
    if plan.reference and plan.reference.own_constants:
        yield f"the reference has other values than the function in {listed(plan.reference.own_constants)}"
    if plan.shared.replaced:
        yield f"the reference runs the same replaced kernel for {', '.join(plan.shared.replaced)}"
    if task.fn.seeds and not outputs:
        yield "the function is random: does its backward use the numbers that its forward drew?"
    if line := culprit(plan, finding):
        yield line


def _left_unwritten(names: list[str]) -> Iterator[str]:
    if names:
        waiver = json.dumps([value_name(name).removeprefix("the ") for name in names])
        yield f"the function leaves {listed(names)} as it was. If only the reference needs it: skip={waiver}"


def is_forward_only(plan: Plan) -> bool:
    """To be called inside a session."""
    probe = Probe(plan.task.fn, plan.task.call, watched=False)
    return bool(probe.call.wrt) and (
        probe.lacks_backward or probe.refuses_backward or probe.overwrites_its_graph
    )


def _outputs_without_a_backward(plan: Plan) -> Iterator[str]:
    if plan.reference is not None:
        candidate, reference = (
            Probe(fn, plan.task.call, watched=False).tracked for fn in (plan.task.fn, plan.reference)
        )
        if left := [
            f"output {at}" for at, pair in enumerate(zip(candidate, reference)) if pair == (False, True)
        ]:
            yield f"{listed(left)} has no backward. If it is meant to have none, detach it in the reference"


def _inputs_without_a_reference_gradient(plan: Plan, finding: Finding) -> Iterator[str]:
    if plan.reference is None or plan.reference.detached:
        return
    probe = Probe(plan.reference, plan.task.call, watched=False)
    reached = set(map(id, autograd_graph.leaves(probe.outputs)))
    wrong = [each.position for each in finding.mismatches if each.kind == "gradient"]
    if reached and (left := [probe.call.names[at] for at in wrong if id(probe.tensors[at]) not in reached]):
        yield (
            f"the reference gives no gradient to {listed(left)}. If that is only because it uses NumPy "
            "or the like, put all of it under no_grad: its finite differences are then taken"
        )
