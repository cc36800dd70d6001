"""Which gradients must be compared: each one that the solution gives, whether or not the task does."""

from collections.abc import Sequence

from harness.model.errors import listed
from harness.model.failure import Failure
from harness.model.result import Outcome
from harness.model.settings import Settings
from harness.task_files.backward import Reach
from harness.task_files.examination import HIDDEN_FROM_AUTOGRAD, Examination, Stage
from harness.task_files.options import GRADIENT_TO, waive_it
from harness.task_files.remote import RAISED, RemoteSolution
from harness.task_files.solution import Solution

_FORWARD_ONLY = "waive it with --forward-only"


def reach(remote: RemoteSolution, wrt: Sequence[int]) -> Reach:
    try:
        return remote.ask(Solution.reach, remote.example.with_wrt(wrt), on=remote.example)  # type: ignore[no-any-return]
    except RAISED as error:
        return Reach(error=str(error))


def list_obligations(exam: Examination, remote: RemoteSolution) -> tuple[Reach, str | None]:
    """The gradients that the solution gives, and what it lacks, in words.

    To have none is no fault, but a backward that falls short is unproved.
    """
    problem, options, verdict, ledger = exam.problem, exam.options, exam.verdict, exam.ledger
    if options.forward_only:
        return Reach(), None
    if not problem.reached:
        verdict.notes.append("only the output was checked: the task has no gradient")
        return Reach(), None
    names = problem.call.names
    wrt = [at for at in problem.call.wrt if not options.waives(GRADIENT_TO + names[at])]
    found = reach(remote, wrt)
    own = [name for name in found.own if not options.waives(GRADIENT_TO + name)]
    if found.is_broken:
        ledger.require("gradients", "the gradients", _FORWARD_ONLY, f"the backward raised {found.error}")
    for name in (*(names[at] for at in found.positions), *own):
        ledger.require(GRADIENT_TO + name, f"the {GRADIENT_TO}{name}", _FORWARD_ONLY)
    if found.positions or own:
        lacking = [at for at in wrt if at in problem.reached and at not in found.positions]
        for key in (GRADIENT_TO + names[at] for at in lacking if at in found.missed and found.withholding):
            why = f"{found.withholding[0]} returns None where a gradient is needed"
            ledger.require(key, f"the {key}", waive_it(key), why)
        verdict.gradient = "partial" if lacking else "checked"
        missing = (
            f"the solution has no gradient to {listed([names[at] for at in lacking])}" if lacking else None
        )
    else:
        verdict.gradient = "absent"
        missing = "the solution has no gradient" + (
            f": asking for one raised {found.error}" if found.error else ""
        )
    if missing and not options.require_gradient:
        verdict.notes.append(missing if found.positions or own else f"only the output was checked: {missing}")
    return found._replace(own=own), missing


def check_own(exam: Examination, stage: Stage, names: Sequence[str]) -> None:
    """The task has no gradient to a folded parameter. It must be the derivative of the solution's forward."""
    remote, options = stage.remote, exam.options
    settings = Settings(("gradient",), seed=options.seed, precision=options.precision, slack=options.slack)
    try:
        outcome = remote.ask(Solution.check_own_gradients, remote.example, names, settings)
    except RAISED as error:
        outcome = Outcome("inconclusive", str(error))
    if outcome.status == "failed":
        exam.fail(stage, "gradient", Failure(outcome.message, [HIDDEN_FROM_AUTOGRAD]))
    for name in names:
        if outcome.status == "passed":
            exam.ledger.meet(GRADIENT_TO + name)
        exam.ledger.explain(GRADIENT_TO + name, outcome.message)
    exam.verdict.notes.append(f"the task has no {listed(names)}, so finite differences judged that gradient")
