"""A verdict in the making: what must still be compared, and the first failure, in the command's own words."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from harness import engine
from harness.adapters import fatal
from harness.engine.variant_loop import VariantLoop
from harness.failures.explain import explain
from harness.judge import crash_context, verdicts
from harness.judge.task import Task
from harness.model.allowances import Allowance
from harness.model.failure import Failure
from harness.model.finding import Finding
from harness.model.obligations import Ledger
from harness.model.result import Outcome, Result
from harness.task_files.options import CHECKS, as_flags
from harness.task_files.outputs import output_names
from harness.task_files.pairing import Pairing
from harness.task_files.problem import Effects, Problem
from harness.task_files.remote import RemoteSolution, SolutionDied
from harness.task_files.solution import Binding
from harness.task_files.values import VARIANTS
from harness.task_files.verdict import Verdict
from harness.variants.variant import Trials

HIDDEN_FROM_AUTOGRAD = "if the solution is not meant to have a gradient, give --forward-only"
Hints = Callable[[Finding], Sequence[str]]


class Failed(Exception):
    """The verdict is complete."""


class Stage(NamedTuple):
    """One build of the solution against the task's model."""

    task: Task
    remote: RemoteSolution
    # As a message names them. The last are the tensors at `written`, as the call leaves them.
    outputs: list[str]
    written: Sequence[int]

    @property
    def returned(self) -> list[str]:
        return self.outputs[: len(self.outputs) - len(self.written)]


