"""A result that did not fail, with all that its task still owes."""

from collections.abc import Sequence
from dataclasses import replace

from harness.judge.task import Task
from harness.model.errors import UsageError, listed, unknown_name
from harness.model.obligations import Ledger
from harness.model.result import Outcome, Result
from harness.model.settings import Settings

WAIVE_GRADIENTS = 'if that is intended, say so with skip=["gradient"]'
NO_REFERENCE_GRADIENT = "the reference gives no gradient, so finite differences of it were taken"
_ONLY_THE_DERIVATIVE = "with no reference, this shows only that the backward is the derivative of the forward"


def owe_forward(ledger: Ledger) -> None:
    remedy = "give an independent one, or reference=None to check the backward alone"
    ledger.require("forward", "the forward", remedy, "the reference is the function itself")


def _waived_tensors(task: Task, result: Result) -> list[str]:
    """The tensors in `skip`. Raises UsageError for one that the call does not have."""
    names = sorted(name for name in task.settings.skip if " " in name)
    if result.status == "passed":
        _require_known(task, names, ())
    return names


def require_known_gradients(task: Task, others: Sequence[str] = ()) -> None:
    """For a failure, which may be the very one that a misspelt name was meant to waive."""
    _require_known(
        task, sorted(name for name in task.settings.skip if name.startswith("gradient to")), others
    )


def _require_known(task: Task, names: Sequence[str], others: Sequence[str]) -> None:
    subjects = [*task.ledger.subjects, *(f"the gradient to {name}" for name in (*task.call.names, *others))]
    subjects += [f"the value of {name}" for name in task.call.names]
    for name in names:
        if not any(map(Settings(skip=frozenset([name])).waives, subjects)):
            known = [subject.removeprefix("the ") for subject in subjects]
            raise UsageError(f"skip: {unknown_name('check, variant or tensor', name, known)}")


def _compares_nothing(task: Task, gradient: Outcome | None) -> bool:
    """Whether `skip` leaves no output and no gradient. The variants then pass with nothing to look at."""
    settings, owed = task.settings, task.ledger.subjects
    if settings.wants_gradients and task.call.wrt and not (gradient and gradient.status == "skipped"):
        return False
    return "output" in settings.skip or (
        "output" in settings.checks and bool(owed) and all(map(settings.waives, owed))
    )


def accounted_for(result: Result, task: Task, asked: Settings, has_reference: bool, marked: bool) -> Result:
    """`marked` says whether the caller asked for gradients by `requires_grad`."""
    ledger, notes = task.ledger, list(result.notes)
    if waived := _waived_tensors(task, result):
        notes.append(f"waived with skip: {', '.join(waived)}")
    gradient = result.checks.get("gradient")
    if result.status == "passed" and _compares_nothing(task, gradient):
        message = "skip leaves no output and no gradient to compare"
        return replace(result, status="inconclusive", message=message, notes=notes)
    # Of a function that ran, the gradient check is skipped only if nothing is differentiable.
    if result.status == "passed" and gradient and gradient.status == "skipped":
        if not has_reference:
            # Outputs that merely agree with the function itself are no verdict.
            result = replace(result, status="inconclusive", message=gradient.message)
        elif marked and not asked.named:
            reason = f"only the outputs were checked: {gradient.message}"
            ledger.require("gradient", "any gradient", WAIVE_GRADIENTS, reason)
        elif not asked.named:
            notes.append(f"only the outputs were checked, as {gradient.message}")
    if result.status != "passed":
        advice = "" if has_reference else "; give a reference with reference="
        return replace(result, message=result.message + advice, notes=notes, warnings=ledger.shortfalls())
    for name in asked.checks:
        outcome = result.checks.get(name, Outcome("skipped", "it does not apply"))
        if name == "higher-order":
            # Few kernels have a forward mode, but each order was asked for.
            for order in range(3, asked.order + 1):
                why = (outcome.refused | outcome.not_checked).get(variant := f"order-{order}")
                if why and variant not in asked.skip:
                    subject, remedy = f"the derivative of order {order}", f"ask for order={order - 1}"
                    ledger.require(variant, subject, remedy, f"it was not judged ({why})")
        elif outcome.status != "passed" and (asked.named or name == "second-order"):
            reason = f"{name} was asked for, and is {outcome.status}: {outcome.message}"
            ledger.require(name, f"the {name} check", f'waive it with skip=["{name}"]', reason)
    if not has_reference:
        unjudged = [task.call.names[at] for at in task.call.mutates if at in task.call.pinned]
        buffers = f"; buffers were not judged, beyond being finite: {listed(unjudged)}" if unjudged else ""
        result = replace(result, message=_ONLY_THE_DERIVATIVE + buffers)
    return replace(result, notes=notes, warnings=[*result.warnings, *ledger.shortfalls()])
