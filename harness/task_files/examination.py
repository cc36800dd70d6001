"""A verdict in the making: what must still be compared, and the first failure, in the command's own words."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from harness import engine
from harness.adapters import fatal
from harness.engine.variant_loop import VariantLoop
from harness.failures.explain import explain
from harness.judge import crash_context, verdicts
from harness.model.finding import Finding, Sample
from harness.model.obligations import Ledger
from harness.model.result import Outcome, Result
from harness.task_files import values
from harness.task_files.options import CHECKS, Options, as_flags
from harness.task_files.remote import SolutionDied
from harness.task_files.trials import Trial
from harness.task_files.verdict import Verdict
from harness.variants.variant import Trial as VariantTrial
from harness.variants.variant import Variant

HIDDEN_FROM_AUTOGRAD = "if the solution is not meant to have a gradient, give --forward-only"
Hints = Callable[[Finding], Sequence[str]]


class Failed(Exception):
    """The verdict is complete."""


class Examination:
    # That of the task's own inputs. Later steps add to its checks.
    result: Result

    def __init__(self, verdict: Verdict, options: Options) -> None:
        self.verdict, self.options, self.ledger = verdict, options, Ledger()

    def ask(self, trial: Trial, samples: Iterable[Sample], hints: Hints | None = None) -> bool:
        """More variants of the values check. Whether any was compared; a failure raises Failed."""
        loop, total = (
            VariantLoop(trial.task, "values"),
            self.result.checks.setdefault("values", Outcome("skipped")),
        )
        for sample in samples:
            trial.remote.before = trial.task.call.with_wrt(()) if sample.variant == "in-place" else None
            if loop.wants(variant := Variant(sample.variant, lambda _: (), sample.policy)):
                loop.run(variant, [VariantTrial(sample.call, sample.detail, sample.cotangents)])
            if loop.outcome().finding:
                break
        outcome = loop.outcome()
        if outcome.status in ("passed", "failed"):
            total.status, total.message, total.finding = outcome.status, outcome.message, outcome.finding
        total.include(outcome)
        self.stop_if_failed(trial, hints)
        trial.remote.before = None
        return outcome.status == "passed"

    def fail(self, trial: Trial, check: str, message: str) -> None:
        self.result.checks[check] = Outcome("failed", message)
        self.stop_if_failed(trial)

    def stop_if_failed(self, trial: Trial, hints: Hints | None = None) -> None:
        result = self.result
        if not result.failed_checks:
            return
        waivers = [_waiver(result.checks[name].finding) for name in result.failed_checks]
        for outcome in (result.checks[name] for name in result.failed_checks):
            if outcome.finding:
                worded = self._reworded(outcome.finding, trial, hints(outcome.finding) if hints else ())
                outcome.message, outcome.failure = worded.message, worded.failure
                outcome.finding = _rerunnable(worded.finding)
        # Now, in case the solution dies while its failure is looked into.
        self.conclude(engine.concluded(result))
        explain(trial.task, result, self.options.error_dir)
        _without_replay(result)
        waiver = [name for waiver in waivers for name in waiver] if all(waivers) else []
        result.amend(waiver=waiver, spelling=as_flags)
        self.conclude(result)
        raise Failed

    def _reworded(self, finding: Finding, trial: Trial, hints: Sequence[str]) -> Outcome:
        """The engine numbers the outputs, and knows no flags."""
        sample, lines = finding.sample, list(hints)
        if sample.check == "gradient" and not self.options.require_gradient:
            lines.append(HIDDEN_FROM_AUTOGRAD)
        if sample.variant == "mutation":
            # Its advice is an argument of `harness.check`. Here the task says what may be written.
            return verdicts.failure(sample, finding.headline)
        if not (finding.mismatches and finding.mismatches[0].kind == "output"):
            return verdicts.failed(replace(finding, lines=[*finding.lines, *lines]))
        written = dict(enumerate(trial.written, len(trial.returned)))
        if all(mismatch.position in written for mismatch in finding.mismatches):
            flags = as_flags(sample.call.names[written[mismatch.position]] for mismatch in finding.mismatches)
            lines.append(f"if nothing reads that afterwards, waive it with {flags}")
        named = [replace(each, subject=trial.outputs[each.position]) for each in finding.mismatches]
        return verdicts.wrong_values(sample, named, lines)

    def conclude(self, result: Result) -> None:
        verdict = self.verdict
        verdict.result = result
        verdict.notes += [note for note in result.notes if note not in verdict.notes]
        verdict.status = result.status if result.status in ("passed", "failed") else "inconclusive"
        why = result.message.removeprefix(f"{result.id}: ")
        if result.status == "passed":
            verdict.unproved = [*result.warnings, *self.ledger.shortfalls()]
            if verdict.unproved and self.options.strict:
                verdict.status, why = "inconclusive", "\n  ".join(verdict.unproved)
        verdict.message = "" if verdict.status == "passed" else f"{verdict.solution}: {why}"

    def record_death(self, death: SolutionDied) -> None:
        lines = [f"{death.cause}, during {crash_context.describe(death.sample)}", *death.lines]
        if self.verdict.status == "failed":
            self.verdict.message += "\n  after that, " + "\n  ".join(lines)
            return
        settings = self.options.settings(bool(death.sample.call.wrt))
        record = fatal.record_of(Finding(death.sample, crash_context.CRASHED), "", settings)
        result = fatal.failed(record, death.sample.check, "\n  ".join(lines), self.options.error_dir)
        self.conclude(_without_replay(result))


def _waiver(finding: Finding | None) -> list[str]:
    """The variants that failed. --skip takes no whole check."""
    if finding is None or not finding.sample.variant:
        return []
    return [name for name in finding.waiver if name not in CHECKS] or [finding.sample.variant]


def _rerunnable(finding: Finding | None) -> Finding | None:
    """The values check knows only its own variants. These are rerun as an example, to look for a cause."""
    if finding is None or finding.sample.variant not in values.VARIANTS:
        return finding
    check = "gradient" if any(mismatch.kind == "gradient" for mismatch in finding.mismatches) else "output"
    return replace(finding, sample=replace(finding.sample, check=check))


def _without_replay(result: Result) -> Result:
    """That line needs a Python function. This command, run again, meets the same inputs."""
    if result.replay:
        result.amend(saved=f"the inputs are in {result.saved}")
        result.replay = None
    return result