class Examination:
    pairing: Pairing
    # That of the task's own inputs. Later steps add to its checks.
    result: Result

    def __init__(self, problem: Problem, verdict: Verdict) -> None:
        self.problem, self.options, self.verdict, self.ledger = problem, problem.options, verdict, Ledger()
        self._excuses: list[tuple[str, Outcome]] = []

    def binding(self, effects: Effects) -> Binding:
        """All that the solution holds, and that is not waived, is compared after each call."""
        problem, call, places = self.problem, self.problem.call, self.pairing.places
        inputs = range(len(call.arrays) - len(call.pinned))
        held = [at for at in sorted([*inputs, *places]) if not self.options.waives(call.names[at])]
        written = [at for at in held if at in effects.written]
        unwritten = [at for at in held if at not in written and at in problem.buffers]
        return Binding(effects.form, places, written, unwritten, bool(problem.updated))

    def stage(
        self, remote: RemoteSolution, binding: Binding, wrt: Sequence[int], evaluating: bool = False
    ) -> Stage:
        """The engine lists the outputs and gradients in the stage's own ledger, and ticks them off there."""
        problem, written = self.problem, binding.written
        remote.trained = [at for at in wrt if at not in written]
        task = replace(
            problem.against_itself(written, evaluating),
            call=problem.call.with_arrays(remote.example.arrays).with_wrt(wrt),
            settings=self.options.settings(bool(wrt)),
            backend=remote,
            fn=None,
            assume=remote.can_take,
            ledger=Ledger(),
            unshared=tuple(at for at in problem.call.pinned if at not in remote.trained),
        )
        return Stage(
            task, remote, [*output_names(binding.form), *map(problem.after_the_call, written)], written
        )

    def ask(self, stage: Stage, variants: Mapping[str, Trials], hints: Hints | None = None) -> bool:
        """More trials for the values check, by variant. Whether any was compared; a failure raises Failed."""
        loop = VariantLoop(stage.task, "values")
        for name, trials in variants.items():
            if not loop.outcome().finding and loop.wants(VARIANTS[name]):
                loop.run(VARIANTS[name], trials)
        outcome, total = loop.outcome(), self.result.checks.setdefault("values", Outcome("skipped"))
        if outcome.status in ("passed", "failed"):
            total.status, total.message, total.finding = outcome.status, outcome.message, outcome.finding
        total.include(outcome)
        self.stop_if_failed(stage, hints)
        return outcome.status == "passed"

    def excuse(self, check: str, key: str, allowance: Allowance, note: str) -> None:
        """Meet an obligation by an allowance, which the outcome of `check` will list."""
        self.ledger.meet(key)
        self.verdict.notes.append(note)
        excuse = Outcome("skipped", excused={key: f"{allowance.name}: {note}"}, allowances=[allowance.name])
        self._excuses.append((check, excuse))

    def fail(self, stage: Stage, check: str, failure: Failure) -> None:
        self.result.checks[check] = Outcome.failed(failure)
        self.stop_if_failed(stage)

    def stop_if_failed(self, stage: Stage, hints: Hints | None = None) -> None:
        result = self.result
        failed = [result.checks[name] for name in result.failed_checks]
        if not failed:
            return
        waivers = [_waiver(outcome.finding) for outcome in failed]
        for outcome in failed:
            if finding := outcome.finding:
                worded = verdicts.failed(self._renamed(finding, stage, hints(finding) if hints else ()))
                outcome.message, outcome.failure = worded.message, worded.failure
                outcome.finding = _rerunnable(worded.finding)
        # Now, in case the solution dies while its failure is looked into.
        self.conclude(engine.concluded(result))
        explain(stage.task, result, self.options.error_dir)
        waiver = [name for names in waivers for name in names] if all(waivers) else []
        result.amend(waiver=waiver, spelling=as_flags)
        self.conclude(result)
        raise Failed

    def _renamed(self, finding: Finding, stage: Stage, hints: Sequence[str]) -> Finding:
        """With the names of the outputs, which the engine numbers, and with advice on the flags."""
        sample, lines = finding.sample, [*finding.lines, *hints]
        if sample.variant == "mutation":
            # Its advice is an argument of `harness.check`. Here the task says what may be written.
            return replace(finding, lines=())
        if sample.check == "gradient" and not self.options.require_gradient:
            lines.append(HIDDEN_FROM_AUTOGRAD)
        if finding.kind != "output":
            return replace(finding, lines=lines)
        written = dict(enumerate(stage.written, len(stage.returned)))
        if all(mismatch.position in written for mismatch in finding.mismatches):
            flags = as_flags(sample.call.names[written[mismatch.position]] for mismatch in finding.mismatches)
            lines.append(f"if nothing reads that afterwards, waive it with {flags}")
        named = [replace(wrong, subject=stage.outputs[wrong.position]) for wrong in finding.mismatches]
        return replace(finding, headline=f"{named[0].subject} is wrong", mismatches=named, lines=lines)

    def conclude(self, result: Result) -> None:
        verdict = self.verdict
        if result.replay:
            # A replay needs a Python function. This command, run again, meets the same inputs.
            result.amend(saved=f"the inputs are in {result.saved}")
            result.replay = None
        for check, excuse in self._excuses:
            result.checks.setdefault(check, Outcome("skipped")).include(excuse)
        verdict.result = result
        verdict.notes += [note for note in result.notes if note not in verdict.notes]
        verdict.status = result.status if result.status in ("passed", "failed") else "inconclusive"
        why = replace(result.failure, title="").worded() if result.failure else result.message
        if result.status == "passed":
            verdict.unproved = [*result.warnings, *self.ledger.shortfalls()]
            if verdict.unproved and self.options.strict:
                verdict.status, why = "inconclusive", "\n  ".join(verdict.unproved)
        verdict.message = "" if verdict.status == "passed" else f"{verdict.solution}: {why}"

    def record_death(self, death: SolutionDied) -> None:
        headline = f"{death.cause}, during {crash_context.describe(death.sample)}"
        if self.verdict.status == "failed":
            self.verdict.message += "\n  " + Failure(f"after that, {headline}", death.lines).worded()
            return
        settings = self.options.settings(bool(death.sample.call.wrt))
        record = fatal.record_of(Finding(death.sample, crash_context.CRASHED), "", settings)
        message = Failure(headline, death.lines).worded()
        result = fatal.failed(record, death.sample.check, message, self.options.error_dir)
        result.amend(title=result.id, headline=headline, evidence=death.lines)
        self.conclude(result)


def _waiver(finding: Finding | None) -> list[str]:
    """The variants that failed. --skip takes no whole check."""
    if finding is None or not finding.sample.variant:
        return []
    return [name for name in finding.waiver if name not in CHECKS] or [finding.sample.variant]


def _rerunnable(finding: Finding | None) -> Finding | None:
    """The values check knows only its own variants. These are rerun as an example, to look for a cause."""
    if finding is None or finding.sample.variant not in VARIANTS:
        return finding
    check = "gradient" if any(mismatch.kind == "gradient" for mismatch in finding.mismatches) else "output"
    return replace(finding, sample=replace(finding.sample, check=check))
