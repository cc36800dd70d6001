"""From a task's file and a solution's to a verdict. The solution runs in another process."""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from harness import engine
from harness.backends.torch import TorchBackend
from harness.engine.isolation import Died, Process
from harness.failures.explain import explain
from harness.frontends import fatal, memory
from harness.frontends.arguments import working_dtype
from harness.frontends.task_files import loading, solution, soundness, values
from harness.frontends.task_files.options import CHECKS, Options
from harness.frontends.task_files.problem import Problem
from harness.frontends.task_files.remote import RemoteSolution, SolutionDied
from harness.frontends.task_files.verdict import Verdict
from harness.frontends.tasks import task_for
from harness.inputs import fairness
from harness.inputs.validity import NOT_ASSUMED
from harness.judge import watching
from harness.judge.task import Task
from harness.model.errors import UsageError, unknown_name
from harness.model.finding import Finding, Mismatch
from harness.model.result import Outcome, Result

# Importing a solution may compile its kernels.
_BUILDING_SECONDS = 600.0
_STDERR = 2
_MOST_CONSTANTS = 16
_WAIVING = "if that cannot occur in your use, waive it with "
_WAIVER = re.compile(rf"(?<={_WAIVING})skip=(\[.*\])$")
_HIDDEN_FROM_AUTOGRAD = "  if the solution is not meant to have a gradient, give --forward-only"


def judge(task_path: Path, solution_path: Path, options: Options) -> Verdict:
    """It raises nothing for a bad file or option: the verdict's status is then "error"."""
    verdict = Verdict(str(task_path), str(solution_path), overrides=list(options.overrides))
    try:
        validate(options)
        verdict.device = device = usable_device(options.device)
        if not solution_path.is_file():
            raise UsageError(f"there is no file {solution_path}")
        # Standard output is the verdict's. The other process starts while the task is studied.
        with (
            redirect_stdout(sys.stderr),
            _path_kept(),
            Process(stdout=_STDERR) as process,
            engine.session(TorchBackend(), device),
        ):
            _Judge(verdict, options, process).run(Problem(task_path, options, device), solution_path)
    except memory.TooLarge as error:
        verdict.status = "error"
        verdict.message = f"{task_path}: {error.need}. {_how_to_shrink(task_path)}"
    except UsageError as error:
        verdict.status, verdict.message = "error", str(error)
    return verdict


def validate(options: Options) -> None:
    options.validate()
    checked = (name for check in CHECKS for name in getattr(engine.check_named(check), "VARIANTS", ()))
    known = {*checked, *values.VARIANTS}
    for name in set(options.skip) - known:
        raise UsageError(f"--skip: {unknown_name('variant', name, known)}")


def _how_to_shrink(task: Path) -> str:
    constants = ", ".join(loading.constants_of(task)[:_MOST_CONSTANTS])
    return f"Make it smaller with --set NAME=VALUE; its constants are {constants or 'none, so edit the file'}"


def usable_device(asked: str | None) -> str:
    device = asked or ("cuda" if torch.cuda.is_available() else "cpu")
    if problem := TorchBackend().device_problem(device):
        raise UsageError(f"device {device} cannot be used: {problem}")
    return device


@contextmanager
def _path_kept() -> Iterator[None]:
    before = list(sys.path)
    try:
        yield
    finally:
        sys.path[:] = before


