"""What a reference cannot be asked element by element, and is judged in another way."""

from dataclasses import replace

from harness import engine
from harness.adapters.randomness import Seeds
from harness.adapters.torch.plan import Plan, plan_for
from harness.adapters.torch.probe import Probe, share_apart
from harness.judge.observing import gradient_name
from harness.model.errors import listed
from harness.model.result import Result


def uses_draws_otherwise(plan: Plan, result: Result) -> bool:
    """Whether an output that failed is as far from the reference's as that is from its own on another seed.

    One side may keep an element if `u > p`, and the other if `u < 1 - p`.
    """
    task, output = plan.task, result.checks.get("output")
    if not (task.fn.seeds and plan.reference and output and output.finding and output.finding.mismatches):
        return False
    seeds = Seeds(task.settings.seed + 1, task.call.device, task.fn.seeds.generators)
    with engine.session(task.backend, task.call.device):
        candidate, reference, other = (
            Probe(fn, task.call, watched=False).values
            for fn in (task.fn, plan.reference, plan.reference.replace(seeds=seeds))
        )
    return 0 < share_apart(reference, other) <= 2 * share_apart(reference, candidate)


def with_unmatched_parameters(plan: Plan, result: Result) -> tuple[Plan, Result]:
    """Gradients to parameters that the reference has in another form, such as two weights packed in one.

    They are checked as without a reference. If that fails, its plan and result are given instead.
    """
    task = plan.task
    lacking = f"the reference has no tensor for {listed([task.call.names[at] for at in plan.unmatched])}"
    status = "skipped"
    if "gradcheck" not in task.settings.skip:
        settings = replace(task.settings, checks=("gradient",), named=False)
        with engine.session(task.backend, task.call.device):
            alone = plan_for(task.fn.fn, task.call.with_wrt(plan.unmatched), None, settings)
        alone = replace(alone, task=replace(alone.task, assume=task.assume, deadline=task.deadline))
        own = engine.run(alone.task)
        if (status := own.status) == "failed":
            own.remark(lacking)
            return alone, own
    if status == "passed" and not alone.task.ledger.open:
        result.notes.append(f"{lacking}, so finite differences confirmed the gradient to that")
    else:
        for at in plan.unmatched:
            task.ledger.owe(
                gradient_name(task.call, at), "give a reference that has it", lacking, task.settings
            )
    return plan, result
