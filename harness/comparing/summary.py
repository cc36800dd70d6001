"""The Result of a comparison."""

from harness.comparing.findings import CHECKS, Findings, Kind, Pair
from harness.comparing.following import Follower
from harness.comparing.recording import Recording
from harness.model.errors import listed
from harness.model.failure import Failure
from harness.model.result import Outcome, Result
from harness.model.settings import PRECISIONS
from harness.report.text import counted


def result_of(title: str, follower: Follower, recording: Recording, failure: Failure | None) -> Result:
    findings = follower.findings
    dtype = next(name for name, roundoff in PRECISIONS.items() if roundoff == findings.roundoff)
    checks = {check: outcome for kind, check in CHECKS.items() if (outcome := _outcome(findings, kind))}
    result = Result(title, "compare", "", dtype, "torch", "", "passed", checks)
    if failure:
        return result.fail(failure)
    if why := findings.incomparable or _too_few(recording, follower) or "\n".join(findings.shortfalls()):
        result.status, result.message = "inconclusive", why
        result.checks = {name: check for name, check in checks.items() if check.status == "passed"}
        return result
    counts = {"parameter": findings.unproved("update")[1], "other tensor": findings.unproved("value")[1]}
    what = " and ".join(counted(count, noun) for noun, count in counts.items() if count)
    result.message = f"{what} agree for {counted(follower.steps, 'step')}, to the rounding of {dtype}"
    measured = {measure.pair for measure in findings.measures}
    idle = [pair for pair in follower.pairs if pair.entry.active and pair.entry.own.requires_grad]
    notes = {f"the {kind} is about zero at every step": findings.unproved(kind)[0] for kind in CHECKS} | {
        "neither run updates": [pair.name for pair in idle if pair not in measured],
        "only the update is compared, as a run leaves no `.grad`": list(findings.unseen),
        "not compared, as only the run has it": list(findings.only_in_run),
    }
    result.notes = [f"{note}: {listed(names)}" for note, names in notes.items() if names]
    return result


def _too_few(recording: Recording, follower: Follower) -> str | None:
    for side, taken in (("the run", recording.steps), ("the reference", follower.step)):
        if not taken:
            return f"{side} took no step: no optimizer stepped, and no op wrote a parameter after a backward"
        if taken < follower.steps:
            return f"{side} took only {taken} of {follower.steps} steps; train for longer, or ask for fewer"
    if follower.round != (count := len(recording.rounds)):
        return f"the run makes {count} updates in these steps, and the reference {follower.round}"
    return None


def _outcome(findings: Findings, kind: Kind) -> Outcome | None:
    if not (measures := [measure for measure in findings.measures if measure.kind == kind]):
        return None
    # A tensor is proved as well as its best step proves it.
    best: dict[Pair, float] = {}
    for measure in (measure for measure in measures if measure.stats.could_have_failed):
        own = measure.stats.sensitivity or 0.0
        best[measure.pair] = min(own, best.get(measure.pair, own))
    failed = findings.parting and CHECKS.get(findings.parting.kind, CHECKS["update"]) == CHECKS[kind]
    outcome = Outcome("failed" if failed else "passed", margin=max(measure.margin for measure in measures))
    outcome.sensitivity = max(best.values(), default=0.0) or None
    outcome.allowances = sorted(
        findings.allowances.union(*(measure.stats.allowances for measure in measures))
    )
    return outcome