class _Judge:
    def __init__(self, verdict: Verdict, options: Options, process: Process) -> None:
        self._verdict, self._options, self._process = verdict, options, process

    def run(self, problem: Problem, path: Path) -> None:
        verdict, options = self._verdict, self._options
        verdict.dtype = working_dtype(problem.call).name
        if options.overrides:
            verdict.notes.append(f"checked with {', '.join(options.overrides)}, not at the task's own size")
        verdict.notes += [f"the variant {each} was waived" for each in options.skip]
        remote = RemoteSolution(self._process, problem.call, options.timeout)
        habits = soundness.habits(problem)
        task = self._task(problem, habits, remote)
        soundness.require_meaning(problem, task)
        if why := self._start(problem, path):
            verdict.status, verdict.message = "failed", f"{path}: {why}"
            return
        if next(problem.model.buffers(), None) is not None:
            verdict.notes.append("buffers, such as running statistics, are not compared")
        try:
            self._check(problem, task, remote)
            if verdict.status == "passed":
                self._note_ops(remote, task, habits.ops)
        except SolutionDied as death:
            self._record_death(death, task)

    def _task(self, problem: Problem, habits: soundness.Habits, remote: RemoteSolution) -> Task:
        """The task of checking the model against itself, with the solution then put in its place."""
        call = problem.call.with_wrt(habits.wrt)
        task = task_for(
            partial(problem.reference),
            call,
            partial(problem.reference),
            self._options.settings(bool(call.wrt)),
        )
        call = replace(task.call, mutates=habits.mutates)
        return replace(task, call=call, backend=remote, fn=None, assume=remote.can_take)

    def _start(self, problem: Problem, path: Path) -> str | None:
        arguments = path, problem.init_arguments(), self._options, problem.call.device
        try:
            raised = self._process.call(
                solution.start, *arguments, timeout=self._options.timeout or _BUILDING_SECONDS
            )
        except Died as death:
            return "\n  ".join([f"{death.cause}, while it was imported or ModelNew was built", *death.lines])
        return raised and f"ModelNew cannot be built: {raised.error}"

    def _check(self, problem: Problem, task: Task, remote: RemoteSolution) -> None:
        wrt, missing = ([], None) if self._options.forward_only else self._gradients(task, remote)
        remote.trained = wrt
        task, result = self._run(task, wrt)
        if result.status != "failed":
            _add_values(result, values.check(problem, task, remote))
        asked = {"layout": self._options.layouts, "shapes": self._options.shapes}
        result.warnings += [
            f"the {name} check was asked for, but no other {name} than the task's could be compared"
            for name, is_asked in asked.items()
            if is_asked and result.status == "passed" and name not in remote.took_other
        ]
        if missing and self._options.require_gradient and result.status != "failed":
            result.checks["gradient"] = Outcome("failed", f"a gradient is required, but {missing}")
        elif missing:
            self._verdict.notes.append(
                f"{missing}; that was not checked" if wrt else f"only the output was checked: {missing}"
            )
        if unseen := [task.call.names[at] for at in values.constant_parameters(problem) if at not in wrt]:
            self._verdict.notes.append(
                f"a solution that ignores {', '.join(unseen)} would pass: each is built with one value "
                "throughout, and only a parameter with a gradient is varied"
            )
        self._conclude(engine.concluded(result))
        if result.status == "failed" and result.finding:
            of_the_example = result.finding.sample.check == "gradient"
            explain(task, result, self._options.error_dir)
            result.message = _WAIVER.sub(_as_flags, result.message)
            if result.finding.sample.variant in values.VARIANTS:
                result.message += f"\n  {_WAIVING}--skip {result.finding.sample.variant}"
            if of_the_example and not self._options.require_gradient:
                headline, *rest = result.message.splitlines()
                result.message = "\n".join([headline, _HIDDEN_FROM_AUTOGRAD, *rest])
            self._conclude(result)

    def _run(self, task: Task, wrt: Sequence[int]) -> tuple[Task, Result]:
        """Nobody can ask a solution to be more accurate than the model that it replaces."""
        task = replace(task, call=task.call.with_wrt(wrt), settings=self._options.settings(bool(wrt)))
        result = engine.run(task)
        why = f"is outside the bound, but so is that of the task's own Model in {task.dtype}"
        if excused := _excused(result.checks.get("output"), task):
            message = f"{excused[0].subject} {why}; try smaller sizes, or --slack"
            result.checks = {"output": Outcome("inconclusive", message)}
        elif excused := _excused(result.checks.get("gradient"), task):
            self._verdict.gradient = "partial"
            self._verdict.notes += [f"{each.subject} {why}, so it was left out" for each in excused]
            return self._run(task, sorted(set(wrt) - {each.position for each in excused}))
        return task, engine.concluded(result)

    def _gradients(self, task: Task, remote: RemoteSolution) -> tuple[list[int], str | None]:
        """The positions whose gradients can be compared, and what is missing."""
        call, wanted = task.call, task.call.wrt
        if not wanted:
            self._verdict.notes.append("only the output was checked: the task has no gradient")
            return [], None
        parameters = {at: (call.names[at], call.arrays[at]) for at in wanted if at in call.pinned}
        shared = remote.ask("match", call, parameters)
        asked = [at for at in wanted if at not in call.pinned or at in shared]
        found = remote.ask("reached", call, remote.as_sent(call.with_wrt(asked)))
        self._verdict.gradient = "absent"
        if isinstance(found, solution.Raised):
            return [], f"the solution has no gradient: asking for one raised {found.error}"
        if not found:
            return [], "the solution has no gradient"
        lacking = ", ".join(call.names[at] for at in wanted if at not in found)
        self._verdict.gradient = "partial" if lacking else "checked"
        return found, f"the solution has no gradient to {lacking}" if lacking else None

    def _conclude(self, result: Result) -> None:
        verdict = self._verdict
        if result.replay:
            # That line needs a Python function. This command, run again, meets the same inputs.
            result.message = result.message.removesuffix(result.replay) + f"the inputs are in {result.saved}"
            result.replay = None
        for outcome in result.checks.values():
            outcome.not_checked = {
                variant: why.replace(
                    NOT_ASSUMED, "the solution may rely on its parameters as they were built"
                )
                for variant, why in outcome.not_checked.items()
            }
        verdict.result = result
        verdict.notes += [note for note in result.notes if note not in verdict.notes]
        proven = result.status == "passed" and not result.warnings
        verdict.status = "passed" if proven else "failed" if result.status == "failed" else "inconclusive"
        why = result.message.removeprefix(f"{result.id}: ") or "; ".join(result.warnings)
        verdict.message = "" if proven else f"{verdict.solution}: {why}"

    def _note_ops(self, remote: RemoteSolution, task: Task, theirs: set[str]) -> None:
        """Last of all, as compiled code runs eagerly while it is watched."""
        call = task.call.with_wrt(())
        self._verdict.only_task_ops = remote.ask("ops_used", call, remote.as_sent(call)) == theirs
        if self._verdict.only_task_ops:
            self._verdict.notes.append("the solution only calls the task's own torch ops")

    def _record_death(self, death: SolutionDied, task: Task) -> None:
        lines = [f"{death.cause}, during {watching.describe(death.sample)}", *death.lines]
        if self._verdict.status == "failed":
            self._verdict.message += "\n  after that, " + "\n  ".join(lines)
            return
        record = fatal.record_of(Finding(death.sample, watching.CRASHED), "", task.settings)
        self._conclude(fatal.failed(record, death.sample.check, "\n  ".join(lines), self._options.error_dir))


def _excused(outcome: Outcome | None, task: Task) -> Sequence[Mismatch]:
    """Its wrong tensors, if the task's own model gets all of them about as wrong in the same dtype."""
    finding = outcome.finding if outcome else None
    if finding and finding.mismatches and not fairness.beyond_the_reference(task, finding):
        return finding.mismatches
    return ()


def _as_flags(waiver: re.Match[str]) -> str:
    return " ".join(f"--skip {name}" for name in json.loads(waiver[1]) if name not in CHECKS)


def _add_values(result: Result, outcomes: dict[str, Outcome]) -> None:
    total = result.checks.setdefault("values", Outcome("skipped"))
    for label, outcome in outcomes.items():
        if outcome.status == "failed":
            result.checks["values"] = outcome
        elif outcome.status == "passed":
            total.status, total.message = "passed", ""
        else:
            total.not_checked[label] = outcome.message
    if not any(outcome.status in ("passed", "failed") for outcome in outcomes.values()):
        result.warnings.append("no input but the example could be compared")
