"""The solution as it was built, on the task's inputs and on others, and the account of what was compared."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from harness import engine
from harness.judge.observing import gradient_name, output_name
from harness.judge.task import Task
from harness.model.allowances import INEXACT_TASK
from harness.model.finding import Finding
from harness.model.obligations import Ledger
from harness.model.result import Outcome
from harness.task_files import values
from harness.task_files.examination import Examination, Stage
from harness.task_files.options import GRADIENT_TO, waive_it
from harness.variants import controls
from harness.variants.validity import alike
from harness.variants.variant import Trial

# An inexact task's gradient is also excused if the solution's is within this share of the exact one.
_NEAR = 0.1
_OTHER_INPUTS = "any input but the task's own"


def list_obligations(exam: Examination, stage: Stage) -> None:
    ledger, options = exam.ledger, exam.options
    for name in stage.returned:
        ledger.require(name, name, "try other sizes with --set or a wider --dtype, or give --no-strict")
    ledger.require(
        _OTHER_INPUTS, _OTHER_INPUTS, "leave out --skip, or give --no-strict", "no variant was judged"
    )
    for check, flag in (("layout", "layouts"), ("shapes", "shapes")):
        if getattr(options, flag):
            why = f"the solution took no other {check} than the task's"
            ledger.require(check, f"the {check} check", f"leave out --{flag}", why)


def check_example(exam: Examination, stage: Stage) -> Stage:
    """Nobody can ask a solution to be more accurate than the model that it replaces.

    Returns the stage without the gradients that were set aside for that.
    """
    task = stage.task
    exam.result = result = engine.run(task)
    output, gradient = result.checks["output"], result.checks.get("gradient")
    why = f"is outside the bound, but so is that of the task's own Model in {task.dtype}"
    if finding := _as_wrong_as_the_task(output, task):
        message = f"{stage.outputs[finding.mismatches[0].position]} {why}; try smaller sizes, or --slack"
        result.checks = {"output": Outcome("inconclusive", message, allowances=[INEXACT_TASK.name])}
        engine.concluded(result)
        return stage
    if output.status != "failed" and (finding := _as_wrong_as_the_task(gradient, task)):
        _excuse_gradients(exam, finding, why)
        wrt = sorted(set(task.call.wrt) - {mismatch.position for mismatch in finding.mismatches})
        settings = exam.options.settings(bool(wrt))
        task = replace(task, call=task.call.with_wrt(wrt), settings=settings, ledger=Ledger())
        return check_example(exam, stage._replace(task=task))
    exam.stop_if_failed(stage)
    # What the example left in doubt is for `account` to say, once the other variants have had their turn.
    result.status, result.message = "passed", ""
    return stage


def _as_wrong_as_the_task(outcome: Outcome | None, task: Task) -> Finding | None:
    """Its finding, if the task's own model gets all of those tensors about as wrong in the same dtype."""
    finding = outcome.finding if outcome and INEXACT_TASK else None
    excused = finding and finding.mismatches and not controls.beyond_the_reference(task, finding)
    return finding if excused else None


def _excuse_gradients(exam: Examination, finding: Finding, why: str) -> None:
    exam.verdict.gradient = "partial"
    for mismatch in finding.mismatches:
        key = GRADIENT_TO + finding.sample.call.names[mismatch.position]
        near = alike([mismatch.actual], [mismatch.expected], _NEAR)
        if near or mismatch.is_within(INEXACT_TASK.size):
            exam.excuse("gradient", key, INEXACT_TASK, f"{mismatch.subject} {why}, so it was excused")
        else:
            exam.ledger.explain(key, f"it {why}", waive_it(key))


def check_other_inputs(exam: Examination, stage: Stage) -> None:
    variants = values.of_inputs(exam.problem, stage.task)
    variants = {name: values.with_and_without_grad(trials) for name, trials in variants.items()}
    if exam.ask(stage, variants | {"in-place": _in_place(exam, stage)}):
        exam.ledger.meet(_OTHER_INPUTS)


def _in_place(exam: Examination, stage: Stage) -> Iterator[Trial]:
    example = stage.task.call.with_wrt(())
    for call in values.other_calls(exam.problem, stage.task):
        pairs = list(zip(call.arrays, example.arrays))
        if all(new.shape == old.shape for new, old in pairs) and not all(
            np.array_equal(*pair) for pair in pairs
        ):
            stage.remote.before = example
            yield Trial(call.with_wrt(()), "after the same tensors were given new values")
            # A failure never comes back here, and so is looked into under the same condition.
            stage.remote.before = None
            return


def carry_over(first: Task, second: Task) -> None:
    """The trained values are a second example, as a gradient may cancel at the initial ones alone."""
    gradients = {gradient_name(first.call, at) for at in first.call.wrt}
    for key, owed in first.ledger.open.items():
        key = owed.subject if owed.subject in gradients else key
        second.ledger.require(key, owed.subject, owed.remedy, owed.reason)


def account(exam: Examination, stage: Stage, left: Ledger) -> None:
    """Tick off what the engine has compared, under the command's names. `left` has what it has not."""
    call, ledger, result = stage.task.call, exam.ledger, exam.result
    owed = {obligation.subject: obligation.reason for obligation in left.open.values()}
    keys = {
        "output": {output_name(at, len(stage.outputs)): name for at, name in enumerate(stage.outputs)},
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
    for check in stage.remote.took_other:
        ledger.meet(check)
    # With no output compared, not even --no-strict makes a pass.
    if all(map(ledger.is_open, stage.returned)):
        result.status, result.message = "inconclusive", "\n  ".join(ledger.shortfalls())
