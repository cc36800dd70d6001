"""The verdict on one call of the step, and the message for one that failed."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from harness import engine
from harness.adapters.randomness import random_state_kept
from harness.auditing.call_sites import CallSite
from harness.auditing.recorded import NAME, Recorded, Rerun, call_of
from harness.failures import store
from harness.failures.explain import explain
from harness.failures.record import finding_record, task_record
from harness.helpers.saving import PathLike
from harness.judge.task import DEFINED_OP
from harness.model.dtypes import FLOATS, Array, dtype_of
from harness.model.failure import Failure
from harness.model.finding import Sample
from harness.model.op import Op
from harness.model.result import Outcome, Result
from harness.model.settings import Settings
from harness.oracles.catalogue import OpOracle

NOT_FINITE = "an input holds NaN or infinity already"
EMPTY = "its tensors are empty"


@dataclass
class Verdict:
    # Its status is "passed", "failed", "inconclusive", or "skipped" for a call that was not judged.
    outcome: Outcome
    reference: str = ""
    # For a failure: the task that was judged. Without one it is neither diagnosed nor saved, as its inputs
    # alone would not bring it back.
    task: engine.Task | None = None
    remarks: list[str] = field(default_factory=list)
    # Whether running the kernel again shows the failure.
    repeats: bool = True
    # What follows the path in the call of `harness.replay`.
    replayed_with: str = "fn"
    # For a call that was not judged: whether no other call can make up for it, and whether a reference would.
    final: bool = False
    wants_reference: bool = False
    after_nan: bool = False
    # What `skip` knows such calls by, if the op's name would leave out too many others.
    waived_as: str | None = None

    @property
    def passed(self) -> bool:
        return self.outcome.status == "passed"

    @property
    def failed(self) -> bool:
        return self.outcome.status == "failed"

    def remarking(self, *lines: str) -> "Verdict":
        return replace(self, remarks=[*self.remarks, *lines])

    def rerun(self, task: engine.Task, replayed_with: str) -> "Verdict":
        """The failure, with a task that runs its kernel and with whether that fails again."""
        assert self.outcome.finding
        repeats = engine.recheck(task, self.outcome.finding.sample).status == "failed"
        return replace(self, task=task, repeats=repeats, replayed_with=replayed_with)


def not_judged(why: str, wants_reference: bool = False) -> Verdict:
    return Verdict(Outcome("skipped", why), final=True, wants_reference=wants_reference)


def proves_nothing(why: str) -> Verdict:
    """For a call whose values could show no fault. Another call of the op may."""
    return Verdict(Outcome("skipped", why))


def not_finite() -> Verdict:
    return Verdict(Outcome("skipped", NOT_FINITE), after_nan=True)


def largest(*figures: float | None) -> float | None:
    return max((figure for figure in figures if figure is not None), default=None)


def merged(verdicts: Sequence[Verdict]) -> Verdict:
    """For parts of one call, of which none failed. One that proves nothing spoils no other."""
    outcomes = [verdict.outcome for verdict in verdicts]
    passed = [outcome for outcome in outcomes if outcome.status == "passed"] or outcomes
    total = replace(
        passed[0],
        margin=largest(*(outcome.margin for outcome in outcomes)),
        sensitivity=min((part.sensitivity for part in passed if part.sensitivity is not None), default=None),
        allowances=sorted({name for outcome in outcomes for name in outcome.allowances}),
    )
    return Verdict(total, verdicts[0].reference)


def against_formula(
    name: str, formula: Any, inputs: Any, outputs: Sequence[Array], exact: bool = False, **settings: Any
) -> Verdict:
    """For results that no one kernel gave. `formula(inputs)` is in NumPy, and the report calls it `name`."""
    call = call_of(name, [inputs], {}, ["x"])
    oracle = OpOracle(Op(formula, name, FLOATS, exact, False, ()), None)
    dtype, chosen = dtype_of(outputs[0]).name, Settings(("output",), **settings)
    task = engine.Task(name, name, dtype, call, Recorded(outputs), None, oracle, chosen, DEFINED_OP)
    outcome = engine.recheck(task, Sample("output", call))
    return Verdict(outcome, name, final=outcome.status == "skipped")


def explained(verdict: Verdict, heading: str, site: CallSite, error_dir: PathLike | None) -> Result:
    """The usual message for a failure, under `heading`: diagnosed, shrunk and saved."""
    task, outcome, finding = verdict.task, verdict.outcome, verdict.outcome.finding
    called = "its forward was called at" if site.phase == "backward" else "called at"
    place = [f"{called} {', from '.join(site.lines)}"] if site.lines else []
    if verdict.reference:
        place.append(f"judged against {verdict.reference}")
    failure = outcome.failure or Failure(outcome.message)
    failure = replace(failure, title=heading, place=place, remarks=verdict.remarks)
    if task is None or finding is None:
        return Result(heading, "", "", "", NAME, "", "failed", {"output": outcome}).fail(failure)
    call = task.backend.placed(task.call) if isinstance(task.backend, Rerun) else task.call
    task, checks = replace(task, id=heading, call=call), {finding.sample.check: outcome}
    result = Result(heading, call.op, "", task.dtype, NAME, call.device, "failed", checks).fail(failure)
    if verdict.repeats:
        with random_state_kept([call.device]):
            explain(task, result, error_dir)
    else:
        result.remark("run again on the same inputs, it is right: a race, or state that the step left?")
        if error_dir is not None:
            record = task_record(task, result.message, None) | finding_record(finding)
            store.attach(record, result, Path(error_dir))
    if result.saved:
        path = json.dumps(result.saved, ensure_ascii=False)
        result.replay = f"harness.replay({path}, {verdict.replayed_with})"
        result.amend(saved=result.replay)
    return result
