"""The solution as it was built: on the task's own inputs, on the engine's variants, and on other values."""

from dataclasses import replace

from harness import engine
from harness.judge.observing import gradient_name, output_name
from harness.judge.task import Task
from harness.model.finding import Finding
from harness.model.obligations import Ledger
from harness.model.result import Outcome
from harness.task_files import gradients, values
from harness.task_files.examination import Examination
from harness.task_files.options import as_flags
from harness.task_files.problem import Problem
from harness.task_files.trials import Trial
from harness.variants import controls, judging

# An excused gradient was still compared if its error is within this share of it, or so many bounds.
_TELLING_SHARE, _TELLING_BOUNDS = 0.1, 64
_OTHER_INPUTS = "any input but the task's own"


def list_obligations(exam: Examination, trial: Trial) -> None:
    ledger, options = exam.ledger, exam.options
    for name in trial.returned:
        ledger.require(name, name, "try other sizes with --set or a wider --dtype, or give --no-strict")
    ledger.require(
        _OTHER_INPUTS, _OTHER_INPUTS, "leave out --skip, or give --no-strict", "no variant was judged"
    )
    for check, flag, asked in (
        ("layout", "--layouts", options.layouts),
        ("shapes", "--shapes", options.shapes),
    ):
        if asked:
            why = f"the solution took no other {check} than the task's"
            ledger.require(check, f"the {check} check", f"leave out {flag}", why)


def check_example(exam: Examination, trial: Trial) -> Trial:
    """Nobody can ask a solution to be more accurate than the model that it replaces.

    Returns the trial without the gradients that were excused for that.
    """
    task = trial.task
    exam.result = result = engine.run(task)
    output, gradient = result.checks["output"], result.checks.get("gradient")
    why = f"is outside the bound, but so is that of the task's own Model in {task.dtype}"
    if finding := _as_wrong_as_the_task(output, task):
        message = f"{trial.outputs[finding.mismatches[0].position]} {why}; try smaller sizes, or --slack"
        result.checks = {"output": Outcome("inconclusive", message)}
        engine.concluded(result)
        return trial
    if output.status != "failed" and (finding := _as_wrong_as_the_task(gradient, task)):
        _excuse_gradients(exam, finding, why)
        wrt = sorted(set(task.call.wrt) - {mismatch.position for mismatch in finding.mismatches})
        settings = exam.options.settings(bool(wrt))
        task = replace(task, call=task.call.with_wrt(wrt), settings=settings, ledger=Ledger())
        return check_example(exam, trial._replace(task=task))
    exam.stop_if_failed(trial)
    # What the example left in doubt is for `account` to say, once the other variants have had their turn.
    result.status, result.message = "passed", ""
    return trial


def left_open(trial: Trial) -> Ledger:
    """For the trained values, which are a second example: a gradient may cancel at the initial ones alone."""
    call, ledger = trial.task.call, Ledger()
    of_gradients = {gradient_name(call, at) for at in call.wrt}
    for key, owed in trial.task.ledger.open.items():
        key = owed.subject if owed.subject in of_gradients else key
        ledger.require(key, owed.subject, owed.remedy, owed.reason)
    return ledger


def account(exam: Examination, trial: Trial, left: Ledger) -> None:
    """Carry over what the engine has ticked off, under the command's names and with its flags."""
    call, ledger, result = trial.task.call, exam.ledger, exam.result
    owed = {obligation.subject: obligation.reason for obligation in left.open.values()}
    keys = {
        "output": {output_name(at, len(trial.outputs)): name for at, name in enumerate(trial.outputs)},
        "gradient": {gradient_name(call, at): gradients.PREFIX + call.names[at] for at in call.wrt},
    }
    for check, by_subject in keys.items():
        doubts = {key: owed[subject] for subject, key in by_subject.items() if subject in owed}
        named = by_subject.keys() & left.subjects
        if by_subject and not named and result.checks[check].status != "passed":
            doubts = dict.fromkeys(by_subject.values(), result.checks[check].message)
        elif named and not doubts and result.checks[check].status != "passed":
            result.checks[check] = replace(result.checks[check], status="passed", message="on other values")
        remedy = f"waive it with {as_flags(doubts)}" if check == "gradient" else None
        for key in by_subject.values():
            if key in doubts:
                ledger.explain(key, doubts[key], remedy)
            else:
                ledger.meet(key)
    for check in trial.remote.took_other:
        ledger.meet(check)
    # With no output compared, not even --no-strict makes a pass.
    if all(map(ledger.is_open, trial.returned)):
        result.status, result.message = "inconclusive", "\n  ".join(ledger.shortfalls())


def _as_wrong_as_the_task(outcome: Outcome | None, task: Task) -> Finding | None:
    """Its finding, if the task's own model gets all of those tensors about as wrong in the same dtype."""
    finding = outcome.finding if outcome else None
    excused = finding and finding.mismatches and not controls.beyond_the_reference(task, finding)
    return finding if excused else None


def _excuse_gradients(exam: Examination, finding: Finding, why: str) -> None:
    exam.verdict.gradient = "partial"
    for mismatch in finding.mismatches:
        key = gradients.PREFIX + finding.sample.call.names[mismatch.position]
        near = judging.alike([mismatch.actual], [mismatch.expected], _TELLING_SHARE)
        if near or mismatch.is_within(_TELLING_BOUNDS):
            exam.ledger.meet(key)
            exam.verdict.notes.append(f"{mismatch.subject} {why}, so it was excused")
        else:
            exam.ledger.explain(key, f"it {why}", f"waive it with {as_flags([key])}")


def check_other_inputs(exam: Examination, trial: Trial, problem: Problem) -> None:
    if exam.ask(trial, values.of_inputs(problem, trial.task)):
        exam.ledger.meet(_OTHER_INPUTS)
