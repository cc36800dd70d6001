"""Which gradients must be compared: each one that the solution gives, whether or not the task does."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from harness.model.errors import listed
from harness.model.obligations import Ledger
from harness.model.result import Outcome
from harness.model.settings import Settings
from harness.task_files.backward import Reach
from harness.task_files.examination import HIDDEN_FROM_AUTOGRAD, Examination
from harness.task_files.options import Options, as_flags
from harness.task_files.remote import RemoteSolution
from harness.task_files.serving import Raised
from harness.task_files.soundness import Gradients
from harness.task_files.trials import Trial

PREFIX = "gradient to "
FORWARD_ONLY = "waive it with --forward-only"


@dataclass
class Offer:
    """What a solution has of a backward."""

    # As the record's `gradient` has it.
    status: str = "not checked"
    # The positions whose gradients can be compared with the task's, and the names of its own parameters.
    wrt: list[int] = field(default_factory=list)
    own: list[str] = field(default_factory=list)
    # What it lacks, in words.
    missing: str | None = None


def reach(remote: RemoteSolution, positions: Sequence[int]) -> Reach:
    answer = remote.ask("reach", remote.as_sent(remote.example.with_wrt(positions)))
    return Reach(error=answer.error) if isinstance(answer, Raised) else answer


def offer(exam: Examination, remote: RemoteSolution, task: Gradients) -> Offer:
    """It enters them in the ledger. To have none is no fault, but a backward that falls short is unproved."""
    if exam.options.forward_only:
        return Offer()
    if not task.reached:
        exam.verdict.notes.append("only the output was checked: the task has no gradient")
        return Offer()
    found = _offer(remote, task, exam.options, exam.ledger)
    exam.verdict.gradient = found.status
    if found.missing and not exam.options.require_gradient:
        none = found.status == "absent"
        exam.verdict.notes.append(f"only the output was checked: {found.missing}" if none else found.missing)
    return found


def _offer(remote: RemoteSolution, task: Gradients, options: Options, ledger: Ledger) -> Offer:
    names = remote.example.names
    wanted = [at for at in task.reached if not options.waives(PREFIX + names[at])]
    found = reach(remote, [at for at in task.allowed if not options.waives(PREFIX + names[at])])
    own = [name for name in found.own if not options.waives(PREFIX + name)]
    if found.is_broken:
        ledger.require("gradients", "the gradients", FORWARD_ONLY, f"the backward raised {found.error}")
    if found.error:
        return Offer("absent", missing=f"the solution has no gradient: asking for one raised {found.error}")
    if not (found.positions or own):
        return Offer("absent", missing="the solution has no gradient")
    for name in (*(names[at] for at in found.positions), *own):
        ledger.require(PREFIX + name, f"the {PREFIX}{name}", FORWARD_ONLY)
    for at in (at for at in found.missed if found.withholding and at in wanted):
        why = f"{found.withholding[0]} returns None where a gradient is needed"
        remedy = f"waive it with {as_flags([PREFIX + names[at]])}"
        ledger.require(PREFIX + names[at], f"the {PREFIX}{names[at]}", remedy, why)
    lacking = [names[at] for at in wanted if at not in found.positions]
    missing = f"the solution has no gradient to {listed(lacking)}" if lacking else None
    return Offer("partial" if lacking else "checked", list(found.positions), own, missing)


def check_own(exam: Examination, trial: Trial, names: Sequence[str]) -> None:
    """The task has no gradient to a folded parameter. It must be the derivative of the solution's forward."""
    remote, options = trial.remote, exam.options
    settings = Settings(("gradient",), seed=options.seed, precision=options.precision, slack=options.slack)
    arguments = remote.as_sent(remote.example), names, settings
    answer = remote.connection.build("ask", remote.rebuilt, (), "check_own_gradients", *arguments)
    outcome = Outcome("inconclusive", answer.error) if isinstance(answer, Raised) else answer
    if outcome.status == "failed":
        exam.fail(trial, "gradient", f"{outcome.message}\n  {HIDDEN_FROM_AUTOGRAD}")
    for name in names:
        if outcome.status == "passed":
            exam.ledger.meet(PREFIX + name)
        exam.ledger.explain(PREFIX + name, outcome.message)
    exam.verdict.notes.append(f"the task has no {listed(names)}, so finite differences judged that gradient")
