"""The solution on the task's own inputs, and the account of which outputs and gradients were compared."""

from dataclasses import replace

from harness import engine
from harness.judge.observing import gradient_name, output_name
from harness.judge.task import Task
from harness.model.allowances import INEXACT_TASK
from harness.model.finding import Finding
from harness.model.obligations import Ledger
from harness.model.result import Outcome
from harness.task_files.examination import Examination, Trial
from harness.task_files.options import GRADIENT_TO, waive_it
from harness.variants import controls

# An inexact task's gradient is also excused if the solution's is within this share of the exact one.
_NEAR = 0.1
OTHER_INPUTS = "any input but the task's own"


def list_obligations(exam: Examination, trial: Trial) -> None:
    ledger, options = exam.ledger, exam.options
    for name in trial.returned:
        ledger.require(name, name, "try other sizes with --set or a wider --dtype, or give --no-strict")
    ledger.require(
        OTHER_INPUTS, OTHER_INPUTS, "leave out --skip, or give --no-strict", "no variant was judged"
    )
    for check, flag in (("layout", "layouts"), ("shapes", "shapes")):
        if getattr(options, flag):
            why = f"the solution took no other {check} than the task's"
            ledger.require(check, f"the {check} check", f"leave out --{flag}", why)


def check_example(exam: Examination, trial: Trial) -> Trial:
    """Nobody can ask a solution to be more accurate than the model that it replaces.

    Returns the trial without the gradients that were set aside for that.
    """
    task = trial.task
    exam.result = result = engine.run(task)
    output, gradient = result.checks["output"], result.checks.get("gradient")
    why = f"is outside the bound, but so is that of the task's own Model in {task.dtype}"
    if finding := _as_wrong_as_the_task(output, task):
        message = f"{trial.outputs[finding.mismatches[0].position]} {why}; try smaller sizes, or --slack"
        result.checks = {"output": Outcome("inconclusive", message, allowances=[INEXACT_TASK.name])}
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


def _as_wrong_as_the_task(outcome: Outcome | None, task: Task) -> Finding | None:
    """Its finding, if the task's own model gets all of those tensors about as wrong in the same dtype."""
    finding = outcome.finding if outcome and INEXACT_TASK else None
    excused = finding and finding.mismatches and not controls.beyond_the_reference(task, finding)
    return finding if excused else None


def _excuse_gradients(exam: Examination, finding: Finding, why: str) -> None:
    exam.verdict.gradient = "partial"
    for mismatch in finding.mismatches:
        key = GRADIENT_TO + finding.sample.call.names[mismatch.position]
        near = controls.alike([mismatch.actual], [mismatch.expected], _NEAR)
        if near or controls.is_within(replace(finding, mismatches=[mismatch]), INEXACT_TASK.size):
            exam.excuse("gradient", key, INEXACT_TASK, f"{mismatch.subject} {why}, so it was excused")
        else:
            exam.ledger.explain(key, f"it {why}", waive_it(key))


def carry_over(first: Task, second: Task) -> None:
    """The trained values are a second example, as a gradient may cancel at the initial ones alone."""
    gradients = {gradient_name(first.call, at) for at in first.call.wrt}
    for key, owed in first.ledger.open.items():
        key = owed.subject if owed.subject in gradients else key
        second.ledger.require(key, owed.subject, owed.remedy, owed.reason)


def account(exam: Examination, trial: Trial, left: Ledger) -> None:
    """Tick off what the engine has compared, under the command's names. `left` has what it has not."""
    call, ledger, result = trial.task.call, exam.ledger, exam.result
    owed = {obligation.subject: obligation.reason for obligation in left.open.values()}
    keys = {
        "output": {output_name(at, len(trial.outputs)): name for at, name in enumerate(trial.outputs)},
        "gradient": {gradient_name(call, at): GRADIENT_TO + call.names[at] for at in call.wrt},
    }
    for check, by_subject in keys.items():
        doubts = {key: owed[subject] for subject, key in by_subject.items() if subject in owed}
        if by_subject and (outcome := result.checks[check]).status != "passed":
            if not by_subject.keys() & left.subjects:
                doubts = dict.fromkeys(by_subject.values(), outcome.message)
            elif not doubts:
                outcome.status, outcome.message = "passed", "on other values"
        for key in by_subject.values():
            if key in doubts:
                ledger.explain(key, doubts[key], waive_it(*doubts) if check == "gradient" else None)
            else:
                ledger.meet(key)
    for check in trial.remote.took_other:
        ledger.meet(check)
    # With no output compared, not even --no-strict makes a pass.
    if all(map(ledger.is_open, trial.returned)):
        result.status, result.message = "inconclusive", "\n  ".join(ledger.shortfalls())
