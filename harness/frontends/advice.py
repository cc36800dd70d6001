"""What only this frontend knows about a failure, as further lines of its message."""

from collections.abc import Iterator

from harness.frontends.effects import label
from harness.frontends.submodules import culprit
from harness.frontends.survey import Survey
from harness.frontends.tasks import Plan
from harness.model.finding import Finding
from harness.oracles.differenced import DifferencedOracle

FORWARD_ONLY = 'the function has no backward. If it is meant to have none, say so with skip=["gradient"]'


def advice(plan: Plan, finding: Finding) -> Iterator[str]:
    task, call = plan.task, finding.sample.call
    outputs = [each.position for each in finding.mismatches if each.kind == "output"]
    paths = [*task.fn.written, *task.fn.kept]
    if outputs and paths and (count := len(Survey(task.fn, call, watched=False).outputs or ())):
        updated = dict(enumerate(paths, count - len(paths)))
        for position in (each for each in outputs[:3] if each in updated):
            name = "the output" if count == 1 else f"output {position}"
            yield f"{name} is {label(updated[position], call)}, after the call"
    if plan.forward_only and not (outputs or finding.sample.variant):
        yield FORWARD_ONLY
        return
    if isinstance(task.oracle, DifferencedOracle) and not outputs:
        yield "the reference gives no gradient: the finite differences are those of the reference"
    if plan.shared.replaced:
        yield f"the reference runs the same replaced kernel for {', '.join(plan.shared.replaced)}"
    if task.fn.seeds and not outputs:
        yield "the function is random: does its backward use the numbers that its forward drew?"
    if line := culprit(plan, finding):
        yield line
